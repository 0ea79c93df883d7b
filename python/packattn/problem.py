"""What the ops hand to a backend, and what they get back."""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn.plan import Plan


class Problem(NamedTuple):
    """Checked inputs. Tensors are `[B, T, H, D]`, or `[T, H, D]` when there is one row."""

    query: Tensor
    key: Tensor
    value: Tensor
    plan: Plan
    scale: float
    softcap: float
    sinks: Tensor | None
    """Contiguous, in the dtype of `lse`."""
    dropout_p: float
    seed: Tensor | None


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    delta: Tensor
    """Shaped like `lse`: each row's sum of `P * dP` (0 if it sees no key), less the gradient of its `lse`."""


def lse_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


def words(tensor: Tensor) -> tuple[int, int, int, int]:
    """The address, and the batch, token and head strides. One row's batch stride is 0, whatever its length."""
    stride = tensor.stride()
    return tensor.data_ptr(), stride[0] if len(stride) == 4 and tensor.shape[0] > 1 else 0, stride[-3], stride[-2]


def strides(tensor: Tensor) -> tuple[int, int, int]:
    return words(tensor)[1:]


# torch parses sizes faster as arguments than as a tuple.


def empty_outputs(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _ = query.shape
    out = query.new_empty(*batch, tokens, heads, value.shape[-1])
    return out, query.new_empty(*batch, heads, tokens, dtype=lse_dtype(query))


def empty_gradients(query: Tensor, key: Tensor, value: Tensor, lse: Tensor) -> Gradients:
    return Gradients(*[tensor.new_empty(*tensor.shape) for tensor in (query, key, value, lse)])
