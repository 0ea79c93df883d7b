"""Moves a chunk's tiles between global and shared memory, and states between registers and the scratch.

A state lies there as tiles of 8 x 8, each of which is one store by a warp that holds it as a product's result.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from packattn.triton_kernels.ampere.panels import indices
from packattn.triton_kernels.compat.gluon import barrier, copy_from_global
from packattn.triton_kernels.linear.arguments import Round, Scratch
from packattn.triton_kernels.linear.chunks import Place
from packattn.triton_kernels.linear.decays import stored
from packattn.triton_kernels.linear.tiles import first_state, row_addresses
from packattn.triton_kernels.linear.tuned.config import CHUNK
from packattn.triton_kernels.tiles import View

Buffer: TypeAlias = gl.shared_memory_descriptor
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _swizzled(hopper: bool) -> gl.NVMMASharedLayout | gl.SwizzledSharedLayout:
    return gl.NVMMASharedLayout(128, 16, 2) if hopper else gl.SwizzledSharedLayout(8, 1, 8, [1, 0])


@gluon.constexpr_function
def copy_layout(warps: int, across: int = 8) -> gl.BlockedLayout:
    """Each thread moves 16 bytes at a time."""
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def allocate(ROWS: gl.constexpr, COLUMNS: gl.constexpr, C: gl.constexpr, STAGES: gl.constexpr = None) -> Buffer:
    return gl.allocate_shared_memory(
        gl.bfloat16, [STAGES, ROWS, COLUMNS] if STAGES else [ROWS, COLUMNS], _swizzled(C.hopper)
    )


@gluon.jit
def publish(C: gl.constexpr) -> None:
    """Let every warp's products read what this thread has written to shared memory."""
    if C.hopper:
        fence_async_shared()
    barrier()


@gluon.jit
def await_copies(C: gl.constexpr) -> None:
    async_copy.commit_group()
    async_copy.wait_group(0)
    publish(C)


@gluon.jit
def locate(
    view: View, chunk: Place, head: gl.tensor, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """The addresses of a head's rows, and which of them exist."""
    rows = indices(CHUNK, LAYOUT, 0)
    return row_addresses(view, chunk, head, rows, indices(COLUMNS, LAYOUT, 1), gl.constexpr(C.variant)), (
        rows < chunk.length
    )[:, None]


@gluon.jit
def fetch(buffer: Buffer, view: View, chunk: Place, head: gl.tensor, C: gl.constexpr) -> None:
    """Start to copy a head's rows. Those past the chunk's end arrive as zeros."""
    addresses, exists = locate(view, chunk, head, buffer.shape[1], copy_layout(gl.num_warps()), C)
    copy_from_global(buffer, addresses, exists)


@gluon.jit
def send(buffer: Buffer, view: View, chunk: Place, head: gl.tensor, C: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = copy_layout(gl.num_warps())
    addresses, exists = locate(view, chunk, head, buffer.shape[1], LAYOUT, C)
    gl.store(addresses, buffer.load(LAYOUT), exists)


@gluon.jit
def fetch_square(buffer: Buffer, data: gl.tensor, row: gl.tensor, chunk: Place) -> None:
    """The scratch has only the blocks of 16 x 16 on and below the diagonal."""
    LAYOUT: gl.constexpr = copy_layout(gl.num_warps())
    rows, columns = indices(CHUNK, LAYOUT, 0)[:, None], indices(CHUNK, LAYOUT, 1)[None, :]
    wanted = gl.max_constancy((rows < chunk.length) & (columns // 16 <= rows // 16), [1, 16])
    copy_from_global(buffer, data + row * CHUNK + (rows * CHUNK + columns), wanted)


@gluon.jit
def fetch_decays(
    buffer: Buffer, scratch: Scratch, round: Round, chunk: Place, head: gl.tensor, KIND: gl.constexpr
) -> None:
    tokens = gl.arange(0, CHUNK, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    copy_from_global(buffer, stored(scratch, round, chunk, head, KIND) + tokens, tokens < chunk.length)


@gluon.jit
def state_addresses(
    data: gl.tensor, round: Round, number: gl.tensor, head: gl.tensor, LAYOUT: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    V: gl.constexpr = C.variant
    rows, columns = indices(V.value_size, LAYOUT, 0), indices(V.key_size, LAYOUT, 1)
    across = gl.max_contiguous(gl.multiple_of(columns // 8 * 64 + columns % 8, 8), 8)
    down = rows // 8 * (8 * V.key_size) + rows % 8 * 8
    return first_state(data, round, number, head, 0, V) + (down[:, None] + across[None, :])


@gluon.jit
def fetch_state(
    buffer: Buffer, data: gl.tensor, round: Round, number: gl.tensor, head: gl.tensor, C: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [gl.num_warps(), 1], [0, 1])
    copy_from_global(buffer, state_addresses(data, round, number, head, LAYOUT, C))
