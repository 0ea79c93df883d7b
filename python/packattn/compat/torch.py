"""torch's private names, but for DTensor's."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable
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


# Tracing


def is_abstract(tensor: Tensor) -> bool:
    """Whether no code may go by this tensor's values: it has none, or a graph is being recorded for other values."""
    if torch.compiler.is_compiling() or tensor.is_meta or _is_fake(tensor) or _has_proxies():
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_exporting() -> bool:
    """On torch 2.11 the public function is true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_exported_or_transformed(tensor: Tensor) -> bool:
    """Whether anything but `torch.compile` or a CUDA graph is tracing this tensor, or differentiating it forwards."""
    if torch.compiler.is_compiling():
        return is_exporting()
    is_recorded = tensor.is_meta or _is_fake(tensor) or _has_proxies()
    return is_recorded or _is_jit_tracing() or _is_transforming() or in_forward_mode()


def is_onnx_export() -> bool:
    return is_exporting() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_batched(gradient: Tensor) -> bool:
    """Whether this is one gradient for each of several backwards, as under `is_grads_batched`."""
    return _is_transforming() or _is_legacy_batched(gradient)


def is_in_backward() -> bool:
    return _graph_task() != -1


def _has_proxies() -> bool:
    """Whether `make_fx` is recording. Its module takes long to import, and is loaded if so."""
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module is not None and module.get_proxy_mode() is not None


_graph_task = find("torch._C:_current_graph_task_id", "checkpointing a whole model", lambda: -1)
_is_legacy_batched = find("torch._C:_functorch.is_legacy_batchedtensor", "batched gradients", lambda tensor: False)
_is_fake = find("torch._subclasses.fake_tensor:is_fake", "running on fake tensors", lambda tensor: False)
_is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)  # torch 2.16 has no such tracer.


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call this as the backward that is running ends. What it raises, `backward` raises."""
    find("torch.autograd:Variable._execution_engine.queue_callback", "the check of dropped padding")(callback)


# Modules

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_hooks_of = operator.itemgetter(*_HOOKS)


def module_hooks(attributes: dict[str, Any]) -> list[Any]:
    """Every forward and backward hook of a module, from its `vars`."""
    tables = _hooks_of(attributes)
    return [hook for table in tables for hook in table.values()] if any(tables) else []


def output_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that see a module's output, or its gradient."""
    return [hook for name in _HOOKS[1:] for hook in vars(module)[name].values()]


def global_hooks() -> list[Any]:
    return [hook for name in _HOOKS for hook in getattr(torch.nn.modules.module, f"_global{name}").values()]


def has_per_sample_weight(attributes: dict[str, Any]) -> bool:
    """From a module's `vars`: whether `call_for_per_sample_grads` has replaced its weight, as Opacus may."""
    return type(attributes["_parameters"].get("weight")).__name__ == "ExpandedWeight"


def child_modules(attributes: dict[str, Any]) -> Iterable[Any]:
    """From a module's `vars`, several times faster than `children`. Some may be None."""
    return attributes["_modules"].values()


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
