"""The backward's first launch, which prepares the documents that span several key tiles.

It writes each row's delta from the output, and the zero `dq` of queries that no key tile will visit.
"""

import triton
import triton.language as tl
from torch import Tensor

from packattn.attention.arguments import Arguments, Gradients, Upstream, strides
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, grid_size, load_slot, slots_over
from packattn.triton_kernels.tiles import Rows, View, load_tile, query_rows, row_offsets, store_tile, zeros
from packattn.triton_kernels.variant import Variant
from packattn.triton_kernels.weights import finish_delta

CLEAR_BLOCK = tl.constexpr(512)
TILE_BYTES = tl.constexpr(8192)
OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


@cached_kernel(triton.jit, unaligned=["grad_lse"])
def delta_kernel(
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_lse: tl.tensor,
    spans: tl.tensor,
    slots: tl.tensor,
    delta: tl.tensor,
    grad_query: tl.tensor,
    counters: tl.tensor,
    batch_stride: tl.int64,
    token_stride: tl.int64,
    head_stride: tl.int64,
    tokens: tl.int32,
    counter_count: tl.int32,
    V: tl.constexpr,
    SHORT: tl.constexpr,
) -> None:
    """The strides are those of `grad_out`. Also clears `counters`, which spares the next launch a fill of its own."""
    program, stride = tl.program_id(0), tl.num_programs(0)
    if counters is not None:
        for start in range(program * CLEAR_BLOCK, counter_count, stride * CLEAR_BLOCK):
            offsets = start + tl.arange(0, CLEAR_BLOCK)
            tl.store(counters + offsets, 0, offsets < counter_count)

    ROWS: tl.constexpr = TILE_BYTES // (V.block * V.element_bytes)
    outs, grad_queries = _dense(out, tokens, V.heads, V.value_size), _dense(grad_query, tokens, V.heads, V.head_size)
    grad_outs = View(grad_out, batch_stride, token_stride, head_stride)
    # From the last slot to the first, which leaves in the L2 what the next launch starts with.
    items = slots_over(slots, SHORT) * V.heads
    for countdown in range(program, items, stride):
        item = items - 1 - countdown
        slot, head = load_slot(slots, item // V.heads), item % V.heads
        # A slot has `SLOT_TOKENS` rows for each head of a group.
        start = ((item // V.heads - slot.first_slot) * V.group + head % V.group) * SLOT_TOKENS
        for first_row in range(
            start, tl.minimum(start + SLOT_TOKENS, (slot.query_end - slot.query_begin) * V.group), ROWS
        ):
            queries = query_rows(spans, tokens, slot, head // V.group, first_row, V, ROWS)
            products = load_tile(outs, queries, V, True).to(tl.float32) * load_tile(grad_outs, queries, V, True).to(
                tl.float32
            )
            finish_delta(tl.sum(products, 1), queries, row_offsets(queries, tokens, V), grad_lse, delta)
            blind = queries.real & (queries.begin >= queries.end)
            queries = Rows(queries.batch, queries.tokens, queries.heads, blind, queries.begin, queries.end)
            store_tile(grad_queries, queries, zeros(ROWS, V.head_block), V, False)


@triton.jit
def _dense(data: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr) -> View:
    return View(data, tokens.to(tl.int64) * (HEADS * SIZE), HEADS * SIZE, SIZE)


def prepare(
    arguments: Arguments,
    variant: Variant,
    upstream: Upstream,
    gradients: Gradients,
    counters: Tensor | None,
    short: int,
) -> None:
    """Prepare the irregular documents, and those longer than `short`. `out` must be contiguous."""
    out, grad_out, grad_lse = upstream.out, upstream.grad_out, upstream.grad_lse
    delta_kernel.launch(
        out.get_device(),
        (variant, out.dtype, short, grad_lse is None, counters is None),
        grid_size(arguments.slots, variant.heads),
        (out, grad_out, grad_lse, arguments.queries, arguments.slots, gradients.delta, gradients.query, counters),
        (*strides(grad_out), out.shape[-3], 0 if counters is None else counters.numel(), variant, short),
        OPTIONS,
    )
