"""Measures in a child process, so that a contender that crashes or faults on the GPU loses only its own entry."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from typing import Any

from measure import ATTENTION, Suite, describe, measure
from workloads import Case


def serve(cases: list[Case], names: list[str], rounds: int, suite: Suite, parent: Connection) -> None:
    # The parent handles an interrupt.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Silences the profiler that counts the CPU's memory.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        for case in cases:
            parent.send(("result", measure(case, names, rounds, lambda name: parent.send(("running", name)), suite)))
    except Exception as error:
        parent.send(("fault", describe(error)))


def measure_all(
    cases: list[Case], names: list[str], rounds: int, progress: Callable[[Case, str], None], suite: Suite = ATTENTION
) -> Generator[dict[str, Any], None, None]:
    """Yield each case's result. A contender that ends the process stays out from then on."""
    context = multiprocessing.get_context("spawn")
    crashed: dict[str, dict[str, str]] = {}
    cases = list(cases)
    while cases:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(
            target=serve, args=(cases, [n for n in names if n not in crashed], rounds, suite, theirs)
        )
        child.start()
        theirs.close()
        running = None
        try:
            while cases:
                kind, message = ours.recv()
                if kind == "fault":
                    break
                if kind == "running":
                    running = message
                    progress(cases[0], running or "reference")
                else:
                    cases.pop(0)
                    message["contenders"] |= crashed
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
            crashed[running] = {"failed": f"ended the process on {cases[0].workload}: {message}"}
