"""A batch of rows, each of which is one text or several documents."""

from typing import Any

import torch
from torch import Tensor

from packattn.hf.batch.call import Call
from packattn.hf.batch.documents import count_within, document_begins, token_index
from packattn.hf.batch.inputs import complete
from packattn.hf.batch.marks import BOUNDARIES, Batch
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.masks.reading import read_mask
from packattn.plan import Plan, plan_intervals


def admit(call: Call, batch: Batch) -> tuple[dict[str, Any], Batch]:
    inputs, batch = complete(call, batch)
    if call.given.get("attention_mask") is None:
        return inputs, batch
    inputs["attention_mask"] = _cut(call, batch, batch.mask)
    return inputs, batch._replace(mask=inputs["attention_mask"])


def _cut(call: Call, batch: Batch, mask: Any) -> Any:
    """`generate` builds the masks of a static cache before it calls the model, which then finds the documents."""
    if isinstance(mask, dict):
        return {layer_type: _cut(call, batch, each) for layer_type, each in mask.items()}
    return mask.planned(batch, _unread(call, batch)) if isinstance(mask, PackattnMask) and mask.plan is None else mask


def _unread(call: Call, batch: Batch) -> tuple[str, ...]:
    """A subclass that calls its base class's `forward` by name may give it positions that no wrapper has seen."""
    is_bypassed = call.model.packattn_has_shipped_forward and not call.signature.shipped
    return (*(() if batch.has_boundaries else BOUNDARIES), *(("position_ids",) if is_bypassed else ()))


def plan(call: Call, batch: Batch, mask: Any, rows: int, tokens: int, arguments: dict[str, Any]) -> PackattnMask:
    return read_mask(rows, tokens, attention_mask=mask, **arguments).planned(batch, _unread(call, batch))


def paths(batch: Batch, device: torch.device) -> Plan:
    assert batch.starts is not None
    first, last = document_begins(batch.starts), (token_index(batch.starts) + 1).expand(batch.shape)
    until: Tensor | None = None
    if batch.attending is not None:
        # A masked token that is not padding stays on the path, and the model's own code zeroes it.
        last, until = last * batch.attending, batch.attending * batch.shape[1]
    return plan_intervals(first, last, until, batch.shape[1])


def earlier(batch: Batch, device: torch.device) -> Tensor | None:
    if batch.is_dense():
        return None
    ones = torch.ones(batch.shape, dtype=torch.bool, device=device)
    return count_within(~ones if batch.starts is None else batch.starts, ones if batch.real is None else batch.real)
