"""The ops `attend` and `attend_backward`: check, allocate, and launch the kernel that the table gives."""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn import _C
from packattn.attention import table
from packattn.attention.arguments import Arguments, Upstream, empty_gradients, for_kernels, lse_dtype, result_shapes
from packattn.attention.checks import Signature, check, check_upstream
from packattn.core.operator import Operator


class Checked(NamedTuple):
    """What a call needs to know of its arguments' metadata."""

    signature: Signature
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]
    lse_dtype: torch.dtype


def _check(arguments: Arguments, upstream: Upstream | None = None) -> Checked:
    signature = check(arguments)
    if upstream is not None:
        check_upstream(arguments, upstream)
    return Checked(signature, *result_shapes(arguments), lse_dtype(arguments.query))


_check_once = _C.Memo(_check)


def _empty_results(query: Tensor, checked: Checked) -> tuple[Tensor, Tensor]:
    # torch parses sizes faster as arguments than as a tuple.
    return query.new_empty(*checked.out_shape), query.new_empty(*checked.lse_shape, dtype=checked.lse_dtype)


def _forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    checked = _check_once(arguments)
    out, lse = results = _empty_results(arguments.query, checked)
    table.choose_forward(checked.signature).launch(for_kernels(arguments), out, lse)
    return results


def _fake_forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    return _empty_results(arguments.query, _check(arguments))


def _backward(arguments: Arguments, upstream: Upstream) -> tuple[Tensor, ...]:
    kernel = table.choose_backward(_check_once(arguments, upstream).signature)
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
