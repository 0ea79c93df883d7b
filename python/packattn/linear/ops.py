"""The ops `convolve` and `recur`, with their backwards: check, allocate, and launch the kernel that the table gives."""

from typing import Any

import torch
from torch import Tensor

from packattn.core.checks import check_like
from packattn.core.operator import Operator
from packattn.core.replay import as_step, replayed
from packattn.core.table import Choice
from packattn.linear import table
from packattn.linear.arguments import Convolution, ConvolutionGradients, Recurrence, RecurrenceGradients, Upstream
from packattn.linear.checks import check_convolution, check_recurrence
from packattn.linear.paths import with_verified_paths

_check_convolution_once, _check_recurrence_once = replayed(check_convolution), replayed(check_recurrence)


def _empty(like: Tensor) -> Tensor:
    return like.new_empty(*like.shape)


def _check_upstream(upstream: Upstream, like: Tensor) -> None:
    check_like("grad_out", upstream.grad_out, like.shape, (like.dtype,), like.device)


def _with_batch(record: Any, names: tuple[str, ...]) -> Any:
    return record._replace(**{name: each[None] for name in names if (each := getattr(record, name)) is not None})


# The convolution


def _launch_convolution(
    kernel: Choice, arguments: Convolution, out: Tensor, gradients: ConvolutionGradients | None
) -> None:
    if out.ndim == 2:
        arguments, out = _with_batch(arguments, ("x",)), out[None]
        gradients = gradients and _with_batch(gradients, ("x",))
    if out.numel():
        kernel.launch(with_verified_paths(arguments), out, gradients)
    elif gradients:
        gradients.taps.zero_()


def _fake_convolve(arguments: Convolution) -> Tensor:
    check_convolution(arguments)
    return _empty(arguments.x)


def _convolve(arguments: Convolution) -> Tensor:
    kernel, out = table.choose_convolution(_check_convolution_once(arguments)), _empty(arguments.x)
    _launch_convolution(kernel, arguments, out, None)
    return out


def _empty_convolution_gradients(arguments: Convolution, upstream: Upstream) -> tuple[Tensor, ...]:
    _check_upstream(upstream, arguments.x)
    weight, bias = arguments.weight, arguments.bias
    return _empty(arguments.x), _empty(weight), weight.new_empty(0 if bias is None else bias.shape)


def _convolve_backward(arguments: Convolution, upstream: Upstream) -> tuple[Tensor, ...]:
    kernel = table.choose_convolution(_check_convolution_once(arguments))
    grad_x, grad_weight, grad_bias = _empty_convolution_gradients(arguments, upstream)
    channels, width = grad_weight.shape
    taps = grad_x.new_empty(width + 1, channels, dtype=torch.promote_types(grad_x.dtype, torch.float32))
    _launch_convolution(kernel, arguments, upstream.grad_out, ConvolutionGradients(grad_x, taps))
    return grad_x, grad_weight.copy_(taps[:-1].T), grad_bias if arguments.bias is None else grad_bias.copy_(taps[-1])


CONVOLVE = Operator(
    "convolve",
    arguments=Convolution,
    results=("out",),
    upstream=Upstream,
    differentiable=("x", "weight", "bias"),
    forward=as_step(_convolve),
    backward=as_step(_convolve_backward),
    fake_forward=_fake_convolve,
    fake_backward=_empty_convolution_gradients,
)


# Linear attention


def _launch_recurrence(
    kernel: Choice, arguments: Recurrence, out: Tensor, gradients: RecurrenceGradients | None
) -> None:
    if out.ndim == 3:
        arguments, out = _with_batch(arguments, RecurrenceGradients._fields), out[None]
        gradients = gradients and _with_batch(gradients, RecurrenceGradients._fields)
    if out.numel():
        kernel.launch(with_verified_paths(arguments), out, gradients)


def _fake_recur(arguments: Recurrence) -> Tensor:
    check_recurrence(arguments)
    return _empty(arguments.value)


def _recur(arguments: Recurrence) -> Tensor:
    kernel, out = table.choose_recurrence(_check_recurrence_once(arguments)), _empty(arguments.value)
    _launch_recurrence(kernel, arguments, out, None)
    return out


def _empty_recurrence_gradients(arguments: Recurrence, upstream: Upstream) -> tuple[Tensor, ...]:
    _check_upstream(upstream, arguments.value)
    inputs = (getattr(arguments, name) for name in RecurrenceGradients._fields)
    return tuple(arguments.value.new_empty(0) if each is None else _empty(each) for each in inputs)


def _recur_backward(arguments: Recurrence, upstream: Upstream) -> tuple[Tensor, ...]:
    kernel = table.choose_recurrence(_check_recurrence_once(arguments))
    results = _empty_recurrence_gradients(arguments, upstream)
    gradients = RecurrenceGradients(*results)
    _launch_recurrence(
        kernel, arguments, upstream.grad_out, gradients._replace(beta=None) if arguments.beta is None else gradients
    )
    return results


RECUR = Operator(
    "recur",
    arguments=Recurrence,
    results=("out",),
    upstream=Upstream,
    differentiable=RecurrenceGradients._fields,
    forward=as_step(_recur),
    backward=as_step(_recur_backward),
    fake_forward=_fake_recur,
    fake_backward=_empty_recurrence_gradients,
)
