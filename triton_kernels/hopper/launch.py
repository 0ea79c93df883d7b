"""The kernel's entry point, which lays out shared memory and starts the warps, and its launch."""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.attention.arguments import Arguments, Gradients, Upstream, strides
from packattn.triton_kernels import delta as delta_pass
from packattn.triton_kernels.compat.gluon import SCHEDULING, UncheckedDescriptor
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.hopper.barriers import Barriers, make_barriers
from packattn.triton_kernels.hopper.config import TILE, configure
from packattn.triton_kernels.hopper.key_gradients import form_grad_keys
from packattn.triton_kernels.hopper.loader import load, load_values
from packattn.triton_kernels.hopper.memory import EXTENT, Buffers, ClippedMap, KernelArguments, tile_layout
from packattn.triton_kernels.hopper.messages import MESSAGE_STAGES, MOVERS, WORDS
from packattn.triton_kernels.hopper.query_gradient import PARTIAL_BOX, PARTIAL_LAYOUT, form_grad_queries, move_panels
from packattn.triton_kernels.hopper.wide_heads import form_one_gradient
from packattn.triton_kernels.plan.slots import SLOT_TOKENS
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.variant import Variant

# Four warpgroups share the register file.
OPTIONS = {"num_warps": 4, "maxnreg": 128, "enable_fp_fusion": False, **SCHEDULING}
BOX_LAYOUTS = {2: tile_layout(5), 4: tile_layout(5, 32)}  # by element bytes


@gluon.jit
def _consume(args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, HALF: gl.constexpr) -> None:
    if C.halves == 2:
        form_grad_keys(args, buffers, barriers, C, HALF)
    else:
        form_one_gradient(args, buffers, barriers, C, HALF)


@cached_kernel(gluon.jit, unaligned=["sinks", "lse", "grad_lse"])
def hopper_backward_kernel(
    query_spans: gl.tensor,
    key_spans: gl.tensor,
    slots: gl.tensor,
    sinks: gl.tensor,
    lse: gl.tensor,
    normalisers: gl.tensor,
    grad_lse: gl.tensor,
    delta: gl.tensor,
    counters: gl.tensor,
    partials: gl.tensor,
    query: gl.tensor,
    grad_out: gl.tensor,
    key: gl.tensor,
    value: gl.tensor,
    grad_key: gl.tensor,
    grad_value: gl.tensor,
    grad_query: gl.tensor,
    partial_map: gl.tensor,
    row_map: gl.tensor,
    query_batch: gl.int32,
    grad_out_batch: gl.int32,
    key_batch: gl.int32,
    value_batch: gl.int32,
    query_tokens: gl.int32,
    key_tokens: gl.int32,
    by_row: gl.int32,
    scale: gl.tensor,
    softcap: gl.tensor,
    C: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = C.size
    HALVES: gl.constexpr = C.halves
    ITEMS: gl.constexpr = 2
    STEPS: gl.constexpr = C.stages
    CONSUMER: gl.constexpr = C.registers[0]
    QUERY: gl.constexpr = C.registers[1]
    PRODUCER: gl.constexpr = C.registers[2]
    dtype: gl.constexpr = query.dtype
    tiled: gl.constexpr = tile_layout(2)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])

    gl.static_assert(C.pack * C.tokens == TILE and 8 % C.pack == 0, "a head pack must divide each 8 rows of a step")
    gl.static_assert(SLOT_TOKENS % C.keys == 0, "a key tile must lie within one slot")
    gl.static_assert(C.short <= TILE, "a short document's keys must fit one consumer")
    gl.static_assert(C.variant.head_size <= C.panels * TILE and C.panels * TILE <= SIZE, "the panels must cover dq")
    gl.static_assert(C.keys < 256, "`firsts` counts a tile's keys in a byte")
    # The loader can lead the consumers by STEPS, they the dq warpgroup by as many, and that the movers by 4.
    gl.static_assert(2 * STEPS + 4 <= MESSAGE_STAGES, "a step's message could be overwritten before it is read")
    buffers = Buffers(
        key_tiles=gl.allocate_shared_memory(dtype, [2 * ITEMS if HALVES == 2 else 1, TILE, SIZE], tiled),
        value_tiles=gl.allocate_shared_memory(dtype, [HALVES, TILE, SIZE], tiled),
        queries=gl.allocate_shared_memory(dtype, [STEPS, TILE, SIZE], tiled),
        grad_outs=gl.allocate_shared_memory(dtype, [STEPS, TILE, SIZE], tiled),
        lses=gl.allocate_shared_memory(gl.float32, [STEPS, TILE], plain),
        deltas=gl.allocate_shared_memory(gl.float32, [STEPS, TILE], plain),
        firsts=gl.allocate_shared_memory(gl.uint8, [STEPS, TILE], plain) if C.variant.branches else None,
        grad_scores=gl.allocate_shared_memory(dtype, [HALVES * STEPS, TILE, TILE], tiled),
        panels=gl.allocate_shared_memory(dtype, [HALVES, 2 * TILE, TILE], tiled),
        items=gl.allocate_shared_memory(gl.int32, [ITEMS, WORDS], plain),
        steps=gl.allocate_shared_memory(gl.int32, [MESSAGE_STAGES, WORDS], plain),
    )
    barriers = Barriers(
        item_full=make_barriers(ITEMS, 1),
        item_empty=make_barriers(ITEMS, 2),
        values_full=make_barriers(2, 1),
        values_empty=make_barriers(2, 1),
        keys_read=make_barriers(2, 1),
        step_sent=make_barriers(MESSAGE_STAGES, 1),
        step_full=make_barriers(STEPS, 2),
        step_empty=make_barriers(STEPS, 2),
        weights_full=make_barriers(STEPS, 1) if HALVES == 1 else None,
        scores_full=make_barriers(STEPS, 2),
        scores_empty=make_barriers(STEPS, 1),
        turn=make_barriers(MESSAGE_STAGES, 1),
        panel_full=make_barriers(MOVERS * C.panels, 1),
        panel_empty=make_barriers(HALVES, 1),
    )
    args = KernelArguments(
        ClippedMap(query, query_batch), ClippedMap(grad_out, grad_out_batch),
        ClippedMap(key, key_batch), ClippedMap(value, value_batch),
        ClippedMap(grad_key, key_tokens), ClippedMap(grad_value, key_tokens), ClippedMap(grad_query, query_tokens),
        partial_map, ClippedMap(row_map, query_tokens), by_row, query_spans, key_spans, slots,
        sinks, lse, normalisers, grad_lse, delta, counters, partials, query_tokens, key_tokens, scale, softcap,
    )  # fmt: skip

    gl.static_assert(
        2 * CONSUMER + QUERY + PRODUCER <= 4 * 128, "the four warpgroups start with 128 registers a thread"
    )
    gl.static_assert(MOVERS == 2, "two movers are started here")
    gl.warp_specialize(
        [
            (_consume, (args, buffers, barriers, C, 0)),
            (_consume, (args, buffers, barriers, C, 1)),
            (form_grad_queries, (args, buffers, barriers, C)),
            (load, (args, buffers, barriers, C)),
            (load_values, (args, buffers, barriers, C)),
            (move_panels, (args, buffers, barriers, C, 0)),
            (move_panels, (args, buffers, barriers, C, 1)),
        ],
        [4, 4, 1, 1, 1, 1],
        [CONSUMER, QUERY, PRODUCER, PRODUCER, PRODUCER, PRODUCER],
    )


def scratch_fits(variant: Variant) -> bool:
    """Whether, in self-attention, the partial `dq` by tile is within the memory bound. For tiny heads it is not."""
    config = configure(variant)
    scratch = 4 * variant.heads * config.panels * TILE.value * (1 + config.tokens / config.keys)
    return scratch <= 2 * 2 * (variant.heads + variant.key_heads) * (variant.head_size + variant.value_size)


@functools.cache
def processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _clipped(tensor: Tensor, box: list[int], memory: Tensor | None = None) -> UncheckedDescriptor:
    """The map of a tensor, or of other `memory` with the same shape and strides."""
    memory = tensor if memory is None else memory
    shape, extent, element_bytes = tensor.shape, EXTENT.value, memory.element_size()
    token, head = tensor.stride()[-3:-1]
    return UncheckedDescriptor(
        memory,
        [extent + 1, extent + 1, extent, shape[-2], shape[-1]],
        [2**34 // element_bytes - token, token, token, head, 1],
        box,
        BOX_LAYOUTS[element_bytes],
    )


def _batch_tokens(tensor: Tensor) -> int:
    batch, token, _ = strides(tensor)
    return batch and batch // token


def backward(arguments: Arguments, variant: Variant, upstream: Upstream, gradients: Gradients) -> None:
    """Find every gradient. Documents with holes, and short ones past head size 128, take the portable kernels."""
    query, key, value = arguments.query, arguments.key, arguments.value
    grad_out, grad_lse, out, lse = upstream
    device, tile = out.get_device(), TILE.value
    config = configure(variant)
    batch, query_tokens, _ = arguments.queries.shape
    key_tokens = arguments.keys.shape[1]
    plan = arguments.queries, arguments.keys, arguments.slots
    tokens = batch * query_tokens, batch * key_tokens
    tiles, by_row = config.tiles(*tokens), config.has_rows and not config.tiles_fit(*tokens)
    # Never empty, since a tensor map needs an address.
    partials = lse.new_empty(query.numel() if by_row else max(tiles * config.panels * tile**2, 4))
    counters = arguments.slots.new_empty(1 + tiles)
    normalisers = delta_pass.prepare(arguments, variant, upstream, gradients, counters, config.short)
    if config.halves == 1:
        portable.backward_short(arguments, variant, upstream, gradients)
    query_box, key_box = [1, 1, config.tokens, config.pack, config.size], [1, 1, tile, 1, config.size]
    panel_box, partial_rows = [*query_box[:4], tile], max(tiles * config.panels, 1) * PARTIAL_BOX[0]
    hopper_backward_kernel.launch(
        device,
        (config, out.dtype, arguments.sinks is None, grad_lse is None),
        processors(device),
        (*plan, arguments.sinks, lse, normalisers, grad_lse, gradients.delta, counters, partials),
        (
            *[_clipped(tensor, query_box) for tensor in (query, grad_out)],
            *[_clipped(tensor, key_box) for tensor in (key, value, gradients.key, gradients.value)],
            _clipped(gradients.query, panel_box),
            UncheckedDescriptor(
                partials, [partial_rows, PARTIAL_BOX[1]], [PARTIAL_BOX[1], 1], PARTIAL_BOX, PARTIAL_LAYOUT
            ),
            _clipped(gradients.query, panel_box, partials) if config.has_rows else None,
            *(map(_batch_tokens, (query, grad_out, key, value)) if batch > 1 else (0, 0, 0, 0)),
            *(query_tokens, key_tokens, int(by_row), arguments.score_scale, float(arguments.softcap), config),
        ),
        OPTIONS,
    )
    if variant.holes:
        portable.backward_long(arguments, variant, upstream, gradients, normalisers, portable.IRREGULAR_CLASS)
