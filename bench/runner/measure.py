"""Checks and times the contenders on one case."""

import itertools
import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from activations import recorded_inputs
from cases.workloads import Case
from peers import CONTENDERS, Attend, Skip
from reporting.ratios import OURS
from runner.checking import Inputs, check_results, expected_results, random_inputs
from runner.timing import PASSES, SAMPLE_SECONDS, both, both_by_backward, peak_memory, sample, synchronize, wall_time

# More than the cache of either device. Inputs rotate through twice this, in at most MAX_INPUT_SETS.
CACHE_BYTES = 64 * 2**20
MAX_INPUT_SETS = 16
QUICK_SETUP_SECONDS = 1
# A peer this many times slower than the fastest one keeps its first sample.
FAR_BEHIND = 4


Announce = Callable[[str | None], None]


class Suite(NamedTuple):
    """What depends on the operator that is timed, and on the clock."""

    contenders: Mapping[str, Callable[[Any, Inputs], Attend]]
    random_inputs: Callable[[Any], Inputs]
    expected_results: Callable[[Any, Inputs], list[Tensor]]
    check_results: Callable[[Any, list[Tensor], list[Tensor]], float]
    contest: Callable[..., dict[str, Any]] | None = None
    """In place of `timed_contest`."""


ATTENTION = Suite(CONTENDERS, random_inputs, expected_results, check_results)


def describe(error: BaseException) -> str:
    """One short line. Compilers put the cause last, and others put it first."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else f'{text[:170]} ... {text[-120:]}'}"


def absence(name: str, error: Exception) -> dict[str, str]:
    """The entry of a contender that raised."""
    if name == OURS:
        traceback.print_exception(error)
    return {"skipped": str(error)} if isinstance(error, Skip) else {"failed": describe(error)}


def draw_inputs(case: Case, suite: Suite) -> Inputs:
    return recorded_inputs(case) if case.shape.real_activations else suite.random_inputs(case.shape)


def without_dropout(case: Case) -> Case:
    """No two contenders drop the same weights, so they are checked on this."""
    return replace(case, shape=replace(case.shape, dropout=0.0))


class Contest:
    """The contenders of one case. `announce` hears who runs next, so that a crash can be laid at the right door."""

    def __init__(self, case: Case, announce: Announce, suite: Suite) -> None:
        self.case, self.device, self.announce, self.suite = case, case.shape.device, announce, suite
        announce(None)
        torch.manual_seed(0)
        sets = min(MAX_INPUT_SETS, 1 + math.ceil(2 * CACHE_BYTES / case.least_bytes()["forward"]))
        self.inputs = [draw_inputs(case, suite) for _ in range(sets)]
        self.passes = PASSES | {"both": both_by_backward if case.shape.backward_loop else both}
        self.rotation = itertools.cycle(self.inputs)
        self.checked_case = without_dropout(case)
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
            self.functions.pop(name, None)
            self.entries[name] = absence(name, error)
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
        call = partial(self.passes["both"], attend, inputs)
        results, first_seconds = wall_time(self.device, call)
        if self.case.shape.dropout:
            results = both(self.suite.contenders[name](self.checked_case, inputs), inputs)
        error = self.suite.check_results(self.case.shape, results, self.expected)
        del results
        peak = peak_memory(self.device, call)
        self.entries[name] = {"error": error, "peak_bytes": peak, "setup": setup, "first_call": first_seconds}
        if hasattr(attend, "kernels"):
            self.entries[name]["kernels"] = attend.kernels()
        self.functions[name] = attend
        for step in PASSES:
            self.samples[name, step] = [self.sample(name, step, 1)]

    def sample(self, name: str, step: str, calls: int) -> float:
        run, attend = self.passes[step], self.functions[name]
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


def timed_contest(case: Case, names: list[str], rounds: int, announce: Announce, suite: Suite) -> dict[str, Any]:
    # A model hands its backward to autograd's thread once a step, and not once for each attention.
    with torch.autograd.set_multithreading_enabled(case.shape.backward_loop):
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
    return {"contenders": contest.entries}


def measure(case: Case, names: list[str], rounds: int, announce: Announce, suite: Suite = ATTENTION) -> dict[str, Any]:
    """The case and each contender's entry, as they are saved. Times are in seconds."""
    return {
        "variant": case.variant,
        "workload": case.workload,
        "title": str(case.shape),
        "shape": asdict(case.shape),
        "documents": len(case.lengths),
        "longest": max(case.lengths),
        "target": case.target,
        "mean_target": case.mean_target,
        "flops": case.flops(),
        "h100_floor": case.h100_floor() if case.shape.device == "cuda" else None,
        **(suite.contest or timed_contest)(case, names, rounds, announce, suite),
    }
