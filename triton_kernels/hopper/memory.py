"""The kernel's tensors in global memory, its buffers in shared memory, and the TMA copies between them."""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.compat.gluon import add_to_global, load_from_global, reinterpret, store_to_global
from packattn.triton_kernels.hopper.config import TILE

EXTENT = gl.constexpr(2**30)


class ClippedMap(NamedTuple):
    """A tensor map that stops at a document's end. csrc/cuda/tma.cuh explains its dimensions."""

    descriptor: Any
    batch_tokens: Any


class KernelArguments(NamedTuple):
    query: ClippedMap
    grad_out: ClippedMap
    key: ClippedMap
    value: ClippedMap
    grad_key: ClippedMap
    grad_value: ClippedMap
    grad_query: ClippedMap
    partial_map: Any
    row_map: ClippedMap
    """The same memory as `partial_map`, for a call that keeps its partial sums `by_row`."""
    by_row: Any
    query_spans: Any
    key_spans: Any
    slots: Any
    sinks: Any
    lse: Any
    normalisers: Any
    grad_lse: Any
    delta: Any
    counters: Any
    """The ticket counter, and then one for each partial `dq`: one past the last key tile to have added to it."""
    partials: Any
    query_tokens: Any
    key_tokens: Any
    scale: Any
    softcap: Any
    seed: Any
    """This and the next two are None without dropout."""
    dropout_threshold: Any
    dropout_gain: Any
    pieces: Any
    """None if no key tile is ever cut."""


class Buffers(NamedTuple):
    key_tiles: Any
    value_tiles: Any
    queries: Any
    grad_outs: Any
    lses: Any
    deltas: Any
    firsts: Any
    """For trees: how many of the tile's keys lie before each row's window."""
    column_bits: Any
    """For dropout: the part of its hash that comes from each query of a long step, or each key of a short one."""
    grad_scores: Any
    panels: Any
    items: Any
    steps: Any


@gluon.constexpr_function
def tile_layout(rank: int, bits: int = 16) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=rank)


@gluon.jit
def _box(tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, COLUMN: gl.constexpr) -> gl.tuple:
    batch, begin, end, head = place
    at = [EXTENT, batch * tensor.batch_tokens + end, EXTENT - (end - begin), head, COLUMN]
    return at, reinterpret(tile, tile.dtype, tensor.descriptor.block_shape, tensor.descriptor.layout)


@gluon.jit
def _columns(tensor: ClippedMap, tile: gl.shared_memory_descriptor, COLUMN: gl.constexpr) -> Any:
    """What one box fills of a buffer: all of it, or the panel at `COLUMN`."""
    if tensor.descriptor.block_shape[4] == tile.shape[1]:
        return tile
    else:
        return reinterpret(tile, tile.dtype, [tile.shape[1] // TILE, TILE, TILE], tile.layout).index(COLUMN // TILE)


@gluon.constexpr_function
def tile_bytes(width: int) -> int:
    """What `load_tile` brings, zeros included. It is whole panels."""
    return 2 * TILE.value**2 * math.ceil(width / TILE.value)


@gluon.jit
def load_tile(
    tensor: ClippedMap,
    tile: gl.shared_memory_descriptor,
    place: gl.tuple,
    full: gl.shared_memory_descriptor,
    WIDTH: gl.constexpr,
) -> None:
    """`place` is a batch row, the first token, the token where zeros begin, and a head."""
    BOX: gl.constexpr = tensor.descriptor.block_shape[4]
    for column in gl.static_range(0, WIDTH, BOX):
        at, box = _box(tensor, _columns(tensor, tile, column), place, column)
        load_from_global(tensor.descriptor, at, full, box)


@gluon.jit
def store_tile(tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, WIDTH: gl.constexpr) -> None:
    BOX: gl.constexpr = tensor.descriptor.block_shape[4]
    for column in gl.static_range(0, WIDTH, BOX):
        store_box(tensor, _columns(tensor, tile, column), place, column)


@gluon.jit
def store_box(tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, COLUMN: gl.constexpr) -> None:
    at, box = _box(tensor, tile, place, COLUMN)
    store_to_global(tensor.descriptor, at, box)


@gluon.jit
def add_box(tensor: ClippedMap, tile: gl.shared_memory_descriptor, place: gl.tuple, COLUMN: gl.constexpr) -> None:
    at, box = _box(tensor, tile, place, COLUMN)
    add_to_global(tensor.descriptor, at, box)
