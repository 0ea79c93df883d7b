"""What a kernel is compiled for, and the tile tables. Nothing here depends on a length."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from triton import next_power_of_2

from packattn.plan import Cuts

MOST_PROGRAMS = 8192


@dataclass(frozen=True, eq=False)
class Variant:
    """The head shape and the options of a call, as compile-time constants. Make one of each: they hash by identity."""

    element_bytes: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    softcap: bool
    dropout: bool
    cuts: Cuts
    tf32: bool
    hopper: bool

    @cached_property
    def group(self) -> int:
        return self.heads // self.key_heads

    @cached_property
    def branches(self) -> bool:
        return self.cuts == "branches"

    @cached_property
    def holes(self) -> bool:
        return self.cuts == "holes"

    @cached_property
    def head_block(self) -> int:
        return max(next_power_of_2(self.head_size), 16)

    @cached_property
    def value_block(self) -> int:
        return max(next_power_of_2(self.value_size), 16)

    @cached_property
    def block(self) -> int:
        """The head size that the tables are looked up by."""
        return max(self.head_block, self.value_block, 64)

    @cached_property
    def alignment(self) -> int:
        """Every head's row starts at a multiple of this many elements."""
        vector = 16 // self.element_bytes
        return 1 if self.head_size % vector or self.value_size % vector else vector

    @cached_property
    def precision(self) -> str:
        return "ieee" if self.element_bytes == 4 and not self.tf32 else "tf32"


class Tiles(NamedTuple):
    rows: int
    """Queries times the heads of a group."""
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """A cap on each thread's registers, which lets more programs share a multiprocessor."""


class Tuning(NamedTuple):
    forward: Tiles
    short: Tiles
    """Its `keys` is the longest document that takes the one-pass backward, or 0 if no tile fits."""
    query_gradient: Tiles
    key_gradient: Tiles
    """Shares a launch, and so its warps and stages, with `query_gradient`."""


# By element bytes and head size. Every entry fits the 99 KB of shared memory of sm_86 and sm_89.
# The one-pass tiles stay under 64 rows and keys, and so off wgmma: with it, ptxas 12.8 miscompiles that kernel.
# bench/tune.py times the alternatives.
TUNINGS = {
    (2, 64): Tuning(Tiles(128, 64, 4, 2), Tiles(32, 32, 4, 1), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2)),
    (2, 128): Tuning(Tiles(64, 64, 4, 2), Tiles(32, 32, 4, 1), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)),
    (2, 256): Tuning(Tiles(64, 32, 4, 2), Tiles(16, 32, 4, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    (2, 512): Tuning(Tiles(32, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
    (4, 64): Tuning(Tiles(32, 32, 4, 1), Tiles(32, 16, 4, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    (4, 128): Tuning(Tiles(32, 32, 8, 1), Tiles(16, 16, 8, 1), Tiles(32, 16, 8, 1), Tiles(16, 32, 8, 1)),
    (4, 256): Tuning(Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
    (4, 512): Tuning(Tiles(8, 16, 8, 1), Tiles(0, 0, 0, 0), Tiles(4, 16, 8, 1), Tiles(16, 4, 8, 1)),
}


# Where Hopper's larger shared memory pays. Measured on an H100.
HOPPER_TUNINGS = TUNINGS | {
    (2, 256): TUNINGS[2, 256]._replace(query_gradient=Tiles(128, 32, 8, 2), key_gradient=Tiles(64, 64, 8, 2)),
}


def tuning(variant: Variant) -> Tuning:
    return (HOPPER_TUNINGS if variant.hopper else TUNINGS)[variant.element_bytes, variant.block]


def programs(slots: Tensor, items_per_slot: int) -> int:
    """A grid's size. The host knows only a bound on the items, and programs stride over them, so it may be smaller."""
    return min(slots.shape[0] * items_per_slot, MOST_PROGRAMS)
