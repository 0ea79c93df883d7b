"""The `attention_mask` that carries all ranks' documents into a model that is given one rank's tokens."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from packattn.core.placeholder import Form, PlaceholderMask
from packattn.hf.batch.marks import Batch
from packattn.prefixes.tree_mask import TreeMask


class SplitMask(PlaceholderMask):
    """It has not even an `ndim`, so every other backend fails on it."""

    form: Form = "split"
    refusal = (
        "packattn: this attention_mask is from split_batch, and only packattn can attend across ranks. "
        'Load the model with attn_implementation="packattn", and give it the mask as it is'
    )

    def __init__(self, whole: Batch, positions: Tensor, group: "dist.ProcessGroup", from_zero: bool = False) -> None:
        self.whole = whole
        """The documents of all ranks' `[B, T]` tokens, or their tree."""
        self.positions, self.group = positions, group
        self.from_zero = from_zero
        """Whether packattn has counted the positions, so that the model's first position is still to be added."""

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SplitMask":
        if isinstance(device, torch.dtype):
            self._refuse()

        def move(part: Any) -> Any:
            return part.to(device, non_blocking=non_blocking) if isinstance(part, Tensor | TreeMask) else part

        whole = Batch(*map(move, self.whole))
        return type(self)(whole, move(self.positions), self.group, self.from_zero)

    def whole_shape(self) -> tuple[int, int]:
        return self.positions.shape[-2], self.positions.shape[-1]
