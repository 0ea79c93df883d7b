"""The GPU planner. In one launch, one program for each class lists its slots, and the others write the spans."""

import triton
import triton.language as tl
from torch import Tensor

from packattn.plan import Documents
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.plan.slots import (
    CLASSES,
    SLOT_TOKENS,
    SLOT_WORDS,
    class_of,
)

DOCUMENT_BLOCK = tl.constexpr(1024)
TOKEN_BLOCK = tl.constexpr(256)
OPTIONS = {"num_warps": 8, "sanitize_overflow": False, "enable_fp_fusion": False}


@triton.jit
def _bounds(offsets: tl.tensor, index: tl.tensor, count: tl.tensor, tokens: tl.tensor, TAIL: tl.constexpr) -> tuple:
    """The span of a document. Document `count + TAIL` holds the tokens past the last offset."""
    begin = tl.where(index > count + TAIL, tokens, tl.load(offsets + tl.minimum(index, count)))
    end = tl.where(index >= count + TAIL, tokens, tl.load(offsets + tl.minimum(index + 1, count)))
    return begin, end


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def _read_documents(table: tl.tuple, start: tl.tensor, tree_begin: tl.tensor) -> tuple:
    """A block of documents, counted over all rows: the words of their slots, their slot counts and their classes.

    With `parents`, a tree's last segment stands for the whole tree, and its others are empty. `tree_begin` is where the
    latest tree began, and is handed from each block to the next.
    """
    query_offsets, key_offsets, irregular, parents, count, batch, query_tokens, key_tokens = table
    flat = start + tl.arange(0, DOCUMENT_BLOCK)
    exists = flat < batch * (count + 2)
    row, index = tl.minimum(flat // (count + 2), batch - 1), flat % (count + 2)
    query_begin, query_end = _bounds(query_offsets + row * (count + 1), index, count, query_tokens, 0)
    key_begin, key_end = _bounds(key_offsets + row * (count + 1), index, count, key_tokens, 1)
    tl.device_assert(
        (query_begin <= query_end) & (query_end <= query_tokens) & ((index > 0) | (query_begin == 0)),
        "packattn: cu_seqlens must start at 0, not decrease, and not pass the number of tokens",
    )
    tl.device_assert(
        (key_begin <= key_end) & (key_end <= key_tokens) & ((index > 0) | (key_begin == 0)),
        "packattn: cu_seqlens_k (or else cu_seqlens) must start at 0, not decrease, and not pass the number of tokens",
    )
    if parents is not None:
        is_segment = flat < count
        is_root = tl.load(parents + flat, is_segment, 0) < 0
        begins = tl.associative_scan(tl.where(is_root, query_begin, tree_begin).to(tl.int32), 0, _larger)
        tree_begin = tl.max(begins)
        query_begin, key_begin = tl.where(is_segment, begins, query_begin), tl.where(is_segment, begins, key_begin)
        exists &= tl.load(parents + flat + 1, flat + 1 < count, -1) < 0
    size = tl.where(exists, tl.maximum(query_end - query_begin, key_end - key_begin), 0).to(tl.int32)
    size_class = class_of(size)
    if irregular is not None:
        size_class = tl.where(tl.load(irregular + row * count + index, index < count, False), 0, size_class)
    if parents is not None:
        size_class = tl.where(is_segment & ~is_root, 0, size_class)
    return (query_begin, query_end, key_begin, key_end, row), tl.cdiv(size, SLOT_TOKENS), size_class, tree_begin


@triton.jit
def list_slots(table: tl.tuple, documents: tl.tensor, slots: tl.tensor, own_class: tl.tensor) -> None:
    # The first pass checks every offset, so nothing is written from bad ones.
    taken, tree_begin = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, documents, DOCUMENT_BLOCK):
        _, counts, classes, tree_begin = _read_documents(table, start, tree_begin)
        taken += tl.sum(tl.where(classes < own_class, counts, 0))
    tree_begin = tl.zeros([], tl.int32)
    for start in range(0, documents, DOCUMENT_BLOCK):
        words, counts, classes, tree_begin = _read_documents(table, start, tree_begin)
        counts = tl.where(classes == own_class, counts, 0)
        first_slots = taken + tl.cumsum(counts, 0) - counts
        for repeat in range(tl.max(counts)):
            record = slots + CLASSES + (first_slots + repeat).to(tl.int64) * SLOT_WORDS
            for word in tl.static_range(5):
                tl.store(record + word, words[word], repeat < counts)
            tl.store(record + 5, first_slots, repeat < counts)
            tl.store(record + 6, counts, repeat < counts)
            tl.store(record + 7, 0, repeat < counts)
        taken += tl.sum(counts)
    tl.store(slots + own_class, taken)


@triton.jit
def find_documents(offsets: tl.tensor, count: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """The last offset at or before each position, by a four-way search, whose three loads wait together."""
    index = tl.zeros_like(positions)
    stride = count + 1
    while stride > 1:
        stride = tl.cdiv(stride, 4)
        found = index
        for step in tl.static_range(1, 4):
            probe = index + step * stride
            found = tl.where(
                (probe <= count) & (tl.load(offsets + tl.minimum(probe, count)) <= positions), probe, found
            )
        index = found
    return index


@triton.jit
def _fill_band(
    own: tl.tuple,
    other: tl.tuple,
    count: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    spans: tl.tensor,
    block: tl.tensor,
    TAIL: tl.constexpr,
) -> None:
    """Give each position the other side's tokens from `before` below it to `after` above, with the ends aligned."""
    own_offsets, own_tokens = own
    other_offsets, other_tokens = other
    positions = block * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)
    index = find_documents(own_offsets, count, positions)
    index = tl.where(index == count, count + TAIL, index)
    _, own_end = _bounds(own_offsets, index, count, own_tokens, TAIL)
    begin, end = _bounds(other_offsets, index, count, other_tokens, 1 - TAIL)
    aligned = positions - own_end + end
    tl.store(spans + 2 * positions, tl.minimum(tl.maximum(aligned - before, begin), end), positions < own_tokens)
    tl.store(spans + 2 * positions + 1, tl.minimum(tl.maximum(aligned + after + 1, begin), end), positions < own_tokens)


@cached_kernel(triton.jit, unaligned=["query_offsets", "key_offsets", "irregular"], debug=True)
def plan_kernel(
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    irregular: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    count: tl.int32,
    batch: tl.int32,
    query_tokens: tl.int32,
    key_tokens: tl.int32,
    left: tl.int32,
    right: tl.int32,
) -> None:
    program = tl.program_id(0)
    block, query_blocks = program - CLASSES, tl.cdiv(query_tokens, TOKEN_BLOCK)
    query_side, key_side = (query_offsets, query_tokens), (key_offsets, key_tokens)
    if block < 0:
        table = (query_offsets, key_offsets, irregular, None, count, batch, query_tokens, key_tokens)
        list_slots(table, batch * (count + 2), slots, program)
    elif block < query_blocks:
        _fill_band(query_side, key_side, count, left, right, queries, block, 0)
    else:
        _fill_band(key_side, query_side, count, right, left, keys, block - query_blocks, 1)


def plan(documents: Documents, window: tuple[int, int] | None, slots: Tensor) -> None:
    """Write the slots, and also the spans if there is a window to make them from."""
    queries, keys, query_offsets, key_offsets, irregular = documents
    batch, query_tokens, key_tokens = queries.shape[0], queries.shape[1], keys.shape[1]
    block = TOKEN_BLOCK.value
    span_blocks = (query_tokens + block - 1) // block + (key_tokens + block - 1) // block if window else 0
    plan_kernel.launch(
        CLASSES.value + span_blocks,
        (
            *(query_offsets, key_offsets, irregular, queries, keys, slots),
            *(query_offsets.shape[-1] - 1, batch, query_tokens, key_tokens, *(window or (0, 0))),
        ),
        OPTIONS,
    )
