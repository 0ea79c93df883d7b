"""The `attention_mask` that carries a tree of shared prefixes into a model."""

import torch
from torch import Tensor

from packattn.core.placeholder import Form, PlaceholderMask


class TreeMask(PlaceholderMask):
    """One row of segments, as the op takes them. It has not even an `ndim`, so every other backend fails on it."""

    form: Form = "tree"
    refusal = (
        "packattn: this attention_mask is a tree from pack_prefixes, which only packattn can follow. "
        'Load the model with attn_implementation="packattn", and give it the tree as it is'
    )

    def __init__(self, cu_seqlens: Tensor, parents: Tensor, positions: Tensor) -> None:
        self.cu_seqlens, self.parents = cu_seqlens, parents
        self.positions = positions
        """`[1, T]`: each token's place on its own path, and 0 for padding."""

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "TreeMask":
        if isinstance(device, torch.dtype):
            self._refuse()
        parts = (self.cu_seqlens, self.parents, self.positions)
        return type(self)(*[part.to(device, non_blocking=non_blocking) for part in parts])
