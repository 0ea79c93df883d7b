"""Finds the tokens that a padded batch needs computed, and which of them are the same input."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.auto import limits
from packattn.hf.batch import Batch
from packattn.hf.call import Call
from packattn.hf.documents import IGNORED_LABEL, at, document_begins, document_ends, earliest, latest, token_index
from packattn.hf.traits import default_positions, shifts_labels

# Values of `inputs_embeds` that are widened at a time, to be hashed.
CHUNK = 2**24


def to_compute(call: Call, real: Tensor, causal: bool) -> tuple[Tensor, Tensor | None]:
    """The tokens whose results are needed, and those among them that only the backbone's pooler reads."""
    assert call.batch is not None
    kept, for_pooler = _read_by_heads(call, real, causal), None
    if getattr(call.model, "pooler", None) is not None and not causal:
        for_pooler = ~kept & (token_index(kept) == 0)
        kept = kept | for_pooler
    return _within_windows(kept, call.batch, limits.window(call.model.config)), for_pooler


def _read_by_heads(call: Call, real: Tensor, causal: bool) -> Tensor:
    """The real tokens, and the masked ones whose results a head of the model is known to read."""
    batch, needed = call.batch, real
    assert batch is not None
    # Where a token has no key to see, eager attention's result means nothing.
    has_key = real.cumsum(1) > 0 if causal else real.any(1, keepdim=True)
    for each in call.chain():
        model, inputs = each.model, each.inputs
        for name in ("shift_labels", "labels"):
            labels = inputs.get(name)
            if isinstance(labels, Tensor) and labels.shape == real.shape and not each.traits.one_result_a_row:
                labelled = labels.to(real.device) != IGNORED_LABEL
                shifts = name == "labels" and each.traits.predicts_next_token and shifts_labels(model.config)
                needed = needed | (pad(labelled, (-1, 1)) if shifts else labelled)
                break
        if each.traits.one_result_a_row:
            needed = needed | _read_for_a_row(model, inputs.get("input_ids"), real, causal)
    needed = needed & has_key
    return needed if batch.attending is None else needed & batch.attending


def _read_for_a_row(model: Any, ids: Tensor | None, real: Tensor, causal: bool) -> Tensor:
    index = token_index(real)
    if any(base.__name__.endswith("ForQuestionAnswering") for base in type(model).__mro__):
        return torch.ones_like(real)
    if not causal:
        return (index == 0).expand_as(real)
    # A decoder's head looks for the last token that is not the configuration's padding, whatever the mask says.
    padding = model.config.get_text_config().pad_token_id
    if ids is None or padding is None or ids.shape != real.shape:
        return (index == real.shape[1] - 1).expand_as(real)
    return index == latest(ids.to(real.device) != padding)[:, -1:]


def _within_windows(needed: Tensor, batch: Batch, window: int | None) -> Tensor:
    """Keep the holes of a document that is longer than a window, which counts them."""
    if window is None or window >= batch.shape[1]:
        return needed
    starts = torch.zeros_like(needed) if batch.starts is None else batch.starts
    first, last = at(earliest(needed), document_begins(starts)), at(latest(needed), document_ends(starts) - 1)
    index = token_index(needed)
    return needed | ((first <= index) & (index <= last) & (last - first >= window))


def positions_of(call: Call, kept: Tensor, share: bool) -> Tensor:
    """`[B, T]` or `[axes, B, T]`: the positions that the backbone would use on the padded batch."""
    batch = call.batch
    assert batch is not None
    if batch.positions is not None and call.was_given_positions:
        positions = batch.positions.to(kept.device)
        return positions.expand(*positions.shape[:-2], *batch.shape)
    positions = default_positions(call.model, call.inputs.get("input_ids"), batch, kept.device)
    if share and limits.ignores_shift(call.model.config):
        # Rows with more or less padding on the left can then share a prefix.
        starts = torch.zeros_like(kept) if batch.starts is None else batch.starts
        return positions - at(positions, at(earliest(kept), document_begins(starts)))
    return positions


def fingerprints(inputs: list[Tensor]) -> Tensor:
    """`[B, T]` int64, equal where all of these `[B, T, ...]` inputs have the same bits.

    Each is a sum of the token's 16-bit words, times random odd weights. Two tokens that differ in one word never agree,
    and otherwise their chance of it is at most 2^-47.
    """
    shape, device = inputs[0].shape[:2], inputs[0].device
    total = torch.zeros(shape.numel(), dtype=torch.int64, device=device)
    for number, tensor in enumerate(inputs):
        tensor = tensor.detach() if tensor.is_floating_point() else tensor.long()
        words = tensor.to(device).contiguous().view(-1).view(torch.int16).view(shape.numel(), -1)
        weights, step = _weights(number, words.shape[1], device), max(CHUNK // words.shape[1], 1)
        for sums, part in zip(total.split(step), words.split(step), strict=True):
            sums += (part * weights).sum(1)
    return total.view(shape)


@functools.cache
def _weights(seed: int, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        weights = torch.empty(count, dtype=torch.int64, device="cpu")
        weights.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
        return (weights | 1).to(device, non_blocking=True)
