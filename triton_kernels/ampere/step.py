"""One step: the five products of a tile of rows with an item's keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from packattn.triton_kernels.ampere.item import (
    Buffers,
    Call,
    Item,
    Walk,
    is_at_edge,
    queries_of,
    recall,
    record_word,
)
from packattn.triton_kernels.ampere.panels import (
    columns_of,
    fetch,
    indices,
    locate,
    multiply,
    stage_of,
    transposed,
    zeros,
)
from packattn.triton_kernels.ampere.scores import weigh
from packattn.triton_kernels.ampere.sums import (
    DELTA,
    LENGTH,
    RECORD,
    find_bounds,
    has_sums,
    is_summed,
    row_number,
    to_pairs,
)
from packattn.triton_kernels.compat.gluon import copy_from_global
from packattn.triton_kernels.tiles import only


@gluon.jit
def fetch_step(call: Call, buffers: Buffers, item: Item, walk: Walk, step: gl.tensor, C: gl.constexpr) -> None:
    """Start a step's copies. Rows past the walk's end arrive as zeros."""
    V: gl.constexpr = C.variant
    first_row, stage = walk.begin + step * C.rows, step & (C.stages - 1)
    queries = queries_of(call, item, first_row, C.copy_layout, C)
    queries = only(queries, indices(C.rows, C.copy_layout, 0) < walk.end - first_row)
    fetch(stage_of(buffers.query, stage), call.inputs.query, queries, V.head_size, C)
    fetch(stage_of(buffers.grad_out, stage), call.backward.grad_out, queries, V.value_size, C)
    index = gl.arange(0, RECORD * C.rows, gl.BlockedLayout([1], [32], [C.warps], [0]))
    row, word = index % C.rows, index // C.rows
    records = call.scratch.records + row_number(item.slot, item.key_head, call.query_tokens, first_row, V) * RECORD
    copy_from_global(buffers.records.index(stage), records + (row * RECORD + word), row < walk.end - first_row)
    async_copy.commit_group()


@gluon.jit
def run_step(
    call: Call,
    buffers: Buffers,
    step: gl.tensor,
    grad_keys: gl.tuple,
    grad_values: gl.tuple,
    HALVES: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Triton puts in the three barriers: after the wait, after P and dS are stored, and before the next copies."""
    V: gl.constexpr = C.variant
    ALWAYS_AT_EDGE: gl.constexpr = C.halves > HALVES or V.branches
    QUERY_PANELS: gl.constexpr = C.query_panels
    # The softcap's slopes leave registers for only one half at a time.
    AT_ONCE: gl.constexpr = 1 if V.softcap else HALVES
    stage = step & (C.stages - 1)
    query, grad_out = stage_of(buffers.query, stage), stage_of(buffers.grad_out, stage)
    records = buffers.records.index(stage)
    async_copy.wait_group(C.stages - 1)

    # 1 and 2. S = Q K^T and dP = dO V^T, and from them P and dS
    for first in gl.static_range(0, HALVES, AT_ONCE):
        weigh(call, buffers, step, (query, grad_out, records), first, AT_ONCE, ALWAYS_AT_EDGE, C)

    # 3 and 4. dV += P^T dO and dK += dS^T Q, after which this stage takes a later step
    grad_values = multiply(transposed(buffers.weights[:HALVES]), grad_out, grad_values)
    grad_keys = multiply(transposed(buffers.grad_scores[:HALVES]), query, grad_keys)
    item, walk = recall(buffers)
    length = record_word(records, LENGTH, C.query_gradient_layout, C)
    bounds = find_bounds(
        length, record_word(records, DELTA, C.query_gradient_layout, C), walk.largest_key, walk.largest_value
    )
    fetch_step(call, buffers, item, walk, step + C.stages, C)

    # 5. dQ = dS K
    for first in gl.static_range(0, len(query), QUERY_PANELS):
        totals = zeros(1, min(QUERY_PANELS, len(query) - first), C.rows, C.panel, C.query_gradient_layout)
        for half in gl.static_range(HALVES):
            totals = multiply((buffers.grad_scores[half],), buffers.key[half][first : first + QUERY_PANELS], totals)
        _hand_on(call, buffers, step, totals[0], bounds, first, ALWAYS_AT_EDGE, C)
    return grad_keys, grad_values


@gluon.jit
def _hand_on(
    call: Call,
    buffers: Buffers,
    step: gl.tensor,
    panels: gl.tuple,
    bounds: gl.tensor,
    FIRST: gl.constexpr,
    ALWAYS_AT_EDGE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Add panels of `dq`, from the `FIRST` on, to the sums. Store them for the rows whose keys all lie in this tile."""
    V: gl.constexpr = C.variant
    item, walk = recall(buffers)
    first_row = walk.begin + step * C.rows
    sums = call.scratch.sums + row_number(item.slot, item.key_head, call.query_tokens, first_row, V) * V.head_size
    if ALWAYS_AT_EDGE or is_at_edge(walk, first_row, C):
        queries = queries_of(call, item, first_row, C.query_gradient_layout, C)
        here = (item.first_key <= queries.begin) & (queries.end <= item.first_key + C.keys)
        whole = only(queries, here & (queries.begin < queries.end))
        for panel in gl.static_range(len(panels)):
            place, inside = locate(call.backward.grad_query, whole, FIRST + panel, V.head_size, C)
            gl.store(place, (panels[panel] * call.inputs.scale).to(place.dtype.element_ty), inside)
        if has_sums(item.slot, C):
            _add(sums, panels, bounds, is_summed(queries, item.slot, C), FIRST, V)
    else:  # apart, because ptxas branches around each atomic that has a mask
        _add(sums, panels, bounds, gl.full_like(bounds, True, dtype=gl.int1), FIRST, V)


@gluon.jit
def _add(
    sums: gl.tensor, panels: gl.tuple, bounds: gl.tensor, summed: gl.tensor, FIRST: gl.constexpr, V: gl.constexpr
) -> None:
    SIZE: gl.constexpr = V.head_size // 2
    pairs = [to_pairs(panel, bounds) for panel in panels]
    LAYOUT: gl.constexpr = pairs[0].type.layout
    summed = gl.convert_layout(summed, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    rows = sums.to(gl.pointer_type(gl.int64)) + indices(summed.shape[0], LAYOUT, 0) * SIZE
    for panel in gl.static_range(len(panels)):
        columns, wanted = columns_of(summed, FIRST + panel, pairs[0].shape[1], SIZE)
        gl.atomic_add(rows[:, None] + columns[None, :], pairs[panel], wanted, "relaxed")
