"""What is particular to the CPU kernels: a build for each instruction set, their tiles, and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from configs import EXTRAS, build, each_config
from oracle import assert_accurate, assert_same_bits, make_case
from packattn.core import machine
from packattn.core.machine import InstructionSet

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
BUILDS = [
    pytest.param(instruction_set, dtype, id=f"{instruction_set.name}-{str(dtype).removeprefix('torch.')}")
    for dtype in DTYPES
    for instruction_set in InstructionSet
    if instruction_set <= machine.instruction_set(dtype)
]


@pytest.fixture
def each_build(monkeypatch, instruction_set):
    monkeypatch.setattr(machine, "instruction_set", lambda dtype: instruction_set)


@pytest.mark.usefixtures("each_build")
@pytest.mark.parametrize(("instruction_set", "dtype"), BUILDS)
class TestEachBuild:
    def test_the_edges_of_vectors_panels_and_tiles(self, dtype):
        lengths = [1, 2, 3, 0, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65, 255, 256, 257]
        assert_accurate(make_case(lengths, heads=1, head_size=32, dtype=dtype, tail=2))

    @pytest.mark.parametrize("window_size", [(-1, -1), (520, 3)])
    def test_the_edges_of_chunks(self, dtype, window_size):
        options = dict(heads=3, key_heads=1, head_size=19, value_size=70, causal=False, window_size=window_size)
        assert_accurate(make_case([5, 90, 30, 100], [511, 512, 513, 1030], dtype=dtype, **options))

    def test_every_option_at_once(self, dtype):
        options = dict(heads=6, key_heads=2, head_size=40, value_size=9, scale=-0.2, dropout_p=0.2, **EXTRAS)
        assert_accurate(make_case([1, 50, 4, 100], [30, 20, 0, 600], dtype=dtype, **options))

    @pytest.mark.parametrize("options", [{"head_size": 32}, {"head_size": 37, "window_size": (200, 0), **EXTRAS}])
    def test_decoding(self, dtype, options):
        lengths, key_lengths = [1, 1, 2, 3, 4, 5, 8, 9, 1, 3], [1, 127, 128, 129, 17, 33, 300, 40, 700, 2]
        assert_accurate(make_case(lengths, key_lengths, dtype=dtype, **options))

    def test_alibi_in_thin_and_wide_tiles(self, dtype):
        options = dict(heads=3, key_heads=1, head_size=24, causal=False, alibi="by_document", **EXTRAS)
        assert_accurate(make_case([1, 2, 50, 4, 100], [200, 1, 20, 0, 600], dtype=dtype, tail=2, **options))

    def test_a_wide_tree(self, dtype):
        lengths = [70, 31, 32, 33, 150, 1, 64, 5, 140]
        assert_accurate(
            make_case(lengths, parents=[-1, *[0] * 5, 5, 5, 0], heads=4, key_heads=1, head_size=16, dtype=dtype)
        )

    @pytest.mark.parametrize("keys", [500, 1100])
    @pytest.mark.parametrize("options", [{}, EXTRAS | {"softcap": 50.0}], ids=["plain", "extras"])
    def test_keys_and_values_with_an_offset_need_no_wider_bound(self, dtype, keys, options):
        case = make_case([100], [keys], heads=1, dtype=dtype, **options)
        case.key += 16
        case.value += 16
        assert_accurate(case)

    def test_a_huge_score_cancels_against_lse_in_a_long_decode(self, dtype):
        case = make_case([1], [600], heads=1, dtype=dtype)
        case.query *= 3000
        case.key[77] = case.query[0]
        result = case.run()
        assert torch.equal(result.out[0], case.value[77])
        assert torch.equal(result.grad_value[77], case.grad_out[0])

    def test_every_16_bit_value_comes_through_a_one_token_document(self, dtype, instruction_set):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16 if dtype.itemsize > 2 else dtype)
        case = make_case([1] * 128, heads=1, value_size=512, dtype=dtype).but(value=values.to(dtype).view(128, 1, 512))
        # The bfloat16 instructions take subnormal numbers as zero.
        tolerance = torch.finfo(dtype).tiny if instruction_set == InstructionSet.AVX512_BF16 else 0
        torch.testing.assert_close(case.forward()[0], case.value, rtol=0, atol=tolerance, equal_nan=True)

    def test_results_round_to_the_nearest_even(self, dtype):
        case = make_case([1] * 64, [2] * 64, heads=1, value_size=64, dtype=dtype, scale=0.0)
        case.value *= torch.logspace(-8, 4, 64)
        assert torch.equal(case.forward()[0], case.value.float().unflatten(0, (64, 2)).mean(1).to(dtype))


@each_config(["size128", "everything"])
@pytest.mark.parametrize("lengths", [[1100], [300, 70, 200], [40, 3, 1] * 12], ids=["long", "mixed", "short"])
@pytest.mark.parametrize("window_size", [(-1, -1), (90, 0)])
def test_every_thread_count_gives_the_same_bits(set_threads, config, lengths, window_size):
    case = build(config, "cpu", lengths, window_size=window_size)
    set_threads(1)
    expected = case.run()
    for threads in (2, 3, 11):
        set_threads(threads)
        assert_same_bits(case.run(), expected)


def test_every_thread_flushes_subnormal_numbers_if_the_caller_does(set_threads):
    case = build("fp32", "cpu", [64] * 200)
    case.value *= 1e-39
    set_threads(3)
    assert case.forward()[0].any()
    torch.set_flush_denormal(True)
    try:
        out = case.forward()[0]
    finally:
        torch.set_flush_denormal(False)
    assert not out.any()


def test_calls_from_several_python_threads_do_not_disturb_each_other():
    cases = [build(config, "cpu", [300, 70, 1]) for config in ("plain", "fp32", "size256", "odd")] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: case.run(), cases))
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, case.run())


def test_the_build_follows_torch_s_cpu_capability():
    script = "import torch; from packattn.core import machine; print(machine.instruction_set(torch.bfloat16).name)"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    assert "PORTABLE" in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
