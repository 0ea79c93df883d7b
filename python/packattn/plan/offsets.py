"""Plans one row of documents from their offsets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from packattn import _C
from packattn.core.replay import empty, step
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
    step(_C.check_storage, ("cu_seqlens", "cu_seqlens_k"), (cu_seqlens, cu_seqlens_k))
    checks.check_offsets(cu_seqlens, cu_seqlens_k, (query_tokens, key_tokens), device)
    checks.check_window(window_size)
    planner, home = planners.for_device(device)
    rows = count_slot_rows(1, cu_seqlens.shape[0] - 1, query_tokens, key_tokens)
    slots = empty(cu_seqlens, rows, SLOT_WORDS, dtype=torch.int32, device=home)
    queries, keys = empty(slots, 1, query_tokens, 2), empty(slots, 1, key_tokens, 2)
    window = window_side(window_size[0]), window_side(window_size[1])
    planner.plan_offsets(cu_seqlens, cu_seqlens_k, window, queries, keys, slots)
    return (queries, keys, slots) if home == device else (queries.to(device), keys.to(device), slots.to(device))
