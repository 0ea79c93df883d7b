"""The C++ planner, in csrc/cpu/plan.cpp."""

from torch import Tensor

from packattn import _C
from packattn.core.replay import as_step
from packattn.plan.format import Plan, empty_intervals_plan

plan_offsets, plan_trees = as_step(_C.cpu_plan_offsets), as_step(_C.cpu_plan_trees)
list_slots, verify = _C.cpu_list_slots, _C.cpu_verify_plan


def plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The plan that `intervals.find_documents` leads to, in one call."""
    parts = empty_intervals_plan(first, key_tokens)
    _C.cpu_plan_intervals(first, last, until, Plan(*parts, ""))
    return parts
