"""What the trainers' benchmark times: one backend's steps, in a real trainer or in the backbone alone."""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub.constants
import tokenizers
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import packattn
from cases.workloads import SMOLLM2
from runner.timing import synchronize
from steps.trainer_data import COMPLETIONS, FIRST_WORD, Example, Text, rows_of
from steps.trainer_report import AUTO

MINILM: dict[str, Any] = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}

# One step's `seconds`, `cpu_seconds` and results, such as its `loss`. Under packattn_auto also its tokens.
Figures = dict[str, float]


@dataclass
class Job:
    """What every contender of a case is given. `steps` holds the examples of each, the warm-up first."""

    args: argparse.Namespace
    encoder: bool
    layers: int
    vocabulary: int
    steps: list[list[Example]]
    scales: list[float]
    folder: Path

    def model(self, backend: str, seed: int = 0) -> Any:
        torch.manual_seed(seed)
        sizes: dict[str, Any] = {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary}
        if self.encoder:
            config = transformers.BertConfig(**MINILM | sizes)
            return transformers.AutoModel.from_config(config, attn_implementation=backend)
        llama = transformers.LlamaConfig(**SMOLLM2 | sizes)
        return transformers.AutoModelForCausalLM.from_config(llama, attn_implementation=backend)

    def tokenizer(self) -> Any:
        """Each id is a word."""
        words = ["<pad>", "<end>", "<unknown>", *map(str, range(FIRST_WORD, self.vocabulary))]
        split = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unknown>"))
        split.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=split, pad_token="<pad>", eos_token="<end>")

    def dataset(self) -> Any:
        return datasets.Dataset.from_list(
            [{name: spell(text) for name, text in example.items()} for step in self.steps for example in step]
        )

    def options(self, **changes: Any) -> dict[str, Any]:
        """The trainer's defaults hold for the rest, such as TRL's gradient checkpointing."""
        options = {"output_dir": str(self.folder), "per_device_train_batch_size": len(self.steps[0]), "max_steps": 1}
        options |= {"use_cpu": self.args.device == "cpu", "bf16": self.args.dtype == "bfloat16", "learning_rate": 1e-6}
        return (
            options | {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True} | changes
        )

    def grpo_options(self, **changes: Any) -> dict[str, Any]:
        """A micro-batch for each prompt."""
        sizes = {"per_device_train_batch_size": COMPLETIONS, "num_generations": COMPLETIONS}
        return self.options(gradient_accumulation_steps=len(self.steps[0]), **sizes, **changes)


def spell(text: Text) -> str:
    return "".join(f" {token}" for token in text)


class Stopwatch(transformers.TrainerCallback):
    """From a step's first forward to the end of its optimizer."""

    def __init__(self, device: str) -> None:
        self.device = device

    def read(self) -> tuple[float, float]:
        synchronize(self.device)
        return time.perf_counter(), time.process_time()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = self.read()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        end = self.read()
        self.figures = {"seconds": end[0] - self.start[0], "cpu_seconds": end[1] - self.start[1]}


class Contender:
    """Runs one step at a time, so that the contenders can take turns."""

    model: Any

    def __init__(self, job: Job, backend: str) -> None:
        self.job, self.backend, self.watch = job, backend, Stopwatch(job.args.device)

    def train(self, index: int) -> Figures:
        raise NotImplementedError

    def step(self, index: int) -> Figures:
        """The warm-up has no dropout, so that every case has a step whose losses can be compared."""
        before = self.tokens()
        # As in timeit. A full collection takes a good part of a second, and would fall on any contender.
        gc.disable()
        try:
            with dropout(self.model, on=index > 0):
                figures = self.train(index)
        finally:
            gc.enable()
        return self.watch.figures | figures | {name: count - before[name] for name, count in self.tokens().items()}

    def tokens(self) -> dict[str, int]:
        if self.backend != AUTO:
            return {}
        saved = packattn.savings(self.model)
        return {"tokens_given": saved.tokens_given, "tokens_computed": saved.tokens_computed}


@contextmanager
def dropout(model: torch.nn.Module, on: bool) -> Iterator[None]:
    rates = {module: module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}
    for module, rate in rates.items():
        module.p = rate * on
    yield
    for module, rate in rates.items():
        module.p = rate


class InTrainer(Contender):
    def __init__(self, job: Job, backend: str, make: Callable[[Job, str], Any]) -> None:
        super().__init__(job, backend)
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is made.
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
        self.trainer = make(job, backend)
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.trainer.add_callback(self.watch)
        self.model, self.prepared = self.trainer.model, self.trainer.train_dataset

    def train(self, index: int) -> Figures:
        size = len(self.job.steps[index])
        self.trainer.train_dataset = self.prepared.select(range(index * size, (index + 1) * size))
        transformers.set_seed(index)  # For sampling.
        self.trainer.train()
        logged = self.trainer.state.log_history[0]
        return {"loss": logged["loss"], "gradient_norm": logged["grad_norm"]}


class Backbone(Contender):
    """Forward and backward of one micro-batch. Packing by hand is done beforehand, and is not timed."""

    def __init__(self, job: Job, backend: str) -> None:
        super().__init__(job, backend)
        self.model = job.model(backend).base_model.to(job.args.device).train()

    def train(self, index: int) -> Figures:
        args, rows = self.job.args, [torch.tensor(row) for row in rows_of(self.job.steps[index])]
        inputs, unpack = pad(rows) if self.backend == AUTO else pack(rows, shared="prompt" in self.job.steps[0][0])
        inputs = {name: value.to(args.device) for name, value in inputs.items()}
        # Each layout gets the gradient of one linear loss on the rows' hidden states.
        hidden = torch.zeros(*inputs["input_ids"].shape, self.model.config.hidden_size, requires_grad=True)
        real = torch.cat(unpack(hidden))
        weights = torch.randn(real.shape, generator=torch.Generator().manual_seed(index)) / len(real)
        gradient = torch.autograd.grad(real, hidden, weights)[0].to(args.device)

        self.model.zero_grad()
        self.watch.on_step_begin()
        with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            out = self.model(**inputs).last_hidden_state
        out.backward(gradient)
        self.watch.on_step_end()
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.model.parameters() if each.grad is not None])
        return {"loss": (out.detach() * gradient).sum().item(), "gradient_norm": norm.item()}


# A model's inputs, and what turns its hidden states into those of each row.
Layout = tuple[dict[str, Any], Callable[[Tensor], Any]]


def pad(rows: list[Tensor]) -> Layout:
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, lambda hidden: [hidden[ids > 0]]


def pack(rows: list[Tensor], shared: bool) -> Layout:
    if shared:
        tree = packattn.pack_prefixes(rows)
        return tree.inputs, tree.unpack
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return {"input_ids": torch.cat(rows)[None], "position_ids": positions[None]}, list
