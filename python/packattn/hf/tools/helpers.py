"""Helpers for packed batches that transformers and TRL lack. A batch is a model's keyword arguments."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from packattn.hf.batch import documents
from packattn.hf.batch.documents import IGNORED_LABEL, count_within, document_lengths, token_index
from packattn.hf.batch.marks import BOUNDARIES, Batch, read_batch
from packattn.packing import guess_first_position

# Their shapes or values change with the packing, and `position_ids` says the same.
REDUNDANT = (*BOUNDARIES, "max_length_q", "max_length_k")
# Inputs that do not follow the tokens, whatever their shapes happen to be.
NOT_OF_TOKENS = re.compile(r"pixel|patch|grid|sizes|features|input_values|feature_|^encoder_|^decoder_|aspect_ratio")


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
        return count_within(documents.segment_starts(attention_mask, real), real)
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
    return count_within(starts, real)


def pad_packed(batch: Mapping[str, Any], length: int, pad_token_id: int = 0) -> dict[str, Any]:
    """Pad a flattened batch to `length` tokens a row, so that every batch has the same shapes and compiles once.

    The padding has no label. `position_ids` alone mark the documents in the result.
    """
    read = read_inputs(batch)
    assert read.starts is not None and read.attending is not None
    if read.is_dense():
        raise ValueError(
            "packattn: pad_packed cannot keep a 4-D attention_mask. Give the batch position_ids in its place: "
            "see packattn.position_ids_from_mask"
        )
    if read.shape[1] > length:
        raise ValueError(f"packattn: the batch has {read.shape[1]} tokens in a row, more than length={length}")
    if read.positions is not None:
        by_positions = read_inputs(
            {"input_ids": batch["input_ids"], "position_ids": read.positions, "attention_mask": read.real}
        )
        assert by_positions.starts is not None
        if (read.starts & ~by_positions.starts).any():
            raise ValueError("packattn: position_ids must restart at every document of the batch")
    elif read.starts.any():
        batch = {**batch, "position_ids": count_within(read.starts, read.attending)}
    return pad_rows(batch, read, length, pad_token_id)


def pad_rows(batch: Mapping[str, Any], read: Batch, length: int, pad_token_id: int) -> dict[str, Any]:
    """Pad each input that follows the tokens."""
    padded = {name: value for name, value in batch.items() if name not in REDUNDANT} | {"attention_mask": read.real}
    spare = length - read.shape[1]
    for name, value in padded.items():
        if not isinstance(value, Tensor) or (dim := token_dim(name, value, read.shape)) is None:
            continue
        fill = value.new_empty(*value.shape[:dim], spare, *value.shape[dim + 1 :])
        if name == "position_ids":
            # Counting up makes the padding a document of its own, which costs no attention work. It goes only to 1, so
            # as to fit any table of positions. RoBERTa's positions do not start at 0, and its padding must not either.
            fill.copy_(token_index(fill) % 2 + _first_position(value, read.real))
        else:
            fill.fill_(IGNORED_LABEL if name.endswith("labels") else pad_token_id if name == "input_ids" else 0)
        padded[name] = torch.cat([value, fill], dim)
    return padded


def token_dim(name: str, value: Tensor, shape: tuple[int, int]) -> int | None:
    """The dimension along which an input follows `[B, T]` tokens, if it does."""
    if name == "position_ids":
        return value.dim() - 1 if value.shape[-1] == shape[1] else None
    if NOT_OF_TOKENS.search(name) or value.dim() < 2:
        return None
    if value.shape[0] in (1, shape[0]) and value.shape[1] == shape[1]:
        return 1
    return 2 if value.dim() == 3 and value.shape[1:] == shape else None


def pool_documents(hidden_states: Tensor, batch: Mapping[str, Any], mode: Literal["mean", "first", "last"]) -> Tensor:
    """One vector for each document, in order: `[B, T, C]` becomes `[documents, C]`. Padding is left out."""
    if mode not in ("mean", "first", "last"):
        raise ValueError(f'packattn: mode must be "mean", "first" or "last", got {mode!r}')
    read = _read_beside(batch, "hidden_states", hidden_states)
    assert read.starts is not None and read.real is not None
    tokens, lengths = hidden_states[read.real], document_lengths(read.starts, read.real)
    if mode == "mean":
        return (_sum_each(tokens, lengths) / lengths[:, None]).to(tokens.dtype)
    return tokens[lengths.cumsum(0) - (lengths if mode == "first" else 1)]


def document_losses(logits: Tensor, batch: Mapping[str, Any]) -> Tensor:
    """Each document's mean next-token loss, as `[documents]`. One with no labelled token gets 0.

    The targets are the batch's `shift_labels` or `labels`, or else its real tokens. No document predicts the next.
    """
    read = _read_beside(batch, "logits", logits)
    assert read.starts is not None and read.real is not None and read.attending is not None
    name = next((name for name in ("shift_labels", "labels") if batch.get(name) is not None), "input_ids")
    # A masked token predicts as it does in the model's own loss, if it has a label to predict and a key to see.
    counted = read.real if name == "input_ids" else read.attending & (read.real.cumsum(1) > 0)
    labels = batch[name].to(logits.device)
    if labels.shape != read.shape:
        raise ValueError(f"packattn: {name} must be {list(read.shape)} like input_ids, got {list(labels.shape)}")
    targets = read._replace(attending=counted).shifted(labels, already=name == "shift_labels")
    losses = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")[counted.flatten()]
    lengths = document_lengths(read.starts, counted)
    return _sum_each(losses, lengths) / _sum_each(targets[counted] != IGNORED_LABEL, lengths).clamp(min=1)


def _sum_each(values: Tensor, lengths: Tensor) -> Tensor:
    """Unlike `index_add`, this sums in a fixed order on a GPU."""
    return torch.segment_reduce(values.to(torch.promote_types(values.dtype, torch.float32)), "sum", lengths=lengths)


def read_inputs(batch: Mapping[str, Any], device: torch.device | None = None) -> Batch:
    """A batch as a model would read it, with every tensor of the record filled in."""
    tokens, positions, mask = (batch.get(name) for name in ("input_ids", "position_ids", "attention_mask"))
    if not isinstance(tokens, Tensor) or tokens.dim() != 2:
        raise ValueError("packattn: batch must hold input_ids, as a [batch, length] tensor")
    shape, device = (tokens.shape[0], tokens.shape[1]), device or tokens.device
    real = read_batch({"attention_mask": mask}, shape, device).real
    read = read_batch(
        batch, shape, device, 0 if positions is None else _first_position(torch.as_tensor(positions), real)
    )
    if read.form != "rows":
        ways_out = {
            "tree": "a tree, whose sequences share tokens. Use its unpack and log_probs, and pack_prefixes' length",
            "split": "one rank's share of its rows. Use the batch as it was before split_batch",
        }
        raise ValueError(f"packattn: batch is {ways_out[read.form]}")
    if isinstance(mask, Tensor) and not read.is_dense() and mask.shape not in (shape, (1, shape[1])):
        raise ValueError(f"packattn: attention_mask must be {list(shape)} like input_ids, got {list(mask.shape)}")
    ones = torch.ones(shape, dtype=torch.bool, device=device)
    return read._replace(
        real=ones if read.real is None else read.real,
        attending=ones if read.attending is None else read.attending,
        starts=~ones if read.starts is None else read.starts,
    )


def _first_position(positions: Tensor, real: Tensor | None) -> int:
    if real is not None and positions.shape[-1] == real.shape[1]:
        positions = positions.masked_fill(~real.to(positions.device), 3)
    return int(guess_first_position(positions))


def _read_beside(batch: Mapping[str, Any], name: str, values: Tensor) -> Batch:
    """A batch that has given a model's `[B, T, width]` results."""
    read = read_inputs(batch, values.device)
    if values.dim() != 3 or values.shape[:2] != read.shape:
        raise ValueError(f"packattn: {name} must be {list(read.shape)} by some width, got {list(values.shape)}")
    if read.is_dense():
        assert read.starts is not None and read.real is not None
        # This refuses a tree, and any other mask that is not one block for each document.
        blocks = documents.segment_starts(
            position_ids_from_mask(read.mask).eq(0).logical_and(read.real).cumsum(1), read.real
        )
        if not blocks.equal(read.starts):
            raise ValueError("packattn: attention_mask is not one block for each document of the batch")
    return read
