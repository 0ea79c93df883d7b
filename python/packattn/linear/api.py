"""The documented convolution and linear attention, as functions and ops: a plan, and then an inner op on its paths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.compat.torch import is_plain
from packattn.core import library
from packattn.core.checks import check_constants, check_like
from packattn.core.operator import Operator, autocast
from packattn.linear import flops  # noqa: F401  (registers the counts)
from packattn.linear.arguments import Convolution, Recurrence, StatefulRecurrence
from packattn.linear.checks import check_dimensions, check_dispatchable, check_stateful_recurrence, find_reach
from packattn.linear.ops import CONVOLVE, RECUR, RECUR_WITH_STATES
from packattn.linear.paths import Paths, plan_paths
from packattn.linear.segments import join_rows, take_rows
from packattn.plan import Plan, plan_pack
from packattn.plan.checks import check_offsets, check_tree
from packattn.plan.upload import upload

__all__ = ["Paths", "convolve", "plan_paths", "recur", "varlen_conv1d", "varlen_linear_attention"]


def varlen_conv1d(
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    parents: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """A causal depthwise convolution over documents packed end to end, each of which starts from zeros or a state.

    Args:
        x: `[T, C]`.
        weight: `[C, W]`. `weight[:, -1]` meets the token itself. It and `bias` may be float32 beside a 16-bit `x`.
        cu_seqlens: `[documents + 1]` int32 or int64 offsets from 0. Rows past the last offset get zeros.
        bias: `[C]`.
        activation: None or `"silu"`.
        dilation: The distance between two taps, in tokens.
        parents: As `varlen_attention` takes them. A token looks back along its own path.
        initial_state: `[documents, (W - 1) * dilation, C]`, in `x`'s dtype: the tokens before each document. With
            `parents`, only roots read theirs.
        return_state: Whether to return the last tokens of each document or segment too, in that form.

    Returns:
        A contiguous `[T, C]` tensor, or that and the states.

    Example:
        >>> varlen_conv1d(torch.ones(5, 1), torch.ones(1, 2), torch.tensor([0, 3, 5])).flatten()
        tensor([1., 2., 2., 1., 2.])
    """
    arguments = x, weight, cu_seqlens, bias, activation, dilation, parents
    if initial_state is None and not return_state:
        return torch.ops.packattn.varlen_conv1d.default(*arguments)
    results = torch.ops.packattn.varlen_conv1d_with_states.default(*arguments, initial_state)
    return results if return_state else results[0]


def varlen_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    parents: Tensor | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Linear attention over documents packed end to end: the gated delta rule, KDA, Mamba-2 or lightning attention.

    A head's `[K, V]` state `S` starts at zero in each document, unless one is given. For each token:

        S = exp(log_decay) * S
        u = value if beta is None else beta * (value - S.T @ key)
        S = S + outer(key, u)
        out = scale * S.T @ query

    Args:
        query: `[T, Hk, K]`.
        key: `[T, Hk, K]`.
        value: `[T, H, V]`, where `Hk` divides `H`.
        log_decay: `[T, H]`, or `[T, H, K]` for a decay by channel. It may be `-inf`, and a positive one makes the
            state grow. It and `beta` may be float32 beside 16-bit inputs.
        cu_seqlens: `[documents + 1]` int32 or int64 offsets from 0. Rows past the last offset get zeros.
        beta: `[T, H]`, the delta rule's rates.
        scale: The default is `K ** -0.5`.
        parents: As `varlen_attention` takes them. A segment continues from its parent's last state.
        normalize: Whether to scale queries and keys to unit length first, as `x * rsqrt(sum(x^2) + 1e-6)`.
        initial_state: `[documents, H, K, V]`, in float32. With `parents`, only roots read theirs.
        return_state: Whether to return the last state of each document or segment too, in that form.

    Returns:
        A contiguous `[T, H, V]` tensor, or that and the states.

    Example:
        >>> ones = torch.ones(5, 1, 1)
        >>> varlen_linear_attention(ones, ones, ones, torch.zeros(5, 1), torch.tensor([0, 3, 5])).flatten()
        tensor([1., 2., 3., 1., 2.])
    """
    check_constants(scale=scale)
    arguments = query, key, value, log_decay, cu_seqlens, beta, scale, parents, normalize
    if initial_state is None and not return_state:
        return torch.ops.packattn.varlen_linear_attention.default(*arguments)
    results = torch.ops.packattn.varlen_linear_attention_with_states.default(*arguments, initial_state)
    return results if return_state else results[0]


def convolve(
    x: Tensor,
    weight: Tensor,
    paths: Paths,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
) -> Tensor:
    """`varlen_conv1d` on `[B, T, C]`, along the paths of a plan. Padding is skipped, and gets zeros."""
    return torch.ops.packattn.convolve.default(*_convolution(x, weight, paths, bias, activation, dilation))


def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    paths: Paths,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
) -> Tensor:
    """`varlen_linear_attention` on `[B, T, ...]`, along the paths of a plan. Padding is skipped, and gets zeros."""
    check_constants(scale=scale)
    return torch.ops.packattn.recur.default(*_recurrence(query, key, value, log_decay, paths, beta, scale, normalize))


def _convolution(
    x: Tensor, weight: Tensor, paths: Paths, bias: Tensor | None, activation: str | None, dilation: int
) -> Convolution:
    if activation not in (None, "silu"):
        raise ValueError(f"packattn: activation must be None or 'silu', got {activation!r}")
    x, weight, *biases = autocast(x, weight, *([] if bias is None else [bias]))
    arguments = Convolution(
        x, weight, biases[0] if biases else None, *paths.plan, paths.links, bool(activation), dilation
    )
    check_dispatchable(x=x, weight=weight, bias=bias)
    return arguments


def _recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    paths: Paths,
    beta: Tensor | None,
    scale: float | None,
    normalize: bool,
) -> Recurrence:
    query, key, value = autocast(query, key, value)
    tables = *paths.plan, paths.runs_before, paths.runs
    arguments = Recurrence(query, key, value, _cast_gate(log_decay), _cast_gate(beta), *tables, scale, normalize)
    check_dispatchable(query=query, key=key, value=value, log_decay=log_decay, beta=beta)
    return arguments


def _cast_gate(gate: Any) -> Any:
    """Autocast leaves a float32 gate alone: a decay's rounding would add up over a document."""
    return gate if gate is None or gate.dtype == torch.float32 else autocast(gate)[0]


def _plan(keys: int, tensor: Tensor, cu_seqlens: Tensor, parents: Tensor | None) -> Plan:
    tokens = tensor.shape[0], tensor.shape[0]
    return plan_pack(cu_seqlens, None, parents, tokens, True, (-1, -1), tensor.device, is_plain(keys))


def _call(operator: Operator, keys: int, arguments: Any) -> Any:
    return operator.call_plainly(keys, arguments) if is_plain(keys) else operator.op(*arguments)


def _beside(tensor: Tensor, cu_seqlens: Tensor, parents: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The offsets and `parents`, on a tensor's device."""
    tokens, device = tensor.shape[0], tensor.device
    check_dispatchable(cu_seqlens=cu_seqlens, parents=parents)
    check_offsets(cu_seqlens, None, (tokens, tokens), device)
    if parents is not None:
        check_tree(cu_seqlens, parents, tokens, -1, device)
        parents = upload("parents", parents, tokens, device).to(device)
    return upload("cu_seqlens", cu_seqlens, tokens, device).to(device), parents


# The convolution's composite ops


def _check_pack_to_convolve(x: Tensor, weight: Tensor) -> None:
    check_dimensions("x", x, "tokens", "channels")
    check_dimensions("weight", weight, "channels", "width")


def _varlen_conv1d(
    keyset: torch.DispatchKeySet,
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    parents: Tensor | None = None,
) -> Tensor:
    _check_pack_to_convolve(x, weight)
    keys = keyset.raw_repr()
    paths = plan_paths(_plan(keys, x, cu_seqlens, parents))
    return _call(CONVOLVE, keys, _convolution(x, weight, paths, bias, activation, dilation))


def _varlen_conv1d_with_states(
    keyset: torch.DispatchKeySet,
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    parents: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A state is tokens. So the initial ones join the pack ahead of their documents, and the last are read from it."""
    _check_pack_to_convolve(x, weight)
    check_dispatchable(x=x, initial_state=initial_state)
    (x,), reach = autocast(x), find_reach(weight.shape[1], dilation)
    offsets, parents = _beside(x, cu_seqlens, parents)
    before = 0 if initial_state is None else reach
    offsets, places, history, tails = torch.ops.packattn.plan_history(offsets, parents, x.shape[0], before, reach)
    if initial_state is not None:
        (initial_state,) = autocast(initial_state)
        check_like("initial_state", initial_state, (*tails.shape, x.shape[1]), (x.dtype,), x.device)
        x = join_rows(x, places, initial_state.flatten(0, 1), history)
    out = _varlen_conv1d(keyset, x, weight, offsets, bias, activation, dilation, parents)
    if initial_state is not None:
        return out.index_select(0, places), take_rows(x, tails)
    state = take_rows(x if x.shape[0] else pad(x, (0, 0, 0, 1)), tails.clamp(min=0))
    return out, state.masked_fill(tails[..., None] < 0, 0)


# Linear attention's composite ops


def _check_pack_to_recur(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_dimensions(name, tensor, "tokens", "heads", "head size")


def _varlen_linear_attention(
    keyset: torch.DispatchKeySet,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    parents: Tensor | None = None,
    normalize: bool = False,
) -> Tensor:
    _check_pack_to_recur(query, key, value)
    keys = keyset.raw_repr()
    paths = plan_paths(_plan(keys, query, cu_seqlens, parents))
    return _call(RECUR, keys, _recurrence(query, key, value, log_decay, paths, beta, scale, normalize))


def _varlen_linear_attention_with_states(
    keyset: torch.DispatchKeySet,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    parents: Tensor | None = None,
    normalize: bool = False,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The inner op knows nothing of empty segments in a tree, so states are handed through them here."""
    _check_pack_to_recur(query, key, value)
    check_dispatchable(initial_state=initial_state)
    keys, (offsets, parents) = keyset.raw_repr(), _beside(query, cu_seqlens, parents)
    plan = _plan(keys, query, offsets, parents)
    tensors = _recurrence(query, key, value, log_decay, Paths(plan), beta, scale, normalize)[:5]
    arguments = StatefulRecurrence._make((*tensors, *plan, offsets, initial_state, scale, normalize))
    if parents is None:
        return _call(RECUR_WITH_STATES, keys, arguments)
    roots, holders = torch.ops.packattn.plan_segments(offsets, parents, query.shape[0])
    if initial_state is not None:
        check_stateful_recurrence(arguments)
        arguments = arguments._replace(initial_state=take_rows(initial_state, roots))
    out, state = _call(RECUR_WITH_STATES, keys, arguments)
    return out, take_rows(state, holders)


_CONVOLUTION = (
    "Tensor x, Tensor weight, Tensor cu_seqlens, Tensor? bias=None, str? activation=None, int dilation=1, "
    "Tensor? parents=None"
)
_RECURRENCE = (
    "Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor cu_seqlens, Tensor? beta=None, "
    "float? scale=None, Tensor? parents=None, bool normalize=False"
)
_STATES = "Tensor? initial_state=None) -> (Tensor out, Tensor state)"
library.define_composite(f"varlen_conv1d({_CONVOLUTION}) -> Tensor", _varlen_conv1d)
library.define_composite(f"varlen_conv1d_with_states({_CONVOLUTION}, {_STATES}", _varlen_conv1d_with_states)
library.define_composite(f"varlen_linear_attention({_RECURRENCE}) -> Tensor", _varlen_linear_attention)
library.define_composite(
    f"varlen_linear_attention_with_states({_RECURRENCE}, {_STATES}", _varlen_linear_attention_with_states
)
