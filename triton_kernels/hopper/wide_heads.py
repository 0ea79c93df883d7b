"""The two consumers past head size 128, where one gradient fills a warpgroup's registers.

They take the same 64 keys. The first finds the weights and holds `dv`. The second turns the weights into `dS`, in the
same buffer, and holds `dk`. Each multiplies by one input, and its gradient leaves through that input's buffer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from packattn.triton_kernels.hopper.barriers import Barriers, arrive, stage_of, wait, wait_for_previous
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.consumer import (
    arrive_as,
    as_operand,
    find_exponents,
    load_by_query,
    load_key_spans,
    narrow,
    start_grad_weights,
    start_product,
    store_gradient,
    times,
)
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments, product_layout, zeros
from packattn.triton_kernels.hopper.messages import Item, Step, half_keys, next_item, receive, uniform


@gluon.jit
def _add_to_grad_value(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    use: gl.tensor,
    key: gl.shared_memory_descriptor,
    spans: gl.tuple,
    total: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    products = start_product(key, stage_of(buffers.queries, use))
    step, lse = Step(*receive(buffers.steps, use)), load_by_query(buffers.lses, use)
    products = warpgroup_mma_wait(0, deps=[products])
    exponents, slope = find_exponents(args, buffers, use, step, products, lse, spans, C, 0)
    exact = gl.exp2(exponents)
    weights = narrow(exact, key.dtype)
    sloped = narrow(exact * slope, key.dtype) if C.variant.softcap else weights
    wait_for_previous(barriers.scores_empty, use)
    stage_of(buffers.grad_scores, use).store(sloped)
    arrive(barriers.weights_full, use)
    total = warpgroup_mma(as_operand(weights, C.size), stage_of(buffers.grad_outs, use), total, is_async=True)
    total, _ = warpgroup_mma_wait(0, deps=[total, weights])
    return total


@gluon.jit
def _add_to_grad_key(
    buffers: Buffers,
    barriers: Barriers,
    use: gl.tensor,
    value: gl.shared_memory_descriptor,
    total: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    grad_weights = start_grad_weights(value, stage_of(buffers.grad_outs, use), load_by_query(buffers.deltas, use))
    grad_weights = warpgroup_mma_wait(0, deps=[grad_weights])
    wait(barriers.weights_full, use)
    buffer = stage_of(buffers.grad_scores, use)
    grad_scores = narrow(times(buffer.load(product_layout(TILE)), None, grad_weights), value.dtype)
    buffer.store(grad_scores)
    fence_async_shared()
    arrive_as(barriers.scores_full, use, True)
    total = warpgroup_mma(as_operand(grad_scores, C.size), stage_of(buffers.queries, use), total, is_async=True)
    total, _ = warpgroup_mma_wait(0, deps=[total, grad_scores])
    return total


@gluon.jit
def form_one_gradient(
    args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, HALF: gl.constexpr
) -> None:
    item_use, key_phase = gl.to_tensor(0), gl.to_tensor(0)
    item = next_item(buffers, barriers, item_use)
    while uniform(item.first_step) >= 0:
        first_step, steps = uniform(item.first_step), uniform(item.first_half_steps)
        spans, total = load_key_spans(args, item, 0), zeros(C.size)
        own = (buffers.value_tiles if HALF else buffers.key_tiles).index(0)
        wait(barriers.values_full, 2 * item_use + HALF)
        for use in range(first_step, first_step + steps):
            wait(barriers.step_full, use)
            if HALF:
                total = _add_to_grad_key(buffers, barriers, use, own, total, C)
            else:
                total = _add_to_grad_value(args, buffers, barriers, use, own, spans, total, C)
            arrive(barriers.step_empty, use)

        place = half_keys(Item(*receive(buffers.items, item_use)), 0)
        arrive(barriers.item_empty, item_use)
        if HALF:
            store_gradient(args.grad_key, own, total * args.scale, place)
        else:
            if steps > 0:
                mbarrier.wait(barriers.keys_read.index(0), key_phase)
                key_phase ^= 1
            store_gradient(args.grad_value, own, total, place)
        tma.store_wait(0)
        arrive(barriers.values_empty, 2 * item_use + HALF)
        item_use += 1
        item = next_item(buffers, barriers, item_use)
