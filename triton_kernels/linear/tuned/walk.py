"""Carries a state, or its gradient, from chunk to chunk.

States, values and their gradients are transposed, and each warp has 16 of their rows. So a product's left operand is
the result of the one before it, and never leaves its warp. The right operands are fetched a step ahead.

Programs draw tickets for their work, longest documents first. A short document's ticket is for several heads, which
follow each other with no pause. No program waits for another, and no result depends on which one finds it.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.ampere.panels import indices
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import (
    DOCUMENTS,
    LEAVES_IN_REVERSE,
    TICKETS,
    Place,
    Run,
    listed_walks,
    load_run,
    load_walk,
    next_sibling,
    place_at,
    runs_of,
    walks_run,
)
from packattn.triton_kernels.linear.decays import FROM_START, KEY_FACTOR, QUERY_FACTOR, TO_END, load_whole
from packattn.triton_kernels.linear.products import terms_of
from packattn.triton_kernels.linear.tiles import callers_state, first_row
from packattn.triton_kernels.linear.tuned.config import CHUNK
from packattn.triton_kernels.linear.tuned.memory import (
    UNSWIZZLED,
    allocate,
    await_copies,
    fetch,
    fetch_decays,
    fetch_square,
    send,
    state_addresses,
)
from packattn.triton_kernels.linear.tuned.products import (
    as_left,
    finish,
    multiply,
    start_adding,
    start_product,
    turned,
    zeros,
)

SHORT_HEADS = gl.constexpr(4)


class Call(NamedTuple):
    inputs: Inputs
    scratch: Scratch
    results: Results
    round: Round


class Buffers(NamedTuple):
    """Each has two stages. Those that a call does not use take no memory."""

    query: Any
    key: Any
    rows: Any
    """The values or `dO`, and then the step's result on its way out."""
    weights: Any
    high: Any
    """With `low`, the terms of `T`."""
    low: Any
    from_start: Any
    to_end: Any
    query_factors: Any
    key_factors: Any


class Step(NamedTuple):
    stage: Buffers
    chunk: Place
    head: gl.tensor


@gluon.jit
def _allocate(C: gl.constexpr) -> Buffers:
    V: gl.constexpr = C.variant
    return Buffers(
        allocate(CHUNK, V.key_size, C, 2),
        allocate(CHUNK, V.key_size, C, 2),
        allocate(CHUNK, V.value_size, C, 2),
        allocate(CHUNK, CHUNK, C, 2),
        allocate(CHUNK, CHUNK, C, 2),
        allocate(CHUNK, CHUNK, C, 2),
        gl.allocate_shared_memory(gl.float32, [2, CHUNK], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2, CHUNK], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2, CHUNK], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2, CHUNK], UNSWIZZLED),
    )


@gluon.jit
def _stage_of(buffers: Buffers, step: gl.tensor) -> Buffers:
    parts = [buffer.index(step & 1) for buffer in buffers]
    return Buffers(parts[0], parts[1], parts[2], parts[3], parts[4], parts[5], parts[6], parts[7], parts[8], parts[9])


@gluon.jit
def _fetch_step(call: Call, step: Step, REVERSE: gl.constexpr, C: gl.constexpr) -> None:
    stage, chunk, head = step
    V: gl.constexpr = C.variant
    inputs, scratch, results, round = call
    fetch(stage.key, inputs.key, chunk, head // V.group, C)
    fetch(stage.rows, results.grad_out if REVERSE else inputs.value, chunk, head, C)
    if REVERSE or results.out is not None:
        fetch(stage.query, inputs.query, chunk, head // V.group, C)
        fetch_square(stage.weights, scratch.weights, first_row(round, chunk, head, 0, 1), chunk)
    if V.delta:
        fetch_square(stage.high, scratch.inverse, first_row(round, chunk, head, 0, 2), chunk)
        fetch_square(stage.low, scratch.inverse, first_row(round, chunk, head, 1, 2), chunk)
    fetch_decays(stage.from_start, scratch, round, chunk, head, FROM_START)
    fetch_decays(stage.to_end, scratch, round, chunk, head, TO_END)
    if V.normalize:
        fetch_decays(stage.query_factors, scratch, round, chunk, head, QUERY_FACTOR)
        fetch_decays(stage.key_factors, scratch, round, chunk, head, KEY_FACTOR)


# One step


@gluon.jit
def _by_token(buffer: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tensor:
    return buffer.load(gl.SliceLayout(0, C.value_layout))[None, :]


@gluon.jit
def _unit(decays: gl.tensor, factors: gl.shared_memory_descriptor, C: gl.constexpr) -> gl.tensor:
    """Under `normalize`, a query's or a key's decay also gives it unit length."""
    return decays * _by_token(factors, C) if C.variant.normalize else decays


@gluon.jit
def _to_end(stage: Buffers, C: gl.constexpr) -> gl.tensor:
    return _unit(_by_token(stage.to_end, C), stage.key_factors, C)


@gluon.jit
def _solve(
    values: gl.tensor, high: gl.shared_memory_descriptor, low: gl.shared_memory_descriptor, C: gl.constexpr
) -> gl.tensor:
    terms = [as_left(term, C.value_layout) for term in terms_of(values, gl.constexpr(C.variant))]
    return multiply((terms[1], terms[0], terms[0]), (high, low, high), C.value_layout, C)


@gluon.jit
def _send(step: Step, tile: gl.tensor, view: gl.tuple, C: gl.constexpr) -> None:
    if view is not None:
        turned(step.stage.rows).store(tile.to(gl.bfloat16))
        send(step.stage.rows, view, step.chunk, step.head, C)


@gluon.jit
def _advance(call: Call, step: Step, ahead: Step, state: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Write a chunk's output. In the backward, write `E` and the state that it starts from."""
    V: gl.constexpr = C.variant
    inputs, scratch, results, round = call
    stage, chunk, head = step
    whole = load_whole(scratch, round, chunk, head)
    out = zeros(V.value_size, CHUNK, C.value_layout)
    held = out
    if chunk.source >= 0:
        rounded = state.to(gl.bfloat16)
        entering = as_left(rounded, C.value_layout)
        started: gl.tuple = ()
        if V.delta:
            started += (start_product(entering, turned(stage.key), C.value_layout, C),)
        if results.out is not None:
            started += (start_product(entering, turned(stage.query), C.value_layout, C),)
        _fetch_step(call, ahead, False, C)
        if results.out is None:
            gl.store(state_addresses(scratch.states, round, chunk.source, head, C.state_layout, C), rounded)
        found, from_start = finish(started, C, (entering,)), _by_token(stage.from_start, C)
        if V.delta:
            held = found[0] * _unit(from_start, stage.key_factors, C)
        if results.out is not None:
            out = found[len(found) - 1] * _unit(from_start * inputs.scale, stage.query_factors, C)
    else:
        _fetch_step(call, ahead, False, C)

    written = turned(stage.rows).load(C.value_layout).to(gl.float32)
    if V.delta:
        written = _solve(written - held, turned(stage.high), turned(stage.low), C)
    if results.out is None:
        out, view = written, results.written if V.delta else None
    else:
        left, view = as_left(written, C.value_layout), results.out
        out = finish((start_adding(out, (left,), (turned(stage.weights),), C),), C, (left,))[0]
    if chunk.target >= 0:
        leaving = as_left(written * _to_end(stage, C), C.state_layout)
        updating = start_adding(state * whole, (leaving,), (stage.key,), C)
        _send(step, out, view, C)
        state = finish((updating,), C, (leaving,))[0]
    else:
        _send(step, out, view, C)
    return state


@gluon.jit
def _retreat(call: Call, step: Step, ahead: Step, grad_state: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """Write the gradients of a chunk's values and of the state that it leaves."""
    V: gl.constexpr = C.variant
    inputs, scratch, results, round = call
    stage, chunk, head = step
    whole = load_whole(scratch, round, chunk, head)
    grad_values = zeros(V.value_size, CHUNK, C.value_layout)
    if chunk.target >= 0:
        rounded = grad_state.to(gl.bfloat16)
        leaving = as_left(rounded, C.value_layout)
        started = start_product(leaving, turned(stage.key), C.value_layout, C)
        _fetch_step(call, ahead, True, C)
        gl.store(state_addresses(scratch.grad_states, round, chunk.target, head, C.state_layout, C), rounded)
        grad_values = finish((started,), C, (leaving,))[0] * _to_end(stage, C)
    else:
        _fetch_step(call, ahead, True, C)

    upstream = turned(stage.rows).load(C.value_layout)
    left = as_left(upstream, C.value_layout)
    grad_values = finish((start_adding(grad_values, (left,), (stage.weights,), C),), C, (left,))[0]
    if V.delta:
        grad_values = _solve(grad_values, stage.high, stage.low, C)
    if chunk.source >= 0:
        from_start = _by_token(stage.from_start, C)
        lefts: gl.tuple = (
            as_left(upstream * _unit(from_start * inputs.scale, stage.query_factors, C), C.state_layout),
        )
        if V.delta:
            lefts += (as_left(grad_values * _unit(-from_start, stage.key_factors, C), C.state_layout),)
        updating = start_adding(grad_state * whole, lefts, (stage.query, stage.key), C)
        _send(step, grad_values, results.grad_value, C)
        grad_state = finish((updating,), C, lefts)[0]
    else:
        _send(step, grad_values, results.grad_value, C)
    return grad_state


# The ends of a run


@gluon.jit
def _callers(data: gl.tensor, run: Run, head: gl.tensor, C: gl.constexpr) -> gl.tensor:
    V: gl.constexpr = C.variant
    columns, channels = indices(V.value_size, C.state_layout, 0), indices(V.key_size, C.state_layout, 1)
    return callers_state(data, run.segment, head, columns, channels, V)


@gluon.jit
def _enter(call: Call, run: Run, head: gl.tensor, REVERSE: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    """Within a launch, a thread reads back only what it has written. A fork adds its children's parts in order."""
    V: gl.constexpr = C.variant
    inputs, scratch, _, round = call
    state = zeros(V.value_size, V.key_size, C.state_layout)
    if V.branches and REVERSE:
        if run.fork >= 0:
            child, stop = run.number + 1, next_sibling(inputs, run.number)
            while child < stop:
                part = gl.load(state_addresses(scratch.grad_branches, round, child, head, C.state_layout, C))
                child = next_sibling(inputs, child)
                state += part
    elif V.branches:  # noqa: SIM102
        if run.resumes >= 0:
            state = gl.load(state_addresses(scratch.forks, round, run.resumes, head, C.state_layout, C))
    if V.states:  # noqa: SIM102
        if REVERSE or run.resumes < 0:
            state += gl.load(_callers(inputs.carried if REVERSE else inputs.initial, run, head, C))
    return state


@gluon.jit
def _leave(call: Call, run: Run, head: gl.tensor, state: gl.tensor, REVERSE: gl.constexpr, C: gl.constexpr) -> None:
    V: gl.constexpr = C.variant
    inputs, scratch, results, round = call
    if V.states and (REVERSE or results.out is not None):
        gl.store(_callers(inputs.carried, run, head, C), gl.where(run.resumes < 0, state, 0.0) if REVERSE else state)
    if V.branches:
        states, number = (scratch.grad_branches, run.number) if REVERSE else (scratch.forks, run.fork)
        if (run.resumes if REVERSE else run.fork) >= 0:
            gl.store(state_addresses(states, round, number, head, C.state_layout, C), state)


@gluon.jit
def _chunk_of(
    call: Call, run: Run, index: gl.tensor, count: gl.tensor, REVERSE: gl.constexpr, C: gl.constexpr
) -> Place:
    return place_at(
        call.round, run, run.begin + (count - 1 - index if REVERSE else index) * CHUNK, gl.constexpr(C.variant)
    )


@gluon.jit
def _walk_run(
    call: Call, run: Run, first_head: gl.tensor, end_head: gl.tensor, REVERSE: gl.constexpr, C: gl.constexpr
) -> None:
    buffers = _allocate(C)
    count = gl.cdiv(run.end - run.begin, CHUNK)
    opening = Step(_stage_of(buffers, gl.to_tensor(0)), _chunk_of(call, run, 0, count, REVERSE, C), first_head)
    _fetch_step(call, opening, REVERSE, C)
    for head in tl.range(first_head, end_head, disable_licm=True):
        state = _enter(call, run, head, REVERSE, C)
        for index in tl.range(count, disable_licm=True):
            steps, last = (head - first_head) * count + index, index + 1 == count
            step = Step(_stage_of(buffers, steps), _chunk_of(call, run, index, count, REVERSE, C), head)
            # The very last step fetches a chunk of no tokens.
            batch, begin, length, source, target = _chunk_of(call, run, gl.where(last, 0, index + 1), count, REVERSE, C)
            next_head = head + last.to(gl.int32)
            following = Place(batch, begin, gl.where(next_head < end_head, length, 0), source, target)
            ahead = Step(_stage_of(buffers, steps + 1), following, next_head)
            await_copies(C)
            state = _retreat(call, step, ahead, state, C) if REVERSE else _advance(call, step, ahead, state, C)
        _leave(call, run, head, state, REVERSE, C)
    await_copies(C)


@gluon.jit
def _walk(
    call: Call, document: gl.tuple, first_head: gl.tensor, end_head: gl.tensor, REVERSE: gl.constexpr, C: gl.constexpr
) -> None:
    V: gl.constexpr = C.variant
    first, end = runs_of(call.inputs, document, V)
    for done in range(end - first):
        run = load_run(call.inputs, document, end - 1 - done if REVERSE else first + done, V)
        if walks_run(document, run, V):
            _walk_run(call, run, first_head, end_head, REVERSE, C)


@cached_kernel(gluon.jit)
def walk_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    first_head: gl.int32,
    heads: gl.int32,
    tokens: gl.int32,
    edges: gl.int32,
    phase: gl.int32,
    C: gl.constexpr,
) -> None:
    """The backward's two walks do not depend on each other, so each has tickets of its own."""
    both = (phase == DOCUMENTS).to(gl.int32) if results.out is None else 0
    call = Call(inputs, scratch, results, Round(first_head, heads, tokens, edges))
    first, documents, long_documents = listed_walks(scratch, phase, gl.constexpr(C.variant))
    bundles = gl.cdiv(heads, SHORT_HEADS)
    ticket = gl.program_id(0)
    while ticket >> both < long_documents * heads + (documents - long_documents) * bundles:
        past = (ticket >> both) - long_documents * heads
        index = gl.where(past < 0, (ticket >> both) // heads, long_documents + past // bundles)
        head = gl.where(past < 0, (ticket >> both) % heads, past % bundles * SHORT_HEADS)
        document, end = load_walk(scratch, first + index), gl.minimum(head + gl.where(past < 0, 1, SHORT_HEADS), heads)
        if results.out is None and ((~ticket & both) != 0) | (phase == LEAVES_IN_REVERSE):
            _walk(call, document, first_head + head, first_head + end, True, C)
        else:
            _walk(call, document, first_head + head, first_head + end, False, C)
        ticket = gl.num_programs(0) + gl.atomic_add(scratch.counters + TICKETS + phase, 1, sem="relaxed")
