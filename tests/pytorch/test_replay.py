"""A call whose shapes have been met before repeats the first one's steps: on its own tensors, and with every check."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import Tensor

from configs import build, each_config
from oracle import assert_same_bits, offsets
from packattn.core.replay import empty, forget, replayed, step

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import host


def counting(function):
    """A replayed function, and a list that grows each time that its Python runs."""
    runs = []
    return replayed(lambda *values: runs.append(None) or function(*values)), runs


def add(left, right):
    return step(Tensor.add_, step(Tensor.copy_, empty(left, *left.shape), left), right)


def test_a_function_runs_once_for_each_metadata_and_again_after_a_while():
    tensor = torch.zeros(4, 4)
    function, runs = counting(lambda value: None)
    tensors = tensor, tensor.T, tensor[:2], tensor[None], tensor.int(), torch.zeros(17)[1:].view(4, 4)
    others = None, False, 0, 0.0, 1, "", "0", (), (0,), [0], ((), 0), torch.device("cpu"), torch.device("cpu", 0)
    for value in (*tensors, *others, *tensors, *others, torch.ones(4, 4)):
        function(value)
    assert len(runs) == len(tensors) + len(others)
    for value in range(2, 1000):
        function(value)
    runs.clear()
    function(tensor)
    assert len(runs) == 1


def test_steps_are_repeated_on_each_call_s_tensors_whichever_of_them_are_the_same():
    function, runs = counting(lambda left, pair: (add(left, pair[0]), [pair[1], "constant"]))
    for _ in range(2):
        a, b, c = torch.randn(3, 4).unbind()
        for left, right, other in ((a, a, a), (a, b, a), (a, b, b), (a, b, c)):
            total, rest = function(left, (right, other))
            assert torch.equal(total, left + right) and rest[0] is other and rest[1:] == ["constant"]
    assert len(runs) == 4


@pytest.mark.parametrize("body", [lambda x: add(x, x * 1), lambda x: add(x, x) * 1], ids=["passed_on", "returned"])
def test_a_tensor_that_no_step_made_keeps_a_call_from_being_remembered(body):
    function, runs = counting(body)
    for tensor in torch.randn(2, 4):
        assert torch.equal(function(tensor), 2 * tensor)
    assert len(runs) == 2


def test_a_replayed_function_may_call_another_directly_or_as_a_step():
    inner = replayed(add)
    outer, runs = counting(lambda x: inner(step(inner, x, x), x))
    for tensor in torch.randn(3, 4):
        assert torch.equal(outer(tensor), tensor + tensor + tensor)
    assert len(runs) == 1


def test_no_tensor_outlives_its_call(device):
    forget()
    case = build("plain", device, [5, 70])
    with torch.autograd.set_multithreading_enabled(False):  # its thread holds the gradients for a moment longer
        held = [weakref.ref(tensor) for tensor in (*case.run()[:5], case.cu_seqlens, case.grad_out)]
    del case
    gc.collect()
    assert not any(each() is not None for each in held)


CHANGES = {
    "as_it_is": lambda case: case,
    "copied": lambda case: case.but(
        value=case.value.repeat_interleave(2, 2)[..., ::2], grad_out=case.grad_out.mT.contiguous().mT
    ),
    "offsets_on_the_host": lambda case: case.but(cu_seqlens=case.cu_seqlens.cpu()),
    "no_keys": lambda case: case.but(
        key=case.key[:0], value=case.value[:0], cu_seqlens_k=torch.zeros_like(case.cu_seqlens)
    ),
}


@each_config(["plain", "extras", "fp32"], every_arch=["plain"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_repeated_call_gives_what_a_first_call_gives(device, config, change):
    """The two have the same shapes, and other values, documents and addresses."""
    earlier = CHANGES[change](build(config, device, [5, 140, 30]))
    later = build(config, device, [70, 0, 105])
    later = CHANGES[change](later.but(query=later.query.flip(0), key=later.key * 2, grad_out=-later.grad_out))
    forget()
    expected = later.run()
    forget()
    earlier.run()
    assert_same_bits(later.run(), expected)


def test_a_repeated_call_checks_storage_and_offsets(device):
    case = build("plain", device, [3, 5]).but(cu_seqlens=offsets([3, 5]))
    case.forward()
    with pytest.raises(ValueError, match="cu_seqlens must not pass"):
        case.but(cu_seqlens=offsets([3, 6])).forward()
    case.key.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="key has a storage of 64 bytes"):
        case.forward()


@pytest.mark.xdist_group("plain")
@pytest.mark.every_arch
def test_a_warm_forward_and_backward_enter_few_functions(device):
    """About half of them are `torch.autograd.grad`'s own."""
    case = build("plain", device, [5, 70])
    with torch.autograd.set_multithreading_enabled(False):
        call = host.make_calls(case.query, case.key, case.value, case.cu_seqlens)["function, both"]
        call()
        assert 50 < host.count_calls(call) <= 130
