"""Loads and stores a chunk's tiles."""

import triton
import triton.language as tl

from packattn.triton_kernels.linear.arguments import Gradients, Round
from packattn.triton_kernels.linear.chunks import Chunk, Place
from packattn.triton_kernels.tiles import View

# Queries, keys and values


@triton.jit
def channels_of(part: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return part * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def _rows(V: tl.constexpr) -> tl.tensor:
    return tl.arange(0, V.chunk).to(tl.int64 if V.far_rows else tl.int32)


@triton.jit
def row_addresses(
    view: View, chunk: Place, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    ALIGNMENT: tl.constexpr = V.alignment
    first = chunk.batch.to(tl.int64) * view.batch_stride + tl.cast(head, tl.int64) * view.head_stride
    first = tl.multiple_of(first + chunk.begin.to(tl.int64) * view.token_stride, ALIGNMENT)
    return view.data + first + (tl.multiple_of(rows * view.token_stride, ALIGNMENT)[:, None] + columns[None, :])


@triton.jit
def _addresses(view: View, chunk: Chunk, head: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return row_addresses(view, chunk, head, _rows(V), columns, V)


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
    """Holes get exact zeros."""
    tile = tl.cast(tile, view.data.dtype.element_ty)
    if V.holes:
        tile = tl.where(chunk.real[:, None], tile, 0.0)
    tl.store(_addresses(view, chunk, head, columns, V), tile, _within(chunk.inside, columns, SIZE))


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
def load_values(view: View, chunk: Chunk, head: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(_addresses(view, chunk, head, columns, V), _within(chunk.real, columns, V.value_size), 0.0)


@triton.jit
def store_values(
    view: View, chunk: Chunk, head: tl.tensor, columns: tl.tensor, tile: tl.tensor, V: tl.constexpr
) -> None:
    _store(view, chunk, head, columns, tile, V.value_size, V)


# Gates: `log_decay` and `beta`


@triton.jit
def gate_addresses(
    data: tl.tensor, round: Round, chunk: Place, head: tl.tensor, rows: tl.tensor, SIZE: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """The address of each token's `SIZE` numbers."""
    first = (chunk.batch.to(tl.int64) * round.tokens + chunk.begin) * V.heads + head
    return data + first * SIZE + rows * (V.heads * SIZE)


@triton.jit
def _gates(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, SIZE: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    return gate_addresses(data, round, chunk, head, _rows(V), SIZE, V)


@triton.jit
def load_gate(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, channels: tl.tensor | None, V: tl.constexpr
) -> tl.tensor:
    """A number for each token, or one for each token and channel."""
    if channels is None:
        return tl.load(_gates(data, round, chunk, head, 1, V), chunk.real, 0.0).to(tl.float32)
    else:
        addresses = _gates(data, round, chunk, head, V.key_size, V)[:, None] + channels[None, :]
        return tl.load(addresses, _within(chunk.real, channels, V.key_size), 0.0).to(tl.float32)


@triton.jit
def _store_gate(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, place: tl.tensor, tile: tl.tensor, V: tl.constexpr
) -> None:
    """Store a gate's gradient. `place` is the tile's channels, or the part of the key that they were summed over."""
    if len(place.shape) == 0:
        tl.store(
            _gates(data, round, chunk, head, V.key_parts, V) + place, tl.where(chunk.real, tile, 0.0), chunk.inside
        )
    else:
        addresses = _gates(data, round, chunk, head, V.key_size, V)[:, None] + place[None, :]
        tl.store(addresses, tl.where(chunk.real[:, None], tile, 0.0), _within(chunk.inside, place, V.key_size))


@triton.jit
def store_gates(
    gradients: Gradients, round: Round, chunk: Chunk, head: tl.tensor, part: tl.tensor, tiles: tl.tuple, V: tl.constexpr
) -> None:
    _store_gate(
        gradients.log_decay, round, chunk, head, channels_of(part, V.key_part) if V.by_channel else part, tiles[0], V
    )
    if V.delta:
        _store_gate(gradients.beta, round, chunk, head, part, tiles[1], V)


# Scratch


@triton.jit
def first_row(round: Round, chunk: Place, head: tl.tensor, KIND: tl.constexpr, KINDS: tl.constexpr) -> tl.tensor:
    """Where a chunk starts in a `[B, heads, KINDS, T]` scratch."""
    line = (chunk.batch * round.heads + (head - round.first_head)).to(tl.int64) * KINDS + KIND
    return line * round.tokens + chunk.begin


@triton.jit
def scratch_rows(
    data: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    return data + row * WIDTH + (tl.arange(0, V.chunk)[:, None] * WIDTH + columns[None, :])


@triton.jit
def _square(data: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return scratch_rows(data, row, tl.arange(0, V.chunk), V.chunk, V)


@triton.jit
def load_square(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, TERMS: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    terms: tl.tuple = ()
    for term in tl.static_range(TERMS):
        terms += (tl.load(_square(data, first_row(round, chunk, head, term, TERMS), V), chunk.inside[:, None], 0.0),)
    return terms


@triton.jit
def store_square(
    data: tl.tensor, round: Round, chunk: Chunk, head: tl.tensor, terms: tl.tuple, V: tl.constexpr
) -> None:
    for term in tl.static_range(len(terms)):
        tl.store(_square(data, first_row(round, chunk, head, term, len(terms)), V), terms[term], chunk.inside[:, None])


@triton.jit
def first_state(
    data: tl.tensor, round: Round, number: tl.tensor, head: tl.tensor, block: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Where a block of a state starts."""
    tile = (number.to(tl.int64) * round.heads + (head - round.first_head)) * V.value_blocks + block
    return data + tile * (V.columns * V.key_block)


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
    offsets = tl.arange(0, V.columns)[:, None] * V.key_block + channels[None, :]
    return first_state(data, round, number, head, block, V) + offsets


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


@triton.jit
def callers_state(
    data: tl.tensor, segment: tl.tensor, head: tl.tensor, columns: tl.tensor, channels: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The addresses of a transposed state in a `[segments, H, K, V]` tensor."""
    data += (segment.to(tl.int64) * V.heads + head) * (V.key_size * V.value_size)
    return data + (columns[:, None] + channels[None, :] * V.value_size)
