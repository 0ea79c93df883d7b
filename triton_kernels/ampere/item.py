"""An *item* is a piece of one key head's key tile. Its block walks that piece's rows, in *steps*."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.ampere.panels import allocate, counted_from, indices
from packattn.triton_kernels.ampere.sums import LARGEST_KEY, LARGEST_VALUE, RECORD, Scratch, find_extent
from packattn.triton_kernels.pieces.tickets import Piece, steps_of
from packattn.triton_kernels.plan.slots import Slot, load_spans
from packattn.triton_kernels.tiles import Backward, Inputs, Rows, key_rows_at, query_rows_at
from packattn.triton_kernels.words import load_words, store_words


class Call(NamedTuple):
    inputs: Inputs
    backward: Backward
    scratch: Scratch
    query_tokens: gl.tensor
    key_tokens: gl.tensor


class Item(NamedTuple):
    slot: Slot
    key_head: gl.tensor
    first_key: gl.tensor
    piece: gl.tensor
    """Its `Piece.row`."""


class Walk(NamedTuple):
    """The rows that an item visits, counted from the document's first."""

    begin: gl.tensor
    end: gl.tensor
    inner_begin: gl.tensor
    """With `inner_end`, the rows that see all of the tile and a key after it. They need no mask, and all are summed."""
    inner_end: gl.tensor
    largest_key: gl.tensor
    """With `largest_value`, the document's extents."""
    largest_value: gl.tensor


class Buffers(NamedTuple):
    key: gl.tuple
    """A tile for each half."""
    value: gl.tuple
    query: gl.tuple
    """A tile whose panels have stages."""
    grad_out: gl.tuple
    records: gl.shared_memory_descriptor
    """For each stage, the first words of the rows' records, then their second words, and so on."""
    weights: gl.tuple
    """A panel for each half."""
    grad_scores: gl.tuple
    words: gl.shared_memory_descriptor
    """The item and its walk."""


@gluon.jit
def allocate_buffers(DTYPE: gl.constexpr, C: gl.constexpr) -> Buffers:
    HALVES: gl.constexpr = C.halves
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    key: gl.tuple = ()
    value: gl.tuple = ()
    for _ in gl.static_range(HALVES):
        key += (allocate(DTYPE, C.key_panels, C.half, C.panel),)
        value += (allocate(DTYPE, C.value_panels, C.half, C.panel),)
    return Buffers(
        key=key,
        value=value,
        query=allocate(DTYPE, C.key_panels, C.rows, C.panel, C.stages),
        grad_out=allocate(DTYPE, C.value_panels, C.rows, C.panel, C.stages),
        records=gl.allocate_shared_memory(gl.float32, [C.stages, RECORD * C.rows], plain),
        weights=allocate(DTYPE, HALVES, C.rows, C.half),
        grad_scores=allocate(DTYPE, HALVES, C.rows, C.half),
        words=gl.allocate_shared_memory(gl.int32, [16], plain),
    )


@gluon.jit
def keys_of(
    call: Call, item: Item, HALF: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr, C: gl.constexpr
) -> Rows:
    positions = counted_from(item.first_key, C.half, LAYOUT, AXIS) + HALF * C.half
    return key_rows_at(call.inputs.key_spans, call.key_tokens, item.slot, item.key_head, positions)


@gluon.jit
def queries_of(call: Call, item: Item, first_row: gl.tensor, LAYOUT: gl.constexpr, C: gl.constexpr) -> Rows:
    V: gl.constexpr = C.variant
    gl.assume(first_row >= 0)
    rows = counted_from(first_row, C.rows, LAYOUT, 0)
    return query_rows_at(call.inputs.query_spans, call.query_tokens, item.slot, item.key_head, rows, V)


@gluon.jit
def plan_walk(call: Call, item: Item, piece: Piece, C: gl.constexpr) -> gl.tuple:
    """The walk, the number of its first steps that need only the first half of the keys, and the number of all."""
    HALVES: gl.constexpr = C.halves
    slot, spans, tokens = item.slot, call.inputs.key_spans, call.key_tokens
    begin, end = slot.query_end, slot.query_begin
    for half in gl.static_range(HALVES):
        keys = keys_of(call, item, half, C.lane_layout, 0, C)
        half_begin = gl.min(gl.where(keys.begin < keys.end, keys.begin, slot.query_end), 0)
        half_end = gl.max(gl.where(keys.begin < keys.end, keys.end, slot.query_begin), 0)
        begin, end = gl.minimum(begin, half_begin), gl.maximum(end, half_end)
    next_key = item.first_key + C.keys
    first = load_spans(spans, slot.batch, tokens, item.first_key, next_key < slot.key_end)
    after = load_spans(spans, slot.batch, tokens, next_key, next_key < slot.key_end)
    inner_begin, inner_end = gl.maximum(first[0], after[0]), gl.minimum(first[1], after[1])

    begin, end, half_begin, half_end, inner_begin, inner_end = [
        (gl.maximum(token, slot.query_begin) - slot.query_begin) * C.variant.group
        for token in (gl.minimum(begin, end), end, half_begin, half_end, inner_begin, inner_end)
    ]
    lanes = indices(32, C.lane_layout, 0)
    largest_key = find_extent(call.scratch, slot, item.key_head, lanes, LARGEST_KEY, C)
    largest_value = find_extent(call.scratch, slot, item.key_head, lanes, LARGEST_VALUE, C)
    all_steps = gl.cdiv(end - begin, C.rows)
    skipped, reached = steps_of(piece, all_steps, C.rows)
    begin, end = begin + (all_steps - reached) * C.rows, gl.minimum(begin + (all_steps - skipped) * C.rows, end)
    steps = reached - skipped
    # In a tree, a piece may also lie past every branch of the second half.
    sees_half = (half_begin < end) & (begin < half_end)
    narrow_steps = gl.where(sees_half, gl.maximum(half_begin - begin, 0) // C.rows, steps)
    return Walk(begin, end, inner_begin, inner_end, largest_key, largest_value), narrow_steps, steps


@gluon.jit
def remember(buffers: Buffers, item: Item, walk: Walk) -> None:
    """A step has no registers to spare for these, nor for the addresses that the compiler would derive from them."""
    as_integers: gl.tuple = [word.to(gl.int32, bitcast=True) for word in walk[:]]
    store_words(buffers.words, item.slot[:] + item[1:] + as_integers)


@gluon.jit
def recall(buffers: Buffers) -> gl.tuple:
    words = load_words(buffers.words)
    extents = [word.to(gl.float32, bitcast=True) for word in words[14:16]]
    return Item(Slot(*words[:7]), *words[7:10]), Walk(*words[10:14], *extents)


@gluon.jit
def is_at_edge(walk: Walk, first_row: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return (first_row < walk.inner_begin) | (first_row + C.rows > walk.inner_end)


@gluon.jit
def record_word(
    records: gl.shared_memory_descriptor, WORD: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    return records.slice(WORD * C.rows, C.rows).load(gl.SliceLayout(1, LAYOUT))
