"""One call of a model that has chosen packattn: profile, read, refuse, prepare, pack, run and restore.

Under `"packattn"` the compiler traces all of it. Under `"packattn_auto"` only the run is compiled.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from packattn.compat import dynamo
from packattn.compat.torch import hide_from_dynamo, is_abstract, is_exporting
from packattn.hf import AUTO
from packattn.hf.auto import decide, default, equal_pictures, equal_rows, head, split_row, unpack
from packattn.hf.auto.equal_pictures import EqualPictures
from packattn.hf.auto.noise import Noise
from packattn.hf.auto.pack import Packing, pack
from packattn.hf.auto.savings import record, record_pictures
from packattn.hf.batch import outputs, refusals
from packattn.hf.batch.call import Call, Notes, has_tokens_of, read_within
from packattn.hf.batch.deferred_cache import settled, with_deferred_cache
from packattn.hf.batch.marks import MARKS, each_mask, find_tokens, given_cache
from packattn.hf.batch.spare_room import make_room
from packattn.hf.masks.forms import FORMS
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.masks.routing import routed, takes_route
from packattn.hf.models import families
from packattn.hf.models.hybrids import Route
from packattn.hf.models.layers import walk
from packattn.hf.models.profile import chosen_backend, profile_of
from packattn.hf.models.signature import Signature
from packattn.hf.patch.masks import refuse_packattn_masks
from packattn.hf.patch.running import is_decoding, is_generating, thread
from packattn.hf.reason import Reason

Forward = Callable[..., Any]
WHOLE_GRAPH = (
    "packattn: packattn_auto cannot pack within torch.compile(fullgraph=True), so this model computes its padding. "
    "Call packattn.compile(model) instead, which compiles the layers whole beneath the packing"
)
NO_BACKBONE = Reason(
    "it has no backbone whose forward is transformers' own",
    "Have your forward call super().forward, or leave it as it is",
)


class Step(NamedTuple):
    call: Call
    """As the caller made it."""
    run: Call
    """As the forward gets it."""
    reason: Reason | None = None
    """Why `packattn_auto` runs it as given."""
    packing: Packing | None = None
    compiled: Forward | None = None
    noise: Noise | None = None
    pictures: EqualPictures | None = None


@dynamo.never_a_graph_of_its_own
def run(model: Any, forward: Forward, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    backend = chosen_backend(model)
    if not backend:
        refuse_packattn_masks(*args, *kwargs.values())
    if not backend or is_decoding(model, kwargs):
        return forward(model, *args, **kwargs)
    # The row's length depends on the data. After this break the packing runs eagerly, and the layers are one graph.
    is_compiling = torch.compiler.is_compiling() and not is_exporting()
    if backend == AUTO and is_compiling and dynamo.may_break_graph(WHOLE_GRAPH):
        _break_graph()
    in_compiled = not torch.compiler.is_compiling() and bool(dynamo.is_intercepting())
    step, outer = _prepare(model, signature, signature.by_name(args, kwargs), in_compiled), thread.call

    names, inputs = signature.positional[: len(args)], step.run.inputs
    args = (*[inputs[name] for name in names], *args[len(names) :])
    kwargs = {name: value for name, value in inputs.items() if name not in names}
    if torch.compiler.is_compiling() and step.call.profile.is_checkpointing:
        dynamo.allow_side_effects_under_checkpoint()
    try:
        thread.call = step.run if _is_followed(step.run, outer) else outer
        with step.noise or contextlib.nullcontext():
            output = (
                step.compiled(forward, model, *args, **kwargs) if step.compiled else forward(model, *args, **kwargs)
            )
    finally:
        thread.call = outer
        for hook in step.run.notes.hooks:
            hook.remove()
    return _restore(step, output, in_compiled)


@torch.compiler.disable
def _break_graph() -> None:
    pass


@hide_from_dynamo
def _is_followed(call: Call, outer: Call | None) -> bool:
    """Pictures or sound have a call of their own, with no documents, if nothing says that they are packed."""
    return call.batch is not None or (outer is None and all(call.given.get(name) is None for name in MARKS[1:]))


@hide_from_dynamo
def _prepare(model: Any, signature: Signature, given: dict[str, Any], in_compiled: bool) -> Step:
    profile, tokens, outer = profile_of(model), find_tokens(given), thread.call
    if tokens is None:
        if signature.shipped:
            cause = f"{profile.name} has no tokens, so it cannot read documents from its mask"
            refusals.check_no_segments(given.get("attention_mask"), cause)
        call = Call(model, profile, signature, given, given, None, None, profile.is_auto, Notes())
        found = equal_pictures.narrow(call, outer) if profile.is_auto and not in_compiled else None
        return (
            Step(call, call) if found is None else Step(call, call.with_inputs(found[0], None, True), pictures=found[1])
        )

    settled(given_cache(given))
    shape = tokens.shape[0], tokens.shape[1]
    within = outer if outer is not None and has_tokens_of(outer, model, given, shape) else None
    batch = read_within(within, profile, given, tokens)
    call = Call(model, profile, signature, given, given, batch, within, False, Notes())
    if within is not None and within.on_default and batch is within.batch:
        return _finish(call, _on_default(call))

    reason, layers = None, None
    if profile.is_auto:
        is_rows = batch.form == "rows"
        reason = decide.why_default(call, batch, tokens, in_compiled) if is_rows else Reason(f"it is a {batch.form}")
        if reason is None and call.runs_layers() and not is_abstract(tokens):
            layers = walk(model, model.children(), (torch.nn.Conv1d,) if families.is_hybrid(profile.config) else ())
            reason = decide.why_layers_need_default(call, layers)
        if reason is not None and is_rows and decide.is_unpacked(batch, reason):
            return _finish(call, _on_default(call), reason)

    call = _admit(call)
    if reason is not None or layers is None:
        return _finish(call, routed(call, tokens.device), reason)
    state = model.packattn_state
    packing = pack(call, layers, in_compiled or state.compiled is not None or state.group is not None)
    if packing.on_default:
        run = _on_default(call) if packing.rows is None else equal_rows.narrow(call, packing.rows)
        return _finish(call, run, packing.reason, packing)
    if packing.row is None:
        return _finish(call, routed(call, tokens.device), packing.reason, packing)
    row = routed(packing.row, tokens.device, is_within_budget=True)
    if isinstance(route := row.inputs.get("seq_idx"), Route):
        route.mark_dynamic()
    return _finish(call, row, None, packing)


def _on_default(call: Call) -> Call:
    mask = call.given.get("attention_mask")
    inputs = call.given if mask is None else call.given | {"attention_mask": default.as_tensors(mask)}
    return call.with_inputs(inputs, call.batch, on_default=True)


def _admit(call: Call) -> Call:
    """Complete the inputs, and refuse what any model that packed tokens pass through would get wrong."""
    assert call.batch is not None
    inputs, batch = FORMS[call.batch.form].admit(call, call.batch)
    # Under checkpointing transformers would turn the cache off too, but with a warning that breaks the graph.
    if call.profile.is_checkpointing and inputs.get("use_cache") is None and "use_cache" in call.signature.declared:
        inputs["use_cache"] = False
    masks = each_mask(inputs.get("attention_mask"))
    if batch.is_dense() or any(isinstance(mask, PackattnMask) and not mask.geometry.cross for mask in masks):
        call.notes.applied = batch.starts
    call = call.with_inputs(inputs, batch)
    if batch.starts is not None and batch.form != "split":
        refusals.make(refusals.of_model(call.model, call.profile, batch.starts))
        if call.signature.shipped and not call.profile.has_parts:
            refusals.make(refusals.of_backbone(call.profile, call.signature, inputs, batch, takes_route(call)))
    return call


def _finish(call: Call, run: Call, reason: Reason | None = None, packing: Packing | None = None) -> Step:
    state, batch, tokens, noise = call.model.packattn_state, run.batch, find_tokens(run.inputs), None
    assert call.batch is not None and batch is not None and tokens is not None
    if packing is not None:
        noise = Noise(packing.layers, state, tokens.device, tokens.shape[1] / call.batch.shape[1])
    is_innermost = call.signature.shipped or not call.model.packattn_has_shipped_forward
    is_eager = torch.compiler.is_compiling() or state.compiled is None or not is_innermost or call.asks_for_cache()
    # A row of one token would get a graph of its own.
    if is_eager or reason == decide.TRACED or (packing is not None and batch.shape == (1, 1)):
        return Step(call, run, reason, packing, None, noise)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), call.model.training
    kind = *modes, run.on_default, batch.form, batch.real is None, batch.mask is None
    return Step(call, run, reason, packing, state.compiled(kind), noise)


@hide_from_dynamo
def _restore(step: Step, output: Any, in_compiled: bool) -> Any:
    call, run, packing, outer = step.call, step.run, step.packing, thread.call
    batch = call.notes.batch or call.batch
    if step.pictures is not None:
        record_pictures(call.model, len(step.pictures.ranks), step.pictures.distinct())
        if outer is not None:
            outer.notes.alike += equal_pictures.look_alike(output, step.pictures)
        output = equal_pictures.widen(output, step.pictures, call.profile.config.model_type)
    if batch is None:
        return _as_asked(step, output)
    if not run.on_default:
        _check_masked(step)
    if outer is not None and outer.batch is not None and outer.batch.shape == batch.shape:
        applied = batch.starts if run.on_default or (packing is not None and packing.row) else call.notes.applied
        outer.notes.checked |= applied is not None or packing is not None
        if outer.notes.applied is None:
            outer.notes.applied = applied

    given, is_rows = given_cache(call.given), batch.form == "rows"
    if packing is not None and packing.placement is not None:
        if (group := call.model.packattn_state.group) is not None:
            output = split_row.gather(output, len(packing.placement.sources), group)
        output = unpack.restore(call.model, output, packing, given)
        if call.within is not None and packing.placement.tree is not None:
            call.within.notes.shares_embeddings = True
    if call.notes.shares_embeddings:
        output = equal_pictures.set_apart(output)
    if packing is not None and packing.rows is not None:
        output = equal_rows.widen(output, packing.rows)
    if packing is not None and thread.growing is not None and is_generating(call.model):
        thread.growing += make_room(given)
    if is_rows and call.runs_layers() and run.inputs.get("use_cache") is False and call.fills_cache_by_default():
        is_sharded = packing is not None and packing.layers.is_sharded
        output = with_deferred_cache(output, call.model, call.given, batch.real, is_sharded)
    # An outer model leaves this to its backbone, which under `packattn_auto` may know.
    may_hold_pack = packing.is_packed if packing is not None else not run.on_default and not call.notes.checked
    if is_rows and may_hold_pack and batch.shape[1] > 1:
        outputs.mark_caches(output, given, batch)
    is_innermost = call.signature.shipped and not call.profile.has_parts
    if is_innermost and is_rows and batch.starts is not None and may_hold_pack:
        output = outputs.without_pooled(output, batch.starts)
    if call.profile.is_auto and not torch.compiler.is_compiling() and step.reason != decide.TRACED:
        _count(step)
    if packing is not None:
        _watch(call, packing, output, in_compiled)
    return _as_asked(step, output)


def _as_asked(step: Step, output: Any) -> Any:
    """packattn asks for named results where it changes them."""
    asked = step.call.given.get("return_dict")
    if asked or not step.run.inputs.get("return_dict") or (asked is None and step.call.profile.config.return_dict):
        return output
    return output.to_tuple()


def _check_masked(step: Step) -> None:
    """Refuse if the documents did not reach every layer."""
    run = step.run
    batch, route = run.notes.batch or run.batch, run.inputs.get("seq_idx")
    assert batch is not None
    if isinstance(route, Route) and run.runs_layers():
        route.check_followed(run.model)
        if "position_ids" not in run.signature.declared:  # With no attention, it has asked for no mask.
            run.notes.applied = batch.starts
    if batch.starts is None:
        return
    refusals.check_applied(run.profile.name, batch.starts, run.notes.applied)
    is_checked = run.notes.checked or batch.form == "split" or (run.signature.shipped and not run.profile.has_parts)
    if not is_checked:
        refusals.make(refusals.of_backbone(run.profile, run.signature, run.inputs, batch))


def _count(step: Step) -> None:
    """Once for each batch: at its backbone, where it was left to the default backend, or at the last."""
    call, packing, outer = step.call, step.packing, thread.call
    assert call.batch is not None
    is_inherited = step.run.on_default and step.reason is None
    if not call.notes.counted and not is_inherited and (outer is None or step.run.on_default or call.runs_layers()):
        # The steps of decoding would swamp what training has saved.
        given = 0 if step.reason == decide.CACHE else math.prod(call.batch.shape)
        if packing is not None and packing.rows is not None:
            record(call.model, given, len(packing.rows.firsts) * call.batch.shape[1])
        elif packing is None or packing.placement is None:
            record(call.model, given, given, unpacked=step.reason or NO_BACKBONE)
        else:
            record(call.model, given, len(packing.placement.sources), None, packing.unshared, packing.padded)
        call.notes.counted = True
    if outer is not None and call.notes.counted:
        outer.notes.counted = True


def _watch(call: Call, packing: Packing, output: Any, in_compiled: bool) -> None:
    """Hook what follows the backbone: the backward, and the head."""
    if packing.watched is not None:
        unpack.watch_results(output, packing, call.model.packattn_state)
    outer = call.outermost()
    # Under the compiler, hooks that change with each batch would make a new graph for each.
    if packing.placement and packing.head and not packing.head.is_noisy and outer is not call and not in_compiled:
        outer.notes.hooks += head.skip_copies(outer, packing.placement)
