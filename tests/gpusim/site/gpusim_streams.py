"""Puts Python's work into the streams of src/streams.cpp, which may hold it or capture it."""

import ctypes
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

_lib = ctypes.CDLL("libcuda.so.1")
_lib.gpusim_deferring.restype = ctypes.POINTER(ctypes.c_int)
_lib.gpusim_defers.restype = _lib.gpusim_is_allocated.restype = ctypes.c_bool
_lib.cudaGetErrorString.restype = ctypes.c_char_p
_deferring = _lib.gpusim_deferring()

# Each piece of work, with whether a graph has it and so may run it again.
_works: dict[int, tuple[Callable[[], None], bool]] = {}
_numbers = itertools.count()
_failure = ctypes.create_string_buffer(900)
_caching = True


def is_caching() -> bool:
    return _caching


def set_caching(on: bool) -> None:
    global _caching
    _caching = on
    torch._C._cuda_cudaCachingAllocator_enable(on)


def _take_over_caching() -> None:
    """Torch reads this variable once and for good. So it does that with the variable hidden, and gets a switch."""
    name = "PYTORCH_NO_CUDA_MEMORY_CACHING"
    if (value := os.environ.pop(name, None)) is not None:
        torch._C._cuda_cudaCachingAllocator_raw_delete(0)
        os.environ[name] = value
    set_caching(value != "1")


def any_deferring() -> bool:
    """Whether any stream captures or is held. This is quick."""
    return bool(_deferring[0])


def _stream(device: torch.device) -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)


def _call(device: torch.device, function: Any, *arguments: Any) -> None:
    with torch.cuda.device(device):
        if status := function(_stream(device), *arguments):
            _lib.cudaGetLastError()
            raise RuntimeError(f"CUDA error: {_lib.cudaGetErrorString(status).decode()}")


def defers(device: torch.device) -> bool:
    """Whether work for the device's current stream has to be submitted, and cannot simply be done."""
    with torch.cuda.device(device):
        return _lib.gpusim_defers(_stream(device))


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def finish(device: torch.device) -> None:
    """Wait for the current stream, out of sight of `set_sync_debug_mode`."""
    _call(device, _lib.cudaStreamSynchronize)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def _run(number: int) -> int | None:
    work, is_kept = _works[number]
    if not is_kept:
        del _works[number]
    try:
        work()
    except Exception as error:
        _failure.value = str(error).encode()[: len(_failure) - 1]
        return ctypes.addressof(_failure)
    return None


def submit(device: torch.device, what: str, work: Callable[[], None], tensors: list[torch.Tensor]) -> None:
    """The work uses these tensors' memory, but does not keep a GPU's alive."""
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors if tensor.is_cuda and tensor.numel()]

    def checked() -> None:
        if not all(map(_lib.gpusim_is_allocated, addresses)):
            raise RuntimeError(f"{what} uses memory that has been freed")
        work()

    number = next(_numbers)
    _works[number] = checked, is_capturing(device)
    _call(device, _lib.gpusim_submit, what.encode(), _run, ctypes.c_size_t(number))


def attach() -> None:
    """`torch.cuda._sleep` holds the current stream. A graph needs torch's cache, for its own pool of memory."""

    def sleep(cycles: int) -> None:
        _lib.gpusim_hold(_stream(torch.device("cuda")))

    def capture_begin(*args: Any, **kwargs: Any) -> None:
        if not _caching:
            raise RuntimeError("gpusim: a CUDA graph needs `with gpusim.caching_allocator():` or GPUSIM_CACHING=1")
        begin(*args, **kwargs)

    _take_over_caching()
    begin = torch.cuda.CUDAGraph.capture_begin
    torch._C._cuda_sleep, torch.cuda.CUDAGraph.capture_begin = sleep, capture_begin
