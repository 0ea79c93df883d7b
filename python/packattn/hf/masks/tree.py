"""One row in which each common prefix appears once: from `pack_prefixes`, or from `packattn_auto`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packattn.hf.batch.call import Call
from packattn.hf.batch.marks import BOUNDARIES, Batch, given_cache
from packattn.hf.masks.planned import Geometry, PackattnMask, Spans
from packattn.hf.masks.reading import read_mask
from packattn.hf.models.families import why_no_tree
from packattn.hf.models.profile import Profile
from packattn.hf.reason import UNPACK, refuse
from packattn.plan import Plan, plan_intervals, plan_tree
from packattn.prefixes.tree_mask import TreeMask


class AdmittedTree(TreeMask):
    """A tree within a model that has been checked to take one."""

    ndim = 4  # Tells transformers to hand it to the mask function untouched.
    refusal = (
        "packattn: this model reads its attention mask as a tensor, as a router's auxiliary loss does, "
        f"so it cannot take a tree from pack_prefixes. {UNPACK}"
    )

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return 1, 1, self.positions.shape[1], self.positions.shape[1]


def admit(call: Call, batch: Batch) -> tuple[dict[str, Any], Batch]:
    inputs, tree, positions = dict(call.given), batch.tree, batch.positions
    if inputs.get("use_cache") is None and "use_cache" in call.signature.declared:
        inputs["use_cache"] = False
    if tree is None or not isinstance(inputs.get("attention_mask"), TreeMask):  # An outer model has planned it.
        return inputs, batch
    check_inputs(call.profile, inputs, batch.shape, tree)
    if not isinstance(tree, AdmittedTree):
        inputs["attention_mask"] = tree = AdmittedTree(tree.cu_seqlens, tree.parents, tree.positions)
    if positions is not None or "position_ids" in call.signature.declared:
        positions = tree.positions if positions is None else positions
        if first := call.profile.first_position:
            positions = positions + first * (positions[..., :1] == 0)
        inputs["position_ids"] = positions
    return inputs, batch._replace(mask=tree, tree=tree, positions=positions)


def check_inputs(profile: Profile, inputs: Mapping[str, Any], shape: tuple[int, int], tree: TreeMask) -> None:
    """What a tree rules out, beyond all that packed documents do."""
    if shape != tree.positions.shape:
        raise ValueError(
            f"packattn: attention_mask is a tree of shape {list(tree.positions.shape)}, but {profile.name} "
            f"has tokens of shape {list(shape)}. Pass all of one pack's inputs"
        )
    if cause := why_no_tree(profile.text_config):
        raise ValueError(f"packattn: {cause}, so it cannot take a tree. {UNPACK}")
    if inputs.get("labels") is not None:
        raise ValueError(
            "packattn: labels give each token one successor, and in a tree it may have several. "
            "Leave them out, and compute the loss from pack.log_probs(logits)"
        )
    if given_cache(inputs) is not None or inputs.get("use_cache"):
        raise ValueError(
            "packattn: a cache holds one sequence a row, so a tree can neither fill nor continue one. "
            "Leave out past_key_values and use_cache"
        )
    if isinstance(kept := inputs.get("logits_to_keep"), int) and kept:
        raise ValueError(
            f"packattn: logits_to_keep={kept} counts from the end of the row, which in a tree is one branch's. "
            "Give pack_prefixes the prompt_lengths, and pass pack.logits_to_keep"
        )
    for name in BOUNDARIES:
        if inputs.get(name) is not None:
            raise ValueError(f"packattn: a tree marks its own documents, so leave out {name}")


def plan(call: Call, batch: Batch, mask: Any, rows: int, tokens: int, arguments: dict[str, Any]) -> PackattnMask:
    """A user's tree is the model's mask. That of `packattn_auto` travels in the batch alone."""
    if batch.tree is not None and (isinstance(mask, TreeMask) or not isinstance(batch.mask, TreeMask)):
        return along(batch.tree, batch.real, rows, tokens, arguments)
    other = read_mask(rows, tokens, attention_mask=mask, **arguments)
    if not other.geometry.cross:
        raise ValueError(f"packattn: this model builds a mask without the tree it was given. {UNPACK}")
    return other.planned(None)


def along(tree: TreeMask, real: Tensor | None, rows: int, tokens: int, arguments: dict[str, Any]) -> PackattnMask:
    """Plan a tree in place of the mask that a model asks for. Only `real` tokens are keys."""
    if "allow_is_bidirectional_skip" in arguments:
        raise ValueError(
            "packattn: this model attends both ways, so a prefix depends on what follows it and cannot be shared. "
            "Pack whole documents instead"
        )
    window = arguments.get("local_size")
    if window is None and arguments.get("use_vmap"):
        # Gemma 3 passes its window as an overlay. If this is another overlay, the mask is refused.
        window = getattr(arguments.get("config"), "sliding_window", None)
    asked = read_mask(rows, tokens, **arguments)
    first, last, _, own, _, cached, dense = asked.spans
    size = tree.positions.shape[1]
    if cached is not None or asked.shape != (1, 1, size, size):
        raise ValueError(f"packattn: this model attends over other tokens than its tree's {size}. {UNPACK}")
    # A window counts the token itself. Qwen2-MoE builds a mask that it does not use, with a window of 0.
    reach = -1 if window is None else max(window - 1, 0)
    low = torch.zeros_like(own) if window is None else (own - reach).clamp(min=0)
    if dense is None:
        differs = (first != low) | (last != own + 1)
    else:
        differs = dense != ((low[:, None] <= own) & (own <= own[:, None]))
    refuse(differs, f"this model's mask is not plainly causal, so it cannot take a tree. {UNPACK}")
    planned = plan_tree(tree.cu_seqlens, tree.parents, size, reach, own.device)
    if real is not None:
        begin, end = planned.queries.unbind(2)
        planned = plan_intervals(begin, end, planned.keys[..., 1] * real.to(own.device), size)
    spans = Spans(first, last, None, own, own - tree.positions.to(own.device))
    return PackattnMask(spans, Geometry(size, selects=asked.geometry.selects, tree=True), planned)


def paths(batch: Batch, device: torch.device) -> Plan:
    assert batch.tree is not None
    return plan_tree(batch.tree.cu_seqlens, batch.tree.parents, batch.shape[1], -1, device)


def earlier(batch: Batch, device: torch.device) -> Tensor | None:
    return None if batch.tree is None else batch.tree.positions
