"""Turns `parents` into spans, at fixed shapes and with no host sync.

In depth-first order a subtree is a run of tokens. So a key is seen from itself to its subtree's end, and a query's
span only has to start at the oldest token on its path that it sees.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.compat.torch import assert_async
from packattn.packing import offsets_to_segment_ids
from packattn.plan import planners
from packattn.plan.format import Documents, Plan

ORDER = (
    "packattn: parents must list trees in depth-first order: each entry is -1, the segment before it, "
    "or an ancestor of that segment"
)


def plan_tree(
    cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    planner, home = planners.for_device(device)
    offsets = planner.take_offsets("cu_seqlens", cu_seqlens, tokens, home)
    documents = find_trees(offsets, planner.take("parents", find_subtree_ends(parents), home), tokens, window)
    slots = planners.list_slots(documents)
    planner.write_reach(Plan(documents.queries, documents.keys, slots, "branches"))
    return documents.queries.to(device), documents.keys.to(device), slots.to(device)


def find_subtree_ends(parents: Tensor) -> Tensor:
    """Check the order, and give for each segment the first later one that does not descend from it."""
    count, parents = len(parents), parents.long()
    numbers = torch.arange(-1, count, device=parents.device)
    before, own = numbers[:-1], numbers[1:]
    # Each segment points to its last child. Following twice as many pointers each time leads to its last descendant.
    last = numbers.scatter_reduce(0, (parents + 1).clamp_(0, count), own, "amax")[1:]
    for _ in range(max(count - 2, 0).bit_length()):
        last = last[last]
    ends = last + 1

    # In depth-first order every segment comes right after its parent, or right after the subtree of a sibling.
    followers = (parents == before).sum() + (pad(parents, (0, 1), value=count)[ends] == parents).sum()
    ordered = (followers == count) & (parents < own).all()
    if ordered.is_cpu and not ordered:
        raise ValueError(ORDER)
    assert_async(ordered, ORDER)
    return ends


def find_trees(offsets: Tensor, subtree_ends: Tensor, tokens: int, window: int) -> Documents:
    """One document a segment, so that shapes stay fixed: a root's is its whole tree, and the others are empty."""
    segments = offsets_to_segment_ids(offsets, tokens)
    ends, positions = offsets[subtree_ends].long(), torch.arange(tokens, device=offsets.device)
    tree_offsets = pad(ends.cummax(0).values, (1, 0))
    padding = segments < 0
    first = tree_offsets[torch.searchsorted(tree_offsets, positions, right=True) - 1]
    last = torch.where(padding, first, positions + 1)
    until = pad(ends, (0, 1), value=tokens)[segments]
    if window < tokens:
        first = torch.where(padding, first, _look_back(positions, until, window))
        watched_until = torch.zeros_like(until).scatter_reduce_(0, first, last, "amax")
        until = torch.where(padding, until, torch.minimum(until, watched_until.cummax(0).values))
    queries, keys = (
        torch.stack(span, 1).int()[None] for span in ((first, last), (torch.where(padding, until, positions), until))
    )
    branched = subtree_ends > torch.arange(1, len(offsets), device=offsets.device)
    return Documents(queries, keys, tree_offsets[None], tree_offsets[None], branched[None])


def _look_back(positions: Tensor, until: Tensor, steps: int) -> Tensor:
    """The token so many steps up each token's path, or the path's first.

    A token's depth is how many earlier tokens it sees. Its ancestor at a depth is the last earlier token that deep.
    """
    tokens = len(positions)
    closed = until.new_zeros(tokens + 1).scatter_add_(0, until, torch.ones_like(until)).cumsum(0)[:-1]
    depths = positions - closed
    by_depth, order = (depths * tokens + positions).sort()
    wanted = (depths - steps).clamp_(min=0) * tokens + positions
    return order[torch.searchsorted(by_depth, wanted, right=True) - 1]
