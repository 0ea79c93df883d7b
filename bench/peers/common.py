"""What the contenders share: how one declines a case, and how it says what it ran."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from cases.workloads import Shape

Attend = Callable[..., Tensor]


class Skip(Exception):
    """The contender cannot run this case, or has no hope on it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def refuse(shape: Shape, *options: str) -> None:
    for option in options:
        require(not getattr(shape, option), f"has no {option}")


def require_tensor_cores(shape: Shape) -> None:
    require(shape.device == "cuda", "needs a GPU")
    require(shape.dtype != "float32", "has no float32")


def import_peer(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Skip(f"needs {package} (no module {error.name})") from error


def described(attend: Any, kernels: Callable[[], str]) -> Attend:
    """Give a contender's function a way to name the kernels that it chose. It is asked after the first call."""
    attend.kernels = kernels
    return attend
