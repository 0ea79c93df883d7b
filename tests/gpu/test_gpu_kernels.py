"""What is particular to the GPU kernels: that they compile and fit, and that the portable ones run anywhere."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from configs import build, each_config
from oracle import assert_accurate, assert_same_bits
from packattn.__main__ import describe
from packattn.core import machine

pytest.importorskip("triton")


def run_script(name, *arguments, **environment):
    command = [sys.executable, Path(__file__).parents[1] / name, *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_portable_kernels_and_the_planner_in_the_interpreter():
    run_script("without_gpu.py", "interpret", TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles(architecture, tmp_path):
    run_script("without_gpu.py", architecture, TRITON_CACHE_DIR=str(tmp_path))
    if architecture == "90":
        run_script("gpusim/machine_code.py", tmp_path)


@pytest.mark.slow
def test_every_row_of_the_tables_fits_shared_memory_on_every_card():
    run_script("shared_memory.py")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "86", "90", "100", "120"])
def test_the_mma_backward_fits_shared_memory_and_spills_nothing_in_its_loops(architecture):
    run_script("without_gpu.py", "mma", architecture)


@pytest.mark.slow
@pytest.mark.xfail(reason="some kernels spill at head size 128, as docs/linear.md counts")
@pytest.mark.parametrize("architecture", ["80", "86", "90"])
def test_linear_attention_fits_shared_memory_and_spills_nothing_in_its_loops(architecture):
    run_script("without_gpu.py", "linear", architecture)


@pytest.mark.cuda
@each_config(["size128", "group3", "size256", "everything80", "everything192"], every_arch=["group3"])
def test_short_and_long_items_follow_each_other_round_every_ring(config):
    """Each block takes many items, and its consumers skip runs of steps of many lengths."""
    case = build(config, "cuda", [3, 70, 64, 200, 17, 129, 33, 1] * 3)
    result = case.run()
    assert_accurate(case, result)
    assert_same_bits(case.run(), result)


@pytest.mark.cuda
@pytest.mark.xdist_group("wide_extras")
def test_every_option_past_head_size_128():
    """There the Hopper backward's consumers share keys, and `dq` has only the panels that the keys need."""
    sizes = dict(heads=6, key_heads=2, head_size=136, value_size=256, dtype=torch.float16)
    assert_accurate(build("extras", "cuda", [70, 9, 33, 0], [200, 30, 10, 65], window_size=(90, 0), tail=3, **sizes))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(128, 128), (64, 128), (128, 64), (88, 200), (256, 256), (160, 192)], ids=str)
def test_dropout_at_other_widths_of_keys_and_values(sizes):
    """The Hopper backward loads, multiplies and stores only the columns that each side has."""
    case = build("dropout", "cuda", [70, 9, 0, 260], [200, 30, 10, 270], head_size=sizes[0], value_size=sizes[1])
    assert_accurate(case.but(window_size=(150, 0)))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.every_arch
@pytest.mark.parametrize("sizes", [(40, 72), (96, 64), (128, 32), (64, 192), (256, 128), (8, 512), (384, 256)], ids=str)
def test_keys_and_values_with_different_numbers_of_panels(sizes):
    """ALiBi takes the `mma.sync` backward on Hopper too."""
    assert_accurate(build("alibi", "cuda", [40, 200], head_size=sizes[0], value_size=sizes[1]))


@pytest.mark.cuda
@each_config(["size128", "fp16"], every_arch=["size128"])
@pytest.mark.parametrize("gain", [3, 30])
def test_a_late_key_that_outgrows_the_running_maximum(config, gain):
    """The forward keeps a stale maximum until a tile outgrows it."""
    case = build(config, "cuda", [400])
    case.query += 0.5
    case.key[150] = gain * case.key.shape[-1] ** -0.5 * 4
    assert_accurate(case)


@pytest.mark.hardware
@each_config(["size128", "group3", "size256", "extras"])
@pytest.mark.xdist_group("as_ampere")
@pytest.mark.usefixtures("fresh_choices")
def test_the_kernels_for_ampere_on_whichever_gpu_is_here(config, monkeypatch):
    monkeypatch.setattr(machine, "architecture", lambda device: 80)
    case = build(config, "cuda", [1, 0, 33, 700, 64, 129, 2000, 17] * 3, tail=5)
    assert describe(case.query, case.value).count("mma.sync") == 2
    assert_accurate(case)


@pytest.mark.hardware
@each_config(["size128", "group3"])
def test_tensors_with_unmapped_memory_before_them(config):
    """A clipped TMA box touches its map's base, so that must lie within the tensor."""
    case = build(config, "cuda", [30] * 300)
    expected = case.run()
    for name in ("query", "key", "value", "grad_out"):
        tensor = getattr(case, name)
        # Large and oddly sized, so that the allocator gives each a mapping of its own with a gap after it.
        buffer = tensor.new_empty(35 * 2**20)
        setattr(case, name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor))
    assert_same_bits(case.run(), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("release", [None, "4.0.0"])
def test_the_launcher_tells_apart_what_triton_compiles_apart(release, monkeypatch):
    """On a release that it has not been tested with, it leaves every launch to Triton."""
    import triton
    import triton.language as tl

    from packattn.triton_kernels.compat import is_tested_triton
    from packattn.triton_kernels.compat.launcher import CachedKernel

    @CachedKernel
    @triton.jit
    def fill(target, numbers, SIZE: tl.constexpr):
        tl.store(target[0] + tl.arange(0, SIZE), numbers[0] // 4 * numbers[1] + numbers[0] % 4)

    monkeypatch.setattr("triton.__version__", release or triton.__version__)
    by_triton = []
    fill.kernel.add_pre_run_hook(lambda *arguments, **options: by_triton.append(options))
    # Triton makes a constant of 1, uses multiples of 16 and aligned addresses, and widens what does not fit 32 bits.
    calls = [
        (1, 0, 256, 1),
        (32, 0, 256, 1),
        (7, 0, 256, 1),
        (2**40, 0, 256, 1),
        (7, 1, 256, 1),
        (7, 0, 2, 1),
        (7, 0, 2, 2),
    ]
    for factor in (0.5, 2.0):
        for number, start, size, warps in calls:
            memory = torch.zeros(300, device="cuda")
            fill.launch(1, ((memory[start:], None), (number, factor), size), {"num_warps": warps})
            expected = torch.zeros(300)
            expected[start : start + size] = number // 4 * factor + number % 4
            assert torch.equal(memory.cpu(), expected)
    assert len(by_triton) == len(calls) * (1 if is_tested_triton() else 2)


@pytest.mark.simulated
@each_config(["plain"], every_arch=["plain"])
@pytest.mark.parametrize("context", [None, 0xC0DE], ids=["fresh_thread", "own_context"])
def test_a_thread_keeps_its_context_or_gets_the_primary_one(config, context):
    """To the simulator any handle is a context. With a plan at hand, the forward is the thread's first launch."""
    driver, current, primary = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0)
    case = build(config, "cuda", [5, 70])
    expected = case.forward()
    plan = torch.ops.packattn.plan(case.cu_seqlens, None, 75, 75, (-1, 0), case.query.device)

    def work():
        driver.cuCtxSetCurrent(ctypes.c_void_p(context))
        result = torch.ops.packattn.attend(case.query, case.key, case.value, None, None, *plan, "", None, 0.0, 0.0)
        assert_same_bits(result, expected)
        driver.cuCtxGetCurrent(ctypes.byref(current))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
    assert current.value == (context or primary.value)
