"""The two consumer warpgroups. Each holds `dk` and `dv` for 64 keys, and leaves `dS` in shared memory for `dq`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from packattn.triton_kernels.hopper.releases import barrier
from packattn.triton_kernels.hopper.shared import (
    BOTH,
    LARGE,
    MASKED,
    TILE,
    WINDOWED,
    Arguments,
    Barriers,
    Buffers,
    ClippedMap,
    Item,
    Step,
    arrive,
    half_keys,
    next_item,
    next_step,
    product_layout,
    receive,
    stage_of,
    store_box,
    uniform,
    wait,
    wait_for_previous,
    zeros,
)
from packattn.triton_kernels.slots import load_spans
from packattn.triton_kernels.tiles import Rows, row_offsets
from packattn.triton_kernels.weights import LOG2E, NEVER, exponent, finish_delta, inverse, score, softmax


@gluon.jit
def _indices(AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(1 - AXIS, product_layout(TILE)))


@gluon.jit
def _between(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Which columns lie within each row's bounds."""
    # Bits 1 and 2 of a column come from the thread. Moving them to the bounds leaves constants to compare with.
    columns = _indices(1)[None, :]
    return ((columns & ~6) - (low[:, None] - (columns & 6))).to(gl.uint32) < (high - low).to(gl.uint32)[:, None]


@gluon.jit
def _operand(tile: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(tile, gl.DotOperandLayout(0, product_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def _narrow(tile: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two to a register. The compiler would keep a register for each that is read again."""
    if gl.float16 == DTYPE:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [tile], gl.float16, False, 2)
    else:
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [tile], gl.bfloat16, False, 2)


@gluon.jit
def _widen(tile: gl.tensor) -> gl.tensor:
    """Undo `_narrow` here and now, and not once for all uses."""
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
def _times(weights: gl.tensor, slope: gl.tensor, tile: gl.tensor) -> gl.tensor:
    if slope is not None:
        tile *= _widen(slope)
    return _widen(weights) * tile


@gluon.jit
def _start_product(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left, right.permute((1, 0)), zeros(TILE), use_acc=False, is_async=True)


@gluon.jit
def _arrive_as(barriers: gl.shared_memory_descriptor, use: gl.tensor, alone: gl.tensor) -> None:
    """Arrive for this consumer, and also for the other if that one has no part in the step."""
    barrier()
    if alone:
        mbarrier.arrive(stage_of(barriers, use), count=2)
    else:
        mbarrier.arrive(stage_of(barriers, use))


@gluon.jit
def _long_step(
    args: Arguments,
    buffers: Buffers,
    barriers: Barriers,
    half_use: gl.tensor,
    use: gl.tensor,
    first: gl.tensor,
    spans: gl.tuple,
    grad_key: gl.tensor,
    grad_value: gl.tensor,
    C: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Scores are keys by queries, so that the weights and their gradients feed `dv` and `dk` from registers."""
    V: gl.constexpr = C.variant
    by_query: gl.constexpr = gl.SliceLayout(0, product_layout(TILE))
    query, grad_out = stage_of(buffers.queries, use), stage_of(buffers.grad_outs, use)
    key, value = stage_of(buffers.key_tiles, half_use), stage_of(buffers.value_tiles, half_use)
    wait(barriers.step_full, use)
    products = _start_product(key, query)

    # Shared memory is slow to answer under the products, so each read starts well before its use.
    step = Step(*receive(buffers.steps, use))
    if first:
        wait(barriers.values_full, half_use)
    lse = stage_of(buffers.lses, use).load(by_query)
    products = warpgroup_mma_wait(0, deps=[products])
    scores, slope = score(products, args.scale, args.softcap, V)
    if step.flags & LARGE:
        exponents = exponent(scores, lse[None, :])
    elif V.softcap:
        exponents = gl.fma(scores, LOG2E, lse[None, :])
    else:
        exponents = gl.fma(products, args.scale * LOG2E, lse[None, :])
    if step.flags & MASKED:
        low, high = [gl.maximum(gl.minimum(bound - step.begin, C.tokens), 0) * C.pack for bound in spans]
        exponents = gl.where(_between(low, high), exponents, NEVER)
    if V.branches:  # noqa: SIM102  (only this condition is known when compiling)
        if step.flags & WINDOWED:
            firsts = stage_of(buffers.firsts, use).load(by_query).to(gl.int32)
            exponents = gl.where(HALF * TILE + _indices(0)[:, None] >= firsts[None, :], exponents, NEVER)
    less_delta = stage_of(buffers.deltas, use).load(by_query)
    weights, slope = _narrow(gl.exp2(exponents), key.dtype), _narrow(slope, key.dtype) if V.softcap else None

    # The sum starts from -delta, which spares a subtraction and the registers to hold it meanwhile.
    grad_weights = warpgroup_mma(
        value, grad_out.permute((1, 0)), gl.broadcast(less_delta[None, :], zeros(TILE))[0], is_async=True
    )
    grad_value = warpgroup_mma(_operand(weights, C.size), grad_out, grad_value, is_async=True)
    wait_for_previous(barriers.scores_empty, use)
    grad_scores = _narrow(_times(weights, slope, warpgroup_mma_wait(1, deps=[grad_weights])), key.dtype)
    grad_key = warpgroup_mma(_operand(grad_scores, C.size), query, grad_key, is_async=True)

    stage_of(buffers.grad_scores, 2 * use + HALF).store(grad_scores)
    fence_async_shared()
    alone = HALF == 0 and step.flags & BOTH != BOTH
    _arrive_as(barriers.scores_full, use, alone)
    grad_key, grad_value, _, _ = warpgroup_mma_wait(0, deps=[grad_key, grad_value, weights, grad_scores])
    _arrive_as(barriers.step_empty, use, alone)
    return grad_key, grad_value


@gluon.jit
def _short_step(
    args: Arguments,
    buffers: Buffers,
    barriers: Barriers,
    half_use: gl.tensor,
    use: gl.tensor,
    first_key: gl.tensor,
    grad_key: gl.tensor,
    grad_value: gl.tensor,
    C: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Scores are queries by keys, so that each row's softmax and its sum of `P * dP` stay within four threads."""
    V: gl.constexpr = C.variant
    query, grad_out = stage_of(buffers.queries, use), stage_of(buffers.grad_outs, use)
    key, value = stage_of(buffers.key_tiles, half_use), stage_of(buffers.value_tiles, half_use)
    step = next_step(buffers, barriers.step_sent, use)
    tokens = step.begin + _indices(0) // C.pack
    begin, end = load_spans(args.query_spans, step.batch, args.query_tokens, tokens, tokens < step.end)
    rows = Rows(step.batch, tokens, step.head + _indices(0) % C.pack, tokens < step.end, begin, end)
    wait(barriers.step_full, use)
    scores, slope = score(warpgroup_mma_wait(0, deps=[_start_product(query, key)]), args.scale, args.softcap, V)
    weights = softmax(scores, _between(begin - first_key, end - first_key), args.sinks, rows)
    total = gl.sum(weights, 1)
    weights, slope = _narrow(weights, key.dtype), _narrow(slope, key.dtype) if V.softcap else None

    # The other consumer has no part in this step, so its half of the stage holds the weights.
    wait(barriers.values_full, half_use)
    grad_weights = _start_product(grad_out, value)
    own, other = stage_of(buffers.grad_scores, 2 * use + HALF), stage_of(buffers.grad_scores, 2 * use + 1 - HALF)
    wait_for_previous(barriers.scores_empty, use)
    other.permute((1, 0)).store(weights)
    # Rounding moved the weights' total. Undoing that in delta lets what all values share cancel from dS.
    correction = total * inverse(gl.sum(_widen(weights), 1))
    grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
    sums = gl.sum(_widen(weights) * grad_weights, 1) * correction
    # Only the sinks' gradient needs delta afterwards.
    delta = finish_delta(
        sums, rows, row_offsets(rows, args.query_tokens, V), args.grad_lse, None if args.sinks is None else args.delta
    )
    grad_scores = _times(weights, slope, grad_weights - delta[:, None])
    own.permute((1, 0)).store(_narrow(gl.where((begin < end)[:, None], grad_scores, 0.0), key.dtype))
    fence_async_shared()
    _arrive_as(barriers.scores_full, use, True)
    grad_value = warpgroup_mma(other, grad_out, grad_value, is_async=True)
    grad_key = warpgroup_mma(own, query, grad_key, is_async=True)
    grad_key, grad_value = warpgroup_mma_wait(0, deps=[grad_key, grad_value])
    _arrive_as(barriers.step_empty, use, True)
    return grad_key, grad_value


@gluon.jit
def _store_gradient(
    tensor: ClippedMap, buffer: gl.shared_memory_descriptor, gradient: gl.tensor, place: gl.tuple
) -> None:
    buffer.store(gradient.to(buffer.dtype))
    fence_async_shared()
    barrier()
    store_box(tensor, buffer, place)


@gluon.jit
def _release_item(barriers: Barriers, item_use: gl.tensor) -> None:
    tma.store_wait(0)
    arrive(barriers.item_empty, item_use)


@gluon.jit
def form_grad_keys(args: Arguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, HALF: gl.constexpr) -> None:
    item_use, key_phase = gl.to_tensor(0), gl.to_tensor(0)
    item = next_item(buffers, barriers, item_use)
    while uniform(item.first_step) >= 0:
        steps = uniform(item.second_half_steps if HALF else item.first_half_steps)
        grad_key, grad_value = zeros(C.size), zeros(C.size)
        # The last item's `dk` leaves under this one's first step, if it has one.
        if (item_use > 0) & (steps == 0):
            _release_item(barriers, item_use - 1)
        if uniform(item.short):
            stride = gl.where(item.second_half_steps > 0, 2, 1)
            for index in range(steps):
                use = uniform(item.first_step + HALF + index * stride)
                grad_key, grad_value = _short_step(
                    args,
                    buffers,
                    barriers,
                    uniform(2 * item_use + HALF),
                    use,
                    item.key_begin,
                    grad_key,
                    grad_value,
                    C,
                    HALF,
                )
                if (item_use > 0) & (index == 0):
                    _release_item(barriers, item_use - 1)
        else:
            keys, first_step = item.key_begin + HALF * TILE + _indices(0), uniform(item.first_step)
            spans = load_spans(args.key_spans, item.batch, args.key_tokens, keys, keys < item.key_end)
            # This consumer may have skipped steps, and the short rings tell only neighbouring uses apart.
            if steps > 0:
                wait(barriers.step_sent, first_step)
            for index in range(steps):
                grad_key, grad_value = _long_step(
                    args,
                    buffers,
                    barriers,
                    uniform(2 * item_use + HALF),
                    first_step + index,
                    index == 0,
                    spans,
                    grad_key,
                    grad_value,
                    C,
                    HALF,
                )
                if (item_use > 0) & (index == 0):
                    _release_item(barriers, item_use - 1)

        # The gradients leave through the buffers that brought the values and the keys.
        half_use = uniform(2 * item_use + HALF)
        key, value = stage_of(buffers.key_tiles, half_use), stage_of(buffers.value_tiles, half_use)
        place = half_keys(Item(*receive(buffers.items, item_use)), HALF)
        wait(barriers.values_full, half_use)
        _store_gradient(args.grad_value, value, grad_value, place)
        grad_key = _narrow(grad_key * args.scale, key.dtype)
        tma.store_wait(0)
        arrive(barriers.values_empty, half_use)
        if steps > 0:
            mbarrier.wait(barriers.keys_read.index(HALF), key_phase)
            key_phase ^= 1
        _store_gradient(args.grad_key, key, grad_key, place)
        item_use += 1
        item = next_item(buffers, barriers, item_use)
    tma.store_wait(0)
