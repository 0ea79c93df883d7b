"""The reasons for a call to stay on the default backend, and for its prefixes not to be shared."""

from typing import Any

import torch
from torch import Tensor

from packattn.compat.torch import is_abstract, is_exported_or_transformed
from packattn.hf.auto.inputs import OF_EACH_TOKEN
from packattn.hf.batch.caches import is_empty
from packattn.hf.batch.call import Call
from packattn.hf.batch.inputs import is_marked, own_keywords
from packattn.hf.batch.marks import BOUNDARIES, CACHES, PASSING_THROUGH, Batch, given_cache
from packattn.hf.models import families, pictures, towers
from packattn.hf.models.layers import Layers, has_unknown_hooks
from packattn.hf.reason import UNPACK, Reason, holds, refuse

CACHE = Reason("it has a cache that holds tokens, or that packattn cannot fill")
TRACED = Reason("it is exported, traced or transformed")


def why_default(call: Call, batch: Batch, tokens: Tensor, in_compiled: bool) -> Reason | None:
    """What the inputs and the configuration say. The compiler can trace this."""
    profile, inputs = call.profile, call.given
    if call.model.packattn_stands_in:
        return Reason(call.model.packattn_stands_in)
    if is_exported_or_transformed(tokens):
        return TRACED
    if call.asks_for_cache() and (in_compiled or not _starts_cache(call, tokens)):
        return CACHE
    if inputs.get("output_attentions"):
        return Reason("it asks for attention weights")
    if inputs.get("return_shared_kv_states") or inputs.get("shared_kv_states") is not None:
        return Reason("it shares its keys with a drafter")
    if isinstance(batch.mask, Tensor) and batch.mask.shape[1:] != batch.shape[1:]:
        return Reason(f"its mask is {batch.mask.dim()}-D" if batch.mask.dim() != 2 else "its mask is not of its tokens")
    if batch.is_dense():
        return Reason("its mask is 4-D")
    if batch.positions is not None and batch.positions.shape[-1:] != batch.shape[1:]:
        return Reason("its positions are not of its tokens")
    if not call.signature.shipped:
        return None
    ignored = own_keywords(call) if is_marked(call.chain()[-1].batch or batch) else ()
    for name in inputs:
        is_declared = name in call.signature.declared
        if not profile.is_backbone and (is_declared or name in ("input_ids", "inputs_embeds")):
            continue
        known = (*OF_EACH_TOKEN, *BOUNDARIES, "attention_mask", "position_ids") if is_declared else PASSING_THROUGH
        if name not in known and name not in ignored and isinstance(inputs[name], Tensor):
            return Reason(f"packattn cannot pack its {name}", None if is_declared else f"Leave {name} out of the call")
    # The outermost of such models looks, since it is the one that must not plan the mask.
    if _has_prefix(call) and (call.within is None or not _has_prefix(call.within)):
        gaps = pictures.prefix_has_gaps(profile, inputs, batch, exact=True)
        if gaps is None or is_abstract(tokens) or holds(gaps):
            return Reason("its token_type_ids do not mark one prompt that sees both ways")
    return families.why_not_auto(profile.text_config, _has_prefix(call))


def _starts_cache(call: Call, tokens: Tensor) -> bool:
    """Whether it is the first pass over some prompts, and no step of decoding."""
    if tokens.shape[1] == 1 or is_abstract(tokens) or call.profile.is_checkpointing:
        return False
    return all(is_empty(given_cache(each.given)) for each in (call, call.outermost()))


def _has_prefix(call: Call) -> bool:
    """Whether its layers attend as far ahead as the masks of a model such as PaliGemma let them."""
    return any(each.signature.shipped and each.profile.config.model_type in families.PREFIXED for each in call.chain())


def why_layers_need_default(call: Call, layers: Layers) -> Reason | None:
    """What the walk through a backbone says."""
    if layers.obstacle:
        return layers.obstacle
    config = call.profile.config
    has_cross_layers = families.has_cross_attention(config) or hasattr(config, "decoder_layers")
    may_see_ahead = has_cross_layers or call.model.packattn_may_see_ahead or _has_prefix(call)
    if False in layers.directions and not may_see_ahead:
        return Reason("its layers attend both ways, and its mask does not")
    if not towers.has_fused_sdpa():
        return Reason("the script has turned SDPA's fused kernels off, as second derivatives need")
    if "position_ids" not in call.signature.declared and not families.is_hybrid(config):
        return Reason(f"{call.profile.name} takes no position_ids")
    if call.asks_for_cache():
        return None if families.has_rows_in_cache(config) else CACHE
    if call.within is None and slices_queries(call):
        return Reason("it returns only its last tokens")
    if call.fills_cache_by_default() and not families.has_plain_cache(config) and not call.has_labels():
        return Reason("the script may use its cache, which only its own code can fill", "If not, pass use_cache=False")
    return None


def slices_queries(call: Call) -> bool:
    """Gemma 4 runs its last layers on the tokens whose logits are kept, and on no other."""
    kept = call.given.get("logits_to_keep")
    return isinstance(kept, int) and kept > 0 and bool(getattr(call.profile.config, "num_kv_shared_layers", 0))


def is_unpacked(batch: Batch, reason: Reason | None = None) -> bool:
    """Whether each row is one text, so that the default backend would get it right. This waits for a GPU."""
    flag = batch.may_be_packed()
    if flag is None or not is_abstract(flag):
        return flag is None or not holds(flag)
    # A graph cannot choose. It keeps packattn's kernels for a caller who may pack, and otherwise refuses packed rows.
    if batch.has_boundaries or (batch.positions is not None and reason != TRACED):
        return False
    refuse(flag, f'this graph has the default backend, so packed documents would mix. Use "packattn". {UNPACK}')
    return True


def is_causal(call: Call, layers: Layers) -> bool:
    causal = layers.directions == {True} if layers.directions else not call.model.packattn_may_see_ahead
    return (causal or _has_prefix(call)) and call.given.get(
        "is_causal", getattr(call.profile.config, "is_causal", None)
    ) is not False


def why_rows_differ(call: Call, layers: Layers, is_quiet: bool) -> str | None:
    """Why tokens with equal inputs may not have equal results and gradients."""
    if layers.noise:
        return f"each row needs its own dropout or noise, in {layers.noise}"
    if not is_quiet:
        return "a layer or hook of the user's may draw noise"
    if not torch.is_grad_enabled():
        return None
    if _needs_gradient({name: value for name, value in call.outermost().given.items() if name not in CACHES}):
        return "each row of its inputs needs its own gradient"
    if call.within is not None and _needs_gradient(call.given.get("inputs_embeds")):
        parts = [part for part in call.within.model.children() if part is not call.model]
        if has_unknown_hooks(parts):
            return "a hook of the user's may take each picture's own gradient"
    return None


def _needs_gradient(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_needs_gradient, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.requires_grad


def why_no_tree(call: Call, causal: bool) -> str | None:
    return families.why_no_tree(call.profile.config) if causal else "the model attends both ways"


def wants_hidden_states(call: Call) -> bool:
    asked = call.given.get("output_hidden_states")
    asked = getattr(call.profile.config, "output_hidden_states", False) if asked is None else asked
    return asked is not False and asked is not None
