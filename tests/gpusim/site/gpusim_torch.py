"""Runs torch's own CUDA operators on the CPU, in their place in a stream. It is imported as soon as torch has been."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gpusim_streams as streams
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import gpusim  # noqa: F401  (tells the library how to find PTX)

# These only make or re-describe memory, so torch's own CUDA code serves.
_NO_KERNEL = {
    "empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "set_", "resize_", "record_stream", "is_set_to", "_efficientzerotensor", "is_pinned", "_pin_memory",
}  # fmt: skip
# These have no CUDA kernel of their own, and would fall through to a wrong or a CUDA-only one.
_ALSO_ON_HOST = {"copy_", "convolution", "convolution_backward"}
# These wait for the device on real hardware, which torch.cuda.set_sync_debug_mode reports.
_SYNCHRONISING = {
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "unique_dim",
    "bincount",
}  # fmt: skip

_CPU, _META = torch.device("cpu"), torch.device("meta")
_keep_alive: list[Any] = []


def _host_view(tensor: Tensor) -> Tensor:
    """The same memory. A view of a GPU's does not keep it alive."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    if storage.nbytes() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _indexes(name: str) -> bool:
    return name == "index" or name.startswith("_index_put")


def _synchronises(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "copy_":
        return args[0].is_cuda != args[1].is_cuda and args[0].numel() > 0 and not (args[2:] and args[2])
    if _indexes(name):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _SYNCHRONISING


def _devices_of(op: Any, name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> list[torch.device]:
    """The GPUs that take part. Only a copy has two."""
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda))
    on_host = not _indexes(name) and any(not tensor.is_cuda and tensor.dim() > 0 for tensor in tensors)
    if name != "copy_" and (on_host or len(devices) > 1):
        found = " and ".join(map(str, devices + [_CPU] * on_host))
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}, but found {found}")
    return devices or [torch.empty(0, device=kwargs.get("device") or "cuda").device]


def _next_seed(generator: torch.Generator) -> int:
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


def _seeded(op: Any, generator: torch.Generator, each_time: bool) -> Callable[..., Any]:
    """A random op follows a CUDA generator, and leaves the CPU's alone. In a graph it draws anew for each replay."""
    seed = None if each_time else _next_seed(generator)

    def run(*args: Any, **kwargs: Any) -> Any:
        saved = torch.get_rng_state()
        torch.default_generator.manual_seed(_next_seed(generator) if seed is None else seed)
        try:
            return op(*args, **kwargs)
        finally:
            torch.set_rng_state(saved)

    return run


class _Call:
    """An op's arguments, flattened."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.unsized = {id(out) for out in kwargs.values() if isinstance(out, Tensor) and out.numel() == 0}

    def on(self, device: torch.device, view: Callable[[Tensor], Tensor]) -> list[Any]:
        """The leaves for the same op on another device."""

        def translate(value: Any) -> Any:
            if isinstance(value, Tensor):
                return torch.empty(0, dtype=value.dtype, device=device) if id(value) in self.unsized else view(value)
            if isinstance(value, torch.device):
                return device
            return None if isinstance(value, torch.Generator) else value

        return list(map(translate, self.leaves))

    def apply(self, function: Callable[..., Any], stand_ins: list[Any], home: torch.device) -> Any:
        """Call it on stand-ins, and put its results on the GPU. One that it wrote in place is the caller's own."""
        originals = dict(zip(map(id, stand_ins), self.leaves, strict=True))

        def place(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            result = originals.get(id(value))
            if result is not None and result.shape == value.shape:
                return result
            result = torch.empty_like(value, device=home) if result is None else result.resize_(value.shape)
            if not value.is_meta:
                _host_view(result).copy_(value)
            return result

        args, kwargs = tree_unflatten(stand_ins, self.structure)
        return tree_map(place, function(*args, **kwargs))


def _run_later(op: Any, run: Callable[..., Any], call: _Call, home: torch.device) -> Any:
    """Allocate the results from the op's shapes alone, and leave the work to the stream."""

    def as_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    def for_later(tensor: Tensor) -> Tensor:
        return _host_view(tensor) if tensor.is_cuda or tensor.is_pinned() else tensor.clone()

    # An assertion has no result, and may have no function for shapes.
    results = call.apply(op, call.on(_META, as_meta), home) if op._schema.returns else None
    written = [each if isinstance(each, Tensor) else None for each in tree_leaves(results)]
    places = [each if each is None else for_later(each) for each in written]
    args, kwargs = tree_unflatten(call.on(_CPU, for_later), call.structure)

    def work() -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), torch._C._DisableTorchDispatch():
            for place, value in zip(places, tree_leaves(run(*args, **kwargs)), strict=True):
                if place is not None and value is not None and place.data_ptr() != value.data_ptr():
                    place.copy_(value)

    streams.submit(home, str(op), work, [*call.tensors, *(each for each in written if each is not None)])
    return results


def _run(op: Any, name: str, is_random: bool, *args: Any, **kwargs: Any) -> Any:
    call = _Call(args, kwargs)
    devices = _devices_of(op, name, call.tensors, kwargs)
    # torch has unwrapped such a number, and will not wrap it again.
    if name.startswith(("bitwise_", "remainder", "fmod")) and isinstance(args[-1], int | float):
        op = getattr(op.overloadpacket, "Scalar_out" if "out" in kwargs else "Scalar")
    home, run = devices[0], op
    if _synchronises(name, args, kwargs):
        torch.cuda.current_stream(home).synchronize()
    is_later = streams.any_deferring() and _must_defer(name, call.tensors, devices)
    if is_random:
        own = (leaf for leaf in call.leaves if isinstance(leaf, torch.Generator))
        generator = next(own, None) or torch.cuda.default_generators[home.index]
        run = _seeded(op, generator, each_time=is_later and streams.is_capturing(home))
    return _run_later(op, run, call, home) if is_later else call.apply(run, call.on(_CPU, _host_view), home)


def _must_defer(name: str, tensors: list[Tensor], devices: list[torch.device]) -> bool:
    """Pageable memory is read or written before the call returns, and so is another GPU's here."""
    moved = tensors if name == "copy_" else [tensor for tensor in tensors if tensor.dim() > 0]
    if len(devices) > 1 or any(not tensor.is_cuda and not tensor.is_pinned() for tensor in moved):
        for device in devices:
            streams.finish(device)
        return False
    return streams.defers(devices[0])


def _register_operators() -> None:
    library = torch.library.Library("aten", "IMPL")
    _keep_alive.append(library)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or name in _NO_KERNEL or not (name in _ALSO_ON_HOST or has_kernel(qualified, "CUDA")):
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default", None)
        if op is not None and not (name in _ALSO_ON_HOST and overload):
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            library.impl(full_name, functools.partial(_run, op, name, is_random), "CUDA")
    # Its fused backward has no CPU kernel.
    library.impl("_fused_rms_norm", torch.ops.aten._fused_rms_norm.default.decompose, "AutogradCUDA")


def _count_uncached_memory() -> None:
    """Torch keeps no memory statistics when its cache is off."""
    find = ctypes.CDLL("libcuda.so.1").gpusim_bytes_in_use
    find.restype = ctypes.POINTER(ctypes.c_uint64)
    in_use, own_stats, own_reset = find(), torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats

    def memory_stats(device: int) -> dict[str, Any]:
        stats = own_stats(device)
        for key in () if streams.is_caching() else ("allocated_bytes", "reserved_bytes"):
            stats[key]["all"].update(current=in_use[0], peak=in_use[1])
        return stats

    def reset_peak(device: int) -> None:
        in_use[1] = in_use[0]
        if streams.is_caching():
            own_reset(device)

    torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats = memory_stats, reset_peak


def attach(module: ModuleType) -> None:
    if module.version.cuda is None:
        raise ImportError("gpusim needs a CUDA 13 build of torch, not a CPU-only one")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _register_operators()
    streams.attach()
    _count_uncached_memory()
    # SDPA's plain kernel goes first. The fused ones stay on, since a script that turns them off means something by it.
    os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    math = int(torch._C._SDPBackend.MATH)
    torch._C._set_sdp_priority_order(sorted(torch._C._get_sdp_priority_order(), key=lambda each: each != math))
    torch.backends.cudnn.enabled = False
