"""The documented convolution and linear attention, as functions and ops: a plan, and then an inner op on its paths."""

from typing import Any

import torch
from torch import Tensor

from packattn.compat.torch import is_plain
from packattn.core import library
from packattn.core.checks import check_constants
from packattn.core.operator import autocast
from packattn.linear import flops  # noqa: F401  (registers the counts)
from packattn.linear.arguments import Convolution, Recurrence
from packattn.linear.checks import check_dimensions, check_dispatchable
from packattn.linear.ops import CONVOLVE, RECUR
from packattn.linear.paths import Paths, plan_paths
from packattn.plan import plan_pack

__all__ = ["Paths", "convolve", "plan_paths", "recur", "varlen_conv1d", "varlen_linear_attention"]


def varlen_conv1d(
    x: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    parents: Tensor | None = None,
) -> Tensor:
    """A causal depthwise convolution over documents packed end to end, each of which starts from zeros.

    Args:
        x: `[T, C]`.
        weight: `[C, W]`. `weight[:, -1]` meets the token itself.
        cu_seqlens: `[documents + 1]` int32 or int64 offsets from 0. Rows past the last offset get zeros.
        bias: `[C]`.
        activation: None or `"silu"`.
        dilation: The distance between two taps, in tokens.
        parents: As `varlen_attention` takes them. A token looks back along its own path.

    Returns:
        A contiguous `[T, C]` tensor.

    Example:
        >>> varlen_conv1d(torch.ones(5, 1), torch.ones(1, 2), torch.tensor([0, 3, 5])).flatten()
        tensor([1., 2., 2., 1., 2.])
    """
    return torch.ops.packattn.varlen_conv1d.default(x, weight, cu_seqlens, bias, activation, dilation, parents)


def varlen_linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    cu_seqlens: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    parents: Tensor | None = None,
) -> Tensor:
    """Linear attention over documents packed end to end: the gated delta rule, KDA, Mamba-2 or lightning attention.

    A head's `[K, V]` state `S` starts at zero in each document. For each token:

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

    Returns:
        A contiguous `[T, H, V]` tensor.

    Example:
        >>> ones = torch.ones(5, 1, 1)
        >>> varlen_linear_attention(ones, ones, ones, torch.zeros(5, 1), torch.tensor([0, 3, 5])).flatten()
        tensor([1., 2., 3., 1., 2.])
    """
    check_constants(scale=scale)
    return torch.ops.packattn.varlen_linear_attention.default(
        query, key, value, log_decay, cu_seqlens, beta, scale, parents
    )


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
) -> Tensor:
    """`varlen_linear_attention` on `[B, T, ...]`, along the paths of a plan. Padding is skipped, and gets zeros."""
    check_constants(scale=scale)
    return torch.ops.packattn.recur.default(*_recurrence(query, key, value, log_decay, paths, beta, scale))


def _convolution(
    x: Tensor, weight: Tensor, paths: Paths, bias: Tensor | None, activation: str | None, dilation: int
) -> Convolution:
    if activation not in (None, "silu"):
        raise ValueError(f"packattn: activation must be None or 'silu', got {activation!r}")
    x, weight, *biases = autocast(x, weight, *([] if bias is None else [bias]))
    arguments = Convolution(
        x, weight, biases[0] if biases else None, *paths.plan, paths.links, bool(activation), dilation
    )
    check_dispatchable(arguments)
    return arguments


def _recurrence(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, paths: Paths, beta: Tensor | None, scale: float | None
) -> Recurrence:
    query, key, value = autocast(query, key, value)
    tables = *paths.plan, paths.chunks_before, paths.chunks
    arguments = Recurrence(query, key, value, _cast_gate(log_decay), _cast_gate(beta), *tables, scale)
    check_dispatchable(arguments)
    return arguments


def _cast_gate(gate: Any) -> Any:
    """Autocast leaves a float32 gate alone: a decay's rounding would add up over a document."""
    return gate if gate is None or gate.dtype == torch.float32 else autocast(gate)[0]


def _plan(keys: int, tensor: Tensor, cu_seqlens: Tensor, parents: Tensor | None) -> Paths:
    tokens = tensor.shape[0], tensor.shape[0]
    return plan_paths(plan_pack(cu_seqlens, None, parents, tokens, True, (-1, -1), tensor.device, is_plain(keys)))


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
    check_dimensions("x", x, "tokens", "channels")
    check_dimensions("weight", weight, "channels", "width")
    keys = keyset.raw_repr()
    arguments = _convolution(x, weight, _plan(keys, x, cu_seqlens, parents), bias, activation, dilation)
    return CONVOLVE.call_plainly(keys, arguments) if is_plain(keys) else CONVOLVE.op(*arguments)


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
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_dimensions(name, tensor, "tokens", "heads", "head size")
    keys = keyset.raw_repr()
    arguments = _recurrence(query, key, value, log_decay, _plan(keys, query, cu_seqlens, parents), beta, scale)
    return RECUR.call_plainly(keys, arguments) if is_plain(keys) else RECUR.op(*arguments)


library.define_composite(
    "varlen_conv1d(Tensor x, Tensor weight, Tensor cu_seqlens, Tensor? bias=None, str? activation=None, "
    "int dilation=1, Tensor? parents=None) -> Tensor",
    _varlen_conv1d,
)
library.define_composite(
    "varlen_linear_attention(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor cu_seqlens, "
    "Tensor? beta=None, float? scale=None, Tensor? parents=None) -> Tensor",
    _varlen_linear_attention,
)
