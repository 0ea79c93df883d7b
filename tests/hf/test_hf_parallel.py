"""Under data and tensor parallelism a model gets the loss and gradients that eager attention gives each document."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from shrink import tiny_config
from tiny import assert_exact, build, gradients, loss_alone, pack, pair, random_documents
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import packattn
from ranks import on_two_ranks, shared_folder, total

# For each step, each rank's documents. They differ in number and in tokens.
STEPS = [((11, 1, 21, 6), (30,)), ((3, 3), (9, 2, 17))]


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def take_gradients(model):
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    model.zero_grad()
    return torch.cat([(part.full_tensor() if isinstance(part, DTensor) else part).flatten() for part in parts])


def own_batch(lengths):
    """This rank's pack, weighted so that the mean over ranks is the mean over tokens, and all ranks' documents."""
    packs = [random_documents(each, seed=rank) for rank, each in enumerate(lengths)]
    batch = pack(packs[dist.get_rank()])
    batch["num_items_in_batch"] = total((batch["labels"] != -100).sum()) / 2
    return batch, packs[0] + packs[1]


def assert_like_one_process(model, eager, batch, documents):
    loss, expected = model(**batch, use_cache=False).loss, loss_alone(eager, documents)
    loss.backward()
    assert_exact(total(loss) / 2, expected)
    assert_exact(take_gradients(model), gradients(eager, expected))


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
@on_two_ranks
def test_packs_that_differ_between_ranks(wrap):
    model, eager = pair("gemma2")
    model.train().gradient_checkpointing_enable()
    model = wrap(model)
    for lengths in STEPS:
        assert_like_one_process(model, eager, *own_batch(lengths))


def compile_under_ddp(model):
    """With a bucket for each layer Dynamo cuts the graph up, and the plan passes from one piece to the next."""
    model.compile(fullgraph=True, backend="aot_eager")
    return DistributedDataParallel(model, bucket_cap_mb=1)


def compile_under_fsdp(model):
    """FSDP's hooks run between graphs, and each layer is one."""
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    return shard(model)


@pytest.mark.parametrize("wrap", [compile_under_ddp, compile_under_fsdp])
@on_two_ranks
def test_compiled_once(wrap):
    model, eager = pair("llama", intermediate_size=3000)
    model = wrap(model.train())
    for lengths, stance in zip(STEPS, ("default", "fail_on_recompile"), strict=True):
        batch, documents = own_batch(lengths)
        with torch.compiler.set_stance(stance):
            assert_like_one_process(model, eager, packattn.pad_packed(batch, 40), documents)


@on_two_ranks
def test_the_documents_outlast_the_graph_breaks_of_fsdps_hooks():
    model, eager = pair("llama", layers=1)
    assert_like_one_process(torch.compile(shard(model), backend="eager"), eager, *own_batch(STEPS[0]))


@on_two_ranks
def test_fsdp_casts_a_layers_inputs_around_the_mask():
    batch, _ = own_batch(STEPS[0])
    whole = pair("llama")[0]
    for parameter in whole.parameters():
        parameter.data = parameter.data.bfloat16()
    sharded = shard(pair("llama")[0], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert torch.equal(sharded(**batch).logits, whole(**batch).logits)


def load_tensor_parallel(eager):
    with shared_folder() as folder:
        eager.save_pretrained(folder)  # Only the first rank saves.
        dist.barrier()
        options = {"distributed_config": DistributedConfig(tp_size=2), "device_mesh": init_device_mesh("cpu", (2,))}
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="packattn", **options)
    assert isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor)
    return model


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granite_swa"])
@on_two_ranks
def test_transformers_tensor_parallelism(model_type):
    """Granite's sinks reach attention as a DTensor, beside plain tensors of the rank's own heads."""
    eager, documents = build(tiny_config(model_type), "eager"), random_documents()
    model = load_tensor_parallel(eager)
    assert_like_one_process(model, eager, pack(documents), documents)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    assert_exact(*(torch.cat(each.generate(documents[0][None], **options).logits) for each in (model, eager)))


@pytest.mark.slow
def test_the_example_starts_with_torchrun_and_learns(tiny_model, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--model", tiny_model, "--device=cpu", "--backend=eager", "--split=2", "--tokens=255", "--steps=6"]
    example = Path(__file__).parents[2] / "examples/parallel.py"
    command = [*torchrun, "--nproc-per-node=2", example, *options, "--learning-rate=0.01", "--save", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert run.returncode == 0, run.stderr
    whole, split = re.search(r"([\d.]+) in one process, ([\d.]+) on 2 ranks", run.stdout).groups()
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", run.stdout).groups()
    assert float(split) == pytest.approx(float(whole), abs=2e-4)
    assert float(after) < float(before) - 1
    assert "Graphs compiled: 1. Graph breaks: 0." in run.stdout
    saved, first = (AutoModelForCausalLM.from_pretrained(folder).lm_head.weight for folder in (tmp_path, tiny_model))
    assert 0 < (saved - first).abs().max() < 0.1
