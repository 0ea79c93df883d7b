"""Under `packattn_auto`, whatever the default backend runs correctly runs. A packed row never leaks."""

import copy
import pickle

import pytest
import torch
import transformers
from shrink import tiny_config
from test_hf_auto import DISTINCT, computed, labelled, pair
from test_hf_refusals import refused
from test_hf_scripts import LEFT, MASK, RIGHT, assert_same_steps
from tiny import EXACT, alone, assert_exact, build, gradients, pack, random_documents, relative_error, without
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel.scatter_gather import gather
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    DynamicCache,
)
from transformers.masking_utils import create_causal_mask

import packattn
from packattn.hf.models.families import TURNS_KEYS

DOCUMENTS = random_documents()
PACKED = without(pack(DOCUMENTS), "labels")


# The default cache


def decode(model, batch):
    output, mask, steps = model(**batch), batch["attention_mask"], []
    for token in (20, 21, 22):
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        output = model(torch.full((len(mask), 1), token), attention_mask=mask, past_key_values=output.past_key_values)
        steps.append(output.logits)
    return torch.cat(steps, 1)


@pytest.mark.parametrize("batch", [LEFT, RIGHT], ids=["left", "right"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt_neox", "qwen3_next"])
def test_a_decoding_loop_that_never_asks_for_its_cache(name, batch):
    model, default = pair(name)
    actual, expected = decode(model, batch), decode(default, batch)
    assert_exact(actual, expected)
    if name != "qwen3_next":  # Its cache is changed in place.
        assert_exact(gradients(model, actual.sin().sum()), gradients(default, expected.sin().sum()))


def test_the_default_cache_of_a_model_with_cross_attention():
    assert_exact(*(decode(model, LEFT) for model in pair("gpt2", add_cross_attention=True)))


@torch.no_grad()
def test_the_default_cache_under_checkpointing_without_gradients():
    caches = []
    for model in pair("llama"):
        model.train().gradient_checkpointing_enable()
        caches.append(model(**LEFT).past_key_values)
    assert caches == [None, None] or relative_error(*(states(cache, False) for cache in caches)) < EXACT


def test_an_encoder_whose_configuration_speaks_of_a_cache():
    assert_exact(*(model(**labelled(RIGHT)).loss for model in pair("albert", AutoModelForMaskedLM, use_cache=True)))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_padding_that_is_read_through_the_cache(name):
    def loss(model, batch):
        output = model(**batch)
        return output.logits[MASK].sin().sum() + output.past_key_values.layers[1].values.sin().sum()

    assert_same_steps(pair(name), lambda model: loss(model, RIGHT))
    with refused("reads the model's results at masked tokens"):
        loss(pair(name)[0], labelled(RIGHT)).backward()


def states(cache, only_real):
    kept = (LEFT["attention_mask"] == 1) | (not only_real)
    parts = [each.transpose(1, 2) for layer in cache.layers for each in (layer.keys, layer.values)]
    return torch.cat([each[kept[:, -each.shape[1] :]].flatten() for each in parts])


@pytest.mark.parametrize("name", [*sorted(TURNS_KEYS), "gemma3", "deepseek_v3", "yarn"])
def test_the_default_cache_is_the_one_of_its_own_call(name):
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
    model, default = pair("llama", rope_parameters=yarn) if name == "yarn" else pair(name)
    is_eager = default.config._attn_implementation == "eager"
    if is_eager:  # Only then is its left padding packed.
        packattn.ignore_padding(model)
    ours, theirs = (each(**LEFT).past_key_values for each in (model, default))
    assert 0 < computed(model) < LEFT["input_ids"].numel()
    model.get_input_embeddings().weight.data *= 2
    assert type(ours) is DynamicCache and vars(ours).keys() == vars(theirs).keys()
    assert_exact(states(ours, is_eager), states(theirs, is_eager))


def test_an_outer_model_that_makes_the_default_cache_itself():
    model, default = pair("idefics3", AutoModelForImageTextToText)
    ours, theirs = (each(**labelled(RIGHT)) for each in (model, default))
    assert computed(model) == DISTINCT
    assert_exact(ours.loss, theirs.loss)
    assert_exact(*(each.past_key_values.layers[1].keys.transpose(1, 2)[MASK] for each in (ours, theirs)))


@pytest.mark.parametrize(
    "use", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))], ids=["copy", "pickle"]
)
@torch.no_grad()
def test_a_hybrid_that_is_given_labels_fills_its_cache_when_that_is_used(use):
    model, default = pair("qwen3_next")
    ours, theirs = (each(**labelled(LEFT), return_dict=False)[2] for each in (model, default))
    assert computed(model) < LEFT["input_ids"].numel() and "Deferred" in repr(ours)
    assert_exact(use(ours).layers[1].keys, theirs.layers[1].keys)
    cache = model(**labelled(LEFT)).past_key_values
    model.model.layers[0].input_layernorm.weight.data += 0.1
    with refused("has changed since.*Pass use_cache=True"):
        cache.get_seq_length()


@pytest.mark.parametrize("backend", ["packattn", "packattn_auto"])
def test_a_hybrids_tuple_holds_its_cache(backend):
    hidden, cache = build(tiny_config("qwen3_next"), backend, AutoModel)(**LEFT, return_dict=False)
    assert hidden.shape[1] == cache.get_seq_length() == 23


def replicate(module):
    """As `nn.DataParallel` does, which needs two GPUs."""
    replica = module._replicate_for_data_parallel()
    vars(replica).update(module._parameters)
    replica._modules = {name: replicate(child) for name, child in module._modules.items()}
    return replica


@torch.no_grad()
def test_the_replicas_of_data_parallel_count_and_their_caches_can_be_gathered(monkeypatch):
    monkeypatch.setattr("torch.nn.parallel._functions.Gather.apply", lambda device, dim, *parts: torch.cat(parts, dim))
    (model, default), halves = (
        pair("llama"),
        [{name: value[part] for name, value in LEFT.items()} for part in (slice(3), slice(3, 7))],
    )
    outputs = [replicate(model)(**half) for half in halves]
    assert 0 < computed(model) < LEFT["input_ids"].numel()
    actual, expected = gather(outputs, "cpu"), default(**LEFT)
    assert_exact(actual.logits, expected.logits)
    assert_exact(actual.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)


# What "packattn" refuses


@pytest.mark.parametrize(
    "way", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
@pytest.mark.parametrize("mask", [[[1, 0, 1], [1, 1, 1]], [[1, 1, 0], [1, 0, 0]]], ids=["a hole", "right padding"])
def test_generate_takes_any_mask(mask, way):
    options = way | {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 1}
    inputs = {"input_ids": RIGHT["input_ids"][:2, :3], "attention_mask": torch.tensor(mask), "disable_compile": True}
    ours, theirs = (torch.stack(model.generate(**inputs, **options).logits) for model in pair("llama"))
    assert_exact(ours, theirs)
    assert ours.equal(theirs) or "num_beams" in way  # Beams share their prompt, which rounds differently.


def test_generate_refuses_a_packed_prompt_and_a_cache_that_holds_one():
    model = pair("llama")[0]
    cache = model(**PACKED, use_cache=True).past_key_values
    longer = torch.nn.functional.pad(PACKED["input_ids"], (0, 1), value=20)
    for inputs in (PACKED, {"input_ids": longer, "past_key_values": cache}):
        with refused("one document a row"):
            model.generate(**inputs, max_new_tokens=1)
    with refused("a cache that holds tokens"):
        model(longer[:, -1:], past_key_values=cache)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_output_attentions(name):
    ours, theirs = (model(**LEFT, output_attentions=True) for model in pair(name))
    assert ours.logits.equal(theirs.logits) and len(ours.attentions) == len(theirs.attentions)
    assert all(map(torch.equal, ours.attentions, theirs.attentions))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mpnet", {}),
        ("deberta-v2", {}),
        ("gpt_neo", {}),
        ("bloom", {}),
        ("doge", {}),
        ("jamba", {}),
        ("falcon", {"alibi": True}),
    ],
)
def test_models_that_packattn_cannot_serve(name, changes):
    model, default = pair(
        name, AutoModelForMaskedLM if name in ("mpnet", "deberta-v2") else AutoModelForCausalLM, **changes
    )
    for twin in (model, copy.deepcopy(model)):
        assert twin(**LEFT).logits.equal(default(**LEFT).logits) and packattn.savings(twin).unpacked
        for part in (twin, twin.base_model):
            with refused(""):
                part(**PACKED)


def test_a_model_of_the_users_without_sdpa_changes_no_other_model_of_its_configuration():
    class Own(transformers.PreTrainedModel):
        config_class = transformers.LlamaConfig

    Own._from_config(tiny_config("llama"), attn_implementation="packattn_auto")
    assert_exact(*(model(**LEFT, use_cache=True).logits for model in pair("llama")))


def test_a_model_that_chooses_it_later_and_then_leaves_it():
    model = build(tiny_config("jamba"), "sdpa")
    expected = model(**LEFT).logits
    model.set_attn_implementation("packattn_auto")
    assert model(**LEFT).logits.equal(expected)
    with refused("would carry"):
        model.model(**PACKED)
    model.set_attn_implementation("eager")
    assert model(**PACKED).logits.isfinite().all()


@pytest.mark.parametrize(
    "extra",
    [
        {"index": torch.arange(7)},
        {"attention_mask": None, "position_ids": torch.arange(23)[None] * 3 // 2, "use_cache": False},
        {
            "attention_mask": torch.ones(7, 23).index_fill(1, torch.tensor(1), 0),
            "position_ids": (torch.arange(23)[None] - 1).relu(),
        },
    ],
    ids=["a tensor of the caller's own", "positions that skip", "a hole after the first token"],
)
def test_other_inputs(extra):
    assert_exact(*(model(**RIGHT | extra).logits for model in pair("llama")))


def test_llama4s_temperature_counts_left_padding_as_transformers_does():
    assert_exact(
        *(model(**labelled(LEFT)).loss for model in pair("llama4_text", no_rope_layers=[1, 0], attn_scale=1.0))
    )


def test_gemma4_keeps_a_few_logits_from_rows_without_a_mask():
    models, inputs = pair("gemma4_text", layers=4, num_kv_shared_layers=2), {"use_cache": True, "logits_to_keep": 3}
    assert_exact(*(model(DOCUMENTS[3][None], **inputs).logits for model in models))


def test_second_derivatives_under_sdpas_math_kernel():
    def curvature(model):
        weight = model.model.norm.weight, model.model.layers[0].self_attn.q_proj.weight
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (first,) = torch.autograd.grad(model(**labelled(RIGHT)).loss, weight[1], create_graph=True)
        return torch.autograd.grad(first.square().sum(), weight[0])[0]

    assert_exact(*map(curvature, pair("llama")))


def test_layers_that_are_called_past_the_model():
    def run(model, ids, mask, positions):
        hidden = model.embed_tokens(ids)
        mask = create_causal_mask(model.config, hidden, mask, None, positions)
        return model.layers[0](
            hidden, mask, position_ids=positions, position_embeddings=model.rotary_emb(hidden, positions)
        )

    model, default = pair("llama", AutoModel)
    assert run(model, *LEFT.values(), torch.arange(23)[None]).equal(
        run(default, *LEFT.values(), torch.arange(23)[None])
    )
    with refused("not told where documents start"):
        run(model, PACKED["input_ids"], torch.ones(1, 39), PACKED["position_ids"])


def test_a_packed_row_keeps_its_documents_apart_where_a_hook_stops_the_packing():
    model, default = pair("llama")
    model.model.norm.register_forward_hook(lambda *_: None)
    assert_exact(model(**PACKED).logits[0], alone(default, DOCUMENTS))


# Tracing


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, mask, use_cache=False).logits


TRACERS = {
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "make_fx": lambda module, inputs: make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
    TRACERS["jit"] = torch.jit.trace


@pytest.mark.parametrize("trace", TRACERS)
def test_a_traced_model_holds_no_op_of_packattns_and_takes_other_batches(trace):
    model, default = map(Logits, pair("llama", layers=1))
    traced = TRACERS[trace](model, tuple(RIGHT.values()))
    assert "packattn.attend" not in str(traced.code) + str(traced.graph)
    assert_exact(traced(*LEFT.values()), default(*LEFT.values()))
    if trace != "jit":
        with pytest.raises(RuntimeError, match="packed documents would mix"):
            traced(LEFT["input_ids"], LEFT["attention_mask"] * (1 + (torch.arange(23) > 19)))


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_onnx(name):
    pytest.importorskip("onnxscript")
    model, default = map(Logits, pair(name, layers=1))
    exported = torch.onnx.export(model.eval(), tuple(RIGHT.values()), verbose=False)
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(exported.model_proto)
    (logits,) = evaluator.run(None, {"ids": LEFT["input_ids"].numpy(), "mask": LEFT["attention_mask"].numpy()})
    real = LEFT["attention_mask"] == 1
    assert_exact(torch.from_numpy(logits)[real], default(*LEFT.values())[real])


@pytest.mark.parametrize("batch", [LEFT, RIGHT, labelled(RIGHT)], ids=["left", "right", "labels"])
def test_batched_gradients(batch):
    def jacobian(model, index):
        logits, weight = model(**batch).logits[:, index, 5], model.model.layers[0].mlp.up_proj.weight
        return torch.autograd.grad(logits, weight, torch.eye(7), is_grads_batched=True)[0]

    model, default = pair("llama", layers=1)
    assert_exact(jacobian(model, 3), jacobian(default, 3))
    assert jacobian(model, -1).isnan().any() == ("labels" in batch)


def test_gradients_for_each_sample():
    def each_sample(model):
        def loss(weights, ids):
            return torch.func.functional_call(model, weights, (ids[None],), {"labels": ids[None]}).loss

        weights = {"model.norm.weight": model.model.norm.weight.detach()}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, RIGHT["input_ids"])["model.norm.weight"]

    assert_exact(*map(each_sample, pair("llama", layers=1)))


def test_meta_and_fake_tensors():
    model = pair("llama", layers=1)[0]
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as fake:
        assert model(*map(fake.from_tensor, RIGHT.values())).logits.shape == (7, 23, 128)
    assert model.to("meta")(RIGHT["input_ids"].to("meta")).logits.shape == (7, 23, 128)
