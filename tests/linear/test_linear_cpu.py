"""What is particular to the CPU kernels of the convolution and of linear attention: their builds, and threads."""

import functools

import pytest
import torch
from linear_oracle import KINDS, assert_accurate, assert_same_bits, convolution_case, exact_result, recurrence_case

from packattn.core import machine
from packattn.core.machine import InstructionSet

BUILDS = [each for each in InstructionSet if each <= machine.instruction_set(torch.float32)]


@functools.cache
def odd_case(kind, dtype):
    """No size fills a vector, and the convolution has two tiles each way."""
    shared = dict(lengths=[1, 5, 7, 33, 0, 66, 20], parents=[-1, -1, -1, 2, 2, 2, -1], tail=2, dtype=dtype)
    sizes = dict(kind=kind, heads=6, key_heads=2, key_size=19, value_size=37)
    case = convolution_case(**shared, channels=531) if kind == "conv" else recurrence_case(**shared, **sizes)
    return case, exact_result(case)


@pytest.mark.parametrize("instruction_set", BUILDS, ids=lambda each: each.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "conv"])
def test_each_build(monkeypatch, instruction_set, dtype, kind):
    monkeypatch.setattr(machine, "instruction_set", lambda dtype: instruction_set)
    case, exact = odd_case(kind, dtype)
    assert_accurate(case, exact=exact)


@pytest.mark.parametrize(("key_size", "value_size"), [(1, 1), (256, 256)])
@pytest.mark.parametrize("kind", ["delta", "kda"])
def test_the_smallest_and_largest_heads(kind, key_size, value_size):
    assert_accurate(recurrence_case([40], kind, heads=1, key_size=key_size, value_size=value_size))


def test_the_widest_convolution():
    assert_accurate(convolution_case([200, 30], width=64, dilation=2, channels=9))


@pytest.mark.parametrize("kind", ["delta", "kda", "conv"])
@pytest.mark.parametrize("parents", [None, [-1, 0, 0, -1, -1]], ids=["documents", "tree"])
def test_any_number_of_threads_gives_the_same_bits(kind, parents):
    """Threads change which groups are split, and how long the pieces are that the backward replays."""
    shared = dict(lengths=[2100, 700, 33, 200, 3], parents=parents, dtype=torch.float32)
    case = convolution_case(**shared) if kind == "conv" else recurrence_case(**shared, kind=kind, heads=6, key_heads=2)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(case.run())
    finally:
        torch.set_num_threads(before)
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_a_tree_whose_segments_are_several_pieces_long():
    assert_accurate(recurrence_case([300, 290, 3], parents=[-1, 0, 0], heads=1))


def test_the_callers_subnormal_numbers_are_left_alone():
    recurrence_case([40]).run()
    assert torch.tensor(1e-30) * 1e-10 > 0
