"""Reads the clock for a contender's call. Triton's and Inductor's autotuners choose by it too."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.runtime.benchmarking import benchmarker
from triton.runtime import Autotuner

import gpusim
from peers import Attend
from runner.checking import Inputs

Launch = dict[str, Any]
# An autotuner's launches, which are no part of the call that it tunes.
_trials: list[Launch] = []
# How many of each kernel's settings have been passed over.
faults: Counter[str] = Counter()


class Call(NamedTuple):
    results: list[Tensor]
    forward: list[Launch]
    backward: list[Launch]


def seconds(launches: list[Launch]) -> float:
    return sum(launch["seconds"] for launch in launches)


@contextmanager
def own_launches() -> Iterator[list[Launch]]:
    with gpusim.launches() as seen:
        _trials.clear()
        yield seen
    for trial in _trials:
        seen.remove(trial)


def run_once(attend: Attend, inputs: Inputs) -> Call:
    """Forward and backward. The inputs start outside L2, as the rotating ones of a real run do."""
    gpusim.flush_l2()
    with own_launches() as forward:
        out = attend(*inputs.leaves)
    with own_launches() as backward:
        gradients = torch.autograd.grad(out, inputs.leaves, inputs.grad)
    if not forward or not backward:
        raise RuntimeError("a pass ran on torch's own operators alone, which the clock does not see")
    return Call([out.detach(), *gradients], forward, backward)


def trial_milliseconds(fn: Callable[[], Any], **_: Any) -> float:
    gpusim.flush_l2()
    with gpusim.launches() as seen:
        fn()
    _trials.extend(seen)
    return 1e3 * seconds(seen)


def triton_trial(tuner: Autotuner, call: Callable[[], Any], quantiles: list[float]) -> list[float]:
    """A setting in which the simulator finds a fault, such as a race, is passed over. The report is on stderr."""
    try:
        milliseconds = trial_milliseconds(call)
    except RuntimeError as error:
        if not str(error).startswith("Triton Error [CUDA]"):
            raise
        faults[tuner.base_fn.__name__] += 1
        milliseconds = math.inf
    return [milliseconds] * len(quantiles)


@contextmanager
def tuning_by_the_clock() -> Iterator[None]:
    """No choice is kept on disk, where a later run on a real GPU would find it."""
    with (
        config.patch(autotune_local_cache=False),
        mock.patch.object(benchmarker, "benchmark", trial_milliseconds),
        mock.patch.object(Autotuner, "check_disk_cache", lambda tuner, key, configs, choose: choose()),
        mock.patch.object(Autotuner, "do_bench", triton_trial),
    ):
        yield
