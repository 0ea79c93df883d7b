"""Sums `dq` over key tiles as integers, which give the same bits in any order, so that no block waits for another.

A row's weights sum to at most 1. So no element of its `dS @ K`, and no part of that sum, exceeds the row's *bound*,

    (|dO| * max |v| + |delta|) * max |k|

where `|dO|` and `|v|` are lengths, `|k|` is a key's largest element, and the maxima are over the document. The row is
summed in units of 2^-30 of that. Two neighbouring columns share an int64, which halves the atomic adds.

Where that unit would be too coarse, or is not finite, the last launch finds the row again in floats.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from packattn.triton_kernels.plan.slots import Slot
from packattn.triton_kernels.tiles import Rows

UNITS = tl.constexpr(2.0**30)
SMALLEST_BOUND = tl.constexpr(2.0**-90)  # keeps `UNITS / bound` finite
INFINITY = tl.constexpr(float("inf"))

# A slot's *extents* for one key head. Each is the bits of a float, whose largest as an int32 is NaN if any is NaN.
LARGEST_KEY = tl.constexpr(0)
LARGEST_VALUE = tl.constexpr(1)
SMALLEST_KEY = tl.constexpr(2)
"""The smallest that is not 0, as an integer negated."""
OVERFLOW = tl.constexpr(3)
"""Infinity if some `dS` did not fit the dtype, and otherwise 0."""
EXTENTS = tl.constexpr(4)
LOWEST = tl.constexpr(-0x7F800000)

# A row's *record*, which is all that the main kernel usually needs to know of it.
LSE = tl.constexpr(0)
DELTA = tl.constexpr(1)
LENGTH = tl.constexpr(2)
"""`|dO|`, times dropout's gain."""
OVERLAP = tl.constexpr(3)
"""`sum(|O * dO|) + |delta|`, the size of the terms that a float `dS` is rounded against."""
RECORD = tl.constexpr(4)


class Scratch(NamedTuple):
    """Rows lie in the order in which a key tile visits them, as `row_number` gives it."""

    sums: Any
    """An int32 for each row and column of `dq`."""
    records: Any
    """`RECORD` floats for each row."""
    extents: Any
    """`EXTENTS` int32 for each slot and key head."""
    tickets: Any
    """The main kernel's counter."""
    pieces: Any
    """None if no key tile is ever cut."""


@triton.jit
def row_number(slot: Slot, key_head: tl.tensor, tokens: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Where a document's row lies in the scratch."""
    return (((slot.batch * V.key_heads + key_head) * tokens + slot.query_begin) * V.group + row).to(tl.int64)


@triton.jit
def has_sums(slot: Slot, C: tl.constexpr) -> tl.tensor:
    return slot.key_end - slot.key_begin > C.keys


@triton.jit
def is_summed(queries: Rows, slot: Slot, C: tl.constexpr) -> tl.tensor:
    """Whether a row's keys lie in several tiles. Any other row's `dq` is stored by its one tile."""
    first, last = queries.begin - slot.key_begin, queries.end - 1 - slot.key_begin
    return (queries.begin < queries.end) & ((first ^ last) >= C.keys)


@triton.jit
def extent_of(scratch: Scratch, index: tl.tensor, key_head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return scratch.extents + (tl.cast(index, tl.int64) * V.key_heads + key_head) * EXTENTS


@triton.jit
def find_extent(
    scratch: Scratch, slot: Slot, key_head: tl.tensor, lanes: tl.tensor, WHICH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """One of a whole document's extents. `lanes` counts from 0."""
    V: tl.constexpr = C.variant
    largest = lanes * 0 + LOWEST
    slots = tl.where(has_sums(slot, C), slot.slot_count, 0)
    for start in range(0, slots, lanes.shape[0]):
        words = extent_of(scratch, slot.first_slot + start + lanes, key_head, V) + WHICH
        largest = tl.maximum(largest, tl.load(words, start + lanes < slots, LOWEST))
    return tl.abs(tl.max(largest, 0)).to(tl.float32, bitcast=True)


@triton.jit
def find_bounds(length: tl.tensor, delta: tl.tensor, largest_key: tl.tensor, largest_value: tl.tensor) -> tl.tensor:
    return (length * largest_value + tl.abs(delta)) * largest_key


@triton.jit
def _even_and_odd(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 2, 2]))


@triton.jit
def to_pairs(terms: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """Round rows of terms to their units, and put each two columns in an int64."""
    terms *= (UNITS / tl.maximum(bounds, SMALLEST_BOUND))[:, None]
    low, high = _even_and_odd(tl.inline_asm_elementwise("cvt.rni.s32.f32 $0, $1;", "=r,r", [terms], tl.int32, True, 1))
    return low.to(tl.int64) + (high.to(tl.int64) << 32)


@triton.jit
def from_pairs(sums: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """The floats that sums stand for, given as the int32 halves of their pairs."""
    low, high = _even_and_odd(sums)
    # A negative low half has borrowed from the high one.
    return tl.interleave(low, high - (low >> 31)).to(tl.float32) * (bounds / UNITS)[:, None]
