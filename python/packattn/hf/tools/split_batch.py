"""`split_batch`: one rank's run of a batch's tokens, with a mask that carries the whole batch's documents."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from packattn.distributed.ulysses import Group, process_group, split_tokens
from packattn.hf.batch.documents import IGNORED_LABEL, count_within, recount
from packattn.hf.batch.marks import Batch
from packattn.hf.batch.split_mask import SplitMask
from packattn.hf.tools.helpers import pad_rows, read_inputs, token_dim
from packattn.prefixes.tree_mask import TreeMask


def split_batch(batch: Mapping[str, Any], group: Group = None, pad_token_id: int = 0) -> dict[str, Any]:
    """This rank's run of each row of a batch, as a model's keyword arguments. All ranks call it, with one batch.

    Rows are padded until the ranks divide them. Labels are shifted before they are split, and weighted so that the mean
    of the ranks' losses is the batch's loss: DDP and FSDP, which take that mean, then give its gradient.
    """
    group = process_group(group)
    rows, tokens = _check(batch)
    length = (tokens + group.size() - 1) // group.size() * group.size()
    tree, from_zero = batch.get("attention_mask"), batch.get("position_ids") is None
    if isinstance(tree, TreeMask):
        if batch.get("labels") is not None:
            raise ValueError("packattn: a tree has no labels. Compute the loss from pack.log_probs on gathered logits")
        longer = TreeMask(tree.cu_seqlens, tree.parents, pad(tree.positions, (0, length - tokens)))
        documents, from_zero = Batch((rows, length), form="tree", tree=longer), True
        whole = {**batch, "input_ids": pad(batch["input_ids"], (0, length - tokens), value=pad_token_id)}
        whole["position_ids"] = pad(batch.get("position_ids", tree.positions), (0, length - tokens))
    else:
        given, read = dict(batch), read_inputs(batch)
        assert read.starts is not None and read.attending is not None
        if from_zero:
            given["position_ids"] = count_within(read.starts, read.attending)
        if batch.get("shift_labels") is not None or batch.get("labels") is not None:
            name = "labels" if batch.get("shift_labels") is None else "shift_labels"
            if batch[name].shape == (rows, tokens):
                given["shift_labels"] = read.shifted(batch[name], already=name == "shift_labels")
                if isinstance(items := batch.get("num_items_in_batch"), Tensor):
                    before = batch[name][:, int(name == "labels") :]
                    counts = ((labels != IGNORED_LABEL).sum() for labels in (before, given["shift_labels"]))
                    given["num_items_in_batch"] = recount(items, *counts)
        whole = pad_rows(given, read, length, pad_token_id)
        parts: Any = read.real, read.attending, read.starts
        real, attending, starts = (pad(part, (0, length - tokens)) for part in parts)
        documents = Batch((rows, length), real=real, attending=attending, starts=starts)
    if whole.get("shift_labels") is not None:
        items = whole.get("num_items_in_batch")
        items = (whole["shift_labels"] != IGNORED_LABEL).sum() if items is None else items
        whole["num_items_in_batch"] = items / group.size()
        whole.setdefault("labels", whole["shift_labels"])
    _check_alike(whole, group)
    whole["attention_mask"] = SplitMask(
        documents, whole["position_ids"].expand(*whole["position_ids"].shape[:-2], rows, length), group, from_zero
    )
    for name, value in whole.items():
        if isinstance(value, Tensor) and value.dim():
            if (dim := token_dim(name, value, (rows, length))) is None:
                raise ValueError(
                    f"packattn: {name} cannot be split, because it is not [{rows}, {tokens}] like input_ids: "
                    f"got shape {list(batch[name].shape)}"
                )
            whole[name] = split_tokens(value, group, dim)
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
