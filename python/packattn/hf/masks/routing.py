"""Puts a hybrid's layers on packattn's operators, and skips a selection of keys. Neither can fill a cache."""

import torch

from packattn.hf.batch.call import Call
from packattn.hf.batch.split_mask import SplitMask
from packattn.hf.masks.forms import FORMS
from packattn.hf.models import families
from packattn.hf.models.hybrids import Route
from packattn.hf.reason import refuse

OWN_SELECTION = 'Use attn_implementation="packattn_auto" or "sdpa", with one text a row'


def takes_route(call: Call) -> bool:
    batch = call.batch
    if batch is None or not call.runs_layers() or not families.is_hybrid(call.profile.config):
        return False
    has_paths = batch.tree is not None or isinstance(batch.mask, SplitMask)
    has_paths = has_paths or (batch.form == "rows" and batch.starts is not None and not batch.is_dense())
    # A mask alone is most often mere padding, which the model's own code gets right, with its cache.
    is_marked = batch.has_boundaries or call.outermost().given.get("position_ids") is not None
    return has_paths and not call.asks_for_cache() and (is_marked or call.profile.is_auto or not call.may_use_cache())


def routed(call: Call, device: torch.device, is_within_budget: bool = False) -> Call:
    batch, config, changes = call.batch, call.profile.config, {}
    assert batch is not None
    if takes_route(call):
        group = batch.mask.group if isinstance(batch.mask, SplitMask) else None
        changes = {"seq_idx": Route(FORMS[batch.form].paths(batch, device), group), "use_cache": False}
    if call.runs_layers() and (budget := families.key_budget(config)) is not None:
        earlier = FORMS[batch.form].earlier(batch, device)
        if earlier is None or call.asks_for_cache():
            cause = "selects keys, which packattn cannot do with a cache, a 4-D mask or a split batch"
            raise ValueError(f"packattn: {config.model_type} {cause}. {OWN_SELECTION}")
        if not is_within_budget:
            cause = f"selects {budget} keys for each query, and packattn cannot select within a longer document"
            refuse(earlier >= budget, f"{config.model_type} {cause}. {OWN_SELECTION}")
        changes["use_cache"] = False
    if len(changes) > 0 and call.fills_cache_by_default():
        changes["return_dict"] = True  # So that the cache can be put in its place.
    return call if len(changes) == 0 else call.with_inputs(call.inputs | changes, batch)
