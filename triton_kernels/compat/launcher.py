"""Launches a compiled kernel from the compiled module. Triton's own launch outlasts a small pack's kernels."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from packattn import _C
from packattn.core.replay import step
from packattn.triton_kernels.compat import is_tested_triton

Grid = int | tuple[int, ...]


class TensorMap(NamedTuple):
    """A kernel's argument that becomes Gluon's `TensorDescriptor`. csrc/python/launcher.h reads it by position."""

    memory: Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    layout: Any


class MapFormat(NamedTuple):
    """What a compiled kernel fixes of a tensor map, in the driver's numbers."""

    data_type: int
    swizzle: int
    box: list[int]


class Compiled(NamedTuple):
    """What csrc/python/launcher.h needs to launch one compiled form."""

    function: int
    threads: int
    shared_bytes: int
    passed: list[bool]
    """For each argument, with tuples flattened: whether it is passed at run time."""
    maps: list[MapFormat]
    owner: Any
    """Keeps the function loaded."""


class CachedKernel:
    """A decorator for a jitted kernel. Triton launches each compiled form once, and the compiled module after that."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        parameters = inspect.signature(kernel.fn).parameters.values()
        constexprs = [parameter.annotation is tl.constexpr for parameter in parameters]
        self._launch = _C.launcher(self._launch_by_triton, constexprs, TensorMap)

    def launch(self, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Launch on the current stream of the tensors' GPU. `arguments` may nest, and `options` are Triton's."""
        step(self._launch, grid, arguments, options)

    def _launch_by_triton(
        self, device: int, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Compiled | None:
        with torch.cuda.device(device):
            compiled = self.kernel[grid if isinstance(grid, tuple) else (grid,)](
                *map(_for_triton, arguments), **options
            )
        return _describe(compiled) if device >= 0 and is_tested_triton() else None


def cached_kernel(
    jit: Callable[..., Any], unaligned: Iterable[str] = (), **options: Any
) -> Callable[[Any], CachedKernel]:
    """A decorator in place of `jit`, which is Triton's or Gluon's.

    The kernel is specialised neither on the integers that are annotated with their type, nor on whether the tensors
    named in `unaligned` start on 16 bytes.
    """

    def decorate(function: Any) -> CachedKernel:
        parameters = inspect.signature(function).parameters.values()
        integers = [parameter.name for parameter in parameters if isinstance(parameter.annotation, tl.dtype)]
        return CachedKernel(jit(function, do_not_specialize=[*integers, *unaligned], **options))

    return decorate


def _for_triton(argument: Any) -> Any:
    if not isinstance(argument, TensorMap):
        return argument
    from packattn.triton_kernels.compat.gluon import TensorDescriptor

    memory, shape, strides, box, layout = argument
    return TensorDescriptor(memory, list(shape), list(strides), list(box), layout)


def _flatten(kinds: Iterable[Any]) -> Iterator[str]:
    for kind in kinds:
        yield from _flatten(kind) if isinstance(kind, tuple) else [kind]


def _describe(compiled: Any) -> Compiled | None:
    """None if the kernel needs more than a plain launch, as it does under Triton's profiler or sanitizers."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    metadata = compiled.metadata
    needs_scratch = metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode
    if needs_scratch or metadata.num_ctas > 1 or metadata.launch_cooperative_grid or metadata.launch_pdl:
        return None
    kinds = list(_flatten(compiled.src.signature.values()))
    if {"fp16", "bf16", "fp64"} & set(kinds):  # The compiled module passes every float as float32.
        return None
    maps = [
        MapFormat(TMA_DTYPE_DEVICE_TO_HOST[each["elem_type"]], each["swizzle"], list(each["block_size"]))
        for each in metadata.tensordesc_meta or ()
    ]
    passed = [kind != "constexpr" for kind in kinds]
    return Compiled(compiled.function, 32 * metadata.num_warps, metadata.shared, passed, maps, compiled)
