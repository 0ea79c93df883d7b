"""Launches the C++ kernels, in csrc/cpu/linear. They take each tensor as `[B, T, heads, size]`, and float32 gates."""

import torch
from torch import Tensor

from packattn import _C
from packattn.core import machine
from packattn.linear.arguments import Convolution, ConvolutionGradients, Recurrence, RecurrenceGradients, States


def _machine() -> tuple[int, int]:
    return machine.instruction_set(torch.float32), torch.get_num_threads()


def convolve(arguments: Convolution, out: Tensor, gradients: ConvolutionGradients | None) -> None:
    weight, bias = arguments.weight, arguments.bias
    taps = torch.cat([weight.T, weight.new_zeros(1, len(weight)) if bias is None else bias[None]]).float()
    grad_x, grad_taps = (None, None) if gradients is None else (gradients.x[:, :, None], gradients.taps)
    _C.cpu_convolve(
        arguments._replace(x=arguments.x[:, :, None]), taps, out[:, :, None], grad_x, grad_taps, *_machine()
    )


def _widen(gate: Tensor) -> Tensor:
    return (gate if gate.ndim == 4 else gate[..., None]).float()


def recur(arguments: Recurrence, out: Tensor, gradients: RecurrenceGradients | None, states: States | None) -> None:
    beta = None if arguments.beta is None else _widen(arguments.beta)
    arguments = arguments._replace(log_decay=_widen(arguments.log_decay), beta=beta)
    if gradients is None:
        _C.cpu_recur(arguments, out, None, states, *_machine())
        return
    wide = {name: _widen(gate) for name in ("log_decay", "beta") if (gate := getattr(gradients, name)) is not None}
    _C.cpu_recur(arguments, out, gradients._replace(**wide), states, *_machine())
    for name, written in wide.items():
        if (gate := getattr(gradients, name)).dtype != torch.float32:
            gate.copy_(written.view_as(gate))
