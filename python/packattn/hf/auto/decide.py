"""The reasons for a call to stay on the default backend, and for its prefixes not to be shared."""

import torch
from torch import Tensor

from packattn.compat.torch import is_abstract, is_exported_or_transformed
from packattn.hf.batch.call import Call
from packattn.hf.batch.inputs import is_marked, own_keywords
from packattn.hf.batch.marks import BOUNDARIES, PASSING_THROUGH, Batch
from packattn.hf.models import families
from packattn.hf.models.layers import Layers
from packattn.hf.reason import UNPACK, Reason, holds, refuse

# A backbone's inputs that are `[B, T, ...]`.
OF_EACH_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "per_layer_inputs", "visual_pos_masks")
# Qwen3-VL's, with one entry for each token of a picture, in order.
OF_PICTURES = "deepstack_visual_embeds"
CACHE = Reason("the call passes a cache or asks for one")
TRACED = Reason("it is exported, traced or transformed")


def why_default(call: Call, batch: Batch, tokens: Tensor) -> Reason | None:
    """What the inputs and the configuration say. The compiler can trace this."""
    profile, inputs = call.profile, call.given
    if call.model.packattn_stands_in:
        return Reason(call.model.packattn_stands_in)
    if is_exported_or_transformed(tokens):
        return TRACED
    if call.asks_for_cache():
        return CACHE
    if inputs.get("output_attentions"):
        return Reason("it asks for attention weights")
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
    return families.why_not_auto(profile.text_config)


def why_layers_need_default(call: Call, layers: Layers) -> Reason | None:
    """What the walk through a backbone says."""
    if layers.obstacle:
        return layers.obstacle
    config = call.profile.config
    has_cross_layers = families.has_cross_attention(config) or hasattr(config, "decoder_layers")
    if False in layers.directions and not has_cross_layers and not call.model.packattn_may_see_ahead:
        return Reason("its layers attend both ways, and its mask does not")
    if not torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.mem_efficient_sdp_enabled():
        return Reason("the script has turned SDPA's fused kernels off, as second derivatives need")
    if "position_ids" not in call.signature.declared and not families.is_hybrid(config):
        return Reason(f"{call.profile.name} takes no position_ids")
    if call.fills_cache_by_default() and not families.has_plain_cache(config) and not call.has_labels():
        return Reason("the script may use its cache, which only its own code can fill", "If not, pass use_cache=False")
    return None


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
    return causal and call.given.get("is_causal", getattr(call.profile.config, "is_causal", None)) is not False


def why_rows_differ(call: Call, layers: Layers, is_quiet: bool) -> str | None:
    """Why tokens with equal inputs may not have equal results and gradients."""
    if layers.noise:
        return f"each row needs its own dropout or noise, in {layers.noise}"
    if not is_quiet:
        return "a layer or hook of the user's may draw noise"
    given = call.outermost().given.values()
    if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in given):
        return "each row of its inputs needs its own gradient"
    return None


def why_no_tree(call: Call, causal: bool) -> str | None:
    config = call.profile.config
    if not causal:
        return "the model attends both ways"
    if call.given.get(OF_PICTURES) is not None:
        return "its pictures enter several layers"
    return families.why_no_tree(config)


def wants_hidden_states(call: Call) -> bool:
    asked = call.given.get("output_hidden_states")
    asked = getattr(call.profile.config, "output_hidden_states", False) if asked is None else asked
    return asked is not False and asked is not None
