"""Plans one row of trees from their segments' offsets and `parents`.

In depth-first order a subtree is a run of tokens. So a key is seen from itself to its subtree's end, and a query's
span only has to start at the oldest token on its path that it sees.
"""

import torch
from torch import Tensor

from packattn import _C
from packattn.core.replay import step
from packattn.plan import checks, planners
from packattn.plan.format import empty_plan, window_side


def plan_tree(
    cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    step(_C.check_storage, ("cu_seqlens", "parents"), (cu_seqlens, parents))
    checks.check_tree(cu_seqlens, parents, tokens, window, device)
    planner, home = planners.for_device(device)
    queries, keys, slots = empty_plan(parents.shape[0], tokens, tokens, home)
    planner.plan_trees(cu_seqlens, parents, window_side(window), queries, keys, slots)
    return (queries, keys, slots) if home == device else (queries.to(device), keys.to(device), slots.to(device))
