"""Lists the pieces of every key tile, in one program of the delta pass.

A tile's number of pieces follows from the head shape and its own document's spans. So do the bits of its gradients.
"""

import triton
import triton.language as tl

from packattn.triton_kernels.pieces.rule import BUDGET_KEYS, FEW_TILES, WORDS, Pieces
from packattn.triton_kernels.pieces.tickets import LONGEST_STEP, first_tuned_slot, row_of
from packattn.triton_kernels.plan.slots import SLOT_TOKENS, Slot, load_slot, load_spans, reach_of, slots_over

BLOCK = tl.constexpr(256)
# A partial sum costs about what 128 rows of a walk do, so a walk of up to this many rows stays whole.
LONGEST_WHOLE = tl.constexpr(2048)
# Other tiles wait for a tree's prefix, so that is worth cutting finer.
SHORTEST_IN_TREE = tl.constexpr(768)
# A rest of up to this many rows joins its neighbour. A longer one would make that piece outlast all the others.
LONGEST_REST = tl.constexpr(192)
# A tile's last piece reads the others' sums one after another.
MOST_PIECES = tl.constexpr(32)

# For each key tile, `totals` holds these of all the tiles before it.
ROWS, PIECES = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def _total(pieces: Pieces, tiles: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return pieces.totals + 2 * tl.cast(tiles, tl.int64) + WHICH


@triton.jit
def _accumulate(
    pieces: Pieces, tiles: tl.tensor, real: tl.tensor, values: tl.tensor, before: tl.tensor, WHICH: tl.constexpr
) -> tl.tensor:
    values = tl.where(real, values, 0).to(before.dtype)
    tl.store(_total(pieces, tiles + 1, WHICH), before + tl.cumsum(values, 0), real)
    return before + tl.sum(values)


@triton.jit
def _read_block(slots: tl.tensor, start: tl.tensor, end: tl.tensor, TILES: tl.constexpr, S: tl.constexpr) -> tuple:
    """Some key tiles, whether each exists, their slots, and their places in their documents."""
    SLOT_TILES: tl.constexpr = SLOT_TOKENS // S.keys
    tiles = tl.minimum(start + tl.arange(0, TILES), end - 1)
    slot = load_slot(slots, tiles // SLOT_TILES)
    return tiles, start + tl.arange(0, TILES) < end, slot, tiles - slot.first_slot * SLOT_TILES


@triton.jit
def _read_totals(pieces: Pieces, tiles: tl.tensor, slot: Slot, WHICH: tl.constexpr, S: tl.constexpr) -> tuple:
    """The total before each tile and its own count, and the same for its document."""
    SLOT_TILES: tl.constexpr = SLOT_TOKENS // S.keys
    places = tiles, tiles + 1, slot.first_slot * SLOT_TILES, (slot.first_slot + slot.slot_count) * SLOT_TILES
    totals = [tl.load(_total(pieces, place, WHICH), volatile=True) for place in places]
    return totals[0], totals[1] - totals[0], totals[2], totals[3] - totals[2]


@triton.jit
def _cut(pieces: Pieces, slots: tl.tensor, tiles: tl.tensor, slot: Slot, S: tl.constexpr) -> tuple:
    """How many pieces each tile has, and their length in rows."""
    totals = _read_totals(pieces, tiles, slot, ROWS, S)
    rows, all_rows, is_tree = totals[1].to(tl.int32), totals[3], slot.first_slot < tl.load(slots)
    tokens = tl.minimum(slot.query_end - slot.query_begin, slot.key_end - slot.key_begin)
    sums = tokens.to(tl.int64) * tl.where(is_tree, S.tree_budget, S.budget) // BUDGET_KEYS
    # A tile has at most `rows / length` partial sums, so the document has at most `sums`.
    length = tl.minimum(all_rows // (tl.minimum(sums, S.most_sums) + 1) + 1, rows).to(tl.int32)
    if S.tapers:
        # A causal document's first tile is twice the mean, and has as many pieces either way.
        all_tiles = tl.maximum(tl.cdiv(slot.key_end - slot.key_begin, S.keys), 1)
        count = tl.minimum(sums // all_tiles, tl.maximum(2 * S.most_sums - 1, 0) // all_tiles).to(tl.int32) + 1
        # A document too small to fill a card lasts as long as its longest piece, which tapering would double.
        length = tl.where(is_tree | (sums < S.most_sums), length, tl.cdiv(rows, count))
    length = tl.maximum(tl.maximum(length, rows // MOST_PIECES), tl.where(is_tree, SHORTEST_IN_TREE, LONGEST_WHOLE))
    length = tl.cdiv(length, LONGEST_STEP) * LONGEST_STEP
    return tl.where(rows > LONGEST_WHOLE, tl.maximum((rows - LONGEST_REST - 1) // length + 1, 1), 1), length


@triton.jit
def _write_rows(
    pieces: Pieces,
    slots: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    sums: tl.tensor,
    FEW: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """List the pieces of a block of tiles. `sums` counts the partial sums before it, and the result adds its own."""
    V: tl.constexpr = S.variant
    SLOT_TILES: tl.constexpr = SLOT_TOKENS // S.keys
    tiles, real, slot, key_tiles = _read_block(slots, start, end, FEW_TILES if FEW else BLOCK, S)
    before, counts, document_before, document_counts = [
        total.to(tl.int32) for total in _read_totals(pieces, tiles, slot, PIECES, S)
    ]
    counts, length = tl.where(real, counts, 0), _cut(pieces, slots, tiles, slot, S)[1]
    if FEW:
        # A long walk that started last would outlast all the others. So these go by the tiles that their documents have
        # left, which keeps each document's order. The tickets then treat each tile as a document.
        ranks = tl.arange(0, FEW_TILES) - (slot.slot_count * SLOT_TILES - key_tiles) * FEW_TILES
        before = tl.sum(tl.where(ranks[None, :] < ranks[:, None], counts[None, :], 0), 1)
        document_before, document_counts = before, counts
    own_sums = tl.maximum(counts - 1, 0)
    first_sums = sums + tl.cumsum(own_sums, 0) - own_sums
    for number in range(tl.max(counts)):
        words = tiles // SLOT_TILES, 1 + document_before, document_counts, key_tiles, number, counts, first_sums, length
        for word in tl.static_range(WORDS):
            tl.store(row_of(pieces, 1 + before + number, V) + word, words[word], number < counts)
    return sums + tl.sum(own_sums)


@triton.jit
def list_pieces(pieces: Pieces, slots: tl.tensor, key_spans: tl.tensor, key_tokens: tl.tensor, S: tl.constexpr) -> None:
    V: tl.constexpr = S.variant
    SLOT_TILES: tl.constexpr = SLOT_TOKENS // S.keys
    begin, end = first_tuned_slot(slots, V) * SLOT_TILES, slots_over(slots, S.short) * SLOT_TILES
    tl.store(_total(pieces, begin, ROWS) + tl.arange(0, 2), 0)

    # 1. The rows of each tile's walk
    all_rows = tl.zeros([], tl.int64)
    for start in range(begin, end, BLOCK):
        tiles, real, slot, key_tiles = _read_block(slots, start, end, BLOCK, S)
        first_key = slot.key_begin + key_tiles * S.keys
        has_keys, last_key = first_key < slot.key_end, tl.minimum(first_key + S.keys, slot.key_end) - 1
        first = load_spans(key_spans, slot.batch, key_tokens, first_key, has_keys)[0]
        if V.branches:
            last = tl.load(reach_of(slots, tiles // SLOT_TILES), has_keys, 0)
        else:
            last = load_spans(key_spans, slot.batch, key_tokens, last_key, has_keys)[1]
        all_rows = _accumulate(pieces, tiles, real, tl.maximum(last - first, 0) * V.group, all_rows, ROWS)
    tl.debug_barrier()

    # 2. Its pieces
    listed = tl.zeros([], tl.int32)
    for start in range(begin, end, BLOCK):
        tiles, real, slot, key_tiles = _read_block(slots, start, end, BLOCK, S)
        counts = _cut(pieces, slots, tiles, slot, S)[0]
        has_keys = slot.key_begin + key_tiles * S.keys < slot.key_end
        listed = _accumulate(pieces, tiles, real, tl.where(has_keys, counts, 0), listed, PIECES)
    tl.store(pieces.table, listed)
    words = listed.to(tl.int64) * (WORDS + V.key_heads)
    for cleared in range(0, words, BLOCK):
        offsets = cleared + tl.arange(0, BLOCK)
        tl.store(row_of(pieces, 1, V) + offsets, 0, offsets < words)
    tl.debug_barrier()

    # 3. Their rows of the table
    sums = tl.zeros([], tl.int32)
    if end - begin > S.few_tiles:
        for start in range(begin, end, BLOCK):
            sums = _write_rows(pieces, slots, start, end, sums, False, S)
    elif begin < end:
        _write_rows(pieces, slots, begin, end, sums, True, S)
