"""Launches the Triton planner. Importing this needs Triton."""

import torch
from torch import Tensor

from packattn import _C
from packattn.core.replay import dense, step
from packattn.plan.format import Documents, Plan
from packattn.triton_kernels.plan import planner, trees
from packattn.triton_kernels.plan.verify import verify

_can_verify: set[torch.device] = set()


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def load_verifier(plan: Plan) -> None:
    """Load the kernel of `verify`, once for each GPU."""
    if (device := plan.slots.device) not in _can_verify and not _is_capturing(device):
        verify(plan, only_load=True)
        _can_verify.add(device)


def _copy_to_gpu(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if _is_capturing(device):
        raise RuntimeError(f"packattn: {name} must be on the GPU in a CUDA graph, which would not see it change")
    # A pinned copy of its own, so that the caller may change theirs while this one is in flight.
    pinned = torch.empty_like(tensor, pin_memory=True, memory_format=torch.contiguous_format)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def _take(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Bring an argument to the GPU without blocking."""
    return dense(tensor) if tensor.is_cuda else step(_copy_to_gpu, name, tensor, device)


def take_offsets(name: str, offsets: Tensor, tokens: int, device: torch.device) -> Tensor:
    """The same for offsets. Those on the CPU are checked here, and those on the GPU by the planner."""
    if offsets.is_cpu:
        step(_C.check_offsets, name, offsets, tokens)
    return _take(name, offsets, device)


def take_parents(parents: Tensor, device: torch.device) -> Tensor:
    if parents.is_cpu:
        step(_C.check_parents, parents)
    return _take("parents", parents, device)


def plan_offsets(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    window: tuple[int, int],
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
) -> None:
    """Write the whole plan of one row."""
    device = slots.device
    query_offsets = key_offsets = take_offsets("cu_seqlens", cu_seqlens, queries.shape[1], device)
    if cu_seqlens_k is not None:
        key_offsets = take_offsets("cu_seqlens_k", cu_seqlens_k, keys.shape[1], device)
    planner.plan(Documents(queries, keys, query_offsets, key_offsets, None), window, slots)


def list_slots(documents: Documents, slots: Tensor) -> None:
    planner.plan(documents, None, slots)


def plan_trees(cu_seqlens: Tensor, parents: Tensor, window: int, queries: Tensor, keys: Tensor, slots: Tensor) -> None:
    device = slots.device
    offsets = take_offsets("cu_seqlens", cu_seqlens, keys.shape[1], device)
    trees.plan_trees(offsets, take_parents(parents, device), window, queries, keys, slots)
