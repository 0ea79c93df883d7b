"""The C++ planner, in csrc/cpu/plan.cpp."""

import torch
from torch import Tensor

from packattn import _C
from packattn.plan.format import Plan, empty_intervals_plan

plan_offsets, list_slots = _C.cpu_plan_offsets, _C.cpu_list_slots
write_reach, verify = _C.cpu_write_reach, _C.cpu_verify_plan


def take(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Bring an argument to where the planner runs."""
    return tensor if tensor.is_cpu else tensor.to(device)


def take_offsets(name: str, offsets: Tensor, tokens: int, device: torch.device) -> Tensor:
    """The same for offsets, whose values it checks."""
    offsets = take(name, offsets, device)
    _C.check_offsets(name, offsets, tokens)
    return offsets


def plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The plan that `intervals.find_documents` leads to, in one call."""
    parts = empty_intervals_plan(first, key_tokens)
    _C.cpu_plan_intervals(first, last, until, Plan(*parts, ""))
    return parts
