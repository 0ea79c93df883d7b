"""Positions for packed documents that hold pictures, in models such as Qwen-VL that place them on several axes."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packattn.hf.batch import Batch, given_cache
from packattn.hf.documents import count_within, document_lengths, refuse, token_index

if TYPE_CHECKING:
    from packattn.hf.call import Call

GRIDS = ("image_grid_thw", "video_grid_thw")


def _has_pictures(call: "Call") -> bool:
    return any(call.inputs.get(name) is not None for name in GRIDS)


def needs_own_positions(call: "Call", batch: Batch) -> bool:
    """Whether the positions only count each document's tokens, as a collator's do, where the model needs several axes.

    This waits for the device, as the model does to place a picture.
    """
    positions, model = batch.positions, call.model
    assert positions is not None
    if positions.dim() > 2 or not _has_pictures(call) or not hasattr(model, "get_rope_index"):
        return False
    if (cache := given_cache(call.inputs)) is not None and cache.get_seq_length():
        return False
    positions = positions.expand(batch.shape)
    real = torch.ones_like(positions, dtype=torch.bool) if batch.real is None else batch.real.to(positions.device)
    starts = torch.zeros_like(real) if batch.starts is None else batch.starts.to(positions.device)
    by_index = batch._replace(starts=starts).restarted(token_index(real)[None], 0)
    counts = any(((positions == each) | ~real).all() for each in (count_within(starts, real), by_index))
    if not counts:
        message = "position_ids that count from 0 in each document, or [3, batch, length] ones from get_rope_index"
        refuse(starts, f"{type(model).__name__} has pictures, so it needs {message}", wait=True)
    return counts


def rope_index(call: "Call | None", get_rope_index: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The model's own `get_rope_index`, run with each packed document in a row of its own."""
    batch = None if call is None or not _has_pictures(call) else call.batch
    if batch is None or batch.starts is None or batch.form != "rows" or not batch.starts.any():
        return get_rope_index(*args, **kwargs)
    real = torch.ones_like(batch.starts) if batch.real is None else batch.real
    lengths = document_lengths(batch.starts, real).tolist()

    def apart(value: Tensor) -> Tensor:
        return pad_sequence(list(value[real.to(value.device)].split(lengths)), batch_first=True)

    bound, kept = inspect.signature(get_rope_index).bind(*args, **kwargs), apart(real)
    for name, value in bound.arguments.items():
        if isinstance(value, Tensor) and value.shape == batch.shape and name not in GRIDS:
            bound.arguments[name] = apart(value)
    bound.arguments["attention_mask"] = kept.long()
    positions, _ = get_rope_index(*bound.args, **bound.kwargs)
    joined = positions.new_zeros(positions.shape[0], *batch.shape)
    joined[:, real.to(positions.device)] = positions[:, kept.to(positions.device)]
    # The second result serves a cache, which packed documents cannot continue.
    return joined, positions.new_zeros(batch.shape[0], 1)
