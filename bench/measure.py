"""Checks and times the contenders on one case."""

import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from checking import Inputs, check_results, expected_results, random_inputs
from peers import CONTENDERS, Attend, Skip
from ratios import OURS
from workloads import Case

# More than the cache of either device. Inputs rotate through twice this, in at most MAX_INPUT_SETS.
CACHE_BYTES = 64 * 2**20
MAX_INPUT_SETS = 16
SAMPLE_SECONDS = 0.02
QUICK_SETUP_SECONDS = 1
# A peer this many times slower than the fastest one keeps its first sample.
FAR_BEHIND = 4


class Suite(NamedTuple):
    """What depends on the operator that is timed."""

    contenders: Mapping[str, Callable[[Any, Inputs], Attend]]
    random_inputs: Callable[[Any], Inputs]
    expected_results: Callable[[Any, Inputs], list[Tensor]]
    check_results: Callable[[Any, list[Tensor], list[Tensor]], float]


ATTENTION = Suite(CONTENDERS, random_inputs, expected_results, check_results)


def forward(attend: Attend, inputs: Inputs) -> list[Tensor]:
    return [attend(*inputs.leaves)]


def both(attend: Attend, inputs: Inputs) -> list[Tensor]:
    out = attend(*inputs.leaves)
    return [out.detach(), *torch.autograd.grad(out, inputs.leaves, inputs.grad)]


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


def describe(error: BaseException) -> str:
    """One short line. Compilers put the cause last, and others put it first."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else f'{text[:170]} ... {text[-120:]}'}"


class Contest:
    """The contenders of one case. `announce` hears who runs next, so that a crash can be laid at the right door."""

    def __init__(self, case: Case, announce: Callable[[str | None], None], suite: Suite) -> None:
        self.case, self.device, self.announce, self.suite = case, case.shape.device, announce, suite
        announce(None)
        torch.manual_seed(0)
        sets = min(MAX_INPUT_SETS, 1 + math.ceil(2 * CACHE_BYTES / case.least_bytes()["forward"]))
        self.inputs = [suite.random_inputs(case.shape) for _ in range(sets)]
        self.rotation = itertools.cycle(self.inputs)
        # No two contenders drop the same weights, so they are checked without dropout.
        self.checked_case = replace(case, shape=replace(case.shape, dropout=0.0))
        self.expected = suite.expected_results(self.checked_case, self.inputs[0])
        self.functions: dict[str, Attend] = {}
        self.entries: dict[str, dict[str, Any]] = {}
        self.samples: dict[tuple[str, str], list[float]] = {}

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Drop a contender that raises, with the reason."""
        self.announce(name)
        try:
            yield
        except Exception as error:
            if name == OURS:
                traceback.print_exc()
            self.functions.pop(name, None)
            self.entries[name] = {"skipped": str(error)} if isinstance(error, Skip) else {"failed": describe(error)}
        # A fault that has broken the device raises here, and ends the process.
        synchronize(self.device)

    def admit(self, name: str) -> None:
        """Set a contender up, check it and take its first samples."""
        inputs = self.inputs[0]
        prepare = partial(self.suite.contenders[name], self.case, inputs)
        attend, setup = wall_time(self.device, prepare)
        if setup < QUICK_SETUP_SECONDS:
            # Again, without what only a first use costs.
            attend, setup = wall_time(self.device, prepare)
        call = partial(both, attend, inputs)
        results, first_seconds = wall_time(self.device, call)
        if self.case.shape.dropout:
            results = both(self.suite.contenders[name](self.checked_case, inputs), inputs)
        error = self.suite.check_results(self.case.shape, results, self.expected)
        del results
        peak = peak_memory(self.device, call)
        self.entries[name] = {"error": error, "peak_bytes": peak, "setup": setup, "first_call": first_seconds}
        self.functions[name] = attend
        for step in PASSES:
            self.samples[name, step] = [self.sample(name, step, 1)]

    def sample(self, name: str, step: str, calls: int) -> float:
        run, attend = PASSES[step], self.functions[name]
        return sample(self.device, lambda: run(attend, next(self.rotation)), calls)

    def race(self, step: str, rounds: int) -> None:
        """Sample the contenders in turn. The first samples only size the others."""
        first = {name: self.samples[name, step][0] for name in self.functions}
        best = min((seconds for name, seconds in first.items() if name != OURS), default=math.inf)
        close = [name for name in first if name == OURS or first[name] < max(FAR_BEHIND * best, SAMPLE_SECONDS)]
        for name in close:
            self.samples[name, step].clear()
        for index in range(rounds):
            for name in close[:: (-1) ** index]:
                if name in self.functions:
                    with self.turn(name):
                        self.samples[name, step].append(
                            self.sample(name, step, math.ceil(SAMPLE_SECONDS / first[name]))
                        )


def measure(
    case: Case, names: list[str], rounds: int, announce: Callable[[str | None], None], suite: Suite = ATTENTION
) -> dict[str, Any]:
    """The case and each contender's entry, as they are saved. Times are in seconds."""
    # A model hands its backward to autograd's thread once a step, and not once for each attention.
    with torch.autograd.set_multithreading_enabled(False):
        contest = Contest(case, announce, suite)
        for name in names:
            with contest.turn(name):
                contest.admit(name)
        for step in PASSES:
            contest.race(step, rounds)
    for name, step in itertools.product(contest.functions, PASSES):
        samples = contest.samples[name, step]
        spread = {"low": min(samples), "high": max(samples), "samples": len(samples)}
        contest.entries[name][step] = {"median": statistics.median(samples), **spread}
    return {
        "variant": case.variant,
        "workload": case.workload,
        "title": str(case.shape),
        "shape": asdict(case.shape),
        "documents": len(case.lengths),
        "longest": max(case.lengths),
        "target": case.target,
        "flops": case.flops(),
        "h100_floor": case.h100_floor() if case.shape.device == "cuda" else None,
        "contenders": contest.entries,
    }
