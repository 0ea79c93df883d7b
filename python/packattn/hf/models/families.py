"""The only table of model families, and what their configurations say about packing. An unknown type is left alone."""

from typing import Any

from packattn.hf.reason import UNPACK, Reason


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The text backbones that `packattn_auto` packs. tests/hf/sweep.py checks each, and finds those that are missing.
PACKED = _types("""
    afmoe albert align_text_model altclip_text_model apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid
    bamba beam bert bert-generation biogpt bitnet camembert chinese_clip_text_model clap_text_model codegen cohere
    cohere2 cohere2_moe cohere_compass_text cosmos3_edge_text ctrl cwm data2vec-text dbrx deepseek_v2 deepseek_v3
    deepseek_v32 diffllama distilbert dory dots1 dots3_note_text electra embedding_gemma2_text emu3_text_model ergo
    ernie ernie4_5 ernie4_5_moe esm esmc eurobert exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo flint gemma
    gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe_text
    glm4v_text glm_moe_dsa glm_ocr_text gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite4_vision_text
    granite_docling_text granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared gte helium hrm_text
    hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax internlm3 iquestcoder jais2 jetmoe jina_embeddings_v3
    kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4_text longcat_flash mamba2 mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral4 mixtral
    mllama_text_model modernbert modernbert-decoder molmo2_text molmo3_text moshi muse_glimmer_text muse_spark_text
    nanochat nemotron nemotron_h neomme nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe opt paddleocr_vl_text param2moe
    persimmon phi phi3 phimoe qwen2 qwen2_5_omni_text qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text
    qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text qwen4_exp_text
    qwen4_moe_text qwen4_text roberta roberta-prelayernorm roc_bert sarvam_mla sarvam_moe seed_oss smollm3 solar_open
    stablelm starcoder2 ultrabert vaultgemma whisper xlm-roberta xlm-roberta-xl xmod youtu zamba2
""")
# The vision towers that encode each picture apart from the others. tests/hf/sweep_pictures.py checks each.
TOWERS = _types("""
    blip_2_vision_model clip_vision_model cohere_compass_vision cosmos3_edge_vision dots3_note_vision_encoder
    ernie4_5_vl_moe_vision exaone4_5_vision gemma4_vision glm4v_moe_vision glm4v_vision glm5_next_vision
    glm_image_vision glm_ocr_vision granite_docling_vision hunyuan_vl_vision hy_v4_vl_vision idefics2_vision
    idefics3_vision inkling2_vision internvl_vision kimi_k25_vision lfm3_vl_vision llama4_vision_model
    llava_onevision1_5_vision minicpm_ocr_vision minicpmv4_6_vision minicpmv4_7_vision minimax_m3_vl_vision
    muse_glimmer_vision muse_spark_vision ovis2_5_vision paddleocr_vl_vision pixtral qianfan_ocr_vision
    qwen2_5_omni_vision_encoder qwen2_5_vl_vision qwen2_vl_vision qwen3_5_moe_vision qwen3_5_vision
    qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision
    siglip2_vision_model siglip_vision_model smolvlm_vision video_llama_3_vision
""")
# Every layer of these mixes tokens by attention, or by a function that `hybrids` replaces.
HYBRIDS = _types("""
    lfm2 lfm2_moe lfm3 qwen3_5_text qwen3_5_moe_text qwen3_next olmo_hybrid lara_mini qwen4_text qwen4_moe_text
    qwen4_exp_text nemotron_h granitemoehybrid bamba falcon_h1 zamba2 mamba2 kimi_linear bailing_hybrid
""")
# Each query of these attends to the keys that an indexer selects.
SELECTING = _types("deepseek_v32 glm_moe_dsa axk2 dots3_note_text hy_v4 qwen4_text qwen4_moe_text qwen4_exp_text")
# These return another cache by default than a `DynamicCache` of keys and values, as do the two sets above.
OWN_CACHE = _types("dory roc_bert whisper")
# Rotary positions are not enough for this: HunYuan, for one, weights its queries after it has rotated them.
IGNORE_SHIFT = _types("""
    cohere cohere2 deepseek_v2 deepseek_v3 gemma gemma2 gemma3_text glm4 glm4_moe gpt_neox gpt_oss granite granitemoe
    llama mistral mixtral olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 starcoder2
""")
# Of those, the ones whose `rotary_emb` and `apply_rotary_pos_emb` turn the whole of every cached key.
TURNS_KEYS = _types("""
    cohere gemma gemma2 gpt_oss granite granitemoe llama mistral mixtral olmoe qwen2 qwen2_moe qwen3 qwen3_moe
    starcoder2
""")
# These let a prompt see both ways, as `token_type_ids` mark it. Their text models attend wherever the mask allows.
PREFIXED = _types("paligemma")
# These give their sliding layers one overlay: a picture sees itself both ways, as far back as the window.
PICTURES_IN_WINDOW = _types("gemma3 gemma4 gemma4_unified")
# These have their own way to build a static cache's masks, and it gives those of their forward. Not all such do.
SAME_MASKS = _types("gemma3 gemma4 paligemma")
# These mix tokens outside attention, and their `layer_types` do not show it.
HIDDEN_HYBRIDS = _types("blt recurrent_gemma")
# Without `position_ids`, these count the tokens that the mask shows.
COUNT_BY_MASK = _types("opt")
# On transformers 5.17, these ask for no mask unless they are given one.
NEED_MASK = _types("moshi")
# These count their positions from just after their padding index, and have no table of positions to say so.
COUNT_FROM_PADDING = "kosmos"

ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
# With one of these, a hybrid's layers make something of a masked token's zeros, and carry it on to the real tokens.
INPUT_BIASES = ("use_bias", "mamba_proj_bias", "add_bias_linear", "projectors_bias")


def is_hybrid(config: Any) -> bool:
    # qwen4's n-gram embeddings read earlier tokens by themselves.
    return config.model_type in HYBRIDS and not getattr(config, "ple_layer_ids", None)


def has_plain_cache(config: Any) -> bool:
    return has_rows_in_cache(config) and config.model_type not in HYBRIDS and config.model_type not in SELECTING


def has_rows_in_cache(config: Any) -> bool:
    """Whether the cache holds all that the layers remember of a row, and can repeat it."""
    return config.model_type not in OWN_CACHE and not getattr(config, "add_cross_attention", False)


def key_budget(config: Any) -> int | None:
    """How many keys each query selects, in a model that selects them."""
    if config.model_type not in SELECTING:
        return None
    return getattr(config, "indexer_budget", None) or config.index_topk


def why_layers_mix(config: Any) -> Reason | None:
    """Why this configuration's own layers would carry one document into the next, if they would."""
    name = config.model_type
    other_layers = [kind for kind in getattr(config, "layer_types", None) or () if kind not in ATTENTION_LAYERS]
    if other_layers or name in HIDDEN_HYBRIDS or getattr(config, "trigram_input", False):
        kind = other_layers[0] if other_layers else "recurrent or n-gram"
        return Reason(f"{name} has {kind} layers, which would carry one packed document into the next", UNPACK)
    if getattr(config, "is_encoder_decoder", False):
        return Reason(f"{name} is an encoder-decoder, whose cross attention would mix packed documents", UNPACK)
    return None


def why_never_packed(config: Any) -> Reason | None:
    """As `why_layers_mix`, but for the layers that packattn has operators for."""
    selects = config.model_type in SELECTING and not getattr(config, "ple_layer_ids", None)
    return None if is_hybrid(config) or selects else why_layers_mix(config)


def why_not_auto(config: Any, has_prefix: bool = False) -> Reason | None:
    """Why `packattn_auto` leaves a text model's padded batches as they are."""
    name = config.model_type
    if name not in PACKED or why_never_packed(config):
        return Reason(f"packattn does not pack models of type {name or type(config).__name__}")
    for option in ("token_dropout", "alibi", *(() if has_prefix else ("use_bidirectional_attention",))):
        if getattr(config, option, None) in (True, "all"):
            return Reason(f"{name} has {option}")
    return None


def may_pack_prompts(config: Any) -> bool:
    return not config.is_encoder_decoder and config.get_text_config().model_type in PACKED


def is_tower(config: Any) -> bool:
    return config.model_type in TOWERS


def why_no_tree(config: Any) -> str | None:
    for option in ("attention_chunk_size", "alibi"):
        if getattr(config, option, None):
            return f"{config.model_type}'s {option} counts tokens by their index in the row"
    return None


def left_padding_counts(config: Any, tokens: int) -> bool:
    """Whether, in transformers' own code, masked tokens change the results of the real ones after them."""
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales a query by its index in the row.
        return tokens >= config.floor_scale
    biases = (*INPUT_BIASES, *(("conv_bias",) if config.model_type.startswith("lfm") else ()))
    return is_hybrid(config) and any(getattr(config, name, False) for name in biases)


def window(config: Any) -> int | None:
    """The least distance at which a layer stops seeing a token. Masked tokens count towards it."""
    if is_hybrid(config):
        return 1
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    names = ("sliding_window", "attention_chunk_size", "floor_scale")
    sizes = [getattr(layer, name, None) for layer in layers for name in names]
    sizes.append(getattr(config, "local_attention", 0) // 2)
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def overlay_window(config: Any) -> int | None:
    """The window within which a picture sees both ways, in a model whose masks have no other overlay."""
    if config.model_type not in PICTURES_IN_WINDOW:
        return None
    text = config.get_text_config()
    # Within a window of one token no neighbours see each other, and so no picture can be found.
    return (
        text.sliding_window
        if text.use_bidirectional_attention not in (True, "all") and text.sliding_window > 1
        else None
    )


def rope_parameters(config: Any) -> list[dict[str, Any]]:
    """One entry, or one for each layer type. There is none unless the model's positions are rotary."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]


def rope_limits(config: Any) -> list[tuple[str, int]]:
    """Each kind of rotary embedding that changes for the whole batch at some length, and that length."""
    kinds = [(rope.get("rope_type", "default"), rope) for rope in rope_parameters(config)]
    return [
        (kind, rope["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings)
        for kind, rope in kinds
        if kind == "longrope" or "dynamic" in kind
    ]


def ignores_shift(config: Any) -> bool:
    """Whether adding one number to all of a text's positions changes nothing."""
    return config.model_type in IGNORE_SHIFT and not rope_limits(config)


def shifts_labels(config: Any) -> bool:
    """A decoder that was cut from an encoder-decoder takes labels that are shifted already."""
    return not config.is_encoder_decoder and not hasattr(config, "decoder_layers")


def has_cross_attention(config: Any) -> bool:
    return any(getattr(config, name, False) for name in ("is_decoder", "is_encoder_decoder", "add_cross_attention"))
