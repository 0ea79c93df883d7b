"""Gives a backbone's results for one row the shapes that the padded batch would have had."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from packattn.hf.auto.layout import Layout
from packattn.hf.auto.limits import NotPackable
from packattn.hf.call import Call, running
from packattn.hf.log_probs import take_rows

# The least share of the tokens that must have been dropped, for a head's work on them to outweigh a copy of the logits.
WORTH_A_COPY = 1 / 4


def restore(model: Any, output: Any, layout: Layout, for_pooler: Tensor | None) -> Any:
    """`for_pooler` are the masked tokens that were computed for the pooler alone."""
    fields = {name: value for name, value in output.items() if name != "pooler_output"}
    done: dict[int, Tensor] = {}

    def spread(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(None if each is None else spread(name, each) for each in value)
        if id(value) not in done:
            done[id(value)] = _spread(name, value, layout)
        return done[id(value)]

    fields = {name: spread(name, value) for name, value in fields.items()}
    if output.get("pooler_output") is not None:
        hidden = fields["last_hidden_state"]
        fields["pooler_output"] = _pooler(model)(hidden)
        if for_pooler is not None:
            fields["last_hidden_state"] = hidden.masked_fill(for_pooler[..., None].to(hidden.device), 0)
    return type(output)(**fields)


def _spread(name: str, value: Any, layout: Layout) -> Tensor:
    size = len(layout.sources)
    shape = tuple(value.shape) if isinstance(value, Tensor) else ()
    if len(shape) == 2 and shape[0] == size:  # A router's logits.
        return layout.spread(value)
    for dim in (0, 1):  # Gemma 3n's hidden states have one more dimension in front.
        if shape[dim : dim + 2] == (1, size):
            rows = value.squeeze(dim).movedim(dim, 0)
            return layout.spread(rows).unflatten(0, layout.shape).movedim((0, 1), (dim, dim + 1))
    raise NotPackable(f"packattn: its {name} does not follow its tokens")


def _pooler(model: Any) -> Callable[[Tensor], Tensor]:
    pooler: Any = getattr(model, "pooler", None)
    if isinstance(pooler, torch.nn.Linear) and hasattr(model, "pooler_activation"):  # ALBERT's
        return lambda hidden: model.pooler_activation(pooler(hidden[:, 0]))
    if not any(type(module).__name__.endswith("Pooler") for module in (pooler.modules() if pooler else ())):
        raise NotPackable("packattn: it pools each row in a way of its own")
    return pooler


def keep_head_off_padding(outer: Call, layout: Layout) -> list[RemovableHandle]:
    """Make the output embedding compute each token of the row once, and the padding once, in this call."""
    head, size, total = outer.model.get_output_embeddings(), len(layout.sources), len(layout.places)
    # Under tensor parallelism the logits may be sharded.
    if size > total * (1 - WORTH_A_COPY) or type(getattr(head, "weight", None)) is not torch.nn.Parameter:
        return []
    # Every token that was left out holds the same values. If none was, the last of these is not used.
    picked, gathered = torch.cat([layout.sources, layout.places.argmax()[None]]), []

    def gather(module: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if running() is not outer or len(args) != 1 or args[0].dim() != 3 or args[0].shape[:2] != layout.shape:
            return None
        gathered.append(True)
        return (args[0].flatten(0, 1).index_select(0, picked.to(args[0].device))[None],)

    def spread(module: Any, args: tuple[Any, ...], logits: Tensor) -> Tensor | None:
        if running() is not outer or not gathered:
            return None
        gathered.clear()
        return take_rows(logits.squeeze(0), layout.places.to(logits.device)).unflatten(0, layout.shape)

    return [head.register_forward_pre_hook(gather), head.register_forward_hook(spread, prepend=True)]
