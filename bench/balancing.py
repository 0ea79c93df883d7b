"""Counts how long a step waits for its fullest rank under each way to deal rows, and times two real ranks.

python bench/balancing.py
torchrun --standalone --nproc-per-node 2 bench/balancing.py
"""

import argparse
import math
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import numpy
import pyarrow
import torch
import transformers
from transformers.trainer_pt_utils import BatchRebalanceSampler, get_length_grouped_indices

import packattn
import report
from cases.workloads import LAYERS, SMOLLM2
from packattn.hf.balance.costs import read_costs
from packattn.hf.balance.dealing import Batch, Dealer
from steps.trainer_data import SIGMA

# Ranks, rows of a micro-batch and accumulation, with the target.
SHAPES = {(2, 8, 2): 1.01, (8, 8, 1): 1.04, (8, 4, 4): 1.10, (8, 1, 8): 1.35}
# A row of L tokens costs L + L^2 / SCALE, as in a model of 7 billion weights.
MEAN, SCALE = 1000, 24576


def draw(rows: int, mean: int, vocabulary: int, seed: int) -> Any:
    random = numpy.random.default_rng(seed)
    lengths = random.lognormal(math.log(mean) - SIGMA**2 / 2, SIGMA, rows).astype(int) + 2
    ends = numpy.concatenate([[0], lengths.cumsum()])
    texts = pyarrow.LargeListArray.from_arrays(ends, random.integers(3, vocabulary, ends[-1], numpy.int32))
    return datasets.Dataset(pyarrow.table({"input_ids": texts}), fingerprint=f"{seed:016x}")


def cut(items: list[Any], size: int) -> list[list[Any]]:
    return [items[begin : begin + size] for begin in range(0, len(items) - size + 1, size)]


def count(shape: tuple[int, int, int], args: argparse.Namespace) -> dict[str, str]:
    """Under FSDP each turn of micro-batches waits for its fullest rank. The ideal is the mean of the packed work."""
    (ranks, size, accumulation), step = shape, math.prod(shape)
    costs = read_costs(draw(args.steps * step, MEAN, 50_000, args.seed), SCALE, None, True)
    dealer, lengths = Dealer(costs, ranks), costs.tokens

    def wait(batches: list[Batch], work: Callable[[Batch], float]) -> str:
        total = sum(max(map(work, turn)) for turn in cut(batches, ranks))
        return f"{total * ranks / sum(costs.work):.2f}"

    def packed(batch: Batch) -> float:
        return dealer.load(batch).work

    def padded(batch: Batch) -> float:
        return len(batch) * max(costs.work[row] for row in batch)

    drawn = cut(list(range(len(lengths))), size)
    dealt = [batch for batches in cut(drawn, ranks * accumulation) for batch in dealer.deal(batches)]
    grouped = get_length_grouped_indices(lengths, size * accumulation, generator=torch.manual_seed(args.seed))
    by_rank = [BatchRebalanceSampler(lengths, step, ranks, accumulation, rank=rank) for rank in range(ranks)]
    return {
        "ranks, rows x accumulation": f"{ranks}, {size} x {accumulation}",
        "packattn_auto": wait(drawn, packed),
        "padded, group_by_length": wait(cut(grouped, size), padded),
        "padded, batch_rebalance": wait([batch for turn in zip(*by_rank, strict=True) for batch in turn], padded),
        "balance": wait(dealt, packed),
        "target": f"{SHAPES[shape]:.2f}",
    }


def time_dealing(args: argparse.Namespace) -> str:
    dataset, start = draw(args.rows, MEAN, 50_000, args.seed), time.process_time()
    dealer = Dealer(read_costs(dataset, SCALE, None, True), 8)
    for batches in cut(cut(list(range(args.rows)), 4), 32):
        dealer.deal(batches)
    seconds = time.process_time() - start
    return f"Reading and dealing {args.rows:,} rows for 8 ranks of 4 x 4 took {seconds:.1f} s of one core."


def time_steps(way: str, args: argparse.Namespace) -> dict[str, str]:
    """`Trainer` under DDP on SmolLM2-135M's shape, with four rows of about 200 tokens a micro-batch."""
    torch.manual_seed(args.seed)
    vocabulary = SMOLLM2["vocab_size"] * args.layers // LAYERS
    config = transformers.LlamaConfig(**SMOLLM2 | {"num_hidden_layers": args.layers, "vocab_size": vocabulary})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="packattn_auto")

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"per_device_train_batch_size": 4, "max_steps": args.rounds, "save_strategy": "no"}
        options |= {"use_cpu": True, "ddp_backend": "gloo", "disable_tqdm": True, "ddp_find_unused_parameters": False}
        options["logging_steps"] = args.rounds  # Trainer gathers the ranks' losses only when it logs them.
        rows = draw(8 * args.rounds, 200, vocabulary, args.seed)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options), collate, rows)
        trainer.remove_callback(transformers.PrinterCallback)
        if way != "as drawn":
            packattn.balance(trainer, split=2 if "split" in way else 1)
        metrics = trainer.train().metrics
    return {
        "rows": way,
        "s a step": f"{metrics['train_runtime'] / args.rounds:.2f}",
        "loss": f"{metrics['train_loss']:.5f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400, help="optimizer steps that are counted (default 400)")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows whose deal is timed, at 4 kB each")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the model that real ranks train")
    parser.add_argument("--rounds", type=int, default=6, help="steps that real ranks take (default 6)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        print(report.table([count(shape, args) for shape in SHAPES]), time_dealing(args), sep="\n\n")
        return
    rows = [time_steps(way, args) for way in ("as drawn", "balance", "balance, split=2")]
    if os.environ["RANK"] == "0":
        print(report.table(rows))


if __name__ == "__main__":
    main()
