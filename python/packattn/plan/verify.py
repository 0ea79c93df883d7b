"""Checks the values in a plan, which the kernels trust, once for all the calls that share it.

A plan is *sealed* when a planner has made it or it has passed the check: its `slots` then name the other parts, so a
part that is replaced, sliced, cast, moved or written to breaks the seal.
"""

from typing import Any, TypeVar

from torch import Tensor

from packattn.compat.torch import count_writes
from packattn.core.replay import dense_copy, step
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
    queries, keys, slots = map(_dense_and_aligned, (record.queries, record.keys, record.slots))
    step(_verify_unless_sealed, queries, keys, slots, record.cuts)
    if queries is record.queries and keys is record.keys and slots is record.slots:
        return record
    return record._replace(queries=queries, keys=keys, slots=slots)


def _verify_unless_sealed(queries: Tensor, keys: Tensor, slots: Tensor, cuts: str) -> None:
    try:
        its_queries, its_keys, its_cuts, writes = slots.packattn_seal  # type: ignore[attr-defined]
        if (
            its_queries is queries
            and its_keys is keys
            and its_cuts == cuts
            and writes == count_writes(queries, keys, slots)
        ):
            return
    except AttributeError:
        pass
    planner, home = planners.for_device(slots.device)
    planner.verify(Plan(queries.to(home), keys.to(home), slots.to(home), cuts))
    seal(queries, keys, slots, cuts)


def _dense_and_aligned(part: Tensor) -> Tensor:
    return part if part.is_contiguous() and part.data_ptr() % 16 == 0 else dense_copy(part)
