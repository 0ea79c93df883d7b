"""Train a language model with GRPO, computing each prompt once for all of its completions.

With no arguments it teaches SmolLM2-135M-Instruct to answer a question about a list with the right word and no more.
A step's sequences form one tree: the list, each question about it, and each sampled answer.
"""

import random
import time

import torch
from training import Training, make_parser, parse, positive

import packattn

NAMES = "Ada Ben Cleo Dev Eva Finn Gia Hugo Ines Jon Kira Leo Mia Ned Olga Paul"
CITIES = "Paris Rome Oslo Cairo Lima Tokyo Delhi Berlin Madrid Dublin Vienna Boston Sydney London Athens Moscow"
HOMES = dict(zip(NAMES.split(), CITIES.split(), strict=True))


def make_prompt(run: Training, name: str) -> list[int]:
    facts = " ".join(f"{person} lives in {city}." for person, city in HOMES.items())
    messages = [{"role": "user", "content": f"{facts}\nAnswer in one word. Where does {name} live?"}]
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


def reward(answer: str, city: str) -> float:
    """The share of the answer that is the right city."""
    return len(city) / len(answer) if city in answer else 0.0


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=12, learning_rate=2e-5)
    parser.add_argument("--prompts", type=positive, default=2, help="in a step")
    parser.add_argument("--completions", type=positive, default=8, help="of each prompt")
    parser.add_argument("--length", type=positive, default=12, help="the most tokens in a completion")
    args = parse(parser, arguments)
    if args.completions < 2:
        parser.error("--completions must be at least 2, since each is judged against the others")
    run = Training(parser, args)
    if not run.tokenizer.chat_template:
        parser.error(f"--model {args.model}: it has no chat template")
    torch.manual_seed(0)
    chooser, prompts = random.Random(0), {name: make_prompt(run, name) for name in HOMES}

    # Room for the largest tree gives every step the same shapes.
    shared = next(place for place, ids in enumerate(zip(*prompts.values(), strict=False)) if len(set(ids)) > 1)
    answers = args.prompts * args.completions * args.length
    room = shared + args.prompts * (max(map(len, prompts.values())) - shared) + answers

    for step in range(1, args.steps + 1):
        names = chooser.choices(list(HOMES), k=args.prompts)
        drawn = [(name, ids) for name in names for ids in sample(run, prompts[name], args.completions, args.length)]
        texts = [run.tokenizer.decode(ids, skip_special_tokens=True) for _, ids in drawn]
        rewards = torch.tensor([reward(text, HOMES[name]) for text, (name, _) in zip(texts, drawn, strict=True)])
        groups = rewards.view(args.prompts, args.completions)
        advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()

        start = time.perf_counter()
        sequences = [prompts[name] + ids for name, ids in drawn]
        lengths = [len(prompts[name]) for name, _ in drawn]
        pack = packattn.pack_prefixes(sequences, room, prompt_lengths=lengths, logits_length=answers).to(args.device)
        logits = run.forward(**pack.inputs, logits_to_keep=pack.logits_to_keep).logits
        means = torch.stack([each.mean() for each in pack.log_probs(logits)])
        # Each sample is used once, so its probability ratio is 1 and is never clipped.
        run.update(-(advantages.to(args.device) * means).mean())
        print(
            f"step {step:3}  reward {rewards.mean():.2f}  {sum(map(len, sequences))} tokens as {pack.cu_seqlens[-1]}  "
            f"{time.perf_counter() - start:.2f} s  {names[0]}: {texts[0]!r}",
            flush=True,
        )
    run.finish()


if __name__ == "__main__":
    main()
