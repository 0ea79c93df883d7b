"""Unchanged training scripts under `packattn_auto`: eager attention's loss and gradients, from fewer tokens."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from shrink import VOCABULARY, tiny_config
from test_hf_auto import DISTINCT, SEQUENCES, labelled
from test_hf_trainers import DOCUMENTS, TEXTS, assert_same, data, options, tokenizer, train, trl  # noqa: F401
from tiny import (
    assert_exact,
    build,
    count_calls,
    count_tree,
    gradients,
    loss_alone,
    pack,
    padded,
    random_documents,
    with_holes,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import packattn
from packattn.hf.models.layers import walk

PROMPTS, CHOSEN, REJECTED = TEXTS, [f" {text}" for text in TEXTS[::-1]], [f" {text}" for text in TEXTS[1:] + TEXTS[:1]]


def make(backend, auto=transformers.AutoModelForCausalLM, **changes):
    return build(tiny_config("llama", vocab_size=VOCABULARY + 2, **changes), backend, auto)


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def trainer_for(name, backend, options, lora=False, prepare=id, **settings):  # noqa: F811
    library = pytest.importorskip("trl")
    torch.manual_seed(0)
    extras = {"processing_class": tokenizer()}
    if lora:
        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        extras["peft_config"] = pytest.importorskip("peft").LoraConfig(
            task_type=task, target_modules=["q_proj", "up_proj"]
        )
    if name == "Reward":
        model = make(backend, transformers.AutoModelForSequenceClassification, num_labels=1)
    else:
        model = make(backend)
    prepare(model)
    if name == "RLOO":  # It loads its reference from the model's folder.
        model.save_pretrained(options["output_dir"] / "model")
        model.config.name_or_path = options["output_dir"] / "model"
    if name in ("DPO", "KTO") and not lora:
        extras["ref_model"] = make(backend)
    if name in ("GRPO", "RLOO"):
        extras["reward_funcs"] = reward
        settings |= {"num_generations": 4, "max_completion_length": 9}
    pairs = {"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED}
    columns = {
        "SFT": {"text": TEXTS},
        "DPO": pairs,
        "Reward": pairs,
        "KTO": {"prompt": PROMPTS, "completion": CHOSEN, "label": [True, False] * 4},
    }.get(name, {"prompt": PROMPTS})
    arguments = getattr(library, f"{name}Config")(**options | settings)
    dataset = data(**columns)
    return getattr(library, f"{name}Trainer")(
        model=model, args=arguments, train_dataset=dataset, eval_dataset=dataset, **extras
    )


def watch(model):
    """Count the tokens of each padded batch that the backbone is given with no past, and those that are needed."""
    counts = {"given": 0, "needed": 0}

    def count(backbone, args, inputs):
        ids, mask = inputs["input_ids"] if "input_ids" in inputs else args[0], inputs["attention_mask"]
        rows = [row[real != 0].tolist() for row, real in zip(ids, mask[:, -ids.shape[1] :], strict=True)]
        if mask.shape[1] > ids.shape[1]:
            return
        counts["given"] += ids.numel()
        # All left padding is one token.
        counts["needed"] += count_tree(rows) + bool((mask[:, 0] == 0).any())

    backbone = next(each for each in model.modules() if type(each).__name__ == "LlamaModel")
    backbone.register_forward_pre_hook(count, with_kwargs=True)
    return counts


def assert_trains_alike(ours, theirs):
    counts = watch(ours.model)
    assert_same(train(ours), train(theirs))
    for mine, other in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
        torch.testing.assert_close(mine, other, rtol=1e-4, atol=1e-5)
    saved = packattn.savings(ours.model)
    assert (saved.tokens_given, saved.tokens_computed) == (counts["given"], counts["needed"])
    assert saved.tokens_computed < 0.85 * saved.tokens_given


@pytest.mark.parametrize("lora", [False, True], ids=["", "LoRA"])
@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO"])
def test_trl(name, lora, options):  # noqa: F811
    ours, theirs = (
        functools.partial(trainer_for, name, backend, options, lora) for backend in ("packattn_auto", "eager")
    )
    assert_trains_alike(ours(), theirs())


@pytest.mark.parametrize("liger", [False, True], ids=["", "Liger"])
def test_trainer(liger, options, monkeypatch):  # noqa: F811
    if liger:
        pytest.importorskip("liger_kernel")
        # Its other kernels need a GPU. This leaves its replacement of the forward, with the ordinary loss.
        options |= {
            "use_liger_kernel": True,
            "liger_kernel_config": dict.fromkeys(("rope", "rms_norm", "swiglu"), False),
        }
    rows = [{"input_ids": document.tolist(), "labels": document.tolist()} for document in DOCUMENTS]
    collate = transformers.DataCollatorForSeq2Seq(tokenizer())
    arguments = transformers.TrainingArguments(**options)
    trainers = [
        transformers.Trainer(make(backend), arguments, lambda rows: dict(collate(rows), skip_logits=False), rows)
        for backend in ("packattn_auto", "eager")
    ]
    assert_trains_alike(*trainers)
    assert ("forward" in vars(trainers[0].model)) == liger


@pytest.mark.parametrize("attention", ["packattn", "packattn_auto"])
def test_trls_selective_checkpointing_saves_attention(attention, options):  # noqa: F811
    results = []
    for selective in (True, False):
        settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"selective": selective}}
        trainer = trainer_for("SFT", attention, options, **settings)
        with count_calls("attend") as attend:
            results.append(train(trainer))
        assert len(attend.calls) == (4 if selective else 8)
    assert_same(*results)


@pytest.mark.parametrize("tool", ["device_map", "offloaded", "checkpoint wrapper", "Liger's layers", "autocast"])
def test_the_usual_tools_stay_on_the_allow_list(tool, tmp_path):
    accelerate, model, default = pytest.importorskip("accelerate"), make("packattn_auto"), make(None)
    if tool in ("device_map", "offloaded"):
        places = {"model": "cpu", "lm_head": "cpu" if tool == "device_map" else "disk"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path, force_hooks=True)
    elif tool == "checkpoint wrapper":
        apply_activation_checkpointing(model, check_fn=lambda each: "DecoderLayer" in type(each).__name__)
    elif tool == "autocast":
        model.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(model.forward))
    else:
        # They run only on a GPU, so this asks the allow-list.
        with mock.patch.dict(vars(transformers.models.llama.modeling_llama)):
            pytest.importorskip("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
            for each in (model.model, make("packattn_auto").model):
                assert "Liger" in each.norm.forward.__qualname__ and not walk(each, each.children()).obstacle
        return
    batch = labelled(padded(SEQUENCES))
    assert_exact(model(**batch).loss, default(**batch).loss)
    assert packattn.savings(model).tokens_computed == DISTINCT


def test_sentence_transformers(tiny_model, options):  # noqa: F811
    library = pytest.importorskip("sentence_transformers")
    texts = ["a cat", "the dog sat down", "no", "words without end or stop", "one two", "a bird", "yes", "far away"]
    folder, results = f"{tiny_model}/encoder", []
    for backend in ("packattn_auto", "eager"):
        given = {"model_kwargs": {"attn_implementation": backend}, "device": "cpu"}
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = library.SentenceTransformer(folder, **given, config_kwargs=no_dropout)
        reranker = library.CrossEncoder(folder, **given)
        if backend == "packattn_auto":
            packattn.ignore_padding(model)
        encoded, scores = model.encode(texts), reranker.predict(list(zip(texts, texts[::-1], strict=True)))
        if backend == "packattn_auto":
            letters = sum(len(text.replace(" ", "")) for text in texts)
            assert [packattn.savings(each).tokens_computed for each in (model, reranker)] == [
                letters + 16,
                2 * letters + 24,
            ]
        model = library.SentenceTransformer(folder, **given, config_kwargs=no_dropout)
        loss = library.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        arguments = library.SentenceTransformerTrainingArguments(**options)
        trainer = library.SentenceTransformerTrainer(
            model, arguments, data(anchor=texts, positive=texts[::-1]), loss=loss
        )
        results.append((torch.tensor(encoded), torch.tensor(scores), train(trainer)))
        if backend == "packattn_auto":
            # The first of the two steps shows that the padding is not read.
            saved = packattn.savings(model)
            assert saved.tokens_computed == saved.tokens_given / 2 + 2 * (letters + 16)
    assert_same(*results)


# Compiling


class Backend:
    """Keeps each graph that Dynamo captures, and whether each call of one had gradients on."""

    def __init__(self):
        self.graphs, self.calls = [], []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return lambda *arguments: self.calls.append(torch.is_grad_enabled()) or graph(*arguments)


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Backend()


def layer_graphs(backend):
    """How many layers each graph holds that holds any. A checkpointed layer is a graph within a graph."""
    attend = {"op": "call_function", "target": torch.ops.packattn.attend.default}
    parts = ([each for each in graph.modules() if hasattr(each, "graph")] for graph in backend.graphs)
    return [count for graphs in parts if (count := sum(len(each.graph.find_nodes(**attend)) for each in graphs))]


WAYS = {
    "packattn.compile": lambda model, backend: packattn.compile(model, backend=backend) or model,
    "model.compile": lambda model, backend: model.compile(backend=backend, fullgraph=True) or model,
    "torch.compile": lambda model, backend: torch.compile(model, backend=backend),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_layers_are_one_graph_for_every_length(way, backend):
    model, eager = make("packattn_auto"), make("eager")
    compiled = WAYS[way](model, backend)
    for number, documents in enumerate((SEQUENCES, DOCUMENTS, random_documents((6, 6)), SEQUENCES[1:3] * 9)):
        loss = compiled(**labelled(padded(documents))).loss
        assert_exact(gradients(model, loss), gradients(eager, loss_alone(eager, documents)))
        if number == 1:
            graphs = len(backend.graphs)
    assert layer_graphs(backend) == [2] and len(backend.graphs) == graphs
    assert not packattn.savings(model).unpacked


def test_a_routers_loss_and_hidden_states_compile_from_the_first_call(backend):
    config = tiny_config("mixtral", layers=1, output_router_logits=True)
    model, eager = build(config, "packattn_auto").train(), build(config, "eager")
    model.set_experts_implementation("batched_mm")
    model.gradient_checkpointing_enable()
    packattn.compile(model, backend=backend)
    for documents in (SEQUENCES, DOCUMENTS):
        batch = labelled(padded(documents)) | {"output_hidden_states": True}
        assert_exact(gradients(model, model(**batch).loss), gradients(eager, eager(**batch).loss))
    # Hidden states that may need gradients keep their rows, whose shape the compiler takes as fixed at first.
    assert layer_graphs(backend) == [1, 1]


def test_every_kind_of_batch_compiles_in_every_gradient_mode(backend):
    model, default = make("packattn_auto", layers=1), make(None, layers=1)
    packattn.compile(model, backend=backend)
    batches = labelled(padded(SEQUENCES, "left")), padded(SEQUENCES), {"input_ids": DOCUMENTS[0][None, :1]}
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for batch in (*batches, labelled(with_holes(SEQUENCES)), batches[1] | {"output_hidden_states": True}):
            with mode():
                assert_exact(model(**batch)[0], default(**batch)[0])
    assert 3 < len(backend.graphs) <= 12


def test_a_whole_graph_around_the_packing_says_that_it_cannot_pack(backend):
    model, eager = make("packattn_auto"), make("eager")
    with pytest.warns(UserWarning, match=r"Call packattn.compile\(model\)"):
        loss = torch.compile(model, fullgraph=True, backend=backend)(**labelled(padded(DOCUMENTS))).loss
    assert_exact(loss, loss_alone(eager, DOCUMENTS))


@pytest.mark.parametrize(
    ("name", "attention", "settings"),
    [
        ("SFT", "packattn", {"packing": True, "max_length": 32, "per_device_train_batch_size": 2}),
        ("SFT", "packattn_auto", {}),
        ("DPO", "packattn_auto", {}),
        ("GRPO", "packattn_auto", {}),
    ],
)
@pytest.mark.slow_after(2)
def test_trl_trains_and_evaluates_compiled_with_lora_and_checkpointing(name, attention, settings, options, backend):  # noqa: F811
    results = []
    for compiled in (True, False):
        trainer = trainer_for(name, attention, options, lora=True, gradient_checkpointing=True, **settings)
        if compiled:
            packattn.compile(trainer.model, backend=backend)
        results.append((train(trainer), torch.tensor(trainer.evaluate()["eval_loss"])))
    assert_same(*results)
    assert set(layer_graphs(backend)) == {2} and len(backend.graphs) <= 4 and {*backend.calls} == {True, False}


@pytest.mark.parametrize("attention", ["packattn", "packattn_auto"])
@pytest.mark.parametrize("way", ["model.compile first", "model.compile", "torch_compile", "each layer"])
@pytest.mark.slow
def test_the_other_ways_to_compile_under_sft(way, attention, options, backend):  # noqa: F811
    settings = {
        "lora": True,
        "gradient_checkpointing": True,
        "padding_free": attention == "packattn",
        "max_length": None,
    }
    expected = train(trainer_for("SFT", attention, options, **settings))
    if way == "torch_compile":
        with pytest.MonkeyPatch.context() as patch:
            compile = torch.compile
            patch.setattr(torch, "compile", lambda model, **given: compile(model, **given | {"backend": backend}))
            actual = train(trainer_for("SFT", attention, options, **settings, torch_compile=True))
    elif way == "model.compile first":
        settings["prepare"] = lambda model: model.compile(fullgraph=True, backend=backend)
        actual = train(trainer_for("SFT", attention, options, **settings))
    else:
        trainer = trainer_for("SFT", attention, options, **settings)
        model = trainer.model.get_base_model()
        for module in model.model.layers if way == "each layer" else [model]:
            module.compile(fullgraph=True, backend=backend)
        actual = train(trainer)
    assert_same(actual, expected)
    assert set(layer_graphs(backend)) == {1 if way == "each layer" else 2}


def test_lora_with_checkpointing_compiles_whole(backend):
    peft = pytest.importorskip("peft")
    models = []
    for attention in ("packattn", "eager"):
        model = make(attention)
        model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        models.append(
            peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).train()
        )
    loss = torch.compile(models[0], fullgraph=True, backend=backend)(**pack(DOCUMENTS)).loss
    assert_exact(gradients(models[0], loss), gradients(models[1], loss_alone(models[1], DOCUMENTS)))


def test_compile_names_a_model_that_it_cannot_serve():
    with pytest.raises(ValueError, match="holds no text model that uses packattn"):
        packattn.compile(make("sdpa"))
