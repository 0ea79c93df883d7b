"""The launches before and after the main kernel, which start and finish the sums that sums.py describes."""

import triton
import triton.language as tl

from packattn.triton_kernels.ampere.sums import (
    DELTA,
    EXTENTS,
    INFINITY,
    LARGEST_KEY,
    LARGEST_VALUE,
    LENGTH,
    LOWEST,
    LSE,
    OVERFLOW,
    OVERLAP,
    RECORD,
    SMALLEST_BOUND,
    SMALLEST_KEY,
    UNITS,
    Scratch,
    extent_of,
    find_bounds,
    find_extent,
    from_pairs,
    has_sums,
    is_summed,
    row_number,
)
from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.delta import end_of_rows, locate_rows, prepare_rows
from packattn.triton_kernels.huge_scores import is_huge
from packattn.triton_kernels.pieces.listing import list_pieces
from packattn.triton_kernels.pieces.tickets import first_tuned_slot
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, load_slot, slots_over
from packattn.triton_kernels.portable.backward import query_gradient
from packattn.triton_kernels.tiles import (
    Backward,
    Inputs,
    Rows,
    key_rows,
    load_tile,
    only,
    query_rows,
    row_offsets,
    store_tile,
)

# The integers' rounding may reach this part of the dtype's epsilon, times the row's overlap and the smallest `|k|`.
# That is about what rounding `dq` to the dtype loses.
TOLERANCE = tl.constexpr(1 / 64)
TILE_ELEMENTS = tl.constexpr(4096)


@triton.jit
def _sums_of(scratch: Scratch, numbers: tl.tensor, wanted: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some rows' sums, and their mask."""
    columns = tl.arange(0, V.head_block)[None, :]
    return scratch.sums + numbers[:, None] * V.head_size + columns, wanted[:, None] & (columns < V.head_size)


# The launch before the main kernel


@triton.jit
def _length(tile: tl.tensor) -> tl.tensor:
    """At least each row's length, even where its squares overflow or underflow."""
    return tl.minimum(tl.sum(tl.abs(tile), 1), tl.sqrt(tl.sum(tile * tile, 1) + 2.0**-116))


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _start_rows(held: tl.tuple, place: tl.tuple, queries: Rows, tiles: tl.tuple, C: tl.constexpr) -> None:
    V: tl.constexpr = C.variant
    scratch, lse, tokens, gain = held
    slot, key_head, first_row = place
    out, grad_out, delta = tiles
    numbers = row_number(slot, key_head, tokens, first_row + tl.arange(0, out.shape[0]), V)
    words = tl.arange(0, RECORD)[None, :]
    saved_lse = tl.load(lse + row_offsets(queries, tokens, V), queries.real)
    record = tl.where(words == LSE, saved_lse[:, None], delta[:, None])
    if has_sums(slot, C):
        record = tl.where(words == LENGTH, (_length(grad_out) * gain)[:, None], record)
        record = tl.where(words == OVERLAP, (tl.sum(tl.abs(out * grad_out), 1) + tl.abs(delta))[:, None], record)
        sums, wanted = _sums_of(scratch, numbers, is_summed(queries, slot, C), V)
        tl.store(sums, 0, wanted)
    tl.store(scratch.records + numbers[:, None] * RECORD + words, record, queries.real[:, None])


@triton.jit
def _measure_slot(
    inputs: Inputs, scratch: Scratch, tokens: tl.tensor, index: tl.tensor, key_head: tl.tensor, V: tl.constexpr
) -> None:
    KEYS: tl.constexpr = TILE_ELEMENTS // V.block
    slot = load_slot(inputs.slots, index)
    start = slot.key_begin + (index - slot.first_slot) * SLOT_TOKENS
    largest_key, largest_value = tl.zeros([KEYS], tl.int32), tl.zeros([KEYS], tl.int32)
    smallest_key = largest_key + LOWEST
    for first in range(start, tl.minimum(start + SLOT_TOKENS, slot.key_end), KEYS):
        keys = key_rows(inputs.key_spans, tokens, slot, key_head, first, KEYS)
        key = tl.max(_magnitude_bits(load_tile(inputs.key, keys, V, False)), 1)
        value = _magnitude_bits(_length(load_tile(inputs.value, keys, V, True).to(tl.float32)))
        largest_key, largest_value = tl.maximum(largest_key, key), tl.maximum(largest_value, value)
        smallest_key = tl.maximum(smallest_key, tl.where(key > 0, -key, LOWEST))
    words = extent_of(scratch, index, key_head, V)
    tl.store(words + LARGEST_KEY, tl.max(largest_key))
    tl.store(words + LARGEST_VALUE, tl.max(largest_value))
    tl.store(words + SMALLEST_KEY, tl.max(smallest_key))
    tl.store(words + OVERFLOW, 0)


@CachedKernel
@triton.jit(do_not_specialize=["query_tokens", "key_tokens"])
def start_sums_kernel(
    out: tl.tensor,
    lse: tl.tensor,
    inputs: Inputs,
    backward: Backward,
    scratch: Scratch,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    C: tl.constexpr,
) -> None:
    """The delta pass, which here also clears the sums and measures what their bounds need."""
    V: tl.constexpr = C.variant
    S: tl.constexpr = C.split
    if tl.program_id(0) == 0:
        tl.store(scratch.tickets, 0)
        if scratch.pieces is not None:
            list_pieces(scratch.pieces, inputs.slots, inputs.key_spans, key_tokens, S)
    for item in range(tl.program_id(0), slots_over(inputs.slots, C.keys) * V.key_heads, tl.num_programs(0)):
        _measure_slot(inputs, scratch, key_tokens, item // V.key_heads, item % V.key_heads, V)
    held = (scratch, lse, query_tokens, inputs.dropout_gain)
    prepare_rows(inputs, backward, out, lse, (query_tokens, key_tokens), V, C.short, True, _start_rows, held, C)


# The launch after it


@triton.jit
def _judge(
    scratch: Scratch, numbers: tl.tensor, queries: Rows, extents: tl.tuple, DTYPE: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bounds of some summed rows, and whether their sums are good."""
    EPSILON: tl.constexpr = 2.0**-DTYPE.fp_mantissa_width
    record = [tl.load(scratch.records + numbers * RECORD + word, queries.real, 0.0) for word in (0, 1, 2, 3)]
    bounds = find_bounds(record[LENGTH], record[DELTA], extents[LARGEST_KEY], extents[LARGEST_VALUE])
    # Each key tile's term is rounded by up to half a unit.
    rounding = bounds / UNITS * tl.sqrt((queries.end - queries.begin + C.keys).to(tl.float32) / (12 * C.keys))
    allowed = record[OVERLAP] * extents[SMALLEST_KEY] * (EPSILON * TOLERANCE)
    good = (bounds == 0) | (bounds >= SMALLEST_BOUND) & (bounds < INFINITY) & (rounding <= allowed)
    # Where `lse` is huge, the weights that are rebuilt from it may sum to more than 1.
    return bounds, good & (extents[OVERFLOW] == 0) & ~is_huge(record[LSE])


@triton.jit
def _summed_rows(inputs: Inputs, tokens: tl.tensor, place: tl.tuple, ROWS: tl.constexpr, C: tl.constexpr) -> tuple:
    """A tile's rows, of which only the summed ones are real, and their numbers."""
    V: tl.constexpr = C.variant
    slot, key_head, first_row = place
    queries = query_rows(inputs.query_spans, tokens, slot, key_head, first_row, V, ROWS)
    numbers = row_number(slot, key_head, tokens, first_row + tl.arange(0, ROWS), V)
    return only(queries, is_summed(queries, slot, C)), numbers


@CachedKernel
@triton.jit(do_not_specialize=["query_tokens", "key_tokens"])
def finish_sums_kernel(
    inputs: Inputs,
    backward: Backward,
    scratch: Scratch,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Turn the sums into `dq`. `ROWS` and `KEYS` are the tile for the rows that must be found again."""
    V: tl.constexpr = C.variant
    DTYPE: tl.constexpr = backward.grad_query.data.dtype.element_ty
    SUMMED_ROWS: tl.constexpr = 2 * TILE_ELEMENTS // V.block
    first_item, items = first_tuned_slot(inputs.slots, V) * V.heads, slots_over(inputs.slots, C.keys) * V.heads
    for item in range(first_item + tl.program_id(0), items, tl.num_programs(0)):
        slot, key_head, start = locate_rows(inputs.slots, item, V)
        extents: tl.tuple = ()
        for which in tl.static_range(EXTENTS):
            extents += (find_extent(scratch, slot, key_head, tl.arange(0, 32), which, C),)
        any_bad = tl.zeros([SUMMED_ROWS], tl.int1)
        for first_row in range(start, end_of_rows(slot, start, V), SUMMED_ROWS):
            queries, numbers = _summed_rows(inputs, query_tokens, (slot, key_head, first_row), SUMMED_ROWS, C)
            sums, wanted = _sums_of(scratch, numbers, queries.real, V)
            bounds, good = _judge(scratch, numbers, queries, extents, DTYPE, C)
            totals = from_pairs(tl.load(sums, wanted, 0), bounds)
            store_tile(backward.grad_query, only(queries, good), totals * inputs.scale, V, False)
            any_bad |= queries.real & ~good
        if tl.max(any_bad.to(tl.int32)):
            for first_row in range(start, end_of_rows(slot, start, V), ROWS):
                queries, numbers = _summed_rows(inputs, query_tokens, (slot, key_head, first_row), ROWS, C)
                bad = only(queries, ~_judge(scratch, numbers, queries, extents, DTYPE, C)[1])
                query_gradient(inputs, backward, (query_tokens, key_tokens), slot, key_head, bad, V, KEYS)
