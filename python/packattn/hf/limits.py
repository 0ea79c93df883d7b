"""What a model would get wrong in a packed row however attention is masked, and so must refuse."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from packattn.compat.transformers import calls_a_backend
from packattn.hf.batch import BOUNDARIES, Batch, given_cache
from packattn.hf.documents import UNPACK, refuse
from packattn.hf.route import is_hybrid
from packattn.hf.selected_keys import selects_keys
from packattn.hf.traits import Traits, first_position, rope_limits, shipped_classes
from packattn.hf.tree_mask import TreeMask

ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# These mix tokens outside attention, and their `layer_types` do not show it.
HIDDEN_HYBRIDS = ("blt", "recurrent_gemma")
PROMPT_METHODS = {
    "PROMPT_TUNING": "prompt tuning",
    "P_TUNING": "P-tuning",
    "PREFIX_TUNING": "prefix tuning",
    "MULTITASK_PROMPT_TUNING": "multitask prompt tuning",
}


def check_selection(model: PreTrainedModel) -> None:
    """Refuse a text model that computes attention itself. A vision or audio tower that does is harmless."""
    shipped = [base for base in shipped_classes(type(model)) if base.__module__.startswith("transformers.models.")]
    if not shipped:
        return
    reads_text = model.main_input_name == "input_ids" and "vocab_size" in vars(model.config)
    # Some look the implementation up in a table of their own classes, which may be for a vision tower alone.
    tables = [name for name in vars(sys.modules[shipped[0].__module__]) if name.endswith("ATTENTION_CLASSES")]
    has_table = any("VISION" not in name or not reads_text for name in tables)
    if has_table or (reads_text and not calls_a_backend(shipped[0])):
        raise ValueError(
            f"packattn: {type(model).__name__} computes attention itself, and would never call packattn. "
            'Load it with attn_implementation="sdpa" or "eager", and do not pack its rows'
        )


def why_layers_mix(config: PreTrainedConfig) -> str | None:
    """Why this configuration's layers would carry one document into the next, if they would."""
    name = config.model_type
    other_layers = [kind for kind in getattr(config, "layer_types", None) or () if kind not in ATTENTION_LAYERS]
    if other_layers or name in HIDDEN_HYBRIDS or getattr(config, "trigram_input", False):
        kind = other_layers[0] if other_layers else "recurrent or n-gram"
        return f"{name} has {kind} layers, which would carry one packed document into the next"
    if getattr(config, "is_encoder_decoder", False):
        return f"{name} is an encoder-decoder, whose cross attention would mix packed documents"
    return None


def why_never_packed(config: PreTrainedConfig) -> str | None:
    """As `why_layers_mix`, but for the layers that packattn has operators for."""
    is_served = is_hybrid(config) or (selects_keys(config) and not getattr(config, "ple_layer_ids", None))
    return None if is_served else why_layers_mix(config)


def why_adapter_counts_rows(model: Any) -> str | None:
    """Why an adapter of PEFT's on this model takes a row for one text, if one does."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            method = PROMPT_METHODS.get(config.peft_type.value, config.peft_type.value)
            return f"PEFT's {method} puts its virtual tokens before each row, and not before each packed document"
        if getattr(config, "alora_invocation_tokens", None):
            return "PEFT's activated LoRA looks for its invocation once in each row, and not in each packed document"
    return None


def check_model(model: Any, traits: Traits, starts: Tensor, wait: bool) -> None:
    """The refusals of every model that packed tokens pass through."""
    for reason in (why_adapter_counts_rows(model), why_never_packed(model.config)):
        if reason:
            refuse(starts, f"{reason}. {UNPACK}", wait)
    if traits.one_result_a_row:
        message = "gives one result a row, not one a packed document. Run its base model and call"
        refuse(starts, f"{type(model).__name__} {message} packattn.pool_documents, or pad the batch", wait)


def check_rope(config: PreTrainedConfig, batch: Batch, wait: bool) -> None:
    starts, positions = batch.starts, batch.positions
    assert starts is not None
    for kind, limit in rope_limits(config):
        refuse(
            starts & (starts.shape[1] > limit if positions is None else (positions >= limit).any().to(starts.device)),
            f"{config.model_type}'s {kind} rotary embedding follows the longest document in the batch, which would "
            "change the others. Run each document that is longer than the model's original context in its own batch",
            wait,
        )


def check_backbone(
    model: PreTrainedModel, inputs: Mapping[str, Any], traits: Traits, batch: Batch, wait: bool, routed: bool = False
) -> None:
    """The refusals of the innermost model, which embeds the tokens and their positions."""
    name, config, starts, positions = type(model).__name__, model.config, batch.starts, batch.positions
    assert starts is not None
    positions = None if positions is None else positions.to(starts.device)
    check_rope(config, batch, wait)
    if is_hybrid(config) and not routed:
        refuse(
            starts,
            f"{config.model_type} has convolution or recurrent layers, which would carry one packed document into the "
            "next. They can be packed by position_ids, with the model's own forward and no cache or 4-D mask",
            wait,
        )
    needs_none = routed or hasattr(config, "relative_attention_num_buckets")
    if "position_ids" not in traits.declared and not needs_none:
        message = f"{name} takes no position_ids, so it cannot restart them for each packed document. {UNPACK}"
        refuse(starts, message, wait)
    elif positions is None and "position_ids" in traits.declared and not batch.is_dense():
        refuse(starts, "pass position_ids with a mask of segment ids: see packattn.position_ids_from_mask")
    elif positions is not None and (first := first_position(model)):
        refuse(
            starts & (positions < first),
            f"{name}'s positions start at {first}, so those of each packed document must too. "
            f"Use DataCollatorWithFlattening(position_ids_start={first})",
            wait,
        )
    if getattr(config, "token_dropout", False) and inputs.get("input_ids") is not None:
        refuse(
            starts & (inputs["input_ids"] == config.mask_token_id).any(1, keepdim=True),
            f"{name}'s token_dropout rescales a whole row by its share of mask tokens. {UNPACK}",
            wait,
        )


def check_tree(model: PreTrainedModel, inputs: Mapping[str, Any], shape: tuple[int, int], tree: TreeMask) -> None:
    """What a tree rules out, beyond all that packed documents do."""
    if shape != tree.positions.shape:
        raise ValueError(
            f"packattn: attention_mask is a tree of shape {list(tree.positions.shape)}, but {type(model).__name__} "
            f"has tokens of shape {list(shape)}. Pass all of one pack's inputs"
        )
    if reason := why_no_tree(model):
        raise ValueError(f"packattn: {reason}, so it cannot take a tree. {UNPACK}")
    if inputs.get("labels") is not None:
        raise ValueError(
            "packattn: labels give each token one successor, and in a tree it may have several. "
            "Leave them out, and compute the loss from pack.log_probs(logits)"
        )
    if given_cache(inputs) is not None or inputs.get("use_cache"):
        raise ValueError(
            "packattn: a cache holds one sequence a row, so a tree can neither fill nor continue one. "
            "Leave out past_key_values and use_cache"
        )
    if isinstance(kept := inputs.get("logits_to_keep"), int) and kept:
        raise ValueError(
            f"packattn: logits_to_keep={kept} counts from the end of the row, which in a tree is one branch's. "
            "Give pack_prefixes the prompt_lengths, and pass pack.logits_to_keep"
        )
    for name in BOUNDARIES:
        if inputs.get(name) is not None:
            raise ValueError(f"packattn: a tree marks its own documents, so leave out {name}")


def why_no_tree(model: PreTrainedModel) -> str | None:
    for option in ("attention_chunk_size", "alibi"):
        if getattr(model.config.get_text_config(), option, None):
            return f"{type(model).__name__}'s {option} counts tokens by their index in the row"
    return None


def check_applied(model: PreTrainedModel, starts: Tensor | None, applied: Tensor | None) -> None:
    """After a forward: every document must have reached a mask."""
    if starts is not None and starts is not applied:
        refuse(
            starts if applied is None else starts & ~applied.to(starts.device),
            f"{type(model).__name__} did not ask packattn to mask its packed documents, so they would mix. {UNPACK}",
        )
