"""The `attention_mask` that carries a tree of shared prefixes into a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packattn.hf.placeholder import Form, PlaceholderMask

_on_first_tree: list[Callable[[], None]] = []


def on_first_tree(callback: Callable[[], None]) -> None:
    """Call this once, when the process first makes a tree or receives one from a data loader's worker."""
    _on_first_tree.append(callback)


def announce_tree() -> None:
    while _on_first_tree:
        _on_first_tree.pop()()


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        announce_tree()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "TreeMask":
        if isinstance(device, torch.dtype):
            self._refuse()
        parts = (self.cu_seqlens, self.parents, self.positions)
        return type(self)(*[part.to(device, non_blocking=non_blocking) for part in parts])


class AdmittedTree(TreeMask):
    """A tree within a model that has been checked to take one."""

    ndim = 4  # Tells transformers to hand it to the mask function untouched.
    refusal = (
        "packattn: this model reads its attention mask as a tensor, as a router's auxiliary loss does, "
        "so it cannot take a tree from pack_prefixes. Pad the batch instead, with one sequence a row"
    )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, self.positions.shape[1], self.positions.shape[1]
