"""The methods other than `forward` that a wrapped model has of its own. Each takes the model, then the original."""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from packattn.compat import transformers as compat
from packattn.compat.torch import forget_compiled_call
from packattn.hf import AUTO, call, compiling, hybrid, limits, pictures, route, selected_keys
from packattn.hf.batch import BOUNDARIES, read_batch
from packattn.hf.documents import refuse
from packattn.hf.traits import chosen_backend, first_position, is_backbone, shipped_classes

Forward = Callable[..., Any]

# The options with which `model.compile` has compiled a model, head and all.
_compiled_whole: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _generate(model: Any, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """`generate` extends a mask and positions as if each row were one text, and leaves the other marks as they are."""
    if not chosen_backend(model.config):
        return generate(*args, **kwargs)
    tokens = args[0] if args else kwargs.get("inputs")
    given = {"input_ids": tokens} if isinstance(tokens, Tensor) and not tokens.is_floating_point() else {}
    reason = "generate continues one document a row, as a cache that holds tokens does"
    marks = one_text_a_row(model, given | kwargs, reason)
    return generate(*args, **{name: marks[name] for name in kwargs if name in marks})


def _init_continuous_batching(model: Any, init: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Only transformers' own backends read a paged cache, so the model has its default until the manager stops."""
    configs = {"": model.config} | {name: getattr(model.config, name, None) for name in model.config.sub_configs}
    if not any(map(chosen_backend, configs.values())):
        return init(*args, **kwargs)
    chosen = {name: compat.backend(config) for name, config in configs.items() if config is not None}
    model.set_attn_implementation(model.get_correct_attn_implementation(None))
    try:
        manager = init(*args, **kwargs)
        compat.restore_on_stop(manager, chosen)
    except BaseException:
        model.set_attn_implementation(chosen)
        raise
    return manager


def one_text_a_row(model: Any, inputs: dict[str, Any], reason: str) -> dict[str, Any]:
    """Refuse packed rows, and return the inputs with a 0/1 mask and without offsets."""
    if (tokens := call.find_tokens(inputs)) is None:
        return inputs
    batch = read_batch(inputs, (tokens.shape[0], tokens.shape[1]), tokens.device, first_position(model))
    if batch.form != "rows":
        raise ValueError(f"packattn: {reason}, so it cannot take a {batch.form}. {limits.UNPACK}")
    if batch.starts is not None:
        refuse(batch.starts, f"{reason}. {limits.UNPACK}", wait=True)
    inputs = {name: value for name, value in inputs.items() if name not in BOUNDARIES}
    return inputs if batch.mask is None else inputs | {"attention_mask": batch.mask}


def _get_rope_index(model: Any, get_rope_index: Forward, /, *args: Any, **kwargs: Any) -> Any:
    running = call.running()
    own = running if running is not None and running.model is model else None
    return pictures.rope_index(own, get_rope_index, *args, **kwargs)


def _post_init(model: Any, post_init: Forward, /, *args: Any, **kwargs: Any) -> None:
    post_init(*args, **kwargs)
    prepare_layers(model)


def prepare_layers(model: Any) -> None:
    """Once a backbone has its layers: let those that mix tokens outside attention, or select keys, find packattn."""
    if not is_backbone(model) or not (shipped := shipped_classes(type(model))):
        return
    module = sys.modules[shipped[0].__module__]
    if route.is_hybrid(model.config):
        hybrid.reroute(module)
        model.packattn_mixers = route.count_mixers(model)
    if selected_keys.selects_keys(model.config):
        selected_keys.install(model, module, call.skips_selection)


def _compile(model: Any, compile: Forward, /, *args: Any, **kwargs: Any) -> None:
    backend = None if args or not any(map(is_backbone, model.modules())) else chosen_backend(model.config)
    if backend == AUTO or (backend and _is_trls(vars(model).get("forward"))):
        compiling.compile(model, **{"fullgraph": False} | kwargs)
    else:
        compile(*args, **kwargs)
        if backend:
            _compiled_whole[model] = kwargs


def forward_replaced(model: Any, forward: Any) -> None:
    """TRL's trainers bring a head that Dynamo cannot trace. A model that was compiled whole compiles its backbone."""
    if model in _compiled_whole and _is_trls(forward):
        forget_compiled_call(model)
        compiling.compile(model, **{"fullgraph": False} | _compiled_whole.pop(model))


def _is_trls(forward: Any) -> bool:
    function = getattr(forward, "__func__", None)
    while function is not None and not getattr(function, "__globals__", {}).get("__name__", "").startswith("trl."):
        function = getattr(function, "__wrapped__", None)
    return function is not None


def _enable_input_require_grads(model: Any, enable: Forward, /) -> None:
    # GRPO turns checkpointing on again at each step, and each further hook would make the compiler start anew.
    if not compat.has_gradient_hooks(model):
        enable()
    compat.replace_gradient_hooks(model, require_gradient)


def require_gradient(module: Any, args: Any, output: Tensor) -> Tensor:
    """Checkpointing and PEFT make the embeddings require a gradient, in a way that Dynamo cannot trace."""
    if not torch.compiler.is_compiling():
        return output.requires_grad_()
    return output if output.requires_grad or not torch.is_grad_enabled() else output + _ZERO


_ZERO = torch.zeros((), device="cpu", requires_grad=True)
OVERRIDES = {
    "compile": _compile,
    "enable_input_require_grads": _enable_input_require_grads,
    "generate": _generate,
    "get_rope_index": _get_rope_index,
    "init_continuous_batching": _init_continuous_batching,
    "post_init": _post_init,
}
