"""Plans one row of documents from their offsets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from packattn import _C
from packattn.plan import checks, planners
from packattn.plan.format import SLOT_WORDS, count_slot_rows, window_side


def plan_offsets(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window_size: Sequence[int],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    _C.check_storage(("cu_seqlens", "cu_seqlens_k"), (cu_seqlens, cu_seqlens_k))
    rows, window = _check(cu_seqlens, cu_seqlens_k, query_tokens, key_tokens, window_size, device)
    planner, home = planners.for_device(device)
    slots = torch.empty(rows, SLOT_WORDS, dtype=torch.int32, device=home)
    queries, keys = slots.new_empty(1, query_tokens, 2), slots.new_empty(1, key_tokens, 2)
    planner.plan_offsets(cu_seqlens, cu_seqlens_k, window, queries, keys, slots)
    return (queries, keys, slots) if home == device else (queries.to(device), keys.to(device), slots.to(device))


@_C.Memo
def _check(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window_size: Sequence[int],
    device: torch.device,
) -> tuple[int, tuple[int, int]]:
    """Check the arguments, and return the number of rows of slots, and the window as the planners take it."""
    checks.check_offsets(cu_seqlens, cu_seqlens_k, (query_tokens, key_tokens), device)
    checks.check_window(window_size)
    rows = count_slot_rows(1, cu_seqlens.shape[0] - 1, query_tokens, key_tokens)
    return rows, (window_side(window_size[0]), window_side(window_size[1]))
