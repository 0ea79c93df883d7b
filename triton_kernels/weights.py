"""From products of queries and keys to attention weights: the scale, softcap, ALiBi, mask, softmax and dropout.

The kernels are compiled without fused multiply-adds, so a score is rounded the same way wherever it is formed, and
the largest in a row cancels exactly against the row's lse.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.plan.slots import Slot
from packattn.triton_kernels.tiles import Inputs, Rows, row_offsets

LOG2E = tl.constexpr(1.4426950408889634)
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def _tanh(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    result = 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2E)) + 1.0)
    square = x * x
    # That form cancels near zero. There Lambert's fraction is exact to fp32, and two terms of Taylor to 16 bits.
    if V.element_bytes == 4:
        near = x * (945.0 + square * (105.0 + square)) / (945.0 + square * (420.0 + square * 15.0))
        return tl.where(square < 1.0, near, result)
    else:
        return tl.where(square < 0.01, tl.fma(square * (-1 / 3), x, x), result)


@triton.jit
def score(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and their derivative by the scaled products."""
    if V.softcap:
        capped = _tanh(products * (scale / softcap), V)
        return capped * softcap, 1.0 - capped * capped
    else:
        return products * scale, 1.0


@triton.jit
def load_alibi(inputs: Inputs, tokens: tl.tensor, slot: Slot, queries: Rows, V: tl.constexpr) -> tuple:
    """Each row's slope, and the position of its key at distance 0: the last query is aligned with the last key."""
    if V.alibi:
        slopes = tl.load(inputs.alibi_slopes + row_offsets(queries, tokens, V), queries.real, 0.0)
        return slopes, queries.tokens + (slot.key_end - slot.query_end)
    else:
        return 0.0, 0


@triton.jit
def less_alibi(scores: tl.tensor, alibi: tl.tuple, keys: Rows, V: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    """Apply ALiBi to the scores of queries against keys, or of keys against queries."""
    if V.alibi:
        QUERY_AXIS: tl.constexpr = 1 if BY_KEY else 0
        slopes, diagonals = tl.expand_dims(alibi[0], 1 - QUERY_AXIS), tl.expand_dims(alibi[1], 1 - QUERY_AXIS)
        distances = tl.abs(diagonals - tl.expand_dims(keys.tokens, QUERY_AXIS))
        scores = tl.fma(-slopes, distances.to(tl.float32), scores)
    return scores


@triton.jit
def exponent(shifted: tl.tensor, corrections: tl.tensor) -> tl.tensor:
    """The weights' base-2 logarithms, from `score - lse`. The bound is for a score that the forward rounded lower."""
    return tl.minimum(tl.fma(shifted, LOG2E, corrections), 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def within(rows: Rows, others: Rows) -> tl.tensor:
    return (rows.begin[:, None] <= others.tokens[None, :]) & (others.tokens[None, :] < rows.end[:, None])


@triton.jit
def visible(rows: Rows, columns: Rows, V: tl.constexpr) -> tl.tensor:
    """The mask of queries against keys, or of keys against queries. In a regular document one side's spans suffice."""
    mask = within(rows, columns)
    if V.branches or V.holes:
        mask &= (columns.begin[None, :] <= rows.tokens[:, None]) & (rows.tokens[:, None] < columns.end[None, :])
    return mask


@triton.jit
def start_softmax(sinks: tl.tensor, queries: Rows) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest score and sum of weights before any key: those of its sink."""
    largest = (queries.heads.to(tl.float32) + NEVER) if sinks is None else tl.load(sinks + queries.heads)
    return largest, tl.where(largest == NEVER, 0.0, 1.0)


@triton.jit
def extend_softmax(scores: tl.tensor, mask: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tuple:
    """Take in more keys. Returns their unnormalised weights, the factor for earlier ones, and the new row state."""
    scores = tl.where(mask, scores, NEVER)
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    origin = tl.where(new_largest == NEVER, 0.0, new_largest)
    weights, decay = exp(scores - origin[:, None]), exp(largest - origin)
    return weights, decay, new_largest, total * decay + tl.sum(weights, 1)


@triton.jit
def inverse(total: tl.tensor) -> tl.tensor:
    return 1.0 / tl.where(total == 0.0, 1.0, total)


@triton.jit
def softmax(scores: tl.tensor, mask: tl.tensor, sinks: tl.tensor, queries: Rows) -> tl.tensor:
    """The weights of rows whose keys are all here."""
    largest, total = start_softmax(sinks, queries)
    weights, _, _, total = extend_softmax(scores, mask, largest, total)
    return weights * inverse(total)[:, None]


@triton.jit
def finish_delta(
    sums: tl.tensor, queries: Rows, offsets: tl.tensor, grad_lse: tl.tensor, saved: tl.tensor
) -> tl.tensor:
    """Delta from each row's sum of `P * dP`. Either pointer may be None."""
    delta = tl.where(queries.begin < queries.end, sums, 0.0)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + offsets, queries.real, 0.0)
    if saved is not None:
        tl.store(saved + offsets, delta, queries.real)
    return delta


def dropout_constants(chance: float) -> tuple[float, float]:
    """Dropout's threshold, and the gain of the weights that it keeps. As floats, on which Triton never specialises."""
    return float(int(chance * 2**24)), 1 / (1 - chance)


@triton.jit
def _start_mix(bits: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.uint32)
    return bits ^ bits >> 16


@triton.jit
def _finish_mix(bits: tl.tensor) -> tl.tensor:
    bits *= 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    return _finish_mix(_start_mix(bits))


@triton.jit
def query_bits(seed: tl.tensor, batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A query's part of dropout's hash. The last mix's first step distributes over xor, so each part takes it here."""
    return _start_mix(_mix(_mix(seed + batch * V.heads + heads) + tokens.to(tl.uint32)))


@triton.jit
def key_bits(seed: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return _start_mix(_mix((seed >> 32) + tokens))


@triton.jit
def survives(by_query: tl.tensor, by_key: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Whether dropout keeps a weight. The two parts broadcast, and `threshold` is `floor(dropout_p * 2^24)`."""
    return _finish_mix(by_query ^ by_key) >= tl.cast(threshold, tl.uint32) << 8


@triton.jit
def survivors(inputs: Inputs, queries: Rows, keys: Rows, V: tl.constexpr, BY_KEY: tl.constexpr) -> tl.tensor:
    """Which weights dropout keeps, as queries against keys, or as keys against queries."""
    if V.dropout:
        QUERY_AXIS: tl.constexpr = 1 if BY_KEY else 0
        seed = tl.load(inputs.seed)
        by_query = tl.expand_dims(query_bits(seed, queries.batch, queries.heads, queries.tokens, V), 1 - QUERY_AXIS)
        return survives(by_query, tl.expand_dims(key_bits(seed, keys.tokens), QUERY_AXIS), inputs.dropout_threshold)
    else:
        return True


@triton.jit
def drop(inputs: Inputs, values: tl.tensor, kept: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.dropout:
        values = tl.where(kept, values * inputs.dropout_gain, 0.0)
    return values
