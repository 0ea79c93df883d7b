"""Gluon's private names, and those that differ between its releases. Import this only if `is_tested_triton()`."""

from typing import Any

from triton._C.libtriton import ir
from triton.backends.nvidia.compiler import CUDAOptions
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor  # noqa: F401


def _renamed(owner: Any, name: str, former: str) -> Any:
    return getattr(owner, name if hasattr(owner, name) else former)


barrier = _renamed(gl, "barrier", "thread_barrier")
reinterpret = _renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
copy_from_global = _renamed(async_copy, "async_load", "async_copy_global_to_shared")
load_from_global = _renamed(tma, "async_load", "async_copy_global_to_shared")
store_to_global = _renamed(tma, "async_store", "async_copy_shared_to_global")

# Otherwise Triton 3.9 computes all of a step's wgmma descriptors at once, and they spill.
SCHEDULING = {"sched4reg": True} if hasattr(CUDAOptions, "sched4reg") else {}


@builtin
def add_to_global(descriptor: Any, at: Any, source: Any, _semantic: Any = None) -> None:
    """TMA's reduce-add, which Gluon 3.6 builds but does not export."""
    coordinates = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, source.handle
    )
