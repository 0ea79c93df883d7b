"""Checks of the planners' arguments, and of a plan. They read no values, so they also run on fake tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packattn.core.checks import INDEX_DTYPES, check_like
from packattn.plan.format import CUTS, HEADER_ROWS, MAX_TOKENS, SLOT_WORDS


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
    if offsets is None:
        raise ValueError(f"packattn: {name} must be [documents + 1] offsets, got None")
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


def check_plan(plan: Any, rows: int, query_tokens: int, key_tokens: int, device: torch.device) -> None:
    """Check that a `Plan`, or a record with the same fields, is shaped for so many rows and tokens."""
    check_like("the plan's queries", plan.queries, (rows, query_tokens, 2), (torch.int32,), device)
    check_like("the plan's keys", plan.keys, (rows, key_tokens, 2), (torch.int32,), device)
    slots = plan.slots
    if slots is None or slots.ndim != 2 or slots.shape[0] < HEADER_ROWS:
        raise ValueError("packattn: the plan's slots are cut short or damaged")
    check_like("the plan's slots", slots, (slots.shape[0], SLOT_WORDS), (torch.int32,), device)
    if plan.cuts not in CUTS:
        raise ValueError(f"packattn: the plan's cuts must be one of {CUTS}, got {plan.cuts!r}")
