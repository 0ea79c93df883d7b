"""How finely a head shape's walks may be cut, and the scratch that this takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from packattn.attention.arguments import Arguments
from packattn.core.replay import empty
from packattn.plan import SLOT_TOKENS
from packattn.triton_kernels.variant import Variant

BUDGET_KEYS = tl.constexpr(2048)
"""A *budget* is the partial sums that a document may have for each key head and this many keys."""
# The rule is made for this many multiprocessors, whatever the real card has, so that no bit depends on that.
PROCESSORS = 128
# Whole tiles of 128 keys keep a card busy on a pack of 4,096 tokens if it has no more than this many for each key head.
PROCESSORS_PER_KEY_HEAD = 16
# A pack's documents take turns if it has up to this many key tiles, and this many items for each multiprocessor.
# More would crowd the L2.
FEW_TILES, FEW_WAVES = tl.constexpr(64), 2
# An eighth of the memory bound is left for the plan and the words of each row.
USABLE_MEMORY = 7 / 8

# The words of a piece's row in the table. After them comes a counter for each key head, which a tile's last piece uses.
SLOT = tl.constexpr(0)
DOCUMENT_ROW = tl.constexpr(1)
"""The row of the document's first piece."""
DOCUMENT_PIECES = tl.constexpr(2)
KEY_TILE = tl.constexpr(3)
NUMBER = tl.constexpr(4)
"""Among the pieces of its key tile."""
COUNT = tl.constexpr(5)
FIRST_SUM = tl.constexpr(6)
"""The partial sum of the key tile's first piece."""
LENGTH = tl.constexpr(7)
"""The rows in each piece of the key tile but the first, which has the rest."""
WORDS = tl.constexpr(8)


@dataclass(frozen=True, eq=False)
class Split:
    variant: Variant
    keys: int
    """The keys in a key tile."""
    short: int
    """Documents up to this length have no key tiles."""
    width: int
    """The columns of `dk` and `dv` together, as the kernel holds them."""
    budget: int
    tree_budget: int
    """The budget of a tree with branches. It is never the smaller, and it is 0 if nothing is ever cut."""
    most_sums: int
    """For a document and key head, whatever its budget."""
    few_tiles: int
    """In a pack of up to this many key tiles, the tickets go from the longest walks to the shortest."""
    tapers: bool
    """Whether the tiles of a regular document that fills a card all have one number of pieces, and not one length.

    Its items then shorten from the first ticket to the last, which fills a card best. But a tile's pieces no longer
    cover the same rows as the next one's, so this is no good where tiles wait for each other.
    """

    def sums(self, query_tokens: int, key_tokens: int) -> int:
        """The most floats of partial sums that any packing of these tokens needs."""
        count = min(query_tokens, key_tokens) * self.tree_budget // BUDGET_KEYS.value
        return count * self.variant.key_heads * self.keys * self.width


class Pieces(NamedTuple):
    """The scratch of a call that may split."""

    table: Any
    """A row of int32 for each piece, in the order of their tickets. Row 0 holds only their number."""
    totals: Any
    """Two int64 for each key tile, used while the table is made."""
    sums: Any
    """The float32 `dk` and `dv` of each piece but its tile's last."""


def scratch_room(variant: Variant, query_tokens: int, key_tokens: int) -> float:
    """The bytes that the memory bound leaves for a backward's sums."""
    rows = query_tokens * variant.heads + key_tokens * variant.key_heads
    return USABLE_MEMORY * 2 * rows * (variant.head_size + variant.value_size) * variant.element_bytes


def choose_split(
    variant: Variant, keys: int, short: int, width: int, token_bytes: float, *, blocks: int, tapers: bool
) -> Split:
    """`token_bytes` is the kernel's other scratch for a token of self-attention. `blocks` share a multiprocessor."""
    # These count partial sums for each key tile. With `n` of them, a causal document's first tile has `2 * n` pieces.
    room = max(scratch_room(variant, 1, 1) - token_bytes, 0) / (4 * variant.key_heads * width)
    wanted = PROCESSORS / PROCESSORS_PER_KEY_HEAD / variant.key_heads * keys / SLOT_TOKENS / 2
    regular = min(wanted, variant.group / 4)
    regular = min(1.75 * regular, room) if min(regular, room) > 1 / 2 else 0
    tree = min(max(2 * wanted, 1), 4, room) if variant.branches else 0
    budget, tree_budget = (int(each * BUDGET_KEYS.value / keys) for each in (regular, max(regular, tree)))
    # A document needs no more partial sums than a card has blocks, or twice that if its pieces do not taper.
    most_sums = (1 if tapers else 2) * blocks * PROCESSORS // variant.key_heads
    few_tiles = min(FEW_TILES.value, FEW_WAVES * PROCESSORS // variant.key_heads)
    return Split(variant, keys, short, width, budget, tree_budget, most_sums, few_tiles, tapers)


def allocate_pieces(arguments: Arguments, split: Split) -> Pieces | None:
    if not split.tree_budget:
        return None
    variant, slots = split.variant, arguments.slots
    query_tokens, key_tokens = (spans.shape[0] * spans.shape[1] for spans in (arguments.queries, arguments.keys))
    # Most rows of `slots` may be unused. A tree has key tiles however short it is.
    used = min(len(slots), (query_tokens + key_tokens) // (1 if variant.branches else split.short))
    tiles, floats = used * SLOT_TOKENS // split.keys, split.sums(query_tokens, key_tokens)
    pieces = tiles + floats // (variant.key_heads * split.keys * split.width)
    return Pieces(
        table=empty(slots, (1 + pieces) * (WORDS.value + variant.key_heads)),
        totals=empty(slots, 2 * (1 + tiles), dtype=torch.int64),
        sums=empty(slots, max(floats, 4), dtype=torch.float32),
    )
