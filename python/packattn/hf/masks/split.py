"""Runs a model on a batch from `split_batch`: each rank plans the whole rows, and attention exchanges the tokens."""

from typing import Any

import torch
from torch import Tensor

from packattn.core.placeholder import Placeholder
from packattn.distributed import ulysses
from packattn.hf.batch import refusals
from packattn.hf.batch.call import Call
from packattn.hf.batch.documents import document_ends, earliest
from packattn.hf.batch.marks import Batch, given_cache
from packattn.hf.batch.split_mask import SplitMask
from packattn.hf.masks import rows as whole_rows
from packattn.hf.masks import tree
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.masks.reading import read_mask
from packattn.hf.models import families
from packattn.hf.reason import refuse
from packattn.plan import Plan

UNSPLIT = "so its rows cannot be split across ranks"


class AdmittedSplit(SplitMask):
    """A split within a model that has been checked to take one."""

    ndim = 4  # Tells transformers to hand it to the mask function untouched.
    refusal = f"packattn: this model reads its attention mask as a tensor, as a router's auxiliary loss does, {UNSPLIT}"

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """This rank's queries by all the keys, to whose length transformers then pads what its masks index."""
        rows, tokens = self.whole_shape()
        return rows, 1, tokens // self.group.size(), tokens


class UnreadLabels(Placeholder):
    """Asks for the loss. A model that shifted a rank's labels itself would lose one, and misweight the rest."""

    refusal = (
        "packattn: this model's loss does not use shift_labels, so it would be wrong on a split batch. Leave labels "
        "out of the call, and compute the loss from the logits"
    )

    def to(self, *args: Any, **kwargs: Any) -> "UnreadLabels":
        return self

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        cls()._refuse()


def admit(call: Call, batch: Batch) -> tuple[dict[str, Any], Batch]:
    """The refusals are made on the whole rows, so that every rank makes the same."""
    profile, signature, inputs = call.profile, call.signature, dict(call.given)
    if inputs.get("use_cache") is None and "use_cache" in signature.declared:
        inputs["use_cache"] = False
    if not isinstance(batch.mask, SplitMask):  # An outer model has planned it.
        return inputs, batch
    assert batch.starts is not None
    given = batch.mask
    split = AdmittedSplit(given.whole, given.positions, given.group).to(batch.starts.device)
    name, (rows, tokens) = profile.name, split.whole_shape()
    if (rows, tokens) != (batch.shape[0], batch.shape[1] * split.group.size()):
        raise ValueError(f"packattn: {name}'s tokens are not those of its attention_mask. Pass all of one split batch")
    if "position_ids" in signature.declared and batch.positions is None:
        raise ValueError(f"packattn: {name} was not given position_ids. Pass all of one split batch")
    if given_cache(inputs) is not None or inputs.get("use_cache"):
        raise ValueError("packattn: a split batch cannot have a cache. Leave out past_key_values and use_cache")
    for types in ("token_type_ids", "mm_token_type_ids"):
        if inputs.get(types) is not None and not hasattr(profile.config, "type_vocab_size"):
            raise ValueError(f"packattn: {name} may shape its mask by {types}, so leave them out of a split batch")
    if split.whole.tree is not None:
        tree.check_inputs(profile, inputs, (rows, tokens), split.whole.tree)
    elif families.is_hybrid(profile.text_config) and split.whole.real is not None and split.whole.attending is not None:
        # Its own code zeroes a masked token, by a mask that a split batch does not have.
        assert split.whole.starts is not None
        real = split.whole.real
        is_read = ~real & split.whole.attending & (earliest(real) < document_ends(split.whole.starts))
        refuse(is_read, f"{name} has a masked token before a real one of its document, {UNSPLIT}", wait=True)
    if given.from_zero and batch.positions is not None and (first := profile.first_position):
        inputs["position_ids"], split.positions = batch.positions + first, split.positions + first
    else:
        split.from_zero = given.from_zero
    # A rank's run may begin at any token, as a document may.
    anywhere = torch.ones(rows, tokens, dtype=torch.bool, device=batch.starts.device)
    found = refusals.of_model(call.model, profile, anywhere)
    if signature.shipped and not profile.has_parts:
        whole = Batch((rows, tokens), positions=split.positions, starts=anywhere)
        found += refusals.of_backbone(profile, signature, inputs, whole, families.is_hybrid(profile.config))
    for condition, reason in found:
        refuse(condition, f"what cannot be packed cannot be split across ranks either: {reason.cause}", wait=True)
    if inputs.get("labels") is not None:
        inputs["labels"] = UnreadLabels()
    inputs["attention_mask"] = split
    return inputs, batch._replace(mask=split, positions=inputs.get("position_ids"))


def plan(call: Call, batch: Batch, split: Any, rows: int, tokens: int, arguments: dict[str, Any]) -> PackattnMask:
    """The whole rows' mask, from the arguments with which a model asks for that of this rank's tokens."""
    if not isinstance(call.inputs.get("attention_mask"), SplitMask):  # That of `packattn_auto` travels in the batch.
        split = batch.mask
    if not isinstance(split, AdmittedSplit):
        raise ValueError(f"packattn: this model builds a mask without the one it was given, {UNSPLIT}")
    if (rows, 1, tokens) != split.shape[:3]:
        raise ValueError(f"packattn: this model attends over other tokens than its inputs, {UNSPLIT}")
    shape = split.whole_shape()
    arguments = arguments | {"kv_length": shape[1]}
    if split.whole.tree is not None:
        mask = tree.along(split.whole.tree, split.whole.real, *shape, arguments)
    else:
        mask = read_mask(*shape, attention_mask=split.whole.real, **arguments).planned(split.whole)
    if mask.spans.dense is not None or mask.geometry.cross:
        raise ValueError(f"packattn: this model's mask is not one interval of a row for each token, {UNSPLIT}")
    if "allow_is_bidirectional_skip" not in arguments:
        # The model has marked these blocks among this rank's tokens only.
        ahead = mask.spans.last > mask.spans.own + 1
        refuse(ahead, f"this model's mask has blocks that see both ways, {UNSPLIT}")
    return PackattnMask(mask.spans, mask.geometry._replace(group=split.group), mask.plan)


def paths(batch: Batch, device: torch.device) -> Plan:
    whole = batch.mask.whole
    return (whole_rows if whole.tree is None else tree).paths(whole, device)


def earlier(batch: Batch, device: torch.device) -> None:
    return None


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: PackattnMask,
    position_bias: Tensor | None,
    *options: Any,
) -> Tensor:
    """Attend over this rank's `[B, H, T, D]` tensors. `options` are the scale, softcap, sinks and dropout."""
    name, group = type(module).__name__, mask.geometry.group
    if position_bias is not None or getattr(module, "attn_temperature_tuning", False):
        raise ValueError(f"packattn: {name} depends on a token's index in the row, {UNSPLIT}")
    if (query.shape[2] * group.size(), key.shape[2] * group.size()) != mask.shape[2:]:
        raise ValueError(f"packattn: {name} attends over other tokens than its model's mask describes, {UNSPLIT}")
    plan = mask.plan if mask.spans.first.device == query.device else mask.to(query.device).plan
    assert plan is not None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return ulysses.attend(query, key, value, plan, group, *options)[0]
