"""The sweep's table of vision-language types, and the check of each tower: `packattn_auto` against the default."""

import importlib
import inspect

import tiny
import torch
import transformers
from pictures import ORDER, first_that_runs, picture_batch, picture_config, shrink_tower, tower_inputs
from shrink import tiny_config
from sweep_auto import compare, describe
from transformers.models.auto import modeling_auto

import packattn

TYPES = sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
NO_VIDEOS = ("glm4v_vision", "glm4v_moe_vision", "glm_image_vision", "hunyuan_vl_vision")
if transformers.__version__.startswith("5.17."):  # There it cannot take a video beside pictures.
    NO_VIDEOS += ("kimi_k25_vision",)
MOST_PARAMETERS = 50_000_000


class BareTower:
    """Stands for an auto class, and builds the outermost model of a configuration that takes pixels."""

    @staticmethod
    def from_config(config, **options):
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        classes = [cls for cls in vars(module).values() if inspect.isclass(cls) and "forward" in vars(cls)]
        fitting = [cls for cls in classes if getattr(cls, "config_class", None) is type(config)]
        named = [cls for cls in classes if "Vision" in cls.__name__ and issubclass(cls, transformers.PreTrainedModel)]
        return min(fitting or named, key=lambda cls: len(cls.__name__))._from_config(config, **options)


def tensors(output):
    for name, value in output.items():
        for index, each in enumerate(value if isinstance(value, tuple | list) else [value]):
            yield f"{name}[{index}]", each


def check_tower(model_type):
    """Every output, and the gradients. Returns the pictures that were computed, and the calls of attention."""
    config, order = shrink_tower(tiny_config(model_type)), (*ORDER, 4, 4)
    order = ORDER if model_type in NO_VIDEOS else order
    default, tower = (tiny.build(config, backend, BareTower) for backend in (None, "packattn_auto"))
    with torch.no_grad():
        inputs, expected = first_that_runs(
            tower_inputs(default, order), lambda inputs: default(**inputs, output_hidden_states=True)
        )
        actual = dict(tensors(tower(**inputs, output_hidden_states=True)))
    for name, value in tensors(expected):
        compare(name, actual.pop(name), value)
    assert not actual

    def gradients(model):
        parts = [each.flatten() for _, each in tensors(model(**inputs))]
        return tiny.gradients(model, sum((part * torch.arange(len(part)).sin()).sum() for part in parts))

    packattn.savings(tower, reset=True)
    with torch.enable_grad():
        compare("The gradient", gradients(tower), gradients(default))
    return packattn.savings(tower).pictures_computed


def results(model, batches):
    """All that a script might read, by name. What the default backend cannot give is left out."""
    right, left, prompts = batches
    found = {}

    def attempt(name, compute):
        try:
            found[name] = compute()
        except Exception as failure:
            found[name] = failure

    def trained(batch):
        with torch.enable_grad():
            loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
            return torch.cat([loss[None], tiny.gradients(model, loss)])

    def generated(**options):
        options |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(**prompts, do_sample=False, **options).logits)

    for side, batch in (("right", right), ("left", left)):
        attempt(f"The output with {side} padding", lambda batch=batch: model(**batch).logits)
        attempt(f"The loss or its gradient with {side} padding", lambda batch=batch: trained(batch))
    attempt("Generation", generated)
    attempt("Generation with a static cache", lambda: generated(cache_implementation="static"))
    return found


@torch.no_grad()
def judge(model_type):
    """What became of the text and of the pictures, and any reason."""
    auto = transformers.AutoModelForImageTextToText
    try:
        config = picture_config(model_type)
        with torch.device("meta"):
            assert auto.from_config(config).num_parameters() < MOST_PARAMETERS, "It is too large"
        default = tiny.build(config, None, auto)
        batches = [picture_batch(default, side) for side in ("right", "left")]
        batches.append(picture_batch(default, "left", answers=False))
        expected = results(default, batches)
        if isinstance(failure := expected["The output with right padding"], Exception):
            raise failure
    except Exception as failure:
        return "untested", "untested", describe(failure)[1]
    try:
        model = tiny.build(config, "packattn_auto", auto)
        for name, actual in results(model, batches).items():
            if isinstance(expected[name], Exception):
                continue
            if isinstance(actual, Exception):
                raise actual
            compare(name, actual, expected[name])
        packattn.savings(model, reset=True)
        packattn.ignore_padding(model)
        model(**batches[0], use_cache=False)
    except Exception as failure:
        outcome, reason = describe(failure)
        return outcome, outcome, reason
    saved, real = packattn.savings(model), int(batches[0]["attention_mask"].sum())
    text = "as given" if saved.unpacked else "shared" if saved.tokens_computed < 0.8 * real else "unpadded"
    pictures = "once" if saved.pictures_computed < saved.pictures_given else "as given"
    return text, pictures, "; ".join(saved.unpacked + saved.unshared)
