"""Continuous batching borrows one of transformers' own backends, and gives packattn back."""

import pytest
import torch
from shrink import tiny_config
from tiny import assert_exact, build, count_calls, random_documents
from transformers import ContinuousBatchingConfig, GenerationConfig

from packattn.compat.transformers import backend
from packattn.hf import NAMES

pytest.importorskip("psutil")  # transformers measures the CPU's memory with it

PROMPTS = [document.tolist() for document in random_documents((5, 9, 2))]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
CACHE = {"num_blocks": 16, "max_batch_tokens": 64}


def generate_batch(model, **options):
    results = model.generate_batch(
        PROMPTS, GenerationConfig(**GREEDY), ContinuousBatchingConfig(**CACHE), progress_bar=False, **options
    )
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("name", NAMES)
def test_generate_batch_gives_the_tokens_of_generate(name):
    model = build(tiny_config("llama"), name)
    expected = [model.generate(torch.tensor([ids]), **GREEDY)[0, len(ids) :].tolist() for ids in PROMPTS]
    # The second call reuses the manager of the first.
    for persistent in (True, False):
        assert generate_batch(model, persistent_manager=persistent) == expected
        assert backend(model.config) == name


def test_a_manager_that_cannot_be_made_gives_packattn_back():
    model = build(tiny_config("llama"), "packattn")
    model.generation_config = None
    with pytest.raises(ValueError, match="GenerationConfig"):
        model.init_continuous_batching()
    assert backend(model.config) == "packattn"


def test_a_text_model_that_alone_chose_packattn_gets_it_back():
    model = build(tiny_config("gemma3"), {"text_config": "packattn", "vision_config": "eager"})
    generate_batch(model)
    assert [backend(model.config.text_config), backend(model.config.vision_config)] == ["packattn", "eager"]


@pytest.mark.parametrize("name", NAMES)
def test_grpo_samples_with_it_and_trains_on_packattn(name, tmp_path):
    from test_hf_grouping import make_trainer, train

    def run(name):
        options = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": CACHE}
        options |= {"gradient_accumulation_steps": 1}
        return train(make_trainer(tmp_path, backend=name, model_type="llama", **options), grouped=False)[1]

    with count_calls("attend") as counter:
        change = run(name)
    assert len(counter.calls) == 2  # One layer, in each of two steps.
    assert_exact(change, run("sdpa"))
