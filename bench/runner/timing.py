"""The passes that are timed, and the clocks."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runner.checking import Inputs

SAMPLE_SECONDS = 0.02


def forward(attend: Callable[..., Tensor], inputs: Inputs) -> list[Tensor]:
    return [attend(*inputs.leaves)]


def both(attend: Callable[..., Tensor], inputs: Inputs) -> list[Tensor]:
    out = attend(*inputs.leaves)
    return [out.detach(), *torch.autograd.grad(out, inputs.leaves, inputs.grad)]


def both_by_backward(attend: Callable[..., Tensor], inputs: Inputs) -> list[Any]:
    """As a training loop does it: `.backward()`, and gradients that are set to None before the next call."""
    out = attend(*inputs.leaves)
    out.backward(inputs.grad)
    gradients = [leaf.grad for leaf in inputs.leaves]
    for leaf in inputs.leaves:
        leaf.grad = None
    return [out.detach(), *gradients]


PASSES = {"forward": forward, "both": both}


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


def wall_time(device: str, call: Callable[[], Any]) -> tuple[Any, float]:
    synchronize(device)
    start = time.perf_counter()
    result = call()
    synchronize(device)
    return result, time.perf_counter() - start


def sample(device: str, call: Callable[[], Any], calls: int) -> float:
    """Seconds a call, over calls made back to back."""

    def repeat() -> None:
        for _ in range(calls):
            call()

    if device == "cpu":
        return wall_time(device, repeat)[1] / calls
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # An untimed call fills the queue, so that the host's time shows only where the GPU has to wait for it.
    call()
    start.record()
    repeat()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def quick_time(device: str, call: Callable[[], Any]) -> float:
    """Seconds a call, well enough to choose between a contender's settings."""
    calls = math.ceil(SAMPLE_SECONDS / sample(device, call, 1))
    return min(sample(device, call, calls) for _ in range(2))


def peak_memory(device: str, call: Callable[[], Any]) -> int:
    """The most bytes that torch's allocator holds for the call, results included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
