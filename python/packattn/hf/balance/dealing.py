"""Deals the rows of an optimizer step to its micro-batches, so that those which run side by side cost the same.

Every micro-batch keeps its number of rows. So a mean over them keeps its weights, and no batch pads to more logits.
"""

import itertools
from bisect import bisect_left
from typing import NamedTuple

from packattn.hf.balance.costs import Costs

Batch = list[int]
# The share of a row's work that a prefix must be, for it to be kept with the rows that have it too.
LONG_PREFIX = 1 / 4


class Load(NamedTuple):
    work: float
    tokens: int
    longest: int


class Dealer:
    """Micro-batches are listed in the order in which the data loader hands them out: a turn of all ranks at a time."""

    def __init__(self, costs: Costs, ranks: int) -> None:
        self.costs, self.ranks = costs, ranks
        self.largest: list[Load] = []
        """Of the micro-batches that would have run so far, those that no other exceeds in both tokens and length."""

    def deal(self, batches: list[Batch]) -> list[Batch]:
        """The fastest of a few deals, among those that need no more memory than the rows as they were drawn."""
        costs, size = self.costs, len(batches[0])
        if len(batches) % self.ranks or any(len(batch) != size for batch in batches):
            return batches
        rows = sorted(itertools.chain(*batches), key=costs.signatures.__getitem__)
        signatures = [costs.signatures[row] for row in rows]
        levels = list(map(costs.level, signatures, signatures[1:])) if size > 1 else [0]
        shares, common = any(levels), costs.saved[min(levels)]
        loads = [self.load(batch, shares) for batch in batches]
        for load in loads:
            if not self.fits(load):
                kept = [each for each in self.largest if each.tokens > load.tokens or each.longest > load.longest]
                self.largest = [*kept, load]
        best = self.wait(loads), batches
        groups = self.find_groups(rows, levels, common) if shares else []
        for kept_together in ([], groups) if groups else ([],):
            dealt = self.fill(rows, kept_together, len(batches), size, common)
            loads = [self.load(batch, shares) for batch in dealt]
            order = self.order([load.work for load in loads])
            if (wait := self.wait([loads[index] for index in order])) < best[0] and all(map(self.fits, loads)):
                best = wait, [dealt[index] for index in order]
        return best[1]

    def load(self, batch: Batch, shares: bool = True) -> Load:
        costs = self.costs
        work, tokens = sum(map(costs.work.__getitem__, batch)), sum(map(costs.tokens.__getitem__, batch))
        if shares:
            signatures = sorted(map(costs.signatures.__getitem__, batch))
            for level in map(costs.level, signatures, signatures[1:]):
                work, tokens = work - costs.saved[level], tokens - costs.depths[level]
        return Load(work, tokens, max(map(costs.longest.__getitem__, batch)))

    def fits(self, load: Load) -> bool:
        return any(load.tokens <= each.tokens and load.longest <= each.longest for each in self.largest)

    def wait(self, loads: list[Load]) -> float:
        """The step's time, if each turn waits for its fullest rank, as under FSDP."""
        return sum(max(loads[begin : begin + self.ranks]).work for begin in range(0, len(loads), self.ranks))

    def order(self, works: list[float]) -> list[int]:
        """Like ones share a turn. Within it the heaviest goes to the rank with least so far, as DDP needs."""
        heaviest = sorted(range(len(works)), key=works.__getitem__, reverse=True)
        totals, order = [0.0] * self.ranks, [0] * len(works)
        for begin in range(0, len(works), self.ranks):
            for rank, index in zip(sorted(range(self.ranks), key=totals.__getitem__), heaviest[begin:], strict=False):
                order[begin + rank] = index
                totals[rank] += works[index]
        return order

    def find_groups(self, rows: list[int], levels: list[int], common: float) -> list[list[int]]:
        """The runs of these sorted rows that have a long prefix in common, beyond that of them all."""
        work, saved, groups = self.costs.work, self.costs.saved, [[rows[0]]]
        for row, level in zip(rows[1:], levels, strict=True):
            if saved[level] - common > LONG_PREFIX * (work[row] - common):
                groups[-1].append(row)
            else:
                groups.append([row])
        return [group for group in groups if len(group) > 1]

    def fill(self, rows: list[int], groups: list[list[int]], count: int, size: int, common: float) -> list[Batch]:
        """Each micro-batch in turn takes the heaviest rows that leave it room for the lightest, up to its target."""
        work = self.costs.work
        batches, loads, rows = self.place_groups(rows, groups, count, size)
        rows.sort(key=work.__getitem__)
        left = [work[row] - common for row in rows]
        loads = [load or common for load in loads]
        total, target = sum(left) + sum(loads), 0.0
        for number, index in enumerate(sorted(range(count), key=loads.__getitem__)):
            batch, load = batches[index], loads[index]
            if free := size - len(batch):
                batch.append(rows.pop())
                load += left.pop()
                # A turn lasts as long as its first micro-batch must, so the others in it may as well be that full.
                least = load + sum(left[: free - 1]) if number % self.ranks == 0 else target
                target = max(least, total / (count - number))
            for slots in range(free - 1, 0, -1):
                wanted = target - load - sum(left[: slots - 1])
                place = bisect_left(left, wanted)
                if place == len(left) or (place and (slots > 1 or wanted - left[place - 1] < left[place] - wanted)):
                    place -= 1
                batch.append(rows.pop(place))
                load += left.pop(place)
            total -= load
        return batches

    def place_groups(
        self, rows: list[int], groups: list[list[int]], count: int, size: int
    ) -> tuple[list[Batch], list[float], list[int]]:
        """The heaviest first, each to the lightest micro-batch with room. Also returns the rows that are left."""
        batches: list[Batch] = [[] for _ in range(count)]
        loads, parts = [0.0] * count, []
        for group in groups:
            pieces = -(-len(group) // size)
            ranked = sorted(group, key=self.costs.work.__getitem__)
            # Back and forth, so that the pieces weigh alike.
            parts += [ranked[at :: 2 * pieces] + ranked[2 * pieces - 1 - at :: 2 * pieces] for at in range(pieces)]
        rest = list(rows)
        for work, part in sorted(((self.load(part).work, part) for part in parts), reverse=True):
            if roomy := [index for index in range(count) if len(batches[index]) + len(part) <= size]:
                index = min(roomy, key=loads.__getitem__)
                batches[index] += part
                loads[index] += work
                for row in part:
                    rest.remove(row)
        return batches, loads, rest
