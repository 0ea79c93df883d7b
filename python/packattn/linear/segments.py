"""Where the states of a pack's segments come from: the ops `plan_segments` and `plan_history`.

Both take offsets and `parents` that are on the tensors' device, and have fixed shapes and no host sync. Each first has
the planner check their values.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from packattn.core import library
from packattn.plan import plan_pack


def number_segments(offsets: Tensor, tokens: int) -> Tensor:
    """The segment of each token, as int32. Rows past the last offset count as the last segment's."""
    positions = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True, out_int32=True)


def take_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor[indices]`, with a backward that adds in a fixed order on every device."""
    return embedding(indices, tensor.flatten(1)).unflatten(-1, tensor.shape[1:])


def join_rows(first: Tensor, first_places: Tensor, second: Tensor, second_places: Tensor) -> Tensor:
    """The rows of two tensors, each at a place of its own."""
    # Under `vmap` the result is batched if either is.
    joined = torch.cat([first[:0], second[:0]]).new_empty(first.shape[0] + second.shape[0], first.shape[1])
    return joined.index_copy_(0, second_places, second).index_copy_(0, first_places, first)


def _check_values(offsets: Tensor, parents: Tensor | None, tokens: int) -> None:
    plan_pack(offsets, None, parents, (tokens, tokens), True, (-1, -1), offsets.device, plain=True)


def _climb(parents: Tensor, passes: Tensor) -> Tensor:
    """For each segment, the first on its way to its root that it does not pass."""
    found = torch.where(passes & (parents >= 0), parents, torch.arange(len(parents), device=parents.device))
    for _ in range(len(parents).bit_length()):
        found = found[found]
    return found


def _holders(offsets: Tensor, parents: Tensor) -> Tensor:
    return _climb(parents, offsets.diff() == 0)


def _plan_segments(offsets: Tensor, parents: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each segment's root, and its *holder*: the last segment on its path that has tokens, or else the root."""
    _check_values(offsets, parents, tokens)
    return _climb(parents, parents >= 0), _holders(offsets, parents)


def _plan_segments_fake(offsets: Tensor, parents: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    return parents.new_empty(parents.shape, dtype=torch.int64), parents.new_empty(parents.shape, dtype=torch.int64)


def _make_room(offsets: Tensor, parents: Tensor | None, tokens: int, reach: int) -> tuple[Tensor, Tensor, Tensor]:
    """The new offsets, and the places of the tokens and of the histories. Only a root's history lies in a segment."""
    numbers, positions = (torch.arange(count, device=offsets.device) for count in (len(offsets) - 1, tokens))
    roots = numbers >= 0 if parents is None else parents < 0
    shifts = pad(roots.cumsum(0) * reach, (1, 0))
    moved = offsets + shifts
    shifts = pad(shifts, (0, 1), value=len(numbers) * reach)
    starts = torch.where(roots, moved[:-1], moved[-1] + numbers * reach - shifts[:-2])
    places = positions + shifts[torch.searchsorted(offsets, positions, right=True)]
    return moved, places, (starts[:, None] + torch.arange(reach, device=offsets.device)).flatten()


def _find_tails(offsets: Tensor, parents: Tensor | None, tokens: int, reach: int) -> Tensor:
    if parents is None or not len(parents):
        tails = offsets[1:, None] + torch.arange(-reach, 0, device=offsets.device)
        return tails.masked_fill_(tails < offsets[:-1, None], -1)
    # In each of these tables, index -1 gives -1.
    last = torch.where(offsets.diff() > 0, offsets[1:] - 1, -1)[_holders(offsets, parents)]
    positions, segments = torch.arange(tokens, device=offsets.device), number_segments(offsets, tokens)
    inherited = pad(last, (0, 1), value=-1)[parents]
    back = pad(torch.where(positions == offsets[segments], inherited[segments], positions - 1), (0, 1), value=-1)
    tails = last[:, None]
    while tails.shape[1] < reach:
        tails, back = torch.cat([back[tails], tails], 1), back[back]
    return tails[:, tails.shape[1] - reach :].clone(memory_format=torch.contiguous_format)


def _plan_history(offsets: Tensor, parents: Tensor | None, tokens: int, before: int, reach: int) -> tuple[Tensor, ...]:
    """Lay a pack out with a history of `before` tokens ahead of each root.

    Returns its offsets, the places of the tokens and of each segment's history, and `[segments, reach]` *tails*: the
    places of the last tokens of each segment's path, or -1 where the path is too short.
    """
    _check_values(offsets, parents, tokens)
    moved, places, history = _make_room(offsets.long().contiguous(), parents, tokens, before)
    return moved, places, history, _find_tails(moved, parents, tokens + len(history), reach)


def _plan_history_fake(
    offsets: Tensor, parents: Tensor | None, tokens: int, before: int, reach: int
) -> tuple[Tensor, ...]:
    segments = offsets.shape[0] - 1
    shapes = (segments + 1,), (tokens,), (segments * before,), (segments, reach)
    return tuple(offsets.new_empty(shape, dtype=torch.int64) for shape in shapes)


library.define(
    "plan_segments(Tensor cu_seqlens, Tensor parents, SymInt tokens) -> (Tensor roots, Tensor holders)",
    _plan_segments,
    _plan_segments_fake,
)
library.define(
    "plan_history(Tensor cu_seqlens, Tensor? parents, SymInt tokens, SymInt before, SymInt reach) "
    "-> (Tensor offsets, Tensor places, Tensor history, Tensor tails)",
    _plan_history,
    _plan_history_fake,
)
