"""Carries over the masks that an outer model has built for its backbone, as Gemma 3 does for its pictures."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.auto.layout import Layout
from packattn.hf.documents import token_index
from packattn.hf.mask import Layout as MaskLayout
from packattn.hf.mask import PackattnMask, Spans


def intervals(mask: PackattnMask, real: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's first key and the end of its keys, and whether some kept query's keys are not all those between."""
    first, last, dense = mask.spans.first, mask.spans.last, mask.spans.dense
    if dense is None:
        return first, last, real.new_zeros(())
    seen = dense[:, 0].expand(*real.shape, -1).byte()
    first, last = seen.argmax(2), seen.shape[2] - seen.flip(2).argmax(2)
    before = pad(real.cumsum(1), (1, 0))
    return first, last, ((seen.sum(2) != before.gather(1, last) - before.gather(1, first)) & kept).any()


def sees_ahead(last: Tensor, kept: Tensor) -> Tensor:
    return ((last > token_index(last) + 1) & kept).any()


def unpadded(first: Tensor, last: Tensor, real: Tensor, kept: Tensor, layout: Layout) -> Any:
    """The same intervals among the kept tokens, which lie in one row in their order."""
    rows, tokens = kept.shape
    size, before = len(layout.sources), pad(kept.flatten().cumsum(0), (1, 0))
    row_begins = torch.arange(rows, device=kept.device)[:, None] * tokens
    first, last = (before[layout.gather(ends.clamp(0, tokens) + row_begins)] for ends in (first, last))
    spans = Spans(first, last, layout.gather(real) * size, token_index(first), first.new_zeros(1, 1))
    return PackattnMask(spans, MaskLayout(size)).planned(None)
