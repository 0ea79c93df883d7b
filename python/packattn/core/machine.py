"""What this machine can run: the CPU's instruction set, Triton, and this build's CUDA kernels."""

import ctypes
import enum
import functools
import subprocess
import warnings

import torch

from packattn import _C

# ROCm's devices are called "cuda" too.
CUDA_IS_NVIDIA = torch.version.hip is None


def kind(device: torch.device) -> str:
    """The device's type, in which "cuda" means NVIDIA's GPUs alone."""
    name = device.type
    return "rocm" if name == "cuda" and not CUDA_IS_NVIDIA else name


class InstructionSet(enum.IntEnum):
    """The builds of the CPU kernels, as csrc/cpu/attention.h numbers them."""

    PORTABLE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3


@functools.cache
def instruction_set(dtype: torch.dtype) -> InstructionSet:
    """The widest build that torch would use itself, so that `ATEN_CPU_CAPABILITY` holds for both."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and dtype == torch.bfloat16 and torch.cpu.get_capabilities()["avx512_bf16"]:
        return InstructionSet.AVX512_BF16
    return InstructionSet.__members__.get(capability, InstructionSet.PORTABLE)


@functools.cache
def start_gpu(device: torch.device) -> None:
    """Say what a GPU lacks. Call this before anything imports Triton's kernels for it."""
    start_triton()
    if (found := architecture(device)) < 75:
        raise RuntimeError(f"packattn needs a GPU of compute capability 7.5 or later, and {device} has {found / 10}")
    if found >= 80 and (reason := why_not_cuda(found)):
        warnings.warn(
            f"packattn: {reason}, so the forward on {device} takes a slower Triton kernel. "
            "docs/install.md says how to build the CUDA kernels",
            stacklevel=2,
        )


def architecture(device: torch.device) -> int:
    """A GPU's compute capability without its dot: 80 for an A100, and 90 for Hopper."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def processors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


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


def why_not_cuda(architecture: int) -> str:
    """Why this build's CUDA kernels cannot run on a GPU, or nothing if they can."""
    if architecture < 80:
        return "the GPU is older than Ampere"
    if not hasattr(_C, "cuda_forward"):
        return "this build has no CUDA kernels"
    # Machine code runs on any driver of its major release. Cards after Hopper have none, and the driver compiles PTX.
    needed = _C.cuda_version if architecture > 90 else _C.cuda_version // 1000 * 1000
    if (driver := driver_version()) >= needed:
        return ""
    return f"this build needs a driver for CUDA {dotted(needed)}, and this one is for {dotted(driver)}"


def dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
