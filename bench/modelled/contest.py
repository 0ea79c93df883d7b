"""Checks the contenders of one case on the simulator, and reads each one's time off the clock."""

import re
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from cases.workloads import Case
from gpusim import COUNTERS
from modelled.clock import Launch, run_once, seconds, tuning_by_the_clock
from modelled.share import Share
from modelled.tuning import tuned_fla, tuned_flex
from packattn.triton_kernels.pieces import rule
from runner.checking import Inputs
from runner.measure import Announce, Suite, absence, draw_inputs, without_dropout
from runner.timing import both, peak_memory


def kernel_name(symbol: str) -> str:
    """A C++ kernel's name without its namespaces, template arguments and parameters."""
    found = re.search(r"(\w+)[<(]", torch._C._demangle(symbol)) if symbol.startswith("_Z") else None
    return found[1] if found else symbol


def whole_card(launch: Launch, share: Share) -> Launch:
    """The counts of all the parts. Work that does not grow with the heads is counted once for each."""
    return {
        "name": kernel_name(launch["name"]),
        "seconds": launch["seconds"] * share.scale,
        "blocks_per_sm": launch["blocks_per_sm"],
        "busy": {unit: round(busy, 3) for unit, busy in launch["busy"].items()},
        **{counter: launch[counter] * share.parts for counter in COUNTERS},
    }


def cut_as_on_the_whole_card(share: Share) -> AbstractContextManager[Any]:
    """A share has few key heads, so the backward would cut its walks finer than it cuts those of the whole case."""
    return mock.patch.object(rule, "PROCESSORS", rule.PROCESSORS // share.parts)


def expected_on_host(case: Case, inputs: Inputs, suite: Suite) -> list[Tensor]:
    on_host = Inputs([leaf.detach().cpu() for leaf in inputs.leaves], inputs.grad.cpu())
    return suite.expected_results(replace(case, shape=replace(case.shape, device="cpu")), on_host)


def model(name: str, case: Case, inputs: Inputs, expected: list[Tensor], suite: Suite, share: Share) -> dict[str, Any]:
    """One contender's entry. A single call is both checked and timed, unless it has dropout."""
    started, calls = time.process_time(), []
    attend = suite.contenders[name](case, inputs)
    peak = peak_memory("cuda", lambda: calls.append(run_once(attend, inputs)))
    results, forward, backward = calls[0]
    if case.shape.dropout:
        results = both(suite.contenders[name](without_dropout(case), inputs), inputs)
    error = suite.check_results(case.shape, [result.cpu() for result in results], expected)
    forward, backward = ([whole_card(launch, share) for launch in launches] for launches in (forward, backward))
    times = {"forward": seconds(forward), "both": seconds(forward + backward)}
    return {
        "error": error,
        "peak_bytes": peak * share.parts,
        "cpu_seconds": time.process_time() - started,
        **({"kernels": attend.kernels()} if hasattr(attend, "kernels") else {}),
        **{step: {"median": each, "low": each, "high": each, "samples": 1} for step, each in times.items()},
        "launches": {"forward": forward, "backward": backward},
    }


def contest(
    share: Share, case: Case, names: list[str], rounds: int, announce: Announce, suite: Suite
) -> dict[str, Any]:
    announce(None)
    torch.manual_seed(0)
    part, entries = share.of(case), {}
    inputs = draw_inputs(part, suite)
    expected = expected_on_host(without_dropout(part), inputs, suite)
    with torch.autograd.set_multithreading_enabled(False), tuning_by_the_clock(), cut_as_on_the_whole_card(share):
        for name in names:
            announce(name)
            try:
                entries[name] = model(name, part, inputs, expected, suite, share)
            except Exception as error:
                entries[name] = absence(name, error)
    return {"contenders": entries, "modelled": True, "least_bytes": case.least_bytes()}


def modelled_suite(suite: Suite, share: Share) -> Suite:
    contenders = {**suite.contenders, "fla": tuned_fla, "flex-tuned": tuned_flex}
    return suite._replace(contenders=contenders, contest=partial(contest, share))
