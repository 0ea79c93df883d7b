"""`generate`'s first pass under `packattn_auto`: each prefix is computed once, and the cache is the default's."""

import copy
import sys

import pytest
import torch
from shrink import tiny_config
from sweep_auto import compare, held
from test_hf_auto import Shift, computed, pair
from tiny import assert_exact, build, count_tree, gradients, padded, random_documents, with_holes
from transformers import Cache, DynamicCache, Gemma4AssistantConfig, StaticCache

import packattn
from packattn.hf.batch import spare_room
from packattn.hf.batch.marks import CACHES

TRUNK, *ENDS = random_documents((12, 3, 6, 15))
PROMPTS = [torch.cat([TRUNK, ENDS[0]]), torch.cat([TRUNK, ENDS[1]]), ENDS[2]]
# As TRL gives them. The left padding is one more token.
COPIES = padded([prompt for prompt in PROMPTS for _ in range(3)], "left")
DISTINCT = count_tree([prompt.tolist() for prompt in PROMPTS]) + 1
WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "num_return_sequences": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3},
    "static": {"cache_implementation": "static"},
    "hidden states": {"output_hidden_states": True},
}


def generated(model, inputs, **options):
    torch.manual_seed(0)
    lengths = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 1}
    output = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **lengths | options)
    hidden = [each for step in output.get("hidden_states", ()) for each in step]
    return [output.sequences, *output.logits, *hidden, *held(output)]


def assert_same(models, inputs, **options):
    """Returns the tokens that the first pass computed."""
    compare("Generation", *(generated(model, inputs, **options) for model in models))
    return computed(models[0])


def cache_of(output):
    return next((name, each) for name, each in output.items() if name in CACHES and isinstance(each, Cache))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3"])
def test_each_prefix_is_computed_once(name, way):
    assert assert_same(pair(name), COPIES, **WAYS[way]) == DISTINCT


@pytest.mark.parametrize("way", ["sampled", "beams"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("qwen3_next", "lfm2", "nemotron_h", "mamba2", "deepseek_v32", "qwen4_exp_text")),
        ("gpt_oss", {}),  # Eager attention gives left padding the mean of its row.
        ("gemma4_text", {"layers": 4, "num_kv_shared_layers": 2}),
    ],
)
def test_equal_prompts_are_computed_once_by_the_models_own_code(name, changes, way):
    # On transformers 5.17 Gemma 4 keeps all its queries, and packs as any model does.
    expected = 3 * COPIES["input_ids"].shape[1], *([DISTINCT] if name == "gemma4_text" else [])
    assert assert_same(pair(name, **changes), COPIES, **WAYS[way]) in expected


@pytest.mark.parametrize(
    ("name", "changes"), [("lfm2", {}), ("deepseek_v32", {}), ("bert", {}), ("llama", {"sliding_window": 5})]
)
def test_a_static_cache_that_cannot_be_packed_for(name, changes):
    """The last two get other masks from `generate` than their own forward builds."""
    assert assert_same(pair(name, **changes), COPIES, cache_implementation="static") in (0, COPIES["input_ids"].numel())


@pytest.mark.parametrize("batch", [padded(PROMPTS * 2), with_holes(PROMPTS * 2)], ids=["right", "holes"])
def test_padding_that_generation_reads_is_never_dropped(batch):
    models = pair("llama")
    packattn.ignore_padding(models[0])
    assert assert_same(models, batch) < batch["input_ids"].numel() / 2
    assert assert_same(models, batch, use_cache=False) == 0


def test_prompts_with_nothing_to_save_get_the_same_bits():
    models = pair("llama")
    for inputs in (padded(PROMPTS[:1]), padded([TRUNK, ENDS[2][:12]])):
        for ours, theirs in zip(*(generated(model, inputs) for model in models), strict=True):
            assert ours.equal(theirs) and ours.stride() == theirs.stride()


@pytest.mark.parametrize(
    "options", [{"prefill_chunk_size": 7}, {"guidance_scale": 1.5}, {"max_new_tokens": 3 * spare_room.SPARE_TOKENS}]
)
def test_other_ways_to_generate(options):
    assert 0 < assert_same(pair("llama"), COPIES, **options) < COPIES["input_ids"].numel()


def test_an_assistants_wrong_guesses_crop_the_cache():
    models, repeats = pair("llama"), {"input_ids": TRUNK.repeat(3)[None]}
    assert assert_same(models, repeats, prompt_lookup_num_tokens=3, max_new_tokens=24) > 0


def test_embeddings_as_prompts():
    models = pair("llama")
    inputs = {"inputs_embeds": models[1].model.embed_tokens(COPIES["input_ids"]).detach()}
    assert assert_same(models, inputs | {"attention_mask": COPIES["attention_mask"]}) == DISTINCT


def test_a_layer_of_the_users_sees_every_row():
    models = pair("llama")
    for model in models:
        model.model.layers[0].mlp = Shift()
    assert assert_same(models, COPIES) == COPIES["input_ids"].numel()


def test_dropout_gives_each_copy_its_own_draw():
    model = pair("llama", attention_dropout=0.5)[0].train()
    logits = generated(model, COPIES)[1]
    assert not logits[0].allclose(logits[1])


@pytest.mark.parametrize("kind", [None, DynamicCache, StaticCache])
def test_a_loop_of_ones_own_fills_a_cache_and_can_use_it_again(kind):
    models, results = pair("mistral"), []
    for model in models:
        name = cache_of(model(TRUNK[None, :1], use_cache=True))[0]
        cache = kind and kind(config=model.config, **({"max_cache_len": 32} if kind is StaticCache else {}))
        for _ in range(1 + (kind is StaticCache)):
            computed(model)
            with torch.no_grad():
                first = model(**COPIES, **{name: cache}, use_cache=True)
                mask = torch.nn.functional.pad(COPIES["attention_mask"], (0, 2), value=1)
                second = model(COPIES["input_ids"][:, -2:], mask, **dict([cache_of(first)]))
            results.append([first.logits, second.logits, *map(torch.clone, held(second))])
            assert model is models[1] or computed(model) < COPIES["input_ids"].numel() / 3
            if kind is StaticCache:
                cache.reset()
    for actual, expected in zip(results[: len(results) // 2], results[len(results) // 2 :], strict=True):
        compare("The loop", actual, expected)


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_gradients_flow_through_a_cache_that_was_asked_for(name):
    def gradient(model):
        output = model(**COPIES, use_cache=True)
        return gradients(model, output.logits.sin().sum() + cache_of(output)[1].layers[-1].values.sin().sum())

    assert_exact(*map(gradient, pair(name)))


def test_a_cache_grows_in_place_and_is_left_plain_even_by_an_error():
    model, caches, sizes = pair("llama", layers=1)[0], [], set()
    model.register_forward_hook(lambda _, args, output: caches.append(cache_of(output)[1]))

    def stop(ids, scores):
        sizes.add(caches[0].layers[0].keys.untyped_storage().nbytes())
        if len(caches) == 12:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        model.generate(**COPIES, logits_processor=[stop], min_new_tokens=20, max_new_tokens=20)
    (layer,) = copy.deepcopy(caches[0]).layers
    assert len(sizes) == 2
    assert "update" not in vars(layer) and layer.keys.untyped_storage().nbytes() == 4 * layer.keys.numel()


def test_a_cache_that_the_script_holds_is_plain_throughout():
    model, cache = pair("llama")[0], DynamicCache()
    name = cache_of(model(TRUNK[None, :1], use_cache=True))[0]

    def look(ids, scores):
        assert all("update" not in vars(layer) and layer.keys.is_contiguous() for layer in cache.layers)
        return scores

    model.generate(**COPIES, **{name: cache}, logits_processor=[look], min_new_tokens=3, max_new_tokens=3)
    assert cache.get_seq_length() == COPIES["input_ids"].shape[1] + 2


@pytest.mark.parametrize("where", ["cache", "layer", "class"])
def test_a_replaced_update_reaches_the_first_pass(where, monkeypatch):
    def rounding(update):
        return lambda *args, **kwargs: tuple(each.round() for each in update(*args, **kwargs))

    models, results = pair("llama"), []
    name = cache_of(models[1](TRUNK[None, :1], use_cache=True))[0]
    for model in models:
        cache = DynamicCache(config=model.config)
        part = {"cache": cache, "layer": cache.layers[0], "class": type(cache.layers[0])}[where]
        monkeypatch.setattr(part, "update", rounding(part.update))
        results.append([*generated(model, COPIES, **{name: cache}), model(**COPIES, use_cache=True).logits])
    compare("Generation", *results)


def test_gemma4_with_its_drafter():
    text = tiny_config(
        "gemma4_text", hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, num_kv_shared_layers=2
    )
    sizes = {"backbone_hidden_size": 32, "num_centroids": 8, "centroid_intermediate_top_k": 2}
    config, results = Gemma4AssistantConfig(text_config=text, **sizes), []
    prompt = {name: value[:1] for name, value in COPIES.items()}
    for model, backend in zip(pair("gemma4_text", layers=4), ("packattn_auto", "sdpa"), strict=True):
        drafter = build(config, backend)
        drafter.generation_config.num_assistant_tokens = 3
        torch.manual_seed(0)
        tokens = model.generate(**prompt, assistant_model=drafter, do_sample=True, max_new_tokens=6)
        results.append([tokens, *model(**COPIES, return_shared_kv_states=True).shared_kv_states["full_attention"]])
    compare("Generation", *results)


@pytest.mark.parametrize("way", ["greedy", "static"])
@pytest.mark.cuda
def test_cuda_generation(way):
    model, default = pair("llama", layers=1)
    inputs = {name: value.cuda() for name, value in COPIES.items()}
    actual = generated(model.cuda(), inputs, disable_compile=True, **WAYS[way])
    compare("Generation", [each.cpu() for each in actual], generated(default, COPIES, **WAYS[way]))
    assert computed(model) == DISTINCT


def test_gemma4_keeps_a_few_logits_of_a_padded_batch():
    models, batch = pair("gemma4_text", layers=4, num_kv_shared_layers=2), COPIES | {"logits_to_keep": 3}
    assert_exact(*(model(**batch, use_cache=False).logits for model in models))
    assert computed(models[0]) < COPIES["input_ids"].numel() / 2


def test_lm_eval_scores_the_choices_of_a_question_together(monkeypatch):
    """With a stand-in that sorts and batches as the harness does, which the test extra lacks."""

    class HFLM:
        batch_size, rank, logits_cache, batches = 4, 0, True, ()
        tok_encode = staticmethod(str.split)

        def loglikelihood(self, requests, disable_tqdm=False):
            self.batches += ([request.args for request in requests],)
            return ["".join(request.args) for request in requests]

    monkeypatch.setitem(sys.modules, "lm_eval.models.huggingface", type("module", (), {"HFLM": HFLM}))
    pairs = [(question, f" {choice}") for choice in ("a b", "c d") for question in ("q", "q q q", "q q")]
    pairs += [("z", f" {letter}") for letter in "abcd"]
    harness = HFLM()
    for _ in range(2):
        packattn.group_by_prompt(harness)
    assert harness.loglikelihood([type("request", (), {"args": each}) for each in pairs]) == [*map("".join, pairs)]
    assert [[context for context, _ in batch] for batch in harness.batches] == [
        ["q q q"] * 2 + ["q q"] * 2,
        ["q"] * 2 + ["z"] * 4,
    ]
    harness.batch_size = "auto"
    with pytest.raises(ValueError, match="needs a number as batch_size"):
        packattn.group_by_prompt(harness)
