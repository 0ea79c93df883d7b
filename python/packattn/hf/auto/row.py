"""Turns a backbone's call on a padded batch into its call on one row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.compat.dynamo import mark_dynamic
from packattn.hf.auto import limits, tokens
from packattn.hf.auto.layout import Layout, lay_out, survey
from packattn.hf.auto.masks import OuterMasks
from packattn.hf.batch import BOUNDARIES, Batch
from packattn.hf.call import Call
from packattn.hf.route import is_hybrid, plan_route
from packattn.hf.traits import rope_limits

TWO_WAY = "its pictures or prompts see both ways"


class Row(NamedTuple):
    call: Call
    layout: Layout
    unshared: str | None
    """Why its prefixes are not shared, if they are not."""
    for_pooler: Tensor | None
    """`[B, T]`: the masked tokens that are computed for the pooler alone."""


def make_row(call: Call, causal: bool, unshared: str | None) -> Row | str:
    """The row, or the reason in the data that there is none."""
    batch = call.batch
    assert batch is not None and call.tokens is not None
    device = call.tokens.device
    real = torch.ones(batch.shape, dtype=torch.bool, device=device) if batch.real is None else batch.real
    starts = torch.zeros_like(real) if batch.starts is None else batch.starts
    kept, for_pooler = (real, None) if batch.real is None else tokens.to_compute(call, real, causal)
    positions = tokens.positions_of(call, kept, share=not unshared)
    given = {name: call.inputs[name] for name in limits.OF_EACH_TOKEN if isinstance(call.inputs.get(name), Tensor)}
    given = {name: value.expand(*batch.shape, *value.shape[2:]) for name, value in given.items()}

    # Everything that depends on the data goes to the host together.
    obstacles, flags = {"it has no real token": ~real.any()}, {}
    for kind, limit in rope_limits(call.model.config):
        obstacles[f"its {kind} rotary embedding follows the length of its rows"] = (positions >= limit).any()
    outer = OuterMasks(batch.mask, real, kept)
    if outer.intervals:
        obstacles["its mask is not one interval for each token"], flags[TWO_WAY] = outer.has_gaps(), outer.sees_ahead()
    by_token = positions.movedim(0, 2) if positions.dim() == 3 else positions
    prints = None if unshared else tokens.fingerprints([*given.values(), by_token])
    found = survey(kept, real, starts, prints, obstacles | flags)
    if reason := next((reason for reason in obstacles if found.flags[reason]), None):
        return reason
    has_masked_tokens = bool((found.kept & ~found.real).any())
    if not unshared and found.flags.get(TWO_WAY):
        unshared = TWO_WAY
    if not unshared and has_masked_tokens:
        unshared = "masked tokens have labels, are read by a head or lie within a window"
    layout = lay_out(found, not unshared, device)

    inputs = {name: value for name, value in call.inputs.items() if name not in BOUNDARIES}
    inputs |= {name: layout.gather(value) for name, value in given.items()}
    inputs["position_ids"] = positions.flatten(-2).index_select(-1, layout.sources).unsqueeze(-2)
    if found.flags.get(TWO_WAY):
        inputs["attention_mask"] = outer.unpadded(layout)
    else:
        inputs["attention_mask"] = layout.gather(real) if has_masked_tokens else layout.tree
    inputs["return_dict"] = True
    if "use_cache" in call.traits.declared or "use_cache" in inputs:
        inputs["use_cache"] = False
    return Row(_call_on_row(call, inputs, layout), layout, unshared, for_pooler if has_masked_tokens else None)


def _call_on_row(call: Call, inputs: dict[str, Any], layout: Layout) -> Call:
    """The padded call has made the refusals, and the row's documents are known."""
    row, tree, mask = Call(call.model, call.traits, (), inputs), layout.tree, inputs["attention_mask"]
    real = mask if isinstance(mask, Tensor) else None
    row.batch = Batch((1, len(layout.sources)), mask, inputs["position_ids"], real, starts=layout.starts)
    row.packed_by_auto, row.compiled, row.skips_selection = True, call.compiled, call.skips_selection
    sizes = [(inputs.get(name), 1) for name in (*limits.OF_EACH_TOKEN, "attention_mask")]
    sizes += [(inputs["position_ids"], -1), (layout.starts, 1)]
    if tree is not None:
        row.batch = row.batch._replace(form="tree")
        sizes += [(tree.cu_seqlens, 0), (tree.parents, 0), (tree.positions, 1)]
    if is_hybrid(call.model.config):
        row.route = row.inputs["seq_idx"] = plan_route(row.batch, layout.sources.device)
        (queries, keys, slots, _), links, chunks_before, chunks = row.route.paths
        sizes += [(queries, 1), (keys, 1), (slots, 0), (links, 2), (chunks_before, 0), (chunks, 0)]
    # One graph then serves every length, from the first batch on.
    for tensor, dim in sizes:
        mark_dynamic(tensor, dim)
    return row
