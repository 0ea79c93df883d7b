"""The records in which the two ops' arguments and gradients travel.

An op's schema is made from its record's fields, and exported programs hold it. So a new field comes last, with a
default. Tensors may leave out their batch dimension when there is one row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# What `normalize` adds to a sum of squares. csrc/cpu/linear/chunk.h mirrors it.
NORM_EPSILON = 1e-6


class Convolution(NamedTuple):
    """The arguments of the op `convolve`."""

    x: Tensor
    """`[B, T, C]`."""
    weight: Tensor
    """`[C, W]`."""
    bias: Tensor | None
    queries: Tensor
    """This field and the next three are the `Plan`, and the one after them is from its `Paths`."""
    keys: Tensor
    slots: Tensor
    cuts: str
    links: Tensor | None
    silu: bool
    dilation: int


class ConvolutionGradients(NamedTuple):
    x: Tensor
    taps: Tensor
    """`[W + 1, C]`, in float32 or float64: the gradients of the transposed weight, and then of the bias."""


class Recurrence(NamedTuple):
    """The arguments of the op `recur`."""

    query: Tensor
    """`[B, T, Hk, K]`, as `key` is."""
    key: Tensor
    value: Tensor
    """`[B, T, H, V]`."""
    log_decay: Tensor
    """`[B, T, H]` or `[B, T, H, K]`."""
    beta: Tensor | None
    queries: Tensor
    """This field and the next three are the `Plan`, and the two after them are its `Paths`' tables of runs."""
    keys: Tensor
    slots: Tensor
    cuts: str
    chunks_before: Tensor | None
    chunks: Tensor | None
    scale: float | None
    normalize: bool = False

    @property
    def output_scale(self) -> float:
        """`scale`, or its default."""
        return self.key.shape[-1] ** -0.5 if self.scale is None else self.scale


class StatefulRecurrence(NamedTuple):
    """The arguments of the op `recur_with_states`, which takes one row with no batch dimension and no holes."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None
    queries: Tensor
    keys: Tensor
    slots: Tensor
    cuts: str
    offsets: Tensor
    """`[segments + 1]`, on the tensors' device: those that the plan was made from."""
    initial_state: Tensor | None
    """`[segments, H, K, V]`. A segment reads its own unless it continues a token. An empty one returns it."""
    scale: float | None
    normalize: bool

    @property
    def recurrence(self) -> Recurrence:
        """The call without its states."""
        tensors = self.query, self.key, self.value, self.log_decay, self.beta
        return Recurrence(
            *tensors, self.queries, self.keys, self.slots, self.cuts, None, None, self.scale, self.normalize
        )

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.offsets.shape[0] - 1, self.value.shape[1], self.key.shape[2], self.value.shape[2]

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float64 if self.value.dtype == torch.float64 else torch.float32


class States(NamedTuple):
    """A call's states, as a kernel takes them. All are contiguous."""

    segments: Tensor
    """`[T]` int32: the segment of each token."""
    initial: Tensor
    """`[segments, H, K, V]`, as `carried` is."""
    carried: Tensor
    """The forward puts here the state that each segment with tokens leaves. The backward finds that state's gradient
    here, and replaces it by the gradient of the segment's initial state."""


class RecurrenceGradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None


class Upstream(NamedTuple):
    """What a backward takes besides the arguments. It needs nothing that the forward found."""

    grad_out: Tensor


class StatefulUpstream(NamedTuple):
    grad_out: Tensor | None
    grad_state: Tensor | None
