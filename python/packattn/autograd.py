"""The autograd kernels of `attend` and of its backward.

A trip from Python through the dispatcher and back costs as much as attention on a short document. So a *plain* call,
which nothing is watching, goes straight to the backend.
"""

import functools
import operator
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from packattn import ops, shortcut
from packattn.plan import Plan
from packattn.problem import Problem


def _bits(*keys: DispatchKey) -> int:
    return functools.reduce(operator.or_, map(DispatchKeySet, keys)).raw_repr()


_AUTOGRAD = _bits(DispatchKey.AutogradFunctionality)
_PLAIN_CPU = _AUTOGRAD | _bits(DispatchKey.CPU)
# An ordinary tensor also has the last three keys. They do not reach these ops.
_PLAIN = _PLAIN_CPU | _bits(
    DispatchKey.CUDA, DispatchKey.ADInplaceOrView, DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA
)


def is_plain(keyset: DispatchKeySet) -> bool:
    """Whether a call has only autograd and a device ahead: no mode, subclass, fake tensor, tracer or transform."""
    return keyset.raw_repr() | _PLAIN == _PLAIN


def is_plain_on_cpu(keyset: DispatchKeySet) -> bool:
    return keyset.raw_repr() | _PLAIN_CPU == _PLAIN_CPU


def _redispatch(op: Any, keyset: DispatchKeySet, inputs: tuple[Any, ...]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.default.redispatch(keyset & torch._C._after_autograd_keyset, *inputs)


def _identify(saved: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Changes if a hook or an assignment to `.data` replaces `out`, `lse`, `query`, `key`, `value` or the plan."""
    return *map(Tensor.data_ptr, saved), saved[2].shape, saved[3].shape, saved[4].shape


class Attend(torch.autograd.Function):
    """Takes the four inputs that have gradients, then the keyset, all the op's inputs and a plain call's problem."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        keyset, inputs, problem = arguments[4:]
        outputs = ops.run_forward(problem) if problem else _redispatch(torch.ops.packattn.attend, keyset, inputs)
        sinks, seed = inputs[3], problem.seed if problem else inputs[4]
        saved = *outputs, *inputs[:3], *(problem.plan[:3] if problem else inputs[5:8])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved, sinks, seed)
        ctx.options = inputs[8:]
        ctx.checked = (_identify(saved), problem.scale) if problem and sinks is None else None
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad_out, grad_lse), saved = grads, ctx.saved_tensors
        out, lse, query, key, value, queries, keys, slots, sinks, seed = saved
        if grad_out is None:
            grad_out = torch.zeros_like(out)
        # The forward has checked what it saved, and autograd has checked grad_out against out.
        if ctx.checked and grad_lse is None and _is_plain_gradient(grad_out) and ctx.checked[0] == _identify(saved[:8]):
            cuts, _, softcap, dropout_p = ctx.options
            plan = Plan(queries, keys, slots, cuts)
            problem = Problem(query, key, value, plan, ctx.checked[1], softcap, None, dropout_p, seed)
            return *ops.run_backward(problem, out, lse, grad_out, None)[:3], None, None, None, None
        *gradients, grad_sinks = torch.ops.packattn.attend_backward.default(
            grad_out, grad_lse, out, lse, query, key, value, sinks, seed, queries, keys, slots, *ctx.options
        )
        return *gradients, None if sinks is None else grad_sinks.to(sinks.dtype), None, None, None


def is_plain_tensor(tensor: Tensor) -> bool:
    """As `is_plain`, for code that the dispatcher has not called."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return is_plain(torch._C._dispatch_keys(tensor))


def _is_plain_gradient(grad_out: Tensor) -> bool:
    return not torch.is_grad_enabled() and is_plain_tensor(grad_out)


class Differentiate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: DispatchKeySet, *inputs: Any) -> tuple[Tensor, ...]:
        return _redispatch(torch.ops.packattn.attend_backward, keyset, inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> None:
        raise NotImplementedError("packattn has no second derivative: its gradients cannot be differentiated again")


# Function.apply's Python half serves only torch.func's transforms, and a plain call is under none.
_apply_plainly = super(torch.autograd.Function, Attend).apply  # type: ignore[misc]


def _needs_grad(keyset: DispatchKeySet, inputs: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs) and bool(keyset.raw_repr() & _AUTOGRAD)


def attend_plainly(keyset: DispatchKeySet, inputs: tuple[Any, ...], own_plan: bool) -> tuple[Tensor, Tensor]:
    problem, differentiable = ops.make_problem(*inputs, own_plan), inputs[:4]  # type: ignore[call-arg]
    if _needs_grad(keyset, differentiable):
        return _apply_plainly(*differentiable, keyset, inputs, problem)
    return ops.run_forward(problem)


def _attend(keyset: DispatchKeySet, *inputs: Any) -> tuple[Tensor, Tensor]:
    if is_plain_on_cpu(keyset) and not _needs_grad(keyset, inputs[:4]):
        return shortcut.attend(*inputs)
    if is_plain(keyset):
        return attend_plainly(keyset, inputs, False)
    if _needs_grad(keyset, inputs):
        return Attend.apply(*inputs[:4], keyset, inputs, None)
    return _redispatch(torch.ops.packattn.attend, keyset, inputs)


def _attend_backward(keyset: DispatchKeySet, *inputs: Any) -> tuple[Tensor, ...]:
    if _needs_grad(keyset, inputs):
        return Differentiate.apply(keyset, *inputs)
    return (
        ops.attend_backward(*inputs)
        if is_plain(keyset)
        else _redispatch(torch.ops.packattn.attend_backward, keyset, inputs)
    )


ops.implement("attend", _attend, "Autograd", with_keyset=True)
ops.implement("attend_backward", _attend_backward, "Autograd", with_keyset=True)
ops.hide_from_dynamo(Attend.backward)
