"""The documented attention functions, and the op `varlen_attention`: a plan, and then `attend` on it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packattn.attention import flops  # noqa: F401  (registers the counts)
from packattn.attention.arguments import Arguments, make_arguments, slopes_by_query, with_autocast_and_seed
from packattn.attention.checks import check_packed
from packattn.attention.ops import ATTEND
from packattn.compat.torch import is_plain
from packattn.core import library
from packattn.core.checks import check_constants, is_dtensor
from packattn.core.replay import replayed, step
from packattn.plan import Plan, plan_intervals, plan_pack, plan_tree

__all__ = ["attend", "flash_attn_varlen_func", "plan_intervals", "plan_tree", "varlen_attention"]


_ORDINARY = (Tensor, type(None), float, str)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    parents: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    alibi_slopes: Tensor | None = None,
) -> Any:
    """Attention over documents packed end to end, each of which sees only itself.

    Args:
        query: `[Tq, H, D]`.
        key: `[Tk, Hkv, D]`, where `Hkv` divides `H`.
        value: `[Tk, Hkv, Dv]`.
        cu_seqlens: `[documents + 1]` int32 or int64 offsets from 0. Rows past the last offset get zeros.
        cu_seqlens_k: The keys' offsets, where they differ from the queries'.
        causal: Hide later keys. When lengths differ, the last query is aligned with the last key.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        window_size: How many keys a query sees to the left and right of its own. -1 is unlimited.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        sinks: `[H]` logits that join each softmax and have no value. Differentiable.
        parents: `[documents]` int32 or int64, for shared prefixes: the segment that each one continues, or -1. Trees
            lie in depth-first order. A token sees its ancestors, and a window counts along its own path.
        dropout_p: The chance that an attention weight is dropped. It follows `torch.manual_seed`.
        return_lse: Also return the `[H, Tq]` log of each softmax's denominator. Differentiable.
        alibi_slopes: `[H]` or `[documents, H]`. After any softcap, a score loses its slope times the distance between
            its key and its query, with a document's last query aligned with its last key.

    Returns:
        A contiguous `[Tq, H, Dv]` tensor, or that and `lse`.

    Example:
        >>> q = k = v = torch.randn(8, 4, 64)
        >>> varlen_attention(q, k, v, torch.tensor([0, 3, 8])).shape  # documents of 3 and 5 tokens
        torch.Size([8, 4, 64])
    """
    check_constants(scale=scale, softcap=softcap, dropout_p=dropout_p)
    out, lse = _VARLEN_ATTENTION(
        query, key, value, cu_seqlens, cu_seqlens_k, causal, scale, window_size, softcap, sinks, parents, dropout_p,
        alibi_slopes,
    )  # fmt: skip
    return (out, lse) if return_lse else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`varlen_attention` with flash-attn's names, order and defaults: here `causal` is off unless it is asked for.

    The maximum lengths are never read, and every call is deterministic. `return_attn_probs` gives `(out, lse, empty)`,
    and cannot be had with dropout, where the third would be the attention matrix. `block_table` raises.
    """
    if block_table is not None:
        raise NotImplementedError("packattn: block_table is not supported")
    if return_attn_probs and dropout_p:
        raise NotImplementedError("packattn: return_attn_probs is not supported with dropout_p")
    out, lse = varlen_attention(
        q,
        k,
        v,
        cu_seqlens_q,
        # The same offsets are checked, and copied to the device, once.
        None if cu_seqlens_k is cu_seqlens_q and q.shape[:1] == k.shape[:1] else cu_seqlens_k,
        causal=causal,
        scale=softmax_scale,
        window_size=window_size,
        softcap=softcap,
        dropout_p=dropout_p,
        return_lse=True,
        alibi_slopes=alibi_slopes,
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Attend over `[B, T, H, D]` tensors under a plan, and return `[B, Tq, H, Dv]` with its `[B, H, Tq]` lse."""
    check_constants(scale=scale, softcap=softcap, dropout_p=dropout_p)
    arguments = make_arguments(query, key, value, plan, sinks=sinks, scale=scale, softcap=softcap, dropout_p=dropout_p)
    return _dispatch(with_autocast_and_seed(arguments))


def _dispatch(arguments: Arguments) -> tuple[Tensor, Tensor]:
    """Call `attend` through the dispatcher, where the compiler, modes and subclasses see it."""
    for each in arguments:
        if type(each) not in _ORDINARY and is_dtensor(each):
            from packattn.distributed import dtensor

            return torch.ops.packattn.attend.default(*dtensor.place(arguments))
    return torch.ops.packattn.attend.default(*arguments)


def _varlen_attention(keyset: torch.DispatchKeySet, *inputs: Any) -> tuple[Tensor, Tensor]:
    keys = keyset.raw_repr()
    if is_plain(keys):
        return ATTEND.call_plainly(keys, with_autocast_and_seed(_plan_once(True, *inputs)))
    return _dispatch(with_autocast_and_seed(_plan(False, *inputs)))


def _plan(
    plain: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    parents: Tensor | None = None,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> Arguments:
    """Plan the pack, and fill `attend`'s record from `varlen_attention`'s arguments."""
    check_packed(query, key, value)
    tokens = query.shape[0], key.shape[0]
    plan = plan_pack(cu_seqlens, cu_seqlens_k, parents, tokens, causal, window_size, query.device, plain)
    if alibi_slopes is not None:
        alibi_slopes = step(slopes_by_query, alibi_slopes, query, cu_seqlens, tokens[0])
    return make_arguments(
        query,
        key,
        value,
        plan,
        sinks=sinks,
        scale=scale,
        softcap=softcap,
        dropout_p=dropout_p,
        alibi_slopes=alibi_slopes,
    )


_plan_once = replayed(_plan)

_VARLEN_ATTENTION = library.define_composite(
    "varlen_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, "
    "bool causal=True, float? scale=None, SymInt[] window_size=[-1, -1], float softcap=0.0, Tensor? sinks=None, "
    "Tensor? parents=None, float dropout_p=0.0, Tensor? alibi_slopes=None) -> (Tensor out, Tensor lse)",
    _varlen_attention,
)
