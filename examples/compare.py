"""Train the same few steps under SDPA and under packattn_auto, and compare their losses, times and tokens.

The loop is an ordinary one on padded batches. Each row asks, after one system prompt, what a function of Python's
standard library does, and the answer is its docstring.
"""

import argparse
import inspect
import logging
import random
import shutil
import statistics
import textwrap
import time
from typing import Any

import torch
from training import load, make_parser, parse, positive

import packattn

Batch = dict[str, torch.Tensor]

SYSTEM = "You are a reference manual for Python. Say what the function does, in the words of its own documentation.\n"
LONGEST = 256


def make_batches(tokenizer: Any, args: argparse.Namespace) -> list[Batch]:
    modules = inspect, logging, random, shutil, statistics, textwrap
    functions = [each for module in modules for _, each in inspect.getmembers(module, inspect.isfunction)]
    texts = [f"{SYSTEM}What does {each.__name__} do?\n{inspect.getdoc(each)}" for each in functions if each.__doc__]
    tokenizer.pad_token, generator, batches = tokenizer.pad_token or tokenizer.eos_token, random.Random(0), []
    for _ in range(args.steps):
        rows = generator.choices(texts, k=args.rows)
        batch = tokenizer(rows, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt").to(args.device)
        batches.append({**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)})
    return batches


class Run:
    def __init__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, backend: str) -> None:
        self.tokenizer, self.model = load(parser, args, backend)
        self.optimizer = torch.optim.AdamW(self.model.train().parameters(), args.learning_rate, fused=True)
        self.seconds: list[float] = []

    def step(self, batch: Batch) -> str:
        start = time.perf_counter()
        loss = self.model(**batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        value = loss.item()  # On a GPU this waits for the step.
        self.seconds.append(time.perf_counter() - start)
        return f"loss {value:.4f} in {self.seconds[-1]:5.2f} s"


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=3, learning_rate=5e-5, compiles=False)
    parser.add_argument("--rows", type=positive, default=8, help="in a batch")
    args = parse(parser, arguments)
    plain, packed = (Run(parser, args, backend) for backend in ("sdpa", "packattn_auto"))
    batches = make_batches(plain.tokenizer, args)
    print(f"{'Step':6}{'sdpa':26}packattn_auto")
    for number, batch in enumerate(batches, 1):
        print(f"{number:<6}{plain.step(batch):26}{packed.step(batch)}", flush=True)
    # A first step also allocates the optimizer's state, and on a GPU compiles kernels.
    timed, which = (slice(1, None), "after the first step") if args.steps > 1 else (slice(None), "in one step")
    ratio = sum(plain.seconds[timed]) / sum(packed.seconds[timed])
    print(f"Speed-up on the {args.device}, {which}: {ratio:.2f}x\n{packattn.savings(packed.model)}")


if __name__ == "__main__":
    main()
