"""Under `packattn_auto`, whatever the default backend runs correctly runs. A packed row never leaks."""

import copy
import pickle

import pytest
import torch
from shrink import tiny_config
from test_hf_auto import DISTINCT, computed, labelled, pair
from test_hf_refusals import refused
from test_hf_scripts import LEFT, RIGHT
from tiny import alone, assert_exact, build, count_calls, gradients, pack, random_documents, without
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel.scatter_gather import gather
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, DynamicCache
from transformers.masking_utils import create_causal_mask

import packattn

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
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_next"])
def test_a_decoding_loop_that_never_asks_for_its_cache(name, batch):
    model, default = pair(name)
    actual, expected = decode(model, batch), decode(default, batch)
    assert_exact(actual, expected)
    if name != "qwen3_next":  # Its cache is changed in place.
        assert_exact(gradients(model, actual.sin().sum()), gradients(default, expected.sin().sum()))
    # From then on the first call fills the cache itself, and training is still packed.
    with count_calls("attend") as attend:
        assert_exact(decode(model, batch), expected)
    assert not attend.calls
    computed(model)
    model(**labelled(RIGHT))
    assert computed(model) == DISTINCT


@pytest.mark.parametrize(
    "use", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), list], ids=["copy", "pickle", "list"]
)
@torch.no_grad()
def test_the_default_cache_is_a_real_one(use):
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (model(**LEFT).past_key_values for model in pair("llama"))
    for mine, other in zip(use(ours), theirs, strict=True):
        assert mine[0].equal(other[0]) and mine[1].equal(other[1])
    assert type(ours) is DynamicCache


def test_a_default_cache_cannot_be_filled_once_the_model_has_changed():
    model = pair("llama")[0]
    cache = model(**LEFT).past_key_values
    model.model.layers[0].mlp.up_proj.weight.data *= 1.1
    with refused("has changed since. Pass use_cache=True"):
        cache.get_seq_length()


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
    assert ours.equal(theirs)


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
