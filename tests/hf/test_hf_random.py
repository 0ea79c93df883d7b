"""A model, marks, padding, a cache, an adapter and a helper, drawn together. Each document is exact, or it is refused.

`PACKATTN_DRAWS=5000 pytest tests/hf/test_hf_random.py` runs it for longer.
"""

import functools
import os
import random
from types import SimpleNamespace

import pytest
import torch
from shrink import FIRST_TOKEN, VOCABULARY, tiny_config
from test_hf_packing import additive
from test_hf_reading import adapted
from tiny import assert_exact, build, gradients
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    DynamicCache,
    StaticCache,
)
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import packattn

DRAWS = int(os.environ.get("PACKATTN_DRAWS", "200"))
FAMILIES = {
    "dense": ("llama", AutoModelForCausalLM, {}),
    "learned positions": ("gpt2", AutoModelForCausalLM, {}),
    "sliding": ("gemma2", AutoModelForCausalLM, {}),
    "experts": ("mixtral", AutoModelForCausalLM, {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "encoder": ("bert", AutoModelForMaskedLM, {}),
    "encoder from 2": ("roberta", AutoModelForMaskedLM, {}),
    "multimodal": ("qwen2_5_vl", AutoModelForImageTextToText, {}),
}
MARKS = ("position_ids", "cu_seq_lens_q", "seq_idx", "segments")


@functools.cache
def models(family, adapter):
    name, auto, changes = FAMILIES[family]
    built = [build(tiny_config(name, **changes), backend, auto) for backend in ("packattn", "eager")]
    return [adapted(model, adapter) for model in built] if adapter else built


def draw_case(draw):
    family = draw.choice(list(FAMILIES))
    is_decoder = FAMILIES[family][1] is not AutoModelForMaskedLM
    adapters = ["LoRA", "LoRA", "prompt tuning", "prefix tuning"] if family in ("dense", "experts") else []
    case = SimpleNamespace(
        family=family,
        is_decoder=is_decoder,
        first=2 * (family == "encoder from 2"),
        adapter=draw.choice([None] * 5 + adapters),
        marks=draw.sample(MARKS, draw.choice([1, 1, 2, 4])),
        padding=draw.choice([None, None, "left", "right", "between"]),
        dense=draw.random() < 0.15 and family not in ("sliding", "experts"),
        cache=draw.choice([None, None, "off", "dynamic", "static"]) if is_decoder else None,
        helper=draw.choice([None, None, "pad_packed", "document_losses", "pool_documents"]),
        filler=draw.choice([0, 1]),
        rows=[[draw.choice([1, 2, 5, 9, 14]) for _ in range(draw.randint(2, 4))] for _ in range(draw.randint(1, 2))],
    )
    if case.dense and all(length == 1 for row in case.rows for length in row[:-1]):
        # Positions that only repeat are a picture's, under a mask that lets them see each other.
        case.rows[0][0] = 2
    return case


def draw_document(length, case, config, draw):
    """One document's inputs."""
    ids = torch.tensor([[draw.randrange(FIRST_TOKEN, VOCABULARY) for _ in range(length)]])
    if case.family != "multimodal" or length < 9:
        return {"input_ids": ids}
    begin = draw.randint(0, length - 6)
    ids[0, begin : begin + 6] = config.image_token_id
    return {"input_ids": ids, "pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}


def with_kinds(inputs, config):
    if "pixel_values" not in inputs:
        return inputs
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == config.image_token_id).int()}


def lay_out(case, draw):
    """`[B, T]`: each token's document in its row from 1, or 0 for padding."""
    rows = []
    for lengths in case.rows:
        gaps = [draw.randint(0, 2) * (case.padding == "between") for _ in lengths]
        rows.append([each for n, gap in enumerate(gaps) for each in [n + 1] * lengths[n] + [0] * gap])
    width = max(map(len, rows)) + 3 * (case.padding in ("left", "right"))
    fill = [[0] * (width - len(row)) for row in rows]
    return torch.tensor([a + b if case.padding == "left" else b + a for a, b in zip(fill, rows, strict=True)])


def pack_case(case, documents, config, draw):
    segments = lay_out(case, draw)
    real = segments > 0

    def spread(parts, filler):
        return torch.full_like(segments, filler).masked_scatter(real, torch.cat(parts, 1))

    ids = spread([each["input_ids"] for each in documents], 1)
    counts = spread([torch.arange(each["input_ids"].shape[1])[None] for each in documents], -1)
    marks = {
        "position_ids": torch.where(real, counts + case.first, case.filler),
        "cu_seq_lens_q": torch.tensor([0, *(counts.flatten() == 0).nonzero()[:, 0].tolist(), ids.numel()]),
        "seq_idx": segments.cummax(1).values.clamp(min=1) - 1,
    }
    batch = {"input_ids": ids} | {name: marks[name] for name in case.marks if name in marks}
    if case.dense:
        seen = real[:, None, None] & torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril(
            0 if case.is_decoder else 99
        )
        batch |= {"attention_mask": additive(seen), "position_ids": marks["position_ids"]}
    elif "segments" in case.marks or not real.all():
        batch["attention_mask"] = segments if "segments" in case.marks else real.long()
    for name in ("pixel_values", "image_grid_thw"):
        if parts := [each[name] for each in documents if name in each]:
            batch[name] = torch.cat(parts)
    return with_kinds(batch, config), real


def expected_of(eager, case, documents):
    outputs = [eager(**with_kinds(each, eager.config)) for each in documents]
    shift = int(case.is_decoder)
    terms = [
        cross_entropy(
            output.logits[0, : each["input_ids"].shape[1] - shift], each["input_ids"][0, shift:], reduction="none"
        )
        for output, each in zip(outputs, documents, strict=True)
    ]
    loss, router = torch.cat(terms).mean(), None
    if case.family == "experts":
        layers = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
        router = load_balancing_loss_func(layers, eager.config.num_local_experts, eager.config.num_experts_per_tok)
        loss = loss + 0.5 * router
    return SimpleNamespace(logits=[output.logits[0] for output in outputs], terms=terms, loss=loss, router=router)


def must_be_refused(case, batch):
    """The cases that docs/transformers.md lists. No other may be."""
    padded = case.helper == "pad_packed"
    if case.adapter in ("prompt tuning", "prefix tuning") or (padded and case.dense):
        return True
    if case.dense:
        # The mask is no block for each document, and a picture's positions would have to be made from it.
        return None if case.helper or case.family == "multimodal" else False
    if "position_ids" in batch:
        return False
    if padded:
        return case.family == "encoder from 2"
    return case.marks == ["segments"] and case.family in ("learned positions", "encoder", "encoder from 2")


def run(model, case, batch, real):
    if case.helper == "pad_packed":
        batch, real = packattn.pad_packed(batch, 72, 1), torch.nn.functional.pad(real, (0, 72 - real.shape[1]))
    caches = {
        None: dict,
        "off": lambda: {"use_cache": False},
        "dynamic": lambda: {"past_key_values": DynamicCache()},
        "static": lambda: {} if case.dense else {"past_key_values": StaticCache(model.config, max_cache_len=80)},
    }
    # By the other marks, a masked token may be its document's own, and then its label counts.
    is_padding = "segments" in case.marks and not case.dense and case.helper != "pad_packed"
    labels = batch["input_ids"] if is_padding else batch["input_ids"].masked_fill(~real, -100)
    output = model(**batch, labels=labels, **caches[case.cache]())
    if case.helper == "document_losses":
        output["helped"] = packattn.document_losses(output.logits, batch)
    elif case.helper == "pool_documents":
        output["helped"] = packattn.pool_documents(output.logits, batch, "mean")
    return output, real


def check(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    case = draw_case(draw)
    case.rows[0][-1] += 1  # Some token must have a label.
    model, eager = models(case.family, case.adapter)
    documents = [draw_document(length, case, model.config, draw) for row in case.rows for length in row]
    batch, real = pack_case(case, documents, model.config, draw)
    try:
        output, real = run(model, case, batch, real)
    except ValueError as error:
        assert str(error).startswith("packattn: ") and must_be_refused(case, batch) is not False, (case, error)
        return
    assert not must_be_refused(case, batch), case
    expected = expected_of(eager, case, documents)
    assert_exact(output.logits[real], torch.cat(expected.logits))
    assert_exact(output.loss, expected.loss)
    if expected.router is not None:
        assert_exact(output.aux_loss, expected.router)
    if case.cache != "static":  # It is written in place.
        assert_exact(gradients(model, output.loss), gradients(eager, expected.loss))
    if case.helper == "pool_documents":
        assert_exact(output["helped"], torch.stack([each.mean(0) for each in expected.logits]))
    elif case.helper == "document_losses" and case.is_decoder:
        assert_exact(output["helped"], torch.stack([each.sum() / max(len(each), 1) for each in expected.terms]))


@pytest.mark.parametrize("part", range(4))
def test_random_cases(part):
    for seed in range(part, DRAWS, 4):
        try:
            check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {draw_case(random.Random(seed))}") from error
