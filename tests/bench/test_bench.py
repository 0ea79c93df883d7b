"""The benchmark's arithmetic, its check of each contender, and its command line. Nothing here asserts a time."""

import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import peers
import provenance
import report
import run
from activations import recorded_inputs, recording
from cases import linear
from cases.workloads import STANDARD_SHAPES, WORKLOADS, Case, Shape, draw_lengths
from peers import flex
from runner import measure, worker

LENGTHS = (5, 1, 40, 18)
SHAPE = Shape("cpu", "float32", sum(LENGTHS), heads=4, key_heads=2, head_size=16, value_size=16)
SDPA = {"sdpa-loop", "sdpa-padded", "sdpa-mask"}


def small_case(**changes):
    return Case("standard", "own", replace(SHAPE, **changes), LENGTHS, None)


def contenders(case, names):
    return measure.measure(case, names, 1, lambda name: None)["contenders"]


def chosen(*arguments):
    args = run.make_parser().parse_args(["--device", "cpu", *arguments])
    return run.choose_cases(args, run.own_lengths(args))


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(measure, "SAMPLE_SECONDS", 1e-6)


@pytest.mark.parametrize("name", ["tiny", "short", "instruct", "chat", "web"])
def test_lengths_fill_the_pack_with_the_stated_mean(name):
    tokens = 1000 * int(WORKLOADS[name].mean)
    lengths = draw_lengths(WORKLOADS[name], tokens, 0)
    assert sum(lengths) == tokens and min(lengths) >= 1
    assert mean(lengths) == pytest.approx(WORKLOADS[name].mean, rel=0.1)


@pytest.mark.parametrize(("name", "milliseconds"), [("tiny", 0.3355), ("skewed", 0.621), ("single", 9.645)])
def test_h100_floor(name, milliseconds):
    case = Case("standard", name, STANDARD_SHAPES["cuda"][0], draw_lengths(WORKLOADS[name], 16384, 0), None)
    assert case.h100_floor()["both"] * 1e3 == pytest.approx(milliseconds, rel=2e-3)


@pytest.mark.parametrize(
    ("changes", "pairs"),
    [
        ({}, 15 + 1 + 820 + 171),
        ({"causal": False}, 25 + 1 + 1600 + 324),
        ({"window": 1}, 9 + 1 + 79 + 35),
        ({"window": 1, "causal": False}, 13 + 1 + 118 + 52),
        # Prompts of 2, 0, 20 and 9 tokens, each with the pairs of its completions.
        ({"prefixes": True}, (3 + 3 * 3) + 1 + (210 + 20 * 20 + 4 * 3 + 4 * 6) + (45 + 9 * 9 + 7 + 3)),
    ],
)
def test_flops_count_the_visible_pairs(changes, pairs):
    assert small_case(**changes).flops() == {"forward": 4 * 16 * 4 * pairs, "both": 14 * 16 * 4 * pairs}


@pytest.mark.parametrize(
    ("changes", "able"),
    [
        ({"dtype": "bfloat16"}, SDPA),
        ({"dtype": "float16", "causal": False, "strided": True}, SDPA),
        ({"window": 7, "causal": False}, SDPA),
        ({"window": 7, "value_size": 8, "dropout": 0.2}, SDPA),
        ({"prefixes": True}, {"sdpa-loop", "sdpa-mask"}),
        ({"dtype": "bfloat16", "head_size": 128, "real_activations": True, "backward_loop": True}, SDPA),
        ({"softcap": 2.0, "sinks": True}, {"eager-loop"}),
    ],
)
def test_every_contender_is_right_or_says_why_it_cannot_run(changes, able):
    entries = contenders(small_case(**changes), list(peers.CONTENDERS))
    assert {name for name, entry in entries.items() if "skipped" not in entry} == {"packattn", *able}
    for name in ("packattn", *able):
        assert "failed" not in entries[name]
        # At least the output and dq, in 16 bits.
        assert entries[name]["peak_bytes"] >= SHAPE.tokens * SHAPE.heads * (16 + 8) * 2


@pytest.mark.parametrize(
    ("block", "changes"),
    [(128, {}), (32, {}), (64, {"window": 200}), (128, {"causal": False}), (64, {"prefixes": True})],
)
def test_flex_block_mask_is_the_one_torch_builds(block, changes):
    case = Case("", "", replace(SHAPE, tokens=1900, **changes), (3, 125, 1500, 272), None)
    ours = flex.block_mask(case, block)
    theirs = create_block_mask(ours.mask_mod, 1, 1, 1900, 1900, "cpu", block)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


def leaky(case, inputs):
    return peers.sdpa_loop(replace(case, lengths=(6, 40, 18)), inputs)


def wrong_gradient(case, inputs):
    attend = peers.sdpa_loop(case, inputs)
    return lambda q, k, v: attend(q, 2 * k - k.detach(), v)


def raising(case, inputs):
    raise RuntimeError("out of\nluck")


@pytest.mark.parametrize(
    ("peer", "reason"),
    [(leaky, "WrongResult: the output"), (wrong_gradient, "WrongResult: dk"), (raising, "RuntimeError: out of luck")],
)
def test_a_bad_peer_is_named_and_not_timed(monkeypatch, peer, reason):
    monkeypatch.setitem(peers.CONTENDERS, "bad", peer)
    entries = contenders(small_case(), ["bad", "sdpa-loop"])
    assert entries["bad"].keys() == {"failed"} and entries["bad"]["failed"].startswith(reason)
    assert "both" in entries["sdpa-loop"]


def test_summary_compares_with_the_fastest_peer_of_each_workload():
    def result(target, **medians):
        timings = {name: {"median": ms / 1e3, "low": 0, "high": 0, "samples": 1} for name, ms in medians.items()}
        entries = {name: {"forward": timing, "both": timing} for name, timing in timings.items()}
        return {"workload": "w", "documents": 1, "h100_floor": None, "target": target, "contenders": entries}

    text = report.summary([result(3, packattn=1, a=4, b=9), result(3, packattn=2, a=8, b=2)])
    rows = [[cell.strip() for cell in line.split("|")[4:8]] for line in text.splitlines()[2:]]
    assert rows == [
        ["a", "4.00", "4.00x", "3x met"],
        ["b", "2.00", "1.00x", "3x missed"],
        ["", "", "2.00x", "3x missed"],
    ]


def test_variants_change_one_thing_and_lose_the_workloads_targets():
    cases = chosen("--dtype", "float32", "--variants", "standard", "window", "--workloads", "tiny")
    base = STANDARD_SHAPES["cpu"][0]
    assert [(case.shape, case.target) for case in cases] == [(base, 5), (replace(base, window=256), 1)]


def test_variants_run_in_the_order_given():
    cases = chosen("--dtype", "float32", "--variants", "size-96", "realistic", "standard", "--workloads", "tiny")
    assert [case.variant for case in cases] == ["size-96", "real-activations", "backward-loop", "standard"]


def test_targets_of_the_kernels_for_other_cards_and_of_head_size_512():
    cases = chosen("--device", "cuda", "--mma-sync")
    assert [(case.workload, case.target, case.mean_target) for case in cases] == [(name, 1, 1.5) for name in WORKLOADS]
    assert {case.mean_target for case in chosen("--device", "cuda", "--mma-sync", "--workloads", "tiny")} == {None}
    assert {case.target for case in chosen("--device", "cuda", "--variants", "size-512")} == {2}


def test_real_activations_keep_the_recorded_scores_at_a_wider_head():
    query, key, _ = recorded_inputs(small_case(head_size=128, real_activations=True)).leaves
    recorded = recording()[:40]
    scores = query[6:46, 1] @ key[6:46, 0].T / 128**0.5
    torch.testing.assert_close(scores, recorded[:, 1] @ recorded[:, 3].T / 64**0.5, atol=1e-4, rtol=1e-4)
    assert chosen("--real-activations", "--lengths", "5000,9")[0].lengths == (2048, 2048, 904, 9)


def test_the_backward_loop_fills_and_clears_grad():
    seen = []

    def watching(case, inputs):
        inputs.leaves[0].register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf))
        return peers.sdpa_loop(case, inputs)

    suite = measure.ATTENTION._replace(contenders={"watching": watching})
    for loop in (False, True):
        measure.measure(small_case(backward_loop=loop), ["watching"], 1, lambda name: None, suite)
        assert bool(seen) == loop
    assert seen[0].grad is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--heads 7", "--key-heads (2) must divide --heads (7)"),
        ("--dropout 1", "--dropout must be"),
        ("--softcap nan", "--softcap must be"),
        ("--prefixes --window 9", "--prefixes is"),
        ("--linear --window 9", "--linear takes"),
        ("--peers fla", "fla needs --linear"),
        ("--lengths 0", "hold no token"),
        ("--lengths 5,x", "--lengths: argument 1 holds 'x'"),
        ("--lengths 812 1,500", "thousands separator"),
        ("--lengths-column tokens", "needs --lengths-file"),
        ("--packs 3", "--packs needs"),
        ("--mma-sync", "needs a GPU"),
        ("--lengths-file missing.txt", "missing.txt"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run.main(["--device", "cpu", *arguments.split()])
    assert message in capsys.readouterr().err.splitlines()[-1]


def serve_with_a_crashing_peer(jobs, rounds, suite, parent):
    suite.contenders["flex"] = lambda case, inputs: os._exit(7)
    worker.serve(jobs, rounds, suite, parent)


def serve_with_a_peer_that_hangs_without_a_window(jobs, rounds, suite, parent):
    suite.contenders["flex"] = lambda case, inputs: (
        peers.sdpa_loop(case, inputs) if case.shape.window else time.sleep(1000)
    )
    worker.serve(jobs, rounds, suite, parent)


@pytest.mark.slow
def test_a_contender_that_hangs_is_stopped_and_returns_for_the_next_shape(monkeypatch):
    monkeypatch.setattr(worker, "serve", serve_with_a_peer_that_hangs_without_a_window)
    results = worker.measure_all([small_case(), small_case(window=3)], ["flex"], 1, lambda *_: None, timeout=20)
    first, second = (result["contenders"]["flex"] for result in results)
    assert first == {"failed": "ended the process on own: stopped after 20 s"} and "both" in second


def test_a_run_outlives_a_crashing_peer_and_saves_its_results(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(worker, "serve", serve_with_a_crashing_peer)
    arguments = "--device cpu --dtype float32 --lengths 9 30 --head-size 16 --rounds 1 --peers flex sdpa-loop cudnn"
    assert run.main([*arguments.split(), "--out", str(tmp_path / "new" / "cpu")]) == 0
    saved = json.loads((tmp_path / "new/cpu.json").read_text())
    assert saved["versions"]["torch"] == torch.__version__
    assert list(saved["results"][0]["contenders"]) == ["packattn", "sdpa-loop", "cudnn", "flex"]
    printed = capsys.readouterr().out
    assert "- flex FAILED: ended the process on own: exit code 7" in printed
    assert "- cudnn skipped: needs a GPU" in printed
    assert "- packattn ran C++ forward and C++ backward" in printed
    assert "Peers timed: sdpa-loop. Not timed: cudnn, flex." in printed
    assert f"kernels {provenance.kernel_checksum('cpu')};" in printed
    assert printed == report.markdown(saved) == (tmp_path / "new/cpu.md").read_text(encoding="utf-8")
    assert (tmp_path / "new/cpu.png").read_bytes().startswith(b"\x89PNG")


def test_the_linear_benchmark_checks_and_times_both_operators():
    cases = chosen("--linear", "--dtype", "bfloat16", "--lengths", "9", "70", "--head-size", "16")
    assert [case.shape.convolution for case in cases] == [False, True]
    for case in cases:
        entries = measure.measure(case, list(linear.SUITE.contenders), 1, lambda name: None, linear.SUITE)["contenders"]
        assert [name for name in entries if "skipped" not in entries[name]] == ["packattn", "transformers"]
        assert entries["packattn"]["error"] < 0.005 and "both" in entries["transformers"]
    assert {case.target for case in chosen("--linear")} == {4}
