"""However a model comes to use packattn, it reads every mark and makes every refusal."""

import pickle

import pytest
import torch
from shrink import tiny_config
from test_hf_refusals import refused
from tiny import alone, assert_exact, build, pack, pair, random_documents, unwrapped
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

DOCUMENTS = random_documents()
PACKED = pack(DOCUMENTS, return_seq_idx=True)
# Only the wrapper of forward ever sees these segment ids.
INPUTS = {"input_ids": PACKED["input_ids"], "attention_mask": PACKED["seq_idx"] + 1}


def write_into_the_config(model):
    model.config._attn_implementation = "packattn"
    return model


def unpickle(model):
    model.config._attn_implementation_internal = "packattn"
    return pickle.loads(pickle.dumps(model))


def select_under_accelerates_hooks(model):
    hooks = pytest.importorskip("accelerate.hooks")
    for part in (model, model.base_model):
        hooks.add_hook_to_module(part, hooks.ModelHook())
    model.set_attn_implementation("packattn")
    return model


@pytest.mark.parametrize("select", [write_into_the_config, unpickle, select_under_accelerates_hooks])
def test_each_way_to_select_packattn(select):
    model, classifier = (
        build(tiny_config("llama"), "eager", auto)
        for auto in (AutoModelForCausalLM, AutoModelForSequenceClassification)
    )
    expected = alone(model, DOCUMENTS)
    with unwrapped(model):
        assert_exact(select(model)(**INPUTS).logits[0], expected)
    with unwrapped(classifier), refused("one result a row"):
        select(classifier)(**INPUTS)


@pytest.mark.parametrize("name", ["mamba", "rwkv", "bloom"])
def test_a_model_that_never_calls_packattn_refuses_though_its_config_names_it(name):
    model = build(tiny_config(name), "eager")
    with unwrapped(model), refused(""):
        write_into_the_config(model)(PACKED["input_ids"], position_ids=PACKED["position_ids"])


def test_a_forward_that_skips_the_wrapper_is_refused():
    model, _ = pair("llama")
    with unwrapped(model), refused("is not told where documents start.*set_attn_implementation"):
        model(**INPUTS)


def test_a_model_of_pictures_has_no_documents_to_be_told_of():
    model, eager = pair("vit", AutoModel, image_size=32)
    pictures = torch.randn(2, 3, 32, 32)
    assert_exact(model(pictures)[0], eager(pictures)[0])
