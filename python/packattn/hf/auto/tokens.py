"""Finds the tokens that a padded batch needs computed, and the positions that they need."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.batch.caches import is_plain
from packattn.hf.batch.call import Call
from packattn.hf.batch.documents import IGNORED_LABEL, at, document_begins, document_ends, earliest, latest, token_index
from packattn.hf.batch.inputs import are_of_tokens, default_positions
from packattn.hf.batch.marks import Batch, given_cache
from packattn.hf.models import families


class Kinds(NamedTuple):
    """Each is `[B, T]`."""

    real: Tensor
    starts: Tensor
    blind: Tensor
    """The masked tokens with no key to see, such as a causal model's left padding. SDPA gives them zero attention."""
    inner: Tensor
    """The real tokens, and the holes between those of one document."""
    attending: Tensor
    """All but the padding of a packed row."""


def kinds_of(batch: Batch, causal: bool, device: torch.device) -> Kinds:
    ones = torch.ones(batch.shape, dtype=torch.bool, device=device)
    real, attending = (ones if flags is None else flags for flags in (batch.real, batch.attending))
    starts = ~ones if batch.starts is None else batch.starts
    follows, precedes = latest(real) >= document_begins(starts), earliest(real) < document_ends(starts)
    has_key = (follows if causal else follows | precedes) & (real | attending)
    return Kinds(real, starts, ~has_key, follows & precedes & has_key, attending | real)


def read_by_head(call: Call, batch: Batch, causal: bool) -> Tensor | None:
    """The tokens whose results the loss or the result of a known head depends on. None if the caller gets them all."""
    profile, inputs = call.profile, call.inputs
    if profile.one_result_a_row:
        return _read_for_a_row(call.model, inputs.get("input_ids"), batch, causal)
    for name in ("shift_labels", "labels"):
        if are_of_tokens(labels := inputs.get(name), batch):
            labelled = labels != IGNORED_LABEL
            return pad(labelled, (-1, 1)) if name == "labels" and profile.shifts_labels else labelled
    return None


def _read_for_a_row(model: Any, ids: Tensor | None, batch: Batch, causal: bool) -> Tensor:
    assert batch.real is not None
    index, names = token_index(batch.real), [base.__name__ for base in type(model).__mro__]
    if any(name.endswith("ForQuestionAnswering") for name in names):
        return torch.ones_like(batch.real)
    # An encoder's head takes the first token, or a mean under the mask.
    first = (index == 0).expand(batch.shape)
    if not causal and not hasattr(model, "score"):
        return first
    # A decoder's head looks for the last token that is not the configuration's padding, whatever the mask says.
    padding = model.config.get_text_config().pad_token_id
    if ids is None or padding is None or ids.shape != batch.shape:
        return first | (index == batch.shape[1] - 1)
    return first | (index == latest(ids.to(index.device) != padding)[:, -1:])


def with_gaps(needed: Tensor, starts: Tensor, window: int | None) -> Tensor:
    """Keep what lies between the needed tokens of a document that is longer than a window, which counts it."""
    if window is None or window >= needed.shape[1]:
        return needed
    first, last = at(earliest(needed), document_begins(starts)), at(latest(needed), document_ends(starts) - 1)
    index = token_index(needed)
    return needed | ((first <= index) & (index <= last) & (last - first >= window))


def own_positions(call: Call, batch: Batch, device: torch.device) -> Tensor:
    """`[B, T]` or `[axes, B, T]`: the positions that the backbone would use on the padded batch."""
    if call.given.get("position_ids") is None or batch.positions is None:
        return default_positions(call.profile, call.inputs, batch)
    return batch.positions.to(device).expand(*batch.positions.shape[:-2], *batch.shape)


def equivalent_positions(call: Call, positions: Tensor, kinds: Kinds, share: bool) -> Tensor:
    """Positions that give the same results, and let more tokens merge."""
    config = call.profile.config
    if fills_cache(call) and config.model_type not in families.TURNS_KEYS:
        return positions
    if share and families.ignores_shift(config) and call.given.get("position_ids") is None:
        # Rows with more or less padding on the left can then share a prefix.
        positions = positions - at(positions, at(earliest(kinds.real), document_begins(kinds.starts)))
    # In these a position matters to attention alone.
    return positions * ~kinds.blind if families.ignores_shift(config) or families.is_hybrid(config) else positions


def fills_cache(call: Call) -> bool:
    """Whether a packed row's keys and values go to the cache that its model returns."""
    cache = given_cache(call.given)
    is_due = call.fills_cache_by_default() or bool(call.given.get("use_cache")) if cache is None else is_plain(cache)
    return is_due and families.has_plain_cache(call.profile.config)
