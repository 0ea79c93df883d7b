"""`python -m packattn run COMMAND...`: run a command whose Python processes all have the transformers backends.

This folder goes first on the command's `PYTHONPATH`, so each Python starts by importing `sitecustomize.py` from it.
Any other module here would hide the user's module of that name.
"""

import argparse
import os
import signal
from pathlib import Path
from typing import NoReturn

# The statuses that a shell gives.
NOT_FOUND, NOT_RUNNABLE = 127, 126


def run(arguments: list[str]) -> NoReturn:
    """Become the command, which so keeps this process's id, streams and signals, and gives its exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m packattn run",
        usage="%(prog)s COMMAND [ARGUMENT ...]",
        description="Run a command with packattn's transformers backends in every Python process that it starts.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: trl sft --config a.yaml")
    command = parser.parse_args(arguments).command
    if command[:1] == ["--"]:
        del command[0]
    if not command or not command[0]:
        parser.error("COMMAND is missing")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    # Python ignores these two, and the command would inherit that.
    before = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except OSError as error:
        for number, handler in before.items():
            signal.signal(number, handler)
        hint = f". To run a script, write: {parser.prog} python {command[0]}" if command[0].endswith(".py") else ""
        status = NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE
        parser.exit(status, f"{parser.prog}: cannot run {command[0]!r}: {error.strerror}{hint}\n")
