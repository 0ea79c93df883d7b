"""Learns which models choose packattn, so that `wrapper` wraps those. Every other model is left as it is."""

import functools
import gc
import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from packattn.compat import transformers as compat
from packattn.hf import AUTO, NAME, NAMES, attention
from packattn.hf.auto import default
from packattn.hf.models.families import why_never_packed
from packattn.hf.models.profile import chosen_backend, why_no_backend
from packattn.hf.patch import masks
from packattn.hf.patch.wrapper import Wrapped, wrap

# The configurations that chose `packattn_auto` and got the default backend, with the cause, for the models within.
_stand_ins = WeakIdKeyDictionary()


def install() -> None:
    for name, function in ((NAME, attention.attention_forward), (AUTO, default.attention_forward)):
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, masks.create_mask)
    compat.watch_selection(_selected)
    compat.watch_configs(_written)
    compat.watch_masks(masks.positions_to_search)
    restore = PreTrainedModel.__setstate__

    @functools.wraps(restore)
    def restore_and_wrap(model: PreTrainedModel, state: dict[str, Any]) -> None:
        restore(model, state)
        if chosen_backend(model) or isinstance(model, Wrapped):
            _wrap_model(model)

    PreTrainedModel.__setstate__ = restore_and_wrap  # type: ignore[method-assign, assignment]


def _selected(model: PreTrainedModel, name: str) -> str:
    reason = why_no_backend(model) if name in NAMES else None
    if name == NAME and reason:
        raise ValueError(f'packattn: {reason.cause}. Load it with attn_implementation="sdpa" or "eager", unpacked')
    if name == AUTO and not reason and not getattr(model.config, "is_encoder_decoder", False):
        reason = why_never_packed(model.config)
    is_being_built = next(model.children(), None) is None
    if reason:
        # Such a model's code knows only transformers' own names. It is wrapped all the same, to refuse packed rows.
        name, _stand_ins[model.config] = compat.default_backend(model), reason.cause
    elif name in NAMES or not is_being_built:
        _stand_ins.pop(model.config, None)
    if model.config in _stand_ins or isinstance(model, Wrapped):
        _stand_in(model, _stand_ins.get(model.config))
    if name in NAMES or compat.backend(getattr(model.config, "text_config", None)) in NAMES:
        if is_being_built:
            _wrap_model(model)
        elif not isinstance(model, Wrapped):
            _wrap_users(model.config)
    return name


def _stand_in(model: PreTrainedModel, cause: str | None) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.config is model.config:
            if cause:
                vars(part)["packattn_stands_in"] = cause
                _wrap_model(part)
            else:
                vars(part).pop("packattn_stands_in", None)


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
