"""Fills the cache that a model returns by default, from the keys and values of a packed row."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from packattn.hf.auto.placement import Placement


class RowCache(DynamicCache):
    """What the layers of a packed row get as their cache. It stays empty, and keeps what they hand it."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.updates: list[tuple[Tensor, Tensor, int]] = []

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self.updates.append((key_states, value_states, layer_idx))
        return key_states, value_states

    def fill(self, cache: DynamicCache, model: Any, placement: Placement, shifts: Tensor | None) -> DynamicCache:
        """Hand a real cache the `[B, H, T, D]` states that the padded batch would have, a layer at a time."""
        while self.updates:
            *states, layer = self.updates.pop(0)
            rows = (placement.spread(each[0].transpose(0, 1)) for each in states)
            keys, values = (each.unflatten(0, placement.shape).transpose(1, 2) for each in rows)
            cache.update(keys if shifts is None else _turned(model, keys, shifts), values, layer)
        return cache


def _turned(model: Any, keys: Tensor, shifts: Tensor) -> Tensor:
    """Rotary keys, as they are at positions that are so much later."""
    rotary, wide = model.rotary_emb, keys.to(torch.promote_types(keys.dtype, torch.float32))
    cos, sin = (each.to(keys.device) / rotary.attention_scaling for each in rotary(wide, shifts))
    apply = sys.modules[type(rotary).__module__].apply_rotary_pos_emb
    return apply(wide[:, :0], wide, cos, sin)[1].to(keys.dtype)
