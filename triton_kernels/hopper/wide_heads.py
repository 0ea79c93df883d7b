"""The two consumers past head size 128, where one gradient fills a warpgroup's registers.

They take the same 64 keys. The first finds the weights and holds `dv`. The second turns the weights into `dS`, in the
same buffer, and holds `dk`. Each multiplies by one input, and its gradient leaves through that input's buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from packattn.triton_kernels.hopper.barriers import Barriers, arrive, stage_of, wait, wait_for_previous
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.consumer import (
    arrive_as,
    find_exponents,
    find_grad_scores,
    indices,
    join_item,
    load_by_column,
    load_key_spans,
    narrow,
    round_weights,
    store_gradient,
)
from packattn.triton_kernels.hopper.dropout import drop_weights, gained, hash_keys
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments
from packattn.triton_kernels.hopper.messages import Item, Step, half_keys, next_item, receive, uniform
from packattn.triton_kernels.hopper.products import (
    finish_adding,
    product_layout,
    start_adding,
    start_product,
    zero_gradient,
)


@gluon.jit
def _add_to_grad_value(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    use: gl.tensor,
    key: gl.shared_memory_descriptor,
    spans: gl.tuple,
    key_bits: gl.tensor,
    total: gl.tuple,
    C: gl.constexpr,
) -> gl.tuple:
    products = start_product(key, stage_of(buffers.queries, use), C.head_width)
    step, lse = Step(*receive(buffers.steps, use)), load_by_column(buffers.lses, use)
    products = warpgroup_mma_wait(0, deps=[products])
    exponents, slope = find_exponents(args, buffers, use, step, products, lse, spans, C, 0)
    weights, factors = round_weights(gl.exp2(exponents), slope, key.dtype, C)
    wait_for_previous(barriers.scores_empty, use)
    if C.variant.dropout:
        weights, factors = drop_weights(args, buffers, use, weights, factors, key_bits)
    stage_of(buffers.grad_scores, use).store(factors)
    arrive(barriers.weights_full, use)
    total = start_adding(total, weights, stage_of(buffers.grad_outs, use), C.value_width)
    return finish_adding(total, (), (weights,))[0]


@gluon.jit
def _add_to_grad_key(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    use: gl.tensor,
    value: gl.shared_memory_descriptor,
    total: gl.tuple,
    C: gl.constexpr,
) -> gl.tuple:
    grad_out, less_delta = stage_of(buffers.grad_outs, use), load_by_column(buffers.deltas, use)
    grad_weights = start_product(value, grad_out, C.value_width, None if C.variant.dropout else less_delta)
    grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
    wait(barriers.weights_full, use)
    buffer = stage_of(buffers.grad_scores, use)
    factors = buffer.load(product_layout(TILE))
    grad_scores = narrow(find_grad_scores(args, factors, grad_weights, less_delta[None, :]), value.dtype)
    buffer.store(grad_scores)
    fence_async_shared()
    arrive_as(barriers.scores_full, use, True)
    total = start_adding(total, grad_scores, stage_of(buffers.queries, use), C.head_width)
    return finish_adding(total, (), (grad_scores,))[0]


@gluon.jit
def form_one_gradient(
    args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, HALF: gl.constexpr
) -> None:
    item_use, key_phase = gl.to_tensor(0), gl.to_tensor(0)
    item = next_item(buffers, barriers, item_use)
    while uniform(item.first_step) >= 0:
        first_step, steps = uniform(item.first_step), uniform(item.first_half_steps)
        spans = None if C.parks_weights else load_key_spans(args, item, 0)
        total = zero_gradient(C.head_width if HALF else C.value_width)
        key_bits = hash_keys(args, item.key_begin + indices(0)) if C.variant.dropout else None
        own = (buffers.value_tiles if HALF else buffers.key_tiles).index(0)
        wait(barriers.values_full, 2 * item_use + HALF)
        for use in range(first_step, first_step + steps):
            wait(barriers.step_full, use)
            if HALF:
                total = _add_to_grad_key(args, buffers, barriers, use, own, total, C)
            else:
                total = _add_to_grad_value(args, buffers, barriers, use, own, spans, key_bits, total, C)
            arrive(barriers.step_empty, use)

        item = Item(*receive(buffers.items, item_use))
        place = half_keys(item, 0)
        arrive(barriers.item_empty, item_use)
        stores, total = join_item(args, item, total, HALF * TILE * C.value_width, C)
        if HALF:
            if stores:
                store_gradient(args.grad_key, own, [part * args.scale for part in total], place, C.head_width)
        else:
            if steps > 0:
                mbarrier.wait(barriers.keys_read.index(0), key_phase)
                key_phase ^= 1
            if stores:
                store_gradient(args.grad_value, own, [gained(args, part) for part in total], place, C.value_width)
        tma.store_wait(0)
        arrive(barriers.values_empty, 2 * item_use + HALF)
        item_use += 1
        item = next_item(buffers, barriers, item_use)
