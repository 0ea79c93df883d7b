"""The first kernel of each pass. It lists the work of the others, finds the decays, and clears the padding's rows.

A program takes a few heads, and a *window* of a slot that is as long as a chunk. At most one chunk of each run starts
in it.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import (
    CHUNK_WORDS,
    CHUNKS,
    DOCUMENT_WORDS,
    LEAF_WALKS,
    LONG_WALKS,
    WALKS,
    Chunk,
    Document,
    Place,
    is_leaf,
    load_run,
    place_at,
    read_run,
    runs_of,
    with_masks,
)
from packattn.triton_kernels.linear.decays import store_decays
from packattn.triton_kernels.linear.tiles import channels_of, store_gates, store_keys, store_values
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot, load_slot, slots_over

# A walk is long if its document has more tokens than this, or branches.
LONG_TOKENS = tl.constexpr(128)
LISTED_AT_ONCE = tl.constexpr(128)


@triton.jit
def _document_of(slot: Slot) -> Document:
    """The slot's queries that are also its keys. Any others are padding."""
    begin = tl.maximum(slot.query_begin, slot.key_begin)
    return Document(slot.batch, begin, tl.maximum(tl.minimum(slot.query_end, slot.key_end), begin))


@triton.jit
def _is_walked(inputs: Inputs, document: Document, V: tl.constexpr) -> tl.tensor:
    walked = document.end - document.begin > (0 if V.walks_all else V.chunk)
    if V.branches:
        first, end = runs_of(inputs, document, V)
        walked |= end - first > 1
    return walked


@triton.jit
def _append(scratch: Scratch, count: tl.tensor, documents: Document, listed: tl.tensor) -> tl.tensor:
    words = scratch.walks + (count + tl.cumsum(listed.to(tl.int32)) - 1) * DOCUMENT_WORDS
    for word in tl.static_range(DOCUMENT_WORDS):
        tl.store(words + word, documents[word], listed)
    return count + tl.sum(listed.to(tl.int32))


@triton.jit
def _list_leaves(inputs: Inputs, scratch: Scratch, round: Round, documents: tl.tensor) -> None:
    runs, count = tl.load(inputs.runs_before + round.tokens), documents
    for first in range(0, runs, LISTED_AT_ONCE):
        numbers = first + tl.arange(0, LISTED_AT_ONCE)
        begin, end, fork, resumes = read_run(inputs, tl.minimum(numbers, runs - 1))
        count = _append(scratch, count, Document(begin * 0, begin, end), (numbers < runs) & is_leaf(fork, resumes))
    tl.store(scratch.counters + LEAF_WALKS, count - documents)


@triton.jit
def _list_walks(inputs: Inputs, scratch: Scratch, round: Round, V: tl.constexpr) -> None:
    """They keep the order of the slots."""
    slots, count, long_count = slots_over(inputs.slots, 0 if V.walks_all else V.chunk), 0, 0
    for first in range(0, slots, LISTED_AT_ONCE):
        indices = first + tl.arange(0, LISTED_AT_ONCE)
        slot = load_slot(inputs.slots, tl.minimum(indices, slots - 1))
        document = _document_of(slot)
        listed = (indices == slot.first_slot) & _is_walked(inputs, document, V)
        count = _append(scratch, count, document, listed)
        long_count += tl.sum((listed & (indices < slots_over(inputs.slots, LONG_TOKENS))).to(tl.int32))
    tl.store(scratch.counters + WALKS, count)
    tl.store(scratch.counters + LONG_WALKS, long_count)
    if V.branches:
        _list_leaves(inputs, scratch, round, count)


@triton.jit
def _list_chunk(scratch: Scratch, place: Place, walked: tl.tensor) -> None:
    words = scratch.chunks + tl.atomic_add(scratch.counters + CHUNKS, 1, sem="relaxed").to(tl.int64) * CHUNK_WORDS
    for word in tl.static_range(len(place)):
        tl.store(words + word, place[word])
    tl.store(words + len(place), walked.to(tl.int32))


@triton.jit
def _clear(
    results: Results,
    gradients: Gradients,
    round: Round,
    slot: Slot,
    offset: tl.tensor,
    heads: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Write zeros in the rows that lie outside a slot's document, for a chunk's length from an offset."""
    document, begin, none = _document_of(slot), slot.query_begin + offset, tl.full([], -1, tl.int32)
    tokens = begin + tl.arange(0, V.chunk)
    outside = (tokens < slot.query_end) & ((tokens < document.begin) | (tokens >= document.end))
    padding = Chunk(slot.batch, begin, none, none, none, outside, tl.zeros_like(outside))
    for head in tl.range(heads[0], heads[1], disable_licm=True):
        for block in range(V.value_blocks):
            columns = channels_of(block, V.columns)
            store_values(results.grad_value if results.out is None else results.out, padding, head, columns, 0.0, V)
        if results.out is None:
            for part in range(V.key_parts):
                store_gates(gradients, round, padding, head, part, (0.0, 0.0), V)
                if head % V.team == 0:
                    store_keys(gradients.query, padding, head, channels_of(part, V.key_part), 0.0, V)
                    store_keys(gradients.key, padding, head, channels_of(part, V.key_part), 0.0, V)


@cached_kernel(triton.jit)
def survey_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    gradients: Gradients,
    first_head: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    edges: tl.int32,
    V: tl.constexpr,
) -> None:
    round = Round(first_head, heads, tokens, edges)
    if tl.program_id(0) == 0:
        _list_walks(inputs, scratch, round, V)
    groups, WINDOWS = tl.cdiv(heads, V.surveyed_heads), SLOT_TOKENS // V.chunk
    items = slots_over(inputs.slots, 0) * WINDOWS * groups
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        index, head = item // groups // WINDOWS, first_head + item % groups * V.surveyed_heads
        slot, end_head = load_slot(inputs.slots, index), tl.minimum(head + V.surveyed_heads, first_head + heads)
        document, offset = (
            _document_of(slot),
            (index - slot.first_slot) * SLOT_TOKENS + item // groups % WINDOWS * V.chunk,
        )
        if document.end - document.begin < slot.query_end - slot.query_begin:
            _clear(results, gradients, round, slot, offset, (head, end_head), V)

        start = document.begin + offset
        window = Document(slot.batch, start, tl.minimum(start + V.chunk, document.end))
        first, end = runs_of(inputs, window, V)
        for number in range(first, end):
            run = load_run(inputs, document, number, V)
            begin = run.begin + tl.cdiv(tl.maximum(window.begin - run.begin, 0), V.chunk) * V.chunk
            if begin < tl.minimum(run.end, window.end):
                place = place_at(round, run, begin, V)
                if not V.by_channel:
                    column = tl.minimum(head + tl.arange(0, V.surveyed_heads), end_head - 1)[:, None]
                    store_decays(inputs, scratch, round, with_masks(inputs, round, place, V), column, V)
                if head == first_head:
                    _list_chunk(scratch, place, _is_walked(inputs, document, V))
