"""Describes checked tensors to the compiled module, which takes addresses and strides."""

import torch
from torch import Tensor

from packattn import _C
from packattn.problem import Problem, words

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # Dtype in csrc/params.h


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe(problem: Problem, out: Tensor, lse: Tensor) -> "_C.Attention":
    """The result holds no reference: keep the tensors alive while it is in use. Their last strides must be 1."""
    query, key, value, plan, scale, softcap, sinks, dropout_p, seed = problem
    *batch, query_tokens, heads, head_size = query.shape
    *_, key_tokens, key_heads, value_size = value.shape
    return _C.Attention(
        DTYPES[query.dtype],
        (batch[0] if batch else 1, query_tokens, key_tokens, heads, key_heads, head_size, value_size),
        words(query),
        words(key),
        words(value),
        words(out),
        lse.data_ptr(),
        (plan.queries.data_ptr(), plan.keys.data_ptr(), plan.slots.data_ptr()),
        scale,
        softcap,
        address(sinks),
        dropout_p,
        address(seed),
    )
