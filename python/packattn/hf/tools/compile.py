"""`packattn.compile`: compiles a model's backbone, beneath all that reads or packs its batch."""

from typing import Any

import torch


def compile(model: torch.nn.Module, *, fullgraph: bool = True, **options: Any) -> None:
    """Compile the backbone of a transformers model that uses packattn, in place.

    What trainers put around the backbone stays eager, and so cannot break its graph. Calls that pass a cache or ask for
    one, as `generate` does, stay eager too. Adapters and gradient checkpointing may be added before or after.

    Args:
        model: The model, or any module that holds it, such as a `PeftModel` or a `SentenceTransformer`.
        fullgraph: Raise on a graph break. Turn it off under FSDP2, whose hooks run between the layers.
        options: The other keywords of `torch.compile`.
    """
    from packattn.hf.patch.compile import compile_backbones

    compile_backbones(model, fullgraph=fullgraph, **options)
