"""Products over the first `WIDTH` columns of a buffer.

Gluon's shapes are powers of two, so 96 columns are two *parts* of 64 and 32, and 192 are two of 128 and 64. A gradient
in registers is a tuple with one tensor for each part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from packattn.triton_kernels.hopper.config import TILE


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    # ptxas holds one instruction to the 128 registers that each thread starts with.
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(columns, 128), 16])


@gluon.constexpr_function
def _first_part(width: int) -> int:
    return 1 << width.bit_length() - 1


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([TILE, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def zero_gradient(WIDTH: gl.constexpr) -> gl.tuple:
    FIRST: gl.constexpr = _first_part(WIDTH)
    if FIRST == WIDTH:
        return (zeros(WIDTH),)
    else:
        return zeros(FIRST), zeros(WIDTH - FIRST)


@gluon.jit
def parts_of(buffer: gl.shared_memory_descriptor, WIDTH: gl.constexpr) -> gl.tuple:
    FIRST: gl.constexpr = _first_part(WIDTH)
    if buffer.shape[1] == WIDTH:
        return (buffer,)
    elif FIRST == WIDTH:
        return (buffer.slice(0, WIDTH, 1),)
    else:
        return buffer.slice(0, FIRST, 1), buffer.slice(FIRST, WIDTH - FIRST, 1)


@gluon.jit
def start_product(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, WIDTH: gl.constexpr, start: gl.tensor = None
) -> gl.tensor:
    """Start to multiply each row of `left` by each row of `right`. Each column's sums may have a `start`."""
    lefts, rights = parts_of(left, WIDTH), parts_of(right, WIDTH)
    total = zeros(TILE) if start is None else gl.broadcast(start[None, :], zeros(TILE))[0]
    total = warpgroup_mma(lefts[0], rights[0].permute((1, 0)), total, use_acc=start is not None, is_async=True)
    if len(lefts) == 2:
        total = warpgroup_mma(lefts[1], rights[1].permute((1, 0)), total, is_async=True)
    return total


@gluon.jit
def _start_part(total: gl.tensor, left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    if isinstance(left, gl.tensor):
        left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def start_adding(
    gradient: gl.tuple, left: gl.tensor, right: gl.shared_memory_descriptor, WIDTH: gl.constexpr
) -> gl.tuple:
    """Start to add `left @ right` to a gradient, as one product for each part. `left` may lie in shared memory."""
    rights = parts_of(right, WIDTH)
    if len(rights) == 1:
        return (_start_part(gradient[0], left, rights[0]),)
    else:
        return _start_part(gradient[0], left, rights[0]), _start_part(gradient[1], left, rights[1])


@gluon.jit
def finish_adding(first: gl.tuple, second: gl.tuple, operands: gl.tuple) -> gl.tuple:
    """Wait for two gradients. The registers of `operands` are kept until then."""
    done = warpgroup_mma_wait(0, deps=first + second + operands)
    return done[: len(first)], done[len(first) : len(first) + len(second)]
