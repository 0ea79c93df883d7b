"""A packed or padded batch gives what eager attention gives on each document alone."""

import copy
import pickle

import pytest
import torch
from shrink import tiny_config
from tiny import (
    LENGTHS,
    OFFSETS,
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
    without,
)
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
    GPT2Model,
)

import packattn

DECODERS = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {},
    "gemma2": {"attn_logit_softcapping": 0.05},
    "gemma3_text": {},
    "phi3": {"sliding_window": 7},
    "gpt_oss": {},
    "deepseek_v3": {},
    "llama4_text": {"no_rope_layers": [1, 0], "attn_scale": 1.0},
    "gpt2": {},
    # No transformers hook passes positions to these models' attention, or offsets to the last two's.
    "ctrl": {},
    "gpt_bigcode": {},
    "persimmon": {},
    "nemotron": {},
    "stablelm": {},
}
DOCUMENTS = random_documents()


def decoder_pair(name):
    return pair(name, **DECODERS[name])


def marked_in_every_way(documents):
    """The same pack, as each convention marks it."""
    batch = without(pack(documents, return_flash_attn_kwargs=True, return_seq_idx=True), "labels")
    ids, positions = {"input_ids": batch["input_ids"]}, {"position_ids": batch["position_ids"]}
    return {
        "everything": batch,
        "positions": ids | positions,
        "positions without a cache": ids | positions | {"use_cache": False},
        "positions and ones": ids | positions | {"attention_mask": torch.ones_like(batch["input_ids"])},
        "positions and segment ids": ids | positions | {"attention_mask": batch["seq_idx"] + 1},
        "offsets": ids | {name: batch[name] for name in OFFSETS},
        "seq_idx": ids | {"seq_idx": batch["seq_idx"]},
    }


@pytest.mark.parametrize("name", DECODERS)
def test_logits_however_documents_are_marked(name):
    model, eager = decoder_pair(name)
    expected = alone(eager, DOCUMENTS)
    for inputs in marked_in_every_way(DOCUMENTS).values():
        assert_exact(model(**inputs).logits[0], expected)


@pytest.mark.parametrize("name", DECODERS)
def test_loss_and_gradients(name):
    model, eager = decoder_pair(name)
    loss, expected = model(**pack(DOCUMENTS)).loss, loss_alone(eager, DOCUMENTS)
    assert_exact(loss, expected)
    assert_exact(gradients(model, loss), gradients(eager, expected))


def test_the_comparison_sees_a_leak():
    config = tiny_config("llama")
    packed = build(config, "sdpa")(**pack(DOCUMENTS)).logits[0]
    assert relative_error(packed, alone(build(config, "eager"), DOCUMENTS)) > 0.01


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_encoders(name):
    model, eager = pair(name, AutoModel)
    expected = alone(eager, DOCUMENTS)
    for inputs in marked_in_every_way(DOCUMENTS).values():
        assert_exact(model(**inputs)[0][0], expected)
    batch = padded(DOCUMENTS)
    hidden = model(**batch)[0][batch["attention_mask"] == 1]
    assert_exact(hidden, expected)
    assert_exact(gradients(model, hidden[:, 0].sum()), gradients(eager, expected[:, 0].sum()))


@pytest.mark.parametrize("name", ["llama", "llama4_text", "gemma2"])
def test_segment_ids_alone(name):
    model, eager = decoder_pair(name)
    batch = pack(DOCUMENTS, return_seq_idx=True)
    assert_exact(model(batch["input_ids"], batch["seq_idx"] + 1).logits[0], alone(eager, DOCUMENTS))


@pytest.mark.parametrize("name", ["llama", "llama4_text", "gpt2"])
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
def test_several_rows(name, marks):
    model, eager = decoder_pair(name)
    documents = random_documents((20, 4, 9, 1, 14, 24))
    batch = {name: value.view(3, 24) for name, value in pack(documents).items()}
    # Offsets count through the rows, and TRL pads them with empty documents.
    batch["cu_seq_lens_q"] = torch.tensor([0, 20, 24, 33, 34, 48, 72, 72, 72])
    logits = model(batch["input_ids"], **{marks: batch[marks]}).logits
    assert_exact(logits.flatten(0, 1), alone(eager, documents))


def test_one_row_of_positions_serves_the_batch():
    model, eager = decoder_pair("mistral")
    rows = [random_documents(seed=seed) for seed in (1, 2)]
    ids = torch.stack([torch.cat(row) for row in rows])
    logits = model(ids, position_ids=pack(rows[0])["position_ids"]).logits
    assert_exact(logits.flatten(0, 1), alone(eager, rows[0] + rows[1]))


def test_a_row_may_start_within_a_document():
    model, eager = decoder_pair("gpt2")
    first, second = random_documents((6, 9))
    late = torch.arange(30, 36)[None]
    logits = model(torch.cat([first, second])[None], position_ids=torch.cat([late, torch.arange(9)[None]], 1)).logits
    assert_exact(logits[0], torch.cat([alone(eager, [first], position_ids=late), alone(eager, [second])]))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_exact_and_is_never_a_key(name, side):
    model, eager = decoder_pair(name)
    batch = padded(DOCUMENTS, side)
    real = batch["attention_mask"] == 1
    with count_calls("attend") as attend:
        logits = model(**batch).logits[real]
    expected = alone(eager, DOCUMENTS)
    assert_exact(logits, expected)
    assert_exact(gradients(model, logits.square().sum()), gradients(eager, expected.square().sum()))
    assert len(attend.calls) == 2
    for call in attend.calls:
        assert (call[6].diff()[..., 0] > 0).equal(real)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("filler", [0, 1])
def test_holes_in_a_packed_row(name, filler):
    model, eager = decoder_pair(name)
    batch = pack(DOCUMENTS)
    real = torch.ones(1, sum(LENGTHS) + 8, dtype=torch.bool)
    real[0, [0, 1, 5, 14, 15, 22, 23, 46]] = False
    inputs = {
        key: torch.full(real.shape, filler).masked_scatter(real, batch[key]) for key in ("input_ids", "position_ids")
    }
    assert_exact(model(**inputs, attention_mask=real.long()).logits[real], alone(eager, DOCUMENTS))


def test_a_row_of_padding_alone_stays_finite():
    model, eager = decoder_pair("llama")
    ids = torch.stack(random_documents((9, 9)))
    logits = model(ids, torch.tensor([[0] * 9, [1] * 9])).logits
    assert_exact(logits[1], alone(eager, [ids[1]]))
    assert gradients(model, logits.sum()).isfinite().all()


@pytest.mark.parametrize(("name", "plans"), [("llama", 1), ("gemma2", 2)])
def test_one_plan_for_each_layer_type(name, plans):
    model, _ = pair(name, layers=4)
    model.train().gradient_checkpointing_enable()
    for inputs in marked_in_every_way(DOCUMENTS).values():
        with count_calls("plan_intervals") as plan:
            model(**inputs).logits.sum().backward()
        assert len(plan.calls) == plans
        assert all((until is None) == ("attention_mask" not in inputs) for _, _, until, _ in plan.calls)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, eager = decoder_pair("mistral")
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**pack(DOCUMENTS)).loss.backward()
    actual = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert_exact(actual, gradients(eager, loss_alone(eager, DOCUMENTS)))


def test_dropout_reaches_the_kernel_in_training_only():
    model, _ = pair("gpt2", attn_pdrop=0.25)
    for training, chance in ((True, 0.25), (False, 0.0)):
        with count_calls("attend") as attend:
            model.train(training)(**pack(DOCUMENTS))
        assert [call[-1] for call in attend.calls] == [chance] * 2


def block_diagonal(lengths, causal=True):
    blocks = [torch.ones(length, length, dtype=torch.bool) for length in lengths]
    return torch.block_diag(*(block.tril() if causal else block for block in blocks))[None, None]


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("name", ["phi3", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("convert", [torch.clone, additive], ids=["boolean", "additive"])
def test_4d_masks(name, convert):
    # A 4-D mask replaces the window, under eager attention too.
    model, eager = pair(name, **DECODERS[name] | {"sliding_window": 64})
    expected = loss_alone(eager, DOCUMENTS)
    expected_gradients = gradients(eager, expected)
    for lengths in (LENGTHS, [sum(LENGTHS)]):
        loss = model(**pack(DOCUMENTS), attention_mask=convert(block_diagonal(lengths))).loss
        assert_exact(loss, expected)
        assert_exact(gradients(model, loss), expected_gradients)


def test_a_4d_mask_may_describe_a_tree():
    model, eager = decoder_pair("llama")
    prompt, first, second = random_documents((5, 3, 4))
    mask = block_diagonal((8, 4))
    mask[..., 8:, :5] = True
    positions = torch.cat([torch.arange(8), torch.arange(5, 9)])[None]
    logits = model(torch.cat([prompt, first, second])[None], additive(mask), positions).logits[0]
    assert_exact(logits[8:], alone(eager, [torch.cat([prompt, second])])[5:])


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.parametrize("lengths", [(9, 4, 6), (5, 3, 2)], ids=["as long as the source", "shorter"])
def test_cross_attention(name, lengths):
    model, eager = pair(name, AutoModelForSeq2SeqLM)
    sources, targets = random_documents((3, 9, 5)), random_documents(lengths, seed=1)
    decoder = padded(targets)
    logits = model(**padded(sources), **{f"decoder_{key}": value for key, value in decoder.items()}).logits
    logits = logits[decoder["attention_mask"] == 1]
    pairs = zip(sources, targets, strict=True)
    expected = torch.cat([alone(eager, [source], decoder_input_ids=target[None]) for source, target in pairs])
    assert_exact(logits, expected)
    assert_exact(gradients(model, logits.square().sum()), gradients(eager, expected.square().sum()))


@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("length", [5, sum(LENGTHS)])
def test_packed_documents_each_see_the_whole_of_an_encoders_output(name, length):
    model, eager = pair(name, add_cross_attention=True, is_decoder=True)
    encoder = {"encoder_hidden_states": torch.randn(1, length, 32)}
    for mask in ({}, {"encoder_attention_mask": (torch.arange(length) % 4 > 0)[None].long()}):
        assert_exact(model(**pack(DOCUMENTS), **encoder, **mask).logits[0], alone(eager, DOCUMENTS, **encoder, **mask))


def test_position_bias_on_a_packed_row():
    model, eager = pair("t5", AutoModelForTextEncoding)
    assert_exact(model(**without(pack(DOCUMENTS), "labels"))[0][0], alone(eager, DOCUMENTS))


def with_pictures(config, tokens, lengths=(9, 14)):
    """Documents that each hold one picture of `tokens` tokens."""
    documents = random_documents([length + tokens for length in lengths])
    for document in documents:
        document[3 : 3 + tokens] = config.image_token_id
    return documents


def test_gemma3_pictures_see_both_ways_within_their_document():
    config = tiny_config("gemma3", mm_tokens_per_image=9)
    config.vision_config.update({"image_size": 12, "patch_size": 2})
    model, eager = (build(config, name, AutoModelForImageTextToText) for name in ("packattn", "eager"))
    documents, pixels = with_pictures(config, 9), torch.randn(2, 3, 12, 12)

    def run(model, input_ids, pixels, **inputs):
        kinds = (input_ids == config.image_token_id).long()
        return model(input_ids=input_ids, pixel_values=pixels, token_type_ids=kinds, **inputs).logits[0]

    expected = torch.cat([run(eager, ids[None], picture[None]) for ids, picture in zip(documents, pixels, strict=True)])
    for inputs in without(marked_in_every_way(documents), "seq_idx").values():
        assert_exact(run(model, pixels=pixels, **inputs), expected)


def test_qwen2_5_vl():
    model, eager = pair("qwen2_5_vl", AutoModelForImageTextToText)
    assert_exact(model(**pack(DOCUMENTS)).logits[0], alone(eager, DOCUMENTS))

    documents = with_pictures(model.config, 6)
    pixels, grid = torch.randn(2, 24, 24), torch.tensor([[1, 4, 6]])

    def inputs(input_ids, pixels):
        kinds = (input_ids == model.config.image_token_id).int()
        grids = grid.expand(len(pixels), -1)
        return dict(
            input_ids=input_ids, pixel_values=pixels.flatten(0, 1), image_grid_thw=grids, mm_token_type_ids=kinds
        )

    each = [inputs(ids[None], picture[None]) for ids, picture in zip(documents, pixels, strict=True)]
    expected = torch.cat([eager(**one).logits[0] for one in each])
    batch = pack(documents, return_flash_attn_kwargs=True)
    packed, offsets = inputs(batch["input_ids"], pixels), {name: batch[name] for name in OFFSETS}
    positions = torch.cat([model.model.get_rope_index(**without(one, "pixel_values"))[0] for one in each], 2)
    for marks in (
        {"position_ids": positions},
        {"position_ids": torch.cat([batch["position_ids"][None], positions])},
        {"position_ids": positions} | offsets,
        offsets,
        {"position_ids": batch["position_ids"]},
        {"attention_mask": pack(documents, return_seq_idx=True)["seq_idx"] + 1},
    ):
        assert_exact(model(**packed, **marks).logits[0], expected)
    with pytest.raises(ValueError, match=r"packattn: .* needs position_ids that count from 0"):
        model(**packed, position_ids=batch["position_ids"] + 3)


def test_selecting_it_after_loading_and_leaving_it_again():
    model = build(tiny_config("gpt_neox"), "sdpa")
    batch, expected = pack(DOCUMENTS), alone(model, DOCUMENTS)
    leaky = model(**batch).logits
    model.set_attn_implementation("packattn")
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_exact(twin(**batch).logits[0], expected)
    assert_exact(model.forward(**batch).logits[0], expected)
    model.set_attn_implementation("sdpa")
    assert model(**batch).logits.equal(leaky)


def test_a_subclass_that_hands_its_arguments_on():
    class Wrapped(GPT2Model):
        def forward(self, input_ids, **inputs):
            return super().forward(input_ids, **inputs)

    model, eager = (
        Wrapped._from_config(tiny_config("gpt2"), attn_implementation="packattn").eval(),
        pair("gpt2", AutoModel)[1],
    )
    model.load_state_dict(eager.state_dict())
    for inputs in marked_in_every_way(DOCUMENTS).values():
        assert_exact(model(**inputs)[0][0], alone(eager, DOCUMENTS))


def mask_of(model, batch):
    masks = []
    with model.model.layers[0].register_forward_pre_hook(lambda *call: masks.append(call[2]), with_kwargs=True):
        model(**batch)
    return masks[0]["attention_mask"]


def test_a_mask_follows_its_layer_to_another_device():
    mask = mask_of(decoder_pair("llama")[0], padded(DOCUMENTS))
    moved = pytest.importorskip("accelerate.utils").send_to_device(mask, "meta")
    assert all(part.is_meta for part in (*moved.plan[:3], *moved.spans[:5]))


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_planned_mask_overrides_the_positions(use_cache):
    model, eager = decoder_pair("llama")
    batch = pack(DOCUMENTS)
    undivided = mask_of(model, without(batch, "position_ids"))
    expected = eager(**batch, attention_mask=torch.ones_like(batch["input_ids"])).logits
    assert_exact(model(**batch, attention_mask=undivided, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 4), (False, None), (False, 4)])
def test_calling_the_attention_function_with_no_mask(causal, window):
    query, key, value = torch.randn(3, 1, 2, 12, 8)
    keywords = {"is_causal": causal, "sliding_window": window}
    out, _ = AttentionInterface()["packattn"](torch.nn.Module(), query, key, value, None, **keywords)
    reach = (-1, -1) if window is None else (3, 3)
    tensors = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    assert_exact(out[0], packattn.varlen_attention(*tensors, torch.tensor([0, 12]), causal=causal, window_size=reach))
