"""`split_batch`: one rank's run of a batch's tokens, with a mask that carries the whole batch's documents."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from packattn.distributed.ulysses import Group, process_group, split_tokens
from packattn.hf.batches import IGNORED_LABEL, pad_packed
from packattn.hf.opaque import Opaque
from packattn.hf.tree import TreeMask


class SplitMask(Opaque):
    """It has not even an `ndim`, so every other backend fails on it."""

    refusal = (
        "packattn: this attention_mask is from split_batch, and only packattn can attend across ranks. "
        'Load the model with attn_implementation="packattn", and give it the mask as it is'
    )

    def __init__(self, whole: Tensor | TreeMask, positions: Tensor, group: "dist.ProcessGroup") -> None:
        self.whole = whole
        """Which of all ranks' `[B, T]` tokens are real, or their tree."""
        self.positions, self.group = positions, group

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SplitMask":
        if isinstance(device, torch.dtype):
            self._refuse()
        whole, positions = (part.to(device, non_blocking=non_blocking) for part in (self.whole, self.positions))
        return type(self)(whole, positions, self.group)  # type: ignore[arg-type]

    def whole_shape(self) -> tuple[int, int]:
        rows, tokens = self.whole.shape if isinstance(self.whole, Tensor) else self.whole.positions.shape
        return rows, tokens


def split_batch(batch: Mapping[str, Any], group: Group = None, pad_token_id: int = 0) -> dict[str, Any]:
    """This rank's run of each row of a batch, as a model's keyword arguments. All ranks call it, with one batch.

    Rows are padded until the ranks divide them. Labels are shifted before they are split, and weighted so that the mean
    of the ranks' losses is the batch's loss: DDP and FSDP, which take that mean, then give its gradient.
    """
    group = process_group(group)
    rows, tokens = _check(batch)
    length = (tokens + group.size() - 1) // group.size() * group.size()
    tree = batch.get("attention_mask")
    if isinstance(tree, TreeMask):
        positions = pad(tree.positions, (0, length - tokens))
        whole = {**batch, "attention_mask": TreeMask(tree.cu_seqlens, tree.parents, positions)}
        whole["input_ids"] = pad(batch["input_ids"], (0, length - tokens), value=pad_token_id)
        whole["position_ids"] = pad(batch.get("position_ids", tree.positions), (0, length - tokens))
    else:
        whole = pad_packed(batch, length, pad_token_id)
    if whole.get("labels") is not None and whole.get("shift_labels") is None:
        whole["shift_labels"] = pad(whole["labels"], (-1, 1), value=IGNORED_LABEL)
    if whole.get("shift_labels") is not None:
        items = whole.get("num_items_in_batch")
        items = (whole["shift_labels"] != IGNORED_LABEL).sum() if items is None else items
        whole["num_items_in_batch"] = items / group.size()
        whole.setdefault("labels", whole["shift_labels"])
    _check_alike(whole, group)
    whole["attention_mask"] = SplitMask(whole["attention_mask"], whole["position_ids"], group)
    for name, value in whole.items():
        if isinstance(value, Tensor) and value.dim():
            if value.dim() < 2 or value.shape[-1] != length or value.shape[-2] not in (1, rows):
                raise ValueError(
                    f"packattn: {name} cannot be split, because it is not [{rows}, {tokens}] like input_ids: "
                    f"got shape {list(batch[name].shape)}"
                )
            whole[name] = split_tokens(value, group, -1)
    return whole


def _check(batch: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many rows and tokens the batch has."""
    ids, mask = batch.get("input_ids"), batch.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.dim() != 2 or not ids.numel():
        raise ValueError("packattn: batch must hold input_ids, as a [batch, length] tensor that is not empty")
    if isinstance(mask, SplitMask):
        raise ValueError("packattn: batch has been split already")
    if not (mask is None or isinstance(mask, TreeMask) or (isinstance(mask, Tensor) and mask.shape == ids.shape)):
        raise ValueError(
            "packattn: attention_mask must be shaped like input_ids to be split: see packattn.position_ids_from_mask"
        )
    return ids.shape[0], ids.shape[1]


def _check_alike(batch: Mapping[str, Any], group: "dist.ProcessGroup") -> None:
    """A sampler that gives each rank its own batch would otherwise splice them into one, without a sign."""
    rows = {name: value.flatten().long() for name, value in batch.items() if isinstance(value, Tensor) and value.dim()}
    own = {name: (len(row), int(row.cumsum(0).sum())) for name, row in rows.items()}
    sums: list[Any] = [None] * group.size()
    dist.all_gather_object(sums, own, group)
    if any(other != own for other in sums):
        raise ValueError("packattn: batch must be the same on every rank of group, and it differs")
