"""What packattn wraps in transformers. Each function behaves as before for a model that does not use packattn."""

import functools
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from packattn.hf import limits, scope


def install() -> None:
    _watch_selection()
    _watch_masks()


def _watch_selection() -> None:
    """Wrap a model's `forward` however it comes to use packattn: it is chosen, written to the config, or unpickled."""
    select, restore = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.__setstate__
    setting: Any = PreTrainedConfig._attn_implementation

    @functools.wraps(select)
    def select_and_wrap(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = select(model, *args, **kwargs)
        if name == scope.NAME:
            limits.check_selection(model)
            _wrap_model(model)
        elif limits.may_ignore_its_mask(model):
            _wrap_classes([type(model)])
        return name

    def write_and_wrap(config: PreTrainedConfig, value: Any) -> None:
        setting.fset(config, value)
        if config._attn_implementation == scope.NAME:
            # A config does not know its models, but their classes name its class.
            _wrap_classes(cls for cls in _descendants(PreTrainedModel) if cls.config_class in type(config).__mro__)

    @functools.wraps(restore)
    def restore_and_wrap(model: PreTrainedModel, state: dict[str, Any]) -> None:
        restore(model, state)
        if getattr(state.get("config"), "_attn_implementation", None) == scope.NAME:
            _wrap_classes([type(model)])

    PreTrainedModel.get_correct_attn_implementation = select_and_wrap  # type: ignore[method-assign, assignment]
    PreTrainedModel.__setstate__ = restore_and_wrap  # type: ignore[method-assign, assignment]
    PreTrainedConfig._attn_implementation = setting.setter(write_and_wrap)  # type: ignore[method-assign]


def _watch_masks() -> None:
    prepare, find_packing = masking_utils._preprocess_mask_arguments, masking_utils.find_packed_sequence_indices

    @functools.wraps(prepare)
    def keep_trees_from_others(config: PreTrainedConfig, *args: Any, **kwargs: Any) -> Any:
        """For a backend with no mask function, transformers drops the mask unread."""
        if config._attn_implementation != scope.NAME:
            scope.refuse_trees(*args, *kwargs.values())
        return prepare(config, *args, **kwargs)

    def leave_packing_to_scope(position_ids: Tensor) -> Tensor | None:
        """transformers' own search waits for the GPU, and what it finds can displace a picture's block in the mask."""
        return None if scope.claims_packing(position_ids) else find_packing(position_ids)

    masking_utils._preprocess_mask_arguments = keep_trees_from_others  # type: ignore[assignment]
    masking_utils.find_packed_sequence_indices = leave_packing_to_scope


def _wrap_model(model: PreTrainedModel) -> None:
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    _wrap_classes(map(type, parts))
    for part in parts:
        # Patches, and accelerate's hooks, bind a forward to the instance, where the class's is never looked up.
        for name in ("forward", "_old_forward"):
            if isinstance(bound := vars(part).get(name), MethodType) and bound.__self__ is part:
                setattr(part, name, MethodType(scope.scoped(type(part), bound.__func__), part))


def _wrap_classes(classes: Iterable[type]) -> None:
    cls: Any
    for cls in {base for each in classes for base in each.__mro__} - {torch.nn.Module}:
        if "forward" in vars(cls):
            cls.forward = scope.scoped(cls, cls.forward)


def _descendants(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
