"""Packed documents that hold pictures: their positions on Qwen-VL's several axes, and PaliGemma's prompts."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from packattn.hf.batch.documents import count_within, document_begins, document_lengths, latest, token_index
from packattn.hf.batch.marks import Batch, given_cache
from packattn.hf.models import families
from packattn.hf.models.profile import Profile
from packattn.hf.reason import holds, refuse

GRIDS = ("image_grid_thw", "video_grid_thw")


def has_pictures(inputs: Mapping[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in GRIDS)


def prefix_has_gaps(profile: Profile, inputs: Mapping[str, Any], batch: Batch, exact: bool = False) -> Tensor | None:
    """Where a token of type 0 follows another type. All of type 0 see each other, so their keys are no interval."""
    types = inputs.get("token_type_ids")
    if (
        profile.config.model_type not in families.PREFIXED
        or not isinstance(types, Tensor)
        or types.shape != batch.shape
    ):
        return None
    begins = 0 if batch.starts is None else document_begins(batch.starts.to(types.device))
    gaps = (types == 0) & (latest(types != 0) >= begins)
    # Padding on the right has type 0, and unless a window hides the prompt it sees the same keys either way.
    is_windowed = (families.window(profile.text_config) or batch.shape[1]) < batch.shape[1]
    return gaps if batch.real is None or (is_windowed and exact) else gaps & batch.real.to(types.device)


def needs_own_positions(model: Any, inputs: Mapping[str, Any], batch: Batch, only_if_packed: bool) -> bool:
    """Whether the positions only count each document's tokens, as a collator's do, where the model needs several axes.

    This waits for the device, as the model does to place a picture.
    """
    positions = batch.positions
    if positions is None or positions.dim() > 2 or not has_pictures(inputs) or not hasattr(model, "get_rope_index"):
        return False
    if (cache := given_cache(inputs)) is not None and cache.get_seq_length():
        return False
    if only_if_packed and (batch.starts is None or not holds(batch.starts)):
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


def rope_index(batch: Batch | None, get_rope_index: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The model's own `get_rope_index`, run with each packed document in a row of its own."""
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
