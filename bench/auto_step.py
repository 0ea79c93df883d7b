"""Time a training step on padded batches under packattn_auto and SDPA. It needs transformers, but no TRL or datasets.

The model has SmolLM2-135M's shape, random weights and a vocabulary of 8,192. The rows are those of the trainers'
benchmark, and the loss is on every next token.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import packattn
import report
from cases.workloads import LAYERS, SMOLLM2
from run import positive
from runner.timing import wall_time
from steps.trainer_data import Draw, rows_of
from steps.trainer_report import AUTO
from steps.trainers import STEPS, TARGET_VOCABULARY, TOLERANCES, disagreement

CASES = ("sft", "dpo", "grpo")
BACKENDS = (AUTO, "sdpa")


def make_batch(case: str, batches: int, step: int, args: argparse.Namespace) -> dict[str, Tensor]:
    """So many of a trainer's micro-batches as one, padded on the right."""
    draws = (Draw(f"{step} {index}", TARGET_VOCABULARY, args.scale) for index in range(batches))
    rows = [torch.tensor(row) for draw in draws for row in rows_of(getattr(draw, STEPS[case].data)())]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100).to(args.device)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


class Learner:
    def __init__(self, backend: str, args: argparse.Namespace) -> None:
        from transformers import AutoModelForCausalLM, LlamaConfig

        torch.manual_seed(0)
        sizes: dict[str, Any] = {"num_hidden_layers": args.layers, "vocab_size": TARGET_VOCABULARY, "use_cache": False}
        config = LlamaConfig(**SMOLLM2 | sizes)
        self.model = AutoModelForCausalLM.from_config(config, attn_implementation=backend).to(args.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)
        self.autocast = partial(torch.autocast, args.device, torch.bfloat16, enabled=args.dtype == "bfloat16")

    def step(self, batch: dict[str, Tensor]) -> dict[str, float]:
        with self.autocast():
            loss = self.model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.item(), "gradient_norm": norm.item()}


def measure_all(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The backends take turns at each step. The first step of a case warms them up, and every step is checked."""
    learners = {backend: Learner(backend, args) for backend in BACKENDS}
    for batches in args.batches:
        for case in args.cases:
            seconds: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
            tokens = []
            for step in range(1 + args.rounds):
                batch, figures = make_batch(case, batches, step, args), {}
                for backend in BACKENDS[:: -1 if step % 2 else 1]:
                    figures[backend], taken = wall_time(args.device, partial(learners[backend].step, batch))
                    seconds[backend].append(taken)
                if reason := disagreement(figures["sdpa"], figures[AUTO], TOLERANCES[args.dtype]):
                    raise SystemExit(f"{case}: sdpa {reason}")
                tokens.append(packattn.savings(learners[AUTO].model))
            yield {
                "case": case,
                "batches": batches,
                "tokens_given": (tokens[-1].tokens_given - tokens[0].tokens_given) // args.rounds,
                "tokens_computed": (tokens[-1].tokens_computed - tokens[0].tokens_computed) // args.rounds,
                "seconds": {backend: each[1:] for backend, each in seconds.items()},
            }


def markdown(run: dict[str, Any]) -> str:
    rows = [
        {
            "rows": result["case"],
            "micro-batches": result["batches"],
            "tokens given": f"{result['tokens_given']:,}",
            "computed": f"{result['tokens_computed']:,}",
            **{f"{name} ms": report.digits(1e3 * sum(each) / len(each)) for name, each in result["seconds"].items()},
            "speed-up": report.times(sum(result["seconds"]["sdpa"]) / sum(result["seconds"][AUTO])),
        }
        for result in run["steps"]
    ]
    title = "A mean training step of SmolLM2-135M's shape (depth {layers}, AdamW), padded, {dtype}, on {hardware}."
    return "\n\n".join([title.format(**run), report.heading(run), report.table(rows)]) + "\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--cases", nargs="+", choices=CASES, default=CASES, help="whose rows to take (default all)")
    add("--batches", nargs="+", type=positive, default=[1, 4], metavar="N", help="micro-batches in one (default 1 4)")
    add("--layers", type=positive, default=LAYERS, help=f"fewer than {LAYERS} give a quick look")
    add("--scale", type=float, default=1, help="multiplies every length (default 1)")
    add("--rounds", type=positive, default=5, help="timed steps of each backend (default 5)")
    add("--out", type=Path, metavar="STEM", help="write STEM.json and STEM.md")
    args = parser.parse_args(arguments)
    if not 0 < args.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    args.dtype = "bfloat16" if args.device == "cuda" else "float32"

    import transformers

    run = report.environment(args.device) | {name: getattr(args, name) for name in ("dtype", "layers", "scale")}
    run["versions"]["transformers"], run["steps"] = transformers.__version__, []
    try:
        for result in measure_all(args):
            run["steps"].append(result)
            if args.out:
                Path(f"{args.out}.json").write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
                Path(f"{args.out}.md").write_text(markdown(run), encoding="utf-8")
    finally:
        print(markdown(run), end="")


if __name__ == "__main__":
    main()
