"""`packattn.compile`: compiles a model's backbone, beneath all that reads or packs its batch."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

# For each backbone, a compiled function of its `forward`, itself and its arguments. A copy of a model has none.
compiled_backbones: WeakKeyDictionary[torch.nn.Module, Callable[..., Any]] = WeakKeyDictionary()


def compile(model: torch.nn.Module, *, fullgraph: bool = True, **options: Any) -> None:
    """Compile the backbone of a transformers model that uses packattn, in place.

    What trainers put around the backbone stays eager, and so cannot break its graph. Calls that pass a cache or ask for
    one, as `generate` does, stay eager too. Adapters and gradient checkpointing may be added before or after.

    Args:
        model: The model, or any module that holds it, such as a `PeftModel` or a `SentenceTransformer`.
        fullgraph: Raise on a graph break. Turn it off under FSDP2, whose hooks run between the layers.
        options: The other keywords of `torch.compile`.
    """
    from packattn.compat.dynamo import own_code
    from packattn.compat.transformers import install_output_hooks
    from packattn.hf.call import prepare_trace
    from packattn.hf.traits import chosen_backend, is_backbone

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"packattn: model must be a torch.nn.Module, such as trainer.model, got {type(model).__name__}")
    wrapped: list[Any] = [each for each in model.modules() if hasattr(type(each), "packattn_wraps")]
    backbones = [each for each in wrapped if is_backbone(each) and chosen_backend(each.config)]
    if not backbones:
        raise ValueError(
            f"packattn: {type(model).__name__} holds no text model that uses packattn. "
            'Load it with attn_implementation="packattn_auto" or "packattn"'
        )
    for backbone in backbones:

        def layers(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
            prepare_trace(model)
            return forward(model, *args, **kwargs)

        install_output_hooks(backbone)
        compiled_backbones[backbone] = torch.compile(own_code(layers, type(backbone)), fullgraph=fullgraph, **options)
