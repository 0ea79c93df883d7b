"""A chunk's weights `P` and inverse `T`, for one head, by one warp.

It takes the squares as blocks of 16 x 16, a row of them at a time, and stops at the chunk's end. The queries do not
pass through shared memory. Under `normalize` it also finds the factors that give the queries and keys unit length.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from packattn.triton_kernels.ampere.panels import indices
from packattn.triton_kernels.compat.gluon import barrier
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.linear.arguments import Inputs, Round, Scratch
from packattn.triton_kernels.linear.chunks import Place, count_items, load_item
from packattn.triton_kernels.linear.decays import (
    BETA,
    COARSE,
    FINE,
    KEY_FACTOR,
    QUERY_FACTOR,
    Running,
    pair_decays,
    pairs_at,
    stored,
)
from packattn.triton_kernels.linear.norm import unit_factor
from packattn.triton_kernels.linear.products import terms_of
from packattn.triton_kernels.linear.tiles import first_row, row_addresses
from packattn.triton_kernels.linear.tuned.config import CHUNK
from packattn.triton_kernels.linear.tuned.memory import UNSWIZZLED, fetch, fetch_decays

BLOCK = gl.constexpr(16)
DEPTH = gl.constexpr(32)
LEVELS = gl.constexpr(4)
RESULT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, RESULT.value, 2)) for side in (0, 1))
# A thread has 16 bytes of a query or key in a row.
WIDE_LEFT, WIDE_RIGHT = (gl.constexpr(gl.DotOperandLayout(side, RESULT.value, 8)) for side in (0, 1))
# Two rows' 64 bytes lie in different banks.
KEYS = gl.constexpr(gl.SwizzledSharedLayout(32, 1, 2, [1, 0]))
STORED = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [1, 1], [1, 0]))


class Task(NamedTuple):
    inputs: Inputs
    scratch: Scratch
    round: Round
    chunk: Place
    head: gl.tensor
    keys: Any
    gates: Any
    """The buffers of the two parts of the running sums, of `beta`, and of the keys' factors."""


@gluon.jit
def _zeros() -> gl.tensor:
    return gl.zeros([BLOCK, BLOCK], gl.float32, RESULT)


@gluon.jit
def _load_queries(task: Task, BEGIN: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    rows = BEGIN + indices(BLOCK, WIDE_LEFT, 0)
    parts: gl.tuple = ()
    for first in gl.static_range(0, gl.constexpr(V.key_size), DEPTH):
        channels = first + indices(DEPTH, WIDE_LEFT, 1)
        addresses = row_addresses(task.inputs.query, task.chunk, task.head // V.group, rows, channels, V)
        parts += (gl.load(addresses, (rows < task.chunk.length)[:, None], 0.0),)
    return parts


@gluon.jit
def _load_keys(task: Task, BEGIN: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for first in gl.static_range(0, gl.constexpr(task.keys.shape[1]), DEPTH):
        parts += (task.keys.slice(BEGIN, BLOCK).slice(first, DEPTH, 1).load(WIDE_LEFT),)
    return parts


@gluon.jit
def _multiply_pairs(task: Task, queries: gl.tuple, keys: gl.tuple, ACROSS: gl.constexpr) -> gl.tuple:
    """The products of a block's queries, and of its keys, with another block's keys."""
    earlier = task.keys.slice(ACROSS * BLOCK, BLOCK).permute((1, 0))
    scores, overlaps = _zeros(), _zeros()
    for part in gl.static_range(len(queries)):
        right = earlier.slice(part * DEPTH, DEPTH, 0).load(WIDE_RIGHT)
        scores = mma_v2(queries[part], right, scores)
        overlaps = mma_v2(keys[part], right, overlaps)
    return scores, overlaps


@gluon.jit
def _gate(task: Task, WHICH: gl.constexpr, INDEX: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """A number for each of a block's rows or columns."""
    return task.gates[WHICH].slice(INDEX * BLOCK, BLOCK).load(gl.SliceLayout(1 - AXIS, RESULT))


@gluon.jit
def _factors_of(parts: gl.tuple) -> gl.tensor:
    """A block's sums of squares are the diagonal of its product with itself."""
    products = _zeros()
    for index in gl.static_range(len(parts)):
        products = mma_v2(parts[index], gl.convert_layout(parts[index].T, WIDE_RIGHT, assert_trivial=True), products)
    diagonal = indices(BLOCK, RESULT, 0)[:, None] == indices(BLOCK, RESULT, 1)[None, :]
    return unit_factor(gl.sum(gl.where(diagonal, products, 0.0), 1))


@gluon.jit
def _find_factors(task: Task, queries: gl.tuple, keys: gl.tuple, DOWN: gl.constexpr) -> gl.tuple:
    """Those of a block's queries and keys, as columns. Later blocks and kernels get them too."""
    of_queries, of_keys = _factors_of(queries), _factors_of(keys)
    task.gates[3].slice(DOWN * BLOCK, BLOCK).store(of_keys)
    scratch, round, chunk, head = task.scratch, task.round, task.chunk, task.head
    rows = DOWN * BLOCK + indices(BLOCK, RESULT, 0)
    gl.store(stored(scratch, round, chunk, head, QUERY_FACTOR) + rows, of_queries, rows < chunk.length)
    gl.store(stored(scratch, round, chunk, head, KEY_FACTOR) + rows, of_keys, rows < chunk.length)
    return of_queries[:, None], of_keys[:, None]


@gluon.jit
def _store(data: gl.tensor, task: Task, terms: gl.tuple, DOWN: gl.constexpr, ACROSS: gl.constexpr) -> None:
    rows, columns = (
        DOWN * BLOCK + indices(BLOCK, STORED, 0)[:, None],
        ACROSS * BLOCK + indices(BLOCK, STORED, 1)[None, :],
    )
    for term in gl.static_range(len(terms)):
        first = data + first_row(task.round, task.chunk, task.head, term, len(terms)) * CHUNK
        gl.store(first + (rows * CHUNK + columns), gl.convert_layout(terms[term], STORED), rows < task.chunk.length)


@gluon.jit
def _as_right(term: gl.tensor) -> gl.tensor:
    """Each 8 x 8 quarter is transposed among the threads, and then named as what it was."""
    moved = gl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [term], gl.bfloat16, True, 2
    )
    return gl.convert_layout(
        moved.reshape(2, 8, 2, 8).permute(0, 3, 2, 1).reshape(BLOCK, BLOCK), RIGHT, assert_trivial=True
    )


@gluon.jit
def _rights(terms: gl.tuple) -> gl.tuple:
    return [_as_right(term) for term in terms]


@gluon.jit
def _add_fine(total: gl.tensor, left: gl.tuple, right: gl.tuple) -> gl.tensor:
    high, low = (
        gl.convert_layout(left[0], LEFT, assert_trivial=True),
        gl.convert_layout(left[1], LEFT, assert_trivial=True),
    )
    return mma_v2(high, right[0], mma_v2(high, right[1], mma_v2(low, right[0], total)))


@gluon.jit
def _invert(negated: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A diagonal block of `T`, from that of `-A`, by merging its own diagonal blocks two at a time."""
    row, column = indices(BLOCK, RESULT, 0)[:, None], indices(BLOCK, RESULT, 1)[None, :]
    inverse = gl.where(pairs_at(0, row, column), negated, (row == column).to(gl.float32))
    overlaps = _rights(terms_of(negated, V))
    for level in gl.static_range(1, LEVELS):
        terms = terms_of(inverse, V)
        through = gl.where(pairs_at(level, row, column), _add_fine(_zeros(), terms, overlaps), 0.0)
        inverse = _add_fine(inverse, terms_of(through, V), _rights(terms))
    return terms_of(inverse, V)


@gluon.jit
def _find_rows(task: Task, above: gl.tuple, DOWN: gl.constexpr, V: gl.constexpr) -> None:
    """Find a row of blocks, and then those below it. `above` holds the earlier rows of `T`, as right operands."""
    inputs, scratch, chunk = task.inputs, task.scratch, task.chunk
    queries = _load_queries(task, DOWN * BLOCK, V)
    rows = DOWN * BLOCK + indices(BLOCK, RESULT, 0)
    if DOWN == 0:
        async_copy.wait_group(0)
    later = Running(_gate(task, 0, DOWN, 0), _gate(task, 1, DOWN, 0))
    keys = _load_keys(task, DOWN * BLOCK)
    if V.normalize:
        of_queries, of_keys = _find_factors(task, queries, keys, DOWN)
    # What the earlier rows of `T` give each block of this one, before its diagonal block acts on that.
    sums: gl.tuple = ()
    for across in gl.static_range(DOWN + 1):
        # Without this, ptxas loads the keys of later blocks so early that it spills.
        barrier()
        columns = across * BLOCK + indices(BLOCK, RESULT, 1)
        factors = pair_decays(
            later, Running(_gate(task, 0, across, 1), _gate(task, 1, across, 1)), rows, columns, chunk
        )
        if V.delta:
            factors *= _gate(task, 2, across, 1)[None, :]
        scores, overlaps = _multiply_pairs(task, queries, keys, across)
        if V.normalize:
            factors *= _gate(task, 3, across, 1)[None, :]
            scores, overlaps = scores * of_queries, overlaps * of_keys
        weights = scores * factors * inputs.scale
        _store(scratch.weights, task, (weights.to(gl.bfloat16),), DOWN, across)
        if V.delta:
            negated = -overlaps * factors
            if across < DOWN:
                terms, before, sums = terms_of(negated, V), sums + (_zeros(),), ()  # noqa: RUF005
                for index in gl.static_range(across + 1):
                    sums += (_add_fine(before[index], terms, above[across][index]),)

    found: gl.tuple = ()
    if V.delta:
        diagonal = _invert(negated, V)
        for across in gl.static_range(DOWN + 1):
            terms = diagonal
            if across < DOWN:
                terms = terms_of(_add_fine(_zeros(), diagonal, _rights(terms_of(sums[across], V))), V)
            _store(scratch.inverse, task, terms, DOWN, across)
            found += (_rights(terms),)
    if (DOWN + 1) * BLOCK < CHUNK:  # noqa: SIM102
        if chunk.length > (DOWN + 1) * BLOCK:
            _find_rows(task, above + (found,), DOWN + 1, V)  # noqa: RUF005


@cached_kernel(gluon.jit)
def prepare_kernel(
    inputs: Inputs,
    scratch: Scratch,
    first_head: gl.int32,
    heads: gl.int32,
    tokens: gl.int32,
    edges: gl.int32,
    C: gl.constexpr,
) -> None:
    V: gl.constexpr = C.variant
    round = Round(first_head, heads, tokens, edges)
    items = count_items(scratch, round, 1)
    for index in tl.range(gl.program_id(0), items, gl.num_programs(0), disable_licm=True):
        # Last to first, so that the walks start on what is still in L2.
        chunk, head, _ = load_item(scratch, round, items - 1 - index, 1)
        keys = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, gl.constexpr(V.key_size)], KEYS)
        fetch(keys, inputs.key, chunk, head // V.group, C)
        gates = [gl.allocate_shared_memory(gl.float32, [CHUNK], UNSWIZZLED) for _ in (0, 1, 2, 3)]
        fetch_decays(gates[0], scratch, round, chunk, head, COARSE)
        fetch_decays(gates[1], scratch, round, chunk, head, FINE)
        fetch_decays(gates[2], scratch, round, chunk, head, BETA)
        async_copy.commit_group()
        _find_rows(Task(inputs, scratch, round, chunk, head, keys, gates), (), 0, V)
