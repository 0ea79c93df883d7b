"""What the tickets of a tuned backward stand for.

They run over documents, then *sections* of key heads, then key tiles and their pieces, and last the heads of a section.
So whatever an item waits for has a lower ticket. Where `pieces` is None, each key tile is one piece.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from packattn.triton_kernels.pieces.rule import (
    COUNT,
    DOCUMENT_PIECES,
    DOCUMENT_ROW,
    KEY_TILE,
    LENGTH,
    NUMBER,
    SLOT,
    WORDS,
    Pieces,
)
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, load_slot, slots_over

LONGEST_STEP = tl.constexpr(64)
"""A piece's length is a multiple of this many rows."""


class Piece(NamedTuple):
    key_head: tl.tensor
    key_tile: tl.tensor
    """Counted from the document's first. It may lie past the document's keys, and is then no work."""
    number: tl.tensor
    count: tl.tensor
    """The pieces of this key tile."""
    length: tl.tensor
    row: tl.tensor
    """Its row of the table, or 0 if it is the whole tile."""


@triton.jit
def first_tuned_slot(slots: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Documents with holes come first, and take the portable kernels."""
    return tl.load(slots) if V.holes else 0


@triton.jit
def row_of(pieces: Pieces, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return pieces.table + tl.cast(row, tl.int64) * (WORDS + V.key_heads)


@triton.jit
def count_pieces(pieces: Pieces, slots: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Each has a ticket for every key head."""
    V: tl.constexpr = S.variant
    if pieces is None:
        return (slots_over(slots, S.short) - first_tuned_slot(slots, V)) * (SLOT_TOKENS // S.keys)
    else:
        return tl.load(pieces.table)


@triton.jit
def find_piece(
    pieces: Pieces,
    slots: tl.tensor,
    ticket: tl.tensor,
    SECTION_HEADS: tl.constexpr,
    SECTION_SLOTS: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """A ticket's slot and piece. A section has `SECTION_HEADS` heads, or more if they have `SECTION_SLOTS` in all."""
    V: tl.constexpr = S.variant
    SLOT_TILES: tl.constexpr = SLOT_TOKENS // S.keys
    if pieces is None:
        first_slot = first_tuned_slot(slots, V)
        slot = load_slot(slots, first_slot + ticket // (SLOT_TILES * V.key_heads))
        before, count = (slot.first_slot - first_slot) * SLOT_TILES, slot.slot_count * SLOT_TILES
    else:
        words = row_of(pieces, 1 + ticket // V.key_heads, V)
        slot = load_slot(slots, tl.load(words + SLOT))
        before, count = tl.load(words + DOCUMENT_ROW) - 1, tl.load(words + DOCUMENT_PIECES)
    index = (ticket - before.to(ticket.dtype) * V.key_heads).to(tl.int32)
    section = tl.minimum(tl.maximum(SECTION_SLOTS // slot.slot_count, SECTION_HEADS), V.key_heads)
    first_head = index // (section * count) * section
    index, width = index - first_head * count, tl.minimum(section, V.key_heads - first_head)
    key_head, place = first_head + index % width, index // width
    if pieces is None:
        return slot, Piece(key_head, place, 0, 1, 0, 0)
    else:
        row = 1 + before + place
        words = row_of(pieces, row, V)
        key_tile, number, siblings, length = [tl.load(words + word) for word in (KEY_TILE, NUMBER, COUNT, LENGTH)]
        return slot, Piece(key_head, key_tile, number, siblings, length, tl.where(siblings > 1, row, 0))


@triton.jit
def steps_of(piece: Piece, steps: tl.tensor, ROWS: tl.constexpr) -> tuple:
    """The span of a piece among its tile's steps of `ROWS` rows, which are counted back from the tile's last query.

    Causal tiles all end at the same query. So their pieces cover the same rows at the same time, and share them in the
    L2. The first piece has the odd length, so that the last, which waits for it, is not the shorter.
    """
    tl.static_assert(LONGEST_STEP % ROWS == 0, "a piece must be whole steps")
    length = piece.length // ROWS
    begin = tl.minimum((piece.count - 1 - piece.number) * length, steps)
    return begin, tl.where(piece.number == 0, steps, tl.minimum(begin + length, steps))
