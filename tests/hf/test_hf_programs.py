"""The example, the sweep and the model benchmark, and a trained model where it can be had."""

import argparse
import importlib
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest
import sweep
import torch
import transformers
from tiny import assert_exact, loss_alone, pack

ROOT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The kettle boiled over while she read.",
    "def add(a, b):\n    return a + b",
    "Paris is the capital of France, and it lies on the Seine.",
    "Two plus two is four.",
]


def load(folder, name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module(name)


def test_smollm2_gives_the_loss_of_its_documents_alone():
    try:
        # This gives up at once without a network, where a download would retry.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(SMOLLM2, "config.json"), timeout=5)
    except Exception as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    documents = [torch.tensor(ids) for ids in tokenizer(TEXTS)["input_ids"]]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, attn_implementation="packattn").float()
    with torch.no_grad():
        packed = model(**pack(documents)).loss
        model.set_attn_implementation("eager")
        assert_exact(packed, loss_alone(model, documents))


def test_the_first_command_shows_the_same_losses_from_fewer_tokens(tiny_model, monkeypatch, capsys):
    load("examples", "compare", monkeypatch).main(["--model", tiny_model, "--device", "cpu", "--learning-rate", "0.01"])
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert len(losses) == 6 and losses[::2] == pytest.approx(losses[1::2], abs=2e-4) and losses[-1] < losses[0]
    given, computed = re.search(r"([\d,]+) tokens given, ([\d,]+) computed", printed).groups()
    assert int(computed.replace(",", "")) < 0.7 * int(given.replace(",", ""))


def test_the_example_learns_in_one_graph(tiny_model, tmp_path):
    options = ["--model", tiny_model, "--device", "cpu", "--backend", "aot_eager", "--tokens", "512"]
    command = [sys.executable, ROOT / "examples/finetune.py", *options, "--learning-rate", "0.01", "--save", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    packed, alone = re.search(r"([\d.]+) packed, ([\d.]+) each alone", run.stdout).groups()
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", run.stdout).groups()
    assert float(packed) == pytest.approx(float(alone), abs=2e-4)
    assert float(after) < float(before) - 1
    assert len(set(re.findall(r"(\d+) documents  loss", run.stdout))) > 1
    assert "Graphs compiled: 1. Graph breaks: 0." in run.stdout
    assert (tmp_path / "model.safetensors").is_file()


def test_the_grpo_example_raises_its_reward_and_shares_its_prompts(
    tiny_model, tmp_path, monkeypatch, capsys, fresh_compiler
):
    def reward(completion_ids, **_):
        """A model with random weights names no city."""
        return [sum(token < 64 for token in ids) / 4 for ids in completion_ids]

    pytest.importorskip("trl")
    grpo = load("examples", "grpo", monkeypatch)
    assert grpo.reward([[{"content": " Rome"}], [{"content": "Oslo, no?"}]], ["Rome", "Oslo"]) == [1, 4 / 9]
    monkeypatch.setattr(grpo, "reward", reward)
    options = "--device cpu --backend eager --length 4 --steps 15 --learning-rate 0.02"
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    grpo.main(["--model", str(tmp_path), "--save", str(tmp_path / "trained"), *options.split()])
    output = capsys.readouterr().out
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", output).groups()
    assert float(after) > float(before) + 0.25
    given, computed = re.search(r"given (\d+) tokens and computed (\d+)", output).groups()
    assert int(computed) < int(given) * 2 / 3  # Half of them are the sampling's, which shares nothing.
    assert (tmp_path / "trained/model.safetensors").is_file()


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return load("examples", "finetune", monkeypatch)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "007"}\n\n{"text": "None"}\n{"text": null}\n{"text": "é, b"}\n'),
        ("a.json", '[{"text": "007"}, {"text": "None"}, {"text": "é, b"}]'),
        ("a [1].csv", '\ufefftext,id\r\n007,1\r\nNone,2\r\n,3\r\n"é, b",4\r\n'),
        ("a.tsv", "id\ttext\n1\t007\n2\tNone\n3\té, b\n"),
        ("a.TXT", "\ufeff007\r\nNone\r\n\r\né, b"),
    ],
)
def test_the_example_reads_data_files(example, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert example.read_texts(str(tmp_path / name), "text") == ["007", "None", "é, b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", None, "no such file"),
        ("a.jsonl", b'{"body": "x"}', r"no column 'text'.*body.*--column"),
        ("a.jsonl", b'{"text": [1, 2]}', "record 1's 'text' is not text"),
        ("a.csv", b"text\nx\nx,y,z\n", "line 3"),
        ("a.csv", b"text\nx,y\n", "Length of header"),
        ("a.txt", "é".encode("latin-1"), "utf-8"),
        ("a.txt", b"", "no text"),
        ("a.xlsx", b"PK", "must end in"),
    ],
)
def test_the_example_names_what_is_wrong_with_a_file(example, tmp_path, capsys, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit):
        example.main(["--data", str(tmp_path / name)])
    assert re.search(f"error: --data .*{cause}", capsys.readouterr().err)


@pytest.mark.parametrize("name", sweep.CAUSAL[::10] + sweep.MASKED[::10])
def test_a_sample_of_the_sweep(name):
    verdict = sweep.judge(name)
    assert {*verdict[:3]} <= {"exact", "refused", "untested"} and verdict.auto not in ("wrong", "crashed", "refused"), (
        verdict
    )


def test_the_sweep_tells_its_outcomes_apart(monkeypatch):
    assert [sweep.judge(name)[:3] for name in ("opt", "jamba")] == [("exact",) * 3, ("refused", "exact", "refused")]
    monkeypatch.setattr("packattn.hf.models.families.why_layers_mix", lambda *_: None)
    assert sweep.judge("jamba")[:3] == ("wrong", "exact", "wrong")


@pytest.mark.parametrize(
    ("workload", "peers"),
    [
        ("--tokens 200", ["padded-sdpa", "packed-sdpa"]),
        ("--workload prefixes --group 30 3 9", ["packed-packattn", "padded-sdpa", "packed-sdpa"]),
    ],
)
def test_the_model_benchmark_gives_each_contender_the_same_step(workload, peers, monkeypatch, tmp_path, capsys):
    bench = load("bench", "steps.model", monkeypatch)
    # In this process, which saves importing torch for each contender.
    monkeypatch.setattr(bench, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setitem(bench.SMOLLM2, "vocab_size", 64)
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    options = f"--device cpu --layers 1 {workload} --rounds 1 --modes eager --peers {' '.join(peers)}"
    assert bench.run(parser.parse_args([*options.split(), "--out", str(tmp_path / "step")])) == 0
    entries = json.loads((tmp_path / "step.json").read_text())["entries"]
    assert [entry["contender"] for entry in entries] == ["packattn", *peers]
    assert all(entry["error"] < 1e-4 and entry["peak_bytes"] > 0 for entry in entries)
    assert capsys.readouterr().out == (tmp_path / "step.md").read_text()
