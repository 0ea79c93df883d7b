"""Two GPUs in one process: every launch goes to its tensors' device, and to the current stream there."""

import pytest
import torch

from configs import build, each_config
from linear import linear_oracle
from oracle import assert_accurate, assert_same_bits
from test_streams import SLOW_CYCLES

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


@pytest.fixture(params=[0, 1], ids=["on cuda:0", "on cuda:1"])
def home(request):
    """A device that is not the current one."""
    with torch.cuda.device(1 - request.param):
        yield f"cuda:{request.param}"
        assert torch.cuda.current_device() == 1 - request.param


@each_config(["plain", "fp32"])
def test_tensors_on_a_device_that_is_not_current(home, config):
    case = build(config, home, [5, 300])
    result = case.run()
    assert_accurate(case, result)
    assert_same_bits(case.run(), result)  # A warm call has another launcher.


def test_a_tree_on_the_host_goes_to_its_tensors_device(home):
    case = build("plain", home, [5, 140, 9], parents=[-1, 0, 0])
    assert_accurate(case, case.but(cu_seqlens=case.cu_seqlens.cpu(), parents=case.parents.cpu()).run())


@pytest.mark.parametrize("config", ["delta", "conv"])
def test_linear_operators_on_a_device_that_is_not_current(home, config):
    linear_oracle.assert_accurate(linear_oracle.build(config, home, [5, 40]))


@pytest.mark.caching_allocator
def test_a_device_that_is_not_current_keeps_to_its_own_current_stream(home):
    case, current = build("plain", home, [5, 140]), torch.cuda.current_device()
    expected, late = case.run(), case.but(query=torch.zeros_like(case.query))
    torch.cuda.synchronize(home)
    with torch.cuda.stream(torch.cuda.Stream(home)):
        torch.cuda._sleep(SLOW_CYCLES)
        late.query.copy_(case.query)
        with torch.cuda.device(current):
            result = late.run()
    torch.cuda.synchronize(home)
    assert_same_bits(result, expected)


@pytest.mark.parametrize("name", ["key", "cu_seqlens"])
def test_an_input_on_the_other_device_is_named(name):
    case = build("plain", "cuda:0", [3, 5])
    with pytest.raises(ValueError, match=name):
        case.but(**{name: getattr(case, name).to("cuda:1")}).forward()
