"""The inner ops and their backwards: check, allocate, and launch the kernel that the table gives."""

from typing import Any

import torch
from torch import Tensor

from packattn.core.checks import check_like
from packattn.core.operator import Operator
from packattn.core.replay import as_step, replayed
from packattn.core.table import Choice
from packattn.linear import table
from packattn.linear.arguments import (
    Convolution,
    ConvolutionGradients,
    Recurrence,
    RecurrenceGradients,
    StatefulRecurrence,
    StatefulUpstream,
    States,
    Upstream,
)
from packattn.linear.checks import check_convolution, check_recurrence, check_state, check_stateful_recurrence
from packattn.linear.paths import with_verified_paths
from packattn.linear.segments import number_segments

_check_convolution_once, _check_recurrence_once = replayed(check_convolution), replayed(check_recurrence)
_check_stateful_once = replayed(check_stateful_recurrence)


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
    kernel: Choice,
    arguments: Recurrence,
    out: Tensor,
    gradients: RecurrenceGradients | None,
    states: States | None = None,
) -> None:
    if out.ndim == 3:
        arguments, out = _with_batch(arguments, RecurrenceGradients._fields), out[None]
        gradients = gradients and _with_batch(gradients, RecurrenceGradients._fields)
    if out.numel():
        kernel.launch(
            with_verified_paths(arguments, None if states is None else states.segments), out, gradients, states
        )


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


def _differentiate(
    kernel: Choice, arguments: Recurrence, upstream: Upstream, states: States | None = None
) -> tuple[Tensor, ...]:
    results = _empty_recurrence_gradients(arguments, upstream)
    gradients = RecurrenceGradients(*results)
    gradients = gradients._replace(beta=None) if arguments.beta is None else gradients
    _launch_recurrence(kernel, arguments, upstream.grad_out, gradients, states)
    return results


def _recur_backward(arguments: Recurrence, upstream: Upstream) -> tuple[Tensor, ...]:
    return _differentiate(table.choose_recurrence(_check_recurrence_once(arguments)), arguments, upstream)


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


# Linear attention with states


def _new_states(arguments: StatefulRecurrence, source: Tensor | None) -> Tensor:
    """A contiguous copy of some states, or zeros."""
    states = arguments.value.new_empty(arguments.state_shape, dtype=arguments.state_dtype)
    return states.zero_() if source is None else states.copy_(source)


def _states(arguments: StatefulRecurrence, initial: Tensor, carried: Tensor) -> States | None:
    """With no segment there is no state to index."""
    return States(number_segments(arguments.offsets, len(arguments.value)), initial, carried) if len(carried) else None


def _fake_recur_with_states(arguments: StatefulRecurrence) -> tuple[Tensor, Tensor]:
    check_stateful_recurrence(arguments)
    return _empty(arguments.value), _new_states(arguments, None)


def _choose_stateful(arguments: StatefulRecurrence) -> Choice:
    signature = _check_stateful_once(arguments)
    return table.choose_recurrence(signature if len(arguments.offsets) > 1 else check_recurrence(arguments.recurrence))


def _recur_with_states(arguments: StatefulRecurrence) -> tuple[Tensor, Tensor]:
    kernel, out = _choose_stateful(arguments), _empty(arguments.value)
    # A segment has read its initial state before it writes its last.
    state = _new_states(arguments, arguments.initial_state)
    _launch_recurrence(kernel, arguments.recurrence, out, None, _states(arguments, state, state))
    return out, state


def _split_upstream(arguments: StatefulRecurrence, upstream: StatefulUpstream) -> tuple[Upstream, Tensor]:
    """The output's gradient, and a copy of the states' gradient. One that is absent is zeros."""
    check_state("grad_state", upstream.grad_state, arguments)
    grad_out = _empty(arguments.value).zero_() if upstream.grad_out is None else upstream.grad_out
    return Upstream(grad_out), _new_states(arguments, upstream.grad_state)


def _fake_stateful_gradients(arguments: StatefulRecurrence, upstream: StatefulUpstream) -> tuple[Tensor, ...]:
    of_out, carried = _split_upstream(arguments, upstream)
    return *_empty_recurrence_gradients(arguments.recurrence, of_out), carried


def _recur_with_states_backward(arguments: StatefulRecurrence, upstream: StatefulUpstream) -> tuple[Tensor, ...]:
    kernel, initial = _choose_stateful(arguments), arguments.initial_state
    of_out, carried = _split_upstream(arguments, upstream)
    states = _states(arguments, _new_states(arguments, None) if initial is None else initial.contiguous(), carried)
    return *_differentiate(kernel, arguments.recurrence, of_out, states), carried


RECUR_WITH_STATES = Operator(
    "recur_with_states",
    arguments=StatefulRecurrence,
    results=("out", "state"),
    upstream=StatefulUpstream,
    differentiable=(*RecurrenceGradients._fields, "initial_state"),
    forward=as_step(_recur_with_states),
    backward=as_step(_recur_with_states_backward),
    fake_forward=_fake_recur_with_states,
    fake_backward=_fake_stateful_gradients,
)
