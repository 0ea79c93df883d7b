"""What transformers calls as it builds a mask, once for each forward and layer type."""

from typing import Any

from torch import Tensor

from packattn.compat.transformers import backend
from packattn.core.placeholder import PlaceholderMask
from packattn.hf import AUTO, NAMES
from packattn.hf.auto import decide, default
from packattn.hf.batch.marks import each_mask, given_cache, read_batch
from packattn.hf.batch.refusals import check_no_segments
from packattn.hf.batch.split_mask import SplitMask
from packattn.hf.masks import tree
from packattn.hf.masks.forms import FORMS
from packattn.hf.masks.planned import PackattnMask
from packattn.hf.masks.reading import read_mask
from packattn.hf.models.families import overlay_window
from packattn.hf.patch.running import thread
from packattn.hf.reason import refuse
from packattn.prefixes.tree_mask import TreeMask


def create_mask(batch_size: int, q_length: int, attention_mask: Any = None, **arguments: Any) -> Any:
    call, config, mask = thread.call, arguments.get("config"), attention_mask
    if isinstance(mask, PackattnMask):
        return mask
    batch = None if call is None else call.notes.batch or call.batch
    if (
        call is not None
        and batch is not None
        and (isinstance(mask, PlaceholderMask) or call.covers(config, batch_size, q_length))
    ):
        # Nothing is known of what a forward of the user's does with its mask.
        is_free = call.profile.is_auto and not call.signature.shipped
        if not call.on_default and not (is_free and decide.is_unpacked(batch)):
            if call.signature.shipped:
                arguments["overlay_window"] = overlay_window(call.profile.config)
            planned = FORMS[batch.form].plan(call, batch, mask, batch_size, q_length, arguments)
            if not planned.geometry.cross:
                call.notes.applied = batch.starts
            return planned
        call.notes.applied = batch.starts
    elif isinstance(mask, TreeMask):
        return tree.along(mask, None, batch_size, q_length, arguments)
    elif backend(config) != AUTO:
        read = read_mask(batch_size, q_length, attention_mask=mask, **arguments)
        return read if call is None else read.planned(None)
    return default.create_mask(batch_size=batch_size, q_length=q_length, attention_mask=mask, **arguments)


def positions_to_search(config: Any, attention_mask: Any, position_ids: Tensor | None) -> Tensor | None:
    """Keep transformers from its own search for documents, which waits for the GPU and has other rules."""
    name, call = backend(config), thread.call
    if name not in NAMES:
        # For a backend with no mask function, transformers would drop a tree unread.
        refuse_packattn_masks(attention_mask)
        return position_ids
    if name == AUTO and (call.on_default if call is not None else len(thread.generating) > 0):
        return position_ids
    if call is None or call.batch is None:
        # As for a static cache, whose masks `generate` builds before it calls the model.
        check_no_segments(attention_mask, "segment ids are lost in a mask that is built outside the model")
        if name == AUTO and call is None and isinstance(position_ids, Tensor) and position_ids.dim() == 2:
            _check_unpacked(attention_mask, position_ids)
        return None
    batch = call.notes.batch or call.batch
    if not call.signature.shipped and batch.form == "rows":
        # This forward may have made marks of its own.
        marks = {"attention_mask": attention_mask, "position_ids": position_ids}
        made = [mark for name, mark in marks.items() if isinstance(mark, Tensor) and mark is not call.inputs.get(name)]
        if made and all(mark.shape[-1] == batch.shape[1] for mark in made):
            marks["cache"], profile = given_cache(call.inputs), call.profile
            read = read_batch(marks, batch.shape, made[0].device, profile.first_position, strict=not profile.is_auto)
            call.notes.batch = read.within(batch)
    return None


def _check_unpacked(mask: Any, positions: Tensor) -> None:
    """The default backend's mask is built next, and with a mask or a cache it would ignore these positions."""
    shape = max(len(positions), len(mask) if isinstance(mask, Tensor) else 1), positions.shape[1]
    marks = {"attention_mask": mask, "position_ids": positions}
    if (starts := read_batch(marks, shape, positions.device, strict=False).starts) is not None:
        refuse(starts, "a mask that is built outside the model is not told where documents start. Call the model")


def refuse_packattn_masks(*arguments: Any) -> None:
    """For what runs under another backend."""
    for argument in arguments:
        for mask in each_mask(argument):
            if isinstance(mask, PlaceholderMask) and mask.form != "rows":
                raise ValueError((TreeMask if mask.form == "tree" else SplitMask).refusal)
