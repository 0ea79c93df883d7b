"""Time whole training steps. The weights are random, which costs the same and needs no network.

By default these are the steps of TRL's and sentence-transformers' trainers, under packattn_auto and other backends.
Any option of a hand-written loop times that loop instead, on SmolLM2-135M, under each way of batching the same
documents. With `--workload prefixes` they are completions of one prompt, and packattn takes them as a tree.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import packattn
import report
from cases.workloads import LAYERS, SMOLLM2, WORKLOADS, draw_lengths
from packattn.prefixes.log_probs import pick_log_probs
from reporting.ratios import OURS
from runner.measure import describe
from runner.timing import peak_memory, wall_time
from steps import trainers

IMPLEMENTATIONS = {"padded-sdpa": "sdpa", "packed-sdpa": "sdpa", "flex": "flex_attention"}
PREFIXES = "prefixes"
# The peer that only that workload has: packattn on every completion with its own copy of the prompt.
UNSHARED = "packed-packattn"
MODES = ("eager", "compiled")
LOOP_OPTIONS = ("workload", "peers", "modes", "tokens", "group", "no_memory")
# How far one contender's gradient may lie from another's. Documents that see each other put it near 1.
TOLERANCES = {"float32": 1e-2, "bfloat16": 1e-1}

Entry = dict[str, Any]
Loss = Callable[[Any], Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, help="bfloat16, the default on a GPU, is autocast")
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.json and STEM.md")
    parser.add_argument("--layers", type=int, default=LAYERS, help=f"fewer than {LAYERS} give a quick look")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each contender (default 3)")
    parser.add_argument("--seed", type=int, default=0, help="of the documents")
    trainers.add_arguments(parser.add_argument_group("the trainers"))

    loop = parser.add_argument_group("a hand-written loop")
    loop.add_argument("--workload", choices=list(dict.fromkeys([*WORKLOADS, PREFIXES])), help="the default is short")
    loop.add_argument("--peers", nargs="+", choices=[UNSHARED, *IMPLEMENTATIONS], help="the default is all")
    loop.add_argument("--modes", nargs="+", choices=MODES, help="the default is both; compiling takes minutes")
    loop.add_argument("--tokens", type=int, help="in a step (default 4096)")
    loop.add_argument(
        "--group",
        nargs=3,
        type=int,
        metavar=("PROMPT", "COMPLETIONS", "LENGTH"),
        help=f"the {PREFIXES} workload's sizes, in place of --tokens (default 1024 8 128)",
    )
    loop.add_argument("--no-memory", action="store_true", default=None, help="skip the step that finds the peak memory")


def make_batches(name: str, args: argparse.Namespace) -> list[dict[str, Tensor]]:
    """One pack, or padded batches that each take no more room than it, to accumulate over."""
    lengths = draw_lengths(WORKLOADS[args.workload], args.tokens, args.seed)
    ids = torch.randint(SMOLLM2["vocab_size"], (args.tokens,), generator=torch.Generator().manual_seed(args.seed))
    if name != "padded-sdpa":
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return [{"input_ids": ids[None], "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}]
    groups: list[list[Tensor]] = []
    for document in ids.split(lengths):
        if not groups or (len(groups[-1]) + 1) * max(map(len, [*groups[-1], document])) > args.tokens:
            groups.append([])
        groups[-1].append(document)
    padded = [pad_sequence(group, batch_first=True, padding_value=-100) for group in groups]
    return [{"input_ids": rows.clamp(min=0), "attention_mask": (rows >= 0).long(), "labels": rows} for rows in padded]


def language_losses(name: str, args: argparse.Namespace) -> list[Loss]:
    """The next-token loss, in parts that each have their own backward."""
    batches = [{key: value.to(args.device) for key, value in batch.items()} for batch in make_batches(name, args)]
    targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
    return [partial(lambda batch, model: model(**batch, num_items_in_batch=targets).loss, batch) for batch in batches]


def policy_losses(name: str, args: argparse.Namespace) -> list[Loss]:
    """GRPO's loss. Every contender computes only the completions' logits, and scores them with the same function."""
    prompt, completions, length = args.group
    generator = torch.Generator().manual_seed(args.seed)
    rows = torch.randint(SMOLLM2["vocab_size"], (completions, prompt + length), generator=generator)
    rows[:, :prompt] = rows[0, :prompt].clone()
    advantages = torch.randn(completions, 1, generator=generator).to(args.device)

    def tree_log_probs(model: Any) -> Tensor:
        pack = packattn.pack_prefixes(rows, prompt_lengths=prompt).to(args.device)
        return torch.stack(pack.log_probs(model(**pack.inputs, logits_to_keep=pack.logits_to_keep).logits))

    ids = rows.to(args.device)
    places = torch.arange(ids.numel(), device=args.device).view_as(ids)
    kept, every = places[:, prompt - 1 : -1], places.flatten()[: completions * length]
    inputs = {"input_ids": ids, "logits_to_keep": kept[0]}
    if name != "padded-sdpa":
        positions = places[0].repeat(completions)[None]
        inputs = {"input_ids": ids.view(1, -1), "position_ids": positions, "logits_to_keep": kept.flatten()}

    def whole_log_probs(model: Any) -> Tensor:
        logits = model(**inputs).logits.flatten(0, 1)
        return pick_log_probs(logits, every, every, ids[:, prompt:].flatten(), 1).view(completions, length)

    log_probs = tree_log_probs if name == OURS else whole_log_probs
    return [lambda model: -(advantages * log_probs(model)).mean()]


def measure(name: str, mode: str, args: argparse.Namespace) -> tuple[Entry, list[float]]:
    """The contender's figures, and a part of its first gradient to check it by."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=args.layers, **SMOLLM2)
    implementation = IMPLEMENTATIONS.get(name, OURS)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation).to(args.device)
    forward = torch.compile(model, fullgraph=implementation == OURS) if mode == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    losses = (policy_losses if args.group else language_losses)(name, args)

    def accumulate() -> None:
        for part in losses:
            with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = part(forward)
            loss.backward()

    def step() -> None:
        accumulate()
        optimizer.step()
        optimizer.zero_grad()

    first = wall_time(args.device, accumulate)[1]
    gradient = model.model.layers[0].self_attn.v_proj.weight.grad.flatten().tolist()
    optimizer.step()
    optimizer.zero_grad()
    # Each weight has two moments beside it. Gradients are allocated within the step.
    held = 3 * sum(weight.nbytes for weight in model.parameters())
    peak = None if args.no_memory else held + peak_memory(args.device, step)
    seconds = [wall_time(args.device, step)[1] for _ in range(args.rounds)]
    timing = {"median": statistics.median(seconds), "low": min(seconds), "high": max(seconds), "samples": args.rounds}
    return {"step": timing, "first_step": first, "peak_bytes": peak}, gradient


def measure_all(args: argparse.Namespace) -> Iterator[Entry]:
    """Each contender has a process of its own, so that none inherits another's memory or its crash."""
    expected = None
    contenders = [(name, mode) for mode in dict.fromkeys(args.modes) for name in dict.fromkeys([OURS, *args.peers])]
    for name, mode in (bar := tqdm(contenders, unit="contender")):
        bar.set_postfix_str(f"{name}, {mode}")
        if name == "flex" and args.device == "cpu":
            yield {"contender": name, "mode": mode, "failed": "FlexAttention has no backward on the CPU"}
            continue
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                entry, values = pool.submit(measure, name, mode, args).result()
        except Exception as error:
            entry = {"failed": describe(error)}
        else:
            gradient = torch.tensor(values)
            expected = gradient if expected is None else expected
            entry["error"] = float((gradient - expected).norm() / expected.norm())
            if not entry["error"] < TOLERANCES[args.dtype]:
                entry = {"failed": f"its gradient differs from the first contender's by {entry['error']:.1e}"}
        yield {"contender": name, "mode": mode, **entry}


def markdown(result: dict[str, Any]) -> str:
    timed = [entry for entry in result["entries"] if "step" in entry]
    ours = {entry["mode"]: entry["step"]["median"] for entry in timed if entry["contender"] == OURS}
    rows = [
        {
            "mode": entry["mode"],
            "contender": entry["contender"],
            "tokens/s": report.digits(result["tokens"] / entry["step"]["median"]),
            "step ms": report.milliseconds(entry["step"]),
            "peak MiB": f"{entry['peak_bytes'] / 2**20:,.0f}" if entry["peak_bytes"] else "",
            "first step s": report.digits(entry["first_step"]),
            "our speed-up": report.times(entry["step"]["median"] / ours[entry["mode"]])
            if entry["contender"] != OURS and entry["mode"] in ours
            else "",
        }
        for entry in timed
    ]
    data = "{tokens:,} tokens of {workload} documents".format(**result)
    if result.get("group"):
        data = "a prompt of {:,} tokens with {} completions of {:,}".format(*result["group"])
    title = "A training step of SmolLM2-135M's shape (depth {layers}, AdamW) on {}, {dtype}, on {hardware}."
    failures = [
        "- {contender}, {mode}, has no result: {failed}".format(**entry)
        for entry in result["entries"]
        if "failed" in entry
    ]
    parts = [title.format(data, **result), report.heading(result), report.table(rows), "\n".join(failures)]
    return "\n\n".join(filter(None, parts)) + "\n"


def choose_workload(args: argparse.Namespace) -> None:
    """Fill in the sizes and the peers. A group's tokens count the prompt once for each completion."""
    args.workload, args.modes = args.workload or "short", args.modes or MODES
    if args.workload != PREFIXES:
        if args.group or UNSHARED in (args.peers or ()):
            raise SystemExit(f"--group and --peers {UNSHARED} need --workload {PREFIXES}")
        args.tokens, args.peers = 4096 if args.tokens is None else args.tokens, args.peers or list(IMPLEMENTATIONS)
        return
    prompt, completions, length = args.group = args.group or [1024, 8, 128]
    if args.tokens is not None or min(args.group) < 1:
        raise SystemExit(f"--workload {PREFIXES} takes three sizes of 1 or more in --group, and no --tokens")
    args.tokens, args.peers = completions * (prompt + length), args.peers or [UNSHARED, *IMPLEMENTATIONS]


def run(args: argparse.Namespace) -> int:
    """Print the table, or as much of it as an interrupt leaves, and return the exit status."""
    loop = [name for name in LOOP_OPTIONS if getattr(args, name) is not None]
    if loop:
        for name in trainers.OPTIONS:
            if getattr(args, name) is not None:
                raise SystemExit(f"--{name} is for the trainers, and --{loop[0].replace('_', '-')} for the loop")
        choose_workload(args)
    for flag, least in (("tokens", 2), ("layers", 1), ("rounds", 1), ("seed", 0)):
        if getattr(args, flag) is not None and getattr(args, flag) < least:
            raise SystemExit(f"--{flag} must be at least {least}")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda: torch finds no GPU")
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
    args.dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    return run_loop(args) if loop else trainers.run(args)


def run_loop(args: argparse.Namespace) -> int:
    import transformers

    result = report.environment(args.device)
    result["versions"]["transformers"] = transformers.__version__
    result |= {name: getattr(args, name) for name in ("dtype", "workload", "tokens", "group", "layers", "seed")}
    result["entries"] = []
    try:
        for entry in measure_all(args):
            result["entries"].append(entry)
            if args.out:
                Path(f"{args.out}.json").write_text(json.dumps(result, indent=1) + "\n")
                Path(f"{args.out}.md").write_text(markdown(result))
    finally:
        print(markdown(result), end="")
    return int(any("failed" in entry for entry in result["entries"] if entry["contender"] == OURS))
