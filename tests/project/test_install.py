"""On a machine that lacks something, packattn works or says what to install. .ci/matrix does real installations."""

import ctypes
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from configs import build, each_config
from oracle import Result, assert_accurate
from packattn import _C, hf
from packattn.__main__ import describe
from packattn.core import machine

ROOT = Path(__file__).parents[2]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


# Building


@pytest.fixture
def setup_on(monkeypatch, tmp_path):
    """The functions of setup.py on a machine with this driver, and an nvcc that works, fails or is missing."""

    def load(setting, nvcc, driver, glibc="2.36"):
        def cuda_library(name):
            if not driver:
                raise OSError(name)
            return SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", driver))

        functions = runpy.run_path(str(ROOT / "setup.py"))
        if nvcc:
            script(tmp_path / "system/bin/nvcc", "true" if nvcc == "works" else "echo too old >&2; exit 1")
        monkeypatch.setenv("PACKATTN_CUDA", setting)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
        monkeypatch.setattr(ctypes, "CDLL", cuda_library)
        monkeypatch.setitem(sys.modules, "nvidia", SimpleNamespace(__spec__=wheels))
        return SimpleNamespace(**functions)

    wheels = SimpleNamespace(submodule_search_locations=[tmp_path / "nvidia"])
    return load


@pytest.mark.parametrize(
    ("setting", "nvcc", "driver", "expected"),
    [
        ("", "works", None, "system"),
        ("", "works", 13000, "system"),
        ("", None, None, None),
        ("", None, 12080, None),
        ("", None, 13000, "nvidia/cu13"),
        ("", "fails", 12080, None),
        ("", "fails", 13020, "nvidia/cu13"),
        ("0", "works", 13000, None),
        ("0", None, 13000, None),
        ("1", None, None, "nvidia/cu13"),
    ],
)
def test_which_nvcc_builds(setup_on, tmp_path, setting, nvcc, driver, expected):
    setup = setup_on(setting, nvcc, driver)
    fetches = "nvidia-cuda-nvcc==13.0.*" in setup.build_requirements()
    assert fetches == (expected == "nvidia/cu13")
    if fetches:
        script(tmp_path / "nvidia/cu13/bin/nvcc", "true")
    assert setup.cuda_options().get("CMAKE_CUDA_COMPILER") == (expected and str(tmp_path / expected / "bin/nvcc"))


@pytest.mark.parametrize(
    ("glibc", "release"), [("", "13.0"), ("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2"), ("2.43.9000", "13.2")]
)
def test_the_fetched_nvcc_suits_the_c_library(setup_on, glibc, release):
    wheels = setup_on("", "fails", 13000, glibc).build_requirements()
    assert {wheel.partition("==")[2] for wheel in wheels} == {f"{release}.*"}


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.parametrize("strict", ["", "1"])
@pytest.mark.parametrize("spilled", [0, 8])
def test_a_spill_stops_only_a_strict_build(tmp_path, strict, spilled):
    nvcc = script(tmp_path / "nvcc", f"echo {spilled} bytes spill stores >&2")
    command = ["cmake", "-P", ROOT / "csrc/cuda/check_ptxas.cmake", "--", nvcc]
    run = subprocess.run(command, env=os.environ | {"PACKATTN_STRICT": strict}, capture_output=True, text=True)
    assert ("spilled registers" in run.stderr, run.returncode != 0) == (bool(spilled), bool(spilled and strict))


@pytest.mark.parametrize(("setting", "message"), [("1", "no nvcc works here"), ("no", "must be 0, 1 or unset")])
def test_a_setting_that_cannot_be_met_stops_the_build(setup_on, setting, message):
    with pytest.raises(SystemExit, match=message):
        setup_on(setting, "fails", None).cuda_options()


@pytest.mark.skipif(not all(map(shutil.which, ["c++", "cmake", "ninja"])), reason="needs the build tools")
@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("exit 1", "a C++ compiler, GCC 11 or Clang 14, or later"),
        ('exec c++ "$@" -std=c++17', "lacks C++20"),
        ('case "$*" in *openmp*) exit 1; esac; exec c++ "$@"', "needs OpenMP"),
    ],
)
def test_a_compiler_that_will_not_do_is_named(tmp_path, compiler, message):
    environment = os.environ | {"CXX": script(tmp_path / "compiler", compiler)}
    run = subprocess.run(["cmake", "-G", "Ninja", ROOT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.stderr.count("CMake Error") == 1
    assert message in " ".join(run.stderr.split())


# Importing


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(ROOT / "python/packattn", tmp_path / "packattn", ignore=shutil.ignore_patterns("*.so"))
    run = subprocess.run([sys.executable, "-c", "import packattn"], cwd=tmp_path, capture_output=True, text=True)
    assert "not built for Python" in run.stderr and "pip install -e ." in run.stderr


def test_an_old_transformers_is_named_and_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="4.57.1"))
    with pytest.warns(UserWarning, match=r"transformers 5\.17 or later, found 4\.57\.1"):
        hf.register()


def test_a_transformers_that_cannot_be_imported_is_named_and_left_alone(monkeypatch, tmp_path):
    (tmp_path / "transformers.py").write_text("raise RuntimeError('tokenizers is too new')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    with pytest.warns(UserWarning, match="is not available: tokenizers is too new"):
        hf.register()


# The first GPU tensor


def test_without_triton_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"needs Triton.*pip install torch==\d"):
        machine.start_gpu.__wrapped__(torch.device("cuda"))


@pytest.mark.cuda
@pytest.mark.parametrize("compiler", [None, "echo Python.h: No such file or directory; exit 1"])
def test_without_a_c_compiler_or_headers_the_message_names_them(monkeypatch, tmp_path, compiler):
    import triton

    monkeypatch.setenv("CC", script(tmp_path / "cc", compiler) if compiler else str(tmp_path / "missing"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    with pytest.raises(RuntimeError, match=r"needs a C compiler and Python's headers.*gcc python3-dev"):
        machine.start_gpu.__wrapped__(torch.device("cuda"))


@pytest.mark.parametrize(
    ("built", "driver", "architecture", "needed"),
    [
        (13000, 13000, 90, None),
        (13000, 12080, 90, "13.0"),
        (12080, 13000, 120, None),
        (13020, 13000, 86, None),
        (13020, 13000, 90, None),
        (13020, 13000, 120, "13.2"),
    ],
)
def test_which_drivers_run_a_build(monkeypatch, built, driver, architecture, needed):
    monkeypatch.setattr(machine, "_C", SimpleNamespace(cuda_forward=None, cuda_version=built))
    monkeypatch.setattr(machine, "driver_version", lambda: driver)
    reason = machine.why_not_cuda(architecture)
    assert f"needs a driver for CUDA {needed}," in reason if needed else not reason


with_cuda = pytest.mark.skipif(not hasattr(_C, "cuda_forward"), reason="needs a build with CUDA")


@pytest.mark.cuda
@with_cuda
@each_config(["plain", "size256"], every_arch=["plain", "size256"])
def test_the_cuda_forward_runs_on_this_card(config):
    """After Hopper, that is the mma.sync kernel from its PTX. A T4 has none."""
    case = build(config, "cuda", [1, 0, 37, 150])
    architecture = machine.architecture(case.query.device)
    kernel = "CUDA wgmma" if architecture == 90 else "CUDA mma.sync" if architecture >= 80 else "portable Triton"
    assert describe(case.query, case.value).removeprefix("forward: ").startswith(kernel)
    assert_accurate(case, Result(*case.forward()))


@pytest.mark.cuda
@with_cuda
@pytest.mark.usefixtures("fresh_choices")
def test_with_an_old_driver_triton_takes_the_forward(monkeypatch):
    monkeypatch.setattr(machine, "driver_version", lambda: 11080)
    monkeypatch.setattr(_C, "cuda_forward", None)
    case = build("plain", "cuda", [1, 0, 37, 150])
    with pytest.warns(UserWarning, match="this build needs a driver"):
        assert_accurate(case, Result(*case.forward()))
    assert re.match(r"forward: portable Triton \(.*this build needs a driver", describe(case.query, case.value))


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_choices")
def test_a_build_without_cuda_kernels_says_so_once(monkeypatch):
    monkeypatch.delattr(_C, "cuda_forward", raising=False)
    case = build("plain", "cuda", [1, 0, 37])
    with pytest.warns(UserWarning, match="this build has no CUDA kernels") as caught:
        for each in (case, case, case.but(causal=False), case.but(sinks=torch.zeros(2, device="cuda"))):
            assert_accurate(each, Result(*each.forward()))
    assert sum("no CUDA kernels" in str(warning.message) for warning in caught) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("parents", [None, [-1, 0, 0]])
@pytest.mark.usefixtures("fresh_choices")
def test_an_amd_gpu_takes_the_reference(monkeypatch, parents):
    monkeypatch.setattr(machine, "CUDA_IS_NVIDIA", False)
    monkeypatch.setattr(machine, "start_gpu", None)
    assert_accurate(build("fp32", "cuda", [5, 0, 37], parents=parents))
