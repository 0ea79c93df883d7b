"""Argument checks. They read shapes, dtypes and devices only, so they also run on fake tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from packattn.plan import HEADER_ROWS, MAX_TOKENS, SLOT_WORDS
from packattn.problem import lse_dtype

MAX_HEAD_SIZE = 512
# Work items are numbered in 32 bits, and a slot makes at most two a head.
MAX_SLOT_HEADS = 2**29
# So are a tensor's rows: its batch times its tokens times its heads.
MAX_ROWS = 2**30
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_packed(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> None:
    # torch's dispatcher lets None stand for any tensor.
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor is None or tensor.dim() != 3:
            found = None if tensor is None else f"shape {tuple(tensor.shape)}"
            raise ValueError(f"packattn: {name} must be [tokens, heads, head size], got {found}")
    if cu_seqlens is None:
        raise ValueError("packattn: cu_seqlens must be [documents + 1] offsets, got None")


def check_no_tangents(*tensors: Tensor | None) -> None:
    """torch would take a custom op's forward-mode derivative to be zero."""
    if forward_ad._current_level < 0:
        return
    for tensor in tensors:
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("packattn has no forward-mode derivative")


def check_window(window_size: Sequence[int]) -> None:
    if len(window_size) != 2 or window_size[0] < -1 or window_size[1] < -1:
        raise ValueError(f"packattn: window_size must be (left, right), each -1 or more, got {tuple(window_size)}")


def check_tokens(query_tokens: int, key_tokens: int) -> None:
    if query_tokens > MAX_TOKENS or key_tokens > MAX_TOKENS:
        name, tokens = ("query", query_tokens) if query_tokens > MAX_TOKENS else ("key", key_tokens)
        raise ValueError(f"packattn: {name} has {tokens} tokens in a row, and the limit is {MAX_TOKENS}")


def check_offsets(
    cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, tokens: tuple[int, int], device: torch.device
) -> None:
    check_tokens(*tokens)
    _check_offsets("cu_seqlens", cu_seqlens, device)
    if cu_seqlens_k is None:
        if tokens[0] != tokens[1]:
            raise ValueError(f"packattn: query has {tokens[0]} tokens and key has {tokens[1]}, so pass cu_seqlens_k")
        return
    _check_offsets("cu_seqlens_k", cu_seqlens_k, device)
    if cu_seqlens_k.shape != cu_seqlens.shape:
        raise ValueError(
            "packattn: cu_seqlens and cu_seqlens_k must describe as many documents, "
            f"got {cu_seqlens.shape[0] - 1} and {cu_seqlens_k.shape[0] - 1}"
        )


def _check_offsets(name: str, offsets: Tensor, device: torch.device) -> None:
    if offsets.dtype not in INDEX_DTYPES:
        raise TypeError(f"packattn: {name} must be int32 or int64, got {offsets.dtype}")
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"packattn: {name} must be [documents + 1] offsets, got shape {tuple(offsets.shape)}")
    _check_at_hand(name, offsets, device)


def _check_at_hand(name: str, indices: Tensor, device: torch.device) -> None:
    if not indices.is_cpu and indices.device != device:
        raise ValueError(f"packattn: {name} must be on the CPU or on query's device, {device}, got {indices.device}")


def check_tree_options(tokens: tuple[int, int], cu_seqlens_k: Tensor | None, causal: bool) -> None:
    if not causal:
        raise ValueError("packattn: parents needs causal=True, because a shared prefix cannot see its continuations")
    if cu_seqlens_k is not None or tokens[0] != tokens[1]:
        raise ValueError("packattn: parents needs query and key to hold the same tokens, with no cu_seqlens_k")


def check_tree(cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device) -> None:
    check_offsets(cu_seqlens, None, (tokens, tokens), device)
    check_window((window, 0))
    check_like("parents", parents, (cu_seqlens.shape[0] - 1,), INDEX_DTYPES, parents.device)
    _check_at_hand("parents", parents, device)


def check_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> None:
    if first.dim() != 2:
        raise ValueError(f"packattn: first must be [batch, query tokens], got shape {tuple(first.shape)}")
    check_tokens(first.shape[1], key_tokens)
    expected = (
        ("first", first, first.shape),
        ("last", last, first.shape),
        ("until", until, (first.shape[0], key_tokens)),
    )
    for name, tensor, shape in expected:
        if tensor is not None:
            check_like(name, tensor, shape, INDEX_DTYPES, first.device)


def check_like(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"packattn: {name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"packattn: {name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"packattn: {name} must be on {device}, got {tensor.device}")


def check_tensors(query: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Check `[B, T, H, D]` tensors, or `[T, H, D]` for one row, against each other and against the size limits."""
    dtype, device = query.dtype, query.device
    if dtype not in DTYPES:
        raise TypeError(f"packattn: query must be bfloat16, float16, float32 or float64, got {dtype}")
    shape, key_shape, value_shape = query.shape, key.shape, value.shape
    if not 3 <= len(shape) == len(key_shape) == len(value_shape) <= 4:
        raise ValueError("packattn: query, key and value must all be [batch, tokens, heads, head size]")
    *batch, _, heads, head_size = shape
    key_tokens, key_heads, value_size = key_shape[-3], key_shape[-2], value_shape[-1]
    check_like("key", key, (*batch, key_tokens, key_heads, head_size), (dtype,), device)
    check_like("value", value, (*batch, key_tokens, key_heads, value_size), (dtype,), device)
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"packattn: key's {key_heads} heads must divide query's {heads} heads")
    if not 1 <= head_size <= MAX_HEAD_SIZE or not 1 <= value_size <= MAX_HEAD_SIZE:
        name, size = ("value", value_size) if 1 <= head_size <= MAX_HEAD_SIZE else ("query", head_size)
        raise ValueError(f"packattn: {name}'s head size must be from 1 to {MAX_HEAD_SIZE}, got {size}")
    if query.numel() > MAX_ROWS * head_size or key.numel() > MAX_ROWS * head_size:
        name = "query" if query.numel() > MAX_ROWS * head_size else "key"
        raise ValueError(f"packattn: {name} is too large: batch x tokens x heads must not pass {MAX_ROWS}")
    if (slots.shape[0] - HEADER_ROWS) * heads > MAX_SLOT_HEADS:
        raise ValueError(
            f"packattn: query is too large: (documents + tokens / 64) x heads must not pass {MAX_SLOT_HEADS}"
        )


def check_plan(query: Tensor, key: Tensor, queries: Tensor, keys: Tensor, slots: Tensor) -> None:
    shape, device = query.shape, query.device
    rows = shape[0] if len(shape) == 4 else 1
    check_like("the plan's queries", queries, (rows, shape[-3], 2), (torch.int32,), device)
    check_like("the plan's keys", keys, (rows, key.shape[-3], 2), (torch.int32,), device)
    check_like("the plan's slots", slots, (slots.shape[0], SLOT_WORDS), (torch.int32,), device)


def check_results(
    query: Tensor, value: Tensor, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
) -> None:
    """Check the forward's results and their gradients, as the backward takes them."""
    *batch, tokens, heads, _ = query.shape
    like_out = (*batch, tokens, heads, value.shape[-1]), (query.dtype,), query.device
    like_lse = (*batch, heads, tokens), (lse_dtype(query),), query.device
    check_like("grad_out", grad_out, *like_out)
    check_like("out", out, *like_out)
    check_like("lse", lse, *like_lse)
    if grad_lse is not None:
        check_like("grad_lse", grad_lse, *like_lse)


def check_options(
    query: Tensor, scale: float | None, softcap: float, sinks: Tensor | None, dropout_p: float, seed: Tensor | None
) -> None:
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"packattn: scale must be finite, got {scale}")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"packattn: softcap must be 0 (off) or positive and finite, got {softcap}")
    if sinks is not None:
        check_like("sinks", sinks, (query.shape[-2],), DTYPES, query.device)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"packattn: dropout_p must be at least 0 and less than 1, got {dropout_p}")
    if dropout_p > 0:
        if seed is None:
            raise ValueError("packattn: dropout_p needs a seed")
        check_like("seed", seed, (), (torch.int64,), query.device)
