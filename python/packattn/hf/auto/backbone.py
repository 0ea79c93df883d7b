"""Runs a backbone on its padded batch as one row, or as it was given if that cannot be done."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.utils import ModelOutput

from packattn.compat.dynamo import is_intercepting, never_a_graph_of_its_own
from packattn.compat.torch import hide_from_dynamo
from packattn.hf.auto import limits, outputs
from packattn.hf.auto.layout import Layout
from packattn.hf.auto.limits import NotPackable
from packattn.hf.auto.row import Row, make_row
from packattn.hf.auto.savings import record
from packattn.hf.batch import each_mask
from packattn.hf.call import Call, check_layers
from packattn.hf.completion import with_unfilled_cache
from packattn.hf.mask import PackattnMask
from packattn.hf.traits import is_backbone

Forward = Callable[..., Any]
PACKING, SHARING = "packing", "sharing"

# For each backbone, the reasons that showed only when it ran, by the names of the inputs that were set and what failed.
_learned: WeakKeyDictionary[Any, dict[tuple[frozenset[str], str], str]] = WeakKeyDictionary()


@never_a_graph_of_its_own
def run(call: Call, forward: Forward) -> Any:
    """Run any model that has chosen `packattn_auto`."""
    if not _is_of_backbone(call):
        output = call.run(forward)
        _count_if_unseen(call)
        return output
    failures: dict[str, str] = {}
    while isinstance(row := _pack(call, failures), Row):
        embedding, alpha = _scale_noise(call.model, row.layout)
        try:
            return _unpack(call, row, row.call.run(forward), failures, bool(is_intercepting()))
        except ValueError as error:
            if not str(error).startswith("packattn: "):
                raise
            reason = str(error).removeprefix("packattn: ").split(". ")[0]
            failures[PACKING if row.layout.tree is None else SHARING] = reason
        finally:
            if alpha is not None:
                embedding.neftune_noise_alpha = alpha
    output = call.run(forward)
    _count(call, None, row, failures)
    return output


@hide_from_dynamo
def _is_of_backbone(call: Call) -> bool:
    return call.batch is not None and call.traits.shipped and is_backbone(call.model)


def _kind(call: Call) -> frozenset[str]:
    return frozenset(name for name, value in call.inputs.items() if _is_set(value))


def _is_set(value: Any) -> bool:
    return bool(value) if isinstance(value, int) else value is not None


@hide_from_dynamo
def _count(call: Call, row: Row | None, reason: str | None, failures: dict[str, str]) -> None:
    """The call has succeeded, so whatever failed before it was the packing's doing."""
    assert call.batch is not None
    _learned.setdefault(call.model, {}).update({(_kind(call), what): why for what, why in failures.items()})
    # The steps of `generate` would swamp what training has saved.
    given = 0 if call.asks_for_cache() else math.prod(call.batch.shape)
    if row is None:
        record(call.model, given, given, unpacked=reason)
    else:
        record(call.model, given, len(row.layout.sources), unshared=row.unshared)
    for each in call.enclosing():
        each.counted = True


@hide_from_dynamo
def _count_if_unseen(call: Call) -> None:
    """For an outermost call that reached no backbone."""
    if call.outer is None and call.batch is not None and not call.counted:
        _count(call, None, f"{type(call.model).__name__} has no backbone whose forward is transformers' own", {})


@hide_from_dynamo
def _pack(call: Call, failures: dict[str, str]) -> Row | str:
    """The backbone's call on one row, or the reason that there is none."""
    batch, model = call.batch, call.model
    assert batch is not None and call.tokens is not None

    def failed(what: str) -> str | None:
        return failures.get(what) or _learned.get(model, {}).get((_kind(call), what))

    if reason := limits.why_not_packed(call) or failed(PACKING):
        return reason
    if batch.shape[0] == 1 and batch.real is None and batch.starts is None and call.compiled is None:
        return "it is one text with no padding"
    layers = limits.walk(model)
    if layers.obstacle:
        return layers.obstacle
    return make_row(call, limits.is_causal(call, layers), limits.why_not_shared(call, layers) or failed(SHARING))


@hide_from_dynamo
def _scale_noise(model: Any, layout: Layout) -> tuple[Any, float | None]:
    """NEFTune divides its noise by the root of a row's length. Returns the embedding, and its setting to restore."""
    embedding: Any = next((each for each in model.modules() if isinstance(each, torch.nn.Embedding)), None)
    alpha = getattr(embedding, "neftune_noise_alpha", None)
    if alpha is not None:
        embedding.neftune_noise_alpha = alpha * math.sqrt(len(layout.sources) / layout.shape[1])
    return embedding, alpha


@hide_from_dynamo
def _unpack(call: Call, row: Row, output: Any, failures: dict[str, str], compiling: bool) -> Any:
    assert call.batch is not None
    model = call.model
    check_layers(row.call)
    if not row.call.planned and not isinstance(each_mask(row.call.inputs["attention_mask"])[0], PackattnMask):
        raise NotPackable(f"packattn: {type(model).__name__} builds its own mask")
    if not isinstance(output, ModelOutput):
        raise NotPackable(f"packattn: {type(model).__name__} does not name its outputs")
    output = outputs.restore(model, output, row.layout, row.for_pooler)
    if call.owes_cache or call.fills_cache_by_default():
        output = with_unfilled_cache(output)
    call.applied, call.route, call.owes_cache = call.batch.starts, None, False
    outer = call.outermost()
    # Under the compiler, hooks that change with each batch would make a new graph for each.
    if outer is not call and not compiling:
        outer.hooks += outputs.keep_head_off_padding(outer, row.layout)
    _count(call, row, None, failures)
    return_dict = call.inputs.get("return_dict")
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
