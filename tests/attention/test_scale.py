"""Promise 5, and sizes at which 16-bit counts and 32-bit offsets overflow."""

import sys
from pathlib import Path

import pytest
import torch

from arrange import INPUTS, assert_repeats, repeat
from configs import CONFIGS, build, each_config
from oracle import assert_accurate, assert_same_bits, make_case, offsets

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
CROSS = {
    "group3": dict(heads=3, key_heads=1, head_size=256),
    "group7": CONFIGS["group7"],
    "group71": dict(heads=71, key_heads=1, head_size=64),
}


def peak_bytes(device, work):
    """How far memory rises during `work`. On the CPU that is the process's, so that the kernels' scratch counts."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def high_water_mark():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    # Each thread has scratch of its own, so their number must not be left to the machine.
    threads = torch.get_num_threads()
    torch.set_num_threads(64)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water_mark()
    try:
        work()
    finally:
        torch.set_num_threads(threads)
    return high_water_mark() - before


def assert_within_memory_bound(device, case):
    inputs = sum(getattr(case, name).nbytes for name in INPUTS)
    # The output and the three gradients are as large again as the inputs.
    assert inputs + peak_bytes(device, case.run) <= 2 * (2 * inputs)


@pytest.mark.parametrize(
    ("device", "config", "lengths", "times"),
    [
        pytest.param("cpu", "plain", [1, 3], 40_000, marks=needs_linux),
        pytest.param("cpu", "fp16", [8192], 1, marks=needs_linux),
        pytest.param("cpu", "group16", [30, 1000], 16, marks=needs_linux),
        pytest.param("cuda", "plain", [1, 3, 0], 30, marks=pytest.mark.cuda),
        pytest.param("cuda", "plain", [900], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", "size128", [300, 9], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", "group7", [200, 9], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", "size192", [300, 9], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", "group16", [150, 9], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", "dropout", [300, 9], 1, marks=pytest.mark.cuda),
        pytest.param("cuda", "plain", [1, 3], 40_000, marks=pytest.mark.hardware),
        pytest.param("cuda", "size128", [163_840], 1, marks=pytest.mark.hardware),
    ],
    ids=str,
)
def test_memory_is_at_most_twice_the_tensors_and_their_gradients(device, config, lengths, times):
    build(config, device, [3, 70]).run()
    case = repeat(build(config, device, lengths), times)
    assert_within_memory_bound(device, case)


@pytest.mark.cuda
@pytest.mark.parametrize("config", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CROSS])
@pytest.mark.parametrize(("queries", "keys"), [([8], [4096]), ([1] * 3, [129] * 3), ([70], [130]), ([9], [9])], ids=str)
def test_memory_in_cross_attention(config, queries, keys):
    """A tile of partial `dq` for each document and head would outweigh the keys. The window only saves time."""
    assert_within_memory_bound("cuda", make_case(queries, keys, device="cuda", window_size=(130, 0), **CROSS[config]))


@pytest.mark.cuda
@each_config(["group7"])
def test_a_pack_that_is_short_of_room_gives_the_same_bits(config):
    """Beside the last document's keys, Hopper keeps the partial sums of `dq` by row and not by tile."""
    packed = build(config, "cuda", [191, 1], [383, 2500], causal=False)
    alone = packed.but(
        **{name: getattr(packed, name)[:191] for name in ("query", "grad_out")},
        **{name: getattr(packed, name)[:383] for name in ("key", "value")},
        cu_seqlens=packed.cu_seqlens[:2],
        cu_seqlens_k=packed.cu_seqlens_k[:2],
    )
    result = packed.run()
    assert_accurate(packed, result)
    assert_same_bits([result.grad_query[:191]], [alone.run().grad_query])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
@each_config(["plain", "fp32"])
def test_eighty_thousand_documents(device, config):
    case = build(config, device, [1, 3, 2, 0, 5])
    once = case.run()
    assert_accurate(case, once)
    assert_repeats(repeat(case, 16_000).run(), once)


def test_eighty_thousand_documents_that_are_mostly_empty(device):
    case = build("plain", device, [3, 130, 5])
    sparse = offsets([3, *[0] * 70_000, 130, *[0] * 9_997, 5], device)
    assert_same_bits(case.but(cu_seqlens=sparse).run(), case.run())


@pytest.mark.xdist_group("wide")
@each_config(["plain", "fp32"])
@pytest.mark.parametrize(
    ("lengths", "strides"),
    [([3, 130, 5], (2**24, 64)), ([3, 34], (2**26, 64)), ([3, 70], (64, 2**31)), ([2], (2**31, 64))],
    ids=["across_tiles", "within_a_tile", "across_heads", "one_step"],
)
def test_views_that_span_more_than_two_to_the_31_elements(device, config, lengths, strides):
    case = build(config, device, lengths)
    # Only the pages that the views touch are ever backed by host memory.
    size = (sum(lengths) - 1) * strides[0] + strides[1] + 2**16
    buffer = torch.empty(size, dtype=case.query.dtype, device=device)
    views = {}
    for index, name in enumerate(INPUTS):
        tensor = getattr(case, name)
        views[name] = buffer.as_strided(tensor.shape, (*strides, 1), index * 2**13).copy_(tensor)
    assert_same_bits(case.but(**views).run(), case.run())
