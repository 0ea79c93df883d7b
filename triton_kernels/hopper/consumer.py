"""What the consumers of key_gradients.py and of wide_heads.py both do with a 64 by 64 tile in their registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from packattn.triton_kernels.compat.gluon import barrier
from packattn.triton_kernels.hopper.barriers import stage_of
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.memory import Buffers, ClippedMap, KernelArguments, store_tile
from packattn.triton_kernels.hopper.messages import LARGE, MASKED, WINDOWED, Item, Step, locate_rows, receive, uniform
from packattn.triton_kernels.hopper.products import parts_of, product_layout
from packattn.triton_kernels.huge_scores import HUGE_LSE, is_huge, load_normalisers
from packattn.triton_kernels.pieces.joining import join_pieces
from packattn.triton_kernels.plan.slots import load_spans
from packattn.triton_kernels.weights import LOG2E, NEVER, exponent, score


@gluon.jit
def indices(AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1 - AXIS, product_layout(TILE)))


@gluon.jit
def between(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Which columns lie within each row's bounds."""
    # Only bits 1 and 2 of a column's number differ between threads. Taking them off both sides of the comparison
    # leaves a constant for each column.
    columns = indices(1)[None, :]
    return ((columns & ~6) - (low[:, None] - (columns & 6))).to(gl.uint32) < (high - low).to(gl.uint32)[:, None]


@gluon.jit
def narrow(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits. In assembly, so that they stay two to a register: the compiler would keep one in each."""
    if gl.float16 == DTYPE:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [tile], gl.float16, False, 2)
    else:
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [tile], gl.bfloat16, False, 2)


@gluon.jit
def widen(tile: gl.tensor) -> gl.tensor:
    """Undo `narrow`. In assembly, or the compiler would widen once for all uses and keep the result in registers."""
    if tile.dtype == gl.float16:
        code: gl.constexpr = (
            "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
        )
        return gl.inline_asm_elementwise(code, "=r,=r,r", [tile], gl.float32, False, 2)
    else:
        return gl.inline_asm_elementwise(
            "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;", "=&r,=r,r", [tile], gl.float32, False, 2
        )


@gluon.jit
def round_weights(weights: gl.tensor, slope: gl.tensor, DTYPE: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """The weights in 16 bits, and the factors that turn `dP - delta` into `dS`."""
    rounded = narrow(weights, DTYPE)
    return rounded, narrow(weights * widen(slope), DTYPE) if C.variant.softcap else rounded


@gluon.jit
def find_grad_scores(
    args: KernelArguments, factors: gl.tensor, grad_weights: gl.tensor, less_delta: gl.tensor
) -> gl.tensor:
    """`less_delta` is needed only for dropout. Otherwise `grad_weights` must hold `dP - delta` already."""
    if args.dropout_gain is None:
        return widen(factors) * grad_weights
    else:
        # A dropped weight has no `dP`, but it had its share of the softmax.
        marked = widen(factors)
        return gl.abs(marked) * gl.where(marked > 0, gl.fma(grad_weights, args.dropout_gain, less_delta), less_delta)


@gluon.jit
def arrive_as(barriers: gl.shared_memory_descriptor, use: gl.tensor, alone: gl.tensor) -> None:
    """Arrive for this consumer, and also for the other if that one has no part in the step."""
    barrier()
    if alone:
        mbarrier.arrive(stage_of(barriers, use), count=2)
    else:
        mbarrier.arrive(stage_of(barriers, use))


@gluon.jit
def join_item(args: KernelArguments, item: Item, gradients: gl.tuple, START: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """Whether this item is to store its key tile's gradients, and if so those."""
    S: gl.constexpr = C.split
    if args.pieces is None:
        return True, gradients
    else:
        return join_pieces(args.pieces, uniform(gl.maximum(item.piece, 0)), item.head, gradients, START, 2, S)


@gluon.jit
def store_gradient(
    tensor: ClippedMap, buffer: gl.shared_memory_descriptor, gradient: gl.tuple, place: gl.tuple, WIDTH: gl.constexpr
) -> None:
    parts = parts_of(buffer, WIDTH)
    for part in gl.static_range(len(parts)):
        parts[part].store(gradient[part].to(buffer.dtype))
    fence_async_shared()
    barrier()
    store_tile(tensor, buffer, place, WIDTH)


@gluon.jit
def load_by_column(ring: gl.shared_memory_descriptor, use: gl.tensor) -> gl.tensor:
    return stage_of(ring, use).load(gl.SliceLayout(0, product_layout(TILE)))


@gluon.jit
def load_key_spans(args: KernelArguments, item: Item, HALF: gl.constexpr) -> gl.tuple:
    keys = item.key_begin + HALF * TILE + indices(0)
    return load_spans(args.key_spans, item.batch, args.key_tokens, keys, keys < item.key_end)


@gluon.jit
def _load_corrections(args: KernelArguments, step: Step, lse: gl.tensor, C: gl.constexpr) -> gl.tensor:
    # Only a column's low 3 bits come from the thread, so two addresses and constant offsets serve all 16 loads.
    # The copy depends on the step, which keeps the compiler from holding those addresses through every step.
    columns = indices(1)
    low = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [columns & 7, step.begin], gl.int32, True, 1)
    offsets, _ = locate_rows(args, step, low.to(gl.uint32), C)
    return load_normalisers(args.normalisers + offsets + (columns & ~7) // C.pack, is_huge(lse))[1]


@gluon.jit
def find_exponents(
    args: KernelArguments,
    buffers: Buffers,
    use: gl.tensor,
    step: Step,
    products: gl.tensor,
    lse: gl.tensor,
    spans: gl.tuple,
    C: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """The base-2 logarithms of the weights, keys by queries, and any softcap's slope in 16 bits.

    `spans` is None where there are no registers to hold it. Softcap likewise loads `lse` anew, once its `tanh` is done.
    """
    V: gl.constexpr = C.variant
    scores, slope = score(products, args.scale, args.softcap, V)
    if V.softcap:
        slope = narrow(slope, buffers.queries.dtype)
    if step.flags & LARGE:
        if V.softcap:
            lse = load_by_column(buffers.lses, use)
        shifted = scores - lse[None, :]
        if gl.max(gl.abs(lse)) >= HUGE_LSE:
            exponents = exponent(shifted, _load_corrections(args, step, load_by_column(buffers.lses, use), C)[None, :])
        else:
            exponents = exponent(shifted, 0.0)
    elif V.softcap:
        exponents = gl.fma(scores, LOG2E, load_by_column(buffers.lses, use)[None, :])
    else:
        exponents = gl.fma(products, args.scale * LOG2E, lse[None, :])
    if step.flags & MASKED:
        bounds = load_key_spans(args, Item(*receive(buffers.items, step.item)), HALF) if spans is None else spans
        low, high = [gl.maximum(gl.minimum(bound - step.begin, C.tokens), 0) * C.pack for bound in bounds]
        exponents = gl.where(between(low, high), exponents, NEVER)
    if V.branches and step.flags & WINDOWED != 0:
        firsts = load_by_column(buffers.firsts, use).to(gl.int32)
        exponents = gl.where(HALF * TILE + indices(0)[:, None] >= firsts[None, :], exponents, NEVER)
    return exponents, slope
