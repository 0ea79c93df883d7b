"""Splits a packed row along its tokens among the ranks that `balance` has grouped, and gathers its results."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.distributed.ulysses import gather_tokens, split_tokens
from packattn.hf.auto.inputs import OF_EACH_TOKEN, OF_PICTURES
from packattn.hf.batch.call import Call, Notes
from packattn.hf.batch.marks import CACHES, Batch
from packattn.hf.masks.split import AdmittedSplit


def split(row: Call, group: Any) -> Call:
    """This rank's run of a row. Every rank of the group has packed the same batch in the same way."""
    batch = row.batch
    assert batch is not None and batch.starts is not None
    size, spare = batch.shape[1], (0, -batch.shape[1] % group.size())
    positions, tree = pad(row.inputs["position_ids"], spare), batch.tree
    # What fills the last run is no key, and lies in no document.
    real = None if batch.real is None else pad(batch.real, spare)
    if tree is None:
        attending = pad(torch.ones_like(batch.starts), spare)
        whole = Batch((1, size + spare[1]), real=attending if real is None else real, attending=attending)
        whole = whole._replace(starts=pad(batch.starts, spare))
    else:
        tree = type(tree)(tree.cu_seqlens, tree.parents, pad(tree.positions, spare))
        whole = Batch((1, size + spare[1]), real=real, form="tree", tree=tree)
    inputs = {name: value for name, value in row.inputs.items() if name not in CACHES}
    for name in (*OF_EACH_TOKEN, "attention_mask"):
        if isinstance(inputs.get(name), Tensor):
            inputs[name] = split_tokens(inputs[name], group, 1)
    if inputs.get(OF_PICTURES):
        inputs[OF_PICTURES] = [split_tokens(layer, group) for layer in inputs[OF_PICTURES]]
        inputs["visual_pos_masks"] = torch.ones_like(inputs["visual_pos_masks"])
    inputs["position_ids"] = split_tokens(positions, group, positions.dim() - 1)
    if "use_cache" in inputs:
        inputs["use_cache"] = False
    starts = torch.ones_like(inputs["position_ids"].flatten(0, -2)[:1], dtype=torch.bool)
    mask = AdmittedSplit(whole, positions, group)
    own = Batch((1, starts.shape[1]), mask, inputs["position_ids"], starts=starts, has_boundaries=True, form="split")
    return Call(row.model, row.profile, row.signature, inputs, inputs, own, None, False, Notes())


def gather(output: Any, size: int, group: Any) -> Any:
    """A backbone's named results for the whole row of `size` tokens, on every rank."""
    run, done = -(-size // group.size()), dict[int, Tensor]()

    def whole(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in done:
            # A router's logits have no dimension of rows.
            dim = 0 if value.dim() == 2 else next(dim + 1 for dim in (0, 1) if value.shape[dim : dim + 2] == (1, run))
            done[id(value)] = gather_tokens(value, size, group, dim)
        return done[id(value)]

    parts = {name: value for name, value in output.items() if name != "pooler_output"}
    fields = {
        name: type(each)(map(whole, each)) if isinstance(each, tuple | list) else whole(each)
        for name, each in parts.items()
    }
    return type(output)(**{**output, **fields})
