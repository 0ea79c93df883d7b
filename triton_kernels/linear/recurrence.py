"""The recurrence over one chunk, as matrix products. docs/linear.md derives them and names their letters.

States, values and their gradients are transposed here, with a value column in each row.

Every decay is the exponential of a sum of log decays over a span of tokens. None is a difference of two running sums,
which would lose a small decay after a large one, and would be NaN after -inf.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from packattn.triton_kernels.linear.tiles import CHUNK, Chunk, Inputs, Round, load_gate

LEVELS = tl.constexpr(CHUNK.value.bit_length() - 1)
# Stands in for -inf, which cannot be multiplied by a mask's zeros. It makes a span's decay 0 in float32 even if each
# other token of the chunk has a log decay of 88, the most that does not overflow.
LEAST_LOG_DECAY = tl.constexpr(-4096.0)


class Decays(NamedTuple):
    """Each is a number for each token, or for each token and channel."""

    from_start: tl.tensor
    """What is left of the entering state at each token."""
    to_end: tl.tensor
    """What is left of each token at the chunk's end."""
    whole: tl.tensor
    """What is left of the entering state at the chunk's end: one number, or a row of them."""


@triton.jit
def grid() -> tuple[tl.tensor, tl.tensor]:
    """The rows and the columns of a chunk's square."""
    return tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """A product whose operands are rounded to the inputs' dtype, which `b` has."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee" if b.dtype == tl.float32 else None)


@triton.jit
def fine_dot(a: tl.tensor, b: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A product of float32 operands. Beside 16-bit inputs it is three products of halves, which keep 16 bits."""
    return tl.dot(a, b, input_precision="ieee" if V.element_bytes == 4 else "bf16x3")


# Decays


@triton.jit
def load_logs(
    inputs: Inputs, round: Round, chunk: Chunk, head: tl.tensor, channels: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    logs = load_gate(inputs.log_decay, round, chunk, head, channels if V.by_channel else None, V)
    return tl.maximum(logs, LEAST_LOG_DECAY, tl.PropagateNan.ALL)


@triton.jit
def load_beta(inputs: Inputs, round: Round, chunk: Chunk, head: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Without the delta rule, a key is written whole."""
    return load_gate(inputs.beta, round, chunk, head, None, V) if V.delta else tl.full([CHUNK], 1.0, tl.float32)


@triton.jit
def sum_spans(spans: tl.tensor, terms: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """For each row of a mask, the sum of the terms that it selects."""
    if len(terms.shape) == 1:
        return tl.sum(tl.where(spans, terms[None, :], 0.0), 1)
    else:
        return fine_dot(spans.to(tl.float32), terms, V)


@triton.jit
def decay_over(spans: tl.tensor, logs: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Beside 16-bit inputs each term is two float16 parts. With one, terms of both signs would leave a large error."""
    if len(logs.shape) == 2 and V.element_bytes == 2:
        ones, rounded = spans.to(tl.float16), logs.to(tl.float16)
        return tl.exp(tl.dot(ones, (logs - rounded).to(tl.float16), tl.dot(ones, rounded)))
    else:
        return tl.exp(sum_spans(spans, logs, V))


@triton.jit
def find_decays(logs: tl.tensor, V: tl.constexpr) -> Decays:
    row, column = grid()
    whole = tl.exp(tl.sum(logs, 0, keep_dims=V.by_channel))
    return Decays(decay_over(column <= row, logs, V), decay_over(column > row, logs, V), whole)


@triton.jit
def pair_decays(logs: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`D`: with one decay a token, what is left of each column's token at each row's. Zero above the diagonal."""
    row, column = grid()
    return tl.where(column <= row, decay_over(column <= row, tl.where(row > column, logs[:, None], 0.0), V), 0.0)


@triton.jit
def pairs_at(level: tl.tensor) -> tl.tensor:
    """The pairs whose later token is in the upper half of a block of `2 << level`, and whose earlier is in the lower.

    Each pair below the diagonal is at one level.
    """
    row, column = grid()
    return ((row ^ column) >> level == 1) & (row > column)


@triton.jit
def decay_to_middle(logs: tl.tensor, level: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """With a decay by channel, the decay between each token and the middle of its block of `2 << level`.

    The decay of a pair at that level is the product of its two tokens' own, and neither is a quotient.
    """
    row, column = grid()
    upper = (row >> level) & 1 == 1
    return decay_over(((row ^ column) >> level == 0) & (upper == (column <= row)), logs, V)


@triton.jit
def by_token(numbers: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A number for each token, shaped to multiply its decays."""
    return numbers[:, None] if V.by_channel else numbers


# States


@triton.jit
def read(state: tl.tensor, keys: tl.tensor, decay: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """What each decayed key or query finds in a state: `[COLUMNS, CHUNK]`."""
    if V.by_channel:
        return dot(state, (keys * decay).to(keys.dtype).T)
    else:
        return dot(state, keys.T) * decay[None, :]


@triton.jit
def write(state: tl.tensor, keys: tl.tensor, decay: tl.tensor, values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Add each value to a state, under its decayed key or query."""
    if V.by_channel:
        return dot(values, (keys * decay).to(keys.dtype), state)
    else:
        return dot(values * decay[None, :], keys, state)


# The delta rule


@triton.jit
def invert(overlaps: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus what lies below the diagonal, by merging diagonal blocks two at a time.

    A series in the matrix's powers would take fewer products, but with repeated keys its terms reach 1e12.
    """
    row, column = grid()
    inverse = tl.where(pairs_at(0), -overlaps, (row == column).to(tl.float32))
    for level in range(1, LEVELS):
        inverse -= fine_dot(fine_dot(inverse, tl.where(pairs_at(level), overlaps, 0.0), V), inverse, V)
    return inverse


@triton.jit
def solve(values: tl.tensor, inverse: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Take from each value what the tokens that the inverse spans have written for its key.

    With repeated keys the terms cancel, so this is a fine product.
    """
    return fine_dot(values.to(tl.float32), inverse, V)
