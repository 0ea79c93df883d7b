"""The call that each thread is running.

transformers drops the documents on the way to a backend: it ignores `position_ids` when there is a cache or a 2-D mask,
never passes `cu_seq_lens_q` to a mask function, and casts segment ids to booleans. It gives the mask function nothing
of the caller's either. So each thread keeps the call that it is running, and only a mask of that model looks at it.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from packattn.compat.torch import hide_from_dynamo
from packattn.hf.batch.caches import is_empty
from packattn.hf.batch.call import Call
from packattn.hf.batch.marks import find_tokens, given_cache
from packattn.hf.batch.spare_room import Growing
from packattn.hf.models.families import is_tower, may_pack_prompts


class _Thread(threading.local):
    def __init__(self) -> None:
        # Set from the start in each thread: an attribute that appeared with the first call would recompile the second.
        self.call: Call | None = None
        self.generating: tuple[Any, ...] = ()
        """The models that `generate` is running, having checked its prompts."""
        self.growing: list[Growing] | None = None
        """The layers of their caches that have spare room until it ends, if they may."""


thread = _Thread()


@hide_from_dynamo
def is_generating(model: Any) -> bool:
    return any(each is model for each in thread.generating)


@hide_from_dynamo
def is_decoding(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether this is a call of `generate`'s that has nothing to save: any but its first pass and its pictures."""
    if thread.call is not None or not is_generating(model):
        return False
    if torch.compiler.is_compiling():
        return True
    if (tokens := find_tokens(inputs)) is None:
        return not is_tower(model.config)
    mask = inputs.get("attention_mask")
    is_padding = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
    return not (is_padding and inputs.get("use_cache") and is_first_pass(model, tokens, given_cache(inputs)))


def is_first_pass(model: Any, tokens: Tensor, cache: Any) -> bool:
    return tokens.shape[1] > 1 and may_pack_prompts(model.config) and is_empty(cache)


def skips_selection(config: Any) -> bool:
    """Whether a model that selects keys is running on packattn, which has checked that every query selects all."""
    call = thread.call
    return call is not None and call.profile.config is config and call.runs_layers() and not call.on_default
