"""The part of the recurrence that must go in order: carrying a state, or its gradient, from chunk to chunk.

A program walks one document, tree or leaf, for one head and one block of value columns, so none waits for another.

States, values and their gradients are transposed here, with a value column in each row. So each product's left operand
is the result of the one before it, and stays in its warp's registers. Each right operand is fetched a chunk ahead.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Inputs, Results, Round, Scratch
from packattn.triton_kernels.linear.chunks import (
    LEAVES_IN_REVERSE,
    Chunk,
    Document,
    Run,
    listed_walks,
    load_run,
    load_walk,
    next_sibling,
    place_at,
    runs_of,
    walks_run,
    with_masks,
)
from packattn.triton_kernels.linear.decays import load_decayed
from packattn.triton_kernels.linear.portable.inverse import solve
from packattn.triton_kernels.linear.products import dot, transposed
from packattn.triton_kernels.linear.tiles import (
    callers_state,
    channels_of,
    load_square,
    load_state,
    load_values,
    store_state,
    store_values,
)
from packattn.triton_kernels.tiles import zeros


@triton.jit
def _read(state: tl.tensor, keys: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """What each decayed key or query finds in a state: `[columns, chunk]`."""
    found = dot(state, keys[0].T, V)
    return found if V.by_channel else found * keys[1][None, :]


@triton.jit
def _write(state: tl.tensor, keys: tl.tuple, values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Add each value to a state, under its decayed key or query."""
    return dot(values if V.by_channel else values * keys[1][None, :], keys[0], V, state)


@triton.jit
def _advance(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    round: Round,
    chunk: Chunk,
    head: tl.tensor,
    block: tl.tensor,
    state: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Write a chunk's output. In the backward, write `E` and the state that it starts from."""
    columns, decayed = channels_of(block, V.columns), load_decayed(inputs, scratch, round, chunk, head, V)
    written = load_values(inputs.value, chunk, head, columns, V).T
    if results.out is None:
        store_state(scratch.states, round, chunk.source, head, block, state, V)
    if V.delta:
        inverse = load_square(scratch.inverse, round, chunk, head, V.terms, V)
        written = solve(written - _read(state, decayed.reader, V), transposed(inverse), V)
    if results.out is not None:
        weights = load_square(scratch.weights, round, chunk, head, 1, V)[0]
        out = dot(written, weights.T, V, _read(state, decayed.query, V))
        store_values(results.out, chunk, head, columns, out.T, V)
    elif V.delta:
        store_values(results.written, chunk, head, columns, written.T, V)
    # Triton lays every product of the loop out for the last one, and only this one's layout keeps all warps busy.
    return _write(state * decayed.whole, decayed.writer, written, V)


@triton.jit
def _retreat(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    round: Round,
    chunk: Chunk,
    head: tl.tensor,
    block: tl.tensor,
    grad_state: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Write the gradients of a chunk's values and of the state that it leaves."""
    columns, decayed = channels_of(block, V.columns), load_decayed(inputs, scratch, round, chunk, head, V)
    upstream = load_values(results.grad_out, chunk, head, columns, V).T
    weights = load_square(scratch.weights, round, chunk, head, 1, V)[0]
    store_state(scratch.grad_states, round, chunk.target, head, block, grad_state, V)
    grad_values = dot(upstream, weights, V, _read(grad_state, decayed.writer, V))
    grad_state *= decayed.whole
    if V.delta:
        grad_values = solve(grad_values, load_square(scratch.inverse, round, chunk, head, V.terms, V), V)
        grad_state = _write(grad_state, decayed.reader, -grad_values, V)
    store_values(results.grad_value, chunk, head, columns, grad_values.T, V)
    return _write(grad_state, decayed.query, upstream, V)


@triton.jit
def _callers(
    data: tl.tensor, run: Run, head: tl.tensor, block: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a block of a segment's state, and which of them exist."""
    columns, channels = channels_of(block, V.columns), channels_of(0, V.key_block)
    exists = (columns < V.value_size)[:, None] & (channels < V.key_size)[None, :]
    return callers_state(data, run.segment, head, columns, channels, V), exists


@triton.jit
def _walk_forward(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    round: Round,
    document: Document,
    head: tl.tensor,
    block: tl.tensor,
    V: tl.constexpr,
) -> None:
    first, end = runs_of(inputs, document, V)
    for number in tl.range(first, end, num_stages=1, disable_licm=True):
        run, state = load_run(inputs, document, number, V), zeros(V.columns, V.key_block)
        if walks_run(document, run, V):
            if V.branches:
                tl.debug_barrier()
                state = load_state(scratch.forks, round, run.resumes, head, block, channels_of(0, V.key_block), V)
            if V.states:
                initial, exists = _callers(inputs.initial, run, head, block, V)
                state += tl.load(initial, exists & (run.resumes < 0), 0.0)

            for begin in tl.range(run.begin, run.end, V.chunk, num_stages=V.stages):
                chunk = with_masks(inputs, round, place_at(round, run, begin, V), V)
                state = _advance(inputs, scratch, results, round, chunk, head, block, state, V)

            if V.branches:
                store_state(scratch.forks, round, run.fork, head, block, state, V)
            if V.states and results.out is not None:
                final, exists = _callers(inputs.carried, run, head, block, V)
                tl.store(final, state, exists)


@triton.jit
def _walk_backward(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    round: Round,
    document: Document,
    head: tl.tensor,
    block: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A fork adds up what its children have passed back, in their order."""
    first, end = runs_of(inputs, document, V)
    channels = channels_of(0, V.key_block)
    for done in tl.range(end - first, num_stages=1, disable_licm=True):
        run, grad_state = load_run(inputs, document, end - 1 - done, V), zeros(V.columns, V.key_block)
        if walks_run(document, run, V):
            if V.branches:
                tl.debug_barrier()
                child, stop = run.number + 1, next_sibling(inputs, run.number)
                while child < stop:
                    grad_state += load_state(scratch.grad_branches, round, child, head, block, channels, V)
                    child = next_sibling(inputs, child)
            if V.states:
                carried, exists = _callers(inputs.carried, run, head, block, V)
                grad_state += tl.load(carried, exists, 0.0)

            count = tl.cdiv(run.end - run.begin, V.chunk)
            for step in tl.range(count, num_stages=V.stages):
                chunk = with_masks(inputs, round, place_at(round, run, run.begin + (count - 1 - step) * V.chunk, V), V)
                grad_state = _retreat(inputs, scratch, results, round, chunk, head, block, grad_state, V)

            if V.states:
                carried, exists = _callers(inputs.carried, run, head, block, V)
                tl.store(carried, tl.where(run.resumes < 0, grad_state, 0.0), exists)
            if V.branches:
                branch = tl.where(run.resumes >= 0, run.number, -1)
                store_state(scratch.grad_branches, round, branch, head, block, grad_state, V)


@cached_kernel(triton.jit)
def walk_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    first_head: tl.int32,
    heads: tl.int32,
    tokens: tl.int32,
    edges: tl.int32,
    phase: tl.int32,
    V: tl.constexpr,
) -> None:
    """The backward's two walks do not depend on each other, so its grid has a program for each way of a document."""
    round, lane = Round(first_head, heads, tokens, edges), tl.program_id(0)
    block, head, reverse = lane % V.value_blocks, lane // V.value_blocks % heads, lane // V.value_blocks // heads
    first, count, _ = listed_walks(scratch, phase, V)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        document = load_walk(scratch, first + index)
        if results.out is None and (reverse != 0) | (phase == LEAVES_IN_REVERSE):
            _walk_backward(inputs, scratch, results, round, document, first_head + head, block, V)
        else:
            _walk_forward(inputs, scratch, results, round, document, first_head + head, block, V)
