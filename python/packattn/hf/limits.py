"""What a model would get wrong in a packed row however attention is masked, and so must refuse."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from packattn.hf.documents import Marks, positions_within, refuse
from packattn.hf.tree import TreeMask

UNPACK = "Pad the batch instead, with one sequence a row"
ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# These mix tokens outside attention, and their `layer_types` do not show it.
HIDDEN_HYBRIDS = ("blt", "recurrent_gemma")
ONE_RESULT_A_ROW = (
    "ForSequenceClassification",
    "ForMultipleChoice",
    "ForQuestionAnswering",
    "ForNextSentencePrediction",
)


class Traits(NamedTuple):
    """Of a class that defines `forward`."""

    takes_positions: bool
    one_result_a_row: bool

    @staticmethod
    def of(cls: type) -> "Traits":
        own, *inherited = (inspect.signature(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base))
        hands_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.parameters.values())
        takes_positions = any("position_ids" in each.parameters for each in ([own, *inherited] if hands_on else [own]))
        return Traits(takes_positions, cls.__name__.endswith(ONE_RESULT_A_ROW))


def check_selection(model: PreTrainedModel) -> None:
    """Refuse a text model that computes attention itself. A vision or audio tower that does is harmless."""
    shipped: list[Any] = [base for base in type(model).__mro__ if base.__module__.startswith("transformers.models.")]
    if not shipped:
        return
    config = model.config
    reads_text = model.main_input_name == "input_ids" and "vocab_size" in vars(config)
    # Some look the implementation up in a table of their own classes, which may be for a vision tower alone.
    tables = [name for name in vars(sys.modules[shipped[0].__module__]) if name.endswith("ATTENTION_CLASSES")]
    has_table = any("VISION" not in name or not reads_text for name in tables)
    if has_table or (reads_text and not shipped[0]._can_set_attn_implementation()):
        raise ValueError(
            f"packattn: {type(model).__name__} computes attention itself, and would never call packattn. "
            'Load it with attn_implementation="sdpa" or "eager", and do not pack its rows'
        )


def may_ignore_its_mask(model: PreTrainedModel) -> bool:
    """Whether this is a text model that builds no mask through transformers, and so might run a tree as one text."""
    modules = {sys.modules.get(base.__module__) for base in type(model).__mro__ if base not in PreTrainedModel.__mro__}
    builders = (name for module in modules if module for name in vars(module) if name.startswith("create_"))
    return "vocab_size" in vars(model.config) and not any(name.endswith("_mask") for name in builders)


def check_config(config: PreTrainedConfig, position_ids: Tensor | None, starts: Tensor) -> None:
    name = config.model_type
    other_layers = [kind for kind in getattr(config, "layer_types", None) or () if kind not in ATTENTION_LAYERS]
    if other_layers or name in HIDDEN_HYBRIDS or getattr(config, "trigram_input", False):
        kind = other_layers[0] if other_layers else "recurrent or n-gram"
        refuse(starts, f"{name} has {kind} layers, which would carry one packed document into the next. {UNPACK}")
    if getattr(config, "is_encoder_decoder", False):
        refuse(starts, f"{name} is an encoder-decoder, whose cross attention would mix packed documents. {UNPACK}")
    for rope in _rope_parameters(config):
        kind = rope.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            limit = rope["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
            beyond = starts.shape[1] > limit if position_ids is None else (position_ids >= limit).any()
            refuse(
                starts & beyond,
                f"{name}'s {kind} rotary embedding follows the longest document in the batch, which would change the "
                "others. Run each document that is longer than the model's original context in a batch of its own",
            )


def check_call(
    model: PreTrainedModel,
    inputs: Mapping[str, Any],
    position_ids: Tensor | None,
    starts: Tensor,
    traits: Traits,
) -> None:
    name, config = type(model).__name__, model.config
    if traits.one_result_a_row:
        refuse(
            starts,
            f"{name} gives one result a row, not one a packed document. "
            "Run its base model and call packattn.pool_documents, or pad the batch",
        )
    if model.base_model is not model and isinstance(model.base_model, PreTrainedModel):
        return
    check_config(config, position_ids, starts)
    if not traits.takes_positions and not hasattr(config, "relative_attention_num_buckets") and not _has_parts(model):
        refuse(starts, f"{name} takes no position_ids, so it cannot restart them for each packed document. {UNPACK}")
    elif position_ids is None and traits.takes_positions and not _has_parts(model):
        refuse(starts, "pass position_ids with a mask of segment ids: see packattn.position_ids_from_mask", wait=False)
    elif position_ids is not None and (first := first_position(model)):
        refuse(
            starts & (position_ids < first),
            f"{name}'s positions start at {first}, so those of each packed document must too. "
            f"Use DataCollatorWithFlattening(position_ids_start={first})",
        )
    if getattr(config, "token_dropout", False) and inputs.get("input_ids") is not None:
        refuse(
            starts & (inputs["input_ids"] == config.mask_token_id).any(1, keepdim=True),
            f"{name}'s token_dropout rescales a whole row by its share of mask tokens. {UNPACK}",
        )
    has_pictures = inputs.get("image_grid_thw") is not None or inputs.get("video_grid_thw") is not None
    if has_pictures and hasattr(model, "get_rope_index") and position_ids is not None and position_ids.dim() < 3:
        refuse(
            starts, f"{name} needs [3, batch, length] position_ids for pictures: join each document's get_rope_index"
        )


def check_tree(model: PreTrainedModel, inputs: Mapping[str, Any], shape: tuple[int, int], tree: TreeMask) -> None:
    """What a tree rules out, beyond all that packed documents do."""
    if shape != tree.positions.shape:
        raise ValueError(
            f"packattn: attention_mask is a tree of shape {list(tree.positions.shape)}, but {type(model).__name__} "
            f"has tokens of shape {list(shape)}. Pass all of one pack's inputs"
        )
    for option in ("attention_chunk_size", "alibi"):
        if getattr(model.config.get_text_config(), option, None):
            raise ValueError(
                f"packattn: {type(model).__name__}'s {option} counts tokens by their index in the row, "
                f"so it cannot take a tree. {UNPACK}"
            )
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
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"):
        if inputs.get(name) is not None:
            raise ValueError(f"packattn: a tree marks its own documents, so leave out {name}")


def check_applied(model: PreTrainedModel, starts: Tensor | None, applied: Tensor | None) -> None:
    """After a forward: every document must have reached a mask."""
    if starts is not None and starts is not applied:
        refuse(
            starts if applied is None else starts & ~applied.to(starts.device),
            f"{type(model).__name__} did not ask packattn to mask its packed documents, so they would mix. {UNPACK}",
            wait=False,
        )


def default_positions(model: PreTrainedModel, inputs: Mapping[str, Any], marks: Marks, starts: Tensor) -> Tensor | None:
    """Positions for a caller who marked documents without them, unless they might change an unpacked batch."""
    if model.config.get_text_config() is not model.config:
        return None
    # Most masks hold only 0 and 1. These positions are then a rotary model's own default, but not every other model's.
    same_as_default = _rope_parameters(model.config) and given_cache(inputs) is None
    if marks.cu_seq_lens_q is None and marks.seq_idx is None and not same_as_default:
        return None
    return positions_within(starts) + first_position(model)


def given_cache(inputs: Mapping[str, Any]) -> Any:
    return inputs.get("cache", inputs.get("past_key_values"))


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its relatives count from just after their padding index."""
    config = model.config.get_text_config()
    if config.model_type.startswith("kosmos"):
        return config.pad_token_id + 1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def _has_parts(model: PreTrainedModel) -> bool:
    """Whether the model hands its tokens to another within it, which is checked in its turn."""
    return any(isinstance(child, PreTrainedModel) for child in model.children())


def _rope_parameters(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One entry, or one for each layer type."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]
