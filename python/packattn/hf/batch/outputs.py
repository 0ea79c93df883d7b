"""Keeps what a model returns for a packed row from being taken for one document's."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils import ModelOutput

from packattn.hf.batch.deferred_cache import DeferredCache
from packattn.hf.batch.marks import HOLDS_PACK, Batch
from packattn.hf.reason import UNPACK, refuse


def mark_caches(output: Any, given: Any, batch: Batch) -> None:
    """Record on the cache that was given, or else on any that is returned, whether it holds a packed row."""
    values = output.values() if isinstance(output, ModelOutput) else output if isinstance(output, tuple) else ()
    for cache in values if given is None else [given]:
        if not isinstance(cache, Cache) or (isinstance(cache, DeferredCache) and cache.debt is not None):
            continue
        packed = None if batch.starts is None else batch.starts.any()
        if packed is not None and torch.compiler.is_compiling() and cache.is_compileable:
            # The next replay of a CUDA graph would overwrite a tensor that was kept.
            refuse(packed, f"a compiled model cannot fill a static cache with packed documents. {UNPACK}")
            packed = None
        if packed is not None or getattr(cache, HOLDS_PACK, None) is not None:
            setattr(cache, HOLDS_PACK, packed)


def without_pooled(output: Any, starts: Tensor) -> Any:
    """A pooler's vector for a packed row becomes NaN."""
    is_named = isinstance(output, ModelOutput)
    pooled = (
        output.get("pooler_output") if is_named else output[1] if isinstance(output, tuple) and output[1:] else None
    )
    if (
        not isinstance(pooled, Tensor)
        or not pooled.is_floating_point()
        or pooled.dim() != 2
        or pooled.shape[0] != starts.shape[0]
    ):
        return output
    pooled = pooled.masked_fill(starts.any(1, keepdim=True).to(pooled.device), torch.nan)
    if not is_named:
        return output[0], pooled, *output[2:]
    output["pooler_output"] = pooled
    return output
