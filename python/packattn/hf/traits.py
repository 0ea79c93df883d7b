"""Facts about a model and its `forward` that decide how it may be packed."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from packattn.compat.torch import hide_from_dynamo
from packattn.compat.transformers import backend
from packattn.hf import NAMES
from packattn.hf.batch import Batch
from packattn.hf.documents import count_within

SHIPPED = ("transformers.models.", "transformers.modeling_layers")
ONE_RESULT_A_ROW = (
    "ForSequenceClassification",
    "ForMultipleChoice",
    "ForQuestionAnswering",
    "ForNextSentencePrediction",
)
ATTENTION_OPTIONS = ("alibi_slopes", "indices", "sinks")
# Without `position_ids`, these count the tokens that the mask shows.
COUNT_BY_MASK = ("opt",)


class Traits(NamedTuple):
    """Of one `forward` of a model class."""

    positional: tuple[str, ...]
    declared: tuple[str, ...]
    """The names of its parameters."""
    shipped: bool
    """Whether it is transformers' own, as opposed to a subclass's or a patch."""
    one_result_a_row: bool
    predicts_next_token: bool

    @staticmethod
    def of(cls: Any, forward: Callable[..., Any], bound: bool = False) -> "Traits":
        parameters = list(inspect.signature(forward).parameters.values())[0 if bound else 1 :]
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        declared = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        originals = [vars(base)["forward"] for base in shipped_classes(cls) if "forward" in vars(base)]
        is_original = forward in originals and inspect.unwrap(forward).__module__.startswith(SHIPPED)
        if originals and any(each.kind is each.VAR_POSITIONAL for each in parameters):
            # It hands its arguments on. A subclass does so to a wrapper, and a patch may do so to the original.
            names = list(inspect.signature(originals[0]).parameters.values())[1:]
            inherited = [each.name for each in names if each.kind <= each.POSITIONAL_OR_KEYWORD]
            positional += inherited[len(positional) :]
            if forward is not cls.forward or forward is originals[0]:
                declared += inherited or ["position_ids"]
        return Traits(
            tuple(positional),
            tuple(declared),
            is_original,
            any(base.__name__.endswith(ONE_RESULT_A_ROW) for base in cls.__mro__),
            issubclass(cls, GenerationMixin) or any(base.__name__.endswith("ForCausalLM") for base in cls.__mro__),
        )


def shipped_classes(cls: type) -> list[Any]:
    """The classes among these bases that come with transformers, nearest first."""
    return [base for base in cls.__mro__ if base.__module__.startswith(SHIPPED) and "packattn_wraps" not in vars(base)]


def eager_keywords(cls: type) -> tuple[str, ...]:
    """The keywords that this model's eager attention reads, or another's would. packattn must not ignore one."""
    modules = [sys.modules.get(base.__module__) for base in cls.__mro__]
    functions = [vars(module).get("eager_attention_forward") for module in modules if module]
    read = (name for function in functions if function for name in inspect.signature(function).parameters)
    return *ATTENTION_OPTIONS, *read


@hide_from_dynamo
def chosen_backend(config: Any) -> str | None:
    """Which of packattn's backends a model or its text model has chosen, if any."""
    for part in (getattr(config, "text_config", None), config):
        if backend(part) in NAMES:
            return backend(part)
    return None


def has_parts(model: PreTrainedModel) -> bool:
    """Whether the model hands its tokens to another within it."""
    return any(isinstance(child, PreTrainedModel) for child in model.children())


def is_backbone(model: Any) -> bool:
    """Whether the model itself embeds tokens and runs the layers, with no head."""
    is_base = isinstance(model, PreTrainedModel) and not isinstance(model, GenerationMixin)
    return is_base and not has_parts(model) and hasattr(model.config, "vocab_size")


def shifts_labels(config: PreTrainedConfig) -> bool:
    """A decoder that was cut from an encoder-decoder takes labels that are shifted already."""
    return not config.is_encoder_decoder and not hasattr(config, "decoder_layers")


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its relatives count from just after their padding index."""
    config = model.config.get_text_config()
    if config.model_type.startswith("kosmos"):
        return config.pad_token_id + 1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(table, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def default_positions(model: PreTrainedModel, ids: Tensor | None, batch: Batch, device: torch.device) -> Tensor:
    """The positions that a model would make for each document alone, with no cache."""
    first, ones = first_position(model), torch.ones(batch.shape, dtype=torch.bool, device=device)
    starts = ~ones if batch.starts is None else batch.starts
    attending = ones if batch.attending is None else batch.attending
    if first and ids is not None:
        counted = attending & (ids != first - 1)
    elif batch.real is not None and model.config.model_type in COUNT_BY_MASK:
        counted = batch.real
    else:
        return count_within(starts, attending) + first
    return count_within(starts, counted) + counted + (first - 1)


def rope_parameters(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One entry, or one for each layer type. There is none unless the model's positions are rotary."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]


def rope_limits(config: PreTrainedConfig) -> list[tuple[str, int]]:
    """Each kind of rotary embedding that changes for the whole batch at some length, and that length."""
    kinds = [(rope.get("rope_type", "default"), rope) for rope in rope_parameters(config)]
    return [
        (kind, rope["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings)
        for kind, rope in kinds
        if kind == "longrope" or "dynamic" in kind
    ]


def has_cross_attention(config: PreTrainedConfig | None) -> bool:
    return any(getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder", "add_cross_attention"))
