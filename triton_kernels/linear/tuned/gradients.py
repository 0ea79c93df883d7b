"""The gradients of a chunk's queries, keys and gates, for a team of heads in turn.

Every operand lies in shared memory. A head first takes the products of its values and states, so that those of the
next head or item can be on their way while it works through its pairs.

Under `normalize`, the factors that give the rows unit length join the decays as if they were constants. What they
would pass back lies along each row, and is taken from its gradient at the end.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.ampere.panels import indices
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Gradients, Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import ITEM_TICKETS, Item, Place, count_items, load_item
from packattn.triton_kernels.linear.decays import (
    BETA,
    KEY_FACTOR,
    QUERY_FACTOR,
    decays_of,
    load_pair_decays,
    load_running,
    load_stored,
)
from packattn.triton_kernels.linear.products import terms_of
from packattn.triton_kernels.linear.tiles import gate_addresses
from packattn.triton_kernels.linear.tuned.config import CHUNK
from packattn.triton_kernels.linear.tuned.memory import (
    Buffer,
    allocate,
    await_copies,
    copy_layout,
    fetch,
    fetch_state,
    locate,
    publish,
    send,
)
from packattn.triton_kernels.linear.tuned.products import finish, multiply, start_adding, start_product, turned, zeros
from packattn.triton_kernels.tiles import View


class Task(NamedTuple):
    inputs: Inputs
    scratch: Scratch
    results: Results
    round: Round
    chunk: Place


class Buffers(NamedTuple):
    query: Any
    key: Any
    upstream: Any
    written: Any
    grad_values: Any
    state: Any
    grad_state: Any
    by_query: Any
    """The gradient of each query's product with each key."""
    by_key: Any
    ones: Any
    """`_upper_ones`, on Hopper. ptxas 12.8 overwrites constants in registers while a `wgmma` still reads them."""


@gluon.jit
def _fetch_keys(inputs: Inputs, queries: Buffer, keys: Buffer, stage: gl.tensor, item: Item, C: gl.constexpr) -> None:
    fetch(queries.index(stage), inputs.query, item.chunk, item.first_head // C.variant.group, C)
    fetch(keys.index(stage), inputs.key, item.chunk, item.first_head // C.variant.group, C)


@gluon.jit
def _fetch_values(task: Task, buffers: Buffers, item: Item, C: gl.constexpr) -> None:
    fetch(buffers.upstream, task.results.grad_out, item.chunk, item.first_head, C)
    fetch(buffers.written, task.results.written, item.chunk, item.first_head, C)
    if C.variant.delta:
        fetch(buffers.grad_values, task.results.grad_value, item.chunk, item.first_head, C)


@gluon.jit
def _fetch_state(task: Task, buffers: Buffers, item: Item, C: gl.constexpr) -> None:
    if item.chunk.source >= 0:
        fetch_state(buffers.state, task.scratch.states, task.round, item.chunk.source, item.first_head, C)


@gluon.jit
def _fetch_grad_state(task: Task, buffers: Buffers, item: Item, C: gl.constexpr) -> None:
    if item.chunk.target >= 0:
        fetch_state(buffers.grad_state, task.scratch.grad_states, task.round, item.chunk.target, item.first_head, C)


@gluon.jit
def _upper_ones(LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.where(indices(CHUNK, LAYOUT, 1)[None, :] >= indices(CHUNK, LAYOUT, 0)[:, None], 1.0, 0.0).to(gl.bfloat16)


@gluon.jit
def _by_warp(tile: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """`[CHUNK, 2]`: each row's sum over the columns of each of its two warps."""
    WIDTH: gl.constexpr = tile.shape[1] // 2 if C.hopper else 8
    parts = tile.reshape(CHUNK, tile.shape[1] // (2 * WIDTH), 2, WIDTH)
    return gl.convert_layout(gl.sum(gl.sum(parts, 1), 2), C.part_layout, assert_trivial=True)


@gluon.jit
def _match(state: Buffer, grad_state: Buffer) -> gl.tensor:
    """The sum of a state times a gradient."""
    LAYOUT: gl.constexpr = copy_layout(gl.num_warps())
    total = zeros(32, state.shape[1], LAYOUT)
    for first in gl.static_range(0, gl.constexpr(state.shape[0]), 32):
        left, right = state.slice(first, 32).load(LAYOUT), grad_state.slice(first, 32).load(LAYOUT)
        total = gl.fma(left.to(gl.float32), right.to(gl.float32), total)
    return gl.sum(total.reshape(total.numel), 0)


@gluon.jit
def _load_factors(
    scratch: Scratch, round: Round, chunk: Place, head: gl.tensor, rows: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    """Those of the queries and of the keys, as columns. Without `normalize` they are 1."""
    if C.variant.normalize:
        of_queries = load_stored(scratch, round, chunk, head, rows, QUERY_FACTOR)
        return of_queries[:, None], load_stored(scratch, round, chunk, head, rows, KEY_FACTOR)[:, None]
    else:
        return gl.to_tensor(1.0), gl.to_tensor(1.0)


@gluon.jit
def _load_gates(scratch: Scratch, round: Round, item: Item, C: gl.constexpr) -> gl.tuple:
    """The running sums, their totals, `beta` and the factors."""
    chunk, head, rows = item.chunk, item.first_head, indices(CHUNK, C.key_layout, 0)
    totals = load_running(scratch, round, chunk, head, chunk.length - 1)
    running, beta = (
        load_running(scratch, round, chunk, head, rows),
        load_stored(scratch, round, chunk, head, rows, BETA),
    )
    return running, totals, beta, _load_factors(scratch, round, chunk, head, rows, C)


@gluon.jit
def _through_states(
    task: Task, buffers: Buffers, gates: gl.tuple, sums: gl.tuple, ahead: Item, C: gl.constexpr
) -> gl.tuple:
    """Add what passes through the entering and the leaving state. Also return each token's part in their decays."""
    V: gl.constexpr = C.variant
    inputs, chunk = task.inputs, task.chunk
    decays = decays_of(gates[0], gates[1], indices(CHUNK, C.key_layout, 0) < chunk.length)
    from_start, to_end, beta = decays.from_start[:, None], decays.to_end[:, None], gates[2][:, None]
    of_queries, of_keys = gates[3]
    grad_query, grad_key = sums
    since_start = gl.zeros([CHUNK, 2], gl.float32, C.part_layout)
    until_end, whole = since_start, gl.to_tensor(0.0)
    if chunk.source >= 0:
        if chunk.target >= 0:
            whole = _match(buffers.state, buffers.grad_state) * decays.whole
        found = multiply((buffers.upstream,), (buffers.state,), C.key_layout, C) * (
            from_start * inputs.scale * of_queries
        )
        grad_query += found
        since_start = _by_warp(found * buffers.query.load(C.key_layout), C)
        if V.delta:
            found = multiply((buffers.grad_values,), (buffers.state,), C.key_layout, C) * (-from_start * of_keys)
            grad_key += found
            since_start += _by_warp(found * buffers.key.load(C.key_layout), C)
    _fetch_state(task, buffers, ahead, C)
    if chunk.target >= 0:
        found = multiply((buffers.written,), (buffers.grad_state,), C.key_layout, C) * (to_end * of_keys)
        grad_key = gl.fma(found, gl.broadcast(beta, found)[0], grad_key)
        until_end = _by_warp(found * buffers.key.load(C.key_layout), C)
    _fetch_grad_state(task, buffers, ahead, C)
    return (grad_query, grad_key), (since_start, until_end, whole)


@gluon.jit
def _through_pairs(
    task: Task, buffers: Buffers, head: gl.tensor, squares: gl.tuple, sums: gl.tuple, C: gl.constexpr
) -> gl.tuple:
    """Add what passes through the chunk's own pairs. Also return their parts of the gates' gradients."""
    V: gl.constexpr = C.variant
    inputs, scratch, _, round, chunk = task
    rows, columns = indices(CHUNK, C.square_layout, 0), indices(CHUNK, C.square_layout, 1)
    row, column = rows[:, None], columns[None, :]
    started = _start_squares(buffers.query, buffers.key, buffers.key, C)
    decays = load_pair_decays(scratch, round, chunk, head, rows, columns)
    beta = load_stored(scratch, round, chunk, head, columns, BETA)[None, :]
    of_queries, of_keys = _load_factors(scratch, round, chunk, head, rows, C)
    if V.normalize:
        decays *= load_stored(scratch, round, chunk, head, columns, KEY_FACTOR)[None, :]
    products = finish(started, C, ())
    by_query = squares[0] * (inputs.scale * of_queries) * decays
    terms = by_query * products[0]
    buffers.by_query.store((by_query * beta).to(gl.bfloat16))
    lefts: gl.tuple = (turned(buffers.by_query),)
    rights: gl.tuple = (buffers.query,)
    if V.delta:
        by_key = gl.where(column < row, squares[1] * -of_keys * decays, 0.0)
        terms = gl.fma(by_key, products[1], terms)
        buffers.by_key.store((by_key * beta).to(gl.bfloat16))
        lefts += (buffers.by_key, turned(buffers.by_key))
        rights += (buffers.key, buffers.key)
    publish(C)
    started = start_adding(sums[0], (buffers.by_query,), (buffers.key,), C), start_adding(sums[1], lefts, rights, C)
    high, low = terms_of(terms, V)
    sums = finish(started, C, ())

    # For each earlier token, the sum of its terms from each row's token on.
    buffers.by_query.store(high)
    buffers.by_key.store(low)
    publish(C)
    ones = buffers.ones if C.hopper else _upper_ones(gl.DotOperandLayout(0, C.square_layout, 2))
    onward = multiply((ones, ones), (buffers.by_key, buffers.by_query), C.square_layout, C)
    return sums, (
        _by_warp(gl.where(column < row, onward * beta, 0.0), C),
        _by_warp(gl.where(column == row, onward, 0.0), C),
    )


@gluon.jit
def _store_gates(
    task: Task, gradients: Gradients, head: gl.tensor, of_states: gl.tuple, of_pairs: gl.tuple, C: gl.constexpr
) -> None:
    """A log decay is a term of `from_start` at its own token and after it, and of `to_end` before it."""
    V: gl.constexpr = C.variant
    _, scratch, _, round, chunk = task
    since_start, until_end, whole = of_states
    # Every warp gets all four, with each token in a lane.
    parts = gl.join(gl.join(since_start, until_end), gl.join(of_pairs[0], of_pairs[1]))
    of_states, of_pairs = gl.sum(gl.convert_layout(parts, C.gate_layout), 1).split()
    LANES: gl.constexpr = C.lane_layout
    since_start, until_end = [gl.convert_layout(each, LANES, assert_trivial=True) for each in of_states.split()]
    grad_logs, grad_beta = [gl.convert_layout(each, LANES, assert_trivial=True) for each in of_pairs.split()]
    tokens = gl.arange(0, CHUNK, LANES)
    if (chunk.source >= 0) | (chunk.target >= 0):
        before = gl.associative_scan(until_end * load_stored(scratch, round, chunk, head, tokens, BETA), 0, _add)
        before = gl.where(tokens > 0, gl.gather(before, gl.maximum(tokens - 1, 0), 0), 0.0)
        grad_logs += gl.associative_scan(since_start, 0, _add, reverse=True) + before + whole
    gl.store(gate_addresses(gradients.log_decay, round, chunk, head, tokens, 1, V), grad_logs, tokens < chunk.length)
    if V.delta:
        gl.store(
            gate_addresses(gradients.beta, round, chunk, head, tokens, 1, V),
            grad_beta + until_end,
            tokens < chunk.length,
        )


@gluon.jit
def _add(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return first + second


@gluon.jit
def _through_norm(buffer: Buffer, gradient: gl.tensor, factors: gl.tensor, C: gl.constexpr) -> gl.tensor:
    rows = buffer.load(C.key_layout).to(gl.float32)
    along = gl.sum(rows * gradient, 1)[:, None] * factors * -factors
    return gl.fma(rows, gl.broadcast(along, rows)[0], gradient)


@gluon.jit
def _store_keys(buffer: Buffer, view: View, chunk: Place, team: gl.tensor, tile: gl.tensor, C: gl.constexpr) -> None:
    if view.data.dtype.element_ty == gl.float32:
        addresses, exists = locate(view, chunk, team, tile.shape[1], C.key_layout, C)
        gl.store(addresses, tile, exists)
    else:
        buffer.store(tile.to(gl.bfloat16))
        send(buffer, view, chunk, team, C)


@gluon.jit
def _start_squares(first: Buffer, second: Buffer, right: Buffer, C: gl.constexpr) -> gl.tuple:
    """Start to multiply the rows of `first`, and under the delta rule those of `second`, by the rows of `right`."""
    started: gl.tuple = (start_product(first, turned(right), C.square_layout, C),)
    if C.variant.delta:
        started += (start_product(second, turned(right), C.square_layout, C),)
    return started


@cached_kernel(gluon.jit)
def gradients_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    gradients: Gradients,
    first_head: gl.int32,
    heads: gl.int32,
    tokens: gl.int32,
    edges: gl.int32,
    C: gl.constexpr,
) -> None:
    V: gl.constexpr = C.variant
    round = Round(first_head, heads, tokens, edges)
    # An A100 has no room to fetch the next item's queries and keys early.
    STAGES: gl.constexpr = 2 if C.hopper else 1
    queries, keys = allocate(CHUNK, V.key_size, C, STAGES), allocate(CHUNK, V.key_size, C, STAGES)
    upstream, written, grad_values = [allocate(CHUNK, V.value_size, C) for _ in (0, 1, 2)]
    state, grad_state = allocate(V.value_size, V.key_size, C), allocate(V.value_size, V.key_size, C)
    by_query, by_key, ones = [allocate(CHUNK, CHUNK, C) for _ in (0, 1, 2)]
    if C.hopper:
        ones.store(_upper_ones(copy_layout(gl.num_warps())))
    items, stage = count_items(scratch, round, V.team), gl.to_tensor(0)
    if gl.program_id(0) >= items:
        return
    item = load_item(scratch, round, gl.program_id(0), V.team)
    gates = _load_gates(scratch, round, item, C)
    index, after = gl.program_id(0), gl.program_id(0) + gl.num_programs(0)
    while tl.condition(index < items, disable_licm=True):
        # The last item fetches itself again.
        following = load_item(scratch, round, gl.where(after < items, after, index), V.team)
        drawn = 2 * gl.num_programs(0) + gl.atomic_add(scratch.counters + ITEM_TICKETS, 1, sem="relaxed")
        task, team = Task(inputs, scratch, results, round, item.chunk), item.first_head // V.team
        buffers = Buffers(
            queries.index(stage),
            keys.index(stage),
            upstream,
            written,
            grad_values,
            state,
            grad_state,
            by_query,
            by_key,
            ones,
        )
        if index == gl.program_id(0):
            _fetch_values(task, buffers, item, C)
            _fetch_state(task, buffers, item, C)
            _fetch_grad_state(task, buffers, item, C)
        if (index == gl.program_id(0)) | (STAGES == 1):
            _fetch_keys(inputs, queries, keys, stage, item, C)
        stage = (stage + 1) % STAGES

        sums = (zeros(CHUNK, V.key_size, C.key_layout),) * 2
        for head in tl.range(item.first_head, item.first_head + V.team, disable_licm=True):
            ahead = Item(item.chunk, head + 1, item.walked)
            await_copies(C)
            if head + 1 == item.first_head + V.team:
                ahead = following
                if STAGES == 2:
                    _fetch_keys(inputs, queries, keys, stage, following, C)
            sums, of_states = _through_states(task, buffers, gates, sums, ahead, C)
            squares = finish(_start_squares(upstream, grad_values, written, C), C, ())
            _fetch_values(task, buffers, ahead, C)
            gates = _load_gates(scratch, round, ahead, C)
            sums, of_pairs = _through_pairs(task, buffers, head, squares, sums, C)
            _store_gates(task, gradients, head, of_states, of_pairs, C)
        if V.normalize:
            factors = _load_factors(scratch, round, item.chunk, item.first_head, indices(CHUNK, C.key_layout, 0), C)
            sums = (
                _through_norm(buffers.query, sums[0], factors[0], C),
                _through_norm(buffers.key, sums[1], factors[1], C),
            )
        _store_keys(buffers.query, gradients.query, item.chunk, team, sums[0], C)
        _store_keys(buffers.key, gradients.key, item.chunk, team, sums[1], C)
        item, index, after = following, after, drawn
    await_copies(C)
