"""Ordinary scripts get under `packattn_auto` what they get under the default backend, whatever they read or add."""

import copy
import functools
import gc
import logging
import weakref

import pytest
import torch
import torch.nn.utils._per_sample_grad
import transformers
from shrink import tiny_config
from test_hf_auto import DISTINCT, REAL, SEQUENCES, TWINS, Shift, computed, labelled, pair
from test_hf_packing import with_pictures
from test_hf_refusals import refused
from test_hf_trainers import DOCUMENTS, assert_same, options, tokenizer, train  # noqa: F401
from tiny import assert_exact, build, count_calls, gradients, pack, padded, random_documents, relative_error
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForTokenClassification

import packattn
from packattn.hf.auto import savings

RIGHT, LEFT = padded(SEQUENCES), padded(SEQUENCES, "left")
MASK, GIVEN = RIGHT["attention_mask"] == 1, RIGHT["input_ids"].numel()


def assert_same_steps(models, loss, steps=3):
    """Returns the tokens that the last step computed."""
    for _ in range(steps):
        computed(models[0])
        losses = [loss(model) for model in models]
        assert_exact(*losses)
        assert_exact(*map(gradients, models, losses))
    return computed(models[0])


# Masked tokens


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_next", "gemma2", "gpt_oss"])
def test_left_padding_has_the_default_backends_results(name):
    model, default = models = pair(name)
    tokens = assert_same_steps(models, lambda each: each(**labelled(LEFT)).loss, 1)
    assert_exact(model(**labelled(LEFT)).logits, default(**LEFT).logits)
    assert (tokens < REAL) == (default.config._attn_implementation == "sdpa")


def own_loss(model, batch, labels):
    return cross_entropy(model(**batch).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)


HIDDEN_END = RIGHT | {"attention_mask": RIGHT["attention_mask"].index_fill(1, torch.tensor(4), 0)}


@pytest.mark.parametrize(
    ("batch", "labels", "is_read"),
    [
        (RIGHT, labelled(RIGHT)["labels"], False),
        (RIGHT, RIGHT["input_ids"], True),
        (HIDDEN_END, labelled(RIGHT)["labels"], False),
    ],
    ids=["real labels", "padded labels", "a mask that hides an end of turn"],
)
def test_labels_that_never_reach_the_model(batch, labels, is_read):
    tokens = assert_same_steps(pair("llama"), lambda each: own_loss(each, batch, labels))
    assert (tokens > DISTINCT + 50) == is_read and tokens < GIVEN


@pytest.mark.parametrize("way", ["label_smoothing_factor", "compute_loss_func"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_trainer_that_keeps_the_labels(way, side, options):  # noqa: F811
    words = tokenizer()
    words.padding_side = side
    collate, extras = transformers.DataCollatorForLanguageModeling(words, mlm=False), {}
    if way == "compute_loss_func":
        extras[way] = lambda output, labels, **_: cross_entropy(output.logits[:, :-1].mT, labels[:, 1:])
    else:
        options[way] = 0.1
    rows, models = [{"input_ids": ids.tolist()} for ids in DOCUMENTS], pair("llama", vocab_size=130)
    arguments = transformers.TrainingArguments(**options)
    assert_same(*[train(transformers.Trainer(each, arguments, collate, rows, **extras)) for each in models])
    real = sum(map(len, DOCUMENTS))
    assert computed(models[0]) == (2 * (real + 1) if side == "left" else 8 * 21 + real)


def seeded(make):
    torch.manual_seed(0)
    return make()


READERS = {
    "a BiLSTM": lambda hidden: seeded(lambda: nn.LSTM(32, 4, batch_first=True, bidirectional=True))(hidden)[0][MASK],
    "a convolution": lambda hidden: seeded(lambda: nn.Conv1d(32, 4, 3, padding=1))(hidden.mT).mT[MASK],
    "query expansion": lambda hidden: (hidden[0] @ hidden[1].T).amax(1),
    "a mean with no mask": lambda hidden: hidden.mean(1),
    "the last token": lambda hidden: hidden[:, -1],
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_caller_that_reads_masked_tokens(name, reader):
    model, default = models = pair(name, AutoModel)
    assert_same_steps(models, lambda each: READERS[reader](each(**RIGHT)[0]).sin().sum())
    with torch.no_grad():
        assert_exact(model(**RIGHT)[0], default(**RIGHT)[0])


def test_a_backward_with_no_gradient_or_with_an_overflow_is_no_evidence():
    model = pair("bert", AutoModel)[0]
    for scale in (0.0, torch.inf, torch.nan, 1.0):
        (model(**RIGHT)[0] * MASK[..., None]).sum().mul(scale).backward()
        assert computed(model) == GIVEN
    for scale in (torch.inf, 1.0):
        (model(**RIGHT)[0] * MASK[..., None]).sum().mul(scale).backward()
        assert computed(model) == REAL


@pytest.mark.parametrize("order", [1, -1])
def test_one_use_that_reads_the_padding_outweighs_another_that_does_not(order):
    def loss(model):
        uses = [lambda: model(**RIGHT)[0][MASK].sin().sum(), lambda: model(**RIGHT)[0].sin().sum()][::order]
        return sum(use() for use in uses)

    assert assert_same_steps(pair("bert", AutoModel), loss) == 2 * GIVEN


@pytest.mark.parametrize("frozen", [False, True], ids=["", "frozen backbone"])
def test_a_loss_that_reads_dropped_padding_raises_and_is_right_from_then_on(frozen, device):
    models = pair("llama", layers=1, tie_word_embeddings=False)
    for each in models:
        each.to(device).model.requires_grad_(not frozen)

    def loss(model):
        output = model(**{name: value.to(device) for name, value in labelled(RIGHT).items()})
        return output.loss + output.logits.logsumexp(2).square().mean()

    with refused("reads the model's results at masked tokens.*take no step"):
        loss(models[0]).backward()
    assert_same_steps(models, loss, 1)


def test_ignore_padding_is_checked_too():
    model = pair("bert", AutoModel)[0]
    packattn.ignore_padding(nn.Sequential(model))
    hidden = model(**RIGHT)[0]
    assert computed(model) == REAL and (hidden / hidden.norm(dim=2, keepdim=True) * MASK[..., None]).isfinite().all()
    with refused("ignore_padding said so"):
        hidden.mean(1).sin().sum().backward()
    with refused("holds no model that uses packattn"):
        packattn.ignore_padding(pair("bert", AutoModel)[1])


def test_a_retriever_that_normalises_every_token():
    config = transformers.ColQwen2Config(vlm_config=tiny_config("qwen2_5_vl"), embedding_dim=8)
    models = [seeded(lambda: transformers.ColQwen2ForRetrieval(copy.deepcopy(config))).eval() for _ in range(2)]
    models[0].set_attn_implementation("packattn_auto")
    assert assert_same_steps(models, lambda each: each(**RIGHT).embeddings.sum(1).sin().sum()) == DISTINCT


class Tagger(transformers.BertForTokenClassification):
    def forward(self, input_ids, attention_mask, labels):
        hidden = self.bert(input_ids, attention_mask)[0]
        return [cross_entropy(self.classifier(hidden + hidden.roll(-1, 1)).mT, labels)]


@pytest.mark.parametrize("way", ["forward", "layer"])
def test_labels_say_nothing_of_a_head_of_the_users(way):
    models = pair("bert", AutoModelForTokenClassification, num_labels=128)
    for model in models:
        if way == "layer":
            model.classifier = nn.Sequential(Flip(), model.classifier)
        else:
            model.forward = functools.partial(Tagger.forward, model)
    assert assert_same_steps(models, lambda each: each(**labelled(RIGHT))[0]) == GIVEN


class Flip(nn.Module):
    def forward(self, hidden):
        return hidden + hidden.flip(1)


def test_a_cached_loss_replays_each_chunk_with_its_own_dropout_while_the_model_learns():
    model, chunks = pair("bert", AutoModel)[0].train(), [padded(SEQUENCES[start : start + 2]) for start in (0, 1, 2)]
    for tokens in (
        sum(each["input_ids"].numel() for each in chunks),
        sum(each["attention_mask"].sum() for each in chunks),
    ):
        with torch.no_grad():
            first = [(torch.get_rng_state(), model(**chunk)[0][:, 0]) for chunk in chunks]
        for chunk, (state, expected) in zip(chunks, first, strict=True):
            with torch.random.fork_rng():
                torch.set_rng_state(state)
                actual = model(**chunk)[0][:, 0]
            assert actual.equal(expected)
            actual.sin().sum().backward()
        assert computed(model) == 2 * tokens


def test_a_checkpointed_model_is_run_again_as_it_was_though_it_has_learned_since():
    def step(model):
        def loss(batch):
            return model(**batch)[0][:, 0].sin().sum()

        batches = RIGHT, TWINS, padded(SEQUENCES[::-1])
        losses = [checkpoint(loss, batch, use_reentrant=False) for batch in batches]
        first = gradients(model, losses[0])
        loss(padded(SEQUENCES))
        return first + sum(gradients(model, each) for each in losses[1:])

    assert_exact(*map(step, pair("bert", AutoModel)))


def test_padding_past_the_window_of_a_model_with_pictures():
    config = tiny_config("gemma3", mm_tokens_per_image=9)
    config.vision_config.update({"image_size": 12, "patch_size": 2})
    models = [build(config, name, transformers.AutoModelForImageTextToText) for name in ("packattn_auto", None)]
    batch, pixels = padded(with_pictures(config, 9, (5, 20))), torch.randn(2, 3, 12, 12)
    batch |= {"token_type_ids": (batch["input_ids"] == config.image_token_id).long(), "pixel_values": pixels}
    assert_exact(*(model(**batch).logits for model in models))


# Hooks, and layers of the user's


def steer(module, args, output):
    output = output.clone()
    output[:, -1] += 1
    return output


def by_row(module, args, output):
    rows = torch.arange(len(SEQUENCES))[:, None, None]
    if isinstance(output, torch.Tensor):
        return output + rows
    output.last_hidden_state = output.last_hidden_state + rows
    return output


class Subclass(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden.roll(1, 1))


def subclass(model, monkeypatch):
    model.model.layers[0].mlp.down_proj.__class__ = Subclass


def replace_forward(model, monkeypatch):
    mlp = model.model.layers[0].mlp
    mlp.forward = functools.wraps(mlp.forward)(lambda hidden, forward=mlp.forward: forward(hidden).roll(1, 1))


def borrow_forward(model, monkeypatch):
    model.model.layers[0].mlp.forward = encoder_layer().forward


def encoder_layer():
    return seeded(lambda: nn.TransformerEncoderLayer(32, 2, 8, 0.0, batch_first=True))


def add(make):
    def change(model, monkeypatch):
        model.model.layers[0].mlp = nn.Sequential(model.model.layers[0].mlp, make())

    return change


def accelerate_hook(model, monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")

    class Roll(hooks.ModelHook):
        def post_forward(self, module, output):
            return output.roll(1, 1)

    hooks.add_hook_to_module(model.model.norm, Roll())


def rolled(function):
    return functools.wraps(function)(lambda *args: function(*args).roll(1, -2))


def shifting_forward(model, forward=transformers.LlamaModel.forward, **inputs):
    output = forward(model, **inputs)
    output.last_hidden_state = output.last_hidden_state.roll(1, 1)
    return output


LLAMA = transformers.models.llama.modeling_llama
CHANGES = {
    "steering": lambda model, _: model.model.layers[0].register_forward_hook(steer),
    "a pre-hook": lambda model, _: model.model.norm.register_forward_pre_hook(lambda _, args: args[0].flip(0)),
    "a backward hook": lambda model, _: model.model.norm.register_full_backward_pre_hook(lambda _, g: (g[0].flip(0),)),
    "a hook on the backbone": lambda model, _: model.model.register_forward_hook(by_row),
    "a hook on the last norm": lambda model, _: model.model.norm.register_forward_hook(by_row),
    "a pre-hook on the head": lambda model, _: model.lm_head.register_forward_pre_hook(lambda *a: by_row(*a, a[1][0])),
    "accelerate's kind of hook": accelerate_hook,
    "a layer": add(Shift),
    "a layer of torch's": add(encoder_layer),
    "a softmax over tokens": add(lambda: nn.Softmax(1)),
    "gradients by frequency": lambda model, _: setattr(model.model.embed_tokens, "scale_grad_by_freq", True),
    "a subclass": subclass,
    "a forward": replace_forward,
    "another module's forward": borrow_forward,
    "a class's forward": lambda _, patch: patch.setattr(LLAMA.LlamaMLP, "forward", rolled(LLAMA.LlamaMLP.forward)),
    "the backbone's forward": lambda _, patch: patch.setattr(LLAMA.LlamaModel, "forward", shifting_forward),
    "a function": lambda _, patch: patch.setattr(LLAMA, "rotate_half", rolled(LLAMA.rotate_half)),
}


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("change", CHANGES)
def test_code_that_is_not_on_the_allow_list(change, checkpointing, monkeypatch):
    models = pair("llama")
    assert assert_same_steps(models, lambda each: each(**labelled(RIGHT)).loss, 1) == DISTINCT
    for model in models:
        CHANGES[change](model, monkeypatch)
        if checkpointing:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
    for batch in (RIGHT, LEFT):
        assert_same_steps(models, lambda each, batch=batch: each(**labelled(batch)).loss, 2)


def test_per_sample_hooks_and_global_ones_see_the_rows_and_the_mask():
    model, seen = pair("llama")[0], []
    layer = model.model.layers[0]
    with layer.register_forward_pre_hook(lambda _, args, given: seen.append(given["attention_mask"]), with_kwargs=True):
        model(**labelled(RIGHT))
    with nn.modules.module.register_module_forward_hook(
        lambda each, args, _: seen.append(args[0]) if each is layer else None
    ):
        model(**labelled(RIGHT))
    assert [each.shape for each in seen] == [(7, 1, 23, 23), (7, 23, 32)]
    computed(model)
    model(**labelled(RIGHT))
    assert computed(model) == DISTINCT


def test_gradients_for_each_row_by_expanded_weights():
    def each_row(model):
        weight = model.requires_grad_(False).model.layers[0].mlp.up_proj.weight.requires_grad_()
        per_sample = torch.nn.utils._per_sample_grad.call_for_per_sample_grads(model, batch_size=7)
        per_sample(**labelled(RIGHT), use_cache=False).loss.backward()
        return weight.grad_sample

    assert_exact(*map(each_row, pair("llama")))


def test_layers_that_have_been_told_to_attend_both_ways():
    model, default = models = pair("llama")
    for layer in (*model.model.layers, *default.model.layers):
        layer.self_attn.is_causal = False
    assert_same_steps(models, lambda each: each(torch.stack([SEQUENCES[0]] * 2)).logits.sin().sum(), 1)


@pytest.mark.parametrize("kind", ["class", "forward", "hook"])
def test_tokenwise(kind):
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = seeded(lambda: nn.Conv1d(32, 32, 1))

        def forward(self, hidden):
            return self.mix(hidden.mT).mT

    def double(module, args, output):
        return 2 * output

    def forward(mlp, hidden):
        return type(mlp).forward(mlp, hidden).tanh()

    models = pair("llama")
    for layer in (model.model.layers[0] for model in models):
        if kind == "class":
            layer.mlp = nn.Sequential(layer.mlp, Gate())
        elif kind == "hook":
            layer.register_forward_hook(double)
        else:
            layer.mlp.forward = functools.partial(forward, layer.mlp)
    step = functools.partial(assert_same_steps, models, lambda each: each(**labelled(RIGHT)).loss, 1)
    assert step() == GIVEN
    code = {"class": Gate, "forward": forward, "hook": double}[kind]
    assert packattn.tokenwise(code) is code
    # The first call shows that it draws no noise.
    assert [step(), step()] == [REAL, DISTINCT]
    assert packattn.check_model(models[0], batch=labelled(LEFT)) < 1e-5
    with pytest.raises(TypeError, match=r"Pass type\(module\)"):
        packattn.tokenwise(Gate())


@pytest.mark.parametrize("source", ["a hook", "a hook that is vouched for", "Dropout1d", "LoRA on the head"])
def test_equal_rows_draw_their_own_noise(source):
    model = pair("llama", tie_word_embeddings=False)[0]

    def hook(module, args, output):
        return output + torch.randn_like(output)

    if source == "Dropout1d":
        model.model.norm = nn.Sequential(model.model.norm, nn.Dropout1d())
    elif source == "LoRA on the head":
        peft = pytest.importorskip("peft")
        peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["lm_head"], lora_dropout=0.5, init_lora_weights=False)
        )
    else:
        model.model.norm.register_forward_hook(packattn.tokenwise(hook) if "vouched" in source else hook)
    for _ in range(3):
        logits = model.train()(**labelled(TWINS)).logits
        assert not logits[0].allclose(logits[1], atol=1e-3)


# Between the backbone and the head


def test_logits_to_keep_that_reorders_the_tokens():
    models, order = pair("llama"), torch.arange(23).flip(0)
    assert_same_steps(models, lambda each: each(**RIGHT, logits_to_keep=order).logits[MASK[:, order]].sin().sum())


@pytest.mark.parametrize("index", [0, 1, -1])
def test_the_gradient_of_a_hidden_state(index):
    found = []
    for model in pair("llama"):
        output = model(**labelled(RIGHT), output_hidden_states=True)
        output.hidden_states[index].retain_grad()
        output.loss.backward()
        found.append(output.hidden_states[index].grad)
    assert_exact(*found)


# Sharing


@pytest.mark.parametrize("rows", [64, 1024])
def test_a_shared_tokens_gradients_are_summed_in_float32(rows):
    (model, default), prompt = pair("llama", layers=1), random_documents((8,))[0]
    one, many = (labelled(padded([prompt] * count)) for count in (1, rows))
    expected = gradients(default, default(**one).loss)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(**many).loss, default(**one).loss
    assert computed(model) == 8
    assert relative_error(gradients(model, losses[0]), expected) < 2 * relative_error(
        gradients(default, losses[1]), expected
    )

    tree, values = packattn.pack_prefixes([prompt] * rows), torch.ones(8, 3, dtype=torch.bfloat16, requires_grad=True)
    torch.cat(tree.unpack(values)).sum().backward()
    assert (values.grad == rows).all()


def test_a_common_first_token_joins_no_rows():
    model, documents = pair("llama")[0], random_documents((4, 3, 5, 3), seed=3)
    for ids in documents:
        ids[0] = 2
    model.model.embed_tokens.weight.data[documents[2][2]] = torch.inf
    with torch.no_grad():
        logits = model(**labelled(padded(documents))).logits
    assert computed(model) == 15 and logits.isfinite().flatten(1).all(1).tolist() == [True, True, False, True]


def test_a_short_prefix_over_long_prompts_leaves_a_tree_for_each_prompt():
    model, (system, *parts) = pair("llama")[0], random_documents((3, 40, 40, 5, 6))
    with count_calls("plan_tree") as plans:
        model(**labelled(padded([torch.cat([system, prompt, answer]) for prompt in parts[:2] for answer in parts[2:]])))
    offsets, parents = plans.calls[0][:2]
    assert (offsets.diff().tolist(), parents.tolist()) == ([43, 5, 6, 43, 5, 6, 0], [-1, 0, 0, -1, 3, 3, -1])


def test_the_head_spreads_its_logits_in_place_wherever_the_copies_lie():
    model, default = pair("llama", layers=1)
    for lengths in ((39, 40, 40, 2, 2), (1, 40, 3), (40, 1, 1), (20, 40, 20, 40)):
        batch = labelled(padded(random_documents(lengths)))
        real = batch["attention_mask"] == 1
        assert_exact(model(**batch).logits[real], default(**batch).logits[real])


def test_results_are_freed_without_the_garbage_collector():
    model = pair("llama")[0]
    gc.disable()
    try:
        results = [model.model(**LEFT)[0], model(**labelled(RIGHT)).logits, model(**labelled(RIGHT)).past_key_values]
        results = list(map(weakref.ref, results))
        assert [result() for result in results] == [None] * 3
    finally:
        gc.enable()


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return int(
        torch.tensor([each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())]).cumsum(0).max()
    )


@pytest.mark.parametrize("mode", ["logits", "loss", "backward"])
def test_the_peak_memory_is_no_more_than_the_default_backends(mode):
    models, batch = pair("llama", vocab_size=4096), padded(random_documents((100, 72, 60, 55)))
    packattn.ignore_padding(models[0])

    def run(model):
        with torch.set_grad_enabled(mode == "backward"):
            output = model(**batch if mode == "logits" else labelled(batch))
            return gradients(model, output.loss) if mode == "backward" else None

    ours, theirs = (peak_bytes(functools.partial(run, model)) for model in models)
    # Beside the 16 KB of a token's logits, packattn holds a few indices and flags.
    assert ours <= theirs + 100 * batch["input_ids"].numel()


# Telling the user


def test_each_reason_is_logged_once_with_its_remedy(caplog):
    savings._log.cache_clear()
    model = pair("llama")[0]
    with caplog.at_level(logging.WARNING, "packattn"), torch.no_grad():
        model(**labelled(RIGHT))
        model.generate(**LEFT, max_new_tokens=1, pad_token_id=1)
        for _ in range(2):
            model(**RIGHT)
            with model.model.norm.register_forward_hook(steer):
                model(**RIGHT)
    first, second = (record.getMessage() for record in caplog.records if record.name == "packattn")
    assert "computes padding" in first and "packattn.ignore_padding(model)" in first
    assert "the hook steer of LlamaRMSNorm" in second and "packattn.tokenwise" in second


@pytest.mark.parametrize("batch", [RIGHT, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("masks_labels", [False, True])
def test_labels_on_the_padding_are_named_where_they_cost_tokens(caplog, batch, masks_labels):
    savings._log.cache_clear()
    model = pair("llama")[0]
    with caplog.at_level(logging.WARNING, "packattn"):
        model(**labelled(batch) if masks_labels else {**batch, "labels": batch["input_ids"]})
    costs = batch is RIGHT and not masks_labels
    assert ("its masked tokens have labels" in str(packattn.savings(model))) == costs
    assert ("set those labels to -100" in caplog.text) == costs


def test_check_model_on_a_batch_finds_a_false_claim_and_leaves_no_trace():
    model = pair("llama")[0]
    for batch in (RIGHT, labelled(LEFT), pack(SEQUENCES)):
        with torch.inference_mode():
            assert packattn.check_model(model, batch={name: value.clone() for name, value in batch.items()}) < 1e-5
    assert packattn.savings(model) == packattn.Savings()
    with torch.no_grad():
        assert_exact(model(**RIGHT).logits, pair("llama")[1](**RIGHT).logits)
    model.model.layers[0].register_forward_hook(packattn.tokenwise(lambda *call: call[2] + call[2].roll(1, 1)))
    with refused("differs from the default backend's"):
        packattn.check_model(model, batch=RIGHT)
    for arguments in ((nn.Sequential(model), RIGHT), (model, RIGHT["input_ids"])):
        with pytest.raises(TypeError, match=r"packattn: \w+ must"):
            packattn.check_model(arguments[0], batch=arguments[1])
    with refused("uses sdpa attention"):
        packattn.check_model(build(model.config, "sdpa", AutoModelForCausalLM), batch=RIGHT)
