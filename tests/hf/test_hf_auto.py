"""Under `packattn_auto` a padded batch gives what the default backend gives it, from few tokens."""

import copy

import pytest
import torch
import transformers
from shrink import tiny_config
from test_hf_packing import additive, block_diagonal, with_pictures
from test_hf_parallel import shard, take_gradients
from test_hf_reading import adapted
from test_hf_refusals import refused
from tiny import (
    LENGTHS,
    alone,
    assert_exact,
    build,
    count_calls,
    count_tree,
    gradients,
    loss_alone,
    pack,
    padded,
    random_documents,
    random_tree,
    with_holes,
    without,
)
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    DynamicCache,
)

import packattn
from ranks import on_two_ranks, total

SEQUENCES, DOCUMENTS = random_tree(), random_documents()
REAL = sum(map(len, SEQUENCES))
DISTINCT = count_tree([ids.tolist() for ids in SEQUENCES])
WITH_HOLES = count_tree([[*ids[:3].tolist(), -1, -1, *ids[3:].tolist()] for ids in SEQUENCES])


def pair(model_type, auto=AutoModelForCausalLM, **changes):
    config = tiny_config(model_type, **changes)
    return build(config, "packattn_auto", auto), build(config, None, auto)


PADDINGS = {"right": padded, "left": lambda documents: padded(documents, "left"), "inner": with_holes}


def labelled(batch):
    """As transformers' own collator does. So the last token of any left padding predicts a label."""
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def computed(model):
    return packattn.savings(model, reset=True).tokens_computed


def assert_like_eager(model, eager, batch, tokens):
    """With the padding dropped. Returns both outputs."""
    real = batch["attention_mask"] == 1
    if "labels" not in batch:
        packattn.ignore_padding(model)
    with count_calls("attend") as attend:
        actual = model(**batch)
    expected = eager(**batch)
    values = [output["logits" if "logits" in output else "last_hidden_state"][real] for output in (actual, expected)]
    assert_exact(*values)
    losses = [output.get("loss", each[:, :3].sum()) for output, each in zip((actual, expected), values, strict=True)]
    assert_exact(*losses)
    assert_exact(gradients(model, losses[0]), gradients(eager, losses[1]))
    assert computed(model) == attend.calls[-1][0].shape[:2].numel() == tokens
    return actual, expected


@pytest.mark.parametrize("side", PADDINGS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "opt", "roberta"])
def test_decoders(name, side):
    model, eager = pair(name, **({"is_decoder": True, "pad_token_id": 1} if name == "roberta" else {}))
    batch = labelled(PADDINGS[side](SEQUENCES))
    tokens = {"right": DISTINCT, "left": DISTINCT + 1, "inner": WITH_HOLES}[side]
    if (name, side) == ("gpt2", "left"):
        # Its positions count the padding, so only rows of one length have a prefix in common.
        tokens = len({(len(ids), *ids[:end].tolist()) for ids in SEQUENCES for end in range(1, len(ids) + 1)}) + 18
    assert_like_eager(model, eager, batch, tokens)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_a_window_counts_the_holes_within_it(name):
    model, eager = pair(name)
    batch = labelled(with_holes(SEQUENCES))
    batch["labels"][:, 5] = -100
    assert_like_eager(model, eager, batch, WITH_HOLES)


@pytest.mark.parametrize("side", PADDINGS)
@pytest.mark.parametrize("name", ["bert", "roberta", "albert"])
def test_encoders_with_token_types_and_a_pooler(name, side):
    model, eager = pair(name, AutoModel, pad_token_id=1)
    batch = PADDINGS[side](SEQUENCES)
    real = batch["attention_mask"] == 1
    batch |= {"token_type_ids": batch["input_ids"] % 2}
    extra = {"right": 0, "left": int((~real[:, 0]).sum()), "inner": 2 * len(SEQUENCES)}[side]
    actual, expected = assert_like_eager(model, eager, batch, REAL + extra)
    assert_exact(actual.pooler_output, expected.pooler_output)


def test_hidden_states_a_routers_loss_and_tuples():
    model, eager = pair("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    batch = labelled(padded(SEQUENCES))
    real = batch["attention_mask"] == 1
    assert_exact(*(output.aux_loss for output in assert_like_eager(model, eager, batch, DISTINCT)))
    packattn.ignore_padding(model)
    with torch.no_grad():
        actual, expected = (each(**batch, output_hidden_states=True) for each in (model, eager))
    assert computed(model) == DISTINCT
    for ours, theirs in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert_exact(ours[real], theirs[real])
    for ours, theirs in zip(actual.router_logits, expected.router_logits, strict=True):
        assert_exact(ours[real.flatten()], theirs[real.flatten()])
    ours, theirs = (each.model(**padded(SEQUENCES), return_dict=False) for each in (model, eager))
    assert len(ours) == len(theirs) and ours[0].equal(actual.hidden_states[-1])


@pytest.mark.parametrize(("name", "auto"), [("llama", AutoModelForCausalLM), ("bert", AutoModelForMaskedLM)])
def test_the_head_computes_the_padding_once(name, auto):
    model, eager = pair(name, auto)
    head, batch, tokens = (
        model.get_output_embeddings(),
        labelled(padded(SEQUENCES)),
        DISTINCT if name == "llama" else REAL,
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**batch)
    products = [each.input_shapes for each in profile.events() if each.name in ("aten::mm", "aten::addmm")]
    assert [tokens + 1, 32] in products[-1] and [32, 128] in products[-1]
    computed(model)
    assert_like_eager(model, eager, batch, tokens)
    assert not head._forward_hooks and not head._forward_pre_hooks


def test_a_packed_batch_loses_its_padding_and_shares_its_prefixes():
    model, eager = pair("gpt2")
    output = model(**packattn.pad_packed(pack(SEQUENCES), 150))
    assert_exact(gradients(model, output.loss), gradients(eager, loss_alone(eager, SEQUENCES)))
    assert computed(model) == DISTINCT


# Masked tokens that a head reads


def test_masked_tokens_that_have_labels():
    model, eager = pair("llama")
    batch = padded(SEQUENCES)
    batch["attention_mask"][:, 2] = 0
    # A row's last token predicts nothing. The masked ones are no keys, and rows share them as they do any others.
    rows = [row[: 23 if mask[-1] else 22].tolist() for row, mask in zip(*batch.values(), strict=True)]
    assert_like_eager(model, eager, batch | {"labels": batch["input_ids"]}, count_tree(rows))


def test_question_answering_reads_every_token():
    model, eager = pair("bert", AutoModelForQuestionAnswering)
    batch = padded(DOCUMENTS) | dict.fromkeys(("start_positions", "end_positions"), torch.tensor([3, 0, 9, 2]))
    assert_exact(model(**batch).loss, eager(**batch).loss)


@pytest.mark.parametrize("pad_token_id", [1, 2], ids=["the tokenizer's padding", "another"])
@pytest.mark.parametrize("name", ["llama", "distilbert"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_heads_with_one_result_a_row(name, side, pad_token_id):
    model, eager = pair(name, AutoModelForSequenceClassification, pad_token_id=pad_token_id)
    batch = padded(SEQUENCES, side)
    assert_exact(model(**batch).logits, eager(**batch).logits)
    assert computed(model) <= REAL + 7


# Equal tokens that are not equal inputs

TWINS = padded([DOCUMENTS[0], DOCUMENTS[0], DOCUMENTS[3]])
SHARED, APART = 11 + 6, 11 + 11 + 6


@pytest.mark.parametrize("name", ["position_ids", "token_type_ids", "inputs_embeds"])
def test_rows_part_where_any_input_differs(name):
    model, eager = pair("gpt2")
    embeddings = eager.get_input_embeddings()(TWINS["input_ids"]).detach()
    value = {"position_ids": torch.arange(11).repeat(3, 1), "token_type_ids": TWINS["input_ids"] * 0}.get(
        name, embeddings
    )
    batch = without(TWINS, *["input_ids"] * (name == "inputs_embeds")) | {name: value}
    assert_like_eager(model, eager, batch, SHARED)
    value[1, 7:] += 1
    assert_like_eager(model, eager, batch, SHARED + 4)


def test_embeddings_that_need_a_gradient_each_get_their_own():
    model, eager = pair("llama")
    embeddings = eager.get_input_embeddings()(TWINS["input_ids"]).detach().requires_grad_()
    real = TWINS["attention_mask"] == 1
    packattn.ignore_padding(model)
    losses = [
        each(inputs_embeds=embeddings, attention_mask=real).logits[real].square().sum() for each in (model, eager)
    ]
    assert_exact(*(torch.autograd.grad(loss, embeddings)[0] for loss in losses))
    assert computed(model) == APART


@pytest.mark.parametrize("source", ["attention", "residual", "LoRA", "router", "NEFTune", "DBRX", "AlphaDropout"])
def test_equal_rows_never_share_their_noise(source):
    changes = {
        "attention": ("llama", {"attention_dropout": 0.5}),
        "residual": ("gpt2", {"attn_pdrop": 0.0, "embd_pdrop": 0.0}),
        "router": ("mixtral", {"router_jitter_noise": 0.5}),
        "DBRX": ("dbrx", {"resid_pdrop": 0.5}),
    }.get(source, ("llama", {}))
    model = pair(changes[0], **changes[1])[0]
    if source == "LoRA":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False))
    elif source == "AlphaDropout":
        model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.AlphaDropout())
    elif source == "NEFTune":
        transformers.integrations.neftune.activate_neftune(model, 5.0)
    packattn.ignore_padding(model)
    for training, tokens in ((True, APART), (False, SHARED)):
        logits = model.train(training)(**TWINS).logits
        assert (logits[0].equal(logits[1]), computed(model)) == (not training, tokens)


@pytest.mark.parametrize("wrapped", [False, True], ids=["", "within PEFT's wrapper"])
def test_neftunes_noise_is_as_large_as_on_the_padded_rows(wrapped):
    model, seen = pair("llama", AutoModel)[0], []
    clean = model.embed_tokens.weight[DOCUMENTS[0]].detach()
    if wrapped:
        peft = pytest.importorskip("peft")
        peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["embed_tokens"]))
    transformers.integrations.neftune.activate_neftune(model.train(), 5.0)
    model.layers[0].register_forward_pre_hook(packattn.tokenwise(lambda _, args: seen.append(args[0])))
    packattn.ignore_padding(model)
    model(**TWINS)
    assert seen[0].shape[:2] == (1, APART) and model.embed_tokens.neftune_noise_alpha == 5
    assert (seen[0][0, :11] - clean).abs().max().item() == pytest.approx(5 / (11 * 32) ** 0.5, rel=0.05)


@pytest.mark.parametrize("method", ["LoRA", "prompt tuning", "prefix tuning", "activated LoRA"])
def test_adapters(method):
    model, eager = (adapted(each, method) for each in pair("llama"))
    batch = labelled(TWINS)
    assert_exact(gradients(model, model(**batch).loss), gradients(eager, eager(**batch).loss))
    assert computed(model) == {"LoRA": SHARED, "prompt tuning": APART + 9, "prefix tuning": 0}.get(method, 33)


def test_an_adapter_for_each_row():
    model, eager = (adapted(each, "LoRA") for each in pair("llama"))
    batch = TWINS | {"adapter_names": ["default", "__base__", "default"]}
    assert_exact(model(**batch).logits, eager(**batch).logits)
    assert "works row by row" in str(packattn.savings(model))


# Pictures


def test_qwen2_5_vl_shares_a_picture_only_if_it_is_the_same():
    model, eager = pair("qwen2_5_vl", AutoModelForImageTextToText)
    long, short = with_pictures(model.config, 6, (14, 9))
    batch = labelled(padded([long, long, long, short]))
    batch |= {"mm_token_type_ids": (batch["input_ids"] == model.config.image_token_id).int()}
    pictures = torch.randn(3, 24, 24)[[0, 0, 1, 2]]
    batch |= {"pixel_values": pictures.flatten(0, 1), "image_grid_thw": torch.tensor([[1, 4, 6]] * 4)}
    assert_like_eager(model, eager, batch, 20 + 20 + 15)


def test_gemma3_pictures_see_both_ways():
    config = tiny_config("gemma3", mm_tokens_per_image=9)
    config.vision_config.update({"image_size": 12, "patch_size": 2})
    model, eager = (build(config, name, AutoModelForImageTextToText) for name in ("packattn_auto", "eager"))
    batch = padded(with_pictures(config, 9), "left") | {"use_cache": False}
    kinds = (batch["input_ids"] == config.image_token_id).long()
    assert_like_eager(model, eager, batch | {"token_type_ids": kinds, "pixel_values": torch.randn(2, 3, 12, 12)}, 42)
    text = padded(SEQUENCES)
    assert_like_eager(model, eager, text | {"token_type_ids": text["input_ids"] * 0}, DISTINCT)


# What cannot be packed runs on the default backend


class Shift(torch.nn.Module):
    def forward(self, hidden):
        return hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1))


def shifted():
    models = pair("llama")
    for model in models:
        model.model.layers[0].mlp = torch.nn.Sequential(model.model.layers[0].mlp, Shift())
    return models


def siglip():
    eager = transformers.SiglipTextModel._from_config(tiny_config("siglip_text_model"), attn_implementation="sdpa")
    model = copy.deepcopy(eager)
    model.set_attn_implementation("packattn_auto")
    return model, eager


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}}


@pytest.mark.parametrize(
    ("models", "inputs", "reason"),
    [
        (lambda: pair("recurrent_gemma"), {}, "recurrent"),
        (shifted, {}, "cannot tell whether the layer Shift from test_hf_auto mixes tokens"),
        (siglip, {}, "type siglip_text_model"),
        (lambda: pair("marian"), {}, "type marian"),
        (lambda: pair("bart", AutoModelForSeq2SeqLM), {"decoder_input_ids": TWINS["input_ids"]}, "type bart"),
        (lambda: pair("llama", max_position_embeddings=8, **DYNAMIC), {}, "rotary embedding follows"),
        (lambda: pair("gemma3_text", use_bidirectional_attention=True), {}, "use_bidirectional_attention"),
        (lambda: pair("gpt2", add_cross_attention=True), {"encoder_hidden_states": torch.randn(3, 4, 32)}, "encoder_h"),
        (lambda: pair("llama"), {"attention_mask": additive(block_diagonal([11]))}, "4-D"),
        (lambda: pair("llama"), {"output_attentions": True}, "attention"),
    ],
)
def test_batches_that_are_not_packed(models, inputs, reason):
    model, eager = models()
    for _ in range(2):
        actual, expected = (each(**TWINS | inputs) for each in (model, eager))
        assert_exact(actual[0], expected[0])
        if "pooler_output" in expected:
            assert_exact(actual.pooler_output, expected.pooler_output)
    saved = packattn.savings(model)
    assert saved.tokens_given == saved.tokens_computed and saved.unpacked
    assert all(reason in each for each in saved.unpacked) and reason in str(saved)


def test_a_batch_of_padding_alone_and_a_row_of_it():
    model, eager = pair("llama")
    assert model(TWINS["input_ids"], TWINS["attention_mask"] * 0).logits.isfinite().all()
    computed(model)
    assert_like_eager(
        model,
        eager,
        TWINS | {"attention_mask": TWINS["attention_mask"] * torch.tensor([[0], [0], [1]])},
        6 + len(set(DOCUMENTS[0].tolist())),
    )


def test_a_packed_row_that_would_leak_is_still_refused_and_changes_nothing():
    model, eager = pair("llama")
    with refused("output_attentions"):
        model(**pack(DOCUMENTS), output_attentions=True)
    with refused("would carry one packed document"):
        pair("recurrent_gemma")[0](**pack(DOCUMENTS))
    assert_like_eager(model, eager, TWINS, SHARED)
    tree = packattn.pack_prefixes(SEQUENCES)
    assert_exact(torch.cat(tree.unpack(model(**tree.inputs).logits)), alone(eager, SEQUENCES))
    assert packattn.check_model(model, LENGTHS) < 1e-5


# Caches


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_cache_is_filled_if_it_is_asked_for(name):
    model, eager = pair(name)
    batch = padded(DOCUMENTS, "left")
    for use_cache in (True, False):
        options = batch | {"max_new_tokens": 3, "use_cache": use_cache, "do_sample": False}
        assert model.generate(**options).equal(eager.generate(**options))
    assert model(**batch, past_key_values=DynamicCache()).past_key_values.get_seq_length() == 21
    assert model(**batch, use_cache=True).past_key_values.get_seq_length() == 21
    assert model(**batch, use_cache=False).past_key_values is None


# The count, repeatability, devices and ranks


def test_savings():
    model = pair("gpt2")[0]
    with torch.no_grad():
        model(**TWINS)
    model.train()(**labelled(TWINS))
    model(**TWINS | {"attention_mask": additive(block_diagonal([11]))})
    assert str(packattn.savings(model, reset=True)).splitlines() == [
        f"99 tokens given, {SHARED + 5 + APART + 33} computed",
        "not packed in 1 of the batches: its mask is 4-D",
        "not shared in 1 of the batches: each row needs its own dropout or noise, in Dropout",
        "padding computed in 1 of the batches: the script may read its results at masked tokens",
    ]
    assert packattn.savings(model) == packattn.Savings()


def test_gradients_repeat_bit_for_bit(device):
    model = pair("llama", layers=1)[0].to(device)
    batch = {name: value.to(device) for name, value in labelled(padded(SEQUENCES)).items()}
    assert gradients(model, model(**batch).loss).equal(gradients(model, model(**batch).loss))


@pytest.mark.cuda
@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModelForSequenceClassification])
@pytest.mark.parametrize(("name", "side"), [("llama", "left"), ("mistral", "inner"), ("roberta", "right")])
def test_cuda_waits_once_a_forward(name, side, auto, monkeypatch):
    # A sliding cache has a wait of its own, under any backend.
    model, eager = pair(name, auto, layers=1, pad_token_id=1, use_cache=name != "mistral")
    batch = PADDINGS[side](SEQUENCES)
    if auto is AutoModelForCausalLM:
        batch = labelled(batch)
    expected, waits, to_host = eager(**batch), [], torch.Tensor.cpu
    model, batch = model.cuda(), {name: value.cuda() for name, value in batch.items()}
    model(**batch)

    def wait(tensor):
        waits.append(torch.cuda.set_sync_debug_mode("default"))
        try:
            return to_host(tensor)
        finally:
            torch.cuda.set_sync_debug_mode("error")

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "cpu", wait)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = model(**batch)[0]
            result.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1
    assert_exact(result, expected[0])


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
@on_two_ranks
def test_ranks_that_pack_differently(wrap):
    model, eager = pair("gemma2")
    model.train().gradient_checkpointing_enable()
    model = wrap(model)
    for packs in ([SEQUENCES, DOCUMENTS[:1]], [random_documents((5, 5)), SEQUENCES[:3]]):
        batch = labelled(padded(packs[torch.distributed.get_rank()]))
        items = total((batch["labels"][:, 1:] != -100).sum()) / 2
        model(**batch, num_items_in_batch=items).loss.backward()
        assert_exact(take_gradients(model), gradients(eager, loss_alone(eager, packs[0] + packs[1])))
        assert computed(model) == count_tree([ids.tolist() for ids in packs[torch.distributed.get_rank()]])
