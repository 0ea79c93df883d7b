"""Moves and multiplies tiles. A tile is a tuple of panels, so that its width need not be a power of two."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from packattn.triton_kernels.compat.gluon import copy_from_global
from packattn.triton_kernels.tiles import Rows, View, addresses


@gluon.jit
def indices(COUNT: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(1 - AXIS, LAYOUT))


@gluon.constexpr_function
def _thread_bits(layout: gl.constexpr, axis: int) -> int:
    """In a product, the bits of an index that differ between threads, and not between one thread's elements."""
    if not isinstance(layout, gl.NVMMADistributedLayout):
        return -1
    return (8 * layout.warps_per_cta[1] - 1) & ~1 if axis else (16 * layout.warps_per_cta[0] - 1) & ~8


@gluon.jit
def counted_from(first: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """`first + indices`, as one sum for the thread plus constants. Otherwise each index keeps a register for good."""
    BITS: gl.constexpr = _thread_bits(LAYOUT, AXIS)
    index = indices(COUNT, LAYOUT, AXIS)
    return (first + (index & BITS)) + (index & ~BITS)


@gluon.constexpr_function
def _swizzled(columns: int) -> gl.SwizzledSharedLayout:
    """Any 8 consecutive rows of 16 bytes, as `ldmatrix` reads them, lie in different banks."""
    return gl.SwizzledSharedLayout(8, max(64 // columns, 1), min(columns // 8, 8), [1, 0])


@gluon.jit
def allocate(
    DTYPE: gl.constexpr, PANELS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, STAGES: gl.constexpr = None
) -> gl.tuple:
    """A tile. Each panel is an allocation of its own, since Triton puts a barrier between two writes to one."""
    tile: gl.tuple = ()
    for _ in gl.static_range(PANELS):
        tile += (
            gl.allocate_shared_memory(
                DTYPE, [STAGES, ROWS, COLUMNS] if STAGES else [ROWS, COLUMNS], _swizzled(COLUMNS)
            ),
        )
    return tile


@gluon.jit
def stage_of(tile: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [panel.index(stage) for panel in tile]


@gluon.jit
def transposed(panels: gl.tuple) -> gl.tuple:
    return [panel.permute((1, 0)) for panel in panels]


@gluon.jit
def zeros(
    DOWN: gl.constexpr, ACROSS: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Totals for `multiply`."""
    return ((gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT),) * ACROSS,) * DOWN


@gluon.jit
def multiply(lefts: gl.tuple, rights: gl.tuple, totals: gl.tuple) -> gl.tuple:
    """Add `lefts[i] @ rights[j]` to `totals[i][j]`. Totals past the last of `lefts` stay as they are."""
    LAYOUT: gl.constexpr = totals[0][0].type.layout
    LENGTH: gl.constexpr = rights[0].shape[0]
    # Few operands are in registers at once, and each `ldmatrix` still brings its full four 8 x 8 matrices.
    DEPTH: gl.constexpr = 32 if LENGTH > 16 and rights[0].shape[1] < 16 * LAYOUT.warps_per_cta[1] else 16
    for start in gl.static_range(0, LENGTH, DEPTH):
        left = [panel.slice(start, DEPTH, 1).load(gl.DotOperandLayout(0, LAYOUT, 2)) for panel in lefts]
        right = [panel.slice(start, DEPTH, 0).load(gl.DotOperandLayout(1, LAYOUT, 2)) for panel in rights]
        added: gl.tuple = ()
        for i in gl.static_range(len(left)):
            row: gl.tuple = ()
            for j in gl.static_range(len(right)):
                row += (mma_v2(left[i], right[j], totals[i][j]),)
            added += (row,)
        totals = added + totals[len(left) :]
    return totals


@gluon.jit
def columns_of(wanted: gl.tensor, PANEL: gl.constexpr, WIDTH: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """A panel's columns, in the layout of the mask of rows `wanted`, and which of its elements are wanted and exist."""
    LAYOUT: gl.constexpr = wanted.type.layout.parent
    columns = PANEL * WIDTH + indices(WIDTH, LAYOUT, 1)
    if (PANEL + 1) * WIDTH > SIZE:
        return columns, wanted[:, None] & (columns < SIZE)[None, :]
    else:
        return columns, wanted[:, None]


@gluon.jit
def locate(view: View, rows: Rows, PANEL: gl.constexpr, SIZE: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The addresses of a panel of some rows of `SIZE` columns, and which of them exist."""
    V: gl.constexpr = C.variant
    columns, inside = columns_of(rows.real, PANEL, C.panel, SIZE)
    return addresses(view, rows, columns, V), inside


@gluon.jit
def fetch(tile: gl.tuple, view: View, rows: Rows, SIZE: gl.constexpr, C: gl.constexpr) -> None:
    """Start to copy rows into shared memory. What does not exist arrives as zeros."""
    for panel in gl.static_range(len(tile)):
        place, inside = locate(view, rows, panel, SIZE, C)
        copy_from_global(tile[panel], place, inside)


@gluon.jit
def send(tile: gl.tuple, view: View, rows: Rows, SIZE: gl.constexpr, C: gl.constexpr) -> None:
    """Copy rows out of shared memory."""
    for panel in gl.static_range(len(tile)):
        place, inside = locate(view, rows, panel, SIZE, C)
        gl.store(place, tile[panel].load(C.copy_layout), inside)
