"""Makes a few packs that stand for all of a user's documents."""

import bisect
import itertools
import random
from collections.abc import Iterable, Sequence

from cases.workloads import fit

# Of a larger data set, a random sample of this many is packed.
MAX_DOCUMENTS = 100_000


def best_fit(lengths: Iterable[int], tokens: int) -> list[list[int]]:
    """Put each document, whole, in the fullest pack that has room for it."""
    packs: list[list[int]] = []
    gaps: list[tuple[int, int]] = []
    for length in lengths:
        place = bisect.bisect_left(gaps, (length, 0))
        if place == len(gaps):
            gaps.append((tokens, len(packs)))
            packs.append([])
        gap, index = gaps.pop(place)
        packs[index].append(length)
        bisect.insort(gaps, (gap - length, index))
    return packs


def sample_packs(lengths: Sequence[int], tokens: int, count: int, seed: int) -> list[tuple[int, ...]]:
    """At most `count` packs of `tokens` tokens, from the least work to the most. Lengths that all fit are one pack.

    All the documents are packed in a random order, the packs are ranked by their query-key pairs, and the middle one
    of each of `count` equal parts is taken. Random documents then fill its gap, since a new size of pack would make
    FlexAttention compile again. The last of those is cut, as is a document that is longer than a pack.
    """
    if sum(lengths) <= tokens:
        return [tuple(lengths)]
    generator = random.Random(seed)
    shuffled = [min(length, tokens) for length in generator.sample(lengths, min(len(lengths), MAX_DOCUMENTS))]
    packs = sorted(best_fit(shuffled, tokens), key=lambda pack: sum(length**2 for length in pack))
    count = min(count, len(packs))
    others = (generator.choice(shuffled) for _ in itertools.count())
    chosen = (packs[len(packs) * (2 * part + 1) // (2 * count)] for part in range(count))
    return [fit(itertools.chain(pack, others), tokens) for pack in chosen]
