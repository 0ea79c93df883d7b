"""The loading warps. One claims items by ticket and sends each, with its steps, to all the others."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from packattn.triton_kernels.compat.gluon import barrier
from packattn.triton_kernels.hopper.barriers import Barriers, arrive, stage_of, wait_for_previous
from packattn.triton_kernels.hopper.config import TILE
from packattn.triton_kernels.hopper.dropout import hash_keys, hash_queries
from packattn.triton_kernels.hopper.memory import Buffers, KernelArguments, load_tile, tile_bytes
from packattn.triton_kernels.hopper.messages import (
    ACTIVE,
    FINAL,
    FOLLOWS,
    LARGE,
    MASKED,
    MOVERS,
    PRECEDES,
    SHORT,
    SKIPPED_SHIFT,
    WINDOWED,
    Item,
    Step,
    half_keys,
    locate_rows,
    next_item,
    send,
    uniform,
)
from packattn.triton_kernels.huge_scores import LARGEST_SCALED_LSE
from packattn.triton_kernels.pieces.tickets import Piece, count_pieces, find_piece, steps_of
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot, load_slot, load_spans, reach_of, slots_over
from packattn.triton_kernels.weights import LOG2E

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def _send_item(
    args: KernelArguments, buffers: Buffers, barriers: Barriers, use: gl.tensor, item: Item, C: gl.constexpr
) -> None:
    wait_for_previous(barriers.item_empty, use)
    send(buffers.items, use, item)
    barrier()
    full = stage_of(barriers.item_full, use)
    if C.halves == 1:
        mbarrier.arrive(full)
    else:
        mbarrier.expect(full, 2 * tile_bytes(C.head_width))
        for half in gl.static_range(2):
            load_tile(args.key, stage_of(buffers.key_tiles, 2 * use + half), half_keys(item, half), full, C.head_width)


@gluon.jit
def _send_step(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    use: gl.tensor,
    step: Step,
    first_key: gl.tensor,
    C: gl.constexpr,
    LONG: gl.constexpr,
) -> None:
    if LONG:
        offsets, tokens = locate_rows(args, step, gl.arange(0, TILE, LANES), C)
        lse, delta = (
            gl.load(args.lse + offsets, tokens < step.end, 0.0),
            gl.load(args.delta + offsets, tokens < step.end, 0.0),
        )
        if C.variant.branches:
            firsts, _ = load_spans(args.query_spans, step.batch, args.query_tokens, tokens, tokens < step.end)
    wait_for_previous(barriers.step_empty, use)
    full, place = stage_of(barriers.step_full, use), (step.batch, step.begin, step.end, step.head)
    mbarrier.expect(full, tile_bytes(C.head_width) + tile_bytes(C.value_width))
    load_tile(args.query, stage_of(buffers.queries, use), place, full, C.head_width)
    load_tile(args.grad_out, stage_of(buffers.grad_outs, use), place, full, C.value_width)
    if LONG:
        large = gl.max((gl.abs(lse) > LARGEST_SCALED_LSE).to(gl.int32)) > 0
        stage_of(buffers.lses, use).store(gl.where(large, lse, lse * -LOG2E))
        stage_of(buffers.deltas, use).store(-delta)
        step = Step(step.flags | gl.where(large, LARGE, 0), *step[1:])
        if C.variant.branches:
            stage_of(buffers.firsts, use).store(gl.minimum(gl.maximum(firsts - first_key, 0), C.keys).to(gl.uint8))
            step = Step(step.flags | gl.where(gl.max(firsts) > first_key, WINDOWED, 0), *step[1:])
    if C.variant.dropout:
        rows = gl.arange(0, TILE, LANES)
        bits = hash_queries(args, step, rows, C) if LONG else hash_keys(args, first_key + rows)
        stage_of(buffers.column_bits, use).store(bits)
    send(buffers.steps, use, step)
    arrive(barriers.step_sent, use)
    mbarrier.arrive(full)


@gluon.jit
def _reach(slots: gl.tensor, slot: Slot, key_tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The address of the reach of the slot that holds a key tile."""
    return reach_of(slots, slot.first_slot + key_tile // (SLOT_TOKENS // C.keys))


@gluon.jit
def _follows_in_tree(slots: gl.tensor, slot: Slot, key_tile: gl.tensor, begin: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The flags that name the last earlier key tile to visit the queries from `begin`, skipping ended branches."""
    found, searched = gl.to_tensor(-1), key_tile
    while (found < 0) & (searched > 0):
        searched -= 32
        tiles = searched + gl.arange(0, 32, LANES)
        found = gl.max(gl.where(gl.load(_reach(slots, slot, tiles, C), tiles >= 0, 0) > begin, tiles, -1))
    return gl.where(found < 0, 0, FOLLOWS | (key_tile - 1 - found) << SKIPPED_SHIFT)


@gluon.jit
def _send_long(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    item_use: gl.tensor,
    step_use: gl.tensor,
    slot: Slot,
    piece: Piece,
    C: gl.constexpr,
) -> gl.tensor:
    """Send a piece of a key tile and its steps, from its last queries to its first. Returns the number of steps."""
    key_tile, head = piece.key_tile, piece.key_head
    first_key = slot.key_begin + key_tile * C.keys
    keys = gl.minimum(slot.key_end - first_key, C.keys)
    # Spans rise with the key, so a few at the tile's edges give the queries that see any of its keys, all of them,
    # any of the second consumer's, and any of an earlier or a later tile's.
    spans = args.key_spans + 2 * (slot.batch.to(gl.int64) * args.key_tokens + first_key)
    any_from, all_to = gl.load(spans), gl.load(spans + 1)
    all_from, any_to = gl.load(spans + 2 * keys - 2), gl.load(spans + 2 * keys - 1)
    second_from = gl.load(spans + 2 * TILE, keys > TILE, slot.query_end)
    earlier_to = gl.load(spans - 1, key_tile > 0, slot.query_begin)
    later_from = gl.load(spans + 2 * C.keys, first_key + C.keys < slot.key_end, slot.query_end)
    if C.variant.branches:
        # In a tree only the spans' beginnings rise, so every end must be read.
        ends = gl.load(spans + 2 * gl.minimum(gl.arange(0, C.keys, LANES), keys - 1) + 1)
        all_to, any_to = gl.min(ends), gl.load(_reach(args.slots, slot, key_tile, C))
    all_to = gl.where(keys < C.keys, 0, all_to)

    high = gl.cdiv(any_to - slot.query_begin, C.tokens)
    last_begin = slot.query_begin + (high - 1) * C.tokens
    steps = gl.where(any_from < any_to, high - (any_from - slot.query_begin) // C.tokens, 0) * C.group_packs
    is_shared = second_from < any_to
    shared_steps = gl.where(is_shared, high - (second_from - slot.query_begin) // C.tokens, 0) * C.group_packs
    skipped, reached = steps_of(piece, steps, TILE)
    steps, shared_steps = reached - skipped, gl.maximum(gl.minimum(shared_steps, reached) - skipped, 0)
    item = Item(step_use, steps, shared_steps, gl.to_tensor(piece.row), slot.batch, head, first_key, slot.key_end)
    _send_item(args, buffers, barriers, item_use, item, C)

    # Number the tiles of partial `dq`. A document that has any has over `C.keys` keys, so the second term moves each
    # later document on by at least one. That leaves room for this one's ragged last tile.
    last_tile = (slot.batch * args.query_tokens + slot.query_begin) // C.tokens + high - 1
    last_tile += ((slot.batch.to(gl.int64) * args.key_tokens + slot.key_begin) // C.keys).to(gl.int32)
    for index in range(steps):
        in_tile = skipped + index
        back, pack = in_tile // C.group_packs, head * C.group_packs + in_tile % C.group_packs
        begin = last_begin - back * C.tokens
        end = gl.minimum(begin + C.tokens, slot.query_end)
        flags = ACTIVE | gl.where(index < shared_steps, ACTIVE << 1, 0)
        flags |= gl.where(index == steps - 1, FINAL, 0) | gl.where(index == shared_steps - 1, FINAL << 1, 0)
        if C.variant.branches:
            follows = _follows_in_tree(args.slots, slot, key_tile, begin, C)
        else:
            follows = gl.where(begin < earlier_to, FOLLOWS, 0)
        flags |= follows | gl.where(later_from < end, PRECEDES, 0)
        flags |= gl.where((begin < all_from) | (all_to < end), MASKED, 0)
        step = Step(
            flags, slot.batch, pack * C.pack, begin, end, item_use, (last_tile - back) * C.packs + pack, key_tile
        )
        _send_step(args, buffers, barriers, step_use + index, step, first_key, C, True)
    return steps


@gluon.jit
def _send_short(
    args: KernelArguments,
    buffers: Buffers,
    barriers: Barriers,
    item_use: gl.tensor,
    step_use: gl.tensor,
    slot: Slot,
    head: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """Send a short document for a key head, and for the next if there is one. Returns the number of steps."""
    steps = gl.cdiv(slot.query_end - slot.query_begin, C.tokens) * C.group_packs
    paired = (head + 1 < C.variant.key_heads).to(gl.int32)
    item = Item(step_use, steps, steps * paired, gl.to_tensor(SHORT), slot.batch, head, slot.key_begin, slot.key_end)
    _send_item(args, buffers, barriers, item_use, item, C)
    for turn in range(steps << paired):
        index, half = turn >> paired, turn & paired
        begin, pack = (
            slot.query_begin + index // C.group_packs * C.tokens,
            (head + half) * C.group_packs + index % C.group_packs,
        )
        flags = (ACTIVE | gl.where(index == steps - 1, FINAL, 0)) << half
        step = Step(
            flags, slot.batch, pack * C.pack, begin, gl.minimum(begin + C.tokens, slot.query_end), item_use, 0, 0
        )
        _send_step(args, buffers, barriers, step_use + turn, step, slot.key_begin, C, False)
    return steps << paired


@gluon.jit
def _claim(counters: gl.tensor) -> gl.tensor:
    """The next ticket, in the first lane. Nothing waits for it until `uniform` spreads it."""
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %laneid; setp.eq.u32 p, $0, 0; @p atom.relaxed.gpu.global.add.u32 $0, [$1], 1; }",
        "=&r,l",
        [counters],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def load(args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr) -> None:
    S: gl.constexpr = C.split
    first_short = slots_over(args.slots, C.short)
    long_tickets = count_pieces(args.pieces, args.slots, S) * C.variant.key_heads
    item_use, step_use = gl.to_tensor(0), gl.to_tensor(0)

    # A document's key tiles have rising tickets, so a block waits only for blocks that are already running.
    ticket = uniform(_claim(args.counters))
    while ticket < long_tickets:
        # Alternating between a section's heads spaces out the tiles that wait for each other, and starts each head's
        # longest tiles early.
        slot, piece = find_piece(args.pieces, args.slots, ticket, 1, C.section_slots, S)
        if slot.key_begin + piece.key_tile * C.keys < slot.key_end:
            step_use += _send_long(args, buffers, barriers, item_use, step_use, slot, piece, C)
            item_use += 1
        ticket = uniform(_claim(args.counters))

    if C.halves == 2:
        PAIRS: gl.constexpr = (C.variant.key_heads + 1) // 2
        ticket, tickets = ticket - long_tickets, (slots_over(args.slots, 0) - first_short) * PAIRS
        while ticket < tickets:
            # No block waits for a short item, so it is safe to claim the next ticket early, which hides the atomic.
            claim = _claim(args.counters)
            slot = load_slot(args.slots, first_short + ticket // PAIRS)
            step_use += _send_short(args, buffers, barriers, item_use, step_use, slot, ticket % PAIRS * 2, C)
            item_use += 1
            ticket = uniform(claim) - long_tickets

    wait_for_previous(barriers.item_empty, item_use)
    send(buffers.items, item_use, (-1,))
    arrive(barriers.item_full, item_use)
    for mover in gl.static_range(MOVERS):
        send(buffers.steps, step_use + mover, (0,))
        arrive(barriers.step_sent, step_use + mover)


@gluon.jit
def load_values(args: KernelArguments, buffers: Buffers, barriers: Barriers, C: gl.constexpr) -> None:
    """Load what has only one stage: values, and past head size 128 keys. The loader could not afford to wait for it."""
    use = gl.to_tensor(0)
    item = next_item(buffers, barriers, use)
    while item.first_step >= 0:
        # In a long item the second consumer's buffer is free first.
        for half in gl.static_range(1, -1, -1):
            wait_for_previous(barriers.values_empty, 2 * use + half)
            full, place = barriers.values_full.index(half), half_keys(item, half % C.halves)
            if C.halves == 1 and half == 0:
                mbarrier.expect(full, tile_bytes(C.head_width))
                load_tile(args.key, buffers.key_tiles.index(0), place, full, C.head_width)
            else:
                mbarrier.expect(full, tile_bytes(C.value_width))
                load_tile(args.value, buffers.value_tiles.index(half % C.halves), place, full, C.value_width)
        use += 1
        item = next_item(buffers, barriers, use)
