"""Shows the mask function the inputs of the model that is running.

transformers drops the documents on the way: it ignores `position_ids` when there is a cache or a 2-D mask, never passes
`cu_seq_lens_q` to a mask function, casts segment ids to booleans, and in some models passes positions to nothing. So
the `forward` of each model class that selects packattn is wrapped. `hooks` applies the wrapper.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from packattn.hf import across, documents, limits
from packattn.hf.documents import Marks
from packattn.hf.mask import PackattnMask, read_mask, read_tree
from packattn.hf.split import SplitMask
from packattn.hf.tree import AdmittedTree, TreeMask

NAME = "packattn"


class Scope:
    """One call of a model on a sequence of tokens."""

    def __init__(self, model: PreTrainedModel, inputs: dict[str, Any], tokens: Tensor, outer: "Scope | None") -> None:
        self.config_types = (type(model.config), type(model.config.get_text_config()))
        self.shape = (tokens.shape[0], tokens.shape[1])
        self.marks = Marks.among(inputs)
        self.real: Tensor | None
        self.starts: Tensor | None
        self.has_tree = _holds_tree(inputs.get("attention_mask"))
        self.is_split = across.is_split(inputs.get("attention_mask"))
        if (
            outer is not None
            and (outer.shape, outer.has_tree, outer.is_split) == (self.shape, self.has_tree, self.is_split)
            and all(a is b for a, b in zip(outer.marks, self.marks, strict=True))
        ):
            self.real, self.starts = outer.real, outer.starts
        elif self.has_tree or self.is_split:
            # Any token may begin a branch or a rank's run, so whatever is refused at a document's start is refused.
            self.real, self.starts = None, torch.ones(self.shape, dtype=torch.bool, device=tokens.device)
        else:
            self.real = self.starts = None
            if self.shape[1] > 1:
                marks = self.marks._replace(attention_mask=documents.unless_ones(_own_mask(inputs, self.shape[1])))
                self.real = documents.real_tokens(marks.attention_mask, self.shape[1])
                self.starts = documents.find_starts(marks, self.real, self.shape, tokens.device)
        self.applied: Tensor | None = None
        """The starts at which a mask has been cut, here or in a model within."""
        self.jumps: Tensor | None = None
        """Where positions are not consecutive, if transformers would have started a document there."""

    def covers(self, config: Any, batch: int, tokens: int) -> bool:
        """Whether a mask is for this model's tokens, and not for a vision tower's, say."""
        return isinstance(config, self.config_types) and (batch, tokens) == self.shape

    def plan(self, mask: Any) -> Any:
        """Cut a prepared mask, or a dictionary of them, into this call's documents."""
        if isinstance(mask, dict):
            return {layer_type: self.plan(value) for layer_type, value in mask.items()}
        if isinstance(mask, PackattnMask):
            if self.has_tree and not mask.layout.tree and not mask.layout.cross:
                raise ValueError(f"packattn: this model builds a mask without the tree it was given. {limits.UNPACK}")
            if self.is_split and mask.layout.group is None:
                raise ValueError(f"packattn: this model builds a mask without the one it was given, {across.UNSPLIT}")
            if not mask.layout.cross:
                self.applied = self.starts
            if mask.plan is not None:
                return mask
            starts = self.starts if self.jumps is None or self.starts is None else self.starts | self.jumps
            return mask.planned(starts, self.marks.position_ids)
        if isinstance(mask, Tensor) and mask.dim() == 4:
            self.applied = self.starts
            if self.starts is not None and documents.is_square(mask, self.shape[1]):
                # A mask that parts two neighbours knows of that boundary, and may describe a tree: leave it be.
                missed = self.starts & pad(documents.sees(mask, -1), (1, 0))
                return documents.restrict(mask, documents.same_document(missed))
        return mask


def _holds_tree(mask: Any) -> bool:
    """Whether this is a tree, or the masks that an outer model has planned from one."""
    masks = mask.values() if isinstance(mask, dict) else (mask,)
    return any(isinstance(each, TreeMask) or (isinstance(each, PackattnMask) and each.layout.tree) for each in masks)


def _own_mask(inputs: dict[str, Any], tokens: int) -> Tensor | None:
    """The tensor that tells which of the input tokens are padding."""
    mask = inputs.get("attention_mask")
    for prepared in mask.values() if isinstance(mask, dict) else (mask,):
        if isinstance(prepared, PackattnMask):
            return prepared.spans.last > 0
    if not isinstance(mask, Tensor):
        return None
    cache = limits.given_cache(inputs)
    if mask.dim() == 2 and mask.shape[1] > tokens and getattr(cache, "is_compileable", False):
        # It may cover a static cache's unwritten tail.
        return mask[:, torch.arange(tokens, device=mask.device) + cache.get_seq_length()]
    return mask


class _Running(threading.local):
    def __init__(self) -> None:
        # Set from the start in each thread: an attribute that appeared with the first call would recompile the second.
        self.scope: Scope | None = None


_running = _Running()


def create_mask(batch_size: int, q_length: int, attention_mask: Any = None, **arguments: Any) -> PackattnMask:
    """The mask function that transformers calls, once for each forward and layer type."""
    if isinstance(attention_mask, PackattnMask):
        return attention_mask
    scope = _running.scope
    if isinstance(attention_mask, across.AdmittedSplit) and scope is not None:
        return scope.plan(across.plan(attention_mask, batch_size, q_length, **arguments))
    if isinstance(attention_mask, TreeMask):
        mask = read_tree(attention_mask, batch_size, q_length, **arguments)
        return mask if scope is None else scope.plan(mask)
    if scope is None:
        return read_mask(batch_size, q_length, attention_mask=attention_mask, **arguments)
    if not scope.covers(arguments.get("config"), batch_size, q_length):
        return read_mask(batch_size, q_length, attention_mask=attention_mask, **arguments).planned(None, None)
    return scope.plan(
        read_mask(batch_size, q_length, attention_mask=attention_mask, real_queries=scope.real, **arguments)
    )


def claims_packing(position_ids: Tensor) -> bool:
    """Whether these are the running model's positions, so that transformers need not search them for documents."""
    scope = _running.scope
    if scope is None or position_ids.shape != scope.shape:
        return False
    if scope.starts is not None:
        scope.jumps = pad(position_ids.diff() != 1, (1, 0))
    return True


@torch.compiler.assume_constant_result
def _allow_side_effects(allow: bool) -> bool:
    """Runs while the compiler traces, and returns the setting that it replaces.

    With the `kernels` package, each attention layer sets and resets a variable, which stops checkpointing compiling.
    """
    before = torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = allow
    return before


def _is_checkpointing(model: PreTrainedModel) -> bool:
    return getattr(model, "gradient_checkpointing", False) and model.training


def scoped(cls: type, forward: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` of this class, wrapped once."""
    if hasattr(forward, "packattn_scoped"):
        return forward
    traits = limits.Traits.of(cls)
    parameters = inspect.signature(forward).parameters.values()
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]

    @functools.wraps(forward)
    def scoped_forward(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation != NAME:
            refuse_trees(*args, *kwargs.values())
            return forward(model, *args, **kwargs)
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        outer, scope = _running.scope, None
        tokens = inputs.get("input_ids")
        tokens = inputs.get("inputs_embeds") if tokens is None else tokens
        if isinstance(tokens, Tensor) and tokens.dim() > 1:
            scope = Scope(model, inputs, tokens, outer)
            for name, value in _complete(model, inputs, scope, traits).items():
                if name in names[: len(args)]:
                    args = tuple(value if each == name else old for each, old in zip(names, args, strict=False))
                else:
                    kwargs[name] = value
        elif outer is None and all(mark is None for mark in Marks.among(inputs)._replace(attention_mask=None)):
            # Pictures or sound, with nothing to say that they are packed.
            scope = Scope(model, {}, torch.empty(0, 0), None)
        was_allowed = _allow_side_effects(True) if torch.compiler.is_compiling() and _is_checkpointing(model) else True
        try:
            # Within the try, so that it runs eagerly if the graph breaks: torch 2.16 loses a compiled write to it.
            _running.scope = outer if scope is None else scope
            output = forward(model, *args, **kwargs)
        finally:
            _running.scope = outer
            if not was_allowed:
                _allow_side_effects(False)
        if scope is not None:
            limits.check_applied(model, scope.starts, scope.applied)
            if outer is not None and outer.shape == scope.shape and scope.applied is not None:
                outer.applied = scope.applied
        return output

    scoped_forward.packattn_scoped = True  # type: ignore[attr-defined]
    return scoped_forward


def refuse_trees(*arguments: Any) -> None:
    """For what runs under another backend."""
    for argument in arguments:
        if isinstance(argument, TreeMask | SplitMask):
            raise ValueError((TreeMask if isinstance(argument, TreeMask) else SplitMask).refusal)


def _complete(model: PreTrainedModel, inputs: dict[str, Any], scope: Scope, traits: limits.Traits) -> dict[str, Any]:
    """Refuse what this model would get wrong, and return the inputs to add or replace."""
    changes: dict[str, Any] = {}
    if _is_checkpointing(model) and inputs.get("use_cache") is None:
        # transformers would turn the cache off too, but with a warning that breaks the graph.
        changes["use_cache"] = False
    mask = inputs.get("attention_mask")
    if isinstance(mask, SplitMask) and scope.starts is not None:
        return across.admit(model, inputs, mask, scope.starts, traits)
    if isinstance(mask, TreeMask):
        limits.check_tree(model, inputs, scope.shape, mask)
        changes = _admit(model, mask, scope)
    elif (planned := scope.plan(mask)) is not mask:
        changes["attention_mask"] = planned
    if scope.starts is None:
        return changes
    if scope.marks.position_ids is None and traits.takes_positions:
        positions = limits.default_positions(model, inputs, scope.marks, scope.starts)
        if positions is not None:
            changes["position_ids"] = positions
            scope.marks = scope.marks._replace(position_ids=positions)
    limits.check_call(model, inputs, scope.marks.position_ids, scope.starts, traits)
    return changes


def _admit(model: PreTrainedModel, tree: TreeMask, scope: Scope) -> dict[str, Any]:
    """The inputs with which a model runs a tree."""
    changes: dict[str, Any] = {"use_cache": False}
    if not isinstance(tree, AdmittedTree):
        changes["attention_mask"] = AdmittedTree(tree.cu_seqlens, tree.parents, tree.positions)
        positions = tree.positions if scope.marks.position_ids is None else scope.marks.position_ids
        if first := limits.first_position(model):
            positions = positions + first * (positions[..., :1] == 0)
        changes["position_ids"] = positions
        scope.marks = scope.marks._replace(position_ids=positions)
    return changes
