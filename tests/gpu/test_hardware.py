"""What only a real GPU shows: races between blocks, and sizes that a simulator cannot reach."""

import pytest
import torch

from arrange import assert_repeats, repeat
from configs import WITHOUT_DROPOUT, build, each_config
from oracle import Result, assert_accurate

pytestmark = pytest.mark.hardware


@each_config(["plain", "size128", "extras", "group3", "size256", "everything80", "everything192"])
def test_a_thousand_runs_on_long_documents_give_the_same_bits(config):
    parents = [-1, 0, 0, 0, -1, 4, 5, 4] if config == "group3" else None
    case = build(config, "cuda", [4096, 37, 1024, 2500] * 2, causal=config != "extras", parents=parents)
    first, different = case.run(), torch.zeros(6, dtype=torch.int64, device="cuda")
    for _ in range(1000):
        for index, (again, expected) in enumerate(zip(case.run(), first, strict=True)):
            if expected is not None:
                different[index] += (again != expected).any()
    assert dict(zip(Result._fields, different.tolist(), strict=True)) == dict.fromkeys(Result._fields, 0)


@each_config(["plain", "size128", "size256", "dropout", "everything80", "everything192"])
def test_long_documents_are_accurate(config):
    assert_accurate(build(config, "cuda", [2100, 37, 1025]))


@each_config(WITHOUT_DROPOUT)
def test_a_pack_that_fills_the_gpu_many_times_over(config):
    case = build(config, "cuda", [1, 300, 17, 0, 64, 129, 40])
    assert_repeats(repeat(case, 300).run(), case.run())


def test_tensors_past_two_to_the_31_elements():
    case = build("plain", "cuda", [300, 7, 130])
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of free GPU memory")
    assert_repeats(repeat(case, 2**31 // case.query.numel() + 3).run(), case.run())
    torch.cuda.empty_cache()
