"""Launches the kernels of every call without Triton's inspection of each argument, which outlasts a small pack."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor


class Repeated:
    """A kernel whose compiled form depends on a key that the caller supplies, and on nothing else in its arguments."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.compiled: dict[tuple[int, Hashable], Any] = {}

    @classmethod
    def jit(cls, jit: Callable[..., Any], unaligned: Iterable[str] = (), **options: Any) -> Callable[[Any], "Repeated"]:
        """Integers must be annotated with their type. Tensors must start on 16 bytes, unless named in `unaligned`."""

        def decorate(function: Any) -> Repeated:
            parameters = inspect.signature(function).parameters.values()
            integers = [parameter.name for parameter in parameters if isinstance(parameter.annotation, tl.dtype)]
            return cls(jit(function, do_not_specialize=[*integers, *unaligned], **options))

        return decorate

    def launch(
        self,
        device: int,
        key: Hashable,
        programs: int,
        tensors: tuple[Tensor | None, ...],
        others: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        """Launch on the current stream of the current `device`. The kernel takes `tensors`, then `others`."""
        compiled = self.compiled.get((device, key))
        if compiled is None:
            self.compiled[device, key] = self.kernel[(programs,)](*tensors, *others, **options)
            return
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        stream = torch._C._cuda_getCurrentRawStream(device)
        compiled.run(
            programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *addresses, *others
        )
