"""The attention function that transformers calls in every layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from packattn.api import attend, varlen_attention
from packattn.hf.batch import refusals
from packattn.hf.batch.documents import restrict
from packattn.hf.batch.marks import IGNORED, PASSING_THROUGH, Batch, read_batch
from packattn.hf.masks import split
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.masks.reading import read_mask
from packattn.hf.models.families import has_cross_attention, why_layers_mix
from packattn.hf.models.towers import given_offsets
from packattn.hf.reason import refuse


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PackattnMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = False,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Attend over `[B, H, T, D]` tensors, and return `[B, Tq, H, Dv]` with no weights."""
    _check_keywords(module, output_attentions, keywords)
    mask, softcap = attention_mask, softcap or 0.0
    if isinstance(mask, PackattnMask) and mask.geometry.group is not None:
        options = scaling, softcap, s_aux, dropout
        return split.attend(module, query, key, value, mask, position_bias, *options), None
    if mask is None and (offsets := given_offsets(module, keywords)) is not None:
        return _attend_to_all(query, key, value, scaling, softcap, s_aux, dropout, offsets), None
    if mask is None:
        is_causal = keywords.get("is_causal")
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = keywords.get("sliding_window")
        batch = _read_keywords(module, query, keywords) if causal or _is_self_attention(module, query, key) else None
        plain = not causal and window is None and position_bias is None and query.shape[2] == key.shape[2]
        if plain and (batch is None or batch.starts is None):
            return _attend_to_all(query, key, value, scaling, softcap, s_aux, dropout), None
        mask = _implied_mask(query, key, causal, window).planned(batch)
    elif isinstance(mask, Tensor) and mask.dim() == 4 and _is_self_attention(module, query, key):
        mask = _read_keywords(module, query, keywords | {"attention_mask": mask}).mask
    elif isinstance(mask, PackattnMask) and mask.plan is None and not mask.geometry.cross:
        raise ValueError(
            f"packattn: {type(module).__name__} was given a mask that was made out of packattn's sight, so it is not "
            "told where documents start. Call the model itself, after choosing packattn with attn_implementation or "
            "model.set_attn_implementation"
        )
    if isinstance(mask, PackattnMask):
        if (query.shape[2], key.shape[2]) != mask.shape[2:]:
            raise ValueError(
                f"packattn: {type(module).__name__} attends over other tokens than its model's mask describes. "
                'Use attn_implementation="sdpa" or "eager" for this model'
            )
        if mask.spans.first.device != query.device:
            mask = mask.to(query.device)
        if mask.plan is None:
            mask = mask.planned(None)
        _check_unread_marks(module, query, mask, keywords)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            query = _restart_temperature(module, query, mask)
        if mask.plan is not None and mask.spans.dense is None and position_bias is None:
            query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            return attend(query, key, value, mask.plan, scaling, softcap, s_aux, dropout)[0], None
        mask = mask.to_dense()
    return _attend_densely(query, key, value, mask, position_bias, scaling, softcap, s_aux, dropout), None


def _check_keywords(module: torch.nn.Module, output_attentions: bool | None, keywords: dict[str, Any]) -> None:
    if output_attentions:
        raise ValueError(
            'packattn: output_attentions needs weights that are never formed. Use attn_implementation="eager"'
        )
    ignored = keywords.get(IGNORED, ())
    for name in keywords:
        # Names are tested first, so that the compiler does not come to depend on the values.
        if name not in PASSING_THROUGH and name not in ignored and isinstance(keywords[name], Tensor):
            raise ValueError(
                f"packattn: {type(module).__name__} passed the tensor `{name}` to attention, and packattn does not "
                "know what it means. If it is an input of yours, leave it out or mark the documents with position_ids "
                'too. Otherwise use attn_implementation="eager"'
            )


def _check_unread_marks(module: Any, query: Tensor, mask: PackattnMask, keywords: dict[str, Any]) -> None:
    marks = {name: keywords[name] for name in mask.unread if keywords.get(name) is not None}
    if len(marks) == 0 or mask.geometry.cross:
        return
    batch = read_batch(marks, (query.shape[0], query.shape[2]), query.device)
    if batch.starts is not None:
        real, spans = mask.real_tokens(), mask.spans
        starts = batch.starts if real is None else batch.starts & real & real.roll(1, 1)
        refuse(
            starts & (spans.first < spans.own),
            f"{type(module).__name__} is told of documents that its model's inputs do not mark. Give the marks to the "
            "model itself, or from a subclass to super().forward",
        )


def _attend_to_all(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
    offsets: Tensor | None = None,
) -> Tensor:
    """A vision tower's attention, both ways. Without offsets, each row is one picture."""
    batch, _, tokens, _ = query.shape
    offsets = torch.arange(batch + 1, device=query.device) * tokens if offsets is None else offsets
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    out = varlen_attention(query, key, value, offsets, None, False, scale, (-1, -1), softcap, sinks, None, dropout)
    return out.unflatten(0, (batch, tokens))


def _implied_mask(query: Tensor, key: Tensor, causal: bool, window: int | None) -> PackattnMask:
    """The mask of a caller who built none. As in flash attention, the last query is aligned with the last key."""
    batch, _, queries, _ = query.shape
    sizes = (batch, queries, key.shape[2])
    if causal:
        return read_mask(*sizes, causal_mask_function, query.device, key.shape[2] - queries, local_size=window)
    radius = None if window is None else window - 1
    return read_mask(
        *sizes, bidirectional_mask_function, query.device, local_size=radius, allow_is_bidirectional_skip=False
    )


def _is_self_attention(module: Any, query: Tensor, key: Tensor) -> bool:
    if query.shape[2] != key.shape[2] or getattr(module, "is_cross_attention", False):
        return False
    config = getattr(module, "config", None)
    in_decoder = has_cross_attention(config) and not getattr(config, "is_encoder_decoder", False)
    return getattr(module, "is_causal", False) or not (in_decoder or "Cross" in type(module).__name__)


def read_marks(module: Any, query: Tensor, keywords: dict[str, Any]) -> Batch:
    """A layer that has no plan from its model reads the marks that it is given."""
    config = getattr(module, "config", None)
    if config is not None and not hasattr(config, "vocab_size"):
        # In a vision tower, positions are places in a picture.
        keywords = keywords | {"position_ids": None}
    return read_batch(keywords, (query.shape[0], query.shape[2]), query.device)


def _read_keywords(module: Any, query: Tensor, keywords: dict[str, Any]) -> Batch:
    batch, config = read_marks(module, query, keywords), getattr(module, "config", None)
    if batch.starts is not None and config is not None and not batch.is_dense():
        if reason := why_layers_mix(config):
            refuse(batch.starts, reason.text())
        refusals.make(refusals.of_rope(config, batch.starts, batch.positions))
    return batch


def _restart_temperature(module: Any, query: Tensor, mask: PackattnMask) -> Tensor:
    """Llama 4 has scaled each query by its index in the row. Scale it by its index in its document instead."""

    def temperature(index: Tensor) -> Tensor:
        return torch.log1p(torch.floor((index + 1.0) / module.floor_scale)) * module.attn_scale + 1.0

    own, begin = mask.spans.own, mask.spans.begin
    correction = temperature((own - begin).clamp(min=0)) / temperature(own + mask.geometry.key_offset)
    return (query * correction[:, None, :, None]).to(query.dtype)


def _attend_densely(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    bias: Tensor | None,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """For masks and biases that are `[Tq, Tk]` already."""
    if mask.dim() != 4:
        raise ValueError(
            f"packattn: attention was given a mask of shape {tuple(mask.shape)}, which is not 4-D. "
            'Use attn_implementation="sdpa" or "eager" for this model'
        )
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    if mask.dtype == torch.bool and bias is None and not softcap and sinks is None:
        # As it stands, so that a query with no key gets zeros.
        return scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale).transpose(1, 2).contiguous()
    if not mask.is_floating_point():
        mask = restrict(query.new_zeros(()), mask.bool())
    mask = mask if bias is None else mask + bias
    if not softcap and sinks is None:
        out = scaled_dot_product_attention(query, key, value, mask.to(query.dtype), dropout, scale=scale)
        return out.transpose(1, 2).contiguous()

    scores = (query @ key.mT).float() * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = torch.nn.functional.dropout(scores.softmax(3)[..., : key.shape[2]], dropout)
    return (weights.to(value.dtype) @ value).transpose(1, 2).contiguous()
