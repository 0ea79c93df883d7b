"""Runs a model on a batch from `split_batch`: each rank plans the whole rows, and attention exchanges the tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from packattn.distributed import ulysses
from packattn.hf import documents, limits
from packattn.hf.batch import Batch, given_cache
from packattn.hf.mask import PackattnMask, read_mask, read_tree
from packattn.hf.placeholder import Placeholder
from packattn.hf.split import SplitMask
from packattn.hf.traits import Traits, first_position, has_parts
from packattn.hf.tree_mask import TreeMask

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


def admit(model: PreTrainedModel, inputs: dict[str, Any], batch: Batch, traits: Traits) -> Batch:
    """Refuse what a split rules out, alike on every rank, and complete the inputs with which a model runs one."""
    assert batch.starts is not None
    given = batch.mask
    split = AdmittedSplit(given.whole, given.positions, given.group).to(batch.starts.device)
    name, (rows, tokens) = type(model).__name__, split.whole_shape()
    if (rows, tokens) != (batch.shape[0], batch.shape[1] * split.group.size()):
        raise ValueError(f"packattn: {name}'s tokens are not those of its attention_mask. Pass all of one split batch")
    if "position_ids" in traits.declared and batch.positions is None:
        raise ValueError(f"packattn: {name} was not given position_ids. Pass all of one split batch")
    if given_cache(inputs) is not None or inputs.get("use_cache"):
        raise ValueError("packattn: a split batch cannot have a cache. Leave out past_key_values and use_cache")
    for types in ("token_type_ids", "mm_token_type_ids"):
        if inputs.get(types) is not None and not hasattr(model.config, "type_vocab_size"):
            raise ValueError(f"packattn: {name} may shape its mask by {types}, so leave them out of a split batch")
    if isinstance(split.whole, TreeMask):
        limits.check_tree(model, inputs, (rows, tokens), split.whole)
    if given.from_zero and batch.positions is not None and (first := first_position(model)):
        inputs["position_ids"], split.positions = batch.positions + first, split.positions + first
    else:
        split.from_zero = given.from_zero
    # A rank's run may begin at any token, as a document may.
    anywhere = torch.ones(rows, tokens, dtype=torch.bool, device=batch.starts.device)
    try:
        limits.check_model(model, traits, anywhere, wait=True)
        if traits.shipped and not has_parts(model):
            whole = Batch((rows, tokens), positions=split.positions, starts=anywhere)
            limits.check_backbone(model, inputs, traits, whole, wait=True)
    except ValueError as error:
        cause = str(error).removeprefix("packattn: ").removesuffix(f". {limits.UNPACK}")
        raise ValueError(f"packattn: what cannot be packed cannot be split across ranks either: {cause}") from None
    if inputs.get("labels") is not None:
        inputs["labels"] = UnreadLabels()
    return batch._replace(mask=split, positions=inputs.get("position_ids"))


def plan(split: AdmittedSplit, batch_size: int, q_length: int, **arguments: Any) -> PackattnMask:
    """The whole rows' mask, from the arguments with which a model asks for that of this rank's tokens."""
    if (batch_size, 1, q_length) != split.shape[:3]:
        raise ValueError(f"packattn: this model attends over other tokens than its inputs, {UNSPLIT}")
    shape = split.whole_shape()
    arguments["kv_length"] = shape[1]
    if isinstance(split.whole, TreeMask):
        mask = read_tree(split.whole, *shape, **arguments)
    else:
        mask = read_mask(*shape, attention_mask=split.whole.real, **arguments).planned(split.whole)
    if mask.spans.dense is not None or mask.layout.cross:
        raise ValueError(f"packattn: this model's mask is not one interval of a row for each token, {UNSPLIT}")
    if "allow_is_bidirectional_skip" not in arguments:
        # The model has marked these blocks among this rank's tokens only.
        ahead = mask.spans.last > mask.spans.own + 1
        documents.refuse(ahead, f"this model's mask has blocks that see both ways, {UNSPLIT}")
    return PackattnMask(mask.spans, mask.layout._replace(group=split.group), mask.plan)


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
    name, group = type(module).__name__, mask.layout.group
    if position_bias is not None or getattr(module, "attn_temperature_tuning", False):
        raise ValueError(f"packattn: {name} depends on a token's index in the row, {UNSPLIT}")
    if (query.shape[2] * group.size(), key.shape[2] * group.size()) != mask.shape[2:]:
        raise ValueError(f"packattn: {name} attends over other tokens than its model's mask describes, {UNSPLIT}")
    plan = mask.plan if mask.spans.first.device == query.device else mask.to(query.device).plan
    assert plan is not None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return ulysses.attend(query, key, value, plan, group, *options)[0]
