"""bench/gpu_check.sh, with a stand-in for Python that notes each command. Time on a GPU is too dear for a typo."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import auto_step
import missing_peers
import run
from cases import linear
from peers import PEERS, Skip
from steps import model
from test_docs import ROOT, options_of

STEPS = re.findall(r"(?m)^step_([\w-]+)\(\)", (ROOT / "bench/gpu_check.sh").read_text())
STAND_IN = """#!/usr/bin/env bash
words=$*
echo "${*@Q}" >>"$NOTES"
[[ $* != *"${FAIL:-nothing}"* ]] || { echo "no luck in /home/someone/file.py"; exit 1; }
[[ $1 != bench/missing_peers.py ]] || echo "MISSING PEERS: flash-3."
[[ $* != *"${INTERRUPT:-nothing}"* ]] || { kill -INT "$(cut -d ' ' -f 6 /proc/$$/stat)"; exit 130; }
# The card is sampled beside the step.
[[ $* != *"${BUSY:-nothing}"* ]] || { touch "$NOTES.busy"; until [[ -e $NOTES.sampled ]]; do sleep 0.01; done; }
while (($#)); do
  [[ $1 != --target ]] || mkdir "$2"
  [[ $1 != --out ]] || echo table >"${2%.md}.md"
  shift
done
[[ $words != *"${SLOW:-nothing}"* ]] || exit 124
"""
NVIDIA_SMI = """#!/usr/bin/env bash
[[ $* == *--loop* ]] || { echo "Some card, 1980 MHz"; exit; }
[[ -n $BUSY ]] || exit
until [[ -e $NOTES.busy ]]; do sleep 0.01; done
printf '%s\\n' '345, 0' '1980, 100' '1410, 99' '[N/A], 100' '1755, 60'
touch "$NOTES.sampled"
"""


@pytest.fixture
def check(tmp_path):
    """Runs the script. Returns how it ended, and the words of each command that it gave."""
    for name, text in (("python", STAND_IN), ("compute-sanitizer", STAND_IN), ("nvidia-smi", NVIDIA_SMI)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    notes = tmp_path / "notes"
    places = {"PYTHON": tmp_path / "python", "NOTES": notes, "BUILD_DIR": tmp_path / "build"}

    def call(**settings):
        notes.write_text("")
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | places | settings
        command = ["env", "--default-signal=INT", "bash", ROOT / "bench/gpu_check.sh", tmp_path / "out"]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)
        return ended, [shlex.split(line) for line in notes.read_text().splitlines()]

    return call


def results(tmp_path):
    (path,) = (tmp_path / "out").iterdir()
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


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
    files = results(tmp_path)
    assert files.keys() == {"gpu-check.txt", "gpu-build.txt", "gpu-tests.txt", "gpu-heads.txt", "gpu-linear.md"}
    assert files["gpu-heads.txt"].startswith("heads: FAILED") and "no luck in file.py" in files["gpu-heads.txt"]


def test_steps_that_cannot_start_are_named(check):
    assert "Not run: STEPS='tests cpu'" in check(STEPS="tests cpu", FAIL="pip")[0].stdout
    assert "Not run: STEPS='tests cpu'" in check(STEPS="build tests cpu", TIME_LIMIT="40")[0].stdout
    assert "there is no step test" in check(STEPS="test")[0].stderr


def test_a_step_that_is_cut_short_says_so_in_its_table_until_it_is_run_again(check, tmp_path):
    ended, _ = check(STEPS="bench host", SLOW="bench/run.py")
    files = results(tmp_path)
    assert ended.returncode == 1 and "bench: CUT SHORT" in files["gpu.md"] and "host: passed" in files["gpu-host.md"]
    assert "Cut short: STEPS='bench'" in ended.stdout and "Cut short: STEPS='bench'" in files["gpu-check.txt"]
    check(STEPS="bench")
    assert results(tmp_path).keys() == files.keys() - {"gpu-bench.txt"} and "CUT" not in results(tmp_path)["gpu.md"]


def test_a_step_that_fails_when_it_is_run_again_loses_no_result(check, tmp_path):
    check(STEPS="bench")
    table = results(tmp_path)["gpu.md"]
    for way in ("SLOW", "FAIL"):
        check(STEPS="bench", **{way: "bench/run.py"})
        assert results(tmp_path)["earlier-gpu.md"] == table
    check(STEPS="bench")
    assert "earlier-gpu.md" not in results(tmp_path)


def test_an_interrupt_ends_the_call_with_its_summary(check, tmp_path):
    ended, _ = check(STEPS="bench host", INTERRUPT="bench/run.py")
    assert "Cut short: STEPS='bench'" in ended.stdout and "Not run: STEPS='host'" in results(tmp_path)["gpu-check.txt"]


def test_the_results_have_the_missing_peers_and_the_clock_rate_under_load(check, tmp_path):
    check(STEPS="build")
    ended, _ = check(STEPS="bench", BUSY="bench/run.py")
    files = results(tmp_path)
    assert ended.stdout.startswith("MISSING PEERS: flash-3.")
    assert files["gpu-check.txt"].startswith("MISSING PEERS: flash-3.\nSome card, 1980 MHz")
    assert "MISSING PEERS" in files["gpu.md"] and "at 1755 MHz while busy (1410 to 1980)" in files["gpu.md"]


def test_the_largest_test_runs_alone(check):
    runs = [words for words in check()[1] if "pytest" in words]
    alone = {words[words.index("-k") + 1] for words in runs if "-n" not in words}
    (name,) = alone
    assert f"def test_tensors_{name}(" in (ROOT / "tests/gpu/test_hardware.py").read_text()
    assert {words[words.index("-k") + 1] for words in runs if "-n" in words} == {f"cuda and not {name}"}


@pytest.mark.parametrize("peer", missing_peers.MODULES)
def test_a_peer_is_called_missing_for_the_module_that_the_benchmark_imports(peer, monkeypatch):
    module = missing_peers.MODULES[peer]
    monkeypatch.setattr(missing_peers, "MODULES", {peer: module})
    monkeypatch.setitem(sys.modules, module, sys)
    assert missing_peers.find_missing() == []
    monkeypatch.setitem(sys.modules, module, None)
    assert missing_peers.find_missing() == [peer]
    monkeypatch.delitem(sys.modules, "peers.cudnn_ragged", raising=False)
    options = ["--device", "cuda", *["--linear"] * (peer in linear.PEERS)]
    cases = run.choose_cases(run.make_parser().parse_args(options), [])
    with pytest.raises(Skip, match=f"no module {module}"):
        (PEERS | linear.PEERS)[peer](cases[-1 if peer == "causal-conv1d" else 0], None)


def test_the_step_under_packattn_auto_needs_neither_trl_nor_datasets(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    for name in ("trl", "datasets", "steps.trainer_steps"):
        monkeypatch.setitem(sys.modules, name, None)
    options = ["--device", "cpu", "--layers", "1", "--scale", "0.02", "--rounds", "1", "--batches", "2"]
    auto_step.main([*options, "--cases", "sft", "dpo", "--out", str(tmp_path / "auto")])
    steps = json.loads((tmp_path / "auto.json").read_text())["steps"]
    assert [step["case"] for step in steps] == ["sft", "dpo"] and "speed-up" in (tmp_path / "auto.md").read_text()
    assert all(0 < step["tokens_computed"] < step["tokens_given"] for step in steps)
