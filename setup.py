"""Finds a CUDA compiler and hands the build to CMakeLists.txt. docs/install.md gives the rules."""

import ctypes
import functools
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

NVCC_PROBE = Path(__file__).with_name("cmake") / "probe.cu"
NVCC_HOST = shutil.which(os.environ.get("CUDAHOSTCXX") or os.environ.get("CXX", "")) or "c++"


def cuda_setting() -> str:
    setting = os.environ.get("PACKATTN_CUDA", "")
    if setting not in ("", "0", "1"):
        sys.exit(f"packattn: PACKATTN_CUDA must be 0, 1 or unset, and is {setting!r}")
    return setting


@functools.cache
def usable_nvcc(*folders: str) -> str | None:
    """The first nvcc that is new enough and accepts the host's compiler and C library."""
    for nvcc in filter(None, (shutil.which("nvcc", path=folder) for folder in folders)):
        with tempfile.TemporaryDirectory() as scratch:
            probe = [nvcc, f"-ccbin={NVCC_HOST}", "-std=c++20", "-c", str(NVCC_PROBE), "-odir", scratch]
            result = subprocess.run(probe, capture_output=True, text=True)
        if result.returncode == 0:
            return nvcc
        print(f"packattn: passing over {nvcc}:\n{result.stderr[:1000]}", file=sys.stderr)
    return None


def system_nvcc() -> str | None:
    return usable_nvcc(os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"), *os.get_exec_path())


def wheel_nvcc() -> str | None:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return usable_nvcc(*(os.path.join(root, "cu13", "bin") for root in roots))


def driver_runs_cuda_13() -> bool:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return version.value >= 13000


def nvcc_wheels() -> list[str]:
    """The oldest nvcc that builds here, since cards after Hopper need a driver as new as the compiler."""
    _, glibc = platform.libc_ver()
    # glibc 2.42 declares rsqrt, in conflict with the headers of CUDA 13.0 and 13.1.
    release = "13.2" if [int(part) for part in glibc.split(".")[:2] if part] >= [2, 42] else "13.0"
    return [f"nvidia-{name}=={release}.*" for name in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")]


def build_requirements() -> list[str]:
    setting = cuda_setting()
    wanted = setting == "1" if setting else driver_runs_cuda_13()
    return nvcc_wheels() if wanted and not system_nvcc() else []


def cuda_options() -> dict[str, str]:
    if cuda_setting() != "0" and (nvcc := system_nvcc() or wheel_nvcc()):
        # The wheels keep their libraries in lib, and nvcc looks in lib64.
        link = f'-L"{Path(nvcc).parents[1] / "lib"}"'
        return {"CMAKE_CUDA_COMPILER": nvcc, "CMAKE_CUDA_HOST_COMPILER": NVCC_HOST, "CMAKE_CUDA_FLAGS": link}
    if cuda_setting() == "1":
        sys.exit(
            "packattn: PACKATTN_CUDA=1, but no nvcc works here. Install CUDA 12.6 or later and a g++ that it supports, "
            "or unset PACKATTN_CUDA to run the GPU on Triton alone."
        )
    return {}


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        options = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        flags = [f"-D{name}={value}" for name, value in (options | cuda_options()).items()]
        # --fresh, because an earlier build's cache names a ninja that pip has deleted since.
        self.spawn(["cmake", "--fresh", "-G", "Ninja", "-S", ".", "-B", self.build_temp, *flags])
        self.spawn(["cmake", "--build", self.build_temp])


if __name__ == "__main__":
    kernel_packages = [f"packattn.{name}" for name in find_packages(include=["triton_kernels*"])]
    setup(
        packages=find_packages("python") + kernel_packages,
        ext_modules=[Extension("packattn._C", sources=[])],
        cmdclass={"build_ext": CMakeBuild},
        setup_requires=build_requirements(),
    )
