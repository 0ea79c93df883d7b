"""What linear attention's kernels are compiled for, and their tiles. Nothing here depends on a length."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from packattn.triton_kernels.compat import is_tested_triton

# Below this token stride, offsets within a chunk fit 32 bits.
FAR_STRIDE = 2**24


# Those that have the shared memory for the tuned kernels.
TUNED_ARCHITECTURES = (80, 87, 90)
TUNED_SIZES = (64, 128)


class Warps(NamedTuple):
    prepare: int
    walk: int
    gradients: int


@dataclass(frozen=True, eq=False)
class Variant:
    """The head shape and the options of a call, as compile-time constants. Make one of each: they hash by identity."""

    architecture: int
    dtype: torch.dtype
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta: bool
    """Whether there is a `beta`."""
    by_channel: bool
    """Whether each channel of a key has its own decay."""
    normalize: bool
    """Whether the kernels scale the queries and keys themselves, which only the tuned ones can."""
    holes: bool
    branches: bool
    states: bool
    """Whether each segment takes a state and returns one."""

    @cached_property
    def exact(self) -> bool:
        """Whether products are float32's own, which use no tensor cores."""
        return self.dtype == torch.float32

    @cached_property
    def narrow(self) -> bool:
        """Whether what lies between the inputs and the results is rounded to 16 bits. float16 lacks the range."""
        return self.dtype == torch.bfloat16

    @cached_property
    def tuned(self) -> bool:
        """Whether the tuned kernels serve it. Otherwise the portable ones do."""
        fits = (
            self.key_size in TUNED_SIZES and self.value_size in TUNED_SIZES and self.architecture in TUNED_ARCHITECTURES
        )
        return fits and self.narrow and not (self.by_channel or self.holes or self.far_rows) and is_tested_triton()

    @cached_property
    def chunk(self) -> int:
        """The tokens of one step."""
        return 64 if self.tuned else 32

    @cached_property
    def walks_all(self) -> bool:
        """Whether a document of one chunk is walked too."""
        return self.tuned or self.states

    @cached_property
    def levels(self) -> int:
        """How many times a chunk can be halved."""
        return self.chunk.bit_length() - 1

    @cached_property
    def terms(self) -> int:
        """Of an operand of a fine product."""
        return 1 if self.exact else 2

    @cached_property
    def surveyed_heads(self) -> int:
        """How many a program of `survey` takes. Eight heads' float32 gates fill a sector of memory."""
        return min(next_power_of_2(self.heads), 8)

    @cached_property
    def far_rows(self) -> bool:
        """Whether even contiguous tensors have a token stride of `FAR_STRIDE` or more."""
        return self.heads * max(self.key_size, self.value_size) >= FAR_STRIDE

    @cached_property
    def columns(self) -> int:
        """The value columns that a program takes at once. From 64 on, a B200 would take the unchecked `tcgen05`."""
        most = 128 if self.narrow and self.key_block <= 128 and not 100 <= self.architecture < 120 else 32
        return min(max(next_power_of_2(self.value_size), 32), most)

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
        return (
            self.key_block if self.tuned else min(self.key_block, 32 if self.by_channel or self.columns == 32 else 64)
        )

    @cached_property
    def key_parts(self) -> int:
        return cdiv(self.key_size, self.key_part)

    @cached_property
    def value_blocks(self) -> int:
        return cdiv(self.value_size, self.columns)

    @cached_property
    def alignment(self) -> int:
        """Every head's row starts at a multiple of this many elements."""
        vector = 16 // self.dtype.itemsize
        return 1 if self.key_size % vector or self.value_size % vector else vector

    @cached_property
    def warps(self) -> Warps:
        """Of the portable kernels, chosen by the simulator's clock."""
        if self.exact:
            return Warps(8, 8, 8)
        return Warps(2, 8 if self.columns == 128 or self.key_block > 128 else 4, 2 if self.by_channel else 4)

    @cached_property
    def stages(self) -> int:
        """How many chunks a portable walk has in flight. Most cards have only 99 KB of shared memory."""
        return 1 if not self.narrow else 3 if self.architecture == 90 else 2
