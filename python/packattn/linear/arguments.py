"""The records in which the two ops' arguments and gradients travel.

An op's schema is made from its record's fields, and exported programs hold it. So a new field comes last, with a
default. Tensors may leave out their batch dimension when there is one row.
"""

from typing import NamedTuple

from torch import Tensor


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
    """This field and the next three are the `Plan`, and the two after them are from its `Paths`."""
    keys: Tensor
    slots: Tensor
    cuts: str
    chunks_before: Tensor | None
    chunks: Tensor | None
    scale: float | None

    @property
    def output_scale(self) -> float:
        """`scale`, or its default."""
        return self.key.shape[-1] ** -0.5 if self.scale is None else self.scale


class RecurrenceGradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None


class Upstream(NamedTuple):
    """What a backward takes besides the arguments. It needs nothing that the forward found."""

    grad_out: Tensor
