"""Every method of the installed PEFT gives under `packattn_auto` what it gives under SDPA."""

import pytest
import torch
from test_hf_auto import SEQUENCES, TWINS, computed, labelled, pair
from test_hf_scripts import GIVEN, LEFT, RIGHT, assert_same_steps

import packattn

peft = pytest.importorskip("peft")

PROMPT = {"num_virtual_tokens": 3}
SETTINGS = {
    "ADALORA": {"total_step": 9},
    "ADAMSS": {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [20, 21], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "FOURIERFT": {"n_frequency": 20},
    "GRALORA": {"r": 4},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 4},
    "MULTITASK_PROMPT_TUNING": PROMPT | {"num_tasks": 2},
    "OFT": {"oft_block_size": 4},
    "POLY": {"n_tasks": 2},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "PSOFT": {"r": 4},
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": SEQUENCES[0].unique().tolist(), "target_modules": ["embed_tokens"]},
    "VBLORA": {"vector_length": 4},
    "WAVEFT": {"n_frequency": 20},
}
VARIANTS = {
    "DoRA": {"use_dora": True},
    "LoRA on the embeddings": {"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]},
    "activated LoRA": {"alora_invocation_tokens": [int(SEQUENCES[0][3])]},
    "VeLoRA": {"velora_config": {}},
}
BY_ROW = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA", "activated LoRA", "VeLoRA")


def configure(method, folder):
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method] if method not in VARIANTS else peft.LoraConfig
    settings = {"target_modules": ["q_proj", "up_proj"]} if "target_modules" in cls.__dataclass_fields__ else {}
    if method == "XLORA":
        for name in "01":
            adapt(pair("llama")[1], "LORA", folder).save_pretrained(folder / name)
        settings = {"hidden_size": 32, "xlora_dropout_p": 0.0, "adapters": {name: str(folder / name) for name in "01"}}
    return cls(task_type="CAUSAL_LM", **settings | SETTINGS.get(method, VARIANTS.get(method, {})))


def adapt(model, method, folder):
    config = configure(method, folder)
    torch.manual_seed(0)
    model.config.use_cache = method != "XLORA"
    model = peft.get_peft_model(model, config)
    # Most adapters start as the identity.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    return model


@pytest.mark.parametrize("method", [*(each.value for each in peft.PeftType), *VARIANTS])
def test_each_method_on_both_padding_sides(method, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.tuners.boft.layer.get_fbd_cuda", lambda: None)  # It would build a CUDA extension.
    # PVeRA draws noise in training, and Poly's router does.
    models = [adapt(model, method, tmp_path).train(method not in ("PVERA", "POLY")) for model in pair("llama")]
    extra = {"task_ids": torch.arange(7) % 2} if method in ("POLY", "MULTITASK_PROMPT_TUNING") else {}

    def loss(model, batch):
        torch.manual_seed(0)
        return model(**labelled(batch), **extra).loss

    for batch in (LEFT, RIGHT):
        tokens = assert_same_steps(models, lambda model, batch=batch: loss(model, batch), 2)
    if not models[0].active_peft_config.is_prompt_learning:
        assert (tokens >= GIVEN) == (method in BY_ROW), packattn.savings(models[0])


def test_pvera_draws_for_each_row(tmp_path):
    model = adapt(pair("llama")[0], "PVERA", tmp_path).train()
    logits = model(**labelled(TWINS)).logits
    assert not logits[0].equal(logits[1]) and computed(model) == 28


def test_evas_initialisation_reads_the_padded_rows():
    found = []
    for model in pair("llama"):
        config = peft.LoraConfig(
            r=2, target_modules=["up_proj"], init_lora_weights="eva", eva_config=peft.EvaConfig(rho=1.0)
        )
        model = peft.get_peft_model(model, config)
        torch.manual_seed(0)
        peft.initialize_lora_eva_weights(model, [RIGHT, LEFT], show_progress_bar=False)
        found.append(model.get_base_model().model.layers[1].mlp.up_proj.lora_A["default"].weight)
    torch.testing.assert_close(*found)
