"""The ops `attend` and `attend_backward`: check, allocate, and launch the kernel that the table gives."""

import torch
from torch import Tensor

from packattn.attention import table
from packattn.attention.arguments import Arguments, Upstream, empty_gradients, empty_outputs, for_kernels
from packattn.attention.checks import check, check_upstream
from packattn.core.operator import Operator


def _forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    kernel = table.choose_forward(check(arguments))
    out, lse = empty_outputs(arguments.query, arguments.value)
    kernel.launch(for_kernels(arguments), out, lse)
    return out, lse


def _fake_forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    check(arguments)
    return empty_outputs(arguments.query, arguments.value)


def _backward(arguments: Arguments, upstream: Upstream) -> tuple[Tensor, ...]:
    kernel = table.choose_backward(check(arguments))
    check_upstream(arguments, upstream)
    arguments, gradients = for_kernels(arguments), empty_gradients(arguments, upstream.lse)
    kernel.launch(arguments, upstream, gradients)
    grad_sinks = _sink_gradient(arguments.sinks, upstream.lse, gradients.delta)
    return gradients.query, gradients.key, gradients.value, grad_sinks


def _fake_backward(arguments: Arguments, upstream: Upstream) -> tuple[Tensor, ...]:
    gradients, sinks = empty_gradients(arguments, upstream.lse), arguments.sinks
    return gradients.query, gradients.key, gradients.value, upstream.lse.new_empty(0 if sinks is None else sinks.shape)


def _sink_gradient(sinks: Tensor | None, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient in each row is its probability times `-delta`."""
    if sinks is None:
        return lse.new_empty(0)
    # A sink of -inf has no weight, even in a row whose lse is -inf too.
    weights = (sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
    terms = (weights * delta).movedim(-2, 0).flatten(1)
    # On the CPU the order of a sum depends on the thread count, and that of a running sum does not.
    return -(torch.nn.functional.pad(terms, (1, 0)).cumsum(1)[:, -1] if terms.is_cpu else terms.sum(1))


ATTEND = Operator(
    "attend",
    arguments=Arguments,
    results=("out", "lse"),
    upstream=Upstream,
    differentiable=("query", "key", "value", "sinks"),
    forward=_forward,
    backward=_backward,
    fake_forward=_fake_forward,
    fake_backward=_fake_backward,
)
