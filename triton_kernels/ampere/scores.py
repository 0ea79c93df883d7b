"""The first two products of a step, and the weights and `dS` that come of them. Scores are rows by keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.ampere.item import (
    Buffers,
    Call,
    Item,
    is_at_edge,
    keys_of,
    queries_of,
    recall,
    record_word,
)
from packattn.triton_kernels.ampere.panels import (
    multiply,
    transposed,
    zeros,
)
from packattn.triton_kernels.ampere.sums import (
    DELTA,
    LSE,
)
from packattn.triton_kernels.huge_scores import LARGEST_SCALED_LSE, load_normalisers
from packattn.triton_kernels.tiles import row_offsets
from packattn.triton_kernels.weights import (
    LOG2E,
    NEVER,
    drop,
    exponent,
    less_alibi,
    load_alibi,
    score,
    survivors,
    visible,
)


@gluon.jit
def weigh(
    call: Call,
    buffers: Buffers,
    step: gl.tensor,
    staged: gl.tuple,
    FIRST: gl.constexpr,
    HALVES: gl.constexpr,
    ALWAYS_AT_EDGE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Leave P and dS in shared memory, for some halves from the `FIRST` on."""
    V: gl.constexpr = C.variant
    query, grad_out, records = staged
    item, walk = recall(buffers)
    inputs, first_row = call.inputs, walk.begin + step * C.rows
    large = gl.max((gl.abs(record_word(records, LSE, C.lane_layout, C)) > LARGEST_SCALED_LSE).to(gl.int32), 0) > 0
    products, lse = (
        _by_keys(query, buffers.key, FIRST, HALVES, C),
        record_word(records, LSE, C.score_layout, C),
    )
    if ALWAYS_AT_EDGE or V.softcap or V.alibi:
        exponents, slopes = _careful_exponents(call, item, first_row, products, lse, large, FIRST, C)
    elif is_at_edge(walk, first_row, C) | large:
        exponents, _ = _careful_exponents(call, item, first_row, products, lse, large, FIRST, C)
    else:
        exponents = [gl.fma(each, inputs.scale * LOG2E, (lse * -LOG2E)[:, None]) for each in products]

    grad_weights = _by_keys(grad_out, buffers.value, FIRST, HALVES, C)
    queries, delta = (
        queries_of(call, item, first_row, C.score_layout, C),
        record_word(records, DELTA, C.score_layout, C),
    )
    for half in gl.static_range(HALVES):
        weights = gl.exp2(exponents[half])
        kept = survivors(inputs, queries, keys_of(call, item, FIRST + half, C.score_layout, 1, C), V, False)
        grad_scores = weights * (drop(inputs, grad_weights[half], kept, V) - delta[:, None])
        if V.softcap:
            grad_scores *= slopes[half]
        buffers.weights[FIRST + half].store(drop(inputs, weights, kept, V).to(query[0].dtype))
        buffers.grad_scores[FIRST + half].store(grad_scores.to(query[0].dtype))


@gluon.jit
def _by_keys(tile: gl.tuple, both: gl.tuple, FIRST: gl.constexpr, HALVES: gl.constexpr, C: gl.constexpr) -> gl.tuple:
    """A tile of rows times the transposes of some halves of the keys or the values."""
    # Sliced here: Triton tells a function's forms apart by their flattened arguments, and the slices can flatten alike.
    halves = both[FIRST : FIRST + HALVES]
    totals = zeros(1, HALVES, C.rows, C.half, C.score_layout)
    for panel in gl.static_range(len(tile)):
        totals = multiply((tile[panel],), transposed([half[panel] for half in halves]), totals)
    return totals[0]


@gluon.jit
def _careful_exponents(
    call: Call,
    item: Item,
    first_row: gl.tensor,
    products: gl.tuple,
    lse: gl.tensor,
    large: gl.tensor,
    FIRST: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The base-2 logarithms of the weights, with the mask and every option, and the softcap's slopes."""
    V: gl.constexpr = C.variant
    inputs, queries = call.inputs, queries_of(call, item, first_row, C.score_layout, C)
    corrections = gl.zeros_like(lse)
    if large:
        normalisers = call.backward.normalisers + row_offsets(queries, call.query_tokens, V)
        lse, corrections = load_normalisers(normalisers, queries.real)
    alibi = load_alibi(inputs, call.query_tokens, item.slot, queries, V)
    exponents: gl.tuple = ()
    slopes: gl.tuple = ()
    for half in gl.static_range(len(products)):
        keys = keys_of(call, item, FIRST + half, C.score_layout, 1, C)
        scores, slope = score(products[half], inputs.scale, inputs.softcap, V)
        shifted = less_alibi(scores, alibi, keys, V, False) - lse[:, None]
        exponents += (gl.where(visible(queries, keys, V), exponent(shifted, corrections[:, None]), NEVER),)
        slopes += (slope,)
    return exponents, slopes
