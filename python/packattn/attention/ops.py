"""The ops `attend` and `attend_backward`: check, allocate, and launch the kernel that the table gives."""

import torch
from torch import Tensor

from packattn.attention import table
from packattn.attention.arguments import Arguments, Upstream, empty_gradients, for_kernels, lse_dtype, result_shapes
from packattn.attention.checks import check, check_upstream
from packattn.core.operator import Operator
from packattn.core.replay import empty, step


def _empty_results(arguments: Arguments) -> tuple[Tensor, Tensor]:
    query, (out_shape, lse_shape) = arguments.query, result_shapes(arguments)
    return empty(query, *out_shape), empty(query, *lse_shape, dtype=lse_dtype(query))


def _forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    kernel = table.choose_forward(check(arguments))
    out, lse = _empty_results(arguments)
    kernel.launch(for_kernels(arguments), out, lse)
    return out, lse


def _fake_forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    check(arguments)
    return _empty_results(arguments)


def _backward(arguments: Arguments, upstream: Upstream) -> tuple[Tensor | None, ...]:
    kernel = table.choose_backward(check(arguments))
    check_upstream(arguments, upstream)
    arguments, gradients = for_kernels(arguments), empty_gradients(arguments, upstream.lse)
    kernel.launch(arguments, upstream, gradients)
    sinks = arguments.sinks
    grad_sinks = None if sinks is None else step(_sink_gradient, sinks, upstream.lse, gradients.delta)
    return gradients.query, gradients.key, gradients.value, grad_sinks


def _fake_backward(arguments: Arguments, upstream: Upstream) -> tuple[Tensor | None, ...]:
    gradients, sinks = empty_gradients(arguments, upstream.lse), arguments.sinks
    return gradients.query, gradients.key, gradients.value, None if sinks is None else empty(upstream.lse, *sinks.shape)


def _sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, so its score's gradient in each row is its probability times `-delta`."""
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
