"""Lets a dynamic cache grow in place while `generate` runs.

Its layers copy all that they hold at each step. Once the prompts are computed only once, that is a third of the time.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from packattn.hf.batch.caches import has_own_update

SPARE_TOKENS = 16


class Growing:
    """Stands in for one layer's `update`. The layer's keys and values are the start of longer tensors."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.held: dict[str, tuple[Tensor, Tensor]] = {}
        """By name: what the layer was last given, and the longer tensor."""

    def __call__(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states = {"keys": key_states, "values": value_states}
        if torch.is_grad_enabled() or not all(_fits(getattr(self.layer, name), new) for name, new in states.items()):
            return DynamicLayer.update(self.layer, key_states, value_states, *args, **kwargs)
        return self.append("keys", key_states), self.append("values", value_states)

    def append(self, name: str, new: Tensor) -> Tensor:
        old, (known, room) = getattr(self.layer, name), self.held.pop(name, (None, new))
        begin, end = old.shape[2], old.shape[2] + new.shape[2]
        # Beams reorder the cache, and an assistant's wrong guesses crop it.
        if old is not known or room.shape[2] < end:
            del known, room
            room = old.new_empty(*old.shape[:2], end + SPARE_TOKENS, old.shape[3])
            room[:, :, :begin] = old
        room[:, :, begin:end] = new
        self.held[name] = room[:, :, :end], room
        setattr(self.layer, name, self.held[name][0])
        return self.held[name][0]


def _fits(old: Tensor | None, new: Tensor) -> bool:
    if old is None or old.dim() != 4 or new.dim() != 4:
        return False
    return (old.shape[:2], old.shape[3], old.dtype, old.device) == (new.shape[:2], new.shape[3], new.dtype, new.device)


def make_room(cache: Any) -> list[Growing]:
    """Returns what `give_back` takes."""
    layers = cache.layers if type(cache) is DynamicCache and not cache.offloading else ()
    growing = [Growing(layer) for layer in layers if type(layer) is DynamicLayer and has_own_update(layer)]
    for each in growing:
        each.layer.update = each
    return growing


def give_back(growing: list[Growing]) -> None:
    """Leave the layers as their own `update` would have."""
    for each in growing:
        del each.layer.update
        while each.held:
            name, (known, _) = each.held.popitem()
            if getattr(each.layer, name) is known:
                setattr(each.layer, name, known.clone(memory_format=torch.contiguous_format))
