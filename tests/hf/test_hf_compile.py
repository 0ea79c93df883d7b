"""The five failures that packattn exists to end, each from end to end, and compilation in general."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition, nop
from tiny import (
    OFFSETS,
    alone,
    assert_exact,
    count_calls,
    gradients,
    loss_alone,
    pack,
    padded,
    pair,
    random_documents,
    relative_error,
    without,
)
from torch._dynamo.backends.common import aot_autograd
from transformers import AutoModel, DataCollatorWithFlattening, Trainer, TrainingArguments

import packattn

DOCUMENTS = random_documents()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Backend:
    """Compiles forward and backward as aot_eager does, and keeps each forward graph and a count of its calls."""

    def __init__(self):
        self.graphs, self.calls = [], []

    def __call__(self, graph, inputs):
        def keep(forward, _):
            self.graphs.append(forward)
            return make_boxed_func(forward.forward)

        compiled = aot_autograd(fw_compiler=keep, bw_compiler=nop, partition_fn=min_cut_rematerialization_partition)(
            graph, inputs
        )

        def counted(*arguments):
            self.calls.append(torch.is_grad_enabled())
            return compiled(*arguments)

        return counted

    def nodes(self, op, graph=0):
        return self.graphs[graph].graph.find_nodes(op="call_function", target=getattr(torch.ops.packattn, op).default)


def compile_whole(model):
    backend = Backend()
    return torch.compile(model, fullgraph=True, backend=backend), backend


def random_lengths(total, seed):
    generator = random.Random(seed)
    cuts = sorted(generator.sample(range(1, total), generator.randrange(8)))
    return torch.tensor([0, *cuts, total]).diff().tolist()


def test_1_the_masks_values_do_not_break_the_graph():
    model, eager = pair("llama", layers=1)
    compiled, backend = compile_whole(model.train())
    full, ragged = padded(random_documents((9, 9, 9))), padded(random_documents((9, 2, 5)))
    for batch in (without(full, "attention_mask"), full, ragged):
        labels = batch["input_ids"].masked_fill(batch["input_ids"] == 1, -100)
        actual, expected = compiled(**batch, labels=labels).loss, eager(**batch, labels=labels).loss
        assert_exact(gradients(model, actual), gradients(eager, expected))
    # One graph without a mask, and one for every mask.
    assert len(backend.graphs) == 2


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.slow_after(2)
def test_2_fifty_packings_of_one_length_share_one_graph(marks, checkpointing):
    model, eager = pair("llama")
    if checkpointing:
        model.gradient_checkpointing_enable()
    compiled, backend = compile_whole(model.train())
    for seed in range(50):
        documents = random_documents(random_lengths(40, seed), seed)
        batch = pack(documents, return_flash_attn_kwargs=True)
        offsets = batch["cu_seq_lens_q"]
        batch["cu_seq_lens_q"] = torch.nn.functional.pad(offsets, (0, 16 - len(offsets)), value=40)
        loss = compiled(batch["input_ids"], labels=batch["labels"], **{marks: batch[marks]}).loss
        if seed % 10 == 0:
            assert_exact(gradients(model, loss), gradients(eager, loss_alone(eager, documents)))
    assert len(backend.graphs) == 1
    assert (len(backend.nodes("plan_intervals")), len(backend.nodes("attend"))) == (1, 2)
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


@pytest.mark.parametrize("left_out", [(), OFFSETS, ("position_ids",)], ids=["both", "positions", "offsets"])
@pytest.mark.slow_after(1)
def test_2_fifty_packings_of_any_length_share_two_graphs(left_out):
    model, eager = pair("mistral", layers=1)
    compiled, backend = compile_whole(model.train())
    for seed in range(50):
        documents = random_documents(random_lengths(10 + 7 * seed, seed), seed)
        loss = compiled(**without(pack(documents, return_flash_attn_kwargs=True), *left_out)).loss
    assert_exact(gradients(model, loss), gradients(eager, loss_alone(eager, documents)))
    assert len(backend.graphs) <= 2


def test_2_padding_to_a_fixed_length_gives_one_graph():
    model, eager = pair("llama", layers=1)
    compiled, backend = compile_whole(model.train())
    for seed in range(50):
        documents = random_documents(random_lengths(15 + seed, seed), seed)
        batch = packattn.pad_packed(pack(documents, return_flash_attn_kwargs=True), 64)
        assert_exact(compiled(**batch).loss, loss_alone(eager, documents))
    assert len(backend.graphs) == 1


LONG_PACK = """
import pathlib, tiny

model, _ = tiny.pair("phi3", sliding_window=2047, max_position_embeddings=8192)

def peak_after_training_on(lengths):
    model.train()(**tiny.pack(tiny.random_documents(lengths))).loss.backward()
    # Not getrusage, whose peak starts from the parent process's.
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10

before = peak_after_training_on([40, 24])
print(peak_after_training_on([4096, 2048] + [300, 212] * 52) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_3_phi3_trains_on_32768_tokens_in_little_memory():
    """Even a boolean T x T mask would take 1,024 MiB."""
    run = subprocess.run([sys.executable, "-c", LONG_PACK], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert float(run.stdout) < 600


def test_4_trainer_trains_and_evaluates_compiled(tmp_path):
    model, twin = pair("llama", layers=1)
    model.gradient_checkpointing_enable()
    backend = Backend()
    model.compile(fullgraph=True, backend=backend)
    data = [{"input_ids": document.tolist()} for document in random_documents(random_lengths(200, 5) * 3)[:12]]
    options = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "eval_strategy": "epoch"}
    arguments = TrainingArguments(tmp_path, **options, num_train_epochs=1, save_strategy="no", use_cpu=True)

    def collate(features):
        return packattn.pad_packed(DataCollatorWithFlattening()(features), 512)

    trainer = Trainer(model, arguments, collate, data, data)
    trainer.train()
    metrics = trainer.evaluate()
    assert backend.calls == [True] * 3 + [False] * 6
    assert len(backend.graphs) == 2

    twin.load_state_dict(model.state_dict())
    twin.set_attn_implementation("packattn")
    assert metrics["eval_loss"] == pytest.approx(Trainer(twin, arguments, collate, None, data).evaluate()["eval_loss"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_5_autocast_stays_on_the_kernels(name, dtype):
    model, eager = pair(name, layers=1, **({"layer_types": ["sliding_attention"]} if name == "gpt_oss" else {}))
    batch, expected = pack(DOCUMENTS), alone(eager, DOCUMENTS)
    with torch.autocast("cpu", dtype):
        bound = 3 * relative_error(alone(eager, DOCUMENTS), expected)
        for use_cache in (False, True):
            with count_calls("attend") as attend:
                outputs = [model(**batch, use_cache=use_cache)]
            assert [tensor.dtype for call in attend.calls for tensor in call[:3]] == [dtype] * 3
        if name == "llama":
            compiled, backend = compile_whole(model)
            outputs.append(compiled(**batch))
            assert [node.meta["val"][0].dtype for node in backend.nodes("attend")] == [dtype]
    for output in outputs:
        assert relative_error(output.logits[0], expected) < bound
        assert gradients(model, output.loss).isfinite().all()


@pytest.mark.parametrize(("name", "plans"), [("gemma3_text", 2), ("gpt_oss", 2), ("gpt2", 1), ("modernbert", 2)])
@pytest.mark.slow_after(2)
def test_other_models_compile_whole(name, plans):
    model, eager = pair(name, AutoModel)
    if name == "gpt_oss":
        # In fp32, its default implementation depends on the data.
        model.set_experts_implementation("batched_mm")
    compiled, backend = compile_whole(model)
    with torch.no_grad():
        assert_exact(compiled(**without(pack(DOCUMENTS), "labels"))[0][0], alone(eager, DOCUMENTS))
    assert len(backend.nodes("plan_intervals")) == plans


@pytest.mark.parametrize("part", ["around a graph break", "base model", "each layer"])
def test_compiling_in_pieces(part):
    model, eager = pair("llama")
    backend = Backend()
    if part == "around a graph break":
        model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        model.compile(backend=backend)
    else:
        for module in [model.model] if part == "base model" else model.model.layers:
            module.compile(fullgraph=True, backend=backend)
    counts = []
    for seed in range(5):
        documents = random_documents(random_lengths(40, seed), seed)
        assert_exact(model(**pack(documents), use_cache=False).loss, loss_alone(eager, documents))
        counts.append(len(backend.graphs))
    # After a graph break, the compiler takes a second call to settle on its pieces.
    assert counts[-1] == counts[part == "around a graph break"] > 0


def test_a_threads_first_call_is_like_its_others():
    compiled, backend = compile_whole(pair("llama", layers=1)[0])
    with ThreadPoolExecutor(1) as thread:
        first, second = thread.map(lambda batch: compiled(**batch).loss, [pack(DOCUMENTS), pack(DOCUMENTS)])
    assert first == second and len(backend.graphs) == 1


def test_static_cache_decoding_compiles_once():
    model, eager = pair("llama", layers=1)
    options = padded(random_documents((9, 4)), "left") | {"max_new_tokens": 6, "cache_implementation": "static"}
    backend = Backend()
    model.compile(fullgraph=True, backend=backend)
    assert model.generate(**options, disable_compile=True).equal(eager.generate(**options, disable_compile=True))
    # One for the prompt, and one for every step after it.
    assert len(backend.graphs) == 2


def test_inductor_is_exact_and_keeps_the_refusals():
    model, eager = pair("llama", layers=1)
    compiled, batch = torch.compile(model.train(), fullgraph=True), pack(DOCUMENTS, return_flash_attn_kwargs=True)
    assert_exact(gradients(model, compiled(**batch).loss), gradients(eager, loss_alone(eager, DOCUMENTS)))
    with pytest.raises(RuntimeError, match="packattn: cu_seq_lens_k must equal"):
        compiled(**batch | {"cu_seq_lens_k": batch["cu_seq_lens_k"].flip(0)})
