"""Completes a call's inputs, so that the model's own code sees a 0/1 mask, right positions and right labels."""

from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from packattn.hf import limits, pictures, split_attention
from packattn.hf.attention import IGNORED, PASSING_THROUGH
from packattn.hf.batch import BOUNDARIES, CACHES, Batch, given_cache
from packattn.hf.documents import IGNORED_LABEL, recount, refuse
from packattn.hf.placeholder import UnfilledCache
from packattn.hf.route import is_hybrid, plan_route, takes_route
from packattn.hf.selected_keys import check_budget, selects_keys
from packattn.hf.split import SplitMask
from packattn.hf.traits import default_positions, has_parts, is_backbone, rope_parameters, shifts_labels
from packattn.hf.tree_mask import AdmittedTree, TreeMask

if TYPE_CHECKING:
    from packattn.hf.call import Call

# Set on a cache: whether packed documents have filled it.
HOLDS_PACK = "packattn_holds_pack"


def complete(call: "Call") -> None:
    """Change `call.inputs`, and `call.batch` to match. A keyword is added only to a forward that declares it."""
    batch, inputs = call.batch, call.inputs
    assert batch is not None
    mask = inputs.get("attention_mask")
    if isinstance(mask, SplitMask):
        batch = split_attention.admit(call.model, inputs, batch, call.traits)
    elif isinstance(mask, TreeMask):
        batch = _admit_tree(call, batch, mask)
    elif batch.form == "rows":
        _find_own_keywords(call, batch)
        batch = _complete_positions(call, batch)
        if call.within is None or call.within.inputs.get("labels") is None:
            _complete_labels(call, batch)
        if getattr(given_cache(inputs), HOLDS_PACK, None) is not None:
            batch = batch.within(Batch(batch.shape, needs_empty_cache=getattr(given_cache(inputs), HOLDS_PACK)))
        if call.traits.shipped and call.model.config.get_text_config() is not call.model.config:
            # The model would hand these to its vision tower too. Its text model has this call's reading of them.
            call.inputs = inputs = {name: value for name, value in inputs.items() if name not in BOUNDARIES}
    call.batch = batch
    if mask is not None:
        call.batch = batch._replace(mask=call.plan(batch.mask))
        inputs["attention_mask"] = call.batch.mask
    if batch.is_dense():
        call.applied = batch.starts
    if call.traits.shipped and is_backbone(call.model):
        _route_layers(call, batch)
    # Under checkpointing transformers would turn the cache off too, but with a warning that breaks the graph.
    no_cache = batch.form != "rows" or is_checkpointing(call.model)
    if no_cache and inputs.get("use_cache") is None and "use_cache" in call.traits.declared:
        inputs["use_cache"] = False


def _route_layers(call: "Call", batch: Batch) -> None:
    """Put a hybrid's layers on packattn's operators, and skip a selection of keys. Neither can fill a cache."""
    assert call.tokens is not None
    config = call.model.config
    if is_hybrid(config) and takes_route(call, batch):
        call.route = call.inputs["seq_idx"] = plan_route(batch, call.tokens.device)
    if selects_keys(config):
        if call.asks_for_cache() or batch.form == "split" or batch.is_dense():
            raise ValueError(
                f"packattn: {config.model_type} selects keys, which packattn cannot do with a cache, a 4-D mask or a "
                'split batch. Use attn_implementation="sdpa" for this call'
            )
        check_budget(config, batch, call.tokens.device, call.may_wait)
        call.skips_selection = True
    if call.route is not None or call.skips_selection:
        call.owes_cache = batch.form == "rows" and call.fills_cache_by_default()
        call.inputs["use_cache"] = False


def with_unfilled_cache(output: Any) -> Any:
    names = [name for name in CACHES if name in getattr(type(output), "__dataclass_fields__", ())]
    return type(output)(**{**output, names[0]: UnfilledCache()}) if len(names) > 0 else output


def is_checkpointing(model: PreTrainedModel) -> bool:
    """Some backbones leave the setting to their layers."""
    layers = getattr(model, "layers", None)
    holder = layers[0] if isinstance(layers, torch.nn.ModuleList) and len(layers) > 0 else model
    return model.training and any(getattr(each, "gradient_checkpointing", False) for each in (model, holder))


def _admit_tree(call: "Call", batch: Batch, tree: TreeMask) -> Batch:
    limits.check_tree(call.model, call.inputs, batch.shape, tree)
    if not isinstance(tree, AdmittedTree):
        batch = batch._replace(mask=AdmittedTree(tree.cu_seqlens, tree.parents, tree.positions))
    if batch.positions is None and "position_ids" not in call.traits.declared:
        return batch
    positions = tree.positions if batch.positions is None else batch.positions
    if call.first:
        positions = positions + call.first * (positions[..., :1] == 0)
    call.inputs["position_ids"] = positions
    return batch._replace(positions=positions)


def _find_own_keywords(call: "Call", batch: Batch) -> None:
    """Tell attention which tensors are the caller's own. They may mark documents, so a known mark must do that too."""
    inputs, traits = call.inputs, call.traits
    names = inputs if call.within is None else call.within.own_keywords
    known = (*PASSING_THROUGH, "input_ids", "inputs_embeds", *call.model.packattn_eager_keywords)
    known = (*known, *traits.declared) if traits.shipped else known
    call.own_keywords = tuple(name for name in names if name not in known and isinstance(inputs.get(name), Tensor))
    handed_on = tuple(name for name in call.own_keywords if name not in traits.declared)
    if call.within is None and batch.positions is None and not batch.has_boundaries:
        if batch.starts is None:
            call.own_keywords = handed_on = ()
        elif handed_on and traits.shipped:
            message = "may mark documents, and packattn cannot read it. Leave it out, or pass position_ids too"
            refuse(~batch.starts.any(), f"the tensor `{handed_on[0]}` {message}")
    if handed_on and (traits.shipped or not has_parts(call.model)):
        inputs[IGNORED] = handed_on


def _complete_positions(call: "Call", batch: Batch) -> Batch:
    model, inputs, positions = call.model, call.inputs, batch.positions
    assert call.tokens is not None
    if positions is not None and pictures.needs_own_positions(call, batch):
        positions = None
    elif batch.starts is None or batch.is_dense():
        pass
    elif positions is not None:
        outer = call.within
        made_by_outer_model = outer is not None and outer.traits.shipped and outer.inputs.get("position_ids") is None
        if made_by_outer_model and positions.shape[-1] == batch.shape[1]:
            positions = batch.restarted(positions, call.first)
    elif "position_ids" in call.traits.declared and not has_parts(model) and _knows_positions(model, batch):
        positions = default_positions(model, inputs.get("input_ids"), batch, call.tokens.device)
        if (cache := given_cache(inputs)) is not None:
            positions = positions + cache.get_seq_length()
    if positions is not None or "position_ids" in inputs:
        inputs["position_ids"] = positions
    return batch._replace(positions=positions)


def _knows_positions(model: PreTrainedModel, batch: Batch) -> bool:
    """A mask of integers may be mere padding, and what a model makes of that is certain only if it is rotary."""
    return batch.has_boundaries or len(rope_parameters(model.config)) > 0


def _complete_labels(call: "Call", batch: Batch) -> None:
    """No document learns to predict the next one's first token, and a packed row's padding has no label."""
    if batch.starts is None or call.traits.one_result_a_row:
        return
    shifts = call.traits.predicts_next_token and shifts_labels(call.model.config)
    before = _count_labels(call, batch, shifts)
    for name in ("labels", "shift_labels"):
        labels = call.inputs.get(name)
        if not _are_of_tokens(labels, batch):
            continue
        if name == "shift_labels":
            call.inputs[name] = batch.shifted(labels, already=True)
        elif shifts:
            call.inputs[name] = torch.cat([labels[:, :1], batch.shifted(labels)[:, :-1]], 1)
        elif batch.attending is not None:
            call.inputs[name] = labels.masked_fill(~batch.attending.to(labels.device), IGNORED_LABEL)
    if before is not None:
        after = _count_labels(call, batch, shifts)
        call.inputs["num_items_in_batch"] = recount(call.inputs["num_items_in_batch"], before, after)


def _are_of_tokens(labels: Any, batch: Batch) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and labels.shape == batch.shape and not labels.is_floating_point()


def _count_labels(call: "Call", batch: Batch, shifts: bool) -> Any:
    """As `Trainer` counts them for `num_items_in_batch`, if it has given that."""
    name = "labels" if call.inputs.get("shift_labels") is None else "shift_labels"
    labels = call.inputs.get(name)
    if not isinstance(call.inputs.get("num_items_in_batch"), Tensor) or not _are_of_tokens(labels, batch):
        return None
    return ((labels[:, 1:] if shifts and name == "labels" else labels) != IGNORED_LABEL).sum()


def finish(call: "Call", output: Any) -> Any:
    """Keep what a model returns for a packed row from being taken for one document's."""
    batch = call.batch
    assert batch is not None
    if call.owes_cache:
        return with_unfilled_cache(output)
    if batch.form != "rows" or batch.shape[1] == 1:
        return output
    values = output.values() if isinstance(output, ModelOutput) else output if isinstance(output, tuple) else ()
    given = given_cache(call.inputs)
    for cache in [each for each in values if isinstance(each, Cache)] if given is None else [given]:
        _mark_cache(cache, batch)
    if batch.starts is None or not call.traits.shipped or has_parts(call.model):
        return output
    packed = batch.starts.any(1, keepdim=True)
    if isinstance(output, ModelOutput):
        if _is_pooled(output.get("pooler_output"), batch):
            output["pooler_output"] = output["pooler_output"].masked_fill(packed.to(output[1].device), torch.nan)
    elif isinstance(output, tuple) and len(output) > 1 and _is_pooled(output[1], batch):
        output = (output[0], output[1].masked_fill(packed.to(output[1].device), torch.nan), *output[2:])
    return output


def _is_pooled(value: Any, batch: Batch) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.shape[0] == batch.shape[0]


def _mark_cache(cache: Any, batch: Batch) -> None:
    if not isinstance(cache, Cache):
        return
    packed = None if batch.starts is None else batch.starts.any()
    if packed is not None and torch.compiler.is_compiling() and cache.is_compileable:
        # The next replay of a CUDA graph would overwrite a tensor that was kept.
        refuse(packed, f"a compiled model cannot fill a static cache with packed documents. {limits.UNPACK}")
        packed = None
    if packed is not None or getattr(cache, HOLDS_PACK, None) is not None:
        setattr(cache, HOLDS_PACK, packed)
