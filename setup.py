"""Finds a CUDA compiler and hands the build to CMakeLists.txt."""

import ctypes
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NVCC_WHEELS = [f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")]
WANTS_CUDA = os.environ.get("PACKATTN_CUDA", "1") != "0"


def system_nvcc() -> str | None:
    folders = [str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")), os.environ.get("PATH", "")]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def wheel_nvcc() -> str | None:
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    return shutil.which("nvcc", path=os.pathsep.join(str(Path(root, "cu13", "bin")) for root in roots))


def driver_runs_cuda_13() -> bool:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return version.value >= 13000


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        options = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        if WANTS_CUDA and (nvcc := system_nvcc() or wheel_nvcc()):
            options["CMAKE_CUDA_COMPILER"] = nvcc
            # The wheels keep their libraries in lib, and nvcc looks in lib64.
            options["CMAKE_CUDA_FLAGS"] = f"-L{Path(nvcc).parents[1] / 'lib'}"
        flags = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh, because an earlier build's cache names a ninja that pip has deleted since.
        self.spawn(["cmake", "--fresh", "-G", "Ninja", "-S", ".", "-B", self.build_temp, *flags])
        self.spawn(["cmake", "--build", self.build_temp])


setup(
    ext_modules=[Extension("packattn._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=NVCC_WHEELS if WANTS_CUDA and not system_nvcc() and driver_runs_cuda_13() else [],
)
