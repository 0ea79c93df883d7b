"""The layouts of the tuned kernels. Here a chunk has 64 tokens, and a program takes a whole state."""

import functools
from dataclasses import dataclass

from triton.experimental.gluon import language as gl

from packattn.triton_kernels.linear.variant import Variant

CHUNK = gl.constexpr(64)
GRADIENT_WARPS = 8


@dataclass(frozen=True, eq=False)
class Config:
    variant: Variant

    @functools.cached_property
    def hopper(self) -> bool:
        """Whether products are `wgmma`."""
        return self.variant.architecture == 90

    @functools.cached_property
    def walk_warps(self) -> int:
        """Each has 16 value columns."""
        return self.variant.value_size // 16

    def _product(self, down: int, across: int, columns: int) -> gl.constexpr:
        if self.hopper:
            return gl.constexpr(gl.NVMMADistributedLayout([3, 0], [down, across], [16, columns // across, 16]))
        return gl.constexpr(gl.NVMMADistributedLayout([2, 0], [down, across], [16, 8]))

    @functools.cached_property
    def state_layout(self) -> gl.constexpr:
        """A walk's transposed state."""
        return self._product(self.walk_warps, 1, self.variant.key_size)

    @functools.cached_property
    def value_layout(self) -> gl.constexpr:
        """A walk's transposed values."""
        return self._product(self.walk_warps, 1, CHUNK.value)

    @functools.cached_property
    def square_layout(self) -> gl.constexpr:
        """A chunk's pairs, in `gradients`."""
        return self._product(4, 2, CHUNK.value)

    @functools.cached_property
    def key_layout(self) -> gl.constexpr:
        """The gradients of a chunk's queries or keys."""
        return self._product(4, 2, self.variant.key_size)

    @functools.cached_property
    def part_layout(self) -> gl.constexpr:
        """`[CHUNK, 2]`: a number for each row of either of those two, in each of the two warps that have the row."""
        lanes = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
        warps = [[16, 0], [32, 0], [0, 1]] if self.hopper else [[0, 1], [16, 0], [32, 0]]
        return gl.constexpr(gl.DistributedLinearLayout([[8, 0]], lanes, warps, [], [CHUNK.value, 2]))

    @functools.cached_property
    def gate_layout(self) -> gl.constexpr:
        """Four of those, of which every warp holds all."""
        return gl.constexpr(gl.BlockedLayout([2, 2, 2, 2], [32, 1, 1, 1], [GRADIENT_WARPS, 1, 1, 1], [3, 2, 1, 0]))

    @functools.cached_property
    def lane_layout(self) -> gl.constexpr:
        return gl.constexpr(gl.BlockedLayout([2], [32], [GRADIENT_WARPS], [0]))


@functools.cache
def configure(variant: Variant) -> Config:
    return Config(variant)
