"""`bench/run.py --model`, on the real trainers at a tiny size."""

import json
import sys

import pytest
from test_hf_programs import load

TINY = "--model --device cpu --layers 1 --scale 0.02 --rounds 2 --vocabularies 8192 --backends sdpa"
NOTHING_TO_DROP = ("unpadded", "sft-grouped", "generate-one", "generate-distinct")


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the benchmark with narrow models, and returns its status and results."""
    for name in ("trl", "sentence_transformers"):
        pytest.importorskip(name)
    steps = load("bench", "steps.trainer_steps", monkeypatch)
    for shape in (steps.SMOLLM2, steps.MINILM):
        monkeypatch.setitem(shape, "hidden_size", 72)
        monkeypatch.setitem(shape, "intermediate_size", 32)

    def run(options):
        status = load("bench", "run", monkeypatch).main([*f"{TINY} {options}".split(), "--out", str(tmp_path / "t")])
        return status, {each["case"]: each for each in json.loads((tmp_path / "t.json").read_text())["trainers"]}

    return run


@pytest.mark.slow
def test_every_case_is_timed_and_checked_and_a_run_resumes(bench, tmp_path, capsys):
    first = bench("--cases grpo")[1]
    capsys.readouterr()
    trainers = sys.modules["steps.trainers"]
    cases = [name for name in trainers.CASES if name not in trainers.EXTRAS]
    status, results = bench(f"--resume --cases {' '.join(cases)}")
    assert status == 0 and len(results) == len(cases) and results["grpo"] == first["grpo"]
    assert capsys.readouterr().out == (tmp_path / "t.md").read_text()
    for name, result in results.items():
        assert not result["failed"] and [*map(len, result["steps"].values())] == [2, 2]
        for step in result["steps"]["packattn_auto"]:
            assert step.get("gradient_norm", 1) > 0 and step["cpu_seconds"] > 0
            assert name in NOTHING_TO_DROP or 0 < step["tokens_computed"] < step["tokens_given"]
    # Four prompts of 20 tokens, each computed once, with 8 completions of 3.
    step = results["grpo"]["steps"]["packattn_auto"][0]
    assert step["tokens_given"] == 32 * 23 and step["tokens_computed"] <= 4 * (20 + 8 * 3)
    with pytest.raises(SystemExit, match="measured with seed 0"):
        bench("--resume --seed 1")


def test_a_contender_with_another_result_fails_the_run(bench, monkeypatch):
    steps = load("bench", "steps.trainer_steps", monkeypatch)
    pack = steps.pack
    monkeypatch.setattr(steps, "pack", lambda rows, shared: pack([row.flip(0) for row in rows], shared))
    status, results = bench("--cases sft-backbone")
    assert status == 1 and "disagrees" in results["sft-backbone"]["failed"]["packed by hand"]


def test_a_case_needs_only_its_own_packages(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.delitem(sys.modules, "steps.embedding_steps", raising=False)
    assert bench("--cases dpo")[0] == 0
    with pytest.raises(SystemExit, match="--cases minilm needs sentence_transformers"):
        bench("--cases dpo minilm")


def test_a_backend_that_cannot_run_is_named_and_the_rest_are_timed(bench):
    status, results = bench("--cases sft --backends absent sdpa")
    assert status == 0 and [*results["sft"]["failed"]] == ["absent"] and "sdpa" in results["sft"]["steps"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--scale 0", "--scale must"),
        ("--vocabularies 3", "--vocabularies must"),
        ("--tokens 64", "--tokens for the loop"),
    ],
)
def test_a_bad_option_is_named(bench, options, cause):
    with pytest.raises(SystemExit, match=cause):
        bench(options)
