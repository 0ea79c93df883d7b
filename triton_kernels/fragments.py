"""Keeps a product's float32 tile in global memory in the order of the registers that hold it, for Gluon kernels.

With `wgmma` and `mma.sync` alike, a warp holds *fragments* of 16 rows by 8 columns, and each lane four values of each.
So a warp moves 512 adjacent bytes at a time. A tile's fragments lie down its first 8 columns, then down the next.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def fragment_addresses(start: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """For each of a thread's registers, the address of the first of its four."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    thread = rows // 16 * 32 + rows % 8 * 4 + columns % 8 // 2
    return (start + thread * 4 + columns // 8 * (8 * ROWS)).to(gl.int64)


@gluon.jit
def load_fragments(addresses: gl.tensor) -> gl.tensor:
    LOAD: gl.constexpr = "ld.relaxed.gpu.global.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(LOAD, "=f,=f,=f,=f,l,l,l,l", [addresses], gl.float32, False, 4)


@gluon.jit
def store_fragments(addresses: gl.tensor, tile: gl.tensor) -> None:
    STORE: gl.constexpr = "st.relaxed.gpu.global.v4.f32 [$4], {$8, $9, $10, $11};"
    gl.inline_asm_elementwise(STORE, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [addresses, tile], gl.int32, False, 4)
