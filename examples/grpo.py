"""Train a language model with TRL's GRPOTrainer, computing each prompt once for all of its completions.

With no arguments it teaches SmolLM2-135M-Instruct to name the capitals of 15 countries, in one word.
Three lines are packattn's: the name of the backend, `group_by_prompt` and `compile`.
"""

import tempfile
from typing import Any

from datasets import Dataset
from training import load, make_parser, parse, positive
from trl import GRPOConfig, GRPOTrainer

import packattn

INSTRUCTIONS = [
    {"role": "system", "content": "You are the contestant in a geography quiz. Answer with the city alone."},
    {"role": "user", "content": "What is the capital of Sweden?"},
    {"role": "assistant", "content": "Stockholm"},
    {"role": "user", "content": "What is the capital of Kenya?"},
    {"role": "assistant", "content": "Nairobi"},
]
COUNTRIES = "France Italy Norway Egypt Peru Japan Germany Spain Ireland Austria England Greece Russia Portugal Poland"
CITIES = "Paris Rome Oslo Cairo Lima Tokyo Berlin Madrid Dublin Vienna London Athens Moscow Lisbon Warsaw"
CAPITALS = dict(zip(COUNTRIES.split(), CITIES.split(), strict=True))


def make_dataset() -> Dataset:
    questions = [{"role": "user", "content": f"What is the capital of {country}?"} for country in CAPITALS]
    return Dataset.from_dict({"prompt": [[*INSTRUCTIONS, each] for each in questions], "city": [*CAPITALS.values()]})


def reward(completions: list[Any], city: list[str], **_: Any) -> list[float | None]:
    """The share of each answer that is the right city."""
    answers = [completion[0]["content"].strip() for completion in completions]
    return [len(right) / len(answer) if right in answer else 0.0 for right, answer in zip(city, answers, strict=True)]


def mean_reward(trainer: Any) -> float:
    trainer.evaluate()
    return trainer.state.log_history[-1]["eval_reward"]


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=10, learning_rate=2e-5)
    parser.add_argument("--prompts", type=positive, default=2, help="in a step")
    parser.add_argument("--completions", type=positive, default=8, help="of each prompt")
    parser.add_argument("--length", type=positive, default=8, help="the most tokens in a completion")
    args = parse(parser, arguments)
    if args.prompts > len(CAPITALS):
        parser.error(f"--prompts must be at most {len(CAPITALS)}")
    if args.completions < 2:
        parser.error("--completions must be at least 2, since each is judged against the others")
    tokenizer, model = load(parser, args, "packattn_auto")
    if not tokenizer.chat_template:
        parser.error(f"--model {args.model}: it has no chat template")

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            lr_scheduler_type="constant",
            num_generations=args.completions,
            num_generations_eval=2,
            max_completion_length=args.length,
            per_device_train_batch_size=args.completions,
            gradient_accumulation_steps=args.prompts,
            gradient_checkpointing=False,
            use_cpu=args.device == "cpu",
            bf16=args.device == "cuda",
            logging_steps=5,
            save_strategy="no",
        )
        dataset = make_dataset()
        trainer = GRPOTrainer(model, reward, config, dataset, dataset, processing_class=tokenizer)
        packattn.group_by_prompt(trainer)
        packattn.compile(model, backend=args.backend)
        before = mean_reward(trainer)
        trainer.train()
        after = mean_reward(trainer)

    saved = packattn.savings(model)
    print(f"Mean reward on all countries: {before:.2f} before, {after:.2f} after")
    print(f"With its sampling, the model was given {saved.tokens_given} tokens and computed {saved.tokens_computed}")
    if args.save:
        trainer.save_model(str(args.save))


if __name__ == "__main__":
    main()
