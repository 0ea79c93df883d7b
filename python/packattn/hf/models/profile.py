"""A model's profile: what decides how it may be packed. Scripts change models, so each call takes it anew."""

import sys
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin, PreTrainedModel

from packattn.compat.torch import hide_from_dynamo
from packattn.compat.transformers import CACHES_WITHOUT_GRADIENTS, backend, calls_a_backend
from packattn.hf import AUTO, NAMES
from packattn.hf.models import families
from packattn.hf.models.signature import shipped_classes
from packattn.hf.reason import UNPACK, Reason

ONE_RESULT_A_ROW = (
    *("ForSequenceClassification", "ForMultipleChoice", "ForQuestionAnswering", "ForNextSentencePrediction"),
)
PROMPT_METHODS = {
    "PROMPT_TUNING": "prompt tuning",
    "P_TUNING": "P-tuning",
    "PREFIX_TUNING": "prefix tuning",
    "MULTITASK_PROMPT_TUNING": "multitask prompt tuning",
}


class Profile(NamedTuple):
    name: str
    config: Any
    text_config: Any
    is_auto: bool
    has_parts: bool
    """Whether the model hands its tokens to another within it."""
    is_backbone: bool
    """Whether the model itself embeds tokens and runs the layers, with no head."""
    one_result_a_row: bool
    shifts_labels: bool
    """Whether its loss has each token predict the next one's label."""
    first_position: int
    is_checkpointing: bool


def profile_of(model: Any) -> Profile:
    config, text_config = model.config, model.config.get_text_config()
    names = [base.__name__ for base in type(model).__mro__]
    predicts = isinstance(model, GenerationMixin) or any(name.endswith("ForCausalLM") for name in names)
    return Profile(
        name=names[0],
        config=config,
        text_config=text_config,
        is_auto=chosen_backend(model) == AUTO,
        has_parts=has_parts(model),
        is_backbone=is_backbone(model),
        one_result_a_row=any(name.endswith(ONE_RESULT_A_ROW) for name in names),
        shifts_labels=predicts and families.shifts_labels(config),
        first_position=_first_position(model, text_config),
        is_checkpointing=is_checkpointing(model),
    )


@hide_from_dynamo
def chosen_backend(model: Any) -> str | None:
    """Which of packattn's backends a model or its text model has chosen, if any."""
    config = getattr(model, "config", None)
    for part in (getattr(config, "text_config", None), config):
        if backend(part) in NAMES:
            return backend(part)
    return AUTO if getattr(model, "packattn_stands_in", None) else None


def has_parts(model: Any) -> bool:
    return any(isinstance(child, PreTrainedModel) for child in model.children())


def is_backbone(model: Any) -> bool:
    is_base = isinstance(model, PreTrainedModel) and not isinstance(model, GenerationMixin)
    return is_base and not has_parts(model) and hasattr(model.config, "vocab_size")


def is_checkpointing(model: Any) -> bool:
    """Some backbones leave the setting to their layers."""
    if not model.training or (CACHES_WITHOUT_GRADIENTS and not torch.is_grad_enabled()):
        return False
    layers = getattr(model, "layers", None)
    holder = layers[0] if isinstance(layers, torch.nn.ModuleList) and len(layers) > 0 else model
    return any(getattr(each, "gradient_checkpointing", False) for each in (model, holder))


def _first_position(model: Any, text_config: Any) -> int:
    """RoBERTa and its relatives count from just after their padding index."""
    if text_config.model_type.startswith(families.COUNT_FROM_PADDING):
        return text_config.pad_token_id + 1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def why_no_backend(model: Any) -> Reason | None:
    """A text model may compute attention itself. A vision or audio tower that does is harmless."""
    shipped = [base for base in shipped_classes(type(model)) if base.__module__.startswith("transformers.models.")]
    if not shipped:
        return None
    reads_text = model.main_input_name == "input_ids" and "vocab_size" in vars(model.config)
    # Some look the implementation up in a table of their own classes, which may be for a vision tower alone.
    tables = [name for name in vars(sys.modules[shipped[0].__module__]) if name.endswith("ATTENTION_CLASSES")]
    if any("VISION" not in name or not reads_text for name in tables) or (
        reads_text and not calls_a_backend(shipped[0])
    ):
        return Reason(f"{type(model).__name__} computes attention itself, and would never call packattn")
    return None


def why_adapter_counts_rows(model: Any) -> Reason | None:
    """Why an adapter of PEFT's on this model takes a row for one text, if one does."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            method = PROMPT_METHODS.get(config.peft_type.value, config.peft_type.value)
            cause = f"PEFT's {method} puts its virtual tokens before each row, and not before each packed document"
            return Reason(cause, UNPACK)
        if getattr(config, "alora_invocation_tokens", None):
            cause = "PEFT's activated LoRA looks for its invocation once in each row, and not in each packed document"
            return Reason(cause, UNPACK)
    return None
