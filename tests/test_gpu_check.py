"""bench/gpu_check.sh, with a stand-in for Python that notes each command. Time on a GPU is too dear for a typo."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "bench"))

import model
import run
from test_docs import ROOT, options_of

STEPS = re.findall(r"(?m)^step_([\w-]+)\(\)", (ROOT / "bench/gpu_check.sh").read_text())
STAND_IN = """#!/usr/bin/env bash
echo "${*@Q}" >>"$NOTES"
[[ $* != *"${FAIL:-nothing}"* ]] || { echo "no luck in /home/someone/file.py"; exit 1; }
while (($#)); do
  [[ $1 != --target ]] || mkdir "$2"
  [[ $1 != --out ]] || echo table >"${2%.md}.md"
  shift
done
"""


@pytest.fixture
def check(tmp_path):
    """Runs the script. Returns how it ended, and the words of each command that it gave."""
    for name in ("python", "compute-sanitizer"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    notes = tmp_path / "notes"
    places = {"PYTHON": tmp_path / "python", "NOTES": notes, "BUILD_DIR": tmp_path / "build"}

    def call(**settings):
        notes.write_text("")
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | places | settings
        ended = subprocess.run(
            ["bash", ROOT / "bench/gpu_check.sh", tmp_path / "out"], env=environment, capture_output=True, text=True
        )
        return ended, [shlex.split(line) for line in notes.read_text().splitlines()]

    return call


def test_every_step_runs_is_documented_and_gives_commands_that_exist(check):
    ended, commands = check()
    assert ended.returncode == 0 and sorted(re.findall(r"(?m)^([\w-]+): passed", ended.stdout)) == sorted(STEPS)
    manual = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8").partition("## Checking a GPU")[2]
    assert re.findall(r"(?m)^\| `([\w-]+)` \|", manual) == re.findall(r"(?m)^== ([\w-]+) \(", ended.stdout)
    for program, *arguments in commands:
        assert all((ROOT / word).exists() for word in (program, *arguments) if word.startswith(("bench/", "tests")))
        if program == "bench/run.py" and "--model" in arguments:
            parser = argparse.ArgumentParser()
            model.add_arguments(parser)
            parser.parse_args([word for word in arguments if word != "--model"])
        elif program == "bench/run.py":
            assert run.choose_cases(run.make_parser().parse_args(arguments), [])
        elif program.startswith("bench/") and arguments:
            assert {word for word in arguments if word.startswith("--")} <= options_of(ROOT / program, arguments)


def test_steps_run_one_at_a_time_on_one_build_and_a_failure_stops_no_other(check, tmp_path):
    def builds(commands):
        return sum("pip" in words for words in commands)

    assert builds(check(STEPS="tests")[1]) == 1
    ended, commands = check(STEPS="heads linear", FAIL="size-512")
    assert ended.returncode == 1 and builds(commands) == 0
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert files.keys() == {"gpu-build.txt", "gpu-tests.txt", "gpu-heads.txt", "gpu-linear.md"}
    assert files["gpu-heads.txt"].startswith("heads: FAILED") and "no luck in file.py" in files["gpu-heads.txt"]


def test_steps_that_cannot_start_are_named(check):
    assert "Not run: STEPS='tests cpu'" in check(STEPS="tests cpu", FAIL="pip")[0].stdout
    assert "Not run: STEPS='tests cpu'" in check(STEPS="build tests cpu", TIME_LIMIT="50")[0].stdout
    assert "there is no step test" in check(STEPS="test")[0].stderr
