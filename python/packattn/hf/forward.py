"""One call of a model that has chosen packattn: profile, read, refuse, prepare, pack, run and restore.

Under `"packattn"` the compiler traces all of it. Under `"packattn_auto"` only the run is compiled.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packattn.compat import dynamo
from packattn.compat.torch import hide_from_dynamo, is_abstract
from packattn.hf import AUTO
from packattn.hf.auto import decide, default, evidence, head, unpack
from packattn.hf.auto.noise import Noise
from packattn.hf.auto.pack import Packing, pack
from packattn.hf.auto.savings import record
from packattn.hf.batch import outputs, refusals
from packattn.hf.batch.cache import settled, with_deferred_cache
from packattn.hf.batch.call import Call, Notes, has_tokens_of, read_within
from packattn.hf.batch.marks import MARKS, each_mask, find_tokens, given_cache
from packattn.hf.masks.forms import FORMS
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.models import families
from packattn.hf.models.hybrids import Route
from packattn.hf.models.layers import walk
from packattn.hf.models.profile import chosen_backend, profile_of
from packattn.hf.models.signature import Signature
from packattn.hf.patch.masks import refuse_packattn_masks
from packattn.hf.patch.running import is_generating, thread
from packattn.hf.reason import Reason, refuse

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


@dynamo.never_a_graph_of_its_own
def run(model: Any, forward: Forward, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    backend = chosen_backend(model)
    if not backend:
        refuse_packattn_masks(*args, *kwargs.values())
    if not backend or is_generating(model):
        return forward(model, *args, **kwargs)
    # The row's length depends on the data. After this break the packing runs eagerly, and the layers are one graph.
    is_compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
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
        if step.packing is None and step.compiled is None:
            output = forward(model, *args, **kwargs)
        else:
            with _noise(step):
                output = (step.compiled or _call)(forward, model, *args, **kwargs)
    finally:
        thread.call = outer
        for hook in step.run.notes.hooks:
            hook.remove()
    return _restore(step, output, in_compiled)


@torch.compiler.disable
def _break_graph() -> None:
    pass


@dynamo.never_a_graph_of_its_own
def _call(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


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
        return Step(call, call)

    settled(given_cache(given))
    shape = tokens.shape[0], tokens.shape[1]
    within = outer if outer is not None and has_tokens_of(outer, model, given, shape) else None
    batch = read_within(within, profile, given, tokens)
    call = Call(model, profile, signature, given, given, batch, within, False, Notes())
    if within is not None and within.on_default and batch is within.batch:
        return _finish(call, _on_default(call))

    reason, layers = None, None
    if profile.is_auto:
        reason = decide.why_default(call, batch, tokens) if batch.form == "rows" else Reason(f"it is a {batch.form}")
        if reason is None and call.runs_layers() and not is_abstract(tokens):
            layers = walk(model, model.children(), families.is_hybrid(profile.config))
            reason = decide.why_layers_need_default(call, layers)
        if reason is not None and batch.form == "rows" and decide.is_unpacked(batch, reason):
            return _finish(call, _on_default(call), reason)

    call = _admit(call)
    if reason is not None or layers is None:
        return _finish(call, _route(call, tokens.device), reason)
    packing = pack(call, layers, in_compiled or model.packattn_state.compiled is not None)
    if packing.on_default:
        return _finish(call, _on_default(call), packing.reason, packing)
    routed = _route(packing.row or call, tokens.device)
    if packing.row is not None and isinstance(route := routed.inputs.get("seq_idx"), Route):
        route.mark_dynamic()
    return _finish(call, routed, packing.reason, packing)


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
            refusals.make(refusals.of_backbone(call.profile, call.signature, inputs, batch, _takes_route(call)))
    return call


def _takes_route(call: Call) -> bool:
    """Only a model's own code can fill a cache."""
    assert call.batch is not None
    batch = call.batch
    if (
        not call.runs_layers()
        or not families.is_hybrid(call.profile.config)
        or batch.starts is None
        or batch.is_dense()
    ):
        return False
    is_marked = batch.has_boundaries or call.outermost().given.get("position_ids") is not None
    return not call.asks_for_cache() and (is_marked or call.profile.is_auto or not call.may_use_cache())


def _route(call: Call, device: torch.device) -> Call:
    """Put a hybrid's layers on packattn's operators, and skip a selection of keys. Neither can fill a cache."""
    batch, config, changes = call.batch, call.profile.config, {}
    assert batch is not None
    if _takes_route(call) and (paths := FORMS[batch.form].paths(batch, device)) is not None:
        changes = {"seq_idx": Route(paths), "use_cache": False}
    if call.runs_layers() and (budget := families.key_budget(config)) is not None:
        earlier = FORMS[batch.form].earlier(batch, device)
        remedy = 'Use attn_implementation="packattn_auto" or "sdpa", with one text a row'
        if earlier is None or call.asks_for_cache():
            cause = "selects keys, which packattn cannot do with a cache, a 4-D mask or a split batch"
            raise ValueError(f"packattn: {config.model_type} {cause}. {remedy}")
        if call.given is not call.inputs:  # `pack` has checked its own row.
            cause = f"selects {budget} keys for each query, and packattn cannot select within a longer document"
            refuse(earlier >= budget, f"{config.model_type} {cause}. {remedy}")
        changes["use_cache"] = False
    return call if len(changes) == 0 else call.with_inputs(call.inputs | changes, batch)


def _finish(call: Call, run: Call, reason: Reason | None = None, packing: Packing | None = None) -> Step:
    """Choose the graph, if `packattn.compile` has been called."""
    compile, batch = call.model.packattn_state.compiled, run.batch
    assert batch is not None
    is_innermost = call.signature.shipped or not call.model.packattn_has_shipped_forward
    if torch.compiler.is_compiling() or compile is None or not is_innermost or call.asks_for_cache():
        return Step(call, run, reason, packing)
    if reason == decide.TRACED or (packing is not None and batch.shape == (1, 1)):
        return Step(call, run, reason, packing)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), call.model.training
    kind = *modes, run.on_default, batch.form, batch.real is None, batch.mask is None
    return Step(call, run, reason, packing, compile(kind))


@hide_from_dynamo
def _noise(step: Step) -> contextlib.AbstractContextManager[None]:
    call, tokens = step.call, find_tokens(step.run.inputs)
    if step.packing is None or call.batch is None or tokens is None:
        return contextlib.nullcontext()
    return Noise(step.packing.layers, call.model.packattn_state, tokens.device, tokens.shape[1] / call.batch.shape[1])


@hide_from_dynamo
def _restore(step: Step, output: Any, in_compiled: bool) -> Any:
    call, run, packing, outer = step.call, step.run, step.packing, thread.call
    batch = call.notes.batch or call.batch
    if batch is None:
        return output
    if not run.on_default:
        _check_masked(step)
    if outer is not None and outer.batch is not None and outer.batch.shape == batch.shape:
        applied = batch.starts if run.on_default or (packing is not None and packing.row) else call.notes.applied
        if applied is not None:
            outer.notes.applied, outer.notes.checked = (
                applied if outer.notes.applied is None else outer.notes.applied,
                True,
            )

    is_unfilled = run.inputs.get("use_cache") is False and batch.form == "rows" and call.runs_layers()
    if packing is not None and packing.placement is not None:
        learns = packing.head is not None and packing.head.learns and torch.is_grad_enabled()
        output = unpack.restore(call.model, output, packing.placement, learns and packing.evidence is not None)
    elif not run.on_default and not is_unfilled and batch.form == "rows" and batch.shape[1] > 1:
        outputs.mark_caches(output, given_cache(call.given), batch)
    if is_unfilled and call.fills_cache_by_default():
        layers = None if packing is None else packing.layers
        is_noisy = call.model.training if layers is None else bool(layers.noise or layers.vouched)
        is_sharded = layers is not None and layers.is_sharded
        output = with_deferred_cache(output, call.model, call.given, batch.real, is_noisy, is_sharded)
    is_innermost = call.signature.shipped and not call.profile.has_parts
    if is_innermost and batch.form == "rows" and batch.starts is not None and not run.on_default:
        output = outputs.without_pooled(output, batch.starts)
    if call.profile.is_auto and not torch.compiler.is_compiling() and step.reason != decide.TRACED:
        _count(step)
    return output if packing is None else _after_packing(call, packing, output, in_compiled)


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
        if packing is None or packing.placement is None:
            record(call.model, given, given, unpacked=step.reason or NO_BACKBONE)
        else:
            record(call.model, given, len(packing.placement.sources), None, packing.unshared, packing.padded)
        call.notes.counted = True
    if outer is not None and call.notes.counted:
        outer.notes.counted = True


def _after_packing(call: Call, packing: Packing, output: Any, in_compiled: bool) -> Any:
    assert call.batch is not None
    if packing.watched is not None:
        results: list[Tensor] = unpack.of_tokens(output, call.batch.shape)
        evidence.watch(results, packing.watched, call.model.packattn_state, packing.evidence)
    if packing.placement is None:
        return output
    outer = call.outermost()
    # Under the compiler, hooks that change with each batch would make a new graph for each.
    if packing.head is not None and not packing.head.is_noisy and outer is not call and not in_compiled:
        outer.notes.hooks += head.skip_copies(outer, packing.placement)
    return_dict = call.given.get("return_dict")
    return output if (call.profile.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
