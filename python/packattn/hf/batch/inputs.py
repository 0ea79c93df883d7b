"""Completes the inputs of a batch of rows, so that the model's own code sees right positions and right labels."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from packattn.hf.batch.call import Call
from packattn.hf.batch.documents import IGNORED_LABEL, count_within, recount
from packattn.hf.batch.marks import BOUNDARIES, IGNORED, PASSING_THROUGH, Batch, find_tokens, given_cache
from packattn.hf.models import families, pictures
from packattn.hf.models.profile import Profile
from packattn.hf.reason import refuse


def complete(call: Call, batch: Batch) -> tuple[dict[str, Any], Batch]:
    """New inputs, and the batch to match. A keyword is added only to a forward that declares it."""
    inputs = call.given | _name_own_keywords(call, batch)
    if (gaps := pictures.prefix_has_gaps(call.profile, inputs, batch)) is not None:
        refuse(gaps, 'token_type_ids of 0 must come first in each document. Use "packattn_auto", with one text a row')
    positions = _positions(call, batch)
    if positions is not None or "position_ids" in inputs:
        inputs["position_ids"] = positions
    if call.within is None or call.within.inputs.get("labels") is None:
        inputs.update(_labels(call.profile, inputs, batch))
    if call.signature.shipped and call.profile.text_config is not call.profile.config:
        # The model would hand these to its vision tower too. Its text model has this call's reading of them.
        inputs = {name: value for name, value in inputs.items() if name not in BOUNDARIES}
    return inputs, batch._replace(positions=positions)


def own_keywords(call: Call) -> tuple[str, ...]:
    """The tensors of the caller's own. They may mark documents, so attention ignores them only beside a known mark."""
    assert call.batch is not None
    if call.within is None and not is_marked(call.batch) and call.batch.starts is None:
        return ()
    names = tuple(call.given) if call.within is None else own_keywords(call.within)
    known = (*PASSING_THROUGH, "input_ids", "inputs_embeds", *call.model.packattn_eager_keywords)
    known = (*known, *call.signature.declared) if call.signature.shipped else known
    return tuple(name for name in names if name not in known and isinstance(call.given.get(name), Tensor))


def is_marked(batch: Batch) -> bool:
    """Whether the caller has given a mark other than a mask, which may be mere padding."""
    return batch.positions is not None or batch.has_boundaries


def _name_own_keywords(call: Call, batch: Batch) -> dict[str, Any]:
    handed_on = tuple(name for name in own_keywords(call) if name not in call.signature.declared)
    if len(handed_on) == 0 or (not call.signature.shipped and call.profile.has_parts):
        return {}
    if call.within is None and call.signature.shipped and not is_marked(batch) and batch.starts is not None:
        message = "may mark documents, and packattn cannot read it. Leave it out, or pass position_ids too"
        refuse(~batch.starts.any(), f"the tensor `{handed_on[0]}` {message}")
    return {IGNORED: handed_on}


def _positions(call: Call, batch: Batch) -> Tensor | None:
    profile, given, outer = call.profile, call.given, call.within
    # The default backend would take an unpacked row's positions as they are.
    if pictures.needs_own_positions(call.model, given, batch, only_if_packed=profile.is_auto):
        return None
    if batch.starts is None or batch.is_dense():
        return batch.positions
    if batch.positions is not None:
        made_by_outer_model = outer is not None and outer.signature.shipped and outer.inputs.get("position_ids") is None
        if made_by_outer_model and batch.positions.shape[-1] == batch.shape[1]:
            return batch.restarted(batch.positions, profile.first_position)
        return batch.positions
    # A mask of integers may be mere padding, and what a model makes of that is certain only if it is rotary.
    knows_positions = batch.has_boundaries or len(families.rope_parameters(profile.config)) > 0
    if "position_ids" not in call.signature.declared or profile.has_parts or not knows_positions:
        return None
    positions, cache = default_positions(profile, given, batch), given_cache(given)
    return positions if cache is None else positions + cache.get_seq_length()


def default_positions(profile: Profile, inputs: dict[str, Any], batch: Batch) -> Tensor:
    """The positions that a model would make for each document alone, with no cache."""
    first, ids, tokens = profile.first_position, inputs.get("input_ids"), find_tokens(inputs)
    assert tokens is not None
    ones = torch.ones(batch.shape, dtype=torch.bool, device=tokens.device)
    starts = ~ones if batch.starts is None else batch.starts
    attending = ones if batch.attending is None else batch.attending
    if first and ids is not None:
        counted = attending & (ids != first - 1)
    elif batch.real is not None and profile.config.model_type in families.COUNT_BY_MASK:
        counted = batch.real
    else:
        return count_within(starts, attending) + first
    return count_within(starts, counted) + counted + (first - 1)


def _labels(profile: Profile, inputs: dict[str, Any], batch: Batch) -> dict[str, Any]:
    """No document learns to predict the next one's first token, and a packed row's padding has no label."""
    changed: dict[str, Any] = {}
    if batch.starts is None or profile.one_result_a_row:
        return changed
    labels, shifted = inputs.get("labels"), inputs.get("shift_labels")
    if are_of_tokens(shifted, batch):
        changed["shift_labels"] = batch.shifted(shifted, already=True)
    if are_of_tokens(labels, batch) and profile.shifts_labels:
        changed["labels"] = torch.cat([labels[:, :1], batch.shifted(labels)[:, :-1]], 1)
    elif are_of_tokens(labels, batch) and batch.attending is not None:
        changed["labels"] = labels.masked_fill(~batch.attending.to(labels.device), IGNORED_LABEL)
    # `Trainer` has counted these.
    name, items = "labels" if shifted is None else "shift_labels", inputs.get("num_items_in_batch")
    if isinstance(items, Tensor) and name in changed:
        begin = int(profile.shifts_labels and name == "labels")
        before, after = [(each[name][:, begin:] != IGNORED_LABEL).sum() for each in (inputs, changed)]
        changed["num_items_in_batch"] = recount(items, before, after)
    return changed


def are_of_tokens(labels: Any, batch: Batch) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.shape == batch.shape and not labels.is_floating_point()
