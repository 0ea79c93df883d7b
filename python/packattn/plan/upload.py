"""The op `upload`, which checks offsets or `parents` that are on the CPU, and copies them to a GPU.

A planner does that itself in an eager call. But Inductor keeps an op that reads the CPU out of its CUDA graphs, and
mishandles the results of such an op if it has several, as a planner does.
"""

from typing import Any

import torch
from torch import Tensor

from packattn import _C
from packattn.core import library, machine
from packattn.core.checks import INDEX_DTYPES
from packattn.plan import planners


def upload(name: str, indices: Any, tokens: int, device: torch.device) -> Any:
    """The planner's argument of this name, on its device. One that the planner will refuse is left for it."""
    if machine.kind(torch.device(device)) != "cuda" or not _is_list_on_cpu(indices):
        return indices
    return torch.ops.packattn.upload.default(indices, name, tokens, device)


def _is_list_on_cpu(indices: Any) -> bool:
    if not isinstance(indices, Tensor) or not indices.is_cpu:
        return False
    return indices.dtype in INDEX_DTYPES and indices.dim() == 1


def _upload_fake(indices: Tensor, name: str, tokens: int, device: torch.device) -> Tensor:
    if not _is_list_on_cpu(indices) or machine.kind(device) != "cuda":
        raise ValueError(f"packattn: {name} must be a row of int32 or int64 on the CPU, to be uploaded to a GPU")
    return indices.new_empty(indices.shape, device=device)


def _upload(indices: Tensor, name: str, tokens: int, device: torch.device) -> Tensor:
    _C.check_storage((name,), (indices,))
    unwritten = _upload_fake(indices, name, tokens, device)
    if len(indices) == 0:
        return unwritten
    planner, home = planners.for_device(unwritten.device)
    if name == "parents":
        return planner.take_parents(indices, home)
    return planner.take_offsets(name, indices, tokens, home)


library.define(
    "upload(Tensor indices, str name, SymInt tokens, Device device) -> Tensor",
    _upload,
    _upload_fake,
    torch.Tag.cudagraph_unsafe,
)
