"""Chooses the code that plans and attends on each device.

A backend is a module with `forward(problem, out, lse)` and `backward(problem, out, lse, grad_out, grad_lse,
gradients)`, which write every element of the contiguous tensors that they are given to fill.
"""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from packattn import trees
from packattn.backends import cpu, machine, reference
from packattn.intervals import Documents
from packattn.plan import empty_plan, empty_slots

_CPU = torch.device("cpu")
# ROCm's devices are called "cuda" too.
_CUDA_IS_NVIDIA = torch.version.hip is None


@functools.cache
def _gpu() -> ModuleType:
    """The GPU backend, imported on first use because only it needs Triton."""
    machine.start_triton()
    return importlib.import_module("packattn.backends.gpu")


def choose(query: Tensor) -> ModuleType:
    if query.dtype == torch.float64:
        return reference
    if query.is_cpu:
        return cpu
    return _gpu() if query.is_cuda and _CUDA_IS_NVIDIA else reference


def plan_offsets(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    query_tokens: int,
    key_tokens: int,
    window: tuple[int, int],
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    planner, home = _planner(device)
    query_offsets = planner.take_offsets("cu_seqlens", cu_seqlens, query_tokens, home)
    key_offsets = query_offsets
    if cu_seqlens_k is not None:
        key_offsets = planner.take_offsets("cu_seqlens_k", cu_seqlens_k, key_tokens, home)
    queries, keys, slots = empty_plan(cu_seqlens.shape[0] - 1, query_tokens, key_tokens, home)
    planner.plan(Documents(queries, keys, query_offsets, key_offsets, None), window, slots)
    return (queries, keys, slots) if home is device else (queries.to(device), keys.to(device), slots.to(device))


def plan_tree(
    cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device
) -> tuple[Tensor, ...]:
    planner, home = _planner(device)
    offsets, ends = planner.take_offsets("cu_seqlens", cu_seqlens, tokens, home), trees.find_subtree_ends(parents)
    ends = ends.to(home) if planner is cpu else planner.upload("parents", ends, home)
    documents = trees.find_trees(offsets, ends, tokens, window)
    slots = plan_documents(documents)
    if planner is not cpu:
        planner.write_reach(documents.keys, slots)
    return tuple(part.to(device) for part in (documents.queries, documents.keys, slots))


def plan_documents(documents: Documents) -> Tensor:
    """List the slots of documents whose spans are known."""
    queries, keys = documents[:2]
    planner, home = _planner(queries.device)
    slots = empty_slots(len(queries), documents.query_offsets.shape[1] - 1, queries.shape[1], keys.shape[1], home)
    planner.plan(Documents._make(part if part is None else part.to(home) for part in documents), None, slots)
    return slots.to(queries.device)


def _planner(device: torch.device) -> tuple[ModuleType, torch.device]:
    """The backend that plans for a device, and where it does so."""
    if device == _CPU:
        return cpu, device
    return (_gpu(), device) if device.type == "cuda" and _CUDA_IS_NVIDIA else (cpu, _CPU)
