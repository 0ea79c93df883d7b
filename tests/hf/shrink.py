"""A tiny configuration of any transformers model type."""

import inspect

import transformers

VOCABULARY = 128
# Ordinary tokens start here. Those below are left for special ones.
FIRST_TOKEN = 16

SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab decoder_vocab_size",
    48: """intermediate_size ffn_dim d_ff n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size
        shared_experts_intermediate_size mlp_only_intermediate_size""",
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim embedding_dim lru_width
        input_embedding_size output_embedding_size cross_attention_hidden_size out_hidden_size hidden_size_global""",
    16: """moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank
        kv_lora_rank o_lora_rank expert_ffn_hidden_size mamba_d_state state_size ssm_state_size mamba_d_head
        mamba_head_dim hidden_size_per_layer_input mamba_chunk_size chunk_size index_head_dim""",
    8: """head_dim d_kv d_head global_head_dim swa_head_dim kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim laurel_rank attention_chunk_size local_attention
        floor_scale""",
    7: "sliding_window sliding_window_size attention_window_size",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads linear_num_value_heads
        linear_num_key_heads linear_num_heads rotary_dim swa_num_attention_heads index_n_heads""",
    2: """num_key_value_heads num_kv_heads num_global_key_value_heads swa_num_key_value_heads num_experts_per_tok
        moe_topk moe_k top_k_experts num_experts_per_token zero_expert_num""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace o_groups",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
# Some default configurations leave these unset, and cannot run so.
REQUIRED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")

# What the general rule cannot guess. A hybrid gets a layer of each kind.
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
CONV = {"layer_types": ["conv", "full_attention"]}
INDEXER = dict(indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=8, indexer_budget=32, indexer_compress_ratio=2)
THREE_AXES = "cosmos3_edge glm4v glm_ocr paddleocr_vl qwen2_5_omni qwen2_5_vl qwen2_vl"
SPECIAL = {
    **{f"{name}_text": {"rope_parameters": ROPE | {"mrope_section": [1, 1, 2]}} for name in THREE_AXES.split()},
    "glm4v_moe_text": {"rope_parameters": ROPE | {"mrope_section": [1, 1, 0], "partial_rotary_factor": 0.5}},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    "dory": {"num_hidden_layers": 3, "layer_types": None, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": {"per_layer_config": None, "pyramid_num_routed": [-1, 4], "adapter_in_dim": 32},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": CONV,
    "lfm2_moe": CONV,
    "mamba2": {"head_dim": 16},
    "luke": {"entity_vocab_size": 8},
    "neomme": {"head_dim": 16},
    "qwen2_5_vl_vision": {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
    "qwen3_omni_moe_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config, layers=2):
    """The arguments that make a default configuration tiny, and keep each of its kinds of layer."""
    known = config.to_dict()
    accepted = inspect.signature(type(config).__init__).parameters
    changes = {}
    for name in accepted:
        value = known.get(name)
        if isinstance(part := config.__dict__.get(name), transformers.PreTrainedConfig):
            changes[name] = type(part)(**shrink(part, layers))
        elif name in DEPTHS and isinstance(value, int):
            changes[name] = layers
        elif name in SIZE_OF and (isinstance(value, int) or (value is None and name in REQUIRED)):
            changes[name] = SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and value and value not in range(FIRST_TOKEN):
            changes[name] = 3 + len(changes) % (FIRST_TOKEN - 3)
    if "kv_lora_rank" in changes and "num_key_value_heads" in changes:
        changes["num_key_value_heads"] = SIZE_OF["num_attention_heads"]
    kinds = list(dict.fromkeys(known.get("layer_types") or ()))
    if len(kinds) > 1 and "layer_types" in accepted:
        changes["layer_types"] = [kinds[index % len(kinds)] for index in range(layers)]
    return changes | SPECIAL.get(config.model_type, {})


def tiny_config(model_type, layers=2, **changes):
    cls = transformers.CONFIG_MAPPING[model_type] if isinstance(model_type, str) else model_type
    return cls(**shrink(cls(), layers) | changes)
