"""The model's default backend, under the name `packattn_auto`.

A layer tells by its mask alone which backend it is on, since checkpointing runs it again outside its model's call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from packattn.compat.torch import is_abstract
from packattn.hf import attention
from packattn.hf.batch.documents import restrict
from packattn.hf.batch.marks import MARKS
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.models.signature import eager_attention
from packattn.hf.models.towers import given_offsets
from packattn.hf.patch.running import thread
from packattn.hf.reason import holds

# The classes of the configurations whose models have no SDPA.
EAGER: set[type] = set()
# The marks that a layer was given within a model's call, and that are known to start no document.
_unpacked = WeakIdKeyDictionary()
_ATTENTION, _MASKS = AttentionInterface(), AttentionMaskInterface()


def create_mask(**arguments: Any) -> Tensor | None:
    config = arguments.get("config")
    if getattr(config, "num_kv_shared_layers", None):
        # Gemma 4 may drop queries. It knows not to when there is no mask, but only under the name "sdpa".
        arguments["allow_is_causal_skip"] = False
    return _MASKS["eager" if type(config) in EAGER else "sdpa"](**arguments)


def as_tensors(mask: Any) -> Any:
    """The masks that an outer model has planned for a backbone which then takes the default backend."""
    if isinstance(mask, dict):
        return {layer_type: as_tensors(each) for layer_type, each in mask.items()}
    return mask.to_dense() if isinstance(mask, PackattnMask) else mask


def attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    mask = attention_mask
    if (offsets := given_offsets(module, keywords)) is not None:
        # A tower hands its layers whatever its model was given, which SDPA would ignore.
        options = {
            name: keywords[name] for name in ("dropout", "scaling", "is_causal", "max_length_q") if name in keywords
        }
        return attention.attention_forward(module, query, key, value, mask, *args, cu_seq_lens_q=offsets, **options)
    if isinstance(mask, PackattnMask) or _is_told_of_documents(module, query, keywords):
        return attention.attention_forward(module, query, key, value, mask, *args, **keywords)
    if (selected := keywords.pop("indices", None)) is not None and selected.dim() == 3 and mask is not None:
        # On transformers 5.17, a model that selects keys leaves it to a backend of another name to hide the others.
        hidden = selected.new_zeros((*selected.shape[:2], key.shape[2] + 1), dtype=torch.bool)
        mask = restrict(mask, hidden.scatter(2, selected.long() % hidden.shape[2], True)[:, None, :, :-1])
    if type(getattr(module, "config", None)) not in EAGER:
        # SDPA has no softcap, which transformers 5.17 leaves out in silence.
        function = attention.attention_forward if keywords.get("softcap") else _ATTENTION["sdpa"]
    else:
        function = eager_attention(type(module)) or attention.attention_forward
        if isinstance(mask, Tensor) and mask.dtype == torch.bool:
            mask = restrict(query.new_zeros(()), mask)
    return function(module, query, key, value, mask, *args, **keywords)


def _is_told_of_documents(module: Any, query: Tensor, keywords: dict[str, Any]) -> bool:
    """A layer that is called directly, or past the wrapper, may be given marks that no model has read."""
    if query.shape[2] == 1:
        return False
    marks = {name: keywords[name] for name in MARKS[1:] if isinstance(keywords.get(name), Tensor)}
    call = thread.call
    is_read = len(thread.generating) > 0 or (call is not None and call.on_default)
    if len(marks) == 0 or is_abstract(query):
        return len(marks) > 0 and not is_read
    is_known = is_read and (call is None or call.signature.shipped)
    if not is_known and not all(mark in _unpacked for mark in marks.values()):
        starts = attention.read_marks(module, query, marks).starts
        if starts is not None and holds(starts):
            return True
    if call is not None:
        _unpacked.update((mark, True) for mark in marks.values())
    return False
