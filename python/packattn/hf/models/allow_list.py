"""The allow-list: which classes, forwards and hooks are known to act on each token alone.

Code is known by the module that defines it, which `functools.wraps` cannot disguise, and a subclass is not known.
"""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakSet

from torch import nn

Vouched = TypeVar("Vouched")


def _modules(prefix: str, names: str) -> tuple[str, ...]:
    """Each ends in a dot, and so matches itself and what lies beneath it."""
    return tuple(f"{prefix}{name}." for name in names.split())


DROPOUTS = (nn.Dropout, nn.AlphaDropout)
TORCH_LAYERS = {
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Identity, *DROPOUTS),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict),
    *(nn.CELU, nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU, nn.Mish, nn.ReLU, nn.ReLU6),
    *(nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Tanh),
}
# Left out: adaption prompts, Poly, X-LoRA and ShadowPEFT work row by row, and Lily averages its router over the batch.
PEFT_METHODS = """
    _buffer_dict adalora adamss beft boft c3a deft delora fourierft frod glora gralora hira hra ia3 ln_tuning loha lokr
    lora lycoris_utils miss oft osf paca peanut psoft pvera randlora road shira supertuning tinylora trainable_tokens
    tuners_utils unilora vblora vera waveft
"""
# Left out: activated LoRA searches each row, and VeLoRA's backward averages the batch's activations.
LORA_VARIANTS = ("Arrow", "BdLora", "Dora", "Kasa", "MiCA", "Monteclora", "QALora")
# Where the other known classes are defined. A backbone's own modelling module comes beside these.
LAYERS = (
    *_modules("transformers.", "activations integrations modeling_layers modeling_rope_utils pytorch_utils"),
    *_modules("liger_kernel.transformers.", "geglu layer_norm mlp moe relu_squared rms_norm swiglu tiled_mlp"),
    *_modules("peft.tuners.", PEFT_METHODS),
    *_modules("", "peft.utils.other bitsandbytes.nn torchao kernels deepspeed.module_inject.layers"),
    *_modules("torch.", "_dynamo.eval_frame distributed.algorithms._checkpoint distributed.fsdp"),
)
# What hands a call's tensors on unchanged, or only moves, casts, shards or records them.
PLUMBING = (
    *_modules("torch.", "_dynamo _compile amp distributed nn.parallel.distributed utils._contextlib"),
    *_modules("transformers.", "distributed integrations modeling_layers utils"),
    *_modules("", "accelerate.hooks accelerate.utils.operations contextlib deepspeed kernels packattn"),
)
HOOKS = (
    *PLUMBING,
    # Their only hooks make the embeddings require a gradient, or cast them.
    *_modules("", "transformers.modeling_utils peft.mixed_model peft.peft_model peft.utils.other"),
    *_modules("trl.", "models.activation_offloading trainer.grpo_trainer"),
    *_modules("torch.", "nn.utils.prune nn.utils.weight_norm utils.module_tracker"),
)
NOISY_HOOKS = _modules("", "transformers.integrations.neftune")
# Whose functions a modelling module may hold.
LIBRARIES = (
    *_modules("", "causal_conv1d einops fla flash_attn huggingface_hub kernels liger_kernel mamba_ssm packattn torch"),
    *_modules("", "accelerate transformers typing_extensions " + " ".join(sys.stdlib_module_names)),
)
# The forwards of a whole model that compute its loss from its labels, as transformers' own do.
HEADS = (*PLUMBING, *_modules("", "transformers liger_kernel.transformers.model trl.models.utils trl.trainer.utils"))

_vouched: WeakSet[Any] = WeakSet()


def tokenwise(code: Vouched) -> Vouched:
    """Vouch that a module class, a `forward` or a hook acts on each token alone, so that `packattn_auto` may pack.

    It may then be given a batch's tokens as one `[1, N, ...]` row, in any order. A class is vouched for with all the
    layers that it holds, but not with its subclasses. `check_model(model, batch=batch)` tests the claim.

    Example:
        >>> @tokenwise
        ... class Scale(nn.Module):
        ...     def forward(self, hidden):
        ...         return 2 * hidden
    """
    if isinstance(code, nn.Module) or not callable(code):
        hint = f". Pass type(module), which is {type(code).__name__}" if isinstance(code, nn.Module) else ""
        raise TypeError(f"packattn: tokenwise takes a module class or a function, got a {type(code).__name__}{hint}")
    _vouched.add(code.__func__ if isinstance(code, MethodType) else code)
    return code


def is_vouched(code: Any) -> bool:
    return any(each is code or each is type(code) for each in _vouched)


def is_within(module: str, known: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(known)


def home(code: Any) -> str:
    """The module whose text holds this function, or this object's class."""
    return code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else type(code).__module__


def parts(code: Any) -> Iterator[Any]:
    """The functions and objects that run when this is called, as far as methods, partials and `wraps` show them."""
    while code is not None:
        if isinstance(code, MethodType):
            code = code.__func__
            continue
        if isinstance(code, functools.partial) and not is_vouched(code):
            for each in (code.func, *code.args, *code.keywords.values()):
                if each is code.func or isinstance(each, FunctionType | MethodType | functools.partial):
                    yield from parts(each)
        else:
            yield code
        code = getattr(code, "__dict__", {}).get("__wrapped__")


def strangers(code: Any, known: tuple[str, ...]) -> list[Any]:
    """The parts of this code that are not from the known modules."""
    return [part for part in parts(code) if not is_within(home(part), known)]


def is_known_head(forward: Any) -> bool:
    return not strangers(forward, HEADS)
