"""Gives a backbone's results for one row the shapes that the padded batch would have had."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from packattn.hf.auto.cache import RowCache
from packattn.hf.auto.pack import Packing
from packattn.hf.auto.placement import Placement


def restore(model: Any, output: Any, packing: Packing, cache: Any) -> Any:
    """`cache` is any empty one that an outer model has made."""
    placement = packing.placement
    assert placement is not None
    done: dict[int, Tensor] = {}

    def spread(name: str, value: Any) -> Any:
        if isinstance(value, RowCache):
            return value.fill(
                DynamicCache(config=model.config) if cache is None else cache, model, placement, packing.shifts
            )
        if isinstance(value, tuple | list):
            return type(value)(None if each is None else spread(name, each) for each in value)
        if isinstance(value, Tensor) and id(value) not in done:
            done[id(value)] = _spread(name, value, placement)
        return done.get(id(value), value)

    fields = {name: spread(name, value) for name, value in output.items() if name != "pooler_output"}
    # A frozen backbone's result gets a gradient too if its head learns, so that its dropped padding can be watched.
    learns = packing.evidence is not None and packing.head is not None and packing.head.learns
    if learns and torch.is_grad_enabled() and not fields["last_hidden_state"].requires_grad:
        fields["last_hidden_state"] = fields["last_hidden_state"].detach().requires_grad_().clone()
    if output.get("pooler_output") is not None:
        hidden = fields["last_hidden_state"]
        is_albert = isinstance(model.pooler, torch.nn.Linear)
        fields["pooler_output"] = (
            model.pooler_activation(model.pooler(hidden[:, 0])) if is_albert else model.pooler(hidden)
        )
    return type(output)(**fields)


def _spread(name: str, value: Tensor, placement: Placement) -> Tensor:
    size = len(placement.sources)
    if value.dim() == 2 and value.shape[0] == size:  # A router's logits.
        return placement.spread(value)
    for dim in (0, 1):  # Gemma 3n's hidden states have one more dimension in front.
        if value.shape[dim : dim + 2] == (1, size):
            rows = value.squeeze(dim).movedim(dim, 0)
            return placement.spread(rows).unflatten(0, placement.shape).movedim((0, 1), (dim, dim + 1))
    raise ValueError(
        f'packattn: this model\'s {name} does not follow its tokens, so it cannot be unpacked. Use "packattn" or "sdpa"'
    )


def of_tokens(output: Any, shape: tuple[int, int]) -> list[Tensor]:
    """The distinct results of a backbone that have an entry for each of these tokens, named or not."""
    values = output.values() if isinstance(output, dict) else output
    tensors = [each for value in values for each in (value if isinstance(value, tuple | list) else [value])]
    return [
        each
        for each in {id(each): each for each in tensors if isinstance(each, Tensor)}.values()
        if each.shape[-3:-1] == shape or (each.dim() == 2 and len(each) == shape[0] * shape[1] and shape[1] > 1)
    ]
