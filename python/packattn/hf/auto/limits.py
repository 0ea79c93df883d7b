"""Why a backbone's call cannot be packed into one row, or its prefixes shared. No reason depends on the data."""

import functools
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.compat.torch import pre_hook_keywords
from packattn.hf import limits
from packattn.hf.batch import BOUNDARIES
from packattn.hf.call import Call
from packattn.hf.route import is_hybrid
from packattn.hf.traits import rope_limits, shipped_classes

# A backbone's inputs that are `[B, T, ...]`.
OF_EACH_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "per_layer_inputs", "visual_pos_masks")
# Qwen3-VL's, with one entry for each token of a picture, in order.
OF_PICTURES = "deepstack_visual_embeds"
# Their modules act on each token by itself, but for those that `why_layers_mix` knows.
KNOWN_PACKAGES = ("torch", "transformers", "peft", "liger_kernel", "bitsandbytes", "torchao", "packattn")
ADAPTERS_BY_ROW = ("ADAPTION_PROMPT", "POLY", "XLORA")
# Rotary positions are not enough: HunYuan, for one, weights its queries after it has rotated them.
IGNORE_SHIFT = (
    *("cohere", "cohere2", "deepseek_v2", "deepseek_v3", "gemma", "gemma2", "gemma3_text", "glm4", "glm4_moe"),
    *("gpt_neox", "gpt_oss", "granite", "granitemoe", "llama", "mistral", "mixtral", "olmo2", "olmo3", "olmoe", "phi"),
    *("phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
RANDOM = re.compile("dropout|drop_path|jitter|noise")


class NotPackable(ValueError):
    """A reason that showed only once the model ran."""


class Layers(NamedTuple):
    """What a walk through a backbone's modules has found."""

    obstacle: str | None
    random: str | None
    """A module that draws random numbers for each token."""
    causal: bool


def why_not_packed(call: Call) -> str | None:
    model, batch, inputs = call.model, call.batch, call.inputs
    assert batch is not None
    if call.asks_for_cache():
        return "the call passes a cache or asks for one"
    if batch.form != "rows":
        return f"it is a {batch.form} already"
    if batch.is_dense():
        return "its mask is 4-D"
    if isinstance(batch.mask, Tensor) and batch.mask.shape[1:] != batch.shape[1:]:
        return "its mask is not of its tokens"
    if batch.positions is not None and batch.positions.shape[-1] != batch.shape[1]:
        return "its positions are not of its tokens"
    if "position_ids" not in call.traits.declared and not is_hybrid(model.config):
        return f"{type(model).__name__} takes no position_ids"
    for option in ("token_dropout", "use_bidirectional_attention"):
        if getattr(model.config, option, None) is True:
            return f"{type(model).__name__} has {option}"
    for name in call.traits.declared:
        known = name in (*OF_EACH_TOKEN, *BOUNDARIES, "attention_mask", "position_ids")
        if not known and isinstance(inputs.get(name), Tensor):
            return f"packattn cannot pack its {name}"
    for each in call.enclosing():
        if reason := _why_adapter_needs_rows(each.model) or limits.why_never_packed(each.model.config):
            return reason.partition(", which")[0]
    return None


def _why_adapter_needs_rows(model: Any) -> str | None:
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type.value in ADAPTERS_BY_ROW:
            return f"PEFT's {config.peft_type.value} works row by row"
    return limits.why_adapter_counts_rows(model)


def walk(model: Any) -> Layers:
    """Modules come and go, and their dropout is switched, so this runs for each batch."""
    obstacle, random, directions = None, None, set()
    hybrid = is_hybrid(model.config)
    for module in model.modules():
        own: dict[str, Any] = vars(module)
        is_routed = hybrid and isinstance(module, torch.nn.Conv1d)
        if not _is_known(module.__class__) and not is_routed and "in_features" not in own:
            obstacle = f"packattn cannot tell whether its {type(module).__name__} mixes tokens"
        elif "adapter_names" in pre_hook_keywords(module):
            obstacle = "its rows have adapters of their own"
        if "is_causal" in own:
            directions.add(bool(own["is_causal"]))
        if module.training and not random and _draws_at_random(module, own):
            random = type(module).__name__
    if model.training and getattr(model.config, "attention_dropout", None):
        random = random or "attention"
    causal = directions == {True} if directions else not _builds_two_way_masks(model.__class__)
    return Layers(obstacle, random, causal)


@functools.cache
def _is_known(cls: Any) -> bool:
    if issubclass(cls, torch.nn.Conv1d | torch.nn.RNNBase):
        return False
    # A subclass of the backbone's own class is outside the packing.
    return cls.__module__.partition(".")[0] in KNOWN_PACKAGES or hasattr(cls, "packattn_wraps")


def _draws_at_random(module: torch.nn.Module, own: dict[str, Any]) -> bool:
    names = ("p",) if isinstance(module, torch.nn.Dropout) else _random_names(tuple(own))
    return any(isinstance(own[name], float | int) and own[name] > 0 for name in names)


@functools.cache
def _random_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(RANDOM.search, names))


@functools.cache
def _builds_two_way_masks(cls: Any) -> bool:
    return any("create_bidirectional_mask" in vars(sys.modules[base.__module__]) for base in shipped_classes(cls))


def is_causal(call: Call, layers: Layers) -> bool:
    return layers.causal and call.inputs.get("is_causal", getattr(call.model.config, "is_causal", None)) is not False


def why_not_shared(call: Call, layers: Layers) -> str | None:
    model, inputs = call.model, call.inputs
    if not is_causal(call, layers):
        return "the model attends both ways"
    if layers.random:
        return f"each row needs its own dropout or noise, in {layers.random}"
    if inputs.get(OF_PICTURES) is not None:
        return "its pictures enter several layers"
    if getattr(model.config, "prefix_lm", False) and inputs.get("token_type_ids") is not None:
        return "its token_type_ids shape its mask"
    given = call.outermost().inputs.values()
    if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in given):
        return "each row of its inputs needs its own gradient"
    return limits.why_no_tree(model)


def window(config: Any) -> int | None:
    """The least distance at which a layer stops seeing a token. Masked tokens count towards it."""
    if is_hybrid(config):
        return 1
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    names = ("sliding_window", "attention_chunk_size", "floor_scale")
    sizes = [getattr(layer, name, None) for layer in layers for name in names]
    sizes.append(getattr(config, "local_attention", 0) // 2)
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def ignores_shift(config: Any) -> bool:
    """Whether adding one number to all of a text's positions changes nothing."""
    return config.model_type in IGNORE_SHIFT and not rope_limits(config)
