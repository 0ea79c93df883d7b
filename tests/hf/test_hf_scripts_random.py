"""Whole scripts, drawn at random, take under `packattn_auto` the three steps that they take under SDPA.

A step may raise instead, before its optimizer could, and only if its loss reads padding that was dropped.
`PACKATTN_DRAWS=5000 pytest tests/hf/test_hf_scripts_random.py` runs it for longer.
"""

import copy
import functools
import random
from types import SimpleNamespace

import pytest
import torch
from shrink import tiny_config
from test_hf_auto import Shift
from test_hf_random import DRAWS
from test_hf_scripts import steer
from tiny import EXACT, build, padded, random_documents, relative_error
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import packattn

FAMILIES = {
    "llama": {},
    "mistral": {},
    "gpt2": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "lfm2": {},
    "bert": dict.fromkeys(("attention_probs_dropout_prob", "hidden_dropout_prob"), 0.0),
}
# Whether each reads the padding on the right.
LOSSES = {
    "the model's": False,
    "the model's, on padded labels": True,
    "its own": False,
    "its own, on padded labels": True,
}
EXTRAS = {None: False, "z-loss": True, "masked z-loss": False, "hidden states": True, "late z-loss": True}


@packattn.tokenwise
class Gate(torch.nn.Module):
    def forward(self, hidden):
        return hidden * hidden.sigmoid()


def draw_script(draw):
    return SimpleNamespace(
        family=draw.choice(list(FAMILIES)),
        side=draw.choice(["left", "right", "both"]),
        holes=draw.random() < 0.25,
        loss=draw.choice([*LOSSES, "the model's", "its own"]),
        extra=draw.choice([*EXTRAS, None, None, None]),
        hook=draw.choice([None, None, None, None, "steer", "vouched", "backbone"]),
        layer=draw.choice([None, None, None, None, Shift, Gate]),
        adapter=draw.choice([None, None, None, "LoraConfig", "LilyConfig"]),
        dtype=draw.choice(["float32", "float32", "float64", "autocast"]),
        checkpointing=draw.random() < 0.2,
        evaluation=draw.choice([torch.enable_grad, torch.no_grad, torch.inference_mode]),
        use_cache=draw.choice([{}, {"use_cache": False}]),
    )


@functools.cache
def original(family, backend):
    auto = AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM
    return build(tiny_config(family, **FAMILIES[family]), backend, auto)


def make_model(script, backend):
    model = copy.deepcopy(original(script.family, backend)).train()
    name, norm = next(each for each in model.base_model.named_modules() if "Norm" in type(each[1]).__name__)
    if script.hook == "steer":
        norm.register_forward_hook(steer)
    elif script.hook == "vouched":
        norm.register_forward_hook(packattn.tokenwise(lambda *call: call[2].tanh()))
    elif script.hook == "backbone":
        model.base_model.register_forward_hook(
            lambda *call: call[2].__setitem__("last_hidden_state", call[2][0].flip(0))
        )
    if script.layer:
        model.base_model.set_submodule(name, torch.nn.Sequential(norm, script.layer()))
    if script.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    peft = pytest.importorskip("peft")
    if script.adapter and script.family in ("llama", "mistral"):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, getattr(peft, script.adapter)(r=4, target_modules=["v_proj", "up_proj"]))
    return model.double() if script.dtype == "float64" else model


def draw_batch(script, draw):
    lengths = [draw.randint(2, 9) for _ in range(7)]
    parts = random_documents(lengths, draw.randrange(2**31))
    prompts = [draw.choice(parts[:2]) for _ in range(draw.randint(1, 5))]
    answers = [draw.choice(parts[2:]) for _ in prompts]
    if script.side == "both":
        halves = padded(prompts, "left"), padded(answers)
        batch = {name: torch.cat([half[name] for half in halves], 1) for name in halves[0]}
    else:
        batch = padded(list(map(torch.cat, zip(prompts, answers, strict=True))), script.side)
    if script.holes:
        batch["attention_mask"][:, draw.randrange(1, batch["input_ids"].shape[1] - 1)] = 0
    return batch


def compute_loss(script, model, batch, step):
    real, given = batch["attention_mask"] == 1, batch | script.use_cache
    labels = batch["input_ids"] if LOSSES[script.loss] else batch["input_ids"].masked_fill(~real, -100)
    given |= {"labels": labels} if script.loss.startswith("the model's") else {}
    with torch.autocast("cpu", torch.bfloat16, enabled=script.dtype == "autocast"):
        output = model(**given, output_hidden_states=script.extra == "hidden states")
    logits = output.logits.float()
    predicted = (logits.mT, labels) if script.family == "bert" else (logits[:, :-1].mT, labels[:, 1:])
    loss = output.loss if "labels" in given else cross_entropy(*predicted, label_smoothing=0.1)
    if script.extra == "hidden states":
        return loss + output.hidden_states[1].sin().mean()
    if script.extra is None or (script.extra == "late z-loss" and step < 2):
        return loss
    return loss + 0.1 * logits.logsumexp(2)[real if script.extra == "masked z-loss" else ...].square().mean()


def run(script, backend, batches):
    """Each step's loss and gradients, and then the loss in evaluation."""
    model = make_model(script, backend)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(parameters, 0.02)
    for step, batch in enumerate(batches):
        loss = compute_loss(script, model, batch, step)
        loss.backward()
        yield torch.cat([loss[None], *(each.grad.flatten() for each in parameters if each.grad is not None)])
        optimizer.step()
        optimizer.zero_grad()
    # Without a backward nothing can tell of a loss that starts to read the padding only now.
    if not EXTRAS[script.extra] and not LOSSES[script.loss]:
        with script.evaluation():
            loss = compute_loss(script, model.eval(), batches[0], 0)[None]
        yield loss


def check(seed):
    draw = random.Random(seed)
    script = draw_script(draw)
    batches = [draw_batch(script, draw) for _ in range(3)]
    expected = list(run(script, "sdpa", batches))
    limits = [EXACT] * len(expected)
    if script.dtype == "autocast":
        exact = run(SimpleNamespace(**vars(script) | {"dtype": "float32"}), "sdpa", batches)
        rounded, expected = expected, list(exact)
        limits = [max(3 * max(map(relative_error, rounded, expected)), 2**-7)] * len(expected)
    try:
        for actual, right, limit in zip(run(script, "packattn_auto", batches), expected, limits, strict=True):
            assert relative_error(actual, right) < limit
    except ValueError as error:
        assert str(error).startswith("packattn: this loss reads")
        # A hook that trades the rows' results makes even a masked loss read padding.
        assert EXTRAS[script.extra] or script.loss == "its own, on padded labels" or script.hook == "backbone"


@pytest.mark.parametrize("part", range(4))
def test_random_scripts(part):
    for seed in range(part, DRAWS, 4):
        try:
            check(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {draw_script(random.Random(seed))}") from error
