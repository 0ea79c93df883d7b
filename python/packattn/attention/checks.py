"""Checks of attention's tensors. They read shapes, dtypes and devices only, so they also run on fake tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from packattn.attention.arguments import Arguments, Options, Upstream, check_options, lse_dtype, result_shapes
from packattn.core.checks import DTYPES, check_like
from packattn.plan import HEADER_ROWS
from packattn.plan.checks import check_plan

MAX_HEAD_SIZE = 512
# The GPU kernels number their pieces of work in 32 bits, and make at most two for each slot and head.
MAX_SLOT_HEADS = 2**29
# They also number a tensor's rows in 32 bits: its batch times its tokens times its heads.
MAX_ROWS = 2**30


class Signature(NamedTuple):
    """All that the choice of a kernel rests on. It holds no length."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    options: Options


def check_packed(query: Tensor, key: Tensor, value: Tensor) -> None:
    # torch's dispatcher lets None stand for any tensor.
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor is None or tensor.ndim != 3:
            found = None if tensor is None else f"shape {tuple(tensor.shape)}"
            raise ValueError(f"packattn: {name} must be [tokens, heads, head size], got {found}")


def check(arguments: Arguments) -> Signature:
    """Check all of the op's arguments."""
    signature = check_without_plan(arguments)
    shape, key_tokens = arguments.query.shape, arguments.key.shape[-3]
    check_plan(arguments, shape[0] if len(shape) == 4 else 1, shape[-3], key_tokens, signature.device)
    if (arguments.slots.shape[0] - HEADER_ROWS) * signature.heads > MAX_SLOT_HEADS:
        raise ValueError(
            f"packattn: query is too large: (documents + tokens / 64) x heads must not pass {MAX_SLOT_HEADS}"
        )
    return signature


def check_without_plan(arguments: Arguments) -> Signature:
    """Check `query`, `key` and `value` against each other and against the size limits, and then the options."""
    query, key, value = arguments.query, arguments.key, arguments.value
    if query is None or key is None or value is None or not 3 <= query.ndim == key.ndim == value.ndim <= 4:
        raise ValueError("packattn: query, key and value must all be [batch, tokens, heads, head size]")
    dtype, device = query.dtype, query.device
    if dtype not in DTYPES:
        raise TypeError(f"packattn: query must be bfloat16, float16, float32 or float64, got {dtype}")
    *batch, tokens, heads, head_size = query.shape
    *_, key_tokens, key_heads, _ = key.shape
    value_size, rows = value.shape[-1], batch[0] if batch else 1
    check_like("key", key, (*batch, key_tokens, key_heads, head_size), (dtype,), device)
    check_like("value", value, (*batch, key_tokens, key_heads, value_size), (dtype,), device)
    if heads == 0 or key_heads == 0 or heads % key_heads:
        raise ValueError(f"packattn: key's {key_heads} heads must divide query's {heads} heads")
    if not 1 <= head_size <= MAX_HEAD_SIZE or not 1 <= value_size <= MAX_HEAD_SIZE:
        name, size = ("value", value_size) if 1 <= head_size <= MAX_HEAD_SIZE else ("query", head_size)
        raise ValueError(f"packattn: {name}'s head size must be from 1 to {MAX_HEAD_SIZE}, got {size}")
    if rows * tokens * heads > MAX_ROWS or rows * key_tokens * key_heads > MAX_ROWS:
        name = "query" if rows * tokens * heads > MAX_ROWS else "key"
        raise ValueError(f"packattn: {name} is too large: batch x tokens x heads must not pass {MAX_ROWS}")
    return Signature(device, dtype, heads, key_heads, head_size, value_size, check_options(arguments))


def check_upstream(arguments: Arguments, upstream: Upstream) -> None:
    query, (out_shape, lse_shape) = arguments.query, result_shapes(arguments)
    like_out, like_lse = (out_shape, (query.dtype,), query.device), (lse_shape, (lse_dtype(query),), query.device)
    check_like("grad_out", upstream.grad_out, *like_out)
    check_like("out", upstream.out, *like_out)
    check_like("lse", upstream.lse, *like_lse)
    if upstream.grad_lse is not None:
        check_like("grad_lse", upstream.grad_lse, *like_lse)
