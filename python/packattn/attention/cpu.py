"""Launches the C++ kernels, in csrc/cpu."""

import torch
from torch import Tensor

from packattn import _C
from packattn.attention.arguments import Arguments, Gradients, Upstream
from packattn.core import machine


def forward(arguments: Arguments, out: Tensor, lse: Tensor) -> None:
    _C.cpu_forward(arguments, out, lse, machine.instruction_set(out.dtype), torch.get_num_threads())


def backward(arguments: Arguments, upstream: Upstream, gradients: Gradients) -> None:
    instruction_set = machine.instruction_set(upstream.out.dtype)
    _C.cpu_backward(arguments, upstream, gradients, instruction_set, torch.get_num_threads())
