"""The two consumers, up to head size 128. Each holds `dk` and `dv` for 64 keys, and leaves `dS` in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from packattn.triton_kernels.hopper.barriers import Barriers, arrive, stage_of, wait, wait_for_previous
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.consumer import (
    arrive_as,
    between,
    find_exponents,
    find_grad_scores,
    indices,
    join_item,
    load_by_column,
    load_key_spans,
    narrow,
    round_weights,
    store_gradient,
    widen,
)
from packattn.triton_kernels.hopper.dropout import drop_weights, gained, hash_keys, hash_queries
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments
from packattn.triton_kernels.hopper.messages import (
    BOTH,
    SHORT,
    Item,
    Step,
    half_keys,
    next_item,
    next_step,
    receive,
    uniform,
)
from packattn.triton_kernels.hopper.products import (
    finish_adding,
    product_layout,
    start_adding,
    start_product,
    zero_gradient,
)
from packattn.triton_kernels.plan.slots import load_spans
from packattn.triton_kernels.tiles import Rows, row_offsets
from packattn.triton_kernels.weights import finish_delta, inverse, score, softmax


@gluon.jit
def _long_step(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    half_use: gl.tensor,
    use: gl.tensor,
    first: gl.tensor,
    spans: gl.tuple,
    key_bits: gl.tensor,
    grad_key: gl.tuple,
    grad_value: gl.tuple,
    C: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Scores are keys by queries, so that the weights and their gradients feed `dv` and `dk` from registers."""
    V: gl.constexpr = C.variant
    query, grad_out = stage_of(buffers.queries, use), stage_of(buffers.grad_outs, use)
    key, value = stage_of(buffers.key_tiles, half_use), stage_of(buffers.value_tiles, half_use)
    wait(barriers.step_full, use)
    products = start_product(key, query, C.head_width)

    # Shared memory is slow to answer while wgmma is reading it, so each read starts well before its use.
    step = Step(*receive(buffers.steps, use))
    if first:
        wait(barriers.values_full, half_use)
    lse = load_by_column(buffers.lses, use)
    products = warpgroup_mma_wait(0, deps=[products])
    exponents, slope = find_exponents(args, buffers, use, step, products, lse, spans, C, HALF)
    less_delta = None if V.dropout else load_by_column(buffers.deltas, use)
    weights, factors = round_weights(gl.exp2(exponents), slope, key.dtype, C)
    if C.parks_weights:
        wait_for_previous(barriers.scores_empty, use)
        if V.dropout:
            weights, factors = drop_weights(args, buffers, use, weights, factors, key_bits)
        stage_of(buffers.grad_scores, 2 * use + HALF).store(factors)

    # Without dropout the sum starts from -delta, which spares a subtraction and the registers to hold it meanwhile.
    grad_weights = start_product(value, grad_out, C.value_width, less_delta)
    grad_value = start_adding(grad_value, weights, grad_out, C.value_width)
    if not C.parks_weights:
        wait_for_previous(barriers.scores_empty, use)
    grad_weights = warpgroup_mma_wait(len(grad_value), deps=[grad_weights])
    if C.parks_weights:
        factors = stage_of(buffers.grad_scores, 2 * use + HALF).load(product_layout(TILE))
    less_delta = load_by_column(buffers.deltas, use)[None, :] if V.dropout else None
    grad_scores = narrow(find_grad_scores(args, factors, grad_weights, less_delta), key.dtype)
    grad_key = start_adding(grad_key, grad_scores, query, C.head_width)

    stage_of(buffers.grad_scores, 2 * use + HALF).store(grad_scores)
    fence_async_shared()
    alone = HALF == 0 and step.flags & BOTH != BOTH
    arrive_as(barriers.scores_full, use, alone)
    grad_key, grad_value = finish_adding(grad_key, grad_value, (weights, grad_scores))
    arrive_as(barriers.step_empty, use, alone)
    return grad_key, grad_value


@gluon.jit
def _correction(total: gl.tensor, rounded: gl.tensor) -> gl.tensor:
    """Rounding changed the weights' total. Correcting delta for that lets an offset in the values cancel from `dS`."""
    return total * inverse(gl.sum(widen(rounded), 1))


@gluon.jit
def _short_step(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    half_use: gl.tensor,
    use: gl.tensor,
    first_key: gl.tensor,
    grad_key: gl.tuple,
    grad_value: gl.tuple,
    C: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Scores are queries by keys, so that each row's softmax and its sum of `P * dP` stay within four threads."""
    V: gl.constexpr = C.variant
    query, grad_out = stage_of(buffers.queries, use), stage_of(buffers.grad_outs, use)
    key, value = stage_of(buffers.key_tiles, half_use), stage_of(buffers.value_tiles, half_use)
    step = next_step(buffers, barriers.step_sent, use)
    tokens = step.begin + indices(0) // C.pack
    begin, end = load_spans(args.query_spans, step.batch, args.query_tokens, tokens, tokens < step.end)
    rows = Rows(step.batch, tokens, step.head + indices(0) % C.pack, tokens < step.end, begin, end)
    wait(barriers.step_full, use)
    products = warpgroup_mma_wait(0, deps=[start_product(query, key, C.head_width)])
    scores, slope = score(products, args.scale, args.softcap, V)
    if V.softcap:
        slope = narrow(slope, key.dtype)
    weights = softmax(scores, between(begin - first_key, end - first_key), args.sinks, rows)
    total = gl.sum(weights, 1)
    weights, factors = round_weights(weights, slope, key.dtype, C)
    if C.parks_weights:
        correction = gained(args, _correction(total, weights))
        wait_for_previous(barriers.scores_empty, use)
        if V.dropout:
            query_bits = hash_queries(args, step, indices(0), C)
            weights, factors = drop_weights(args, buffers, use, weights, factors, query_bits)
        stage_of(buffers.grad_scores, 2 * use + HALF).permute((1, 0)).store(factors)

    # The other consumer has no part in this step, so its buffer for `dS` is free to hold the weights.
    wait(barriers.values_full, half_use)
    grad_weights = start_product(grad_out, value, C.value_width)
    own, other = stage_of(buffers.grad_scores, 2 * use + HALF), stage_of(buffers.grad_scores, 2 * use + 1 - HALF)
    if not C.parks_weights:
        wait_for_previous(barriers.scores_empty, use)
    other.permute((1, 0)).store(weights)
    if not C.parks_weights:
        correction = _correction(total, weights)
    grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
    sums = gl.sum(widen(weights) * grad_weights, 1) * correction
    # Only the sinks' gradient needs delta afterwards.
    delta = finish_delta(
        sums, rows, row_offsets(rows, args.query_tokens, V), args.grad_lse, None if args.sinks is None else args.delta
    )
    if C.parks_weights:
        factors = own.permute((1, 0)).load(product_layout(TILE))
    grad_scores = find_grad_scores(
        args, factors, grad_weights if V.dropout else grad_weights - delta[:, None], -delta[:, None]
    )
    own.permute((1, 0)).store(narrow(gl.where((begin < end)[:, None], grad_scores, 0.0), key.dtype))
    fence_async_shared()
    arrive_as(barriers.scores_full, use, True)
    grad_value = start_adding(grad_value, other, grad_out, C.value_width)
    grad_key = start_adding(grad_key, own, query, C.head_width)
    grad_key, grad_value = finish_adding(grad_key, grad_value, ())
    arrive_as(barriers.step_empty, use, True)
    return grad_key, grad_value


@gluon.jit
def _release_item(barriers: Barriers, item_use: gl.tensor) -> None:
    tma.store_wait(0)
    arrive(barriers.item_empty, item_use)


@gluon.jit
def form_grad_keys(
    args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, HALF: gl.constexpr
) -> None:
    item_use, key_phase = gl.to_tensor(0), gl.to_tensor(0)
    item = next_item(buffers, barriers, item_use)
    while uniform(item.first_step) >= 0:
        steps = uniform(item.second_half_steps if HALF else item.first_half_steps)
        grad_key, grad_value = zero_gradient(C.head_width), zero_gradient(C.value_width)
        # The previous item is released after this one's first step, which hides the wait for its `dk` to be stored.
        if (item_use > 0) & (steps == 0):
            _release_item(barriers, item_use - 1)
        if uniform(item.piece) == SHORT:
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
            first_step = uniform(item.first_step)
            spans = None if C.parks_weights else load_key_spans(args, item, HALF)
            key_bits = hash_keys(args, item.key_begin + HALF * TILE + indices(0)) if C.variant.dropout else None
            # This consumer may have skipped steps, so `step_full` could show it the parity of an earlier lap.
            # The long ring tells it that the loader has come this far.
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
                    key_bits,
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
        item = Item(*receive(buffers.items, item_use))
        stores, both = join_item(args, item, grad_key + grad_value, HALF * TILE * C.split.width, C)
        grad_key, grad_value, place = both[: len(grad_key)], both[len(grad_key) :], half_keys(item, HALF)
        wait(barriers.values_full, half_use)
        if stores:
            store_gradient(args.grad_value, value, [gained(args, part) for part in grad_value], place, C.value_width)
        grad_key = [narrow(part * args.scale, key.dtype) for part in grad_key]
        tma.store_wait(0)
        arrive(barriers.values_empty, half_use)
        if steps > 0:
            mbarrier.wait(barriers.keys_read.index(HALF), key_phase)
            key_phase ^= 1
        if stores:
            store_gradient(args.grad_key, key, grad_key, place, C.head_width)
        item_use += 1
        item = next_item(buffers, barriers, item_use)
    tma.store_wait(0)
