"""Products whose right operand is in shared memory: `wgmma` on Hopper, and `mma.sync` on an A100."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

# `mma.sync` takes its operands this deep, so that few are in registers at once.
DEPTH = gl.constexpr(16)


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def turned(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return buffer.permute((1, 0))


@gluon.jit
def _slices(left: gl.tensor) -> gl.tuple:
    if left.shape[1] == DEPTH:
        return (left,)
    else:
        first, second = left.reshape(left.shape[0], 2, left.shape[1] // 2).permute(0, 2, 1).split()
        return _slices(first) + _slices(second)


@gluon.jit
def _add_by_slices(left: gl.tensor, right: gl.shared_memory_descriptor, total: gl.tensor) -> gl.tensor:
    LEFT: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    if isinstance(left, gl.tensor):
        slices = _slices(left)
    for index in gl.static_range(right.shape[0] // DEPTH):
        if isinstance(left, gl.tensor):
            a = gl.convert_layout(slices[index], LEFT, assert_trivial=True)
        else:
            a = left.slice(index * DEPTH, DEPTH, 1).load(LEFT)
        total = mma_v2(
            a, right.slice(index * DEPTH, DEPTH, 0).load(gl.DotOperandLayout(1, total.type.layout, 2)), total
        )
    return total


@gluon.jit
def as_left(tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A tile in registers, rounded, as the left operand of a product that has this layout."""
    return gl.convert_layout(tile.to(gl.bfloat16), gl.DotOperandLayout(0, LAYOUT, 2), assert_trivial=True)


@gluon.jit
def start_adding(
    total: gl.tensor, lefts: gl.tuple, rights: gl.tuple, C: gl.constexpr, FRESH: gl.constexpr = False
) -> gl.tensor:
    """Start to add each `left @ right`. Their shared memory must be left alone until `finish`."""
    for index in gl.static_range(len(lefts)):
        if C.hopper:
            total = warpgroup_mma(lefts[index], rights[index], total, use_acc=index > 0 or not FRESH, is_async=True)
        else:
            total = _add_by_slices(lefts[index], rights[index], total)
    return total


@gluon.jit
def start_product(
    left: gl.tensor, right: gl.shared_memory_descriptor, LAYOUT: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    return start_adding(zeros(left.shape[0], right.shape[1], LAYOUT), (left,), (right,), C, True)


@gluon.jit
def finish(started: gl.tuple, C: gl.constexpr, kept: gl.tuple) -> gl.tuple:
    """Wait for every product. The registers of the left operands that are `kept` stay as they are until then."""
    if C.hopper and len(started) > 0:
        done = warpgroup_mma_wait(0, deps=started + kept)
        return (done,) if len(started + kept) == 1 else done[: len(started)]
    else:
        return started


@gluon.jit
def multiply(lefts: gl.tuple, rights: gl.tuple, LAYOUT: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    total = zeros(lefts[0].shape[0], rights[0].shape[1], LAYOUT)
    return finish((start_adding(total, lefts, rights, C, True),), C, lefts)[0]
