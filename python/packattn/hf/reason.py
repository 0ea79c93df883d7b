"""Why a batch is refused or not packed, as a value, and the one way to refuse what depends on the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn.compat.torch import assert_async, is_abstract, is_onnx_export

UNPACK = "Pad the batch instead, with one sequence a row"


class Reason(NamedTuple):
    cause: str
    remedy: str | None = None

    def text(self) -> str:
        return self.cause if self.remedy is None else f"{self.cause}. {self.remedy}"


def refuse(condition: Tensor, message: str, wait: bool = False) -> None:
    """Raise if any of `condition` is true. Under compile, and on a GPU unless `wait`, assert on the device."""
    if is_onnx_export():  # It has no assertion, nor some of the operators that would lead to one.
        return
    if is_abstract(condition) or (condition.is_cuda and not wait):
        # CUDA's assertion holds 255 characters.
        assert_async(~condition.any(), f"packattn: {message}"[:254])
    elif holds(condition):
        raise ValueError(f"packattn: {message}")


def holds(condition: Tensor) -> bool:
    """Whether any of `condition` is true, in any example of a `vmap`. This waits for the device."""
    return bool(torch.func.debug_unwrap(condition).any())
