"""Vision and audio towers: one attention call a layer, and how their inputs and outputs divide among the pictures.

A tower that keeps all its patches in one row attends picture by picture, unless its modelling module's
`is_flash_attention_requested` is true. It then hands its backend the offsets. So that name is wrapped.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from packattn.compat.torch import is_exported_or_transformed
from packattn.compat.transformers import backend, default_backend
from packattn.hf import AUTO, NAME

ASKS = "is_flash_attention_requested"
# The arguments that give each picture's patches as `[pictures, axes]`, and along which the pixels lie if not first.
GRIDS = {"grid_thw": None, "image_grid_thw": None, "target_sizes": -1}
# The outputs that are one for the whole call, and that a repeated picture does not change.
OF_ALL_PICTURES = {("minimax_m3_vl_vision", "pooler_output")}
# The classes of the configurations whose layers take offsets, and whether their default backend is SDPA.
_have_sdpa: dict[type, bool] = {}


def install(model: Any) -> None:
    for layer in model.modules():
        if _takes_offsets(layer.__class__) and "config" in vars(layer):
            _have_sdpa[type(layer.config)] = default_backend(model) == "sdpa"
            module = sys.modules[type(layer).__module__]
            if not hasattr(original := getattr(module, ASKS), "packattn_reroutes"):
                setattr(module, ASKS, _rerouted(original))


@functools.cache
def _takes_offsets(cls: Any) -> bool:
    forward = inspect.unwrap(cls.forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    return cls.__module__.startswith("transformers.models.") and ASKS in names and "get_max_seqlen" in names


def _rerouted(original: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> bool:
        return original(*args, **kwargs) or (len(args) == 1 and len(kwargs) == 0 and _attends_at_once(args[0]))

    function.packattn_reroutes = True  # type: ignore[attr-defined]
    return function


def _attends_at_once(config: Any) -> bool:
    if type(config) not in _have_sdpa or backend(config) != AUTO:
        return type(config) in _have_sdpa and backend(config) == NAME
    if not _have_sdpa[type(config)] or is_exported_or_transformed(torch.empty(0)):
        return False
    return torch.compiler.is_compiling() or has_fused_sdpa()


def takes_offsets(config: Any) -> bool:
    return type(config) in _have_sdpa


def has_fused_sdpa() -> bool:
    """A script turns those kernels off to take second derivatives, which packattn's have none of either."""
    return torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()


def given_offsets(module: Any, keywords: Mapping[str, Any]) -> Tensor | None:
    """Those of the pictures or windows, if this is such a layer's one call."""
    is_tower = type(getattr(module, "config", None)) in _have_sdpa and keywords.get("is_causal") is False
    return keywords.get("cu_seq_lens_q") if is_tower and "max_length_q" in keywords else None


def shares(config: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each output that does not divide as the pixels do: `[pictures]` numbers in proportion to its rows."""
    match config.model_type:
        case "gemma4_vision":
            return {"last_hidden_state": (inputs["pixel_position_ids"] != -1).any(2).sum(1)}
        case "pixtral" if inputs.get("image_sizes") is not None:
            patches = (inputs["image_sizes"] // config.patch_size).prod(1)
            return {"last_hidden_state": patches, "hidden_states": patches}
        case "kimi_k25_vision":  # It takes the mean of a video's frames.
            return {"pooler_output": inputs["grid_thw"][:, 1:].prod(1)}
        case "hunyuan_vl_vision" | "hy_v4_vl_vision":  # A token ends each line. In the first, two enclose the picture.
            grid, is_enclosed = inputs["grid_thw"], config.model_type == "hunyuan_vl_vision"
            lines, width = (grid[:, 1:] // config.spatial_merge_size).unbind(1)
            return {"pooler_output": grid[:, 0] * lines * (width + 1) + 2 * is_enclosed}
        case "inkling2_vision":  # A class token leads each picture.
            patches = inputs["image_grid_thw"].prod(1) * config.spatial_merge_size**2 + 1
            return {"last_hidden_state": patches, "hidden_states": patches}
        case "llava_onevision1_5_vision":  # One leads each frame, within the layers.
            return {"hidden_states": inputs["grid_thw"].prod(1) + inputs["grid_thw"][:, 0]}
        case "video_llama_3_vision":
            return {"last_hidden_state": inputs["grid_thw"].prod(1) // inputs["merge_sizes"].square()}
    return {}
