"""`generate` and caches give what they give under eager attention."""

import pytest
import torch
from tiny import alone, assert_exact, pack, padded, pair, random_documents, without
from transformers import AutoModelForSeq2SeqLM, DynamicCache, StaticCache

import packattn

PROMPTS = random_documents((12, 3, 9))
WAYS = {
    "dynamic": {},
    "static": {"cache_implementation": "static"},
    "no cache": {"use_cache": False},
    "beams": {"num_beams": 3},
    "chunked prefill": {"prefill_chunk_size": 5},
    "static chunked prefill": {"cache_implementation": "static", "prefill_chunk_size": 5},
}


def generate(model, inputs, **options):
    # Ten new tokens take every prompt past the windows and chunks.
    options |= {"min_new_tokens": 10, "max_new_tokens": 10, "disable_compile": True, "pad_token_id": 1}
    output = model.generate(**inputs, do_sample=False, output_logits=True, return_dict_in_generate=True, **options)
    return output.sequences, torch.stack(output.logits, 1)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("way", WAYS)
def test_left_padded_prompts(name, way):
    (tokens, logits), (expected_tokens, expected) = (
        generate(model, padded(PROMPTS, "left"), **WAYS[way]) for model in pair(name)
    )
    assert tokens.equal(expected_tokens)
    assert_exact(logits, expected)


@pytest.mark.parametrize("way", ["dynamic", "chunked prefill"])
def test_llama4_counts_chunks_and_temperature_from_the_first_real_token(way):
    model, eager = pair("llama4_text", no_rope_layers=[1, 0], attn_scale=1.0)
    expected = torch.cat([generate(eager, {"input_ids": prompt[None]})[1] for prompt in PROMPTS])
    assert_exact(generate(model, padded(PROMPTS, "left"), **WAYS[way])[1], expected)


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.parametrize("way", ["dynamic", "static", "beams"])
def test_encoder_decoder(name, way):
    models = pair(name, AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    assert_exact(*(generate(model, padded(PROMPTS), **WAYS[way])[1] for model in models))


@pytest.mark.parametrize("name", ["lfm2", "qwen3_next"])
@pytest.mark.parametrize("way", ["dynamic", "static"])
def test_hybrids_work_unpacked(name, way):
    assert_exact(*(generate(model, padded(PROMPTS, "left"), **WAYS[way])[1] for model in pair(name)))


def test_gemma4_layers_that_share_their_keys():
    model, eager = pair("gemma4_text", layers=4, num_kv_shared_layers=2)
    assert_exact(*(generate(each, padded(PROMPTS, "left"))[1] for each in (model, eager)))
    batch, expected = without(pack(PROMPTS), "labels"), alone(eager, PROMPTS)
    assert_exact(model(**batch).logits[0], expected)
    assert_exact(model(**packattn.pad_packed(batch, 26), logits_to_keep=13).logits[0, :11], expected[-11:])


def test_prompt_lookup_crops_the_cache():
    prompt = {"input_ids": PROMPTS[1].repeat(4)[None]}
    model, eager = pair("llama")
    assert generate(model, prompt, prompt_lookup_num_tokens=3)[0].equal(generate(eager, prompt)[0])


def test_a_second_turn_leaves_holes_in_the_cache():
    model, eager = pair("llama")
    replies = random_documents((2, 7, 4), seed=1)
    first, second = padded(PROMPTS), padded(replies, "left")
    mask = torch.cat([first["attention_mask"], second["attention_mask"]], 1)
    positions = (mask.cumsum(1) - 1) * mask
    cache = DynamicCache()
    model(first["input_ids"], first["attention_mask"], positions[:, :12], cache)
    logits = model(second["input_ids"], mask, positions[:, 12:], cache).logits[second["attention_mask"] == 1]
    pairs = zip(PROMPTS, replies, strict=True)
    assert_exact(logits, torch.cat([alone(eager, [torch.cat(both)])[len(both[0]) :] for both in pairs]))


def test_a_cache_neither_continues_nor_takes_a_packed_row():
    model, _ = pair("llama")
    batch = pack(PROMPTS)

    def resume(first, ids, positions):
        cache = DynamicCache()
        model(first["input_ids"], None, first["position_ids"], cache)
        model(ids, None, positions, cache)

    with pytest.raises(ValueError, match="packattn: a cache that holds tokens"):
        resume(batch, torch.full((1, 30), 20), torch.arange(9, 39)[None])
    with pytest.raises(ValueError, match="packattn: a cache that holds tokens"):
        resume(pack(PROMPTS[:1]), batch["input_ids"], batch["position_ids"] + 12)


def test_a_packed_prompt_in_a_static_cache_whose_mask_covers_its_tail():
    model, eager = pair("llama")
    mask, cache = (torch.arange(64) < 24)[None].long(), StaticCache(model.config, max_cache_len=64)
    batch = pack(PROMPTS)
    assert_exact(model(batch["input_ids"], mask, batch["position_ids"], cache).logits[0], alone(eager, PROMPTS))


def test_right_padded_prompts_are_refused():
    with pytest.raises(ValueError, match="pad prompts on the left"):
        generate(pair("llama")[0], padded(PROMPTS, "right"))
