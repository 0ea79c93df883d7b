"""Checks that several ops make. They read shapes, dtypes and devices only, so they also run on fake tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def is_dtensor(value: Any) -> bool:
    """Asks without importing DTensor, which is slow and which some builds of torch lack."""
    return hasattr(value, "device_mesh")


def check_constants(**numbers: Any) -> None:
    """An op that takes a number also takes a tensor of one element, and would silently drop its gradient."""
    for name in numbers:
        number = numbers[name]
        if (
            number is not None
            and type(number) is not float
            and isinstance(number, Tensor)
            and ((number.requires_grad and torch.is_grad_enabled()) or unpack_dual(number).tangent is not None)
        ):
            raise TypeError(
                f"packattn: {name} is a number and has no gradient, so it cannot be a tensor that needs one"
            )


def check_like(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor is None:  # torch's dispatcher lets None stand for any tensor.
        raise ValueError(f"packattn: {name} must have shape {tuple(shape)}, got None")
    if tensor.dtype not in dtypes:
        raise TypeError(f"packattn: {name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"packattn: {name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"packattn: {name} must be on {device}, got {tensor.device}")
