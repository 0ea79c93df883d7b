"""Helpers for packed batches that transformers and TRL lack. A batch is a model's keyword arguments."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from packattn.hf import documents
from packattn.hf.documents import Marks

IGNORED_LABEL = -100
# Their shapes or values change with the packing, and `position_ids` says the same.
REDUNDANT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def position_ids_from_mask(attention_mask: Tensor) -> Tensor:
    """`[B, T]` positions that restart at each document of a mask, and are 0 on padding.

    The mask is `[B, T]` segment ids with 0 for padding, or a block-diagonal `[B, T, T]` or `[B, H, T, T]` mask, boolean
    or additive. Only the documents carry over: the model decides what a token sees within its own.

    Example:
        >>> position_ids_from_mask(torch.tensor([[1, 1, 2, 2, 2, 0]]))
        tensor([[0, 1, 0, 1, 2, 0]])
    """
    if attention_mask.dim() == 2:
        real = attention_mask != 0
        return _count_within(documents.segment_starts(attention_mask, real), real)
    mask = attention_mask[:, None] if attention_mask.dim() == 3 else attention_mask
    if mask.dim() != 4 or mask.shape[2] != mask.shape[3]:
        raise ValueError(
            "packattn: attention_mask must be [batch, length] segment ids or a square 3-D or 4-D mask, "
            f"got shape {tuple(attention_mask.shape)}"
        )
    # A mask of zeros and ones in a floating dtype is not an additive one, whatever its dtype.
    seen = (mask > 0 if mask.is_floating_point() and mask.min() >= 0 and mask.any() else documents.visible(mask)).any(1)
    real = seen.diagonal(0, 1, 2)
    seen = seen & real[:, :, None] & real[:, None]
    previous, follows = documents.previous_real(torch.arange(real.shape[1], device=real.device).expand_as(real), real)
    starts = follows & ~seen.gather(2, previous[..., None])[..., 0]
    if (seen & ~documents.same_document(starts)[:, 0]).any():
        raise ValueError("packattn: attention_mask is not block-diagonal, so position ids cannot describe it")
    return _count_within(starts, real)


def _count_within(starts: Tensor, real: Tensor) -> Tensor:
    before = real.cumsum(1) - real.long()
    return (before - before.gather(1, documents.document_begins(starts))) * real


def pad_packed(batch: Mapping[str, Any], length: int, pad_token_id: int = 0) -> dict[str, Any]:
    """Pad a flattened batch to `length` tokens a row, so that every batch has the same shapes and compiles once.

    The padding has no label and costs no attention work. `position_ids` alone mark the documents in the result.
    """
    starts, real = _read(batch)
    tokens = starts.shape[1]
    if tokens > length:
        raise ValueError(f"packattn: the batch has {tokens} tokens in a row, more than length={length}")
    padded = {name: value for name, value in batch.items() if name not in REDUNDANT}
    positions = batch.get("position_ids")
    if positions is None:
        positions = _count_within(starts, real)
    elif (starts & ~_read({"input_ids": batch["input_ids"], "position_ids": positions})[0]).any():
        raise ValueError("packattn: position_ids must restart at every document of the batch")
    padded |= {"position_ids": positions, "attention_mask": real}
    # RoBERTa's positions do not start at 0, and its padding must not either.
    fills = {"input_ids": pad_token_id, "position_ids": int(positions.min())}
    for name, value in padded.items():
        if isinstance(value, Tensor) and value.dim() > 1 and value.shape[-1] == tokens:
            fill = IGNORED_LABEL if name.endswith("labels") else fills.get(name, 0)
            padded[name] = pad(value, (0, length - tokens), value=fill)
    return padded


def pool_documents(hidden_states: Tensor, batch: Mapping[str, Any], mode: Literal["mean", "first", "last"]) -> Tensor:
    """One vector for each document, in order: `[B, T, C]` becomes `[documents, C]`. Padding is left out."""
    if mode not in ("mean", "first", "last"):
        raise ValueError(f'packattn: mode must be "mean", "first" or "last", got {mode!r}')
    real, lengths = _measure(batch, "hidden_states", hidden_states)
    tokens = hidden_states[real]
    if mode == "mean":
        return (_sum_each(tokens, lengths) / lengths[:, None]).to(tokens.dtype)
    return tokens[lengths.cumsum(0) - (lengths if mode == "first" else 1)]


def document_losses(logits: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Each document's mean next-token loss, as `[documents]`. One with no labelled token gets 0.

    The targets are `batch["labels"]`, or else its `input_ids`. No document predicts the next one's first token.
    """
    real, lengths = _measure(batch, "logits", logits)
    labels = batch.get("labels")
    targets = (batch["input_ids"] if labels is None else labels).to(logits.device)[real].roll(-1)
    targets[lengths.cumsum(0) - 1] = IGNORED_LABEL
    spread = targets.new_full(real.shape, IGNORED_LABEL).masked_scatter(real, targets)
    losses = cross_entropy(logits.flatten(0, 1).float(), spread.flatten(), reduction="none")[real.flatten()]
    return _sum_each(losses, lengths) / _sum_each(targets != IGNORED_LABEL, lengths).clamp(min=1)


def _sum_each(values: Tensor, lengths: Tensor) -> Tensor:
    """Unlike `index_add`, this sums in a fixed order on a GPU."""
    return torch.segment_reduce(values.to(torch.promote_types(values.dtype, torch.float32)), "sum", lengths=lengths)


def _read(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """A batch's starts, and which of its tokens are real."""
    tokens = batch.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.dim() != 2:
        raise ValueError("packattn: batch must hold input_ids, as a [batch, length] tensor")
    marks, shape = Marks.among(batch), (tokens.shape[0], tokens.shape[1])
    real = documents.real_tokens(marks.attention_mask, shape[1])
    real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real.expand(shape)
    starts = documents.find_starts(marks, real, shape, tokens.device)
    return torch.zeros_like(real) if starts is None else starts, real


def _measure(batch: Mapping[str, Any], name: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """Which tokens are real, and how many each document has."""
    starts, real = (part.to(values.device) for part in _read(batch))
    if values.dim() != 3 or values.shape[:2] != real.shape:
        raise ValueError(f"packattn: {name} must be {list(real.shape)} by some width, got {list(values.shape)}")
    rows = torch.arange(len(real), device=values.device)[:, None] * real.shape[1]
    return real, (rows + starts.cumsum(1))[real].unique_consecutive(return_counts=True)[1]
