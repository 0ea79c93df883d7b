"""Checks the Hopper backward's candidates, and times each against the default. docs/gpu.md describes them."""

import argparse
import math
import multiprocessing
import statistics
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import report
from checking import Inputs, WrongResult, check_results, expected_results, random_inputs
from measure import describe
from packattn.core.replay import forget
from peers import our_kernels, ours
from timing import both, sample
from workloads import WORKLOADS, Case, Shape, draw_lengths

DEFAULT = "default"
# Long enough for the GPU's clock to settle under its power limit.
SAMPLE_SECONDS = 0.1

Times = dict[str, list[float]]
"""By workload, the seconds of forward plus backward in each round."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["instruct", "chat", "skewed", "single"])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=9, metavar="N")
    parser.add_argument("--timeout", type=float, default=70, help="seconds to compile and check one row")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "gpu-candidates.md")


def list_rows() -> dict[str, list[str]]:
    """The candidates that each row of the table turns on."""
    from packattn.triton_kernels.hopper.config import Candidates

    names = [field.name for field in fields(Candidates)]
    return {DEFAULT: [], **{name: [name] for name in names}, "together": names}


def select(names: list[str]) -> None:
    from packattn.triton_kernels.hopper import config

    for width, settings in config.SETTINGS.items():
        config.SETTINGS[width] = settings._replace(candidates=config.Candidates(**dict.fromkeys(names, True)))
    config.configure.cache_clear()
    forget()


def make_call(case: Case, inputs: Inputs) -> Callable[[], list[Tensor]]:
    return partial(both, ours(case, inputs), inputs)


def check(cases: list[Case], names: list[str]) -> str:
    """What is wrong with these candidates' results, if anything."""
    try:
        select(names)
        inputs = random_inputs(cases[0].shape)
        if "Gluon" not in (kernels := our_kernels(cases[0].shape, inputs)):
            return f"the candidates are for the Gluon backward, and this GPU takes the {kernels}"
        for case in cases:
            call = make_call(case, inputs)
            results = call()
            check_results(case.shape, results, expected_results(case, inputs))
            if not all(map(torch.equal, results, call())):
                raise WrongResult(f"two runs on {case.workload} differ")
    except Exception as error:
        return describe(error)
    return ""


def check_apart(cases: list[Case], names: list[str], seconds: float) -> str:
    """In a process of its own, so that a fault or a hang ends only this row. This one must not have used the GPU."""
    with multiprocessing.get_context("fork").Pool(1) as process:
        try:
            return process.apply_async(check, (cases, names)).get(seconds)
        except multiprocessing.TimeoutError:
            return f"no result within {seconds:g} s"


def race(cases: list[Case], rows: dict[str, list[str]], rounds: int) -> dict[str, Times]:
    """Each round times every row, in the opposite order to the last, so that drift favours none."""
    inputs = random_inputs(cases[0].shape)
    calls = {case.workload: make_call(case, inputs) for case in cases}
    times: dict[str, Times] = {row: {workload: [] for workload in calls} for row in rows}
    counts = {workload: math.ceil(SAMPLE_SECONDS / sample("cuda", call, 1)) for workload, call in calls.items()}
    for index in range(rounds):
        for row in list(rows)[:: (-1) ** index]:
            select(rows[row])
            for workload, call in calls.items():
                times[row][workload].append(sample("cuda", call, counts[workload]))
    return times


def compare(row: str, times: Times, default: Times) -> dict[str, str]:
    """A row of the table. A gain or a loss counts only if every round shows it."""
    gains = {name: [old / new for old, new in zip(default[name], times[name], strict=True)] for name in times}
    cells = {name: report.digits(statistics.median(times[name]) * 1e3) for name in times}
    if row == DEFAULT:
        return {"candidate": row, **cells, "geometric mean": "", "verdict": ""}
    faster = [name for name in gains if min(gains[name]) > 1]
    slower = [name for name in gains if max(gains[name]) < 1]
    if slower:
        verdict = f"reject: slower on {', '.join(slower)}"
    else:
        verdict = f"adopt: faster on {', '.join(faster)}" if faster else "reject: no clear gain"
    medians = {name: statistics.median(gains[name]) for name in gains}
    return {
        "candidate": row,
        **{name: f"{cells[name]} ({medians[name]:.3f}x)" for name in times},
        "geometric mean": f"{statistics.geometric_mean(medians.values()):.3f}x",
        "verdict": verdict,
    }


def main(args: argparse.Namespace, shape: Shape) -> str | None:
    """Returns why the command failed, if it did."""
    torch.autograd.set_multithreading_enabled(False)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    cases = [Case("", name, shape, draw_lengths(WORKLOADS[name], shape.tokens, 0), None) for name in args.workloads]
    rows, faults = list_rows(), {}
    for row, names in rows.items():
        print(f"Checking {row}", flush=True)
        if fault := check_apart(cases, names, args.timeout):
            if row == DEFAULT:
                return f"Nothing was timed: {fault}"
            faults[row] = fault

    times = race(cases, {row: names for row, names in rows.items() if row not in faults}, args.rounds)
    run = report.environment("cuda")
    paragraphs = [
        f"# The Hopper backward's candidates on {run['hardware']}",
        report.heading(run),
        f"{shape}. Milliseconds of forward plus backward, and the speed-up over the default, as medians of"
        f" {args.rounds} rounds. A verdict counts a gain or a loss only if every round shows it.",
        report.table([compare(row, times[row], times[DEFAULT]) for row in times]),
        *(f"{row} failed its check and was not timed: {fault}" for row, fault in faults.items()),
    ]
    text = "\n\n".join(paragraphs) + "\n"
    print(text)
    args.out.write_text(text)
    return f"Failed: {', '.join(faults)}" if faults else None
