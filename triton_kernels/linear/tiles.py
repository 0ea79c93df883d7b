"""The kernels' arguments, a document's chunks, and loading and storing a chunk's tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from packattn.linear import paths
from packattn.triton_kernels.linear import variant
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot, load_slot, load_spans, slots_over
from packattn.triton_kernels.tiles import View

CHUNK = tl.constexpr(paths.CHUNK_TOKENS)
COLUMNS = tl.constexpr(variant.COLUMNS)
CHUNKS_IN_SLOT = tl.constexpr(SLOT_TOKENS.value // CHUNK.value)
CHUNK_WORDS = tl.constexpr(len(paths.Chunks._fields))


class Inputs(NamedTuple):
    query: View
    key: View
    value: View
    log_decay: Any
    """Contiguous, as `beta` and the gradients of both are."""
    beta: Any
    key_spans: Any
    slots: Any
    chunks_before: Any
    chunks: Any
    scale: Any


class Results(NamedTuple):
    """The tensors shaped like the values. The forward has only the first, and the backward only the others."""

    out: View | None = None
    grad_out: View | None = None
    written: View | None = None
    """`E`, which without the delta rule is the values."""
    grad_value: View | None = None


class Scratch(NamedTuple):
    """What one kernel leaves for the next. Each has the heads of one round as its second dimension."""

    weights: Any
    """`[B * T, heads, CHUNK]`: a row of its chunk's `P` for each token."""
    inverse: Any
    """The same for `T`, in float32."""
    states: Any
    """`[states, heads, value blocks, COLUMNS, key block]`: the transposed states between chunks."""
    grad_states: Any
    forks: Any
    """The same in float32, for the states at which a tree branches."""
    grad_forks: Any


class Round(NamedTuple):
    """The heads that one launch takes, and the length of a batch row."""

    first_head: tl.tensor
    heads: tl.tensor
    tokens: tl.tensor


class Document(NamedTuple):
    batch: tl.tensor
    begin: tl.tensor
    end: tl.tensor


class Chunk(NamedTuple):
    """`packattn.linear.paths.Chunks` describes the last four."""

    batch: tl.tensor
    tokens: tl.tensor
    inside: tl.tensor
    """Which rows of a tile are tokens of the chunk."""
    real: tl.tensor
    """Which of those are not padding."""
    source: tl.tensor
    target: tl.tensor
    fork: tl.tensor
    resumes: tl.tensor


@triton.jit
def document_of(slot: Slot) -> Document:
    """The slot's queries that are also its keys. Any others are padding."""
    begin = tl.maximum(slot.query_begin, slot.key_begin)
    return Document(slot.batch, begin, tl.maximum(tl.minimum(slot.query_end, slot.key_end), begin))


@triton.jit
def _chunks_before(inputs: Inputs, document: Document, position: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The number of the document's first chunk that starts at or after a position."""
    position = tl.minimum(position, document.end)
    if V.branches:
        return tl.load(inputs.chunks_before + position)
    else:
        return tl.cdiv(position - document.begin, CHUNK)


@triton.jit
def chunks_of(inputs: Inputs, document: Document, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The range of the numbers of a document's chunks."""
    return _chunks_before(inputs, document, document.begin, V), _chunks_before(inputs, document, document.end, V)


@triton.jit
def load_chunk(inputs: Inputs, round: Round, document: Document, number: tl.tensor, V: tl.constexpr) -> Chunk:
    if V.branches:
        words = inputs.chunks + tl.cast(number, tl.int64) * CHUNK_WORDS
        begin, end = tl.load(words), tl.load(words + 1)
        source, target, fork, resumes = tl.load(words + 2), tl.load(words + 3), tl.load(words + 4), tl.load(words + 5)
    else:
        # Only a whole chunk leaves a state, so no two such chunks start within the same CHUNK tokens of the batch.
        begin, end = document.begin + number * CHUNK, document.end
        own = (document.batch * round.tokens + begin) // CHUNK
        source, target = tl.where(number > 0, own - 1, -1), tl.where(begin + CHUNK < end, own, -1)
        fork, resumes = tl.full([], -1, tl.int32), tl.full([], -1, tl.int32)
    tokens = begin + tl.arange(0, CHUNK)
    inside = tokens < end
    real = inside
    if V.holes:
        seen_from, seen_to = load_spans(inputs.key_spans, document.batch, round.tokens, tokens, inside)
        real = seen_from < seen_to
    return Chunk(document.batch, tokens, inside, real, source, target, fork, resumes)


class Item(NamedTuple):
    """A program's share of a kernel that takes the chunks in any order: a team of heads, and a quarter of a slot."""

    document: Document
    first_head: tl.tensor
    first_chunk: tl.tensor
    end_chunk: tl.tensor
    """With `first_chunk` and a step of `CHUNKS_IN_SLOT`, the range of its chunks. Only a tree has more than one."""
    padding: Chunk
    """The rows that lie outside the document, which must be cleared."""
    padded: tl.tensor


@triton.jit
def count_items(inputs: Inputs, round: Round, V: tl.constexpr) -> tl.tensor:
    return slots_over(inputs.slots, 0) * (round.heads // V.team) * CHUNKS_IN_SLOT


@triton.jit
def load_item(inputs: Inputs, round: Round, item: tl.tensor, V: tl.constexpr) -> Item:
    # Quarters vary slowest, so that short documents, which fill only the first, spread over all the programs.
    teams, slots = round.heads // V.team, slots_over(inputs.slots, 0)
    team, index, quarter = item % teams, item // teams % slots, item // teams // slots
    slot = load_slot(inputs.slots, index)
    document, offset = document_of(slot), (index - slot.first_slot) * SLOT_TOKENS
    first_chunk = _chunks_before(inputs, document, document.begin + offset, V) + quarter
    end_chunk = _chunks_before(inputs, document, document.begin + offset + SLOT_TOKENS, V)

    tokens = slot.query_begin + offset + quarter * CHUNK + tl.arange(0, CHUNK)
    outside = (tokens < slot.query_end) & ((tokens < document.begin) | (tokens >= document.end))
    none = tl.full([], -1, tl.int32)
    padding = Chunk(slot.batch, tokens, outside, tl.zeros([CHUNK], tl.int1), none, none, none, none)
    padded = document.end - document.begin < slot.query_end - slot.query_begin
    return Item(document, round.first_head + team * V.team, first_chunk, end_chunk, padding, padded)


# Queries, keys and values


@triton.jit
def channels_of(part: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return part * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _addresses(view: View, chunk: Chunk, head: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    ALIGNMENT: tl.constexpr = V.alignment
    offsets = chunk.batch.to(tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    offsets = tl.multiple_of(offsets + chunk.tokens.to(tl.int64) * view.token_stride, ALIGNMENT)
    return view.data + offsets[:, None] + columns[None, :]


@triton.jit
def _within(rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE % columns.shape[0] == 0:
        return rows[:, None]
    else:
        return rows[:, None] & (columns < SIZE)[None, :]


@triton.jit
def _store(
    view: View, chunk: Chunk, head: tl.tensor, columns: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, V: tl.constexpr
) -> None:
    """Padding gets exact zeros."""
    addresses = _addresses(view, chunk, head, columns, V)
    tl.store(addresses, tl.where(chunk.real[:, None], tile, 0.0), _within(chunk.inside, columns, SIZE))


@triton.jit
def load_keys(view: View, chunk: Chunk, head: tl.tensor, channels: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Some channels of the queries or keys that a head reads. Padding may hold NaN, so it loads as zeros."""
    return tl.load(
        _addresses(view, chunk, head // V.group, channels, V), _within(chunk.real, channels, V.key_size), 0.0
    )


@triton.jit
def store_keys(
    view: View, chunk: Chunk, head: tl.tensor, channels: tl.tensor, tile: tl.tensor, V: tl.constexpr
) -> None:
    """Store the gradient of the queries or keys from a head's team."""
    _store(view, chunk, head // V.team, channels, tile, V.key_size, V)


@triton.jit
def load_values(view: View, chunk: Chunk, head: tl.tensor, block: tl.tensor, V: tl.constexpr) -> tl.tensor:
    columns = channels_of(block, COLUMNS)
    return tl.load(_addresses(view, chunk, head, columns, V), _within(chunk.real, columns, V.value_size), 0.0)


@triton.jit
def store_values(view: View, chunk: Chunk, head: tl.tensor, block: tl.tensor, tile: tl.tensor, V: tl.constexpr) -> None:
    _store(view, chunk, head, channels_of(block, COLUMNS), tile, V.value_size, V)


@triton.jit
def clear_values(view: View, padding: Chunk, head: tl.tensor, V: tl.constexpr) -> None:
    for block in range(V.value_blocks):
        store_values(view, padding, head, block, 0.0, V)


# Gates: `log_decay` and `beta`


@triton.jit
def _gate_rows(round: Round, chunk: Chunk, head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (chunk.batch.to(tl.int64) * round.tokens + chunk.tokens) * V.heads + head


@triton.jit
def load_gate(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, channels: tl.tensor | None, V: tl.constexpr
) -> tl.tensor:
    """A number for each token, or one for each token and channel."""
    rows = _gate_rows(round, chunk, head, V)
    if channels is None:
        return tl.load(data + rows, chunk.real, 0.0).to(tl.float32)
    else:
        addresses = data + rows[:, None] * V.key_size + channels[None, :]
        return tl.load(addresses, _within(chunk.real, channels, V.key_size), 0.0).to(tl.float32)


@triton.jit
def store_gate(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, place: tl.tensor, tile: tl.tensor, V: tl.constexpr
) -> None:
    """Store a gate's gradient. `place` is the tile's channels, or the part of the key that they were summed over."""
    rows = _gate_rows(round, chunk, head, V)
    if len(place.shape) == 0:
        tl.store(data + rows * V.key_parts + place, tl.where(chunk.real, tile, 0.0), chunk.inside)
    else:
        addresses = data + rows[:, None] * V.key_size + place[None, :]
        tl.store(addresses, tl.where(chunk.real[:, None], tile, 0.0), _within(chunk.inside, place, V.key_size))


# Scratch


@triton.jit
def _square(data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor) -> tl.tensor:
    rows = (chunk.batch.to(tl.int64) * round.tokens + chunk.tokens) * round.heads + (head - round.first_head)
    return data + rows[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def load_square(data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor) -> tl.tensor:
    return tl.load(_square(data, round, chunk, head), chunk.inside[:, None], 0.0)


@triton.jit
def store_square(data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, tile: tl.tensor) -> None:
    tl.store(_square(data, round, chunk, head), tile, chunk.inside[:, None])


@triton.jit
def _state(
    data: tl.tensor,
    round: Round,
    number: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    tile = (number.to(tl.int64) * round.heads + (head - round.first_head)) * V.value_blocks + block
    return data + tile * (COLUMNS * V.key_block) + (tl.arange(0, COLUMNS)[:, None] * V.key_block + channels[None, :])


@triton.jit
def load_state(
    data: tl.tensor,
    round: Round,
    number: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Some channels of a block of a transposed state, or zeros if its number is -1."""
    return tl.load(_state(data, round, number, head, block, channels, V), number >= 0, 0.0)


@triton.jit
def store_state(
    data: tl.tensor,
    round: Round,
    number: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    tile: tl.tensor,
    V: tl.constexpr,
) -> None:
    tl.store(_state(data, round, number, head, block, channels_of(0, V.key_block), V), tile, number >= 0)
