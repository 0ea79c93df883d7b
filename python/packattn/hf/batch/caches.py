"""What kind of cache a call has been given, and whether it holds tokens."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from packattn.hf.models.allow_list import PLUMBING, strangers

PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)


def is_empty(cache: Any) -> bool:
    """Whether there is no cache, or an empty one of the usual two classes. For one that was reset, this waits."""
    if cache is None:
        return all(map(has_own_update, (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)))
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        return False
    if not all(map(has_own_update, (cache, *cache.layers, cache.layer_class_to_replicate))):
        return False
    return is_unused(cache) or (is_plain(cache) and not cache.get_seq_length())


def has_own_update(part: Any) -> bool:
    """Whether a cache or a layer gives back what it is given. A script may have it quantise that, say."""
    update = getattr(part, "update", None)
    return update is None or not strangers(update, ("transformers.", *PLUMBING))


def is_plain(cache: Any) -> bool:
    """Whether its layers hold keys and values, and nothing else."""
    return all(type(layer) in PLAIN_LAYERS for layer in cache.layers)


def is_unused(cache: Any) -> bool:
    """Whether no layer has made room for a batch."""
    values = [value for layer in cache.layers for value in vars(layer).values()]
    parts = [part for value in values for part in (value.values() if isinstance(value, dict) else [value])]
    return not any(isinstance(part, Tensor) and part.dim() > 0 for part in parts)
