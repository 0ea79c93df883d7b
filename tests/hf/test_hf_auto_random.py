"""Padded batches, drawn at random, give eager attention's results under both backend names.

`PACKATTN_DRAWS=5000 pytest tests/hf/test_hf_auto_random.py` runs it for longer.
"""

import functools
import random
from types import SimpleNamespace

import pytest
import torch
from shrink import FIRST_TOKEN, tiny_config
from test_hf_random import DRAWS
from tiny import assert_exact, build, gradients
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

FAMILIES = {
    "llama": {},
    "gpt2": {},
    "opt": {},
    "gemma2": {},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "bert": {},
    "roberta": {"pad_token_id": 1},
    "modernbert": {},
}
ENCODERS = ("bert", "roberta", "modernbert")


@functools.cache
def model_of(family, backend):
    auto = AutoModelForMaskedLM if family in ENCODERS else AutoModelForCausalLM
    return build(tiny_config(family, **FAMILIES[family]), backend, auto)


def draw_case(draw):
    return SimpleNamespace(
        family=draw.choice(list(FAMILIES)),
        backend=draw.choice(["packattn", "packattn_auto", "packattn_auto"]),
        rows=draw.randint(1, 5),
        left=draw.random() < 0.4,
        holes=draw.choice([0, 0, 0.15]),
        positions=draw.choice([None, None, "counted", "by index"]),
        labels=draw.choice(["real", "real", "all"]),
        embeddings=draw.random() < 0.2,
        dtype=draw.choice([torch.long, torch.bool, torch.float32]),
    )


def draw_batch(case, draw):
    width = draw.randint(2, 20)
    ids, real = torch.ones(case.rows, width, dtype=torch.long), torch.zeros(case.rows, width, dtype=torch.bool)
    for row in range(case.rows):
        length = draw.randint(2, width)
        begin = draw.randint(0, width - length) if case.left else 0
        for index in range(begin, begin + length):
            # Two tokens alone, so that rows have prefixes in common.
            ids[row, index] = FIRST_TOKEN + (draw.random() < 0.2)
            real[row, index] = index < begin + 2 or draw.random() >= case.holes
    return ids, real


def sees_a_key(real, family):
    """Elsewhere eager attention averages over every key, which means nothing."""
    index = torch.arange(real.shape[1])
    ahead = index - index[:, None]
    seen = {"gemma2": (ahead <= 0) & (ahead > -7), "modernbert": ahead.abs() <= 4}.get(family)
    seen = ((ahead <= 0) | (family in ENCODERS)) if seen is None else seen
    return (seen & real[:, None]).any(2)


def check(seed):
    draw = random.Random(seed)
    case = draw_case(draw)
    (ids, real), model, eager = (
        draw_batch(case, draw),
        model_of(case.family, case.backend),
        model_of(case.family, "eager"),
    )
    defined = sees_a_key(real, case.family)
    predicts = real if case.labels == "real" else defined
    labelled = predicts if case.family in ENCODERS else predicts.roll(1, 1) & (real | (case.labels == "all"))
    batch = {"attention_mask": real.to(case.dtype), "labels": ids.masked_fill(~labelled, -100)}
    if case.positions:
        counted = (real.cumsum(1) - 1).masked_fill(~real, 1)
        batch["position_ids"] = (counted if case.positions == "counted" else torch.arange(ids.shape[1])[None]) + 2 * (
            case.family == "roberta"
        )
    outputs = []
    for each in (model, eager):
        tokens = {"inputs_embeds": each.get_input_embeddings()(ids)} if case.embeddings else {"input_ids": ids}
        outputs.append(each(**batch, **tokens))
    actual, expected = outputs
    compared = defined if case.backend == "packattn" else real
    assert_exact(actual.logits[compared], expected.logits[compared])
    assert_exact(actual.loss, expected.loss)
    assert_exact(gradients(model, actual.loss), gradients(eager, expected.loss))


@pytest.mark.parametrize("part", range(4))
def test_random_batches(part):
    for seed in range(part, DRAWS, 4):
        try:
            check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {draw_case(random.Random(seed))}") from error
