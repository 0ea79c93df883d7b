"""Sums the `dk` and `dv` of a key tile's pieces, in Gluon.

Each piece but the last leaves its sums in global memory. The last keeps its own in registers, waits for the others,
whose tickets are lower, and adds theirs in the order of their numbers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from packattn.triton_kernels.compat.gluon import barrier
from packattn.triton_kernels.fragments import fragment_addresses, load_fragments, store_fragments
from packattn.triton_kernels.pieces.rule import COUNT, FIRST_SUM, NUMBER, WORDS, Pieces
from packattn.triton_kernels.pieces.tickets import row_of


@gluon.jit
def _addresses(sums: gl.tensor, tiles: gl.tuple, INDEX: gl.constexpr) -> gl.tensor:
    """Where one of the tiles lies, if they follow each other from `sums`."""
    for earlier in gl.static_range(INDEX):
        sums += tiles[earlier].numel
    LAYOUT: gl.constexpr = tiles[INDEX].type.layout
    return fragment_addresses(sums, tiles[INDEX].shape[0], tiles[INDEX].shape[1], LAYOUT)


@gluon.jit
def join_pieces(
    pieces: Pieces,
    row: gl.tensor,
    key_head: gl.tensor,
    tiles: gl.tuple,
    START: gl.constexpr,
    WRITERS: gl.constexpr,
    S: gl.constexpr,
) -> gl.tuple:
    """Whether this piece is to store its key tile's gradients, and if so those.

    `WRITERS` groups of warps in a block each call this with their own `tiles`, which lie from `START` in a partial sum.
    """
    V: gl.constexpr = S.variant
    FLOATS: gl.constexpr = S.keys * S.width
    is_last = row == 0
    if row != 0:
        number, count, first = [gl.load(row_of(pieces, row, V) + word) for word in (NUMBER, COUNT, FIRST_SUM)]
        arrivals = row_of(pieces, row + count - 1 - number, V) + WORDS + key_head
        sums = pieces.sums + (first * V.key_heads + key_head).to(gl.int64) * FLOATS + START
        is_last = number == count - 1
        if is_last:
            while gl.atomic_add(arrivals, 0, sem="acquire", scope="gpu") != WRITERS * number:
                pass
            barrier()
        else:
            for index in gl.static_range(len(tiles)):
                store_fragments(
                    _addresses(sums + number.to(gl.int64) * (V.key_heads * FLOATS), tiles, index), tiles[index]
                )
            barrier()
            gl.atomic_add(arrivals, 1, sem="release", scope="gpu")
        for _ in range(gl.where(is_last, number, 0)):
            added: gl.tuple = ()
            for index in gl.static_range(len(tiles)):
                added += (tiles[index] + load_fragments(_addresses(sums, tiles, index)),)
            tiles = added
            sums += V.key_heads * FLOATS
    return is_last, tiles
