"""Many CPU threads: each gets a share of the work, their scratch fits the memory bound, and the bits stay the same."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from test_cpu_kernels import BUILDS

from cases.workloads import STANDARD_SHAPES, WORKLOADS, draw_lengths
from configs import EXTRAS
from count_threads import TILE_ROWS, count
from oracle import assert_same_bits, make_case
from packattn import _C
from packattn.core import machine
from packattn.core.machine import InstructionSet

FREE_THREADS = 8
VARIANTS = {
    "standard": {},
    "small-heads": dict(heads=9, key_heads=3, head_size=64, value_size=64),
    "equal-heads": dict(key_heads=8),
    "one-key-head": dict(key_heads=1),
    **{f"size-{size}": dict(head_size=size, value_size=size) for size in (80, 96, 256)},
    "value-size": dict(head_size=192),
    "non-causal": dict(causal=False),
    "window": dict(window=256),
    "softcap": dict(softcap=30.0),
}
SHAPES = {
    f"{name}-{base.dtype}": replace(base, **changes)
    for base in STANDARD_SHAPES["cpu"]
    for name, changes in VARIANTS.items()
}
# Scratch is laid out in one way for products of float32, and in another for those of bfloat16.
LAYOUTS = {"float32": [InstructionSet.AVX2], "bfloat16": [InstructionSet.AVX2, InstructionSet.AVX512_BF16]}
LEAN_CASES = {
    "strips": dict(lengths=[127, 128, 129, 0, 130, 257, 3, 511, 530], heads=1, head_size=24, tail=2),
    "groups": dict(lengths=[300, 43], heads=6, key_heads=2, head_size=19, value_size=70),
    "window": dict(lengths=[700], heads=1, head_size=16, causal=False, window_size=(131, 7)),
    "cross": dict(
        lengths=[1, 2, 200, 0, 90, 5],
        key_lengths=[300, 700, 141, 9, 600, 0],
        heads=2,
        key_heads=1,
        head_size=70,
        value_size=9,
    ),
    "options": dict(
        lengths=[259, 1, 40], key_lengths=[259, 400, 600], heads=1, head_size=20, dropout_p=0.2, scale=-0.2, **EXTRAS
    ),
    "alibi": dict(
        lengths=[259, 1, 40], key_lengths=[259, 400, 600], heads=1, head_size=20, alibi="by_document", **EXTRAS
    ),
    "tree": dict(
        lengths=[170, 31, 132, 33, 250, 1, 64, 5, 240], parents=[-1, *[0] * 5, 5, 5, 0], heads=1, head_size=16
    ),
    "huge": dict(lengths=[70, 70], key_lengths=[300, 600], heads=1, head_size=16, scale=100.0),
}


def assert_scratch_fits(shape, workload, counts):
    """A thread keeps the larger of its two passes' scratch, and each key of a document of several tiles has sums."""
    row = shape.head_size + shape.value_size
    room = 2 * shape.tokens * (shape.heads + shape.key_heads) * row * shape.torch_dtype.itemsize
    lengths = draw_lengths(WORKLOADS[workload], shape.tokens, 0)
    sums = 4 * row * shape.key_heads * sum(each for each in lengths if each * shape.heads > TILE_ROWS * shape.key_heads)
    kept = [max(pair) for pair in itertools.zip_longest(*(each.scratch_bytes for each in counts), fillvalue=0)]
    assert sum(kept[FREE_THREADS:]) + sums <= room


@pytest.mark.parametrize("name", SHAPES)
def test_64_threads_share_a_pack_of_4096_tokens_within_the_memory_bound(name):
    shape = SHAPES[name]
    for workload, build in itertools.product(WORKLOADS, LAYOUTS[shape.dtype]):
        forward, backward = counts = count(shape, workload, 64, build)
        assert_scratch_fits(shape, workload, counts)
        # Most of skewed's scores lie in the few tiles of its long document.
        least, most = (0.15, 4) if workload == "skewed" else (0.5, 2.25)
        for shares in (forward.shares, backward.shares):
            assert (len(shares), sum(shares)) == (64, pytest.approx(64)), workload
            assert least < min(shares) <= max(shares) < most, workload


@pytest.mark.parametrize("tokens", [100, 1000, 4096, 16_000])
@pytest.mark.parametrize("threads", [9, 20, 256])
def test_scratch_fits_the_memory_bound_at_other_sizes(tokens, threads):
    for name, workload in itertools.product(["small-heads-bfloat16", "standard-float32"], ["tiny", "chat", "single"]):
        shape = replace(SHAPES[name], tokens=tokens)
        assert_scratch_fits(shape, workload, count(shape, workload, threads))


@pytest.mark.parametrize(("tokens", "threads", "lean"), [(4096, 16, False), (32_768, 64, False), (4096, 64, True)])
def test_threads_are_lean_only_for_want_of_room(tokens, threads, lean):
    for each in count(replace(SHAPES["standard-bfloat16"], tokens=tokens), "single", threads):
        assert (len(each.lean), any(each.lean)) == (threads, lean)


@pytest.mark.parametrize("workload", ["chat", "skewed", "single"])
def test_lean_and_roomy_threads_together_give_the_bits_of_one(set_threads, workload):
    shape = replace(SHAPES["small-heads-float32"], tokens=2048)
    assert sum(count(shape, workload, 64)[1].lean) > 32
    lengths = draw_lengths(WORKLOADS[workload], shape.tokens, 0)
    case = make_case(lengths, heads=shape.heads, key_heads=shape.key_heads, dtype=shape.torch_dtype)
    set_threads(1)
    expected = case.run()
    set_threads(64)
    assert_same_bits(case.run(), expected)


@pytest.mark.parametrize(("instruction_set", "dtype"), BUILDS)
class TestLeanThreads:
    @pytest.fixture(autouse=True)
    def each_build(self, monkeypatch, instruction_set):
        monkeypatch.setattr(machine, "instruction_set", lambda dtype: instruction_set)

    @staticmethod
    def assert_the_same_bits(monkeypatch, case):
        expected = case.run()
        monkeypatch.setattr(_C, "cpu_forward", _C.cpu_lean_forward)
        monkeypatch.setattr(_C, "cpu_backward", _C.cpu_lean_backward)
        assert_same_bits(case.run(), expected)

    @pytest.mark.parametrize("name", LEAN_CASES)
    def test_the_bits_are_a_roomy_thread_s(self, monkeypatch, dtype, name):
        self.assert_the_same_bits(monkeypatch, make_case(dtype=dtype, **LEAN_CASES[name]))

    @pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
    def test_an_infinity_spreads_as_far(self, monkeypatch, dtype, name):
        case = make_case([300] * 12, heads=1, head_size=16, dtype=dtype, window_size=(40, 0))
        for document, token in enumerate(range(114, 174, 5)):
            getattr(case, name)[300 * document + token, 0, 3] = torch.inf
        self.assert_the_same_bits(monkeypatch, case)
