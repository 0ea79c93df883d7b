"""The part of the recurrence that must go in order: carrying a state, or its gradient, from chunk to chunk.

A program walks one document or tree, for one head and one block of value columns, so none waits for another.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.compat.launcher import CachedKernel
from packattn.triton_kernels.linear.recurrence import (
    by_token,
    dot,
    find_decays,
    load_beta,
    load_logs,
    read,
    solve,
    write,
)
from packattn.triton_kernels.linear.tiles import (
    CHUNK,
    COLUMNS,
    Chunk,
    Document,
    Inputs,
    Results,
    Round,
    Scratch,
    channels_of,
    chunks_of,
    document_of,
    load_chunk,
    load_keys,
    load_square,
    load_state,
    load_values,
    store_state,
    store_values,
)
from packattn.triton_kernels.plan.slots import load_slot, slots_over
from packattn.triton_kernels.tiles import zeros


@triton.jit
def _starts_anew(chunk: Chunk) -> tl.tensor:
    """Whether a tree's chunk does not continue the one before it. A tree whose root is empty has several firsts."""
    return (chunk.resumes >= 0) | (chunk.source < 0)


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
    """Write the output. In the backward, write `E` and the state that each chunk leaves."""
    first, end = chunks_of(inputs, document, V)
    state, channels = zeros(COLUMNS, V.key_block), channels_of(0, V.key_block)
    for number in range(first, end):
        chunk = load_chunk(inputs, round, document, number, V)
        if V.branches and _starts_anew(chunk):
            tl.debug_barrier()
            state = load_state(scratch.forks, round, chunk.resumes, head, block, channels, V)
        decays = find_decays(load_logs(inputs, round, chunk, head, channels, V), V)
        if results.out is not None:
            found = read(state, load_keys(inputs.query, chunk, head, channels, V), decays.from_start * inputs.scale, V)
        key, written = (
            load_keys(inputs.key, chunk, head, channels, V),
            load_values(inputs.value, chunk, head, block, V).T,
        )
        if V.delta:
            inverse = load_square(scratch.inverse, round, chunk, head)
            written = solve(written - read(state, key, decays.from_start, V), inverse.T, V)
        if results.out is not None:
            weights = load_square(scratch.weights, round, chunk, head)
            store_values(results.out, chunk, head, block, dot(written, weights.T, found).T, V)
        elif V.delta:
            store_values(results.written, chunk, head, block, written.T, V)

        # Triton lays every product of the loop out for the last one, and only this one's layout keeps all warps busy.
        to_end = decays.to_end * by_token(load_beta(inputs, round, chunk, head, V), V)
        state = write(state * decays.whole, key, to_end, written, V)
        if results.out is None:
            store_state(scratch.states, round, chunk.target, head, block, state, V)
        if V.branches and chunk.fork >= 0:
            store_state(scratch.forks, round, chunk.fork, head, block, state, V)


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
    """Write the gradient of the values, and that of the state that each chunk leaves.

    The children of a fork are met last to first, and each adds its part to the sum of those that came before.
    """
    first, end = chunks_of(inputs, document, V)
    grad_state, channels = zeros(COLUMNS, V.key_block), channels_of(0, V.key_block)
    for step in range(end - first):
        chunk = load_chunk(inputs, round, document, end - 1 - step, V)
        if V.branches and chunk.fork >= 0:
            tl.debug_barrier()
            grad_state += load_state(scratch.grad_forks, round, chunk.fork, head, block, channels, V)
        store_state(scratch.grad_states, round, chunk.target, head, block, grad_state, V)

        decays = find_decays(load_logs(inputs, round, chunk, head, channels, V), V)
        key, upstream = (
            load_keys(inputs.key, chunk, head, channels, V),
            load_values(results.grad_out, chunk, head, block, V).T,
        )
        to_end = decays.to_end * by_token(load_beta(inputs, round, chunk, head, V), V)
        grad_values = dot(upstream, load_square(scratch.weights, round, chunk, head), read(grad_state, key, to_end, V))
        grad_state *= decays.whole
        if V.delta:
            grad_values = solve(grad_values, load_square(scratch.inverse, round, chunk, head), V)
            grad_state = write(grad_state, key, -decays.from_start, grad_values, V)
        store_values(results.grad_value, chunk, head, block, grad_values.T, V)
        query = load_keys(inputs.query, chunk, head, channels, V)
        grad_state = write(grad_state, query, decays.from_start * inputs.scale, upstream, V)

        if V.branches and _starts_anew(chunk):
            tl.debug_barrier()
            grad_state += load_state(scratch.grad_forks, round, chunk.resumes, head, block, channels, V)
            tl.debug_barrier()
            store_state(scratch.grad_forks, round, chunk.resumes, head, block, grad_state, V)
            grad_state = zeros(COLUMNS, V.key_block)


@CachedKernel
@triton.jit(do_not_specialize=["first_head", "heads", "tokens"])
def walk_kernel(
    inputs: Inputs,
    scratch: Scratch,
    results: Results,
    first_head: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The backward's two walks do not depend on each other, so its grid has a program for each."""
    round, lane = Round(first_head, heads, tokens), tl.program_id(0)
    block, head, reverse = lane % V.value_blocks, lane // V.value_blocks % heads, lane // V.value_blocks // heads
    # The slots of trees that branch come first, however short they are, and then those of long documents.
    for index in tl.range(tl.program_id(1), slots_over(inputs.slots, CHUNK), tl.num_programs(1), disable_licm=True):
        slot = load_slot(inputs.slots, index)
        document = document_of(slot)
        first, end = chunks_of(inputs, document, V)
        if (index == slot.first_slot) & (end - first > 1):
            if results.out is None and reverse != 0:
                _walk_backward(inputs, scratch, results, round, document, first_head + head, block, V)
            else:
                _walk_forward(inputs, scratch, results, round, document, first_head + head, block, V)
