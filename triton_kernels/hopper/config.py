"""The compile-time constants of the Hopper backward, and how a head shape sets them."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental.gluon import language as gl

from packattn.triton_kernels.pieces.rule import Split, choose_split, scratch_room
from packattn.triton_kernels.portable.table import tiles_for
from packattn.triton_kernels.variant import Variant

TILE = gl.constexpr(64)
"""The rows of a step, the keys of a consumer, and the columns of a panel of `dq`."""
WIDTHS = (64, 96, 128, 192, 256)
"""A head size costs what the next of these does."""
PARTIAL_COLUMNS = 128
"""Tensor maps see the partial `dq` by tile as rows of this many values."""


@dataclass(frozen=True, eq=False)
class Config:
    variant: Variant
    size: int
    """The columns of every buffer in shared memory, a power of two."""
    head_width: int
    """The columns of queries and keys that are multiplied."""
    value_width: int
    box_columns: int
    """The columns that one tensor map's box brings: a whole buffer's, or a panel's where some are not needed."""
    partial_box: tuple[int, int]
    """A panel of a partial `dq` by tile, or half of one if the last panel is only half full."""
    halves: int
    """2 when each consumer takes half of a key tile, and 1 when each takes one of the tile's two gradients."""
    keys: int
    """The keys in a long document's key tile."""
    panels: int
    """The panels that cover `dq`'s columns."""
    short: int
    """Documents up to this length take the one-pass backward."""
    pack: int
    """The query heads in a head pack. A step's row `r` holds its token `r // pack` and its head `r % pack`."""
    tokens: int
    """The queries in a step."""
    packs: int
    """The head packs in all."""
    group_packs: int
    """The head packs that share one key head."""
    section_slots: int
    """Tickets alternate between as many key heads as keep those heads, times the document's slots, within this."""
    stages: int
    """Of the ring of queries, and of the ring of `dS`. A consumer that skips steps relies on the two being equal."""
    message_stages: int
    """Of the ring of steps' descriptions."""
    parks_weights: bool
    """Whether the weights wait for `dP` in the buffer for `dS`. Softcap and dropout leave no registers for them."""
    registers: tuple[int, int, int]
    """The registers of a thread in a consumer, in the `dq` warpgroup, and in the loaders and movers."""
    split: Split

    def tiles(self, query_tokens: int, key_tokens: int) -> int:
        """The most tiles of partial `dq` that any packing of these tokens needs.

        Only a document of several key tiles has partial sums, so the number of keys bounds the number of documents
        that add a ragged last tile.
        """
        return (query_tokens // self.tokens + key_tokens // self.keys) * self.packs

    def tiles_fit(self, query_tokens: int, key_tokens: int) -> bool:
        """Whether those tiles are within the memory bound, beside the pieces' sums."""
        floats = self.tiles(query_tokens, key_tokens) * TILE.value * self.head_width
        floats += self.split.sums(query_tokens, key_tokens)
        return 4 * floats <= scratch_room(self.variant, query_tokens, key_tokens)

    @functools.cached_property
    def has_rows(self) -> bool:
        """Whether some call could need its partial sums by row. Only then is the code for that compiled."""
        return not (self.tiles_fit(self.tokens, 0) and self.tiles_fit(0, self.keys))


class Settings(NamedTuple):
    """The part of a `Config` that is found by timing."""

    section_slots: int
    stages: int
    registers: tuple[int, int, int]


LARGEST_PACK = 8
# `section_slots` was measured with four query heads of size 128 to a key head.
TUNED_GROUP_COLUMNS = 4 * 128
# By the larger width. 64 and 128 were measured on an H100. bench/tune.py times the alternatives.
SETTINGS = {
    64: Settings(section_slots=256, stages=4, registers=(184, 88, 56)),
    96: Settings(section_slots=256, stages=2, registers=(200, 72, 40)),
    128: Settings(section_slots=256, stages=2, registers=(208, 64, 32)),
    192: Settings(section_slots=256, stages=2, registers=(184, 88, 56)),
    256: Settings(section_slots=256, stages=2, registers=(200, 72, 40)),
}


def _width(size: int) -> int:
    return next(width for width in WIDTHS if width >= size)


def _token_bytes(variant: Variant, head_width: int, pack: int, keys: int) -> float:
    """The partial `dq` by tile, for a token of self-attention."""
    return 4 * variant.heads * head_width * (1 + TILE.value // pack / keys)


@functools.cache
def configure(variant: Variant) -> Config:
    pack = math.gcd(variant.group, LARGEST_PACK)
    halves = 2 if variant.block <= 128 else 1
    head_width, value_width = _width(variant.head_size), _width(variant.value_size)
    settings = SETTINGS[max(head_width, value_width)]
    # Interleave more key heads when each has little work, so that a tile's `dq` is ready before the next tile needs it.
    interleaving = max(TUNED_GROUP_COLUMNS // (variant.group * variant.block), 1)
    keys, short = halves * TILE.value, TILE.value if halves == 2 else tiles_for(variant).short.keys
    return Config(
        variant=variant,
        size=variant.block,
        head_width=head_width,
        value_width=value_width,
        box_columns=variant.block if min(head_width, value_width) > variant.block - TILE.value else TILE.value,
        partial_box=(TILE.value * math.gcd(head_width, TILE.value) // PARTIAL_COLUMNS, PARTIAL_COLUMNS),
        halves=halves,
        keys=keys,
        panels=math.ceil(head_width / TILE.value),
        short=short,
        pack=pack,
        tokens=TILE.value // pack,
        packs=variant.heads // pack,
        group_packs=variant.group // pack,
        section_slots=settings.section_slots * interleaving,
        stages=settings.stages,
        # Dropout's hashes need the shared memory that a shorter ring frees.
        message_stages=2 * settings.stages + 6 if variant.dropout else 16,
        parks_weights=variant.softcap or variant.dropout,
        registers=settings.registers,
        split=choose_split(
            variant,
            keys,
            short,
            head_width + value_width,
            _token_bytes(variant, head_width, pack, keys),
            blocks=1,
            tapers=False,
        ),
    )


def scratch_fits(variant: Variant) -> bool:
    """Whether, in self-attention, the partial `dq` by tile is within the memory bound. For tiny heads it is not."""
    config = configure(variant)
    scratch = _token_bytes(variant, config.head_width, config.pack, config.keys)
    return scratch <= 2 * 2 * (variant.heads + variant.key_heads) * (variant.head_size + variant.value_size)
