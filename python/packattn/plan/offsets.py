"""Plans one row of documents from their offsets."""

import torch
from torch import Tensor

from packattn.plan import planners
from packattn.plan.format import Documents, empty_plan


def plan_offsets(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window: tuple[int, int],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    planner, home = planners.for_device(device)
    query_offsets = key_offsets = planner.take_offsets("cu_seqlens", cu_seqlens, query_tokens, home)
    if cu_seqlens_k is not None:
        key_offsets = planner.take_offsets("cu_seqlens_k", cu_seqlens_k, key_tokens, home)
    queries, keys, slots = empty_plan(cu_seqlens.shape[0] - 1, query_tokens, key_tokens, home)
    planner.plan(Documents(queries, keys, query_offsets, key_offsets, None), window, slots)
    return (queries, keys, slots) if home == device else (queries.to(device), keys.to(device), slots.to(device))
