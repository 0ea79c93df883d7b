"""The compile-time constants of the Hopper backward, and how a head shape sets them."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental.gluon import language as gl

from packattn.triton_kernels.portable.table import tiles_for
from packattn.triton_kernels.variant import Variant

TILE = gl.constexpr(64)
"""The rows of a step, the keys of a consumer, and the columns of a panel of `dq`."""
PANEL_BYTES = 4 * TILE.value**2


@dataclass(frozen=True, eq=False)
class Config:
    variant: Variant
    size: int
    """The head size in shared memory."""
    halves: int
    """2 when each consumer takes half of a key tile, and 1 when each takes one of its gradients."""
    keys: int
    """In a long document's key tile."""
    panels: int
    """Of `dq`."""
    short: int
    """The longest document that is not long."""
    pack: int
    """The query heads in a step's rows."""
    tokens: int
    packs: int
    group_packs: int
    section_slots: int
    """Key heads are interleaved while a document's slots, times those heads, stay under this."""
    stages: int
    """Of queries, and of their `dS`. A consumer that skips steps relies on the two being equal."""
    registers: tuple[int, int, int]
    """Of a thread in a consumer, in the warpgroup for `dq`, and in the single warps."""

    def tiles(self, query_tokens: int, key_tokens: int) -> int:
        """Room for the partial sums of `dq` by tile, with a ragged last tile for each document that has any.

        Only a document of several key tiles has partial sums, so the number of keys bounds the ragged tiles.
        """
        return (query_tokens // self.tokens + key_tokens // self.keys) * self.packs

    def tiles_fit(self, query_tokens: int, key_tokens: int) -> bool:
        """Whether that room is within the memory bound, less an eighth for the plan and the words of each row."""
        variant = self.variant
        rows = query_tokens * variant.heads + key_tokens * variant.key_heads
        tensors_and_gradients = 2 * rows * (variant.head_size + variant.value_size) * variant.element_bytes
        return self.tiles(query_tokens, key_tokens) * self.panels * PANEL_BYTES <= tensors_and_gradients * 7 / 8

    @functools.cached_property
    def has_rows(self) -> bool:
        """Whether some call could need its partial sums by row. Only then is the code for that compiled."""
        return not (self.tiles_fit(self.tokens, 0) and self.tiles_fit(0, self.keys))


class Schedule(NamedTuple):
    """`Config` describes these."""

    section_slots: int
    stages: int
    registers: tuple[int, int, int]


LARGEST_PACK = 8
# `section_slots` was measured with four query heads of size 128 to a key head.
TUNED_GROUP_COLUMNS = 4 * 128
# By head size. 64 and 128 were measured on an H100. bench/tune.py times the alternatives.
SCHEDULES = {
    64: Schedule(section_slots=256, stages=4, registers=(184, 88, 56)),
    128: Schedule(section_slots=256, stages=2, registers=(208, 64, 32)),
    256: Schedule(section_slots=256, stages=2, registers=(200, 72, 40)),
}


@functools.cache
def configure(variant: Variant) -> Config:
    pack = math.gcd(variant.group, LARGEST_PACK)
    packing = pack, TILE.value // pack, variant.heads // pack, variant.group // pack
    halves, short = (2, TILE.value) if variant.block <= 128 else (1, tiles_for(variant).short.keys)
    tiling = halves, halves * TILE.value, math.ceil(variant.head_size / TILE.value), short
    # A key head with less work needs more company, or the tiles that wait for each other start too close together.
    section_slots, stages, registers = SCHEDULES[variant.block]
    section_slots *= max(TUNED_GROUP_COLUMNS // (variant.group * variant.block), 1)
    return Config(variant, variant.block, *tiling, *packing, section_slots, stages, registers)
