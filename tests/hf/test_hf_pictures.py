"""Each distinct picture is encoded once, in one attention call a layer, and the text around it is shared."""

import inspect
import warnings

import pytest
import sweep_pictures
import torch
import transformers
from pictures import ORDER, find_tower, picture_batch, picture_config
from test_hf_auto import labelled
from test_hf_refusals import refused
from tiny import assert_exact, build, count_calls, gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForImageTextToText

import packattn
from packattn.hf.models.families import TOWERS

KINDS = len(set(ORDER))
NAMED = ["qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "paligemma"]


def pair(name, backend="packattn_auto"):
    config = picture_config(name)
    return [build(config, each, AutoModelForImageTextToText) for each in (backend, None)]


def assert_same_step(models, batch):
    """Returns the savings."""
    packattn.savings(models[0], reset=True)
    losses = [model(**batch).loss for model in models]
    assert_exact(*losses)
    assert_exact(*map(gradients, models, losses))
    return packattn.savings(models[0])


@pytest.mark.parametrize("name", sorted(TOWERS))
def test_every_listed_tower(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("This release of transformers lacks it")
    # Two of the pictures differ only in their sizes, and one is a video. Some towers take neither.
    is_mixing = name == "minimax_m3_vl_vision" and transformers.__version__.startswith("5.17.")
    assert sweep_pictures.check_tower(name) in ((0,) if is_mixing else (KINDS, KINDS + 1))


@pytest.mark.parametrize("name", NAMED)
def test_training_and_generation(name):
    assert sweep_pictures.judge(name) == ("shared", "once", "")


@pytest.mark.parametrize(
    ("name", "tokens"),
    # The greeting, each kind of picture with its question, and the answers. Where two pictures differ only in size,
    # Gemma 3's tower sees no difference. In the last two, the greeting is too short to share, or sees the picture.
    [("qwen3_vl", 4 + (8 + 8 + 4 + 4) + 4 * 5 + 20), ("gemma3", 3 * (3 + 16 + 5) + 20), ("paligemma", 3 * 72 + 20)],
)
def test_the_tokens_and_pictures_that_are_computed(name, tokens):
    models = pair(name)
    saved = assert_same_step(models, labelled(picture_batch(models[1])))
    assert (saved.tokens_computed, saved.pictures_given) == (tokens, len(ORDER))
    assert saved.pictures_computed == KINDS - (name != "qwen3_vl")


@pytest.mark.parametrize(("backend", "patches"), [("packattn_auto", 32 + 32 + 16 + 16), ("packattn", 4 * 32 + 3 * 16)])
def test_one_call_a_layer_for_all_pictures_and_windows(backend, patches):
    model, default = pair("qwen2_5_vl", backend)
    batch = picture_batch(default)
    with count_calls("attend") as attention, torch.no_grad():
        features = model.model.get_image_features(batch["pixel_values"], batch["image_grid_thw"]).pooler_output
    assert [call[0].shape[-3] for call in attention.calls] == [patches] * model.config.vision_config.depth
    expected = default.model.get_image_features(batch["pixel_values"], batch["image_grid_thw"]).pooler_output
    assert_exact(torch.cat(features), torch.cat(expected))


def test_videos_beside_pictures():
    models = pair("qwen3_vl")
    batch, config = picture_batch(models[1], order=(2, 2, 3)), models[1].config
    # Each row gains a video of two frames, of which the first two rows have the same.
    frame = torch.tensor([config.vision_start_token_id, *[config.video_token_id] * 4]).expand(3, -1)
    video = {"input_ids": frame, "attention_mask": frame * 0 + 1, "mm_token_type_ids": 2 * (frame != frame[0, 0])}
    batch |= {name: torch.cat([value, value, batch[name]], 1) for name, value in video.items()}
    pixels = torch.randn(2, 32, batch["pixel_values"].shape[1])[[0, 0, 1]].flatten(0, 1)
    saved = assert_same_step(
        models, labelled(batch) | {"pixel_values_videos": pixels, "video_grid_thw": torch.tensor([[2, 4, 4]] * 3)}
    )
    assert (saved.pictures_given, saved.pictures_computed) == (6, 4)


def test_one_changed_pixel_makes_another_picture():
    models = pair("qwen3_vl")
    batch = labelled(picture_batch(models[1], order=(2, 2)))
    batch["pixel_values"][-1, -1] = batch["pixel_values"][-1, -1].nextafter(torch.tensor(9.0))
    assert assert_same_step(models, batch).pictures_computed == 2


@pytest.mark.parametrize(
    ("name", "weight"), [("gemma3", "mm_input_projection_weight"), ("llava_next", "linear_2.weight")]
)
def test_a_projector_of_zeros_still_gets_each_pictures_gradient(name, weight):
    models = pair(name)
    for model in models:
        torch.nn.init.zeros_(model.model.multi_modal_projector.get_parameter(weight))
    assert "equal embeddings" in str(assert_same_step(models, labelled(picture_batch(models[1]))))


def test_a_new_channel_with_zero_weights_gets_each_pictures_gradient():
    models = pair("llava")
    batch = labelled(picture_batch(models[1]))
    batch["pixel_values"][:, 2].normal_()
    for model in models:
        next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d)).weight.data[:, 2] = 0
    assert "equal embeddings" in str(assert_same_step(models, batch))


def test_the_gradient_at_each_copy_of_a_picture_is_right_or_an_error():
    models = pair("gemma3")
    batch, added, returned = labelled(picture_batch(models[1], order=(0, 0, 0))), [], []

    def features(output):
        return output["image_outputs"].pooler_output if "image_outputs" in output else output["image_hidden_states"]

    for model in models:
        delta = torch.zeros(3, 16, 32, requires_grad=True)
        with model.model.multi_modal_projector.register_forward_hook(lambda _, args, out, delta=delta: out + delta):
            added.append(torch.autograd.grad(model(**batch).loss, delta)[0])
        output = model(**batch, output_hidden_states=True)
        returned.append(torch.autograd.grad(output.loss, features(output))[0])
    assert_exact(*added)
    assert_exact(*returned)
    output = models[0](**batch)
    with pytest.raises(RuntimeError, match="not have been used in the graph"):
        torch.autograd.grad(output.loss, features(output))


def test_features_that_are_passed_in_get_their_own_gradients():
    models, results = pair("gemma3"), []
    if "mm_encoder_outputs" not in inspect.signature(models[1].forward).parameters:
        pytest.skip("This release of transformers takes none")
    batch = labelled(picture_batch(models[1], order=(0, 0, 0)))
    with torch.no_grad():
        features = models[1].model.get_image_features(batch.pop("pixel_values"), return_dict=True)
    leaf = features.pooler_output.requires_grad_()
    for model in models:
        results.append(torch.autograd.grad(model(**batch, mm_encoder_outputs={"image": features}).loss, leaf)[0])
    assert_exact(*results)


@pytest.mark.parametrize("form", ["tolist", "numpy"])
def test_sizes_that_are_no_tensor(form):
    models = pair("mistral3")
    batch = picture_batch(models[1])
    inputs = batch["pixel_values"], getattr(batch["image_sizes"], form)()
    assert_exact(*(find_tower(model)(*inputs).last_hidden_state for model in models))


def test_pixels_that_need_gradients_are_not_merged():
    models = pair("qwen3_vl")
    batch = labelled(picture_batch(models[1]))
    pixels = batch["pixel_values"].requires_grad_()
    assert_exact(*(torch.autograd.grad(model(**batch).loss, pixels)[0] for model in models))


@pytest.mark.parametrize("change", ["hook", "dropout"])
def test_a_tower_that_could_tell_gets_every_picture(change):
    model, default = pair("gemma3")
    layer = next(each for each in find_tower(model).modules() if hasattr(each, "q_proj"))
    if change == "hook":
        layer.register_forward_hook(lambda *_: None)
    else:
        layer.train().dropout = 0.5
    model(**picture_batch(default))
    assert packattn.savings(model).pictures_given == 0


def test_checkpointing_adapters_and_autocast():
    peft = pytest.importorskip("peft")
    models = pair("qwen3_vl")
    batch = labelled(picture_batch(models[1]))
    for index, model in enumerate(models):
        model.train().gradient_checkpointing_enable()
        torch.manual_seed(0)
        models[index] = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
    assert assert_same_step(models, batch).pictures_computed == KINDS
    with torch.autocast("cpu"):
        torch.testing.assert_close(*(model(**batch).loss for model in models), rtol=2e-2, atol=0)


def test_second_derivatives_through_a_tower():
    def curvature(model):
        pixels = batch["pixel_values"].clone().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            slope = torch.autograd.grad(model(**batch | {"pixel_values": pixels}).loss, pixels, create_graph=True)[0]
        return torch.autograd.grad(slope.square().sum(), pixels)[0]

    models = pair("qwen2_5_vl")
    batch = labelled(picture_batch(models[1], order=(2, 2)))
    assert_exact(*map(curvature, models))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("fault", ["a picture too few", "a placeholder too few"])
def test_pictures_that_do_not_match_get_the_models_own_error(name, fault):
    models, errors = pair(name), []
    batch = picture_batch(models[1], order=(2, 2, 2))
    if fault == "a picture too few":
        batch["pixel_values"] = batch["pixel_values"][: len(batch["pixel_values"]) * 2 // 3]
    else:
        batch["input_ids"][0, 5] = batch["input_ids"][0, 0]
    for model in models:
        with pytest.raises((ValueError, RuntimeError)) as error:
            model(**batch)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


class LargestMask(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.bool:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("backend", ["packattn_auto", "packattn"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "paligemma"])
def test_no_layer_builds_a_square_mask(name, backend):
    models = pair(name, backend)
    batch = picture_batch(models[1], order=(2, 2))
    text = torch.randint(16, 128, (2, 300))
    more = {"input_ids": text, "attention_mask": text * 0 + 1}
    real = batch["attention_mask"].fill_(1)
    for key in [key for key, value in batch.items() if value.shape == real.shape]:
        batch[key] = torch.cat([batch[key], more.get(key, text * 0 + (name == "paligemma"))], 1)
    if name == "paligemma":
        batch["token_type_ids"] = batch["token_type_ids"].cummax(1).values
    with LargestMask() as largest, torch.no_grad():
        logits = models[0](**batch).logits
    assert largest.size < 300 * 300
    assert_exact(logits, models[1](**batch).logits)


def test_paligemma_with_two_prompts_in_a_row():
    models = pair("paligemma")
    batch = labelled(picture_batch(models[1]))
    batch["token_type_ids"][:, 1] = 1
    assert "one prompt" in str(assert_same_step(models, batch))
    with refused("token_type_ids of 0 must come first"):
        pair("paligemma", "packattn")[0](**batch)


@pytest.mark.cuda
def test_cuda_a_tower_waits_less_often_than_under_sdpa():
    models, waits, results = pair("qwen2_5_vl"), [], []
    batch = picture_batch(models[1])
    inputs = batch["pixel_values"].cuda(), batch["image_grid_thw"].cuda()
    for tower in (find_tower(model).cuda() for model in models):
        tower(*inputs)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                results.append(tower(*inputs).pooler_output)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(each.message) for each in caught))
    assert 0 < waits[0] < waits[1]
    assert_exact(*results)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
@pytest.mark.cuda
def test_cuda_text_with_pictures(name):
    model, default = pair(name)
    batch = labelled(picture_batch(default))
    loss = model.cuda()(**{key: value.cuda() for key, value in batch.items()}).loss
    assert_exact(gradients(model, loss), gradients(default, default(**batch).loss))
    assert not packattn.savings(model).unshared
