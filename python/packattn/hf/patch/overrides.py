"""The methods other than `forward` that a wrapped model has of its own. Each takes the model, then the original."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from packattn.compat import transformers as compat
from packattn.compat.torch import forget_compiled_call
from packattn.hf import AUTO, NAMES
from packattn.hf.auto.decide import CACHE
from packattn.hf.auto.savings import record
from packattn.hf.batch.deferred_cache import settled
from packattn.hf.batch.marks import BOUNDARIES, find_tokens, given_cache, read_batch
from packattn.hf.batch.spare_room import give_back
from packattn.hf.models import allow_list, families, hybrids, pictures, selected_keys, towers
from packattn.hf.models.profile import chosen_backend, has_parts, is_backbone, profile_of
from packattn.hf.models.signature import shipped_classes
from packattn.hf.patch.compile import compile_backbones
from packattn.hf.patch.running import is_first_pass, is_generating, skips_selection, thread
from packattn.hf.reason import UNPACK, refuse

Forward = Callable[..., Any]
ATTEND, SDPA = torch.ops.packattn.attend.default, torch.ops.aten._scaled_dot_product_flash_attention.default

# The options with which `model.compile` has compiled a model, head and all.
_compiled_whole: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def _generate(model: Any, generate: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """`generate` extends a mask and positions as if each row were one text, and leaves the other marks as they are."""
    if not (backend := chosen_backend(model)):
        return generate(*args, **kwargs)
    tokens = args[0] if args else kwargs.get("inputs")
    given = {"input_ids": tokens} if isinstance(tokens, Tensor) and not tokens.is_floating_point() else {}
    reason = "generate continues one document a row, as a cache that holds tokens does"
    marks = one_text_a_row(model, given | kwargs, reason)
    kwargs = {name: marks[name] for name in kwargs if name in marks}
    if backend != AUTO:
        return generate(*args, **kwargs)
    if not families.may_pack_prompts(model.config):
        record(model, 0, 0, unpacked=CACHE)
    before = thread.call, thread.generating, thread.growing
    try:
        # Code of the user's that holds the cache could tell that it has spare room.
        is_private = given_cache(kwargs) is None and kwargs.get("custom_generate") is None
        thread.call, thread.growing = None, [] if is_private else None
        thread.generating = tuple(each for each in model.modules() if isinstance(each, PreTrainedModel))
        return generate(*args, **kwargs)
    finally:
        growing, (thread.call, thread.generating, thread.growing) = thread.growing, before
        give_back(growing or [])


def _masks_for_generate(model: Any, create: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """`generate` builds a static cache's masks by itself. Its first pass gets the 2-D one, which can be packed."""
    tokens, cache = kwargs.get("inputs_embeds"), given_cache(kwargs)
    is_first = is_generating(model) and tokens is not None and cache is not None and is_first_pass(model, tokens, cache)
    if is_first and families.has_plain_cache(model.config.get_text_config()) and _has_same_masks(model, create, kwargs):
        return kwargs["attention_mask"]
    return create(*args, **kwargs)


def _has_same_masks(model: Any, create: Forward, kwargs: dict[str, Any]) -> bool:
    """Whether its forward would build the masks that `generate` does. Those are causal, and have the cache's window."""
    if create is not create_masks_for_generate:
        # On transformers 5.17, Gemma 4's token types reach its forward and not these masks.
        lacks_types = model.config.model_type == "gemma4" and kwargs.get("mm_token_type_ids") is None
        return model.config.model_type in families.SAME_MASKS and not lacks_types
    text = model.config.get_text_config()
    names = dir(sys.modules.get(type(text).__module__.replace(".configuration_", ".modeling_")))
    is_decoder = getattr(text, "is_decoder", True) or "create_bidirectional_mask" not in names
    has_window = "create_sliding_window_causal_mask" in names or "create_chunked_causal_mask" in names
    return "create_causal_mask" in names and is_decoder and (has_window or not any(given_cache(kwargs).is_sliding))


def _init_continuous_batching(model: Any, init: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Only transformers' own backends read a paged cache, so the model has its default until the manager stops."""
    configs = {"": model.config} | {name: getattr(model.config, name, None) for name in model.config.sub_configs}
    if not any(compat.backend(config) in NAMES for config in configs.values()):
        return init(*args, **kwargs)
    chosen = {name: compat.backend(config) for name, config in configs.items() if config is not None}
    model.set_attn_implementation(compat.default_backend(model))
    try:
        manager = init(*args, **kwargs)
        compat.restore_on_stop(manager, chosen)
    except BaseException:
        model.set_attn_implementation(chosen)
        raise
    return manager


def one_text_a_row(model: Any, inputs: dict[str, Any], reason: str) -> dict[str, Any]:
    """Refuse packed rows, and return the inputs with a 0/1 mask and without offsets."""
    if (tokens := find_tokens(inputs)) is None:
        return inputs
    profile, cache = profile_of(model), settled(given_cache(inputs))
    shape = tokens.shape[0], tokens.shape[1]
    batch = read_batch(inputs, shape, tokens.device, profile.first_position, strict=not profile.is_auto)
    if batch.form != "rows":
        raise ValueError(f"packattn: {reason}, so it cannot take a {batch.form}. {UNPACK}")
    if batch.starts is not None:
        refuse(batch.starts, f"{reason}. {UNPACK}", wait=True)
    if batch.needs_empty_cache is not None and cache is not None and cache.get_seq_length():
        refuse(batch.needs_empty_cache, f"{reason}. {UNPACK}", wait=True)
    inputs = {name: value for name, value in inputs.items() if name not in BOUNDARIES}
    return inputs if batch.mask is None else inputs | {"attention_mask": batch.mask}


def _get_rope_index(model: Any, get_rope_index: Forward, /, *args: Any, **kwargs: Any) -> Any:
    call = thread.call
    is_own = call is not None and call.model is model and not call.on_default and pictures.has_pictures(call.inputs)
    return pictures.rope_index(call.batch if call is not None and is_own else None, get_rope_index, *args, **kwargs)


def _post_init(model: Any, post_init: Forward, /, *args: Any, **kwargs: Any) -> None:
    post_init(*args, **kwargs)
    prepare_layers(model)


def prepare_layers(model: Any) -> None:
    """Once a model has its layers: let those that loop over pictures, mix tokens or select keys find packattn."""
    if not has_parts(model):
        towers.install(model)
    if not is_backbone(model) or not (shipped := shipped_classes(type(model))):
        return
    module = sys.modules[shipped[0].__module__]
    if families.is_hybrid(model.config):
        hybrids.install(model, module)
    if families.key_budget(model.config) is not None:
        selected_keys.install(model, module, skips_selection)


def _compile(model: Any, compile: Forward, /, *args: Any, **kwargs: Any) -> None:
    backend = None if args or not any(map(is_backbone, model.modules())) else chosen_backend(model)
    if backend == AUTO or (backend and _is_trls(vars(model).get("forward"))):
        compile_backbones(model, **{"fullgraph": False} | kwargs)
    else:
        compile(*args, **kwargs)
        if backend:
            _compiled_whole[model] = kwargs


def forward_replaced(model: Any, forward: Any) -> None:
    """TRL's trainers bring a head that Dynamo cannot trace. A model that was compiled whole compiles its backbone."""
    if model in _compiled_whole and _is_trls(forward):
        forget_compiled_call(model)
        compile_backbones(model, **{"fullgraph": False} | _compiled_whole.pop(model))


def _is_trls(forward: Any) -> bool:
    return any(allow_list.home(part).startswith("trl.") for part in allow_list.parts(forward))


def _enable_checkpointing(model: Any, enable: Forward, /, *args: Any, **kwargs: Any) -> None:
    """A selective policy that saves SDPA's output, as TRL's does, saves packattn's too."""

    def extended(options: Any) -> Any:
        contexts: Any = options.get("context_fn") if isinstance(options, dict) else None
        if getattr(contexts, "func", None) is not create_selective_checkpoint_contexts or not contexts.args:
            return options
        policy, *rest = contexts.args
        if callable(policy):
            policy = functools.partial(_save_like_sdpa, policy)
        elif SDPA in policy:
            policy = [*policy, ATTEND]
        return options | {"context_fn": functools.partial(contexts.func, policy, *rest, **contexts.keywords)}

    enable(*map(extended, args), **{name: extended(value) for name, value in kwargs.items()})


def _save_like_sdpa(policy: Forward, context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    choice = policy(context, op, *args, **kwargs)
    if op is ATTEND and choice in (False, CheckpointPolicy.PREFER_RECOMPUTE):
        return policy(context, SDPA, *args[:3])
    return choice


def _enable_input_require_grads(model: Any, enable: Forward, /) -> None:
    # GRPO turns checkpointing on again at each step, and each further hook would make the compiler start anew.
    if not compat.has_gradient_hooks(model):
        enable()
    compat.replace_gradient_hooks(model, require_gradient)


def require_gradient(module: Any, args: Any, output: Tensor) -> Tensor:
    """Checkpointing and PEFT make the embeddings require a gradient, in a way that Dynamo cannot trace."""
    if not torch.compiler.is_compiling():
        return output.requires_grad_()
    if output.requires_grad or not torch.is_grad_enabled():
        return output
    return output + _ZEROS[_make_zero(output.device)]


@torch.compiler.assume_constant_result
def _make_zero(device: torch.device) -> str:
    """A graph cannot make a leaf. One on another device would make each backward wait, to copy its gradient."""
    if str(device) not in _ZEROS:
        _ZEROS[str(device)] = torch.zeros((), device=device, requires_grad=True)
    return str(device)


_ZEROS: dict[str, Tensor] = {}
# Of two names, the first that a release of transformers has.
OVERRIDES = {
    "activation_checkpointing_enable gradient_checkpointing_enable": _enable_checkpointing,
    "compile": _compile,
    "create_masks_for_generate": _masks_for_generate,
    "enable_input_require_grads": _enable_input_require_grads,
    "generate": _generate,
    "get_rope_index": _get_rope_index,
    "init_continuous_batching": _init_continuous_batching,
    "post_init": _post_init,
}
