"""Gives a backbone's results for one row the shapes that the padded batch would have had."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from packattn.hf.auto.cache import RowCache
from packattn.hf.auto.evidence import watch
from packattn.hf.auto.pack import Packing
from packattn.hf.auto.placement import Placement
from packattn.hf.state import State


def restore(model: Any, output: Any, packing: Packing, cache: Any) -> Any:
    """`cache` is any empty one that an outer model has made."""
    placement = packing.placement
    assert placement is not None
    done: dict[int, Tensor] = {}

    # It does not call itself: that would make a cycle, which would keep the results until the next collection.
    def spread(name: str, value: Any) -> Any:
        if isinstance(value, RowCache):
            return value.fill(
                DynamicCache(config=model.config) if cache is None else cache, model, placement, packing.shifts
            )
        if isinstance(value, Tensor) and id(value) not in done:
            done[id(value)] = _spread(name, value, placement)
        return done.get(id(value), value)

    fields: dict[str, Any] = {
        name: type(value)(spread(name, each) for each in value)
        if isinstance(value, tuple | list)
        else spread(name, value)
        for name, value in output.items()
        if name != "pooler_output"
    }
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


def watch_results(output: Any, packing: Packing, state: State) -> None:
    """Watch the padding in each of a backbone's results that has an entry for each token, named or not."""
    padding = packing.watched
    assert padding is not None
    values = output.values() if isinstance(output, dict) else output
    parts = [each for value in values for each in (value if isinstance(value, tuple | list) else [value])]
    for each in {id(each): each for each in parts}.values():
        if isinstance(each, Tensor) and (each.shape[-3:-1] == padding.shape or each.shape[:-1] == (padding.numel(),)):
            watch(each, padding if each.dim() > 2 else padding.flatten(), state, packing.evidence)
        for layer in each.layers if type(each) is DynamicCache else ():
            for states in (getattr(layer, "keys", None), getattr(layer, "values", None)):
                if isinstance(states, Tensor) and states.dim() == 4:  # A sliding layer holds only the last tokens.
                    watch(states, padding[:, None, padding.shape[1] - states.shape[2] :], state, packing.evidence)
