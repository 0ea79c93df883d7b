"""Launches a compiled kernel directly. Triton's own launch inspects each argument, which outlasts a small pack."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from packattn.triton_kernels.compat import is_tested_triton


class CachedKernel:
    """A kernel whose compiled form depends on a key that the caller supplies, and on nothing else in its arguments."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.compiled: dict[tuple[int, Hashable], Any] = {}

    def launch(
        self,
        device: int,
        key: Hashable,
        programs: int,
        tensors: tuple[Tensor | None, ...],
        others: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        """Launch on the current stream of `device`, which must be current. The kernel takes `tensors`, then `others`.

        `key` must tell apart the tensors' dtypes, which of them are None, and every constexpr in `others`.
        """
        compiled = self.compiled.get((device, key))
        if compiled is None:
            compiled = self.kernel[(programs,)](*tensors, *others, **options)
            if is_tested_triton():
                self.compiled[device, key] = compiled
            return
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = driver.active.get_current_stream(device)
        compiled.run(
            programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *addresses, *others
        )


def cached_kernel(
    jit: Callable[..., Any], unaligned: Iterable[str] = (), **options: Any
) -> Callable[[Any], CachedKernel]:
    """A decorator in place of `jit`, which is Triton's or Gluon's.

    Integers must be annotated with their type. Tensors must start on 16 bytes, unless they are named in `unaligned`.
    """

    def decorate(function: Any) -> CachedKernel:
        parameters = inspect.signature(function).parameters.values()
        integers = [parameter.name for parameter in parameters if isinstance(parameter.annotation, tl.dtype)]
        return CachedKernel(jit(function, do_not_specialize=[*integers, *unaligned], **options))

    return decorate
