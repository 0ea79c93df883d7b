"""What differs between the releases of Gluon that the kernel has been tested with."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin

barrier = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier


@builtin
def add_to_global(descriptor: Any, at: Any, source: Any, _semantic: Any = None) -> None:
    """TMA's reduce-add, which Gluon 3.6 builds but does not export."""
    coordinates = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, source.handle
    )
