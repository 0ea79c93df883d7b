"""Measures in a child process, so that a contender that crashes or faults on the GPU loses only its own entry."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from typing import Any

from cases import mma_sync
from cases.workloads import Case, Shape
from runner.measure import ATTENTION, Suite, describe, measure


def serve(jobs: list[tuple[Case, list[str]]], rounds: int, suite: Suite, parent: Connection) -> None:
    # The parent handles an interrupt.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Silences the profiler that counts the CPU's memory.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # The option is the whole run's.
    if jobs[0][0].shape.mma_sync:
        mma_sync.hold()
    try:
        for case, names in jobs:
            parent.send(("result", measure(case, names, rounds, lambda name: parent.send(("running", name)), suite)))
    except Exception as error:
        parent.send(("fault", describe(error)))


def measure_all(
    cases: list[Case],
    names: list[str],
    rounds: int,
    progress: Callable[[Case, str], None],
    suite: Suite = ATTENTION,
    timeout: float | None = None,
) -> Generator[dict[str, Any], None, None]:
    """Yield each case's result. A contender that ends the process or hangs stays out for the rest of that shape."""
    context = multiprocessing.get_context("spawn")
    crashed: dict[Shape, dict[str, dict[str, str]]] = {case.shape: {} for case in cases}
    cases = list(cases)
    while cases:
        ours, theirs = context.Pipe(duplex=False)
        jobs = [(case, [name for name in names if name not in crashed[case.shape]]) for case in cases]
        child = context.Process(target=serve, args=(jobs, rounds, suite, theirs))
        child.start()
        theirs.close()
        running = None
        try:
            while cases:
                if not ours.poll(timeout if running else None):
                    message: Any = f"stopped after {timeout} s"
                    break
                kind, message = ours.recv()
                if kind == "fault":
                    break
                if kind == "running":
                    running = message
                    progress(cases[0], running or "reference")
                else:
                    message["contenders"] |= crashed[cases.pop(0).shape]
                    yield message
        except EOFError:
            child.join()
            message = f"exit code {child.exitcode}"
        finally:
            child.terminate()
            child.join()
        if cases:
            if running is None:
                raise SystemExit(f"could not set up {cases[0].workload} ({cases[0].shape}): {message}")
            crashed[cases[0].shape][running] = {"failed": f"ended the process on {cases[0].workload}: {message}"}
