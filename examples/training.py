"""What the examples share: their options, and a model that trains as one compiled graph."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packattn  # noqa: F401  (registers the backend)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def make_parser(
    description: str | None, steps: int, learning_rate: float, compiles: bool = True
) -> argparse.ArgumentParser:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--steps", type=positive, default=steps, help="of the optimizer")
    parser.add_argument("--learning-rate", type=float, default=learning_rate, help="of AdamW")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if gpu else "cpu", help="to train on")
    if not compiles:
        return parser
    # On a few CPU cores, Inductor takes longer to compile than the whole default run.
    parser.add_argument("--backend", default="inductor" if gpu else "aot_eager", help="of torch.compile")
    parser.add_argument("--save", type=Path, help="a folder for the trained model")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: list[str] | None) -> argparse.Namespace:
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if not 0 < args.learning_rate < math.inf:
        parser.error("--learning-rate must be positive")
    if "backend" in args and args.backend not in torch.compiler.list_backends(exclude_tags=()):
        parser.error(f"--backend {args.backend}: torch.compile has no such backend")
    if "save" in args and args.save and args.save.is_file():
        parser.error(f"--save {args.save}: this is a file, not a folder")
    return args


def load(parser: argparse.ArgumentParser, args: argparse.Namespace, attention: str) -> tuple[Any, Any]:
    """The tokenizer and the model."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model: Any = AutoModelForCausalLM.from_pretrained(
            args.model, attn_implementation=attention, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        parser.error(f"--model {args.model}: {error}")
    return tokenizer, model.to(args.device)


class Training:
    def __init__(self, parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
        self.tokenizer, self.model = load(parser, args, "packattn")
        self.args, self.steps = args, 0
        # Inductor cannot compile bf16 for a T4, so that card trains in fp32.
        bf16 = args.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.autocast = torch.autocast(args.device, torch.bfloat16, enabled=bf16)
        self.compiled = torch.compile(self.model, fullgraph=True, backend=args.backend)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), args.learning_rate, fused=True)

    def forward(self, **inputs: Any) -> Any:
        """A graph break is an error under fullgraph, and so is a recompile after the first step."""
        if not self.steps:
            print(f"Compiling with {self.args.backend} in the first step", flush=True)
        self.model.train()
        with torch.compiler.set_stance("fail_on_recompile" if self.steps else "default"), self.autocast:
            return self.compiled(**inputs)

    def update(self, loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def finish(self) -> None:
        counters = torch._dynamo.utils.counters
        graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].total()
        print(f"Graphs compiled: {graphs}. Graph breaks: {breaks}.")
        if self.args.save:
            self.save()

    def save(self) -> None:
        self.model.save_pretrained(self.args.save)
        self.tokenizer.save_pretrained(self.args.save)
