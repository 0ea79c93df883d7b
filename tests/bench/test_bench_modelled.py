"""The benchmark by the simulator's clock: its command line, its share of a card, its labels and its saved tables."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from test_bench import chosen

import clock_errors
import heads_and_trees
import renew
import report
import run
from modelled import share
from reporting.ratios import timed

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "bench/results"
SAVED = sorted(path.stem for path in RESULTS.glob("modelled-*.json"))

# A peer that is right, and that tunes a kernel of its own. With no step it reads out of bounds, so one is best.
FLASH_3 = """
import torch, triton, triton.language as tl, packattn

@triton.autotune([triton.Config({"STEPS": steps}) for steps in (3000, 0, 1, 2000)], key=[], cache_results=True)
@triton.jit
def idle(value, STEPS: tl.constexpr):
    x = tl.load(value + (STEPS == 0))
    for _ in range(STEPS):
        x = tl.exp2(x)
    tl.store(value, x)

def flash_attn_varlen_func(q, k, v, cu_seqlens_q, **options):
    idle[(1,)](torch.zeros(1, device="cuda"))
    return packattn.varlen_attention(q, k, v, cu_seqlens_q)
"""
# One that lets documents see each other.
FLASH_2 = """
import packattn

def flash_attn_varlen_func(q, k, v, cu_seqlens_q, **options):
    return packattn.varlen_attention(q, k, v, cu_seqlens_q[[0, -1]])
"""


def saved(name):
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def on_cpu(case):
    return replace(case, shape=replace(case.shape, device="cpu"))


def model(arguments, folder):
    """Run the benchmark as from a shell that is not on the simulator."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GPUSIM")}
    environment["PYTHONPATH"] = os.pathsep.join([str(folder), environment["PYTHONPATH"]])
    command = [sys.executable, ROOT / "bench/run.py", *arguments.split(), "--out", folder / "result"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((folder / "result.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--modelled b200", "invalid choice: 'B200'"),
        ("--modelled --device cpu", "no clock for --device cpu"),
        ("--parts 2", "--parts needs --modelled"),
        ("--modelled --parts 3", "--parts (3) must divide the key heads (8)"),
        ("--modelled --parts 32 --key-heads 32", "at most 16"),
        ("--modelled --peers cudnn", "cudnn does not run with --modelled"),
        ("--modelled --peers fla", "fla needs --linear"),
        ("--peers flex-tuned", "flex-tuned needs --modelled"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run.main(arguments.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_module_that_was_not_built_for_the_simulator_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(share._C, "__file__", sys.executable)
    monkeypatch.setattr(share.torch.version, "cuda", "13.0")
    with pytest.raises(SystemExit, match="2"):
        run.main(["--modelled"])
    assert "tests/gpusim/run pip install" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "parts", "heads"),
    [
        ("", 4, (8, 2)),
        ("--heads 16 --key-heads 2", 2, (8, 1)),
        ("--variants small-heads", 3, (3, 1)),
        ("--variants standard small-heads", 1, (32, 8)),
    ],
)
def test_the_share_keeps_whole_groups_of_every_shape(arguments, parts, heads):
    cases = chosen("--device", "cuda", *arguments.split())
    for card, (_, multiprocessors) in share.CARDS.items():
        found = share.choose_share(card, None, cases)
        assert (found.parts, found.multiprocessors * parts, found.scale) == (parts, multiprocessors, 1)
        part = found.of(cases[0])
        assert (part.shape.heads, part.shape.key_heads, part.lengths) == (*heads, cases[0].lengths)


def test_an_uneven_share_is_scaled_to_the_card():
    eighth = share.Share("H100", 8)
    assert (eighth.multiprocessors, eighth.scale) == (16, 16 / 16.5)


@pytest.mark.parametrize("name", SAVED)
def test_saved_tables_have_packattn_and_a_peer_and_every_time_is_labelled(name):
    result = saved(name)
    text = report.markdown(result)
    assert text == (RESULTS / f"{name}.md").read_text(encoding="utf-8")
    assert all("packattn" in timed(each) and len(timed(each)) > 1 for each in result["results"])
    headings = {cell.strip() for line in re.findall(r"(?m)^\| workload .*", text) for cell in line.split("|")}
    timely = {heading for heading in headings if re.search(r"\b(ms|µs|speed-up|TFLOP/s)\b", heading)}
    assert {heading for heading in timely if not heading.startswith("modelled ")} == {"H100 floor ms"}
    assert "modelled" in result["hardware"] and "target" not in headings and "timed" not in text


def compare(monkeypatch, *paths):
    monkeypatch.setattr(sys, "argv", ["clock_errors.py", *map(str, paths)])
    clock_errors.main()


def test_the_clocks_error_is_against_the_measurement_of_the_same_case(monkeypatch, tmp_path, capsys):
    slower = saved("gpu")
    slower["results"] = slower["results"][1:2]
    slower["results"][0] |= {"modelled": True}
    slower["results"][0]["contenders"]["packattn"]["both"]["median"] *= 1.1
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    compare(monkeypatch, tmp_path / "slower.json", RESULTS / "gpu-variants.json", RESULTS / "gpu.json")
    [row] = [line for line in capsys.readouterr().out.splitlines() if "packattn" in line]
    assert "short" in row and re.findall(r"\((.*?)\)", row) == ["+0%", "+15%", "+10%"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["modelled-a100", "gpu"], "different cards: A100, H100"),
        (["gpu"], "no case is both"),
        (["cpu-steps"], "holds no timings"),
    ],
)
def test_results_that_cannot_be_compared_are_refused(monkeypatch, capsys, names, message):
    with pytest.raises(SystemExit, match="2"):
        compare(monkeypatch, *(RESULTS / f"{name}.json" for name in names))
    assert message in capsys.readouterr().err


def test_renewing_replaces_packattn_and_says_where_the_peers_are_from():
    old, new = saved("modelled-h100"), saved("modelled-h100")
    old.pop("peers_from", None)
    new["date"] = "2030-01-01"
    for result in new["results"]:
        result["contenders"] = {"packattn": result["contenders"]["packattn"] | {"peak_bytes": 1}}
    renewed = renew.renew(renew.renew(old, new), new)
    for before, after in zip(old["results"], renewed["results"], strict=True):
        assert after["contenders"].pop("packattn")["peak_bytes"] == 1
        assert after["contenders"] == {name: each for name, each in before["contenders"].items() if name != "packattn"}
    assert renewed["date"] == "2030-01-01" and f"kept from a run of {old['date']}" in report.markdown(renewed)


@pytest.mark.parametrize(
    ("name", "message"), [("modelled-a100", "differ in their card and share, cases"), ("gpu", "must be modelled")]
)
def test_unlike_runs_are_not_joined(name, message):
    with pytest.raises(ValueError, match=message):
        renew.renew(saved("modelled-h100"), saved(name))


def test_a_forest_lacks_only_the_pairs_that_its_rows_repeat():
    forest, rows = heads_and_trees.tree_pair("", 2, 5, 3, 4)
    pairs = [int(case.visible(slice(None), slice(None)).sum()) for case in map(on_cpu, (forest, rows))]
    assert pairs == [2 * (15 + 3 * 30), 6 * 45]
    assert forest.flops()["both"] / rows.flops()["both"] == pytest.approx(pairs[0] / pairs[1])
    assert forest.tree[1].tolist() == [-1, 0, 0, 0, -1, 4, 4, 4]


@pytest.mark.simulated
def test_a_run_enters_the_simulator_checks_its_peers_and_tunes_by_the_clock(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text(FLASH_2)
    (tmp_path / "flash_attn_interface.py").write_text(FLASH_3)
    printed, result = model("--modelled --lengths 100 28 --heads 16 --key-heads 4 --peers flash-3 flash-attn", tmp_path)
    assert result["modelled"] == {"card": "H100", "parts": 4, "multiprocessors": 33}
    assert printed == report.markdown(result) and "- flash-attn FAILED: WrongResult: the output" in printed
    ours, peer = timed(result["results"][0]).values()
    names = [[launch["name"] for launch in entry["launches"]["forward"]] for entry in (ours, peer)]
    assert names == [["plan_kernel", "forward_kernel"], ["idle", "plan_kernel", "forward_kernel"]]
    assert peer["launches"]["forward"][0]["seconds"] < 10e-6
    launches = [*ours["launches"]["forward"], *ours["launches"]["backward"]]
    assert ours["both"]["median"] == pytest.approx(sum(launch["seconds"] for launch in launches))
    # The counts are the whole card's: the output of all 16 heads is written.
    assert launches[1]["bytes_written"] == pytest.approx(128 * 16 * 128 * 2, rel=0.05)


@pytest.mark.slow
@pytest.mark.simulated
def test_tuned_flex_finds_smaller_blocks_for_tiny_documents(tmp_path):
    _, result = model("--modelled --workloads tiny --tokens 2048 --peers flex flex-tuned", tmp_path)
    entries = timed(result["results"][0])
    assert re.match(r"blocks of (32|64) .*\(9 of 9 ", entries["flex-tuned"]["kernels"])
    assert entries["flex-tuned"]["both"]["median"] < entries["flex"]["both"]["median"]


@pytest.mark.slow
@pytest.mark.simulated
def test_both_linear_operators_are_modelled_as_an_a100(tmp_path):
    _, result = model("--modelled a100 --linear --lengths 100 28 --peers none", tmp_path)
    assert result["modelled"]["multiprocessors"] == 27
    assert [list(timed(each)) for each in result["results"]] == [["packattn"]] * 2
