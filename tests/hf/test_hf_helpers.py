"""`check_model`, and the helpers for packed batches."""

import pytest
import torch
from shrink import tiny_config
from test_hf_packing import block_diagonal, with_pictures
from test_hf_refusals import refused
from tiny import alone, assert_exact, build, gradients, loss_alone, pack, padded, pair, random_documents, without
from transformers import AutoModel, AutoModelForImageTextToText

import packattn

DOCUMENTS = random_documents()


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt_oss", "roberta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_check_model_passes_a_good_model_and_leaves_it_as_it_was(name, dtype):
    # With every expert in use, rounding cannot change a router's choice.
    config = tiny_config(name, **({"num_experts_per_tok": 4} if name == "gpt_oss" else {}))
    model = build(config, "packattn").to(dtype).train().requires_grad_(False)
    assert 0 <= packattn.check_model(model) < (1e-5 if dtype == torch.float32 else 0.05)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert model.config.get_text_config()._attn_implementation == "packattn"


def test_check_model_names_the_wrong_backend():
    with pytest.raises(ValueError, match=r"first in model.layers.0.self_attn.* It uses sdpa attention"):
        packattn.check_model(build(tiny_config("llama"), "sdpa"))


@pytest.mark.parametrize("size", [0.5, 1e-7], ids=["large", "below rounding"])
def test_check_model_finds_a_leak_that_no_hook_can_see(size):
    model, _ = pair("llama")
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output + size * output.roll(1, 1))
    place = r"first in model.layers.1.mlp \(LlamaMLP\)" if size > 0.1 else ""
    with pytest.raises(ValueError, match=f"{place}. One document reaches another"):
        packattn.check_model(model)


def test_check_model_finds_a_dependence_on_the_row():
    model, _ = pair("llama")
    model.model.norm.register_forward_hook(
        lambda module, inputs, output: output + torch.arange(output.shape[1])[:, None]
    )
    with pytest.raises(ValueError, match=r"first in model.norm .* depends on where it lies in the row"):
        packattn.check_model(model)


def test_check_model_passes_on_a_refusal():
    with pytest.raises(ValueError, match="jamba has linear_attention layers"):
        packattn.check_model(pair("jamba")[0])
    with pytest.raises(ValueError, match="lengths"):
        packattn.check_model(pair("llama")[0], [5])


def test_position_ids_from_segment_ids():
    ids = torch.tensor([[1, 1, 2, 2, 2, 3, 0], [0, 0, 1, 0, 1, 2, 1]])
    assert packattn.position_ids_from_mask(ids).tolist() == [[0, 1, 0, 1, 2, 0, 0], [0, 0, 0, 0, 1, 0, 0]]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "convert",
    [
        lambda mask: mask,
        lambda mask: mask[:, None].long(),
        lambda mask: mask[:, None].float(),
        lambda mask: torch.where(mask, 0, -torch.inf)[:, None].expand(-1, 2, -1, -1),
        lambda mask: torch.where(mask, 0, torch.finfo(torch.float16).min)[:, None].half(),
    ],
)
def test_position_ids_from_a_block_diagonal_mask(causal, convert):
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(1, 1), torch.ones(2, 2), torch.zeros(2, 2)).bool()[None]
    positions = packattn.position_ids_from_mask(convert(mask.tril() if causal else mask))
    assert positions.tolist() == [[0, 1, 2, 0, 0, 1, 0, 0]]


def test_position_ids_from_a_windowed_mask():
    mask = torch.block_diag(torch.ones(5, 5), torch.ones(3, 3)).tril().triu(-1).bool()[None]
    assert packattn.position_ids_from_mask(mask).tolist() == [[0, 1, 2, 3, 4, 0, 1, 2]]


def test_masks_that_position_ids_cannot_describe():
    tree = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]])
    with pytest.raises(ValueError, match="not block-diagonal"):
        packattn.position_ids_from_mask(tree)
    for shape in ((3,), (1, 1, 2, 3)):
        with pytest.raises(ValueError, match="attention_mask must be"):
            packattn.position_ids_from_mask(torch.ones(shape))


@pytest.mark.parametrize("left_out", [(), ("position_ids",)])
def test_pad_packed_keeps_the_loss(left_out):
    model, eager = pair("gpt2")
    batch = without(pack(DOCUMENTS, return_flash_attn_kwargs=True, return_seq_idx=True), *left_out)
    fixed = packattn.pad_packed(batch, 64)
    assert {name: value.shape for name, value in fixed.items()} == dict.fromkeys(
        ("input_ids", "labels", "position_ids", "attention_mask"), (1, 64)
    )
    assert batch["input_ids"].shape == (1, 39)
    assert_exact(gradients(model, model(**fixed).loss), gradients(eager, loss_alone(eager, DOCUMENTS)))


def test_pad_packed_suits_roberta():
    model, eager = pair("roberta", AutoModel)
    batch = packattn.pad_packed(without(pack(DOCUMENTS, position_ids_start=2), "labels"), 48)
    assert_exact(model(**batch)[0][0, :39], alone(eager, DOCUMENTS))


@pytest.mark.parametrize("marks", [{}, {"cu_seq_lens_q": torch.tensor([0, 11])}], ids=["unmarked", "offsets"])
def test_pad_packed_invents_no_positions_for_one_document(marks, mode):
    model, eager = pair("roberta", AutoModel)
    batch = packattn.pad_packed({"input_ids": DOCUMENTS[0][None]} | marks, 16, pad_token_id=1)
    assert_exact(mode(model)(**batch)[0][0, :11], alone(eager, DOCUMENTS[:1]))


@pytest.mark.parametrize("lengths", [(18,), (5, 7)], ids=["one document", "two"])
@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
def test_pad_packed_leaves_pictures_and_their_positions_right(lengths, marks):
    """The 24 tokens are as many as a patch has values."""
    model, eager = pair("qwen2_5_vl", AutoModelForImageTextToText)
    documents, pixels = with_pictures(model.config, 6, lengths), torch.randn(len(lengths), 24, 24)

    def inputs(ids, pixels):
        kinds, grids = (ids == model.config.image_token_id).int(), torch.tensor([[1, 4, 6]] * len(pixels))
        return dict(input_ids=ids, pixel_values=pixels.flatten(0, 1), image_grid_thw=grids, mm_token_type_ids=kinds)

    each = [eager(**inputs(ids[None], one[None])).logits[0] for ids, one in zip(documents, pixels, strict=True)]
    batch = pack(documents, return_flash_attn_kwargs=True)
    fixed = packattn.pad_packed(inputs(batch["input_ids"], pixels) | {marks: batch[marks]}, 32)
    if "position_ids" in fixed:
        fixed["packed_seq_lengths"] = torch.tensor(lengths)  # It reaches the vision tower too.
    assert_exact(model(**fixed).logits[0, :24], torch.cat(each))


def test_pad_packed_pads_whatever_follows_the_tokens():
    extras = {"token_type_ids": torch.ones(1, 39), "teacher": torch.ones(1, 39, 5), "pixel_values": torch.ones(1, 39)}
    fixed = packattn.pad_packed(pack(DOCUMENTS) | extras, 41)
    assert [tuple(fixed[name].shape) for name in extras] == [(1, 41), (1, 41, 5), (1, 39)]


def test_the_helpers_refuse_a_tree():
    tree = packattn.pack_prefixes([[5, 6, 7], [5, 6, 8, 9]]).inputs
    dense = block_diagonal((3, 2))
    dense[..., 3:, :2] = True
    for batch, cause in ((tree, "is a tree"), (tree | {"attention_mask": dense}, "4-D|not block-diagonal")):
        for helper in (
            lambda batch: packattn.pad_packed(batch, 8),
            lambda batch: packattn.document_losses(torch.zeros(1, 5, 16), batch),
            lambda batch: packattn.pool_documents(torch.zeros(1, 5, 16), batch, "mean"),
        ):
            with refused(cause):
                helper(batch)


def test_pad_packed_refuses_to_lose_anything():
    batch = pack(DOCUMENTS, return_flash_attn_kwargs=True)
    with pytest.raises(ValueError, match="39 tokens in a row, more than length=38"):
        packattn.pad_packed(batch, 38)
    with pytest.raises(ValueError, match="position_ids must restart"):
        packattn.pad_packed(batch | {"position_ids": torch.arange(39)[None]}, 64)
    with pytest.raises(ValueError, match="cannot keep a 4-D attention_mask"):
        packattn.pad_packed(batch | {"attention_mask": block_diagonal((11, 1, 21, 6))}, 64)
    with pytest.raises(ValueError, match="input_ids"):
        packattn.pad_packed({"input_ids": [[1, 2]]}, 64)


BATCHES = {
    "packed": pack(DOCUMENTS),
    "offsets": without(pack(DOCUMENTS, return_flash_attn_kwargs=True), "position_ids", "labels"),
    "fixed length": packattn.pad_packed(pack(DOCUMENTS), 50),
    "4-D mask": {"input_ids": pack(DOCUMENTS)["input_ids"], "attention_mask": block_diagonal((11, 1, 21, 6))},
    "left padded": padded(DOCUMENTS, "left"),
    "right padded": padded(DOCUMENTS),
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=list(BATCHES))
def test_pool_documents(batch):
    model, eager = pair("llama", AutoModel)
    hidden, each = model(**batch)[0], [alone(eager, [document]) for document in DOCUMENTS]
    for mode, pool in (("first", lambda x: x[0]), ("last", lambda x: x[-1]), ("mean", lambda x: x.mean(0))):
        pooled, expected = packattn.pool_documents(hidden, batch, mode), torch.stack([pool(states) for states in each])
        assert_exact(pooled, expected)
    assert_exact(gradients(model, pooled[:, 0].sum()), gradients(eager, expected[:, 0].sum()))


@pytest.mark.parametrize("batch", BATCHES.values(), ids=list(BATCHES))
def test_document_losses(batch):
    model, eager = pair("llama")
    losses = packattn.document_losses(model(**batch).logits, batch)
    expected = torch.stack([loss_alone(eager, [ids]) if len(ids) > 1 else torch.zeros(()) for ids in DOCUMENTS])
    assert_exact(losses, expected)
    assert_exact(gradients(model, losses.sum()), gradients(eager, expected.sum()))


def test_one_documents_nan_stays_in_its_own_result():
    batch, values = pack(DOCUMENTS), torch.randn(1, 39, 128)
    values[0, 3] = torch.nan
    assert packattn.document_losses(values, batch).isnan().tolist() == [True, False, False, False]
    assert packattn.pool_documents(values, batch, "mean").isnan().any(1).tolist() == [True, False, False, False]


def test_pooling_names_a_bad_argument():
    with pytest.raises(ValueError, match="mode must be"):
        packattn.pool_documents(torch.zeros(1, 39, 4), pack(DOCUMENTS), "max")
    with pytest.raises(ValueError, match=r"hidden_states must be \[1, 39\]"):
        packattn.pool_documents(torch.zeros(1, 38, 4), pack(DOCUMENTS), "mean")
