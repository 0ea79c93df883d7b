"""TRL's trainers on a small random Qwen3-VL, with one picture to each prompt."""

import os
from typing import Any

import datasets
import numpy
import torch
import torchvision  # noqa: F401  (the processor needs it)
import transformers
import trl
from PIL import Image

import packattn
from cases.workloads import LAYERS
from steps.trainer_data import COMPLETIONS, Example
from steps.trainer_report import AUTO
from steps.trainer_steps import Job, spell
from steps.trl_steps import reward

MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else ' <|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}"
)
# A picture of 512 x 512 pixels has 1,024 patches, and becomes 256 tokens.
SIDE, TOKEN_SIDE = 512, 32
TEXT = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
TOWER = {"hidden_size": 256, "intermediate_size": 1024, "num_heads": 4}
# At full depth.
TEXT_LAYERS, TOWER_LAYERS = 12, 9


def processor(job: Job) -> Any:
    tokenizer = job.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(MARKS)})
    options = {"patch_size": 16, "merge_size": 2, "do_resize": False}
    parts = transformers.Qwen2VLImageProcessor(**options), tokenizer, transformers.Qwen3VLVideoProcessor(**options)
    return transformers.Qwen3VLProcessor(*parts, chat_template=TEMPLATE)


def model(job: Job, backend: str, seed: int = 0) -> Any:
    torch.manual_seed(seed)
    layers, depth = (max(1, each * job.layers // LAYERS) for each in (TEXT_LAYERS, TOWER_LAYERS))
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    text = {"num_hidden_layers": layers, "vocab_size": job.vocabulary + len(MARKS), "head_dim": 64}
    # Three of the tower's layers enter the text model's first three.
    tower = {"depth": depth, "out_hidden_size": TEXT["hidden_size"], "deepstack_visual_indexes": [*range(1, depth, 3)]}
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    marks: dict[str, Any] = {name: job.vocabulary + index for index, name in enumerate(names)}
    parts: dict[str, Any] = {"text_config": TEXT | text | {"rope_parameters": rope}, "vision_config": TOWER | tower}
    config = transformers.Qwen3VLConfig(**marks | parts)
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=backend)


def dataset(job: Job, columns: tuple[str, ...]) -> Any:
    random, rows = numpy.random.default_rng(job.args.seed), []
    for scale, step in zip(job.scales, job.steps, strict=True):
        side = TOKEN_SIDE * max(1, round(SIDE * scale**0.5 / TOKEN_SIDE))
        for example in step:
            picture = Image.fromarray(random.integers(0, 256, (side, side, 3), dtype=numpy.uint8))
            rows.append({name: turn(name, example) for name in columns} | {"image": picture})
    return datasets.Dataset.from_list(rows)


def turn(name: str, example: Example) -> list[dict[str, str]]:
    return [{"role": "user" if name == "prompt" else "assistant", "content": spell(example[name])}]


def dpo(job: Job, backend: str) -> Any:
    pairs, config = dataset(job, ("prompt", "chosen", "rejected")), trl.DPOConfig(**job.options(max_length=None))
    models = model(job, backend), model(job, backend, seed=1)
    return trl.DPOTrainer(*models, config, train_dataset=pairs, processing_class=processor(job))


def grpo(job: Job, backend: str) -> Any:
    """The completions are drawn beforehand, so that no sampling is timed."""
    drawn = {spell(example["prompt"]): [*example.values()] for step in job.steps for example in step}
    encode = processor(job)

    def roll_out(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        texts = [prompt[0]["content"][-1]["text"] for prompt in prompts]
        completions = [drawn[text][1 + row % COMPLETIONS] for row, text in enumerate(texts)]
        ids = [encode.apply_chat_template(each, tokenize=True)[0] for each in prompts[::COMPLETIONS]]
        return {
            "prompt_ids": [each for each in ids for _ in range(COMPLETIONS)],
            "completion_ids": completions,
            "logprobs": None,
        }

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    config = trl.GRPOConfig(**job.grpo_options())
    trainer = trl.GRPOTrainer(
        model(job, backend), reward, config, dataset(job, ("prompt",)), processing_class=encode, rollout_func=roll_out
    )
    if backend == AUTO:
        packattn.group_by_prompt(trainer)
    return trainer
