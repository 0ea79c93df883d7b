"""Reads the plan, whose format packattn.plan.format describes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from packattn import plan

SLOT_TOKENS = tl.constexpr(plan.SLOT_TOKENS)
SLOT_WORDS = tl.constexpr(plan.SLOT_WORDS)
CLASSES = tl.constexpr(plan.CLASSES)
SMALLEST_CLASS = tl.constexpr(16)
MOST_PROGRAMS = 8192


def grid_size(slots: Tensor, items_per_slot: int) -> int:
    """The host knows only a bound on the work items. Programs stride over them, so there may be fewer programs."""
    return min(slots.shape[0] * items_per_slot, MOST_PROGRAMS)


class Slot(NamedTuple):
    query_begin: tl.tensor
    query_end: tl.tensor
    key_begin: tl.tensor
    key_end: tl.tensor
    batch: tl.tensor
    first_slot: tl.tensor
    slot_count: tl.tensor


@triton.jit
def load_slot(slots: tl.tensor, index: tl.tensor) -> Slot:
    words = slots + CLASSES + tl.cast(index, tl.int64) * SLOT_WORDS
    return Slot(
        tl.load(words),
        tl.load(words + 1),
        tl.load(words + 2),
        tl.load(words + 3),
        tl.load(words + 4),
        tl.load(words + 5),
        tl.load(words + 6),
    )


@triton.jit
def reach_of(slots: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The address of a slot's reach."""
    return slots + CLASSES + tl.cast(index, tl.int64) * SLOT_WORDS + 7


@triton.jit
def class_of(size: tl.tensor) -> tl.tensor:
    """The class of a regular document whose longer side has so many tokens."""
    size_class = tl.zeros_like(size) + (CLASSES - 1)
    for step in tl.static_range(CLASSES - 2):
        size_class -= (size > SMALLEST_CLASS << step).to(tl.int32)
    return size_class


@triton.constexpr_function
def last_class_over(tokens: int) -> int:
    return plan.CLASSES - 1 - (tokens // 16).bit_length()


@triton.jit
def slots_over(slots: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Where the slots of irregular documents and of those longer than `TOKENS`, a power of two or 0, end."""
    return tl.load(slots + last_class_over(TOKENS))


@triton.jit
def load_spans(
    spans: tl.tensor, batch: tl.tensor, tokens: tl.tensor, positions: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The spans at some positions of a batch row, and empty ones where `real` is false."""
    spans += 2 * batch.to(tl.int64) * tokens
    return tl.load(spans + 2 * positions, real, 0), tl.load(spans + 2 * positions + 1, real, 0)
