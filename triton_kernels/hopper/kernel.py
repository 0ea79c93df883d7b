"""The kernel's entry point, which lays out shared memory and starts the warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.compat.gluon import SCHEDULING
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.hopper.barriers import Barriers, make_barriers
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.key_gradients import form_grad_keys
from packattn.triton_kernels.hopper.loader import load, load_values
from packattn.triton_kernels.hopper.memory import Buffers, ClippedMap, KernelArguments, tile_layout
from packattn.triton_kernels.hopper.messages import MOVERS, WORDS
from packattn.triton_kernels.hopper.query_gradient import form_grad_queries, move_panels
from packattn.triton_kernels.hopper.wide_heads import form_one_gradient
from packattn.triton_kernels.pieces.rule import Pieces
from packattn.triton_kernels.plan.slots import SLOT_TOKENS

# Four warpgroups share the register file.
OPTIONS = {"num_warps": 4, "maxnreg": 128, "enable_fp_fusion": False, **SCHEDULING}


@gluon.jit
def _consume(args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr, HALF: gl.constexpr) -> None:
    if C.halves == 2:
        form_grad_keys(args, buffers, barriers, C, HALF)
    else:
        form_one_gradient(args, buffers, barriers, C, HALF)


@cached_kernel(gluon.jit, unaligned=["sinks", "lse", "grad_lse", "seed"])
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
    seed: gl.tensor,
    pieces: Pieces,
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
    dropout_threshold: gl.tensor,
    dropout_gain: gl.tensor,
    C: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = C.size
    HALVES: gl.constexpr = C.halves
    ITEMS: gl.constexpr = 2
    STEPS: gl.constexpr = C.stages
    MESSAGE_STAGES: gl.constexpr = C.message_stages
    CONSUMER: gl.constexpr = C.registers[0]
    QUERY: gl.constexpr = C.registers[1]
    PRODUCER: gl.constexpr = C.registers[2]
    dtype: gl.constexpr = query.dtype
    tiled: gl.constexpr = tile_layout(2)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])

    gl.static_assert(C.pack * C.tokens == TILE and 8 % C.pack == 0, "a head pack must divide each 8 rows of a step")
    gl.static_assert(SLOT_TOKENS % C.keys == 0, "a key tile must lie within one slot")
    gl.static_assert(C.short <= TILE, "a short document's keys must fit one consumer")
    gl.static_assert(C.head_width <= C.panels * TILE and C.panels * TILE <= SIZE, "the panels must cover dq")
    gl.static_assert(C.keys < 256, "`firsts` counts a tile's keys in a byte")
    # The loader can lead the consumers by STEPS, they the dq warpgroup by as many, and that the movers by 4.
    # It sends each mover's last message without waiting.
    gl.static_assert(
        2 * STEPS + 4 + MOVERS <= MESSAGE_STAGES, "a step's message could be overwritten before it is read"
    )
    buffers = Buffers(
        key_tiles=gl.allocate_shared_memory(dtype, [2 * ITEMS if HALVES == 2 else 1, TILE, SIZE], tiled),
        value_tiles=gl.allocate_shared_memory(dtype, [HALVES, TILE, SIZE], tiled),
        queries=gl.allocate_shared_memory(dtype, [STEPS, TILE, SIZE], tiled),
        grad_outs=gl.allocate_shared_memory(dtype, [STEPS, TILE, SIZE], tiled),
        lses=gl.allocate_shared_memory(gl.float32, [STEPS, TILE], plain),
        deltas=gl.allocate_shared_memory(gl.float32, [STEPS, TILE], plain),
        firsts=gl.allocate_shared_memory(gl.uint8, [STEPS, TILE], plain) if C.variant.branches else None,
        column_bits=gl.allocate_shared_memory(gl.uint32, [STEPS, TILE], plain) if C.variant.dropout else None,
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
        seed, dropout_threshold, dropout_gain, pieces,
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
