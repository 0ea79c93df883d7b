"""The trainers of TRL that the benchmark times."""

import os
from typing import Any

import trl

import packattn
from steps.trainer_data import COMPLETIONS, NEW_TOKENS, Text
from steps.trainer_report import AUTO
from steps.trainer_steps import Job, spell


def reward(completion_ids: list[Text], **_: Any) -> list[float | None]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def dpo(job: Job, backend: str) -> Any:
    # A reference with other weights gives a loss that depends on both models.
    policy, reference, config = (
        job.model(backend),
        job.model(backend, seed=1),
        trl.DPOConfig(**job.options(max_length=None)),
    )
    return trl.DPOTrainer(policy, reference, config, train_dataset=job.dataset(), processing_class=job.tokenizer())


def grpo(job: Job, backend: str) -> Any:
    """The completions are drawn beforehand, so that no sampling is timed."""
    drawn = {spell(example["prompt"]): [*example.values()] for step in job.steps for example in step}

    def roll_out(prompts: list[str], trainer: Any) -> dict[str, Any]:
        completions = [drawn[prompt][1 + row % COMPLETIONS] for row, prompt in enumerate(prompts)]
        return {"prompt_ids": [drawn[prompt][0] for prompt in prompts], "completion_ids": completions, "logprobs": None}

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    return grouped(job, backend, trl.GRPOConfig(**job.grpo_options()), rollout_func=roll_out)


def sampled_grpo(job: Job, backend: str) -> Any:
    """No completion ends early."""
    count = max(2, round(NEW_TOKENS * job.args.scale))
    options = job.grpo_options(
        max_completion_length=count, generation_kwargs={"min_new_tokens": count, "use_cache": True}
    )
    return grouped(job, backend, trl.GRPOConfig(**options))


def grouped(job: Job, backend: str, config: Any, **more: Any) -> Any:
    trainer = trl.GRPOTrainer(
        job.model(backend), reward, config, job.dataset(), processing_class=job.tokenizer(), **more
    )
    if backend == AUTO:
        packattn.group_by_prompt(trainer)
    return trainer


def sft(job: Job, backend: str) -> Any:
    config = trl.SFTConfig(**job.options(max_length=None))
    return trl.SFTTrainer(job.model(backend), config, train_dataset=job.dataset(), processing_class=job.tokenizer())
