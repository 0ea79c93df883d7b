"""Shows the mask function the inputs of the model that is running.

transformers drops the documents on the way: it ignores `position_ids` when there is a cache or a 2-D mask, never passes
`cu_seq_lens_q` to a mask function, casts segment ids to booleans, and in some models passes positions to nothing. So
the `forward` of each model class that selects packattn is wrapped. Other classes are not touched.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel, masking_utils

from packattn.hf import documents, limits
from packattn.hf.documents import Marks
from packattn.hf.mask import PackattnMask, read_mask

NAME = "packattn"


class Scope:
    """One call of a model on a sequence of tokens."""

    def __init__(self, model: PreTrainedModel, inputs: dict[str, Any], tokens: Tensor, outer: "Scope | None") -> None:
        self.config_types = (type(model.config), type(model.config.get_text_config()))
        self.shape = (tokens.shape[0], tokens.shape[1])
        self.marks = Marks.among(inputs)
        self.real: Tensor | None
        self.starts: Tensor | None
        if (
            outer is not None
            and outer.shape == self.shape
            and all(a is b for a, b in zip(outer.marks, self.marks, strict=True))
        ):
            self.real, self.starts = outer.real, outer.starts
        else:
            self.real = self.starts = None
            if self.shape[1] > 1:
                marks = self.marks._replace(attention_mask=_own_mask(inputs, self.shape[1]))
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
    if scope is None:
        return read_mask(batch_size, q_length, attention_mask=attention_mask, **arguments)
    if not scope.covers(arguments.get("config"), batch_size, q_length):
        return read_mask(batch_size, q_length, attention_mask=attention_mask, **arguments).planned(None, None)
    return scope.plan(
        read_mask(batch_size, q_length, attention_mask=attention_mask, real_queries=scope.real, **arguments)
    )


def install() -> None:
    """Wrap two functions of transformers. Each behaves as before for a model that does not use packattn."""
    select, find_packing = PreTrainedModel.get_correct_attn_implementation, masking_utils.find_packed_sequence_indices

    @functools.wraps(select)
    def select_and_wrap(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        """Every way to choose an attention implementation, at load time or later, passes through here."""
        name = select(model, *args, **kwargs)
        if name == NAME:
            limits.check_selection(model)
            parts = {type(module) for module in model.modules() if isinstance(module, PreTrainedModel)}
            cls: Any
            for cls in {base for part in parts for base in part.__mro__} - {torch.nn.Module}:
                if "forward" in vars(cls) and not hasattr(cls.forward, "packattn_scoped"):
                    cls.forward = _scoped(cls)
        return name

    def leave_packing_to_scope(position_ids: Tensor) -> Tensor | None:
        """transformers' own search waits for the GPU, and what it finds can displace a picture's block in the mask."""
        scope = _running.scope
        if scope is None or position_ids.shape != scope.shape:
            return find_packing(position_ids)
        if scope.starts is not None:
            scope.jumps = pad(position_ids.diff() != 1, (1, 0))
        return None

    PreTrainedModel.get_correct_attn_implementation = select_and_wrap  # type: ignore[method-assign, assignment]
    masking_utils.find_packed_sequence_indices = leave_packing_to_scope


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


def _scoped(cls: Any) -> Callable[..., Any]:
    forward, traits = cls.forward, limits.Traits.of(cls)
    parameters = inspect.signature(forward).parameters.values()
    names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]

    @functools.wraps(forward)
    def scoped_forward(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation != NAME:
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
        _running.scope = outer if scope is None else scope
        was_allowed = _allow_side_effects(True) if torch.compiler.is_compiling() and _is_checkpointing(model) else True
        try:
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


def _complete(model: PreTrainedModel, inputs: dict[str, Any], scope: Scope, traits: limits.Traits) -> dict[str, Any]:
    """Refuse what this model would get wrong, and return the inputs to add or replace."""
    changes: dict[str, Any] = {}
    if _is_checkpointing(model) and inputs.get("use_cache") is None:
        # transformers would turn the cache off too, but with a warning that breaks the graph.
        changes["use_cache"] = False
    mask = inputs.get("attention_mask")
    if (planned := scope.plan(mask)) is not mask:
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
