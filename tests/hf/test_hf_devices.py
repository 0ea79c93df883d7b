"""A sample of the models on each device, in bf16 with heads of 64, which the tuned kernels serve."""

import copy

import pytest
import torch
from tiny import alone, gradients, loss_alone, pack, padded, pair, random_documents, relative_error, without
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, StaticCache

import packattn

DOCUMENTS = random_documents((70, 1, 131, 17))
HEADS = {"hidden_size": 256, "head_dim": 64}


def models(name, device, auto=AutoModelForCausalLM, **changes):
    """packattn in bf16 on the device, and eager attention on the CPU with the same weights, in bf16 and in fp32."""
    model, eager = (each.bfloat16() for each in pair(name, auto, **HEADS | changes))
    return model.to(device), eager, copy.deepcopy(eager).float()


def on(device, batch):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def assert_as_close_as_eager(actual, eager, exact):
    assert relative_error(actual, exact) < 2 * relative_error(eager, exact)


@pytest.mark.parametrize("name", ["llama", "gemma2", "granite_swa", "modernbert"])
def test_packed_and_padded(name, device):
    model, *eagers = models(name, device, AutoModel, sliding_window=40)
    batch = on(device, padded(DOCUMENTS, "left"))
    with torch.no_grad():
        expected = [alone(eager, DOCUMENTS) for eager in eagers]
        assert_as_close_as_eager(model(**on(device, without(pack(DOCUMENTS), "labels")))[0][0], *expected)
        assert_as_close_as_eager(model(**batch)[0][batch["attention_mask"] == 1], *expected)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_training_under_autocast(device, compiled):
    model, eager = pair("llama", layers=1, **HEADS)
    exact = gradients(eager, loss_alone(eager, DOCUMENTS))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = loss_alone(eager, DOCUMENTS)
    model.to(device).train()
    if compiled:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.bfloat16):
        loss = model(**on(device, packattn.pad_packed(pack(DOCUMENTS), 256))).loss
    assert_as_close_as_eager(gradients(model, loss), gradients(eager, rounded), exact)


@torch.no_grad()
def test_decoding_from_a_static_cache(device):
    model, *eagers = models("llama", device, layers=1)
    documents = random_documents((20, 9))
    batch = on(device, padded(documents, "left"))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    cache = StaticCache(model.config, max_cache_len=32)
    model(ids[:, :17], mask[:, :17], None, cache)
    steps = [model(ids[:, end - 1 : end], mask[:, :end], None, cache).logits for end in (18, 19, 20)]
    expected = [torch.stack([alone(eager, [document])[-3:] for document in documents]) for eager in eagers]
    assert_as_close_as_eager(torch.cat(steps, 1), *expected)


def test_helpers(device):
    model, *_ = models("llama", device, layers=1)
    assert packattn.check_model(model) < 0.05
    batch, logits = pack(DOCUMENTS), torch.randn(1, 219, 128)
    actual = packattn.document_losses(logits.to(device), on(device, batch))
    assert relative_error(actual, packattn.document_losses(logits, batch)) < 1e-5


@pytest.mark.cuda
def test_cuda_training_never_waits_for_the_device():
    model, *_ = models("llama", "cuda", layers=1)
    batch = on("cuda", pack(DOCUMENTS, return_flash_attn_kwargs=True))
    expected = model(**batch).loss.item()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.item() == expected


def frozen_and_compiled():
    model = pair("llama", layers=1)[0].train()
    model.get_input_embeddings().requires_grad_(False)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    return model, pack(DOCUMENTS[1::2])


STEPS = {
    "classifier": lambda: (pair("bert", AutoModelForSequenceClassification, layers=1)[0], padded(DOCUMENTS[1::2])),
    "roberta": lambda: (
        pair("roberta", AutoModel, layers=1)[0],
        without(pack(DOCUMENTS[1::2], position_ids_start=2), "labels"),
    ),
    "frozen embedding": frozen_and_compiled,
}


@pytest.mark.cuda
@pytest.mark.parametrize("step", STEPS)
def test_cuda_other_steps_never_wait_either(step):
    model, batch = STEPS[step]()
    model, batch = model.cuda(), on("cuda", batch)
    model(**batch)[0].sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any(each.grad is not None and each.grad.any() for each in model.parameters())


@pytest.mark.slow
@pytest.mark.caching_allocator
def test_cuda_graphs_follow_the_packing():
    model, *eagers = models("llama", "cuda", layers=1)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for lengths in ((128, 128), (250, 3), (1, 70, 100), (17,) * 15):
        documents = random_documents(lengths)
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(**on("cuda", packattn.pad_packed(pack(documents), 256)), use_cache=False).loss
        expected = [gradients(eager, loss_alone(eager, documents)) for eager in eagers]
        assert_as_close_as_eager(gradients(model, loss), *expected)
    counters = torch._dynamo.utils.counters
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
