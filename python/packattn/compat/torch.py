"""torch's private names, but for DTensor's."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.autograd import forward_ad

from packattn.compat import find

assert_async = find("torch:_assert_async", "a check of values on the device")
is_profiling = find("torch.autograd:_profiler_enabled", "the eager backward", lambda: True)
any_requires_grad = find("torch._C:_any_requires_grad", "skipping autograd for constants", lambda *values: True)


def in_forward_mode() -> bool:
    """Whether a tensor may have a tangent."""
    return getattr(forward_ad, "_current_level", 0) >= 0


# The attribute that counts in-place writes to a tensor. Where it is missing, csrc/python/seal.h counts none.
WRITES = "_version"


# Plain calls


def _bits(*keys: DispatchKey) -> int:
    return functools.reduce(operator.or_, map(DispatchKeySet, keys)).raw_repr()


AUTOGRAD_BITS = _bits(DispatchKey.AutogradFunctionality)
# An ordinary tensor also has the last three keys, for which packattn's ops have no kernel.
_PLAIN_BITS = AUTOGRAD_BITS | _bits(
    DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.ADInplaceOrView, DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA
)
_count_modes = find("torch._C:_len_torch_dispatch_stack", "the eager backward", lambda: 1)
_keys_of = find("torch._C:_dispatch_keys", "the eager backward", lambda tensor: DispatchKeySet(DispatchKey.Python))


def is_plain(keys: int) -> bool:
    """Whether a call has only autograd and a device ahead: no mode, subclass, fake tensor, tracer or transform.

    `keys` is the `raw_repr()` of its dispatch keys.
    """
    return keys | _PLAIN_BITS == _PLAIN_BITS


def is_plain_tensor(tensor: Tensor) -> bool:
    """As `is_plain`, for code that the dispatcher has not called."""
    return not torch.compiler.is_compiling() and not _count_modes() and is_plain(_keys_of(tensor).raw_repr())


# Autograd inside an op

_BelowAutograd = find("torch._C:_AutoDispatchBelowAutograd", "a call under the compiler, a mode or a subclass")
_keys_below = find("torch._C:_dispatch_keyset_full_after", "a call under the compiler, a mode or a subclass")
_is_transforming = find("torch._C:_are_functorch_transforms_active", "torch.func", lambda: False)
_OneLevel = find("torch.autograd.function:_SingleLevelFunction", "torch.func")
_allow_functions = find("torch._functorch.utils:enable_single_level_autograd_function", "torch.func")
_set_forward_mode = find("torch.autograd.forward_ad:_set_fwd_grad_enabled", "torch.func")


def below_autograd(op: Any, keyset: DispatchKeySet) -> Callable[[tuple[Any, ...]], Any]:
    """A function that hands an op's arguments on from its autograd kernel to whatever comes next."""
    # The lowest of autograd's keys. A sparse tensor has it, and so does a None that stands for a tensor.
    keyset &= _keys_below(DispatchKey.AutogradOther)
    grad_enabled = torch.is_grad_enabled()

    def run(arguments: tuple[Any, ...]) -> Any:
        with _BelowAutograd():
            if not _is_transforming():
                return op.redispatch(keyset, *arguments)
            # An autograd function's forward turns both modes off, and torch.func's outer transforms need them on.
            with torch.set_grad_enabled(grad_enabled), _set_forward_mode(True):
                return op.redispatch(keyset, *arguments)

    return run


def applier(name: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd function with this name and these methods, for an op's autograd kernel.

    The public one is for calls from outside the dispatcher, and would start torch.func's transforms a second time.
    """
    members = {each: staticmethod(method) for each, method in methods.items()}
    apply = super(torch.autograd.Function, type(name, (torch.autograd.Function,), members)).apply  # type: ignore[misc]
    one_level: Any = type(name, (_OneLevel,), members) if isinstance(_OneLevel, type) else None

    def apply_in_kernel(*inputs: Any) -> Any:
        if not _is_transforming():
            return apply(*inputs)
        with _allow_functions():
            return one_level.apply(*inputs) if one_level else _OneLevel()

    return apply_in_kernel


def pre_hook_keywords(module: torch.nn.Module) -> list[str]:
    """The keywords that have been bound into a module's forward pre-hooks, which is how PEFT passes them."""
    hooks = getattr(module, "_forward_pre_hooks", None)
    return [name for hook in hooks.values() for name in getattr(hook, "keywords", ())] if hooks else []


# Dynamo


def forget_compiled_call(module: torch.nn.Module) -> None:
    """Undo `module.compile()`."""
    module._compiled_call_impl = None


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo from compiling a function that runs eagerly, and all that it calls.

    Dynamo compiles whatever Python runs beneath a frame that it gave up on, and would free tensors whose addresses are
    still in use. The public way to prevent that imports the compiler and slows every call.
    """
    try:
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    return function
