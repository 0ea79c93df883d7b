"""Time each way of calling packattn on the CPU beside what torch offers for the same work."""

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import packattn
import report
from cases.workloads import STANDARD_SHAPES, WORKLOADS, Case, Shape, draw_lengths, sized
from packattn import packing
from peers import Attend, ours, sdpa_loop
from run import positive
from runner.checking import TOLERANCES, random_inputs
from runner.timing import PASSES, SAMPLE_SECONDS, sample

SHAPES = STANDARD_SHAPES["cpu"]
DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M", "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS: list[tuple[int, ...]] = [(16,), (256,), (40, 9, 64, 23)]


class Pair(NamedTuple):
    """packattn's call and the other, whose results agree within `tolerance`. That is None if their work differs."""

    name: str
    calls: list[Callable[[], Any]]
    tolerance: float | None


def workload(shape: Shape, name: str) -> Case:
    return Case("standard", name, shape, draw_lengths(WORKLOADS[name], shape.tokens, 0), None)


def sdpa(batch: int, *packed: Tensor) -> Tensor:
    """One causal call on packed documents that all have one length."""
    q, k, v = (tensor.view(batch, -1, *tensor.shape[1:]).transpose(1, 2) for tensor in packed)
    out = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def interfaces() -> Iterator[Pair]:
    """One document through each interface, against one SDPA call."""
    for shape, tokens in itertools.product(SHAPES, (16, 512)):
        inputs = random_inputs(replace(shape, tokens=tokens))
        offsets = torch.tensor([0, tokens], dtype=torch.int32)
        ways: dict[str, Attend] = {
            "the op": lambda q, k, v, cu=offsets: torch.ops.packattn.varlen_attention.default(q, k, v, cu)[0],
            "varlen_attention": lambda q, k, v, cu=offsets: packattn.varlen_attention(q, k, v, cu),
            "flash_attn_varlen_func": lambda q, k, v, cu=offsets: packattn.flash_attn_varlen_func(
                q, k, v, cu, cu, causal=True
            ),
        }
        other: Attend = partial(sdpa, 1)
        pairs = {name: (way, other) for name, way in ways.items()}
        pairs["compiled"] = torch.compile(ways["varlen_attention"], dynamic=False), torch.compile(other, dynamic=False)
        constants = [leaf.detach() for leaf in inputs.leaves]
        for name, functions in pairs.items():
            title, tolerance = f"{name}, {tokens} tokens, {shape.dtype}", TOLERANCES[shape.dtype]
            yield Pair(f"{title}, forward", [partial(function, *constants) for function in functions], tolerance)
            yield Pair(
                f"{title}, both", [partial(PASSES["both"], function, inputs) for function in functions], tolerance
            )


def decoding() -> Iterator[Pair]:
    """One query a sequence, against one SDPA call on the batch."""
    for shape, key_heads, batch, keys in itertools.product(SHAPES, (2, 8), (1, 16), (16, 128, 2048)):
        q = torch.randn(batch, shape.heads, shape.head_size, dtype=shape.torch_dtype)
        k, v = torch.randn(2, batch * keys, key_heads, shape.head_size, dtype=shape.torch_dtype)
        offsets = torch.arange(batch + 1)
        yield Pair(
            f"{batch} x {keys:,} keys, {shape.heads}/{key_heads} heads, {shape.dtype}",
            [
                partial(packattn.varlen_attention, q, k, v, offsets, offsets * keys),
                partial(sdpa, batch, q, k, v),
            ],
            TOLERANCES[shape.dtype],
        )


def batches() -> Iterator[Pair]:
    """Documents of one length without grouped heads, against one SDPA call on the batch."""
    for shape, size, length, step in itertools.product(SHAPES, (32, 128), (4, 16), PASSES):
        shape = replace(shape, tokens=1024, key_heads=shape.heads, **sized(size))
        count, inputs = shape.tokens // length, random_inputs(shape)
        functions = ours(Case("standard", "own", shape, (length,) * count, None), inputs), partial(sdpa, count)
        title = f"{count} x {length} tokens, heads of {size}, {shape.dtype}, {step}"
        yield Pair(title, [partial(PASSES[step], each, inputs) for each in functions], TOLERANCES[shape.dtype])


def trees() -> Iterator[Pair]:
    """Forward plus backward on a prompt and its completions, against packattn on one document of as many FLOPs."""
    for shape, (prompt, count, length) in itertools.product(SHAPES, ((1024, 8, 128), (1024, 64, 128), (256, 256, 16))):
        offsets = packing.lengths_to_offsets(torch.tensor([prompt, *[length] * count]))
        tree = partial(packattn.varlen_attention, cu_seqlens=offsets, parents=torch.tensor([-1, *[0] * count]))
        pairs = prompt * (prompt + 1) / 2 + count * length * (prompt + (length + 1) / 2)
        document = workload(replace(shape, tokens=round(math.sqrt(2 * pairs))), "single")
        inputs = random_inputs(document.shape)
        yield Pair(
            f"{prompt:,} tokens, then {count} x {length}, {shape.dtype}",
            [
                partial(PASSES["both"], tree, random_inputs(replace(shape, tokens=int(offsets[-1])))),
                partial(PASSES["both"], ours(document, inputs), inputs),
            ],
            None,
        )


def options() -> Iterator[Pair]:
    """Forward plus backward with each option, against the SDPA loop without it."""
    changes: dict[str, Any] = {"softcap": 30.0, "sinks": True, "dropout": 0.1}
    for shape, name, option in itertools.product(SHAPES, ("short", "web"), changes):
        plain, case = workload(shape, name), workload(replace(shape, **{option: changes[option]}), name)
        inputs = random_inputs(case.shape)
        yield Pair(
            f"{option}, {name}, {shape.dtype}",
            [
                partial(PASSES["both"], ours(case, inputs), inputs),
                partial(PASSES["both"], sdpa_loop(plain, inputs), inputs._replace(leaves=inputs.leaves[:3])),
            ],
            None,
        )


def threads() -> Iterator[Pair]:
    """Forward plus backward on two threads, against packattn on one."""

    def call(count: int, *arguments: Any) -> list[Tensor]:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        results = PASSES["both"](*arguments)
        torch.set_num_threads(before)
        return results

    for shape, name in itertools.product(SHAPES, ("chat", "single")):
        inputs = random_inputs(shape)
        attend = ours(workload(shape, name), inputs)
        yield Pair(f"{name}, {shape.dtype}", [partial(call, count, attend, inputs) for count in (2, 1)], 0)


def converters() -> Iterator[Pair]:
    """Each converter, against the usual torch idiom, whose shapes depend on the data."""
    for tokens in (64, 4096, 163840):
        offsets = workload(replace(SHAPES[0], tokens=tokens), "short").offsets
        lengths, count = offsets.diff(), len(offsets) - 1
        segments, positions = torch.repeat_interleave(lengths), packing.offsets_to_position_ids(offsets, tokens)
        idioms: dict[str, tuple[tuple[Any, ...], Callable[..., Tensor]]] = {
            "lengths_to_offsets": ((lengths,), lambda lengths: pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))),
            "offsets_to_segment_ids": ((offsets, tokens), lambda cu, _: torch.repeat_interleave(cu.diff())),
            "offsets_to_position_ids": (
                (offsets, tokens),
                lambda cu, tokens: torch.arange(tokens) - cu[:-1].repeat_interleave(cu.diff()),
            ),
            "position_ids_to_offsets": (
                (positions, count),
                lambda ids, _: pad((ids == 0).nonzero().flatten().int(), (0, 1), value=len(ids)),
            ),
            "segment_ids_to_offsets": (
                (segments, count),
                lambda ids, _: pad(ids.unique_consecutive(return_counts=True)[1].cumsum(0).int(), (1, 0)),
            ),
        }
        for name, (arguments, idiom) in idioms.items():
            converter = getattr(packing, name)
            yield Pair(f"{name}, {tokens:,} tokens", [partial(each, *arguments) for each in (converter, idiom)], 0)


def models() -> Iterator[Pair]:
    """Pretrained models in float32 through transformers, against the same model with `sdpa`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def load(kind: Any, name: str, **changes: Any) -> list[Any]:
        """The two share their weights, since where those lie in memory can matter more than attention does."""
        pair = [
            kind.from_pretrained(name, dtype=torch.float32, attn_implementation=implementation, **changes)
            for implementation in ("packattn", "sdpa")
        ]
        pair[1].load_state_dict(pair[0].state_dict(), assign=True)
        return pair

    def padded(lengths: tuple[int, ...]) -> dict[str, Tensor]:
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return {"input_ids": torch.randint(1000, 20000, mask.shape), "attention_mask": mask.long()}

    def packed(ids: Tensor, case: Case) -> dict[str, Tensor]:
        return {"input_ids": ids[None], "position_ids": packing.offsets_to_position_ids(case.offsets, len(ids))[None]}

    def step(model: Any, batch: dict[str, Tensor]) -> Tensor:
        hidden = model.base_model(**batch, use_cache=False).last_hidden_state
        loss = (hidden[..., 0] * batch.get("attention_mask", 1)).sum()
        return torch.autograd.grad(loss, model.base_model.layers.parameters())[0]

    case = workload(replace(SHAPES[0], tokens=1024), "instruct")
    shallow = load(transformers.AutoModelForCausalLM, DECODER, num_hidden_layers=2)
    for name, batch in (
        ("padded", padded(case.lengths)),
        ("packed", packed(torch.randint(1000, 20000, (1024,)), case)),
    ):
        title = f"SmolLM2-135M's first 2 layers, {len(case.lengths)} documents in 1,024 tokens, {name}, both"
        yield Pair(title, [partial(step, model, batch) for model in shallow], 1e-3)

    decoders = load(transformers.AutoModelForCausalLM, DECODER)
    for lengths in PROMPTS:
        batch = {name: tensor.flip(1) for name, tensor in padded(lengths).items()}
        settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
        title = f"SmolLM2-135M, generate 16 tokens after prompts of {', '.join(map(str, lengths))}"
        yield Pair(title, [partial(model.generate, **batch, **settings) for model in decoders], 0)

    @torch.inference_mode()
    def embed(model: Any, batch: dict[str, Tensor]) -> Tensor:
        hidden = model(**batch).last_hidden_state
        return hidden[batch["attention_mask"].bool()] if "attention_mask" in batch else hidden

    encoders, texts = load(transformers.AutoModel, ENCODER), workload(replace(SHAPES[0], tokens=1024), "tiny")
    one, many = padded((12,)), padded(texts.lengths)
    row = packed(many["input_ids"][many["attention_mask"].bool()], texts)
    for title, inputs in (
        ("one text of 12 tokens", (one, one)),
        (f"{len(texts.lengths)} texts of about 16 tokens, padded", (many, many)),
        (f"{len(texts.lengths)} texts of about 16 tokens, packed against padded", (row, many)),
    ):
        calls: list[Any] = [partial(embed, *each) for each in zip(encoders, inputs, strict=True)]
        yield Pair(f"all-MiniLM-L6-v2, {title}", calls, 1e-3)


GROUPS = {
    group.__name__: group for group in (interfaces, decoding, batches, trees, options, threads, converters, models)
}


def check(pair: Pair) -> None:
    results = [call() for call in pair.calls]
    if pair.tolerance is None:
        return
    for found, expected in zip(
        *([result] if isinstance(result, Tensor) else result for result in results), strict=True
    ):
        found, expected = found.double().flatten(), expected.double().flatten()
        if not torch.dist(found, expected) <= pair.tolerance * expected.norm():
            raise SystemExit(f"{pair.name}: the two results differ")


def race(pair: Pair, rounds: int) -> dict[str, str]:
    check(pair)
    calls = dict(zip(("packattn", "other"), pair.calls, strict=True))
    repeats = math.ceil(SAMPLE_SECONDS / sample("cpu", calls["other"], 1))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name in list(calls)[:: (-1) ** index]:
            samples[name].append(sample("cpu", calls[name], repeats))
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    row = {"call": pair.name}
    for name, seconds in samples.items():
        timing = {"median": medians[name], "low": min(seconds), "high": max(seconds), "samples": rounds}
        row[f"{name} ms"] = report.milliseconds(timing)
    return row | {"speed-up": report.times(medians["other"] / medians["packattn"])}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="the default is all")
    parser.add_argument("--only", default="", metavar="TEXT", help="time the calls whose names hold this")
    parser.add_argument("--rounds", type=positive, default=5, help="samples of each call (default 5)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the tables here")
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    machine = report.environment("cpu")
    sections = [f"# Calls on {machine['hardware']}\n\n{report.heading(machine)}\n"]
    print(sections[0])
    for name in args.groups:
        rows = [race(pair, args.rounds) for pair in GROUPS[name]() if args.only in pair.name]
        sections.append(f"## {name}\n\n{GROUPS[name].__doc__}\n\n{report.table(rows)}\n")
        print(sections[-1], flush=True)
    if args.out:
        args.out.write_text("\n".join(sections))


if __name__ == "__main__":
    main(sys.argv[1:])
