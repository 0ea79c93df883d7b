"""Runs a backbone on its padded batch as one row, or as it was given if that cannot be done."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from packattn.compat.dynamo import is_intercepting, mark_dynamic, never_a_graph_of_its_own
from packattn.compat.torch import hide_from_dynamo
from packattn.hf.auto import limits, masks, outputs, tokens
from packattn.hf.auto.layout import Layout, lay_out, survey
from packattn.hf.auto.limits import NotPackable
from packattn.hf.auto.savings import record
from packattn.hf.batch import BOUNDARIES, Batch, each_mask, given_cache
from packattn.hf.call import Call
from packattn.hf.completion import is_checkpointing
from packattn.hf.documents import token_index
from packattn.hf.mask import PackattnMask
from packattn.hf.traits import is_backbone, rope_limits

Forward = Callable[..., Any]
PACKING, SHARING = "packing", "sharing"

# For each backbone, the reasons that showed only when it ran, by the names of its tensor inputs and what failed.
_learned: WeakKeyDictionary[Any, dict[tuple[frozenset[str], str], str]] = WeakKeyDictionary()


class Packed(NamedTuple):
    call: Call
    layout: Layout
    unshared: str | None
    unread: Tensor | None


@never_a_graph_of_its_own
def run(call: Call, forward: Forward) -> Any:
    """Run any model that has chosen `packattn_auto`."""
    if not _is_of_backbone(call):
        output = call.run(forward)
        _count_if_unseen(call)
        return output
    failures: dict[str, str] = {}
    while isinstance(packed := _pack(call, failures), Packed):
        embedding, alpha = _scale_noise(call.model, packed.layout)
        try:
            return _unpack(call, packed, packed.call.run(forward), failures, bool(is_intercepting()))
        except ValueError as error:
            if not str(error).startswith("packattn: "):
                raise
            reason = str(error).removeprefix("packattn: ").split(". ")[0]
            failures[PACKING if packed.layout.tree is None else SHARING] = reason
        finally:
            if alpha is not None:
                embedding.neftune_noise_alpha = alpha
    output = call.run(forward)
    _count(call, None, packed, failures)
    return output


@hide_from_dynamo
def _is_of_backbone(call: Call) -> bool:
    return call.batch is not None and call.traits.shipped and is_backbone(call.model)


def _kind(call: Call) -> frozenset[str]:
    return frozenset(name for name, value in call.inputs.items() if isinstance(value, Tensor))


@hide_from_dynamo
def _count(call: Call, packed: Packed | None, reason: str | None, failures: dict[str, str]) -> None:
    """The call has succeeded, so whatever failed before it was the packing's doing."""
    assert call.batch is not None
    _learned.setdefault(call.model, {}).update({(_kind(call), what): why for what, why in failures.items()})
    given = math.prod(call.batch.shape)
    if packed is None:
        record(call.model, given, given, unpacked=reason)
    else:
        record(call.model, given, len(packed.layout.sources), unshared=packed.unshared)
    for each in call.enclosing():
        each.counted = True


@hide_from_dynamo
def _count_if_unseen(call: Call) -> None:
    """For an outermost call that reached no backbone."""
    if call.outer is None and call.batch is not None and not call.counted:
        _count(call, None, f"{type(call.model).__name__} has no backbone whose forward is transformers' own", {})


@hide_from_dynamo
def _pack(call: Call, failures: dict[str, str]) -> Packed | str:
    """The backbone's call on one row, or the reason that there is none."""
    batch, model = call.batch, call.model
    assert batch is not None and call.tokens is not None
    if isinstance(cache := given_cache(call.inputs), outputs.UnfilledCache):
        raise ValueError(cache.refusal)

    def failed(what: str) -> str | None:
        return failures.get(what) or _learned.get(model, {}).get((_kind(call), what))

    if reason := limits.why_not_packed(call) or failed(PACKING):
        return reason
    if batch.shape[0] == 1 and batch.real is None and batch.starts is None and call.compiled is None:
        return "it is one text with no padding"
    layers = limits.walk(model)
    if layers.obstacle:
        return layers.obstacle
    unshared = limits.why_not_shared(call, layers) or failed(SHARING)

    device = call.tokens.device
    real = torch.ones(batch.shape, dtype=torch.bool, device=device) if batch.real is None else batch.real
    starts = torch.zeros_like(real) if batch.starts is None else batch.starts
    kept = real if batch.real is None else tokens.read_by_heads(call, real, limits.is_causal(call, layers))
    unread = None
    if batch.real is not None and getattr(model, "pooler", None) is not None and not layers.causal:
        unread = ~kept & (token_index(kept) == 0)
        kept = kept | unread
    kept = kept if batch.real is None else tokens.within_windows(kept, batch, limits.window(model.config))
    positions = tokens.positions_of(call, kept, share=not unshared)
    given = {name: call.inputs[name] for name in limits.OF_EACH_TOKEN if isinstance(call.inputs.get(name), Tensor)}
    given = {name: value.expand(*batch.shape, *value.shape[2:]) for name, value in given.items()}

    obstacles = {"it has no real token": ~real.any()}
    for kind, limit in rope_limits(model.config):
        obstacles[f"its {kind} rotary embedding follows the length of its rows"] = (positions >= limit).any()
    spans = {
        id(mask): masks.intervals(mask, real, kept) for mask in each_mask(batch.mask) if isinstance(mask, PackattnMask)
    }
    flags = {}
    if spans:
        obstacles["its mask is not one interval for each token"] = torch.stack(
            [each[2] for each in spans.values()]
        ).any()
        flags["ahead"] = torch.stack([masks.sees_ahead(last, kept) for _, last, _ in spans.values()]).any()
    prints = (
        None
        if unshared
        else tokens.fingerprints([*given.values(), positions.movedim(0, 2) if positions.dim() == 3 else positions])
    )
    found = survey(kept, real, starts, prints, obstacles | flags)
    if reason := next((reason for reason in obstacles if found.flags[reason]), None):
        return reason
    if not unshared and found.flags.get("ahead"):
        unshared = "its pictures or prompts see both ways"
    if not unshared and (found.kept & ~found.real).any():
        unshared = "masked tokens have labels, are read by a head or lie within a window"
    layout = lay_out(found, not unshared, device)

    inputs = {name: value for name, value in call.inputs.items() if name not in BOUNDARIES}
    inputs |= {name: layout.gather(value) for name, value in given.items()}
    inputs["position_ids"] = positions.flatten(-2).index_select(-1, layout.sources).unsqueeze(-2)
    mask: Any = layout.tree
    if found.flags.get("ahead"):
        carried = {key: masks.unpadded(first, last, real, kept, layout) for key, (first, last, _) in spans.items()}
        mask = (
            {name: carried.get(id(each)) for name, each in batch.mask.items()}
            if isinstance(batch.mask, dict)
            else carried[id(batch.mask)]
        )
    elif layout.has_masked_tokens:
        mask = layout.gather(real)
    inputs |= {"attention_mask": mask, "return_dict": True}
    if "use_cache" in call.traits.declared or "use_cache" in inputs:
        inputs["use_cache"] = False
    return Packed(_call_on_row(call, inputs, layout), layout, unshared, unread if layout.has_masked_tokens else None)


def _call_on_row(call: Call, inputs: dict[str, Any], layout: Layout) -> Call:
    """The padded call has made the refusals, and the row's documents are known."""
    row, tree = Call(call.model, call.traits, (), inputs), layout.tree
    shape, mask = (1, len(layout.sources)), inputs["attention_mask"]
    real = mask if isinstance(mask, Tensor) else None
    row.batch = Batch(
        shape, mask, inputs["position_ids"], real, starts=layout.starts, form="tree" if tree is not None else "rows"
    )
    row.packed_by_auto, row.compiled = True, call.compiled
    # One graph then serves every length from the first batch on.
    for name in (*limits.OF_EACH_TOKEN, "attention_mask"):
        mark_dynamic(inputs.get(name), 1)
    parts = (layout.starts,) if tree is None else (tree.cu_seqlens, tree.parents, tree.positions)
    for part in (inputs["position_ids"], *parts):
        mark_dynamic(part, -1)
    return row


@hide_from_dynamo
def _scale_noise(model: Any, layout: Layout) -> tuple[Any, float | None]:
    """NEFTune divides its noise by the root of a row's length. Returns the embedding, and its setting to restore."""
    embedding: Any = next((each for each in model.modules() if isinstance(each, torch.nn.Embedding)), None)
    alpha = getattr(embedding, "neftune_noise_alpha", None)
    if alpha is not None:
        embedding.neftune_noise_alpha = alpha * math.sqrt(len(layout.sources) / layout.shape[1])
    return embedding, alpha


@hide_from_dynamo
def _unpack(call: Call, packed: Packed, output: Any, failures: dict[str, str], compiling: bool) -> Any:
    assert call.batch is not None
    model, row = call.model, packed.call
    if not row.planned and not isinstance(each_mask(row.inputs["attention_mask"])[0], PackattnMask):
        raise NotPackable(f"packattn: {type(model).__name__} builds its own mask")
    if not isinstance(output, ModelOutput):
        raise NotPackable(f"packattn: {type(model).__name__} does not name its outputs")
    wants_cache = call.inputs.get("use_cache") is not False and getattr(model.config, "use_cache", False)
    owes_cache = wants_cache and getattr(model.config, "is_decoder", True) and not is_checkpointing(model)
    output = outputs.restore(model, output, packed.layout, owes_cache, packed.unread)
    call.applied = call.batch.starts
    outer = call.outermost()
    # Under the compiler, hooks that change with each batch would make a new graph for each.
    if outer is not call and not compiling:
        outer.hooks += outputs.keep_head_off_padding(outer, packed.layout)
    _count(call, packed, None, failures)
    return_dict = call.inputs.get("return_dict")
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
