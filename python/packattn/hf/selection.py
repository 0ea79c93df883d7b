"""Learns which models choose packattn, so that `wrapper` wraps those. Every other model is left as it is."""

import functools
import gc
import sys
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from packattn.compat import transformers as compat
from packattn.compat.torch import hide_from_dynamo
from packattn.hf import NAMES, call, limits, tree_mask
from packattn.hf.traits import chosen_backend, shipped_classes
from packattn.hf.wrapper import Wrapped, wrap

_has_trees = False


def install() -> None:
    compat.watch_selection(_selected)
    compat.watch_configs(_written)
    compat.watch_masks(call.positions_to_search)
    tree_mask.on_first_tree(_guard_every_model)
    restore = PreTrainedModel.__setstate__

    @functools.wraps(restore)
    def restore_and_wrap(model: PreTrainedModel, state: dict[str, Any]) -> None:
        restore(model, state)
        if chosen_backend(state.get("config")):
            _wrap_model(model)

    PreTrainedModel.__setstate__ = restore_and_wrap  # type: ignore[method-assign, assignment]


def _selected(model: PreTrainedModel, name: str) -> None:
    if name in NAMES:
        limits.check_selection(model)
    if name not in NAMES and not chosen_backend(getattr(model.config, "text_config", None)):
        if _has_trees:
            _guard(model)
    elif next(model.children(), None) is None:  # It is still being built.
        _wrap_model(model)
    elif not isinstance(model, Wrapped):
        _wrap_users(model.config)


def _written(config: PreTrainedConfig, before: str | None) -> None:
    # A model that has been built has always chosen some backend.
    if before is not None and before not in NAMES and compat.backend(config) in NAMES:
        _wrap_users(config)


def _live_modules() -> list[Any]:
    """A configuration does not know its models, nor a model its adapter. This takes some tens of milliseconds."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]


def _wrap_users(config: PreTrainedConfig) -> None:
    modules = _live_modules()
    for module in modules:
        own = vars(module).get("config")
        if isinstance(module, PreTrainedModel) and (own is config or getattr(own, "text_config", None) is config):
            _wrap_model(module)
    for module in filter(_is_adapter, modules):
        _wrap_adapter(module, "base_model", getattr(module, "base_model", None))


def _wrap_model(model: PreTrainedModel) -> None:
    _watch_adapters()
    wrap(model)


@functools.cache
def _watch_adapters() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_wrap_adapter)


def _is_adapter(module: Any) -> bool:
    return "peft" in sys.modules and isinstance(module, getattr(sys.modules["peft"], "PeftModel", ()))


def _wrap_adapter(parent: torch.nn.Module, name: str, child: Any) -> None:
    """PEFT's prompt methods hold the model directly, and drop or change the marks before it can see them."""
    if name == "base_model" and isinstance(child, Wrapped) and _is_adapter(parent):
        wrap(parent)


def _guard_every_model() -> None:
    global _has_trees
    _has_trees = True
    for module in _live_modules():
        if isinstance(module, PreTrainedModel) and "config" in vars(module):
            _guard(module)


def _guard(model: PreTrainedModel) -> None:
    """A text model that may build no mask through transformers, such as RWKV, might run a tree as one text."""
    modules = {sys.modules[base.__module__] for base in shipped_classes(type(model))}
    builders = (name for module in modules for name in vars(module) if name.startswith("create_"))
    if "vocab_size" in vars(model.config) and not any(name.endswith("_mask") for name in builders):
        model.register_forward_pre_hook(_refuse_trees, with_kwargs=True)


@hide_from_dynamo
def _refuse_trees(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not chosen_backend(model.config):
        call.refuse_packattn_masks(*args, *kwargs.values())
