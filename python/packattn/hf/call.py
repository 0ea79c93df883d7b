"""One call of a model that has chosen packattn: read its batch, refuse or complete its inputs, and cut its masks.

transformers drops the documents on the way to a backend: it ignores `position_ids` when there is a cache or a 2-D mask,
never passes `cu_seq_lens_q` to a mask function, and casts segment ids to booleans. It gives the mask function nothing
of the caller's either. So each thread keeps the call that it is running, and only a mask of that model looks at it.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from packattn.compat.dynamo import allow_side_effects_under_checkpoint, never_a_graph_of_its_own
from packattn.compat.torch import hide_from_dynamo
from packattn.compat.transformers import backend
from packattn.hf import AUTO, NAMES, completion, limits, split_attention
from packattn.hf.batch import BOUNDARIES, MARKS, Batch, each_mask, given_cache, holds_segments, read_batch
from packattn.hf.compiling import compiled_backbones
from packattn.hf.documents import refuse
from packattn.hf.mask import PackattnMask, read_mask, read_tree
from packattn.hf.placeholder import PlaceholderMask, UnfilledCache
from packattn.hf.route import Route, check_followed
from packattn.hf.split import SplitMask
from packattn.hf.traits import Traits, chosen_backend, first_position, has_parts
from packattn.hf.tree_mask import TreeMask


class Call:
    """A model, its inputs by name, and what has been read from them. `batch` is None if they hold no tokens."""

    def __init__(self, model: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.traits, self.outer = model, traits, running()
        self.args = args
        self.inputs = {**dict(zip(traits.positional, args, strict=False)), **kwargs}
        self.tokens = find_tokens(self.inputs)
        self.was_given_positions = self.inputs.get("position_ids") is not None
        self.batch: Batch | None = None
        self.first = 0
        """The position of a text's first token."""
        self.within: Call | None = None
        """The outer call, if it has the same tokens."""
        self.own_keywords: tuple[str, ...] = ()
        """The tensors of the caller's own, which attention may ignore."""
        self.applied: Tensor | None = None
        """The starts at which a mask has been cut, here or in a model within."""
        self.checked = False
        """Whether the backbone's refusals have been made, here or in a model within."""
        self.may_wait = chosen_backend(model.config) != AUTO
        """Whether a refusal may wait for the GPU, so that it raises an ordinary error."""
        self.compiled: Callable[..., Any] | None = None
        """What `packattn.compile` has made of this forward."""
        self.route: Route | None = None
        """For a hybrid model, if its layers are to run on packattn's operators."""
        self.skips_selection = False
        """For a model that selects keys, whether every query is known to select all."""
        self.owes_cache = False
        """Whether packattn has turned off the cache that the model would have returned."""
        # The rest serve `packattn_auto`.
        self.packed_by_auto = False
        self.planned = False
        """Whether the model has asked for a mask of these tokens."""
        self.counted = False
        """Whether its savings have been recorded."""
        self.hooks: list[RemovableHandle] = []
        """They are removed when the call ends."""

    def asks_for_cache(self) -> bool:
        """An outer model of transformers' own turns the default into `use_cache=True`, so ask what it was given."""
        return given_cache(self.inputs) is not None or bool(self.outermost().inputs.get("use_cache"))

    def fills_cache_by_default(self) -> bool:
        config = self.model.config
        wanted = self.inputs.get("use_cache") is not False and getattr(config, "use_cache", False)
        return wanted and getattr(config, "is_decoder", True) and not completion.is_checkpointing(self.model)

    def chain(self) -> list["Call"]:
        """This call, and each around it on the same tokens, outwards."""
        return [self] if self.within is None else [self, *self.within.chain()]

    def enclosing(self) -> list["Call"]:
        """This call, and every one around it."""
        return [self] if self.outer is None else [self, *self.outer.enclosing()]

    def outermost(self) -> "Call":
        """The last of the chain that is reached through transformers' own forwards alone."""
        return self.within.outermost() if self.within is not None and self.within.traits.shipped else self

    def read(self) -> None:
        """Read the batch, or take the outer call's reading if these are its tokens and its marks."""
        assert self.tokens is not None
        shape, outer = (self.tokens.shape[0], self.tokens.shape[1]), self.outer
        self.first = first_position(self.model)
        if outer is not None and outer.batch is not None and outer.batch.shape == shape and self._has_tokens_of(outer):
            self.within = outer
            if outer.first == self.first and all(self.inputs.get(name) is outer.inputs.get(name) for name in MARKS):
                self.batch = outer.batch
                return
        self.batch = read_batch(self.inputs, shape, self.tokens.device, self.first)
        if (
            self.within is not None
            and self.within.batch is not None
            and self.batch.form == self.within.batch.form == "rows"
        ):
            self.batch = self.batch.within(self.within.batch)

    def _has_tokens_of(self, outer: "Call") -> bool:
        """A forward, or a hook within it, may run a model on anything of the same shape."""
        mask, ids = self.inputs.get("attention_mask"), self.inputs.get("input_ids")
        has_its_mask = _is_same(mask, outer.inputs.get("attention_mask"))
        has_other_ids = ids is not None and not _is_same(ids, outer.inputs.get("input_ids"))
        if not outer.traits.shipped:
            return has_its_mask and (mask is not None or not has_other_ids)
        # transformers' own models hand their tokens to their parts, though they may reshape the ids or build the mask.
        config, outer_config = self.model.config, outer.model.config
        is_part = config is outer_config or config is outer_config.get_text_config()
        is_part = is_part or any(child is self.model for child in outer.model.children())
        return is_part and has_parts(outer.model) and (not has_other_ids or (has_its_mask and mask is not None))

    def config_types(self) -> tuple[type, ...]:
        return type(self.model.config), type(self.model.config.get_text_config())

    def covers(self, config: Any, rows: int, tokens: int) -> bool:
        """Whether a mask is for this call's tokens, and not for a vision tower's, say."""
        if self.tokens is None or not isinstance(config, self.config_types()):
            return False
        return rows == self.tokens.shape[0] and tokens == self.tokens.shape[1]

    def plan(self, mask: Any) -> Any:
        """Cut a mask that transformers has prepared, or a dictionary of them, into this call's documents."""
        assert self.batch is not None
        if isinstance(mask, dict):
            return {layer_type: self.plan(value) for layer_type, value in mask.items()}
        if isinstance(mask, PackattnMask):
            if self.batch.form == "tree" and mask.form == "rows" and not mask.layout.cross:
                raise ValueError(f"packattn: this model builds a mask without the tree it was given. {limits.UNPACK}")
            if self.batch.form == "split" and mask.form != "split":
                message = f"this model builds a mask without the one it was given, {split_attention.UNSPLIT}"
                raise ValueError(f"packattn: {message}")
            if not mask.layout.cross:
                self.applied, self.planned = self.batch.starts, True
            if self.packed_by_auto and mask.spans.dense is not None:
                raise ValueError("packattn: its mask has an overlay, which would take T x T memory for the whole row")
            return mask if mask.plan is not None else mask.planned(self.batch, self._unread_marks(self.batch))
        return mask

    def _unread_marks(self, batch: Batch) -> tuple[str, ...]:
        """A subclass that calls its base class's `forward` by name may give it positions that no wrapper has seen."""
        is_bypassed = self.model.packattn_has_shipped_forward and not self.traits.shipped
        return (*(() if batch.has_boundaries else BOUNDARIES), *(("position_ids",) if is_bypassed else ()))

    @never_a_graph_of_its_own
    def run(self, forward: Callable[..., Any]) -> Any:
        """Call `forward` on the inputs as they now are."""
        names = self.traits.positional[: len(self.args)]
        args = (*[self.inputs[name] for name in names], *self.args[len(names) :])
        kwargs = {name: value for name, value in self.inputs.items() if name not in names}
        if torch.compiler.is_compiling():
            prepare_trace(self.model)
        try:
            _thread.call = self if self.batch is not None or self._stands_alone() else self.outer
            if self.compiled is not None:
                return self.compiled(forward, self.model, *args, **kwargs)
            return forward(self.model, *args, **kwargs)
        finally:
            _thread.call = self.outer
            for hook in self.hooks:
                hook.remove()

    @hide_from_dynamo
    def _stands_alone(self) -> bool:
        """Pictures or sound, with nothing to say that they are packed. Their masks are planned with no documents."""
        return self.outer is None and all(self.inputs.get(name) is None for name in MARKS[1:])


class _Thread(threading.local):
    def __init__(self) -> None:
        # Set from the start in each thread: an attribute that appeared with the first call would recompile the second.
        self.call: Call | None = None


_thread = _Thread()


def running() -> Call | None:
    return _thread.call


def prepare_trace(model: Any) -> None:
    if completion.is_checkpointing(model):
        allow_side_effects_under_checkpoint()


def find_tokens(inputs: dict[str, Any]) -> Tensor | None:
    """`[B, T]` ids or `[B, T, width]` embeddings, if a model was given either."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    if ids is not None:
        return ids if isinstance(ids, Tensor) and ids.dim() > 1 else None
    return embeddings if isinstance(embeddings, Tensor) and embeddings.dim() > 1 else None


def _is_same(one: Any, other: Any) -> bool:
    """The same object, or the copy that accelerate has made of it on another device."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and one.device != other.device:
        return one.shape == other.shape
    return one is other


@hide_from_dynamo
def begin(model: PreTrainedModel, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Read a call's batch, refuse what the model would get wrong, and complete its inputs."""
    call = Call(model, traits, args, kwargs)
    mask = call.inputs.get("attention_mask")
    if call.tokens is None:
        if traits.shipped:
            _refuse_segments(mask, f"{type(model).__name__} has no tokens, so it cannot read documents from its mask")
        return call
    call.read()
    completion.complete(call)
    if isinstance(cache := given_cache(call.inputs), UnfilledCache):
        raise ValueError(cache.refusal)
    is_innermost = traits.shipped or not model.packattn_has_shipped_forward
    if not torch.compiler.is_compiling() and is_innermost and not call.asks_for_cache():
        call.compiled = compiled_backbones.get(model)
    assert call.batch is not None
    if call.batch.form == "split":
        # `admit` has made the refusals, on the whole rows, so that every rank makes the same.
        call.checked = True
    elif call.batch.starts is not None:
        limits.check_model(model, traits, call.batch.starts, call.may_wait)
        if traits.shipped and not has_parts(model):
            _check_backbone(call)
    return call


def _check_backbone(call: Call) -> None:
    assert call.batch is not None
    call.checked = True
    limits.check_backbone(call.model, call.inputs, call.traits, call.batch, call.may_wait, call.route is not None)


def check_layers(call: Call) -> None:
    """After a forward of a hybrid model. One with no attention has asked for no mask."""
    if call.route is not None and call.batch is not None:
        check_followed(call.model, call.route)
        if "position_ids" not in call.traits.declared:
            call.applied, call.planned = call.batch.starts, True


def skips_selection(config: Any) -> bool:
    call = running()
    return call is not None and call.model.config is config and call.skips_selection


@hide_from_dynamo
def end(call: Call, output: Any) -> Any:
    """Refuse if the documents did not reach attention, and keep what the model returns from mixing them later."""
    batch = call.batch
    if batch is None:
        return output
    check_layers(call)
    if batch.starts is not None:
        limits.check_applied(call.model, batch.starts, call.applied)
        if not call.checked:
            _check_backbone(call)
    outer = call.outer
    if outer is not None and outer.batch is not None and outer.batch.shape == batch.shape and call.applied is not None:
        outer.applied, outer.checked = outer.applied if outer.planned else call.applied, True
    return completion.finish(call, output)


def _refuse_segments(mask: Any, message: str) -> None:
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.dtype != torch.bool and mask.numel():
        refuse(holds_segments(mask), f"{message}. {limits.UNPACK}")


def positions_to_search(config: Any, attention_mask: Any, position_ids: Tensor | None) -> Tensor | None:
    """Keep transformers from its own search for documents, which waits for the GPU and has other rules."""
    if backend(config) not in NAMES:
        # For a backend with no mask function, transformers would drop a tree unread.
        refuse_packattn_masks(attention_mask)
        return position_ids
    call = running()
    if call is None or call.batch is None:
        # As for a static cache, whose masks `generate` builds before it calls the model.
        _refuse_segments(attention_mask, "segment ids are lost in a mask that is built outside the model")
        return None
    if not call.traits.shipped and call.tokens is not None and call.batch.form == "rows":
        # This forward may have made marks of its own.
        marks = {"attention_mask": attention_mask, "position_ids": position_ids}
        given = [mark for name, mark in marks.items() if isinstance(mark, Tensor) and mark is not call.inputs.get(name)]
        if given and all(mark.shape[-1] == call.batch.shape[1] for mark in given):
            marks["cache"] = given_cache(call.inputs)
            call.batch = read_batch(marks, call.batch.shape, call.tokens.device, call.first).within(call.batch)
    return None


def refuse_packattn_masks(*arguments: Any) -> None:
    """For what runs under another backend."""
    for argument in arguments:
        for mask in each_mask(argument):
            if isinstance(mask, PlaceholderMask) and mask.form != "rows":
                raise ValueError((TreeMask if mask.form == "tree" else SplitMask).refusal)


def create_mask(batch_size: int, q_length: int, attention_mask: Any = None, **arguments: Any) -> PackattnMask:
    """The mask function that transformers calls, once for each forward and layer type."""
    if isinstance(attention_mask, PackattnMask):
        return attention_mask
    call = running()
    if isinstance(attention_mask, split_attention.AdmittedSplit) and call is not None:
        return call.plan(split_attention.plan(attention_mask, batch_size, q_length, **arguments))
    if isinstance(attention_mask, TreeMask):
        mask = read_tree(attention_mask, batch_size, q_length, **arguments)
        return mask if call is None or call.batch is None else call.plan(mask)
    mask = read_mask(batch_size, q_length, attention_mask=attention_mask, **arguments)
    if call is None:
        return mask
    return call.plan(mask) if call.covers(arguments.get("config"), batch_size, q_length) else mask.planned(None)
