"""The table of attention's kernels, fastest first.

A forward kernel is launched as `launch(arguments, out, lse)`, and a backward one as `launch(arguments, upstream,
gradients)`. Each writes every element of the contiguous tensors that it is given to fill, and keeps the rules of
`core/replay.py`: it is one step, or is made of steps.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from packattn.attention import cpu, reference
from packattn.attention.checks import Signature
from packattn.core import machine
from packattn.core.checks import DTYPES
from packattn.core.replay import as_step
from packattn.core.table import Choice, Kernel, choose

HALF = (torch.bfloat16, torch.float16)
HALF_AND_SINGLE = (*HALF, torch.float32)

# The tuned GPU kernels leave documents with holes to the portable ones, which they launch themselves.
TUNED = ("softcap", "sinks", "branches", "holes")
CUDA = (*TUNED, "dropout")
GENERAL = (*TUNED, "dropout", "scale_not_positive", "alibi")


def _gpu(name: str) -> Callable[[Signature], Any]:
    """A function of `gpu.py`, which is imported on first use because it needs Triton."""

    def call(signature: Signature) -> Any:
        machine.start_gpu(signature.device)
        return getattr(importlib.import_module("packattn.attention.gpu"), name)(signature)

    return call


FORWARD: tuple[Kernel, ...] = (
    Kernel("C++", lambda _: as_step(cpu.forward), ["cpu"], HALF_AND_SINGLE, GENERAL),
    # The CUDA kernels take each row's maximum before they scale it, so their scale must be positive.
    Kernel("CUDA wgmma", _gpu("load_wgmma_forward"), ["cuda"], HALF, CUDA, _gpu("why_not_wgmma_forward")),
    Kernel("CUDA mma.sync", _gpu("load_mma_forward"), ["cuda"], HALF, CUDA, _gpu("why_not_mma_forward")),
    Kernel("portable Triton", _gpu("load_portable_forward"), ["cuda"], HALF_AND_SINGLE, GENERAL),
    Kernel("PyTorch reference", lambda _: as_step(reference.forward), None, DTYPES, GENERAL),
)
BACKWARD: tuple[Kernel, ...] = (
    Kernel("C++", lambda _: as_step(cpu.backward), ["cpu"], HALF_AND_SINGLE, GENERAL),
    Kernel(
        "Gluon wgmma",
        _gpu("load_gluon_backward"),
        ["cuda"],
        HALF,
        (*TUNED, "dropout", "scale_not_positive"),
        _gpu("why_not_gluon_backward"),
    ),
    Kernel("Gluon mma.sync", _gpu("load_mma_backward"), ["cuda"], HALF, GENERAL, _gpu("why_not_mma_backward")),
    Kernel("portable Triton", _gpu("load_portable_backward"), ["cuda"], HALF_AND_SINGLE, GENERAL),
    Kernel("PyTorch reference", lambda _: as_step(reference.backward), None, DTYPES, GENERAL),
)


@functools.cache
def choose_forward(signature: Signature) -> Choice:
    return choose(FORWARD, signature)


@functools.cache
def choose_backward(signature: Signature) -> Choice:
    return choose(BACKWARD, signature)
