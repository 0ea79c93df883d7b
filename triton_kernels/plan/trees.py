"""The GPU planner for trees, in two launches. `plan_trees` in csrc/cpu/plan.h says what it writes.

The first lists the slots and finds how the segments are related. The second writes each slot's spans and reach.

The relations lie in rows of a scratch tensor, each with one word for a segment:

    LAST        the last segment of its subtree
    DEPTHS      its *depth*, which is how many tokens its ancestors hold. Two rows take turns while it is summed
    ANCESTORS   row `level` holds its ancestor 2^level generations up, or -1

Only a window needs the last two. With them, a token's ancestor at any depth is found in one step for each level.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from packattn.core.replay import empty
from packattn.triton_kernels.compat.launcher import cached_kernel
from packattn.triton_kernels.plan.planner import DOCUMENT_BLOCK, OPTIONS, find_documents, list_slots
from packattn.triton_kernels.plan.slots import CLASSES, SLOT_TOKENS, grid_size, load_slot, reach_of, slots_over

LAST, DEPTHS, ANCESTORS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(3)


class Forest(NamedTuple):
    offsets: tl.tensor
    scratch: tl.tensor
    count: tl.tensor
    levels: tl.tensor
    """0 if there is no window."""


@triton.jit
def _row(forest: Forest, row: tl.tensor) -> tl.tensor:
    return forest.scratch + forest.count.to(tl.int64) * row


@triton.jit
def _read_parents(parents: tl.tensor, count: tl.tensor, start: tl.tensor) -> tuple:
    """A block of segments, which of them exist, and their parents. A parent that is out of range reads as -1."""
    segments = start + tl.arange(0, DOCUMENT_BLOCK)
    found = tl.load(parents + segments, segments < count, -1)
    return segments, segments < count, tl.where((found >= 0) & (found < segments), found, -1).to(tl.int32)


@triton.jit
def _find_subtree_ends(forest: Forest, parents: tl.tensor) -> None:
    last, count = _row(forest, LAST), forest.count
    for start in range(0, count, DOCUMENT_BLOCK):
        segments = start + tl.arange(0, DOCUMENT_BLOCK)
        tl.store(last + segments, segments, segments < count)
    tl.debug_barrier()
    # Each segment points to its last child. Following twice as many pointers each time leads to its last descendant.
    for start in range(0, count, DOCUMENT_BLOCK):
        segments, _, above = _read_parents(parents, count, start)
        tl.atomic_max(last + above, segments, above >= 0, sem="relaxed", scope="cta")
    moved = count
    while moved > 0:
        moved = tl.zeros_like(count)
        for start in range(0, count, DOCUMENT_BLOCK):
            tl.debug_barrier()
            segments = start + tl.arange(0, DOCUMENT_BLOCK)
            near = tl.load(last + segments, segments < count, 0)
            far = tl.load(last + near, segments < count, 0)
            tl.store(last + segments, far, segments < count)
            moved += tl.sum((far != near).to(tl.int32))
    tl.debug_barrier()

    # In depth-first order every segment comes right after its parent, or right after the subtree of a sibling.
    placed = tl.zeros_like(count)
    for start in range(0, count, DOCUMENT_BLOCK):
        segments, real, above = _read_parents(parents, count, start)
        in_range = real & (tl.load(parents + segments, real, 0) == above)
        after = tl.load(last + segments, real, 0) + 1
        has_sibling = tl.load(parents + after, real & (after < count), -2) == above
        placed += tl.sum(tl.where(in_range, (above == segments - 1).to(tl.int32) + has_sibling.to(tl.int32), 0))
    tl.device_assert(
        placed == count,
        "packattn: parents must list trees in depth-first order: each entry is -1, the segment before it, "
        "or an ancestor of that segment",
    )


@triton.jit
def _find_ancestors(forest: Forest, parents: tl.tensor) -> None:
    for start in range(0, forest.count, DOCUMENT_BLOCK):
        segments, real, above = _read_parents(parents, forest.count, start)
        length = tl.load(forest.offsets + above + 1, above >= 0, 0) - tl.load(forest.offsets + above, above >= 0, 0)
        tl.store(_row(forest, DEPTHS) + segments, length.to(tl.int32), real)
        tl.store(_row(forest, ANCESTORS) + segments, above, real)
    # Each level doubles how far a pointer leads, and how many ancestors' tokens a depth has counted.
    for level in range(forest.levels):
        tl.debug_barrier()
        ancestors, depths = _row(forest, ANCESTORS + level), _row(forest, DEPTHS + level % 2)
        for start in range(0, forest.count, DOCUMENT_BLOCK):
            segments = start + tl.arange(0, DOCUMENT_BLOCK)
            real = segments < forest.count
            above = tl.load(ancestors + segments, real, -1)
            depth = tl.load(depths + segments, real, 0) + tl.load(depths + above, above >= 0, 0)
            tl.store(_row(forest, DEPTHS + 1 - level % 2) + segments, depth, real)
            tl.store(ancestors + forest.count + segments, tl.load(ancestors + above, above >= 0, -1), real)


@cached_kernel(triton.jit, unaligned=["offsets", "parents"], debug=True)
def relate_kernel(
    offsets: tl.tensor,
    parents: tl.tensor,
    scratch: tl.tensor,
    slots: tl.tensor,
    count: tl.int32,
    tokens: tl.int32,
    levels: tl.int32,
) -> None:
    program, forest = tl.program_id(0), Forest(offsets, scratch, count, levels)
    if program < CLASSES:
        list_slots((offsets, offsets, None, parents, count, 1, tokens, tokens), count + 2, slots, program)
    elif program == CLASSES:
        _find_subtree_ends(forest, parents)
    else:
        _find_ancestors(forest, parents)


@triton.jit
def _start_of(forest: Forest, segments: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(forest.offsets + segments, real, 0).to(tl.int32)


@triton.jit
def _depth_of(forest: Forest, segments: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(_row(forest, DEPTHS + forest.levels % 2) + segments, real, 0)


@triton.jit
def _token_at(forest: Forest, segments: tl.tensor, depths: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The token at a depth on the path to a segment's end. The path must be that deep."""
    # Climb to the highest segment that starts deeper than that. Its parent holds the token.
    for countdown in range(forest.levels):
        above = tl.load(_row(forest, ANCESTORS + forest.levels - 1 - countdown) + segments, real, -1)
        segments = tl.where(_depth_of(forest, above, above >= 0) > depths, above, segments)
    too_deep = real & (_depth_of(forest, segments, real) > depths)
    segments = tl.where(too_deep, tl.load(_row(forest, ANCESTORS) + segments, too_deep, 0), segments)
    return _start_of(forest, segments, real) + depths - _depth_of(forest, segments, real)


@cached_kernel(triton.jit, unaligned=["offsets"])
def tree_spans_kernel(
    offsets: tl.tensor,
    scratch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    count: tl.int32,
    levels: tl.int32,
    window: tl.int32,
) -> None:
    forest = Forest(offsets, scratch, count, levels)
    for index in range(tl.program_id(0), slots_over(slots, 0), tl.num_programs(0)):
        slot = load_slot(slots, index)
        steps = (index - slot.first_slot) * SLOT_TOKENS + tl.arange(0, SLOT_TOKENS)
        rows, columns = slot.query_begin + steps, slot.key_begin + steps
        is_query, is_key = rows < slot.query_end, columns < slot.key_end
        real = is_query & is_key  # Padding is one document of queries and another of keys.
        segments = find_documents(offsets, count, rows)
        first = tl.zeros_like(rows) + slot.key_begin
        until = _start_of(forest, tl.load(_row(forest, LAST) + segments, real, 0) + 1, real)
        if levels > 0:
            depths = _depth_of(forest, segments, real) + rows - _start_of(forest, segments, real)
            first = tl.where(real, _token_at(forest, segments, tl.maximum(depths - window, 0), real), first)
            final = find_documents(offsets, count, until - 1)
            deepest = _depth_of(forest, final, real) + until - 1 - _start_of(forest, final, real)
            until = _token_at(forest, final, tl.minimum(depths + window, deepest), real) + 1
        until = tl.where(real, until, slot.query_begin)
        tl.store(queries + 2 * rows, first, is_query)
        tl.store(queries + 2 * rows + 1, tl.where(real, rows + 1, first), is_query)
        tl.store(keys + 2 * columns, tl.where(real, columns, until), is_key)
        tl.store(keys + 2 * columns + 1, until, is_key)
        tl.store(reach_of(slots, index), tl.max(tl.where(is_key, until, 0)))


def plan_trees(offsets: Tensor, parents: Tensor, window: int, queries: Tensor, keys: Tensor, slots: Tensor) -> None:
    count, tokens = parents.shape[0], keys.shape[1]
    levels = count.bit_length() if window < tokens else 0
    scratch = empty(slots, ANCESTORS.value + levels + 1 if levels else 1, count)
    programs = CLASSES.value + (2 if levels else 1)
    relate_kernel.launch(programs, (offsets, parents, scratch, slots, count, tokens, levels), OPTIONS)
    tree_spans_kernel.launch(
        grid_size(slots, 1), (offsets, scratch, queries, keys, slots, count, levels, window), OPTIONS | {"num_warps": 4}
    )
