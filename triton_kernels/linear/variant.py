"""What linear attention's kernels are compiled for, and their tiles. Nothing here depends on a length."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from triton import cdiv, next_power_of_2

# The value columns that a program takes at once. With this and a chunk under 64, no product has the 64 rows at which
# Triton uses wgmma on Hopper. ptxas 12.8 has miscompiled kernels like these with it, and only a GPU would show that.
COLUMNS = 32


class Launch(NamedTuple):
    warps: int
    stages: int


class Tuning(NamedTuple):
    prepare: Launch
    walk: Launch
    gradients: Launch


@dataclass(frozen=True, eq=False)
class Variant:
    """The head shape and the options of a call, as compile-time constants. Make one of each: they hash by identity."""

    element_bytes: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta: bool
    """Whether there is a `beta`."""
    by_channel: bool
    """Whether each channel of a key has its own decay."""
    holes: bool
    branches: bool

    @cached_property
    def group(self) -> int:
        return self.heads // self.key_heads

    @cached_property
    def team(self) -> int:
        """How many heads of a group one program takes, so that they share its queries and keys.

        A larger group has several teams, whose float32 gradients of those are summed afterwards.
        """
        return next((size for size in range(8, self.group) if self.group % size == 0), self.group)

    @cached_property
    def key_block(self) -> int:
        return max(next_power_of_2(self.key_size), 16)

    @cached_property
    def key_part(self) -> int:
        """The channels that a kernel takes at once where it needs no whole key, so that they fit the registers."""
        return min(self.key_block, 32 if self.by_channel else 256 // self.element_bytes)

    @cached_property
    def key_parts(self) -> int:
        return cdiv(self.key_size, self.key_part)

    @cached_property
    def value_blocks(self) -> int:
        return cdiv(self.value_size, COLUMNS)

    @cached_property
    def alignment(self) -> int:
        """Every head's row starts at a multiple of this many elements."""
        vector = 16 // self.element_bytes
        return 1 if self.key_size % vector or self.value_size % vector else vector

    @cached_property
    def tuning(self) -> Tuning:
        """Chosen to spill the fewest registers and to fit the 99 KB of shared memory of sm_86. None has been timed."""
        wide = self.key_block > 128
        if self.element_bytes == 4:
            return Tuning(Launch(8, 1), Launch(8, 1), Launch(8, 1))
        if self.by_channel:
            return Tuning(Launch(2, 1), Launch(8 if wide else 4, 1), Launch(2, 1))
        return Tuning(Launch(2, 1), Launch(8 if wide else 4, 2), Launch(8, 2))
