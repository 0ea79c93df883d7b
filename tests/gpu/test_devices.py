"""Two GPUs in one process: every launch goes to its tensors' device, and to the current stream there."""

import pytest
import torch

from configs import build, each_config
from oracle import assert_accurate, assert_same_bits
from test_streams import SLOW_CYCLES

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@each_config(["plain", "fp32"])
def test_tensors_on_a_device_that_is_not_current(other_device, config):
    case = build(config, other_device, [5, 300])
    result = case.run()
    assert_accurate(case, result)
    assert_same_bits(case.run(), result)  # A warm call has another launcher.


def test_a_tree_on_the_host_goes_to_its_tensors_device(other_device):
    case = build("plain", other_device, [5, 140, 9], parents=[-1, 0, 0])
    assert_accurate(case, case.but(cu_seqlens=case.cu_seqlens.cpu(), parents=case.parents.cpu()).run())


@pytest.mark.caching_allocator
def test_a_device_that_is_not_current_keeps_to_its_own_current_stream(other_device):
    case, current = build("plain", other_device, [5, 140]), torch.cuda.current_device()
    expected, late = case.run(), case.but(query=torch.zeros_like(case.query))
    torch.cuda.synchronize(other_device)
    with torch.cuda.stream(torch.cuda.Stream(other_device)):
        torch.cuda._sleep(SLOW_CYCLES)
        late.query.copy_(case.query)
        with torch.cuda.device(current):
            result = late.run()
    torch.cuda.synchronize(other_device)
    assert_same_bits(result, expected)


@pytest.mark.parametrize("name", ["key", "cu_seqlens"])
def test_an_input_on_the_other_device_is_named(name):
    case = build("plain", "cuda:0", [3, 5])
    with pytest.raises(ValueError, match=name):
        case.but(**{name: getattr(case, name).to("cuda:1")}).forward()
