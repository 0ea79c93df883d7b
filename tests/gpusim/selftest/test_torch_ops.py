"""Torch's own operators give the same results, shapes and strides behind CUDA tensors as on the CPU."""

import pytest
import torch

CASES = {
    "empty": lambda x: x[:0].clone().sum(0),
    "empty copy": lambda x: torch.zeros_like(x[:0]).copy_(x[:0]),
    "out": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "bits": lambda x: ((x > 0) & True | False).long() & 3,
    "arange": lambda x: torch.arange(2, 9, device=x.device),
    "scan": lambda x: x.flip(-1).cummin(-1).values.cumsum(0),
    "search": lambda x: torch.searchsorted(x[0].sort().values, x),
    "scatter": lambda x: x.new_zeros(4, 6).scatter_add_(1, x.argsort(1), x),
    "index": lambda x: x[[3, 0]][:, x[0] > 0],
    "strides": lambda x: x.T.bfloat16() * 2,
    "pad": lambda x: torch.nn.functional.pad(x, (1, 2)).roll(1, -1),
    "foreach": lambda x: torch._foreach_mul([x, x], 2)[1],
    "rms_norm gradient": lambda x: torch.autograd.grad(torch.rms_norm(x.requires_grad_(), [6])[0, 0], x)[0],
    "depthwise gradient": lambda x: torch.autograd.grad(
        torch.conv1d(x[None], x.requires_grad_()[:, None, :3], groups=4).sum(), x
    )[0],
    "repeat": lambda x: torch.repeat_interleave((x[0] > 0).long() + 1),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_cpu(name):
    x = torch.randn(4, 6)
    got, expected = CASES[name](x.cuda()), CASES[name](x)
    assert got.is_cuda and got.stride() == expected.stride() and torch.equal(got.cpu(), expected)


def test_mixed_devices_raise():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.parametrize(
    "draw", [lambda x: torch.randint(2**62, x.shape, device="cuda"), torch.randn_like, torch.nn.functional.dropout]
)
def test_random_ops_follow_the_cuda_generator(draw):
    x = torch.ones(64, device="cuda")
    torch.manual_seed(1)
    cpu_state, first, state, second = torch.get_rng_state(), draw(x), torch.cuda.get_rng_state(), draw(x)
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(x), second) and not torch.equal(first, second)
    torch.cuda.manual_seed(1)
    assert torch.equal(draw(x), first) and torch.equal(torch.get_rng_state(), cpu_state)


def test_peak_memory_and_pinning():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(1000, device="cuda")
    assert torch.ones(3).pin_memory().is_pinned() and not torch.ones(3).is_pinned()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4096)


@pytest.mark.caching_allocator
@pytest.mark.parametrize("name", CASES)
def test_matches_the_cpu_in_a_stream_that_is_held(name):
    x, on_gpu = torch.randn(4, 6), torch.zeros(4, 6, device="cuda")
    torch.cuda._sleep(1)
    got, expected = CASES[name](on_gpu.copy_(x.pin_memory(), non_blocking=True)), CASES[name](x)
    assert got.stride() == expected.stride() and torch.equal(got.cpu(), expected)


def test_a_graph_is_refused_without_the_caching_allocator():
    with pytest.raises(RuntimeError, match="caching_allocator"):
        torch.cuda.CUDAGraph().capture_begin()
