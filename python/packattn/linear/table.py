"""The tables of the two ops' kernels, fastest first.

A kernel is launched as `launch(arguments, out, None)` for the forward, and as `launch(arguments, grad_out, gradients)`
for the backward. Linear attention's also takes its `States` or None. Its tensors have a batch dimension and at least
one token. It writes every element of the contiguous tensors that it is given to fill.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from packattn.core import machine
from packattn.core.checks import DTYPES
from packattn.core.table import Choice, Kernel, choose
from packattn.linear import cpu, reference
from packattn.linear.checks import ConvolutionSignature, RecurrenceSignature

COMPILED = (torch.bfloat16, torch.float16, torch.float32)
CONVOLUTION_OPTIONS = ("silu",)
RECURRENCE_OPTIONS = ("delta", "by_channel", "branches", "holes", "normalize", "states")


def _gpu(name: str) -> Callable[[Any], Any]:
    """A function of `gpu.py`, which is imported on first use because it needs Triton."""

    def load(signature: Any) -> Any:
        machine.start_gpu(signature.device)
        return getattr(importlib.import_module("packattn.linear.gpu"), name)(signature)

    return load


def _needs_ampere(signature: Any) -> str:
    found = machine.architecture(signature.device)
    return "" if found >= 80 else f"its tiles need compute capability 8.0, and this GPU has {found / 10}"


CONVOLUTION = (
    Kernel("C++", lambda _: cpu.convolve, ["cpu"], COMPILED, CONVOLUTION_OPTIONS),
    Kernel("Triton", _gpu("load_convolution"), ["cuda"], COMPILED, CONVOLUTION_OPTIONS),
    Kernel("PyTorch reference", lambda _: reference.convolve, None, DTYPES, CONVOLUTION_OPTIONS),
)
RECURRENCE = (
    Kernel("C++", lambda _: cpu.recur, ["cpu"], COMPILED, RECURRENCE_OPTIONS),
    Kernel("Triton", _gpu("load_recurrence"), ["cuda"], COMPILED, RECURRENCE_OPTIONS, _needs_ampere),
    Kernel("PyTorch reference", lambda _: reference.recur, None, DTYPES, RECURRENCE_OPTIONS),
)


@functools.cache
def choose_convolution(signature: ConvolutionSignature) -> Choice:
    return choose(CONVOLUTION, signature)


@functools.cache
def choose_recurrence(signature: RecurrenceSignature) -> Choice:
    return choose(RECURRENCE, signature)
