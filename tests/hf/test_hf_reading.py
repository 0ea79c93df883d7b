"""Every mark is read one way, and the model's own code sees a 0/1 mask, right positions and right labels."""

import copy

import numpy as np
import pytest
import torch
import transformers
from shrink import tiny_config
from test_hf_packing import additive, block_diagonal
from test_hf_refusals import refused
from tiny import (
    LENGTHS,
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
    without,
)
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    DynamicCache,
    StaticCache,
)

import packattn

DOCUMENTS = random_documents()
PACKED = pack(DOCUMENTS, return_flash_attn_kwargs=True, return_seq_idx=True)
IDS, POSITIONS, SEGMENTS = PACKED["input_ids"], PACKED["position_ids"], PACKED["seq_idx"] + 1
MARKS = {
    "positions": {"position_ids": POSITIONS},
    "offsets": {"cu_seq_lens_q": PACKED["cu_seq_lens_q"]},
    "seq_idx": {"seq_idx": PACKED["seq_idx"]},
    "segments": {"attention_mask": SEGMENTS},
}
each_mark = pytest.mark.parametrize("marks", MARKS.values(), ids=list(MARKS))


# Masked tokens


@pytest.mark.parametrize(("name", "output"), [("siglip_text_model", 1), ("bert", 0)], ids=["SigLIP", "ColBERT"])
def test_a_masked_token_sees_the_real_ones(name, output, mode):
    config = tiny_config(name)
    cls = transformers.SiglipTextModel if name != "bert" else transformers.BertModel
    eager = cls._from_config(config, attn_implementation="eager").eval()
    model = copy.deepcopy(eager)
    model.set_attn_implementation("packattn")
    assert_exact(mode(model)(**padded(DOCUMENTS))[output], eager(**padded(DOCUMENTS))[output])


def test_question_answering_takes_its_softmax_over_the_padding_too(mode):
    model, eager = pair("bert", AutoModelForQuestionAnswering)
    batch = padded(DOCUMENTS) | dict.fromkeys(("start_positions", "end_positions"), torch.tensor([3, 0, 9, 2]))
    assert_exact(gradients(model, mode(model)(**batch).loss), gradients(eager, eager(**batch).loss))


@pytest.mark.parametrize("marks", [None, "positions", "offsets", "seq_idx"])
@pytest.mark.parametrize("name", ["mistral", "bert"])
def test_a_chat_whose_mask_hides_its_eos_tokens(name, marks, mode):
    model, eager = pair(name, **({"auto": AutoModelForMaskedLM} if name == "bert" else {}))
    shown = torch.ones_like(IDS)
    shown[0, [4, 10, 20, 21, 32, 38, *([12] if name == "bert" else [])]] = 0
    lengths = list(LENGTHS) if marks else [sum(LENGTHS)]
    parts = zip(IDS.split(lengths, 1), shown.split(lengths, 1), strict=True)
    each = [eager(ids, mask, labels=ids) for ids, mask in parts]
    counts = torch.tensor(lengths) - int(name != "bert")
    expected = sum(one.loss * count for one, count in zip(each, counts, strict=True) if count) / counts.sum()
    given = MARKS.get(marks, {})
    if name == "bert" and marks == "positions":
        # After a document of one token, a masked position of 0 is also what fills a hole.
        given = given | MARKS["seq_idx"]
    output = mode(model)(IDS, shown, labels=IDS, **given)
    assert_exact(output.logits, torch.cat([one.logits for one in each], 1))
    assert_exact(gradients(model, output.loss), gradients(eager, expected))


@pytest.mark.parametrize(
    "batch",
    [
        packattn.pad_packed(pack(DOCUMENTS), 50),
        packattn.pad_packed(pack(DOCUMENTS[:1]), 50),
        {"input_ids": IDS[:, :8], "attention_mask": torch.tensor([[0, 1, 1, 0, 2, 2, 0, 0]])},
    ],
    ids=["positions", "one document", "segments"],
)
def test_the_padding_of_a_packed_row_is_free(batch):
    with count_calls("attend") as attend:
        pair("llama", layers=1)[0](**batch)
    assert all((spans.diff()[..., 0] > 0).equal(batch["attention_mask"] != 0) for spans in attend.calls[0][5:7])


# What the model's own code sees


def test_a_routers_loss_counts_each_token_once(mode):
    model, eager = pair("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    model.set_experts_implementation("batched_mm")
    batch = padded(DOCUMENTS)
    expected = eager(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
    ids, segments = (torch.nn.functional.pad(part, (0, 3)) for part in (IDS, SEGMENTS))
    model(ids)  # transformers cannot compile the call in which it installs its hooks on the routers.
    actual = mode(model)(ids, segments, labels=ids)
    assert_exact(actual.aux_loss, expected.aux_loss)
    assert_exact(gradients(model, actual.loss), gradients(eager, expected.loss))


@pytest.mark.parametrize("name", ["qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"])
def test_omni_thinkers_get_right_positions(name, mode):
    family = "Qwen2_5Omni" if "2_5" in name else "Qwen3OmniMoe"
    cls = getattr(transformers, f"{family}ThinkerForConditionalGeneration")
    torch.manual_seed(0)
    eager = cls._from_config(tiny_config(cls.config_class, vision_start_token_id=2), attn_implementation="eager").eval()
    model, seen = copy.deepcopy(eager), []
    model.set_attn_implementation("packattn")
    model.set_experts_implementation("batched_mm" if "moe" in name else "eager")
    model.get_decoder().rotary_emb.register_forward_pre_hook(lambda _, args: seen.append(args[1]))
    expected = torch.cat([alone(eager, [ids], attention_mask=torch.ones_like(ids)[None]) for ids in DOCUMENTS])
    run = torch.compile(model, backend="eager") if mode.compiled else model
    assert_exact(run(input_ids=IDS, attention_mask=SEGMENTS).logits[0], expected)
    assert (seen[0] == POSITIONS).all()


@each_mark
def test_no_document_predicts_the_next_ones_first_token(marks, mode):
    model, eager = pair("llama", layers=1)
    expected = loss_alone(eager, DOCUMENTS)
    assert_exact(mode(model)(IDS, labels=IDS, **marks).loss, expected)
    # As Trainer counts the labels, and as they are once the documents are apart.
    for items in (torch.tensor(38), torch.tensor(35), 35):
        assert_exact(model(IDS, labels=IDS, num_items_in_batch=items, **marks).loss, expected)
    shifted = torch.nn.functional.pad(IDS, (-1, 1), value=-100)
    assert_exact(model(IDS, labels=IDS, shift_labels=shifted, **marks).loss, expected)


def test_labels_step_over_the_padding_of_a_packed_row():
    model, eager = pair("llama", layers=1)
    real = torch.ones(1, 45, dtype=torch.bool).index_fill(1, torch.tensor([0, 5, 13, 20, 21, 44]), False)
    ids, positions = (torch.zeros(1, 45, dtype=torch.long).masked_scatter(real, part) for part in (IDS, POSITIONS))
    assert_exact(model(ids, real, positions, labels=ids).loss, loss_alone(eager, DOCUMENTS))


def test_a_pooler_gives_a_packed_row_no_number():
    model, eager = pair("bert", AutoModel)
    positions = torch.cat([POSITIONS, torch.arange(39)[None]])
    for as_dict in (False, True):
        pooled = model(IDS.expand(2, -1), position_ids=positions, return_dict=as_dict)[1]
        assert pooled[0].isnan().all()
        assert_exact(pooled[1], eager(IDS)[1][0])


# Marks that might be missed


def test_four_axes_whose_text_row_alone_restarts(mode):
    model, eager = pair("qwen2_5_vl", AutoModelForImageTextToText)
    positions = torch.cat([POSITIONS[None], torch.arange(39).expand(3, 1, -1)])
    assert_exact(mode(model)(input_ids=IDS, position_ids=positions).logits[0], alone(eager, DOCUMENTS))


def test_three_axes_of_text_that_fall_short_of_0():
    model, eager = pair("qwen2_5_vl", AutoModelForImageTextToText)
    documents = random_documents((9, 7))
    batch = pack(documents, position_ids_start=3)
    logits = model(input_ids=batch["input_ids"], position_ids=batch["position_ids"].expand(3, 1, -1)).logits
    assert_exact(logits[0], alone(eager, documents))


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, np.asarray], ids=["list", "array"])
@each_mark
def test_marks_that_are_not_tensors(marks, convert, mode):
    model, eager = pair("llama", layers=1)
    inputs = {name: convert(value) for name, value in marks.items()}
    assert_exact(mode(model)(IDS, **inputs).logits[0], alone(eager, DOCUMENTS))


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ({"cu_seq_lens_k": PACKED["cu_seq_lens_k"]}, "cu_seq_lens_k must equal"),
        (
            {"position_ids": POSITIONS, "attention_mask": (torch.arange(39) != 12)[None]},
            "may or may not start a document",
        ),
        ({"cu_seq_lens_q": "0 11 39"}, "cu_seq_lens_q must be a tensor"),
        ({"seq_idx": PACKED["seq_idx"][:, 1:]}, "seq_idx must be"),
        ({"position_ids": POSITIONS[:, 1:]}, "position_ids that restart must be"),
        ({"attention_mask": SEGMENTS[:, 1:]}, "one entry for each token"),
        ({"attention_mask": torch.cat([SEGMENTS[:, :2], SEGMENTS], 1)}, "one entry for each token"),
    ],
)
def test_marks_that_cannot_be_understood(marks, cause):
    with refused(cause):
        pair("llama", layers=1)[0](IDS, **marks)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("dense", [False, True], ids=["no mask", "4-D mask"])
@pytest.mark.parametrize("marks", ["positions", "offsets", "seq_idx"])
def test_a_two_way_layer_that_is_called_with_marks(marks, dense, window, mode):
    query, key, value = torch.randn(3, 1, 2, 39, 8)
    mask = torch.ones(1, 1, 39, 39, dtype=torch.bool) if dense else None
    layer = mode(AttentionInterface()["packattn"])
    out, _ = layer(torch.nn.Module(), query, key, value, mask, is_causal=False, sliding_window=window, **MARKS[marks])
    tensors = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    options = {"causal": False, "window_size": (-1, -1) if window is None or dense else (3, 3)}
    assert_exact(out[0], packattn.varlen_attention(*tensors, PACKED["cu_seq_lens_q"], **options))


@pytest.mark.parametrize("sees_itself", [False, True])
@pytest.mark.parametrize("filler", [0, 1])
def test_padding_between_documents_under_a_4d_mask(filler, sees_itself, mode):
    model, eager = pair("gpt2")
    real = torch.ones(42, dtype=torch.bool).index_fill(0, torch.tensor([11, 13, 35]), False)
    ids, positions = (torch.full((1, 42), filler).masked_scatter(real, part) for part in (IDS, POSITIONS))
    mask = (block_diagonal([42]) & real) | (torch.eye(42, dtype=torch.bool) & sees_itself)
    logits = mode(model)(ids, attention_mask=additive(mask), position_ids=positions).logits
    assert_exact(logits[0, real], alone(eager, DOCUMENTS))


def test_a_4d_mask_over_a_static_cache():
    model, eager = pair("llama")
    mask = torch.nn.functional.pad(block_diagonal([39]), (0, 9))
    logits = model(IDS, additive(mask), POSITIONS, StaticCache(model.config, max_cache_len=48)).logits
    assert_exact(logits[0], alone(eager, DOCUMENTS))


def test_a_4d_mask_alone_marks_documents():
    (model, eager), mask = pair("llama"), additive(block_diagonal(LENGTHS))
    assert_exact(model(IDS, mask, labels=IDS).loss, loss_alone(eager, DOCUMENTS))
    with refused("would carry one packed document into the next"):
        pair("recurrent_gemma")[0](IDS, attention_mask=mask)


# Marks that might be misread


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("positions", [[0, 1, 2, 2, 2, 3], [0, 1, 2, 9, 10, 11]], ids=["repeat", "skip"])
def test_positions_that_repeat_or_skip_are_one_document(positions, use_cache, mode):
    model, eager = pair("llama")
    inputs = {"input_ids": DOCUMENTS[3][None], "position_ids": torch.tensor([positions])}
    expected = eager(**inputs, attention_mask=torch.ones(1, 6)).logits
    assert_exact(mode(model)(**inputs, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize("backend", ["packattn", "packattn_auto"])
def test_a_picture_that_opens_a_text_at_position_0_under_a_mask_that_makes_them_one(backend):
    model, eager = (build(tiny_config("llama"), name) for name in (backend, "eager"))
    positions = torch.tensor([[0, 0, 0, 0, 1, 2]])
    for copies in (1, 2):
        inputs = IDS[:, : 6 * copies], additive(block_diagonal([6] * copies)), positions.repeat(1, copies)
        assert_exact(model(*inputs).logits, eager(*inputs).logits)


@pytest.mark.parametrize("positions", [[0, 1, 2, 5, 6], [0, 0, 1, 0, 1], [4, 5, 5, 0, 0], [0, 1, 2, 1, 2]], ids=str)
def test_the_converter_and_the_backend_find_the_same_documents(positions):
    positions = torch.tensor([positions])
    lengths = packattn.packing.position_ids_to_offsets(positions).diff()
    pooled = packattn.pool_documents(
        torch.arange(5.0)[None, :, None], {"input_ids": positions, "position_ids": positions}, "last"
    )
    assert (pooled[:, 0] + 1).tolist() == lengths[lengths > 0].cumsum(0).tolist()


@pytest.mark.parametrize(("name", "first"), [("gpt2", 0), ("roberta", 2)])
def test_a_repeat_of_the_first_position_starts_a_document(name, first):
    (model, eager), documents = pair(name, AutoModel), random_documents((1, 1, 4, 1, 1))
    batch = without(pack(documents, position_ids_start=first), "labels")
    hidden, expected = model(**batch)[0], alone(eager, documents)
    assert_exact(hidden[0], expected)
    assert_exact(packattn.pool_documents(hidden, batch, "first"), expected[[0, 1, 2, 6, 7]])


# Caches


@pytest.mark.parametrize("way", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
@each_mark
def test_generate_refuses_a_packed_prompt(marks, way):
    with refused("one document a row"):
        pair("llama", layers=1)[0].generate(IDS, **marks, **way, max_new_tokens=2)


@pytest.mark.parametrize("use_cache", [False, True])
def test_generate_takes_marks_of_one_document(use_cache):
    model, eager = pair("llama", layers=1)
    options = {"max_new_tokens": 4, "use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    marks = {"cu_seq_lens_q": torch.tensor([0, 39]), "attention_mask": torch.full_like(IDS, 2)}
    expected = eager.generate(IDS, attention_mask=torch.ones_like(IDS), **options).logits
    assert_exact(torch.cat(model.generate(IDS, **marks, **options).logits), torch.cat(expected))


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("mark", ["attention_mask", "seq_idx", "position_ids"])
def test_a_second_document_on_the_first_ones_cache(mark, tokens, mode):
    model, cache = pair("llama", layers=1)[0], DynamicCache()
    model(IDS, past_key_values=cache)
    marks = {
        "attention_mask": torch.tensor([[1] * 39 + [2] * tokens]),
        "seq_idx": torch.ones(1, tokens, dtype=torch.int32),
        "position_ids": torch.arange(tokens)[None],
    }
    with mode.refused("a cache that holds tokens"):
        mode(model)(IDS[:, :tokens], past_key_values=cache, **{mark: marks[mark]})


@each_mark
@torch.no_grad()
def test_a_cache_remembers_that_it_holds_a_pack(marks, mode):
    model = pair("llama", layers=1)[0]
    cache = mode(model)(IDS, **marks).past_key_values
    with refused("a cache that holds tokens"):
        model(IDS[:, :1], past_key_values=copy.deepcopy(cache))


def test_a_static_cache_forgets_its_pack_when_it_is_reset():
    model, eager = pair("llama", layers=1)
    cache = StaticCache(model.config, max_cache_len=48)
    model(IDS, position_ids=POSITIONS, past_key_values=cache)
    cache.reset()
    logits = [model(part, past_key_values=cache).logits for part in IDS.split([30, 1, 8], 1)]
    assert_exact(torch.cat(logits, 1), eager(IDS).logits)


# Adapters


def adapted(model, method):
    peft = pytest.importorskip("peft")
    prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    config = {
        "prompt tuning": lambda: peft.PromptTuningConfig(**prompt),
        "P-tuning": lambda: peft.PromptEncoderConfig(**prompt, encoder_hidden_size=8),
        "prefix tuning": lambda: peft.PrefixTuningConfig(**prompt),
        "LoRA": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
        "activated LoRA": lambda: peft.LoraConfig(
            task_type="CAUSAL_LM", alora_invocation_tokens=[int(IDS[0, 3])], init_lora_weights=False
        ),
    }[method]()
    torch.manual_seed(0)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize("first", ["packattn", "adapter"])
@pytest.mark.parametrize("method", ["prompt tuning", "P-tuning", "prefix tuning", "activated LoRA"])
def test_adapters_that_count_by_row_are_refused_by_name(method, first):
    config = tiny_config("llama")
    model = copy.deepcopy(adapted(build(config, "packattn" if first == "packattn" else "sdpa"), method))
    model.set_attn_implementation("packattn")
    for marks in MARKS.values():
        with refused(f"PEFT's {method}"):
            model(input_ids=IDS, **marks)
    with refused(f"PEFT's {method}"):
        packattn.check_model(model)
    batch = padded(DOCUMENTS)
    assert_exact(model(**batch).logits, adapted(build(config, "eager"), method)(**batch).logits)


@pytest.mark.parametrize("method", ["prompt tuning", "prefix tuning"])
def test_a_compiled_adapter_is_refused_too(method):
    torch.compiler.reset()
    model = torch.compile(adapted(pair("llama", layers=1)[0], method), backend="eager")
    with pytest.raises((RuntimeError, ValueError), match=f"packattn: PEFT's {method}"):
        model(input_ids=IDS, position_ids=POSITIONS)


# Keywords of the caller's own


@each_mark
def test_a_callers_own_tensor_passes_beside_a_known_mark(marks, mode):
    model, eager = pair("llama", layers=1)
    logits = mode(model)(IDS, **marks, packed_seq_lengths=torch.tensor(LENGTHS)).logits
    assert_exact(logits[0], alone(eager, DOCUMENTS))


@pytest.mark.parametrize("mask", [None, torch.ones_like(IDS)], ids=["no mask", "ones"])
def test_a_callers_own_tensor_is_refused_as_the_only_mark(mask, mode):
    with mode.refused("the tensor `packed_seq_lengths`"):
        mode(pair("llama", layers=1)[0])(IDS, mask, packed_seq_lengths=torch.tensor(LENGTHS))


def test_a_tensor_that_the_model_makes_is_still_refused():
    model = pair("llama", layers=1)[0]
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"gate": torch.ones(39)}), with_kwargs=True
    )
    with refused("the tensor `gate`"):
        model(IDS, position_ids=POSITIONS, packed_seq_lengths=torch.tensor(LENGTHS))
