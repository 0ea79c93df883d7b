"""Carries over the masks that an outer model has built for its backbone, as Gemma 3 does for its pictures."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.auto.placement import Placement
from packattn.hf.batch.documents import token_index
from packattn.hf.masks.planned import Geometry, PackattnMask, Spans


class OuterMasks:
    """If they are plainly causal the backbone can build them again. Otherwise their intervals move with the tokens."""

    def __init__(self, masks: Any, real: Tensor, kept: Tensor) -> None:
        """`kept` leaves out the tokens that have no key to see."""
        self.by_type = masks if isinstance(masks, dict) else {None: masks}
        self.real, self.kept = real, kept
        self.intervals = {name: _ends(mask) for name, mask in self.by_type.items() if isinstance(mask, PackattnMask)}
        """For each layer type, each query's first key and the end of its keys."""

    def has_gaps(self) -> Tensor:
        """Whether some query misses a real key within its interval."""
        before, gaps = pad(self.real.cumsum(1), (1, 0)), torch.zeros_like(self.kept)
        for name, (first, last) in self.intervals.items():
            if (dense := self.by_type[name].spans.dense) is not None:
                gaps = gaps | (dense[:, 0].sum(2) != before.gather(1, last) - before.gather(1, first))
        return (gaps & self.kept).any()

    def sees_ahead(self) -> Tensor:
        ends = torch.stack([last for _, last in self.intervals.values()])
        return ((ends > token_index(ends) + 1) & self.kept).any()

    def unpadded(self, placement: Placement) -> Any:
        """The masks for a row in which the kept tokens lie in their order."""
        rows, tokens = self.kept.shape
        size, before = len(placement.sources), pad(self.kept.flatten().cumsum(0), (1, 0))
        row_begins = torch.arange(rows, device=before.device)[:, None] * tokens
        masks: dict[Any, PackattnMask | None] = dict.fromkeys(self.by_type)
        for name, interval in self.intervals.items():
            first, last = (before[placement.gather(end.clamp(0, tokens) + row_begins)] for end in interval)
            last, until = last * placement.gather(self.kept), placement.gather(self.real) * size
            spans = Spans(first, last, until, token_index(first), first.new_zeros(1, 1))
            masks[name] = PackattnMask(spans, Geometry(size)).planned(None)
        return masks.get(None, masks)


def _ends(mask: PackattnMask) -> tuple[Tensor, Tensor]:
    if mask.spans.dense is None:
        return mask.spans.first, mask.spans.last
    seen = mask.spans.dense[:, 0].expand(mask.shape[0], -1, -1).byte()
    first = seen.argmax(2)
    return first, torch.where(seen.any(2).bool(), seen.shape[2] - seen.flip(2).argmax(2), first)
