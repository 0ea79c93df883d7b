"""Train a language model with GRPO, computing each prompt once for all of its completions.

With no arguments it teaches SmolLM2-135M-Instruct to name the capitals of 15 countries, in one word.
A step's sequences form one tree: the instructions, each question under them, and each sampled answer.
"""

import random
import time

import torch
from training import Training, make_parser, parse, positive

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


def make_prompt(run: Training, country: str) -> list[int]:
    messages = [*INSTRUCTIONS, {"role": "user", "content": f"What is the capital of {country}?"}]
    return run.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def sample(run: Training, prompt: list[int], count: int, length: int) -> list[list[int]]:
    """Completions of at most `length` tokens, each with its end token if it has one."""
    model, end = run.model.eval(), run.tokenizer.eos_token_id
    ids = torch.tensor([prompt], device=model.device)
    with run.autocast:
        cache = model.base_model(ids[:, :-1], use_cache=True).past_key_values
        cache.batch_repeat_interleave(count)
        ids = ids.expand(count, -1)
        # The gradient is right only for samples from the model's own distribution.
        plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        ends = {"max_new_tokens": length, "eos_token_id": end, "pad_token_id": end}
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **plain, **ends)
    return [row[: row.index(end) + 1] if end in row else row for row in rows[:, len(prompt) :].tolist()]


def reward(run: Training, country: str, completion: list[int]) -> float:
    """The share of the answer that is the right city."""
    answer, city = run.tokenizer.decode(completion, skip_special_tokens=True).strip(), CAPITALS[country]
    return len(city) / len(answer) if city in answer else 0.0


def roll_out(run: Training, prompts: dict[str, list[int]]) -> tuple[list[list[int]], torch.Tensor]:
    """Each prompt with each of its completions, and their `[prompts, completions]` rewards."""
    groups = {country: sample(run, ids, run.args.completions, run.args.length) for country, ids in prompts.items()}
    rewards = [[reward(run, country, ids) for ids in group] for country, group in groups.items()]
    return [prompts[country] + ids for country, group in groups.items() for ids in group], torch.tensor(rewards)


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
    run = Training(parser, args)
    if not run.tokenizer.chat_template:
        parser.error(f"--model {args.model}: it has no chat template")
    torch.manual_seed(0)
    chooser, prompts = random.Random(0), {country: make_prompt(run, country) for country in CAPITALS}
    before = roll_out(run, prompts)[1].mean()

    # Room for the largest tree gives every step the same shapes.
    shared = next(place for place, ids in enumerate(zip(*prompts.values(), strict=False)) if len(set(ids)) > 1)
    answers = args.prompts * args.completions * args.length
    room = shared + args.prompts * (max(map(len, prompts.values())) - shared) + answers

    for step in range(1, args.steps + 1):
        chosen = dict(chooser.sample(list(prompts.items()), args.prompts))
        sequences, rewards = roll_out(run, chosen)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()

        start = time.perf_counter()
        lengths = [len(prompt) for prompt in chosen.values() for _ in range(args.completions)]
        pack = packattn.pack_prefixes(sequences, room, prompt_lengths=lengths, logits_length=answers).to(args.device)
        logits = run.forward(**pack.inputs, logits_to_keep=pack.logits_to_keep).logits
        means = torch.stack([each.mean() for each in pack.log_probs(logits)])
        # Each sample is used once, so its probability ratio is 1 and is never clipped.
        run.update(-(advantages.to(args.device) * means).mean())
        tokens = f"{sum(map(len, sequences))} tokens as {pack.cu_seqlens[-1]}"
        print(f"step {step:3}  reward {rewards.mean():.2f}  {tokens}  {time.perf_counter() - start:.2f} s", flush=True)

    print(f"Mean reward on all countries: {before:.2f} before, {roll_out(run, prompts)[1].mean():.2f} after")
    run.finish()


if __name__ == "__main__":
    main()
