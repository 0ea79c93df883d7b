"""The main kernel. Its blocks are persistent, and each holds `dk` and `dv` for one item at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from packattn.triton_kernels.ampere.item import (
    Buffers,
    Call,
    Item,
    allocate_buffers,
    keys_of,
    plan_walk,
    recall,
    remember,
)
from packattn.triton_kernels.ampere.panels import fetch, send, zeros
from packattn.triton_kernels.ampere.step import fetch_step, run_step
from packattn.triton_kernels.ampere.sums import (
    INFINITY,
    LOWEST,
    OVERFLOW,
    Scratch,
    extent_of,
    has_sums,
)
from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.pieces.joining import join_pieces
from packattn.triton_kernels.pieces.tickets import Piece, count_pieces, find_piece
from packattn.triton_kernels.plan.slots import SLOT_TOKENS
from packattn.triton_kernels.tiles import Backward, Inputs


@gluon.jit
def _run_item(call: Call, item: Item, piece: Piece, C: gl.constexpr) -> None:
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = call.inputs.query.data.dtype.element_ty
    HALVES: gl.constexpr = C.halves
    STAGES: gl.constexpr = C.stages
    S: gl.constexpr = C.split
    buffers = allocate_buffers(DTYPE, C)
    for half in gl.static_range(HALVES):
        keys = keys_of(call, item, half, C.copy_layout, 0, C)
        fetch(buffers.key[half], call.inputs.key, keys, V.head_size, C)
        fetch(buffers.value[half], call.inputs.value, keys, V.value_size, C)
    walk, narrow_steps, steps = plan_walk(call, item, piece, C)
    remember(buffers, item, walk)
    for stage in gl.static_range(STAGES):
        fetch_step(call, buffers, item, walk, stage, C)

    grad_keys = zeros(HALVES, C.key_panels, C.half, C.panel, C.key_gradient_layout)
    grad_values = zeros(HALVES, C.value_panels, C.half, C.panel, C.key_gradient_layout)
    if HALVES > 1:
        for step in range(narrow_steps):
            grad_keys, grad_values = run_step(call, buffers, step, grad_keys, grad_values, 1, C)
    for step in range(narrow_steps if HALVES > 1 else 0, steps):
        grad_keys, grad_values = run_step(call, buffers, step, grad_keys, grad_values, HALVES, C)
    async_copy.wait_group(0)

    item, _ = recall(buffers)
    if call.scratch.pieces is None:
        _store_gradients(call, buffers, item, grad_keys, grad_values, C)
    else:
        tiles: gl.tuple = ()
        for half in gl.static_range(HALVES):
            tiles += grad_keys[half] + grad_values[half]
        stores, tiles = join_pieces(call.scratch.pieces, item.piece, item.key_head, tiles, 0, 1, S)
        if stores:
            PANELS: gl.constexpr = C.key_panels + C.value_panels
            halves = (tiles[:PANELS], tiles[-PANELS:])[:HALVES]
            _store_gradients(
                call,
                buffers,
                item,
                [each[: C.key_panels] for each in halves],
                [each[C.key_panels :] for each in halves],
                C,
            )


@gluon.jit
def _store_gradients(
    call: Call, buffers: Buffers, item: Item, grad_keys: gl.tuple, grad_values: gl.tuple, C: gl.constexpr
) -> None:
    """The gradients leave through the buffers that brought the keys and the values, 16 bytes a thread at a time."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = call.inputs.query.data.dtype.element_ty
    HALVES: gl.constexpr = C.halves
    for half in gl.static_range(HALVES):
        for panel in gl.static_range(len(grad_keys[half])):
            buffers.key[half][panel].store((grad_keys[half][panel] * call.inputs.scale).to(DTYPE))
        for panel in gl.static_range(len(grad_values[half])):
            buffers.value[half][panel].store(grad_values[half][panel].to(DTYPE))
    for half in gl.static_range(HALVES):
        keys = keys_of(call, item, half, C.copy_layout, 0, C)
        send(buffers.key[half], call.backward.grad_key, keys, V.head_size, C)
        send(buffers.value[half], call.backward.grad_value, keys, V.value_size, C)
    if gl.float16 == DTYPE:
        _mark_overflow(call, item, grad_keys, C)


@gluon.jit
def _mark_overflow(call: Call, item: Item, grad_keys: gl.tuple, C: gl.constexpr) -> None:
    """An integer cannot hold the inf of a `dS` that outgrew float16. That inf is in every column of a key's `dk`."""
    V: gl.constexpr = C.variant
    both_halves = gl.abs(grad_keys[0][0]) + gl.abs(grad_keys[-1][0])
    finite = gl.min(gl.min((both_halves < INFINITY).to(gl.int32), 1), 0)
    if (finite == 0) & has_sums(item.slot, C):
        gl.store(extent_of(call.scratch, item.slot.first_slot, item.key_head, V) + OVERFLOW, -LOWEST)


@CachedKernel
@gluon.jit(do_not_specialize=["query_tokens", "key_tokens"])
def ampere_backward_kernel(
    inputs: Inputs,
    backward: Backward,
    scratch: Scratch,
    query_tokens: gl.tensor,
    key_tokens: gl.tensor,
    C: gl.constexpr,
) -> None:
    V: gl.constexpr = C.variant
    S: gl.constexpr = C.split
    gl.static_assert(SLOT_TOKENS % C.keys == 0, "a slot must be a whole number of key tiles")
    gl.static_assert(C.stages <= 2 and C.halves <= 2, "a step's stage is its lowest bit, and a tile is one half or two")
    gl.static_assert(C.short <= C.keys, "the delta pass must clear the sums of every document that has some")
    gl.static_assert(V.head_size % 8 == 0 and V.value_size % 8 == 0, "rows move 16 bytes at a time")
    call = Call(inputs, backward, scratch, query_tokens, key_tokens)
    tickets = count_pieces(scratch.pieces, inputs.slots, S).to(gl.int64) * V.key_heads
    if scratch.pieces is None:
        ticket, given = gl.program_id(0).to(gl.int64), gl.num_programs(0)
    else:  # a piece may wait for a lower ticket, so a block that has not started must hold none
        ticket, given = gl.atomic_add(scratch.tickets, 1, sem="relaxed"), 0
    while ticket < tickets:
        slot, piece = find_piece(scratch.pieces, inputs.slots, ticket, C.section, 0, S)
        first_key = slot.key_begin + piece.key_tile * C.keys
        if first_key < slot.key_end:
            _run_item(call, Item(slot, piece.key_head, first_key, piece.row), piece, C)
        ticket = given + gl.atomic_add(scratch.tickets, 1, sem="relaxed")
