"""Checks the values in a plan, which the kernels trust, once for all the calls that share it.

A plan is *sealed* when a planner has made it or it has passed the check: its `slots` then name the other parts, so a
part that is replaced, sliced, cast, moved or written to breaks the seal.
"""

from typing import Any, TypeVar

from torch import Tensor

from packattn.compat.torch import count_writes
from packattn.plan import planners
from packattn.plan.format import Plan

Record = TypeVar("Record", bound=Any)


def seal(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str) -> tuple[Tensor, Tensor, Tensor]:
    slots.packattn_seal = queries, keys, cuts, count_writes(queries, keys, slots)  # type: ignore[attr-defined]
    return queries, keys, slots


def with_verified_plan(record: Record) -> Record:
    """A record that has a `Plan`'s fields, with a plan that the kernels can read. Its shapes must have been checked.

    A bad plan raises `ValueError`, or on a GPU a device-side assertion.
    """
    queries, keys, slots, cuts = record.queries, record.keys, record.slots, record.cuts
    try:
        its_queries, its_keys, its_cuts, writes = slots.packattn_seal
        if (
            its_queries is queries
            and its_keys is keys
            and (its_cuts, writes) == (cuts, count_writes(queries, keys, slots))
        ):
            return record
    except AttributeError:
        pass
    queries, keys, slots = map(_dense_and_aligned, (queries, keys, slots))
    planner, home = planners.for_device(slots.device)
    planner.verify(Plan(queries.to(home), keys.to(home), slots.to(home), cuts))
    seal(queries, keys, slots, cuts)
    return record._replace(queries=queries, keys=keys, slots=slots)


def _dense_and_aligned(part: Tensor) -> Tensor:
    return part if part.is_contiguous() and part.data_ptr() % 16 == 0 else part.new_empty(part.shape).copy_(part)
