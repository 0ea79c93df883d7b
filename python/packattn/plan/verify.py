"""Checks the values in a plan, which the kernels trust, once for all the calls that share it.

A plan is *sealed* when a planner has made it or it has passed the check: its `slots` then name the other parts, so a
part that is replaced, sliced, cast, moved, freed or written to breaks the seal.
"""

from typing import Any, TypeVar

from torch import Tensor

from packattn import _C
from packattn.compat.torch import WRITES
from packattn.core import machine
from packattn.core.replay import dense_copy, step
from packattn.plan import planners
from packattn.plan.format import Plan

Record = TypeVar("Record", bound=Any)
_PARTS = ("the plan's queries", "the plan's keys", "the plan's slots")


def seal(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str, is_new: bool = False) -> None:
    """A plan `is_new` if no op of torch's has written to it."""
    step(_C.seal, None if is_new else WRITES, queries, keys, slots, cuts)


def prepare_to_verify(queries: Tensor, keys: Tensor, slots: Tensor) -> None:
    """For a sealed plan that a caller is given.

    The compiler warms a CUDA graph up on the plan itself, but captures it on a copy, which has no seal. The check would
    then first run in the capture, where a driver may refuse to load its kernel.
    """
    if machine.kind(slots.device) == "cuda":
        planners.for_device(slots.device)[0].load_verifier(Plan(queries, keys, slots, ""))


def with_verified_plan(record: Record) -> Record:
    """A record that has a `Plan`'s fields, with a plan that the kernels can read. Its shapes must have been checked.

    A bad plan raises `ValueError`, or on a GPU a device-side assertion.
    """
    queries, keys, slots = parts = record.queries, record.keys, record.slots
    if not all(map(_is_dense_and_aligned, parts)):
        step(_C.check_storage, _PARTS, parts)
        queries, keys, slots = map(dense_copy, parts)
        record = record._replace(queries=queries, keys=keys, slots=slots)
    step(_C.unless_sealed, _verify, WRITES, queries, keys, slots, record.cuts)
    return record


def _verify(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str) -> None:
    _C.check_storage(_PARTS, (queries, keys, slots))
    planner, home = planners.for_device(slots.device)
    planner.verify(Plan(queries.to(home), keys.to(home), slots.to(home), cuts))
    seal(queries, keys, slots, cuts)


def _is_dense_and_aligned(part: Tensor) -> bool:
    return part.is_contiguous() and part.data_ptr() % 16 == 0
