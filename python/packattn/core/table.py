"""Picks a kernel from a table in which each one declares what it serves."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from packattn.core import machine


class Kernel(NamedTuple):
    """A row of a table.

    An operator describes a call by a hashable *signature*, which holds no length. It has a `device`, a `dtype`,
    `options`, which is a NamedTuple of flags, and whatever else the operator's kernels depend on.
    """

    name: str
    load: Callable[[Any], Callable[..., None]]
    """Takes a signature that the kernel serves, and returns the function that launches it."""
    devices: Collection[str] | None
    """As `machine.kind` names them, or None for any."""
    dtypes: Collection[torch.dtype]
    options: Collection[str]
    """The flags that may be on. So a new option is refused until a kernel lists it."""
    declines: Callable[[Any], str] = lambda signature: ""
    """Any other reason not to serve a signature, such as a shape or an architecture, or "" if there is none."""


class Choice(NamedTuple):
    name: str
    launch: Callable[..., None]
    passed_over: dict[str, str]
    """Why each earlier kernel for this kind of device does not serve."""

    def __str__(self) -> str:
        reasons = dict.fromkeys(self.passed_over.values())
        return f"{self.name} ({'; '.join(reasons)})" if reasons else self.name


def choose(table: Sequence[Kernel], signature: Any) -> Choice:
    """The first kernel that serves a signature. This is slow, so an operator caches its choices."""
    kind = machine.kind(signature.device)
    passed_over: dict[str, str] = {}
    for kernel in table:
        if kernel.devices is not None and kind not in kernel.devices:
            continue
        if not (reason := _why_not(kernel, signature)):
            return Choice(kernel.name, kernel.load(signature), passed_over)
        passed_over[kernel.name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in passed_over.items())
    raise NotImplementedError(f"packattn: no kernel serves this call on {signature.device}. {reasons}")


def _why_not(kernel: Kernel, signature: Any) -> str:
    if signature.dtype not in kernel.dtypes:
        return f"no faster kernel takes {str(signature.dtype).removeprefix('torch.')}"
    for option, is_on in signature.options._asdict().items():
        if is_on and option not in kernel.options:
            return f"{option} is on"
    return kernel.declines(signature)
