"""What the GPU kernels need of the machine: a Triton that can start, and a driver that runs this build's CUDA."""

import ctypes
import subprocess

import torch

from packattn import _C


def start_triton() -> None:
    try:
        import triton
    except ImportError as error:
        release = torch.__version__.partition("+")[0]
        raise ImportError(
            f"packattn needs Triton for GPU tensors: `pip install torch=={release}` adds the one that this torch needs"
        ) from error
    try:
        if torch.cuda.is_available():
            triton.runtime.driver.active  # noqa: B018  (the first use compiles Triton's launcher)
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            "packattn needs a C compiler and Python's headers for GPU tensors, because Triton compiles its launcher: "
            "`apt install gcc python3-dev` or `dnf install gcc python3-devel`, or name a compiler in CC"
        ) from error


def driver_version() -> int:
    """The newest CUDA that the driver supports: 13000 for 13.0."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def why_not_cuda(capability: tuple[int, int]) -> str:
    """Why this build's CUDA kernels cannot run on a GPU, or nothing if they can."""
    if not hasattr(_C, "cuda_forward"):
        return "this build has no CUDA"
    # Machine code runs on any driver of its major release. Cards after Hopper have none, and the driver compiles PTX.
    needed = _C.cuda_version if capability > (9, 0) else _C.cuda_version // 1000 * 1000
    if (driver := driver_version()) >= needed:
        return ""
    return f"this build needs a driver for CUDA {dotted(needed)}, and this one is for {dotted(driver)}"


def dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
