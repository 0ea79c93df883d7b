"""However a model comes to use packattn, it reads every mark and makes every refusal. Other models are left alone."""

import copy
import functools
import pickle
import re
import subprocess
import sys
import threading
from types import MethodType

import pytest
import torch
import transformers
from shrink import tiny_config
from test_hf_refusals import refused
from tiny import alone, assert_exact, build, gradients, loss_alone, pack, pair, random_documents, random_tree, without
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GPT2Model,
    LlamaForCausalLM,
    LlamaModel,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.masking_utils import create_causal_mask

import packattn

DOCUMENTS = random_documents()
PACKED = pack(DOCUMENTS, return_seq_idx=True)
IDS, POSITIONS = PACKED["input_ids"], PACKED["position_ids"]
# Only the wrapper of forward ever sees these segment ids.
INPUTS = {"input_ids": IDS, "attention_mask": PACKED["seq_idx"] + 1}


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
    return copy.deepcopy(model)


def select_through_a_model_that_shares_the_config(model):
    type(model)(model.config).set_attn_implementation("packattn")
    return model


@pytest.mark.parametrize(
    "select",
    [write_into_the_config, unpickle, select_under_accelerates_hooks, select_through_a_model_that_shares_the_config],
)
def test_each_way_to_select_packattn(select):
    model, classifier = (
        build(tiny_config("llama"), "eager", auto)
        for auto in (AutoModelForCausalLM, AutoModelForSequenceClassification)
    )
    expected = loss_alone(model, DOCUMENTS)
    assert_exact(select(model).forward(**INPUTS, labels=IDS).loss, expected)
    with refused("one result a row"):
        select(classifier)(**INPUTS)


def test_selecting_it_for_the_text_model_alone():
    config = tiny_config("gemma3")
    model, eager = build(config, {"": "eager", "text_config": "packattn"}), build(config, "eager")
    assert_exact(model(**INPUTS, labels=IDS).loss, loss_alone(eager, DOCUMENTS))


@pytest.mark.parametrize("name", ["mamba", "rwkv", "bloom"])
def test_a_model_that_never_calls_packattn_refuses_though_its_config_names_it(name):
    with refused(""):
        write_into_the_config(build(tiny_config(name), "eager"))(IDS, position_ids=POSITIONS)


def test_layers_that_are_called_past_the_model_are_refused():
    model = pair("llama", AutoModel)[0]
    with refused("is not told where documents start"):
        LlamaModel.forward(model, IDS, position_ids=POSITIONS)
    with refused("segment ids are lost"):
        create_causal_mask(model.config, model.embed_tokens(IDS), INPUTS["attention_mask"], None)


def test_a_model_of_pictures_has_no_documents_to_be_told_of():
    model, eager = pair("vit", AutoModel, image_size=32)
    pictures = torch.randn(2, 3, 32, 32)
    assert_exact(model(pictures)[0], eager(pictures)[0])


def test_a_saved_model_names_its_own_class(tmp_path):
    model = pair("llama")[0]
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (type(loaded), loaded.config.architectures) == (LlamaForCausalLM, ["LlamaForCausalLM"])
    model.set_attn_implementation("sdpa")
    assert b"packattn.hf" not in pickle.dumps(model)


# A forward that is replaced


def replace_on_the_instance(model, monkeypatch, original):
    model.forward = MethodType(lambda self, *args, **kwargs: original(self, *args, **kwargs), model)


def replace_with_a_partial(model, monkeypatch, original):
    model.forward = functools.partial(original, model)


def replace_on_the_class(model, monkeypatch, original):
    cls = getattr(transformers, type(model).__name__)
    monkeypatch.setattr(cls, "forward", lambda self, *args, **kwargs: original(self, *args, **kwargs))


def wrap_as_trl_does(model, monkeypatch, original):
    before = model.forward
    model.forward = MethodType(functools.wraps(type(model).forward)(lambda _, **kwargs: before(**kwargs)), model)


@pytest.mark.parametrize("first", ["packattn", "replacement"])
@pytest.mark.parametrize(
    "replace", [replace_on_the_instance, replace_with_a_partial, replace_on_the_class, wrap_as_trl_does]
)
def test_a_replaced_forward_keeps_the_results_and_the_refusals(replace, first, monkeypatch, mode):
    def replaced(name):
        model = build(tiny_config(name), "packattn" if first == "packattn" else "sdpa")
        for part in (model, model.base_model):
            replace(part, monkeypatch, getattr(transformers, type(part).__name__).forward)
        model.set_attn_implementation("packattn")
        return model

    expected = loss_alone(build(tiny_config("llama"), "eager"), DOCUMENTS)
    model, tree = replaced("llama"), packattn.pack_prefixes(random_tree()).inputs
    assert_exact(mode(model)(**INPUTS, labels=IDS).loss, expected)
    for call in (model, model.forward):
        with refused("labels give each token one successor"):
            call(**tree, labels=tree["input_ids"])
    # The wrapper of a partial runs outside the graph, and so raises as it does eagerly.
    with refused("has .* layers") if replace is replace_with_a_partial else mode.refused("has .* layers"):
        mode(replaced("recurrent_gemma"))(input_ids=IDS, position_ids=POSITIONS, use_cache=False)


def test_liger_after_packattn():
    liger = pytest.importorskip("liger_kernel.transformers")
    model, eager = pair("llama")
    liger.apply_liger_kernel_to_llama(model=model, rope=False, rms_norm=False, swiglu=False)
    assert_exact(model(**INPUTS, labels=IDS, skip_logits=False).loss, loss_alone(eager, DOCUMENTS))
    tree = packattn.pack_prefixes(random_tree()).inputs
    with refused("labels give each token one successor"):
        model(**tree, labels=tree["input_ids"])


# Subclasses


class NoCache(LlamaModel):
    def forward(self, input_ids, attention_mask=None):
        return super().forward(input_ids, attention_mask=attention_mask)


class OwnPositions(LlamaModel):
    def forward(self, input_ids, **inputs):
        return super().forward(input_ids, position_ids=torch.arange(input_ids.shape[1])[None], **inputs)


class OwnPacking(GPT2Model):
    def forward(self, input_ids):
        return super().forward(input_ids, position_ids=POSITIONS)


class OwnPackingPastTheWrapper(GPT2Model):
    def forward(self, input_ids, position_ids=None):
        return GPT2Model.forward(self, input_ids, position_ids=POSITIONS)


def subclassed(cls, name):
    eager = pair(name, AutoModel)[1]
    model = cls._from_config(tiny_config(name), attn_implementation="packattn").eval()
    model.load_state_dict(eager.state_dict())
    return model, eager


@pytest.mark.parametrize("cls", [NoCache, OwnPositions])
def test_subclasses_under_checkpointing(cls, mode):
    model, eager = subclassed(cls, "llama")
    model.train().gradient_checkpointing_enable()
    for mask, documents in ((torch.ones_like(IDS), [IDS[0]]), (INPUTS["attention_mask"], DOCUMENTS)):
        actual, expected = mode(model)(IDS, attention_mask=mask)[0][0], alone(eager, documents)
        assert_exact(gradients(model, actual[:, 0].sum()), gradients(eager, expected[:, 0].sum()))


@pytest.mark.parametrize("cls", [OwnPacking, OwnPackingPastTheWrapper])
def test_a_subclass_that_marks_the_documents_itself(cls, mode):
    model, eager = subclassed(cls, "gpt2")
    assert_exact(mode(model)(IDS)[0][0], alone(eager, DOCUMENTS))


@pytest.mark.parametrize("mark", ["position_ids", "seq_idx"])
def test_marks_that_a_subclass_makes_where_no_mask_can_see_them_are_refused(mark, mode):
    class Hidden(transformers.BertModel):
        def forward(self, input_ids):
            return transformers.BertModel.forward(self, input_ids, **{mark: PACKED[mark]})

    with mode.refused("(documents that its model's inputs do not mark|takes no position_ids)"):
        mode(subclassed(Hidden, "bert")[0])(IDS)


def test_a_subclass_that_runs_other_tokens_of_the_same_shape():
    class Twice(LlamaModel):
        def forward(self, input_ids, position_ids, other):
            return super().forward(input_ids, position_ids=position_ids)[0], super().forward(other)[0]

    model, eager = subclassed(Twice, "llama")
    packed, whole = model(IDS, POSITIONS, IDS.flip(1))
    assert_exact(packed[0], alone(eager, DOCUMENTS))
    assert_exact(whole, eager(IDS.flip(1))[0])


# Models that did not choose packattn


def test_another_model_of_the_same_class_is_not_wrapped():
    forwards = LlamaForCausalLM.forward, LlamaModel.forward
    _, eager = pair("llama")
    assert (type(eager), type(eager.model)) == (LlamaForCausalLM, LlamaModel)
    assert (eager.forward.__func__, eager.model.forward.__func__) == forwards
    assert not any("packattn" in forward.__code__.co_filename for forward in forwards)


def test_a_teacher_within_a_packattn_forward_keeps_its_own_packing(mode):
    model, teacher = pair("llama")[0], build(tiny_config("llama"), "sdpa")
    inputs, seen = without(PACKED, "labels", "seq_idx") | {"use_cache": False}, []
    model.model.norm.register_forward_hook(lambda *_: seen.append(teacher(**inputs).logits))
    mode(model)(**inputs)
    assert_exact(seen[0][0], alone(teacher, DOCUMENTS))


@pytest.mark.parametrize(
    "marks", [{}, {"position_ids": pack(DOCUMENTS[::-1])["position_ids"]}], ids=["whole", "packed"]
)
def test_a_packattn_model_within_a_packattn_forward_keeps_its_own_documents(marks):
    (model, eager), teacher, seen = pair("llama"), pair("llama")[0], []
    model.model.norm.register_forward_hook(lambda *_: seen.append(teacher(IDS, **marks).logits))
    assert_exact(model(IDS, position_ids=POSITIONS).logits[0], alone(eager, DOCUMENTS))
    assert_exact(seen[0][0], alone(eager, IDS[0].split([6, 21, 1, 11] if marks else 39)))


def test_threads_that_share_a_model_keep_their_own_documents():
    (model, eager), both, results = pair("llama"), threading.Barrier(2, timeout=60), {}
    model.model.embed_tokens.register_forward_hook(lambda *_: [both.wait(), None][1])
    packs = [DOCUMENTS, DOCUMENTS[::-1]]

    def run(number):
        batch = pack(packs[number], return_seq_idx=True)
        results[number] = model(batch["input_ids"], batch["seq_idx"] + 1).logits[0]

    threads = [threading.Thread(target=run, args=(number,)) for number in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for number, documents in enumerate(packs):
        assert_exact(results[number], alone(eager, documents))


class Scale(torch.nn.Module):
    def forward(self, input_ids, model=2.0, **ignored):
        return input_ids * model


class Mixed(Scale, PreTrainedModel):
    config_class = PreTrainedConfig


def test_a_plain_base_class_and_a_keyword_named_model():
    for backend in ("eager", "packattn"):
        mixed = Mixed._from_config(PreTrainedConfig(vocab_size=8), attn_implementation=backend)
        assert mixed(IDS, model=3.0).equal(IDS * 3.0) and Scale()(IDS).equal(IDS * 2.0)


@pytest.mark.parametrize("backend", ["eager", "packattn"])
def test_twelve_custom_classes_each_compile_whole(backend):
    torch.compiler.reset()
    for number in range(12):
        names = {}
        exec(f"def forward(self, input_ids, option{number}): return input_ids * {number}", names)
        cls = type(
            f"Custom{number}", (PreTrainedModel,), {"forward": names["forward"], "config_class": PreTrainedConfig}
        )
        model = cls._from_config(PreTrainedConfig(vocab_size=8), attn_implementation=backend)
        model.compile(fullgraph=True, backend="eager")
        assert model(IDS, **{f"option{number}": IDS}).equal(IDS * number)


# The process


def test_a_graph_break_in_a_subclass_that_marks_the_documents_itself():
    torch.compiler.reset()
    model, eager = subclassed(OwnPackingPastTheWrapper, "gpt2")
    model.h[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert_exact(torch.compile(model, backend="eager")(IDS)[0][0], alone(eager, DOCUMENTS))


def test_a_graph_break_under_checkpointing_leaves_dynamo_as_it_was():
    torch.compiler.reset()
    model, eager = pair("llama", layers=1)
    model.train().gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    model.compile(backend="eager")
    assert_exact(model(**PACKED).loss, loss_alone(eager, DOCUMENTS))
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint


FRESH = """
import torch, transformers
del transformers.masking_utils._preprocess_mask_arguments
import packattn

q = torch.randn(4, 1, 8)
assert packattn.varlen_attention(q, q, q, torch.tensor([0, 4])).shape == q.shape
config = transformers.LlamaConfig(num_hidden_layers=0, vocab_size=8)
transformers.AutoModel.from_config(config)
transformers.AutoModel.from_config(config, attn_implementation="packattn")
"""


def test_a_private_name_that_has_gone_stops_only_the_backend():
    run = subprocess.run([sys.executable, "-c", FRESH], capture_output=True, text=True)
    assert re.match("ImportError: packattn: .*_preprocess_mask_arguments", run.stderr.splitlines()[-1]), run.stderr
