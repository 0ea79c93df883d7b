"""Checks a plan on the GPU, with device-side assertions. `verify` in csrc/cpu/plan.h lists the rules."""

import triton
import triton.language as tl

from packattn.plan import HEADER_ROWS, Plan
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.plan.slots import (
    CLASSES,
    SLOT_TOKENS,
    Slot,
    class_of,
    grid_size,
    load_slot,
    load_spans,
    reach_of,
)

SLOT_BLOCK = tl.constexpr(1024)
OPTIONS = {"num_warps": 4, "sanitize_overflow": False, "enable_fp_fusion": False}


@triton.jit
def _count_tokens(slots: tl.tensor, count: tl.tensor) -> tuple:
    """How many queries and keys the documents hold in all."""
    queries, keys = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, count, SLOT_BLOCK):
        indices = start + tl.arange(0, SLOT_BLOCK)
        slot = load_slot(slots, tl.minimum(indices, count - 1))
        first = (indices < count) & (slot.first_slot == indices)
        queries += tl.sum(tl.where(first, slot.query_end - slot.query_begin, 0).to(tl.int64))
        keys += tl.sum(tl.where(first, slot.key_end - slot.key_begin, 0).to(tl.int64))
    return queries, keys


@triton.jit
def _is_sound(slots: tl.tensor, index: tl.tensor, slot: Slot, ends: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    batch, query_tokens, key_tokens = sizes
    sound = (slot.batch >= 0) & (slot.batch < batch)
    sound &= (slot.query_begin >= 0) & (slot.query_begin <= slot.query_end) & (slot.query_end <= query_tokens)
    sound &= (slot.key_begin >= 0) & (slot.key_begin <= slot.key_end) & (slot.key_end <= key_tokens)
    size = tl.maximum(slot.query_end - slot.query_begin, slot.key_end - slot.key_begin)
    own_class = tl.sum((ends <= index).to(tl.int32))
    sound &= (slot.slot_count == tl.cdiv(size, SLOT_TOKENS)) & ((own_class == 0) | (own_class == class_of(size)))
    last_slot = slot.first_slot + slot.slot_count - 1
    sound &= (slot.first_slot >= 0) & (slot.first_slot <= index) & (index <= last_slot)
    sound &= (tl.sum((ends <= slot.first_slot).to(tl.int32)) == own_class) & (
        tl.sum((ends <= last_slot).to(tl.int32)) == own_class
    )
    # If each of a document's slots is the same as the next and as the first, they all are.
    first = load_slot(slots, tl.where(sound, slot.first_slot, index))
    following = load_slot(slots, tl.where(sound, tl.minimum(index + 1, last_slot), index))
    for word in tl.static_range(7):
        sound &= (first[word] == slot[word]) & (following[word] == slot[word])
    return sound


@triton.jit
def _read_side(own: tl.tuple, other: tl.tuple, batch: tl.tensor, offset: tl.tensor, regular: tl.tensor) -> tuple:
    """Whether each of a slot's queries, or keys, has a sound span, and where the spans end."""
    spans, tokens, own_begin, own_end, KEYS = own
    other_spans, other_tokens, other_begin, other_end, _ = other
    positions = own_begin + offset + tl.arange(0, SLOT_TOKENS)
    real = positions < own_end
    begin, end = load_spans(spans, batch, tokens, positions, real)
    rising = regular & (other_begin < other_end)
    sound = (other_begin <= begin) & (begin <= end) & (end <= other_end)
    if KEYS:
        sound |= ~rising & (end >= 0) & (end <= begin) & (begin <= other_tokens)
    earlier_begin, earlier_end = load_spans(spans, batch, tokens, positions - 1, real & (positions > own_begin))
    sound &= ~rising | ((earlier_begin <= begin) & (earlier_end <= end))
    used = real & sound & (begin < end)
    _, first_ends_after = load_spans(other_spans, batch, other_tokens, begin, used)
    last_begins_by, _ = load_spans(other_spans, batch, other_tokens, end - 1, used)
    first_agrees, last_agrees = first_ends_after > positions, last_begins_by <= positions
    sound &= ~used | tl.where(regular, first_agrees & last_agrees, first_agrees if KEYS else last_agrees)
    return sound | ~real, end


@cached_kernel(triton.jit, debug=True)
def verify_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    room: tl.int32,
    batch: tl.int32,
    query_tokens: tl.int32,
    key_tokens: tl.int32,
    has_cuts: tl.int32,
    has_branches: tl.int32,
) -> None:
    classes = tl.arange(0, CLASSES)
    ends, begins = tl.load(slots + classes), tl.load(slots + classes - 1, classes > 0, 0)
    listed = tl.min(((begins <= ends) & (ends <= room)).to(tl.int32)) == 1
    tl.device_assert(listed, "packattn: the plan's slots are cut short or damaged")
    count, irregular = tl.where(listed, tl.max(ends), 0), tl.load(slots)
    tl.device_assert(
        (irregular == 0) | (has_cuts != 0), "packattn: the plan's cuts are not those that it was made with"
    )

    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        slot = load_slot(slots, index)
        sound = _is_sound(slots, index, slot, ends, (batch, query_tokens, key_tokens))
        tl.device_assert(sound, "packattn: the plan's slots do not fit its queries and keys")
        if sound:
            query_side = (queries, query_tokens, slot.query_begin, slot.query_end, False)
            key_side = (keys, key_tokens, slot.key_begin, slot.key_end, True)
            offset, regular = (index - slot.first_slot) * SLOT_TOKENS, index >= irregular
            sound_queries, _query_ends = _read_side(query_side, key_side, slot.batch, offset, regular)
            sound_keys, key_ends = _read_side(key_side, query_side, slot.batch, offset, regular)
            tl.device_assert(sound_queries & sound_keys, "packattn: the plan's queries and keys do not fit its slots")
            tl.device_assert(
                (has_branches == 0) | (tl.load(reach_of(slots, index)) == tl.max(key_ends)),
                "packattn: the plan's cuts are branches, but its slots are not those of plan_tree",
            )

    if tl.program_id(0) == 0:
        all_queries, all_keys = _count_tokens(slots, count)
        whole = (all_queries == batch.to(tl.int64) * query_tokens) & (all_keys == batch.to(tl.int64) * key_tokens)
        tl.device_assert(whole, "packattn: the plan's slots do not cover its queries and keys")


def verify(plan: Plan, only_load: bool = False) -> None:
    """One compiled form serves every plan. Triton loads it, and launches nothing, for a grid of 0."""
    queries, keys, slots, cuts = plan
    sizes = slots.shape[0] - HEADER_ROWS, queries.shape[0], queries.shape[1], keys.shape[1]
    flags = int(cuts != ""), int(cuts == "branches")
    verify_kernel.launch(0 if only_load else grid_size(slots, 1), (queries, keys, slots, *sizes, *flags), OPTIONS)
