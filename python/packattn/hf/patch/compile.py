"""Gives each backbone within a model a compiled function for each kind of call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from packattn.compat.dynamo import allow_side_effects_under_checkpoint, own_code
from packattn.compat.transformers import install_output_hooks
from packattn.hf.models.profile import chosen_backend, is_backbone, is_checkpointing
from packattn.hf.state import wrapped_models


def compile_backbones(model: torch.nn.Module, **options: Any) -> None:
    backbones = [each for each in wrapped_models(model) if is_backbone(each) and chosen_backend(each)]
    if not backbones:
        raise ValueError(
            f"packattn: {type(model).__name__} holds no text model that uses packattn. "
            'Load it with attn_implementation="packattn_auto" or "packattn"'
        )
    for backbone in backbones:
        install_output_hooks(backbone)
        _compile(type(backbone), options, None)  # Bad options raise here, and not in the first step.
        backbone.packattn_state.compiled = functools.cache(functools.partial(_compile, type(backbone), options))


def _compile(cls: type, options: dict[str, Any], kind: Hashable) -> Callable[..., Any]:
    """Dynamo keeps only a few graphs for one function, and a script may make more kinds of call than that."""

    def layers(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_checkpointing(model):
            allow_side_effects_under_checkpoint()
        return forward(model, *args, **kwargs)

    return torch.compile(own_code(layers, cls), **options)
