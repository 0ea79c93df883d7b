"""Every private name of transformers that packattn reads or replaces. `probe` finds any that has gone."""

import functools
import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import transformers
import transformers.modeling_layers

from packattn.compat import find

NEEDED = {
    "masking_utils": ["_preprocess_mask_arguments"],
    "modeling_utils": [
        "PreTrainedConfig._attn_implementation.fset",
        "PreTrainedModel._can_set_attn_implementation",
        "PreTrainedModel.get_correct_attn_implementation",
    ],
}
MASK_ARGUMENTS = ["config", "attention_mask", "position_ids"]
# Whether a model that trains with checkpointing returns a cache when gradients are off, as in later releases.
CACHES_WITHOUT_GRADIENTS = "is_grad_enabled" in inspect.getsource(transformers.modeling_layers)


def probe() -> None:
    """Raise an `AttributeError` or `ImportError` that names what this release of transformers lacks."""
    for module, names in NEEDED.items():
        operator.attrgetter(*names)(getattr(transformers, module))
    for name in set(MASK_ARGUMENTS) - set(_mask_parameters()):
        raise AttributeError(f"_preprocess_mask_arguments has no parameter {name!r}")


def refuse_backends(names: Collection[str], cause: Exception) -> None:
    """Register backends that say what is missing: when they are chosen if that can be seen, and else when they run."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(
            f"packattn: its backend cannot work with transformers {transformers.__version__}: {cause}. "
            "Upgrade packattn, or install a release of transformers that docs/install.md lists"
        ) from cause

    for name in names:
        transformers.AttentionInterface.register(name, refuse)
        transformers.AttentionMaskInterface.register(name, refuse)
    if hasattr(transformers.PreTrainedModel, "get_correct_attn_implementation"):
        watch_selection(lambda model, name: refuse() if name in names else name)


def backend(config: Any) -> str | None:
    """The name of the attention implementation that a configuration has chosen."""
    return getattr(config, "_attn_implementation", None)


def calls_a_backend(cls: Any) -> bool:
    """Whether a model class looks its attention function up, as opposed to computing attention itself."""
    return cls._can_set_attn_implementation()


def default_backend(model: Any) -> str:
    """The backend that a model gets if it chooses none."""
    return "sdpa" if getattr(model, "_supports_sdpa", False) else "eager"


def has_hub_kernel(attributes: dict[str, Any]) -> bool:
    """Whether the `forward` among a module's `vars` is the one that the `kernels` package has put there."""
    name = getattr(attributes.get("_kernel_repo"), "layer_name", None)
    forward = attributes.get("_old_forward", attributes.get("forward"))
    return name is not None and getattr(forward, "__qualname__", "").endswith((f"{name}.forward", "Func.forward"))


def accelerate_hooks(attributes: dict[str, Any]) -> list[Any]:
    """accelerate replaces a module's `forward` by one that calls these: its hooks, and the `forward` that it found."""
    if (hook := attributes.get("_hf_hook")) is None:
        return []
    return [*getattr(hook, "hooks", [hook]), attributes["_old_forward"]]


def restore_on_stop(manager: Any, backends: dict[str, str | None]) -> None:
    """Make a manager of continuous batching give its model these backends, by sub-configuration, when it stops."""
    if not hasattr(manager, "_original_attn_impl"):
        raise NotImplementedError(
            "packattn: continuous batching needs ContinuousBatchingManager._original_attn_impl, which transformers "
            f"{transformers.__version__} lacks. Upgrade packattn, or use generate"
        )
    manager._original_attn_impl = backends


def watch_selection(selected: Callable[[Any, str], str]) -> None:
    """Call `selected(model, backend)` as each model is built, and from `set_attn_implementation`.

    It returns the backend that the model gets.
    """
    cls: Any = transformers.PreTrainedModel
    select = cls.get_correct_attn_implementation

    @functools.wraps(select)
    def select_and_tell(model: Any, /, *args: Any, **kwargs: Any) -> str:
        return selected(model, select(model, *args, **kwargs))

    cls.get_correct_attn_implementation = select_and_tell


def watch_configs(written: Callable[[Any, str | None], None]) -> None:
    """Call `written(config, the backend before)` after each assignment to `config._attn_implementation`."""
    cls: Any = transformers.PreTrainedConfig
    setting = cls._attn_implementation

    def write_and_tell(config: Any, value: Any) -> None:
        before = backend(config)
        setting.fset(config, value)
        written(config, before)

    cls._attn_implementation = setting.setter(write_and_tell)


def watch_masks(positions_to_search: Callable[[Any, Any, Any], Any]) -> None:
    """Show `positions_to_search(config, attention_mask, position_ids)` the raw arguments of each mask that is built.

    It returns the positions in which transformers may look for packed documents itself.
    """
    module: Any = transformers.masking_utils
    prepare, names = module._preprocess_mask_arguments, _mask_parameters()

    @functools.wraps(prepare)
    def tell_and_prepare(*args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        arguments["position_ids"] = positions_to_search(*[arguments.get(name) for name in MASK_ARGUMENTS])
        return prepare(**arguments)

    module._preprocess_mask_arguments = tell_and_prepare


def install_output_hooks(model: Any) -> None:
    """transformers installs the hooks for `hidden_states` and router logits on first use, which cannot be compiled."""
    find("transformers.utils.output_capturing:maybe_install_capturing_hooks", "compiling extra outputs", id)(model)


def has_gradient_hooks(model: Any) -> bool:
    """Whether the last call of `enable_input_require_grads` still holds, on the present embedding."""
    handles = getattr(model, "_require_grads_hooks", None)
    try:
        return bool(handles) and handles[0].id in model.get_input_embeddings()._forward_hooks  # type: ignore[index]
    except (AttributeError, NotImplementedError):
        return False


def replace_gradient_hooks(model: Any, hook: Callable[..., Any]) -> None:
    """Put `hook` in place of each that `enable_input_require_grads` has registered."""
    for handle in getattr(model, "_require_grads_hooks", ()):
        if handle.id in (hooks := handle.hooks_dict_ref() or {}):
            hooks[handle.id] = hook


def _mask_parameters() -> tuple[str, ...]:
    return tuple(inspect.signature(transformers.masking_utils._preprocess_mask_arguments).parameters)
