"""The sweep's "Auto" column: `packattn_auto` against the model's default backend, on the same padded batches."""

import importlib
import inspect

import tiny
import torch
import transformers
from shrink import tiny_config
from transformers.models.auto import modeling_auto

import packattn
from packattn.hf.models import families
from packattn.hf.models.layers import NOISE
from packattn.hf.models.profile import is_backbone

# What `packattn_auto` did, where its results were exact.
SAVINGS = ("as given", "unpadded", "shared")
LANGUAGE_MODELS = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
SEQUENCES = tiny.random_tree()
BATCHES = tiny.padded(SEQUENCES), tiny.padded(SEQUENCES, "left"), tiny.with_holes(SEQUENCES)


class Wrong(Exception):
    pass


def describe(failure):
    text = " ".join(str(failure).split())
    if isinstance(failure, Wrong):
        return "wrong", text
    return ("refused", text) if text.startswith("packattn: ") else ("crashed", f"{type(failure).__name__}: {text}")


def held(output):
    """Every tensor in the layers of an output's cache."""
    cache = next((each for each in output.values() if isinstance(each, transformers.Cache)), None)
    values = [value for layer in getattr(cache, "layers", ()) for _, value in sorted(vars(layer).items())]
    parts = [part for value in values for part in (value.values() if isinstance(value, dict) else [value])]
    return [part for part in parts if isinstance(part, torch.Tensor) and part.any()]


def compare(what, actual, expected):
    if isinstance(expected, list):
        if [each.shape for each in actual] != [each.shape for each in expected]:
            raise Wrong(f"{what} has other shapes")
        for pair in zip(actual, expected, strict=True):
            compare(what, *pair)
        return
    # Some models have no finite result at a masked token, under any backend.
    finite = expected.isfinite()
    if not (error := tiny.relative_error(actual[finite], expected[finite])) < tiny.EXACT:
        raise Wrong(f"{what} differs by {error:.1e}")


def results(model, batch, has_labels):
    """All that a script might read, by name. What the default backend cannot give is left out."""
    real, found = batch["attention_mask"] == 1, {}

    def attempt(name, compute):
        try:
            found[name] = compute()
        except Exception as failure:
            found[name] = failure

    def continued():
        output = model(**batch)
        cache = output.get("cache", output.get("past_key_values", output.get("cache_params")))
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
        return model(input_ids=batch["input_ids"][:, :1], attention_mask=mask, **{name: cache})[0]

    def trained():
        with torch.enable_grad():
            labels = {"labels": batch["input_ids"].masked_fill(~real, -100)} if has_labels else {}
            output = model(**batch, **labels)
            loss = output.loss if has_labels else output[0][real].sin().sum() + output.get("pooler_output", real).sum()
            return torch.cat([loss[None], tiny.gradients(model, loss)])

    def hidden_states():
        return torch.cat(
            [each[..., real, :].flatten() for each in model(**batch, output_hidden_states=True).hidden_states]
        )

    def generated(**options):
        """The tokens, each step's logits, and what the cache holds at the end."""
        prompts = {name: value[[0, 2, 0, 1, 3, 2]] for name, value in batch.items()}
        torch.manual_seed(0)
        options |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**prompts, **options)
        return [output.sequences, *output.logits, *held(output)]

    attempt("The output at every token", lambda: model(**batch)[0])
    attempt("The loss or its gradient", trained)
    if hasattr(type(model), "packattn_wraps"):
        packattn.ignore_padding(model)
    attempt("The output without padding", lambda: model(**batch, use_cache=False)[0][real])
    attempt("A hidden state", hidden_states)
    attempt("The step after the default cache", continued)
    if model.can_generate() and not real[:, 0].all():
        attempt("Greedy generation", lambda: generated(do_sample=False))
        attempt("Sampling", lambda: generated(do_sample=True, num_return_sequences=2))
        attempt("Generation with a static cache", lambda: generated(do_sample=False, cache_implementation="static"))
    return found


def check_noise(build):
    """With each rate of its configuration in turn, twin rows must not share a draw that they would not have shared."""
    settings = build(None).config.get_text_config().to_dict()
    quiet = {name: 0.0 for name, value in settings.items() if NOISE.search(name) and type(value) is float}

    def parts_twins(backend, name):
        model = build(backend, quiet | {name: 0.4}).train()
        return model(**tiny.padded([SEQUENCES[0]] * 2))[0].diff(dim=0).abs().max() > 1e-5

    for name in quiet:
        try:
            is_noisy = "layer" not in name and parts_twins(None, name)
        except ValueError:  # DiffLlama refuses dropout.
            continue
        if is_noisy and not parts_twins("packattn_auto", name):
            raise Wrong(f"Equal rows share the noise of {name}")


def judge(build, has_labels):
    """`build(backend, changes to its text configuration)` makes the model."""
    try:
        default = build(None)
        expected = [results(default, batch, has_labels) for batch in BATCHES]
        if isinstance(failure := expected[0]["The output at every token"], Exception):
            raise failure
    except Exception as failure:
        return "untested", describe(failure)[1]
    try:
        for batch, right in zip(BATCHES, expected, strict=True):
            for name, actual in results(build("packattn_auto"), batch, has_labels).items():
                if isinstance(right[name], Exception):
                    continue
                if isinstance(actual, Exception):
                    raise actual
                compare(name, actual, right[name])
        model = build("packattn_auto")
        packattn.ignore_padding(model)
        model(**BATCHES[0], use_cache=False)
        saved = packattn.savings(model)
        if not saved.unpacked and not saved.unshared:
            check_noise(build)
    except Exception as failure:
        return describe(failure)
    return SAVINGS[0 if saved.unpacked else 1 if saved.unshared else 2], "; ".join(saved.unpacked + saved.unshared)


def builder(config, auto):
    def build(backend, changes=None):
        changed = type(config).from_dict(config.to_dict()) if changes else config
        changed.get_text_config().update(changes or {})
        return tiny.build(changed, backend, auto)

    return build


def judge_auto(config, auto):
    return judge(builder(config, auto), has_labels=True)


class Bare:
    """Stands for an auto class, and builds the backbone of a configuration that may have none."""

    @staticmethod
    def from_config(config, **options):
        module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
        for cls in vars(module).values():
            is_model = inspect.isclass(cls) and issubclass(cls, transformers.PreTrainedModel)
            if is_model and cls.config_class is type(config) and "forward" in vars(cls):
                with torch.device("meta"):
                    fits = "input_ids" in inspect.signature(cls.forward).parameters and is_backbone(
                        probe := cls(config)
                    )
                if fits and probe.num_parameters() < 50_000_000:
                    return cls._from_config(config, **options)
        raise LookupError("It has no small backbone")


def judge_backbone(model_type):
    try:
        config = tiny_config(model_type)
    except Exception as failure:
        return "untested", describe(failure)[1]
    return judge(builder(config, Bare), has_labels=False)


def other_backbones():
    """The listed types that are no language model by themselves, such as those within models that take pictures."""
    return sorted(name for name in families.PACKED - LANGUAGE_MODELS if name in transformers.CONFIG_MAPPING)


def try_every_type():
    families.PACKED = frozenset(transformers.CONFIG_MAPPING.keys())
