"""Computes equal prompts once on the default backend, where only a model's own code can fill its cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from packattn.hf.auto import default
from packattn.hf.auto.inputs import TokenInputs
from packattn.hf.batch.call import Call, Notes
from packattn.hf.batch.marks import Batch
from packattn.prefixes.copies import number_classes, take_rows


class EqualRows(NamedTuple):
    firsts: Tensor
    """`[U]`: the first row of each kind."""
    ranks: Tensor
    """`[B]`: which of those stands for each row."""


def find(fingerprints: Tensor, device: torch.device) -> EqualRows | None:
    """From the `[B, T]` fingerprints on the host. None if all rows differ."""
    rows = number_classes(fingerprints.unique(dim=0, return_inverse=True)[1])
    is_distinct = len(rows[0]) == len(fingerprints)
    return None if is_distinct else EqualRows(*(each.to(device, non_blocking=True) for each in rows))


def narrow(call: Call, rows: EqualRows) -> Call:
    """The call on one row of each kind."""
    assert call.batch is not None
    (count, tokens), firsts = call.batch.shape, rows.firsts

    def select(value: Any, dim: int = 0) -> Any:
        if isinstance(value, dict):
            return {name: select(each) for name, each in value.items()}
        is_by_row = isinstance(value, Tensor) and value.dim() > 1 and value.shape[dim] == count
        return value.index_select(dim, firsts.to(value.device)) if is_by_row else value

    sources = firsts[:, None] * tokens + torch.arange(tokens, device=firsts.device)
    inputs = TokenInputs(call.given, call.batch.shape).take(sources)
    marks = select(default.as_tensors(inputs.get("attention_mask"))), select(inputs.get("position_ids"), -2)
    inputs |= {
        name: mark for name, mark in zip(("attention_mask", "position_ids"), marks, strict=True) if name in inputs
    }
    inputs["return_dict"] = True
    batch = Batch((len(firsts), tokens), *marks)
    return Call(call.model, call.profile, call.signature, inputs, inputs, batch, None, True, Notes())


def widen(output: Any, rows: EqualRows) -> Any:
    """A backbone's named results for all the rows. Its cache grows in place."""

    def copy(value: Any) -> Any:
        if isinstance(value, Cache):
            value.reorder_cache(rows.ranks)  # type: ignore[arg-type]
            if hasattr(value, "position_ids"):  # Qwen4-Exp keeps these on its cache, where that does not look.
                value.position_ids = value.position_ids.index_select(-2, rows.ranks.to(value.position_ids.device))
        if isinstance(value, tuple | list):
            return type(value)(map(copy, value))
        if not isinstance(value, Tensor):
            return value
        # A router's logits are `[rows * tokens, experts]`.
        by_row = value.unflatten(0, (len(rows.firsts), -1))
        return take_rows(by_row, rows.ranks.to(value.device)).flatten(0, 1)

    return type(output)(**{name: copy(value) for name, value in output.items()})
