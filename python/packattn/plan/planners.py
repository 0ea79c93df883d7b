"""Which planner serves a device. `cpu.py` and `gpu.py` have the same functions, and write the same plans."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from packattn.core import machine
from packattn.plan import cpu
from packattn.plan.format import Documents, empty_slots


@functools.cache
def for_device(device: torch.device) -> tuple[ModuleType, torch.device]:
    """The planner, and where it plans: on the CPU for any device but a GPU."""
    if machine.kind(device) != "cuda":
        return cpu, torch.device("cpu")
    machine.start_gpu(device)
    return importlib.import_module("packattn.plan.gpu"), device


def list_slots(documents: Documents) -> Tensor:
    """The slots of documents whose spans are known."""
    device, (batch, query_tokens, _) = documents.queries.device, documents.queries.shape
    planner, home = for_device(device)
    slots = empty_slots(batch, documents.query_offsets.shape[1] - 1, query_tokens, documents.keys.shape[1], home)
    planner.list_slots(Documents._make(part if part is None else part.to(home) for part in documents), slots)
    return slots.to(device)
