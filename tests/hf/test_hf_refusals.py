"""What cannot be made right is refused, with packattn's name, the cause and the way out."""

import pytest
import torch
from shrink import tiny_config
from tiny import OFFSETS, alone, assert_exact, build, pack, padded, pair, random_documents, without
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    LlamaForSequenceClassification,
)

DOCUMENTS = random_documents()
PACKED = without(pack(DOCUMENTS), "labels")


def refused(pattern):
    return pytest.raises(ValueError, match=f"^packattn: .*{pattern}")


@pytest.mark.parametrize("name", ["jamba", "minimax", "recurrent_gemma"])
def test_hybrids_refuse_packing_however_it_is_marked(name):
    model, eager = pair(name)
    batch = pack(DOCUMENTS, return_flash_attn_kwargs=True, return_seq_idx=True)
    for marks in (["position_ids"], OFFSETS, ["seq_idx"]):
        with refused("would carry one packed document into the next. Pad the batch"):
            model(batch["input_ids"], **{name: batch[name] for name in marks})
    one = pack(DOCUMENTS[:1])
    assert_exact(model(**one).logits, eager(**one).logits)


@pytest.mark.parametrize("name", ["bloom", "xglm", "mpt", "gpt_neo", "git"])
def test_models_with_their_own_attention_do_not_load(name):
    with refused('computes attention itself.*"sdpa" or "eager"'):
        build(tiny_config(name), "packattn")


def test_a_model_that_reads_its_mask_fails_on_it():
    with refused("reads its attention mask as a tensor"):
        build(tiny_config("doge"), "packattn")(**PACKED)


@pytest.mark.parametrize(
    ("name", "auto", "cause"),
    [
        ("mamba", AutoModel, "Pad the batch"),
        ("layoutlm", AutoModel, "did not ask packattn to mask"),
        ("mobilebert", AutoModel, "n-gram layers"),
        ("bart", AutoModelForSeq2SeqLM, "encoder-decoder"),
        ("llama", AutoModelForSequenceClassification, "one result a row.*pool_documents"),
        ("bert", AutoModelForSequenceClassification, "one result a row.*pool_documents"),
    ],
)
def test_packing_is_refused_and_padding_works(name, auto, cause):
    model, eager = pair(name, auto, pad_token_id=1)
    with refused(cause):
        model(**PACKED)
    batch = padded(random_documents((7, 7)))
    assert_exact(model(**batch)[0], eager(**batch)[0])


def test_a_subclass_of_a_classifier_refuses_too():
    class Reward(LlamaForSequenceClassification):
        pass

    with refused("Reward gives one result a row"):
        Reward._from_config(tiny_config("llama"), attn_implementation="packattn")(**PACKED)


def test_a_3d_mask():
    with refused("attention_mask must be 2-D or 4-D"):
        pair("llama")[0](PACKED["input_ids"], torch.ones(1, 39, 39))


def test_a_decoder_without_position_ids():
    with refused("takes no position_ids"):
        build(tiny_config("marian"), "packattn")(**PACKED)


def test_roberta_positions_start_at_2():
    model, eager = pair("roberta", AutoModel)
    with refused("position_ids_start=2"):
        model(**PACKED)
    batch = without(pack(DOCUMENTS, position_ids_start=2, return_flash_attn_kwargs=True), "labels")
    for inputs in (batch, without(batch, "position_ids")):
        assert_exact(model(**inputs)[0][0], alone(eager, DOCUMENTS))


def test_esm_refuses_a_pack_with_mask_tokens():
    model, eager = pair("esm", AutoModelForMaskedLM, token_dropout=True, position_embedding_type="rotary")
    assert_exact(model(**PACKED).logits[0], alone(eager, DOCUMENTS))
    with refused("token_dropout"):
        model(**PACKED | {"input_ids": PACKED["input_ids"].index_fill(1, torch.tensor(3), model.config.mask_token_id)})


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rotary_embeddings_that_follow_the_longest_document(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        model, eager = pair(
            "phi3", rope_parameters=rope, original_max_position_embeddings=16, max_position_embeddings=64
        )
    else:
        model, eager = pair("llama", rope_parameters=rope, max_position_embeddings=16)
    for documents in (random_documents((16, 9, 12)), random_documents((21,))):
        assert_exact(model(**pack(documents)).logits[0], alone(eager, documents))
    with refused("follows the longest document"):
        model(**pack(random_documents((17, 9))))


def test_segment_ids_need_positions_where_those_are_absolute():
    with refused("position_ids_from_mask"):
        pair("gpt2")[0](PACKED["input_ids"], attention_mask=pack(DOCUMENTS, return_seq_idx=True)["seq_idx"] + 1)


@pytest.mark.parametrize(
    "offsets", [[0, 20, 10, 39], [11, 1, 21, 6], [0, 40], [0, -1, 39], [5, 39], [0.0, 39.0], [[0, 39]], []], ids=str
)
def test_bad_offsets(offsets):
    with refused("cu_seq_lens_q must"):
        pair("llama")[0](PACKED["input_ids"], cu_seq_lens_q=torch.tensor(offsets))


@pytest.mark.parametrize("key_offsets", [[0, 12, 39], [0, 39]])
def test_key_offsets_that_differ(key_offsets):
    offsets = {"cu_seq_lens_q": torch.tensor([0, 11, 39]), "cu_seq_lens_k": torch.tensor(key_offsets)}
    with refused("cu_seq_lens_k must equal"):
        pair("llama")[0](PACKED["input_ids"], **offsets)


def test_keywords_that_attention_cannot_honour():
    model, _ = pair("llama")
    with refused("the tensor `sinks`"):
        model(**PACKED, sinks=torch.zeros(1, 4, 39))
    with refused("output_attentions"):
        model(**PACKED, output_attentions=True)


def test_a_refusal_leaves_nothing_behind():
    model, eager = pair("llama")
    with refused("output_attentions"):
        model(**PACKED, output_attentions=True)
    whole = PACKED["input_ids"]
    assert_exact(model(whole).logits, eager(whole).logits)
