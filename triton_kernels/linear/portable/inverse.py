"""The delta rule's `T`: the inverse of the identity plus what lies below a square's diagonal.

Diagonal blocks are merged two at a time. A series in the matrix's powers would take fewer products, but with repeated
keys its terms reach 1e12. The terms of these products cancel too, so all are fine ones.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.linear.chunks import Chunk
from packattn.triton_kernels.linear.decays import count_levels, grid, pairs_at
from packattn.triton_kernels.linear.products import fine_dot, terms_of

# The blocks that a warp inverts alone.
BLOCK_LEVELS = tl.constexpr(4)
BLOCK = tl.constexpr(1 << BLOCK_LEVELS.value)


@triton.jit
def _merge(inverse: tl.tensor, overlaps: tl.tensor, level: tl.tensor, V: tl.constexpr) -> tl.tensor:
    row, column = grid(overlaps.shape[1])
    terms, between = terms_of(inverse, V), tl.where(pairs_at(level, row, column), overlaps, 0.0)
    return inverse - fine_dot(terms_of(fine_dot(terms, terms_of(between, V)), V), terms)


@triton.jit
def invert(overlaps: tl.tensor, chunk: Chunk, V: tl.constexpr) -> tl.tuple:
    """Returns the terms of a fine product."""
    COUNT: tl.constexpr = V.chunk // BLOCK
    row, column = grid(V.chunk)
    on_diagonal = row // BLOCK == column // BLOCK
    blocks = tl.sum(tl.where(on_diagonal, overlaps, 0.0).reshape(COUNT, BLOCK, COUNT, BLOCK), 2)
    row, column = grid(BLOCK)
    inverses = tl.where(pairs_at(0, row, column), -blocks, (row == column).to(tl.float32))
    for level in tl.static_range(1, BLOCK_LEVELS):
        inverses = _merge(inverses, blocks, level, V)

    spread = inverses[:, :, None, :].broadcast_to(COUNT, BLOCK, COUNT, BLOCK).reshape(V.chunk, V.chunk)
    inverse = tl.where(on_diagonal, spread, 0.0)
    for level in range(BLOCK_LEVELS, count_levels(chunk, BLOCK_LEVELS, V)):
        inverse = _merge(inverse, overlaps, level, V)
    return terms_of(inverse, V)


@triton.jit
def solve(values: tl.tensor, inverse: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """Take from each transposed value what the tokens that the inverse spans have written for its key."""
    return fine_dot(terms_of(values, V), inverse)
