"""Runs the host's Python once for each set of shapes.

A model's layers all call an op with the same shapes, and checking those, choosing a kernel and laying out its arguments
take longer than a small pack's kernels. So a function under `replayed` runs only on *metadata* that it has not met:
each tensor's shape, strides, dtype and device, whether it starts on 16 bytes, which tensors are the same object, and
the values of all other arguments. Later calls repeat its *steps* on their own tensors, in the compiled module.

The rules for such a function, and for all that it calls:

- Whatever allocates, writes or reads a tensor's values, or depends on anything but the metadata, goes through
  `step(function, *arguments, **keywords)`. `empty` and a `CachedKernel`'s launch do so themselves.
- A step gets its tensors as arguments, alone or in tuples, and never in a closure. It returns None, a tensor or a tuple
  of tensors, whose metadata follows from that of its arguments.

A call is not remembered if it raises, or if it passes on or returns a tensor that is neither an argument nor a step's
result. Outside a replayed function, and inside another step, a step is a plain call. Dynamo cannot trace one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packattn._C import forget, replayed, step

__all__ = ["as_step", "dense", "dense_copy", "empty", "forget", "replayed", "step"]


def as_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs on every call, as one step. It need keep none of the rules inside."""
    return functools.partial(step, function)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    """`like.new_empty`, as a step."""
    # torch parses sizes faster as arguments than as a tuple, and faster with no keyword.
    keywords: dict[str, Any] = {} if dtype in (None, like.dtype) else {"dtype": dtype}
    if device is not None and device != like.device:
        keywords["device"] = device
    return step(Tensor.new_empty, like, *shape, **keywords)


def dense_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy that starts on 16 bytes, made in steps."""
    return step(Tensor.copy_, empty(tensor, *tensor.shape, dtype=dtype), tensor)


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(dtype).contiguous()`, with any copy made in steps."""
    return tensor if tensor.is_contiguous() and dtype in (None, tensor.dtype) else dense_copy(tensor, dtype)
