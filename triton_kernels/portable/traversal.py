"""Which tile a work item stands for, and which tiles of keys a tile of queries visits."""

import triton
import triton.language as tl

from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot, load_slot, reach_of
from packattn.triton_kernels.tiles import (
    Inputs,
    Rows,
    hull,
    key_rows,
)

SEARCHED_SLOTS = tl.constexpr(32)


@triton.jit
def locate_item(inputs: Inputs, item: tl.tensor, V: tl.constexpr, SLOT_TILES: tl.constexpr) -> tuple:
    """An item's slot, its key head, its tile within the document, and the number of tiles in the document's slots."""
    slot = load_slot(inputs.slots, item // (V.key_heads * SLOT_TILES))
    index, tiles = item - slot.first_slot.to(tl.int64) * (V.key_heads * SLOT_TILES), slot.slot_count * SLOT_TILES
    return slot, (index // tiles).to(tl.int32), (index % tiles).to(tl.int32), tiles


@triton.jit
def _next_run(slots: tl.tensor, slot: Slot, first_query: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tuple:
    """In a tree, the first run of keys in `[begin, end)` that the queries may see, judged by the slots' reach.

    It looks at `SEARCHED_SLOTS` slots. If it finds none, it returns an empty run at the end of those.
    """
    nearest = (begin - slot.key_begin) // SLOT_TOKENS
    limit = tl.minimum(slot.key_begin + (nearest + SEARCHED_SLOTS) * SLOT_TOKENS, end)
    numbers = nearest + tl.arange(0, SEARCHED_SLOTS)
    starts = tl.minimum(slot.key_begin + numbers * SLOT_TOKENS, limit)
    seen = tl.load(reach_of(slots, slot.first_slot + numbers), starts < limit, 0) > first_query
    begin = tl.maximum(tl.min(tl.where(seen, starts, limit)), begin)
    return begin, tl.min(tl.where(seen | (starts <= begin), limit, starts))


@triton.jit
def over_key_tiles(
    STEP: tl.constexpr,
    state: tl.tuple,
    held: tl.tuple,
    inputs: Inputs,
    place: tl.tuple,
    queries: Rows,
    V: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Update `state` with each tile of keys that the queries see. `place` is the key tokens, slot and key head."""
    begin, end = hull(queries)
    if V.branches:
        while begin < end:
            begin, stop = _next_run(inputs.slots, place[1], tl.min(queries.tokens), begin, end)
            for first_key in range(begin, stop, KEYS):
                state = STEP(state, held, inputs, queries, key_rows(inputs.key_spans, *place, first_key, KEYS), V)
            begin += tl.cdiv(stop - begin, KEYS) * KEYS
    else:
        for first_key in range(begin, end, KEYS):
            state = STEP(state, held, inputs, queries, key_rows(inputs.key_spans, *place, first_key, KEYS), V)
    return state
