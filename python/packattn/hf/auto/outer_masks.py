"""Carries over the masks that an outer model has built for its backbone, as Gemma 3 does for its pictures."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.auto.placement import Placement
from packattn.hf.batch.documents import earliest, token_index
from packattn.hf.masks.planned import Geometry, PackattnMask, Spans
from packattn.plan import plan_tree


class OuterMasks:
    """If they are plainly causal the backbone can build them again. Otherwise their intervals move with the tokens.

    In its methods, `kept` leaves out the tokens that have no key to see.
    """

    def __init__(self, masks: Any, real: Tensor) -> None:
        self.by_type, self.real = masks if isinstance(masks, dict) else {None: masks}, real
        self.intervals = {
            name: [end.to(real.device).clamp(0, real.shape[1]) for end in _ends(mask)]
            for name, mask in self.by_type.items()
            if isinstance(mask, PackattnMask)
        }
        """For each layer type, each query's first key and the end of its keys."""

    def has_key(self) -> Tensor:
        """Whether a token sees a real one in some layer, as the left padding of a prompt that sees both ways does."""
        return torch.stack([_count(self.real, *interval) for interval in self.intervals.values()]).amax(0) > 0

    def has_gaps(self, kept: Tensor) -> Tensor:
        """Whether some query misses a real key within its interval."""
        gaps = torch.zeros_like(kept)
        for name, interval in self.intervals.items():
            if (dense := self.by_type[name].spans.dense) is not None:
                gaps = gaps | (dense[:, 0].sum(2) != _count(self.real, *interval))
        return (gaps & kept).any()

    def reaches(self, kept: Tensor) -> list[Tensor]:
        """How many kept tokens back and ahead each interval goes. Tokens merge only if these are equal."""
        own = token_index(kept).expand(kept.shape)
        return [_count(kept, own, end) * kept for interval in self.intervals.values() for end in interval]

    def joined(self, kept: Tensor) -> Tensor:
        """Whether the next kept token is seen by this one, or by one before it."""
        ends = torch.stack([last for _, last in self.intervals.values()]).amax(0) * kept
        return kept & (ends.cummax(1).values > pad(earliest(kept), (-1, 1), value=kept.shape[1]))

    def moved(self, kept: Tensor, placement: Placement) -> Any:
        """The masks for the row. In a tree the tokens that see ahead, and those that they see, lie in one segment."""
        size, tree, device = len(placement.sources), placement.tree, kept.device
        row_begins = torch.arange(len(kept), device=device)[:, None] * kept.shape[1]
        before, has_keys = pad(kept.flatten().cumsum(0), (1, 0)), placement.gather(kept)
        # The place of each kept token, by how many are kept before it.
        places = before.new_zeros(kept.numel() + 1).scatter(0, before[1:] * kept.flatten(), placement.places).roll(-1)
        until = placement.gather(self.real) * size
        if tree is not None:
            until = torch.minimum(until, plan_tree(tree.cu_seqlens, tree.parents, size, -1, device).keys[..., 1])
        masks: dict[Any, PackattnMask | None] = dict.fromkeys(self.by_type)
        for name, interval in self.intervals.items():
            begin, end = (before[placement.gather(each + row_begins)] for each in interval)
            first, last = places[begin], (places[end - 1] + 1) * (has_keys & (begin < end))
            spans = Spans(first, last, until, token_index(first), first.new_zeros(1, 1))
            masks[name] = PackattnMask(spans, Geometry(size, tree=tree is not None)).planned(None)
        return masks.get(None, masks)


def _count(flags: Tensor, first: Tensor, last: Tensor) -> Tensor:
    before = pad(flags.cumsum(1), (1, 0))
    return before.gather(1, last) - before.gather(1, first)


def _ends(mask: PackattnMask) -> tuple[Tensor, Tensor]:
    if mask.spans.dense is None:
        return mask.spans.first, mask.spans.last
    seen = mask.spans.dense[:, 0].expand(mask.shape[0], -1, -1).byte()
    first = seen.argmax(2)
    return first, torch.where(seen.any(2).bool(), seen.shape[2] - seen.flip(2).argmax(2), first)
