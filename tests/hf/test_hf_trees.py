"""A model on a tree gives what it gives on every sequence alone, or refuses."""

import pytest
import torch
from shrink import tiny_config
from test_hf_compile import compile_whole
from test_hf_devices import assert_as_close_as_eager, models
from test_hf_refusals import refused
from tiny import alone, assert_exact, build, count_calls, gradients, pair, random_documents, random_tree
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    DynamicCache,
    StaticCache,
)

from packattn import pack_prefixes

SEQUENCES = random_tree()
PACK = pack_prefixes(SEQUENCES)


def weigh(log_probs):
    """A loss in which each sequence counts differently, as under GRPO."""
    return sum((number - 2.5) * each.sum() for number, each in enumerate(log_probs))


def run_alone(model, sequences, prompt=1):
    """The logits, and the gradients of `weigh`."""
    logits = [alone(model, [ids]).float() for ids in sequences]
    picked = [
        row[prompt - 1 : -1].log_softmax(1).gather(1, ids[prompt:, None])
        for row, ids in zip(logits, sequences, strict=True)
    ]
    return torch.cat(logits), gradients(model, weigh(picked))


def run_tree(model, pack):
    logits = model(**pack.inputs).logits
    return torch.cat(pack.unpack(logits)), gradients(model, weigh(pack.log_probs(logits)))


def assert_as_alone(model, eager, sequences=SEQUENCES, pack=PACK):
    for actual, expected in zip(run_tree(model, pack), run_alone(eager, sequences), strict=True):
        assert_exact(actual, expected)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("mistral", {"sliding_window": 1}),
        ("gemma2", {"attn_logit_softcapping": 0.05}),
        ("gemma3", {}),
        ("qwen2_moe", {}),
        ("gpt_oss", {}),
        ("deepseek_v3", {}),
        ("gpt2", {}),
        ("gpt_bigcode", {}),
        ("roberta", {"is_decoder": True}),
    ],
)
def test_logits_and_gradients(name, changes):
    assert_as_alone(*pair(name, **changes))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_on_each_device(name, compiled, device):
    model, eager = pair(name, layers=1 if compiled else 2)
    if compiled:
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
    assert_as_alone(model.to(device), eager, pack=pack_prefixes(SEQUENCES, 50).to(device))


def test_in_bf16_on_the_tuned_kernels(device):
    model, *eagers = models("gemma2", device, sliding_window=40)
    prompt, *completions = random_documents((131, 70, 1, 17))
    sequences = [torch.cat([prompt, each]) for each in completions]
    actual = run_tree(model, pack_prefixes(sequences, 224).to(device))
    for results in zip(actual, *(run_alone(eager, sequences) for eager in eagers), strict=True):
        assert_as_close_as_eager(*results)


@pytest.mark.cuda
def test_cuda_training_on_a_tree_never_waits_for_the_device():
    model, pack = pair("mistral", layers=1)[0].cuda(), PACK.to("cuda")
    expected = run_tree(model, pack)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run_tree(model, pack)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))


def test_trees_of_one_length_share_one_graph_with_one_plan_for_each_layer_type():
    model, eager = pair("gemma2", layers=3)
    model.gradient_checkpointing_enable()
    torch.compiler.reset()
    compiled, backend = compile_whole(model.train())
    for sequences in (SEQUENCES, random_tree(1)[:3], random_documents((30,)), random_documents((3,) * 12)):
        pack = pack_prefixes(sequences, 64, prompt_lengths=2, logits_length=48)
        logits = compiled(**pack.inputs, logits_to_keep=pack.logits_to_keep).logits
        assert_exact(gradients(model, weigh(pack.log_probs(logits))), run_alone(eager, sequences, 2)[1])
    assert (len(backend.graphs), len(backend.nodes("plan_tree")), len(backend.nodes("attend"))) == (1, 2, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_plans_once_for_each_layer_type(reentrant):
    peft = pytest.importorskip("peft")

    def gradients_of(model, loss):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        loss(peft.get_peft_model(model, adapter).train()).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])

    model, eager = pair("gemma2", layers=4)
    with count_calls("plan_tree") as plans:
        actual = gradients_of(model, lambda model: torch.cat(PACK.unpack(model(**PACK.inputs).logits)).square().sum())
    assert len(plans.calls) == 2
    assert_exact(actual, gradients_of(eager, lambda model: alone(model, SEQUENCES).square().sum()))


def test_prompt_tuning_is_refused():
    peft = pytest.importorskip("peft")
    adapter = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with refused("prompt tuning.*cannot take a tree"):
        peft.get_peft_model(pair("llama")[0], adapter)(**PACK.inputs)


def test_a_base_model_takes_embeddings_and_finds_the_positions_in_the_tree():
    model, eager = pair("llama", AutoModel)
    embeddings = model.get_input_embeddings()(PACK.inputs["input_ids"])
    output = model(None, PACK.inputs["attention_mask"], inputs_embeds=embeddings)
    assert output.past_key_values is None
    assert_exact(torch.cat(PACK.unpack(output.last_hidden_state)), alone(eager, SEQUENCES))


def test_pictures_see_both_ways_so_only_text_is_taken():
    model, eager = pair("gemma3")
    kinds = torch.zeros_like(PACK.inputs["input_ids"])
    assert_exact(torch.cat(PACK.unpack(model(**PACK.inputs, token_type_ids=kinds).logits)), alone(eager, SEQUENCES))
    kinds[0, 2:5] = 1
    with refused("not plainly causal"):
        model(**PACK.inputs, token_type_ids=kinds)


@pytest.mark.parametrize("backend", ["eager", "sdpa", "flex_attention", "maskless"])
def test_other_backends_refuse(backend, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "maskless", AttentionInterface()["sdpa"])
    model = build(tiny_config("llama"), backend)
    with refused('attn_implementation="packattn"'):
        model(**PACK.inputs)


@pytest.mark.parametrize("name", ["mamba", "bloom"])
def test_models_that_cannot_select_packattn_refuse(name):
    with refused('attn_implementation="packattn"'):
        build(tiny_config(name), "eager")(**PACK.inputs)


@pytest.mark.parametrize(
    ("name", "auto", "cause"),
    [
        ("jamba", AutoModelForCausalLM, "linear_attention layers"),
        ("recurrent_gemma", AutoModelForCausalLM, "recurrent"),
        ("marian", AutoModelForCausalLM, "takes no position_ids"),
        ("llama4_text", AutoModelForCausalLM, "attention_chunk_size"),
        ("bert", AutoModel, "attends both ways"),
        ("bart", AutoModelForSeq2SeqLM, "encoder-decoder"),
        ("llama", AutoModelForSequenceClassification, "one result a row"),
    ],
)
def test_models_that_cannot_take_a_tree(name, auto, cause):
    with refused(cause):
        build(tiny_config(name), "packattn", auto)(**PACK.inputs)


def test_alibi_and_a_routers_loss_are_refused():
    for name, changes in (("falcon", {"alibi": True}), ("mixtral", {"output_router_logits": True})):
        with refused("(cannot take a tree|computes attention itself)"):
            build(tiny_config(name, **changes), "packattn")(**PACK.inputs)


def test_inputs_that_a_tree_cannot_honour():
    model, ids = pair("llama")[0], PACK.inputs["input_ids"]
    for inputs, cause in [
        ({"labels": ids}, "labels.*log_probs"),
        ({"use_cache": True}, "cache"),
        ({"past_key_values": model(ids).past_key_values}, "cache"),
        ({"past_key_values": DynamicCache()}, "cache"),
        ({"past_key_values": StaticCache(model.config, ids.shape[1])}, "cache"),
        ({"logits_to_keep": 3}, "pack.logits_to_keep"),
        ({"cu_seq_lens_q": torch.tensor([0, 5])}, "cu_seq_lens_q"),
        ({"input_ids": ids[:, 1:]}, "one pack's inputs"),
        ({"input_ids": ids.repeat(2, 1)}, "one pack's inputs"),
    ]:
        with refused(cause):
            model(**PACK.inputs | inputs)
    with refused("tree"):
        model.generate(**PACK.inputs, max_new_tokens=1)
