"""Hybrid models, and models that select keys: each document gets what it gets alone, or the call is refused."""

import sys
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from shrink import VOCABULARY, tiny_config
from test_hf_auto import DISTINCT, SEQUENCES, WITH_HOLES, assert_like_eager, labelled
from test_hf_auto_trainers import Backend, trainer_for
from test_hf_compile import random_lengths
from test_hf_devices import on
from test_hf_packing import additive, block_diagonal, marked_in_every_way
from test_hf_refusals import refused
from test_hf_trainers import assert_same, options, train  # noqa: F401
from test_hf_trees import assert_as_alone
from tiny import (
    alone,
    assert_exact,
    build,
    count_calls,
    gradients,
    loss_alone,
    pack,
    padded,
    pair,
    random_documents,
    relative_error,
    with_holes,
    without,
)
from torch.utils._python_dispatch import TorchDispatchMode

import packattn
from packattn.hf.models import hybrids
from packattn.plan import plan_intervals

DOCUMENTS = random_documents()
# One of each kind of layer: a convolution alone, the gated delta rule, Mamba-2 with and without attention, and KDA.
KINDS = ["lfm2", "qwen3_5_text", "nemotron_h", "mamba2", "kimi_linear"]
TRAINED = {
    "lfm2": {},
    "qwen3_5_text": {},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention"]},
}


@pytest.mark.parametrize("name", KINDS)
def test_packed_rows_and_trees(name):
    model, eager = pair(name, **TRAINED.get(name, {}))
    expected = alone(eager, DOCUMENTS)
    for inputs in marked_in_every_way(DOCUMENTS).values():
        assert_exact(model(**inputs).logits[0], expected)
    batch = packattn.pad_packed(pack(DOCUMENTS), 45)
    assert_exact(gradients(model, model.train()(**batch).loss), gradients(eager, loss_alone(eager, DOCUMENTS)))
    assert_as_alone(model.eval(), eager)
    assert packattn.check_model(model) < 1e-5


@pytest.mark.parametrize("name", KINDS)
def test_automatic_packing_keeps_the_holes_that_a_layer_would_step_over(name):
    config = tiny_config(name, **TRAINED.get(name, {}))
    model, eager = build(config, "packattn_auto"), build(config, None)
    batch = labelled(padded(SEQUENCES))
    assert_exact(gradients(model, model(**batch).loss), gradients(eager, eager(**batch).loss))
    assert packattn.savings(model, reset=True).tokens_computed == DISTINCT
    packattn.ignore_padding(model)
    batch = with_holes(SEQUENCES)
    real = batch["attention_mask"] == 1
    assert_exact(model(**batch, use_cache=False).logits[real], eager(**batch).logits[real])
    assert packattn.savings(model).tokens_computed == WITH_HOLES


def test_masked_tokens_stay_on_a_documents_path():
    model, eager = pair("qwen3_5_text")
    batch, shown = pack(DOCUMENTS), torch.ones(1, 39, dtype=torch.long).index_fill(1, torch.tensor([4, 20]), 0)
    parts = zip(DOCUMENTS, shown.split([11, 1, 21, 6], 1), strict=True)
    assert_exact(
        model(**batch, attention_mask=shown).logits,
        torch.cat([eager(ids[None], mask).logits for ids, mask in parts], 1),
    )


@pytest.mark.parametrize("name", TRAINED)
def test_one_graph_for_every_packing(name):
    (model, eager), backend = pair(name, **TRAINED[name]), Backend()
    torch.compiler.reset()
    model.train().gradient_checkpointing_enable()
    model.compile(fullgraph=True, backend=backend)
    for seed in range(3):
        documents = random_documents(random_lengths(40, seed), seed)
        assert_exact(gradients(model, model(**pack(documents)).loss), gradients(eager, loss_alone(eager, documents)))
    assert len(backend.graphs) == 1


def test_compiled_beneath_automatic_packing_and_layer_by_layer():
    config, backend = tiny_config("qwen3_5_text", layers=4), Backend()
    model, layered, eager = (build(config, name) for name in ("packattn_auto", "packattn", "eager"))
    torch.compiler.reset()
    packattn.compile(model, backend=backend)
    for documents in (SEQUENCES, DOCUMENTS, random_documents((70, 3, 45))):
        assert_exact(model(**labelled(padded(documents))).loss, loss_alone(eager, documents))
    assert len(backend.graphs) == 1
    for layer in layered.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert_exact(layered(**pack(DOCUMENTS)).loss, loss_alone(eager, DOCUMENTS))


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_a_gated_delta_layer_gives_torch_no_work_that_fla_would_not(weights):
    """The norm and the casts are the ops' own, as they are fla's and causal-conv1d's."""
    moved = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if op.namespace == "aten" and not op.is_view and isinstance(result, torch.Tensor):
                moved.add(op)
            return result

    def draw(*shape, dtype=torch.bfloat16):
        return torch.rand(shape, dtype=dtype, requires_grad=True)

    last = torch.arange(1, 10)[None]
    route = hybrids.Route(plan_intervals(last * 0, last, None, 9))
    convolving = draw(1, 8, 9), draw(8, 4, dtype=weights)
    recurring = draw(1, 9, 1, 8), draw(1, 9, 1, 8), draw(1, 9, 2, 8), draw(1, 9, 2, dtype=torch.float32), draw(1, 9, 2)
    upstream = draw(1, 8, 9), draw(1, 9, 2, 8)
    with Watcher():
        mixed = hybrids.REPLACEMENTS["causal_conv1d_fn"](route, *convolving, activation="silu")
        out, _ = hybrids.REPLACEMENTS["torch_chunk_gated_delta_rule"](route, *recurring, use_qk_l2norm_in_kernel=True)
        torch.autograd.grad((mixed, out), (*convolving, *recurring), upstream)
    assert not moved


def test_the_paths_are_planned_once_a_forward():
    model = pair("qwen3_5_text", layers=4)[0]
    model.train().gradient_checkpointing_enable()
    with count_calls("plan_intervals") as plans:
        model(**pack(DOCUMENTS)).loss.backward()
    assert len(plans.calls) == 2  # The other is attention's.


@pytest.mark.parametrize("name", TRAINED)
def test_in_bf16_on_each_device_with_no_wait(name, device):
    model, rounded = (each.bfloat16() for each in pair(name, **TRAINED[name]))
    exact = pair(name, **TRAINED[name])[1].bfloat16().float()
    model, batch = model.to(device), on(device, pack(DOCUMENTS))
    model(**batch).loss.backward()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        actual = gradients(model, model(**batch).loss)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    expected = [gradients(each, loss_alone(each, DOCUMENTS)) for each in (rounded, exact)]
    assert relative_error(actual, expected[1]) < 2 * relative_error(*expected)


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize(
    ("trainer", "backend", "settings"),
    [("SFT", "packattn", {"packing": True, "max_length": 32}), ("DPO", "packattn_auto", {})],
    ids=["SFT", "DPO"],
)
def test_trl(name, trainer, backend, settings, options, monkeypatch):  # noqa: F811
    config = tiny_config(name, vocab_size=VOCABULARY + 2, **TRAINED[name])
    monkeypatch.setattr("test_hf_auto_trainers.make", lambda backend: build(config, backend))
    with count_calls("convolve") as convolve:
        actual = train(trainer_for(trainer, backend, options, **settings))
    assert convolve.calls
    assert_same(actual, train(trainer_for(trainer, "eager", options)))


def test_another_packages_kernel_is_neither_needed_nor_used(monkeypatch):
    """As if fla were installed, and took the model's name for its function before packattn did."""
    eager = pair("qwen3_5_text")[1]
    expected, module = alone(eager, DOCUMENTS), sys.modules[type(eager.model).__module__]
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", lambda *_, **__: pytest.fail("fla ran"))
    assert_exact(pair("qwen3_5_text")[0](**pack(DOCUMENTS)).logits[0], expected)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
def test_a_layer_that_bypasses_the_operators_is_refused(name):
    model = pair(name)[0]
    mixer = next(each for each in model.modules() if any(isinstance(part, torch.nn.Conv1d) for part in each.children()))
    own = mixer.forward
    mixer.forward = lambda *args, **kwargs: own(*args, **without(kwargs, "seq_idx"))
    with refused("did not call packattn's convolution"):
        model(**pack(DOCUMENTS))


def test_a_replaced_inner_forward_is_refused():
    model = pair("lfm2")[0]
    model.model.forward = lambda *args, **kwargs: transformers.Lfm2Model.forward(model.model, *args, **kwargs)
    with refused("would carry one packed document"):
        model(**pack(DOCUMENTS))


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
def test_caches_are_the_models_own(name):
    (model, eager), batch = pair(name), pack(DOCUMENTS)
    for inputs in ({"use_cache": True}, {"attention_mask": additive(block_diagonal([39]))}):
        with refused("would carry one packed document"):
            model(**batch, **inputs)
    with refused("would carry one packed document"):
        model(batch["input_ids"], past_key_values=model(**batch).past_key_values)
    ids = DOCUMENTS[2][None]
    for marks in (
        {"attention_mask": torch.ones(1, 20, dtype=torch.long)},
        {"position_ids": torch.arange(20)[None]},
    ) * 2:
        cache = model(ids[:, :20], **marks).past_key_values
        assert_exact(model(ids[:, 20:], past_key_values=cache).logits, eager(ids).logits[:, 20:])
    assert_exact(model(**batch).logits[0], alone(eager, DOCUMENTS))


def test_segment_ids_as_the_only_mark(device, mode):
    (model, eager), batch = pair("lfm2"), pack(DOCUMENTS, return_seq_idx=True)
    logits = mode(model.to(device))(batch["input_ids"].to(device), batch["seq_idx"].to(device) + 1).logits
    assert_exact(logits[0], alone(eager, DOCUMENTS))


def test_a_kernel_from_the_hub_in_place_of_a_mixer():
    """`use_kernels=True`, the default since transformers 5.27, gives some GPUs one."""
    config = tiny_config("qwen3_5_text")
    model, default = build(config, "packattn_auto"), build(config, None)
    mixer, norm = model.model.layers[0].linear_attn, model.model.norm

    def replace(module):
        def forward(self, *args, **kwargs):
            return type(self).forward(self, *args, **without(kwargs, "seq_idx"))

        forward.__qualname__ = "Fused.forward"
        module.forward, module._kernel_repo = MethodType(forward, module), SimpleNamespace(layer_name="Fused")

    batch = labelled(padded(SEQUENCES))
    for module, tokens in ((norm, DISTINCT), (mixer, batch["input_ids"].numel())):
        replace(module)
        assert_exact(model(**batch).loss, default(**batch).loss)
        assert packattn.savings(model, reset=True).tokens_computed == tokens
    with refused("use_kernels=False"):
        model(**pack(DOCUMENTS))


@pytest.mark.parametrize(("name", "option"), [("lfm2", "conv_bias"), ("nemotron_h", "use_bias")])
def test_left_padding_that_a_bias_carries_into_the_real_tokens(name, option):
    config = tiny_config(name, **TRAINED[name], **{option: True})
    model, default, batch = build(config, "packattn_auto"), build(config, None), labelled(padded(SEQUENCES, "left"))
    assert_exact(model(**batch).logits, default(**batch).logits)


# Models that select keys


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "qwen4_exp_text"])
def test_documents_within_the_budget_of_selected_keys(name):
    budget = {"indexer_budget" if "qwen4" in name else "index_topk": 24}
    model, eager = pair(name, **budget)
    batch = pack(DOCUMENTS)
    with count_calls("attend") as attend:
        loss = model(**batch).loss
    assert attend.calls
    assert_exact(gradients(model, loss), gradients(eager, loss_alone(eager, DOCUMENTS)))
    assert_as_alone(model, eager)
    assert_like_eager(build(model.config, "packattn_auto"), eager, labelled(padded(SEQUENCES)), DISTINCT)
    long = random_documents((25, 3))
    for inputs in (pack(long), padded(long), packattn.pack_prefixes(long).inputs):
        with refused(f"{name} selects 24 keys"):
            model(**inputs)
    with refused(f"{name} selects keys, which packattn cannot do with a cache"):
        model.generate(DOCUMENTS[0][None], max_new_tokens=1)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa", "qwen4_exp_text"])
def test_past_the_budget_auto_selects_keys_as_the_default_backend_does(name):
    config = tiny_config(name, **{"indexer_budget" if "qwen4" in name else "index_topk": 8})
    model, default = build(config, "packattn_auto"), build(config, None)
    prompts = padded(SEQUENCES, "left") | {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(**prompts).equal(default.generate(**prompts))
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    for batch in map(labelled, (padded(SEQUENCES), padded(SEQUENCES, "left"))):
        assert_exact(gradients(model, model(**batch).loss), gradients(default, default(**batch).loss))
    with refused("selects 8 keys"):
        model(**pack(SEQUENCES))
