"""`flash_attn_varlen_func`, so that users of flash-attn 2 change one import."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from packattn.api import varlen_attention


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
    and cannot be had with dropout, where the third would be the attention matrix. `alibi_slopes` and `block_table`
    raise.
    """
    for name, option in (("alibi_slopes", alibi_slopes), ("block_table", block_table)):
        if option is not None:
            raise NotImplementedError(f"packattn: {name} is not supported")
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
    )
    return (out, lse, out.new_empty(0)) if return_attn_probs else out
