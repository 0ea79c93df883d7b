"""Time packattn beside its peers. docs/benchmarks.md describes the method."""

import argparse
import csv
import itertools
import sys
from contextlib import closing, suppress
from dataclasses import fields, replace
from pathlib import Path

import torch
from tqdm import tqdm

import linear
import model
import report
from chart import draw
from checking import TOLERANCES
from measure import ATTENTION
from peers import PEERS
from ratios import OURS, timed
from worker import measure_all
from workloads import (
    STANDARD_SHAPES,
    TREE_TOKENS,
    WORKLOADS,
    Case,
    Shape,
    draw_lengths,
    fit,
    read_lengths,
    variants,
    vary,
)

VARIANT_WORKLOADS = ("short", "chat", "single")
# Past these, one document or one pack takes minutes, so it has to be asked for.
LONG_DOCUMENT = 2**16
LARGE_PACK = 2**18


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if whole(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def lengths_file(text: str) -> list[int]:
    try:
        return read_lengths(Path(text))
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(f"{text} is not UTF-8 text") from error
    except (OSError, ValueError, csv.Error) as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)

    def add_list(group: argparse._ActionsContainer, flag: str, names: list[str], text: str) -> None:
        group.add_argument(flag, nargs="+", choices=names, metavar="NAME", help=f"{text}: {', '.join(names)}")

    parser.add_argument("--device", choices=STANDARD_SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--model", action="store_true", help="time a whole training step instead: see --model --help")
    parser.add_argument("--linear", action="store_true", help="time linear attention and the convolution instead")
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.json, STEM.md and STEM.png")
    add_list(parser, "--peers", [*PEERS, *linear.PEERS], "the default is all that have the operator")
    parser.add_argument("--rounds", type=positive, default=5, help="samples of each contender (default 5)")
    parser.add_argument("--seed", type=whole, default=0, help="of the workloads' lengths")

    documents = parser.add_argument_group("documents").add_mutually_exclusive_group()
    add_list(
        documents, "--workloads", list(WORKLOADS), f"the default is all, or {' '.join(VARIANT_WORKLOADS)} in a variant"
    )
    documents.add_argument("--lengths", nargs="+", type=whole, metavar="N", help="your own lengths, as one pack")
    documents.add_argument("--lengths-file", dest="lengths", type=lengths_file, metavar="FILE", help="one a line")

    shape = parser.add_argument_group("shape and options")
    groups = variants(STANDARD_SHAPES["cpu"][0])
    names = ["standard", "all", *groups, *(name for members in groups.values() for name in members)]
    add_list(shape, "--variants", names, "named changes to the shape, or groups of them")
    shape.add_argument("--dtype", choices=TOLERANCES)
    shape.add_argument("--tokens", type=positive, help="in the pack; your own lengths are cut to it")
    for flag in ("--heads", "--key-heads", "--head-size", "--value-size"):
        shape.add_argument(flag, type=positive)
    shape.add_argument("--non-causal", dest="causal", action="store_false", default=None)
    shape.add_argument("--window", type=whole, help="keys seen beside the query's own")
    shape.add_argument("--softcap", type=float)
    shape.add_argument("--sinks", action="store_true", default=None)
    shape.add_argument("--dropout", type=float)
    shape.add_argument("--strided", action="store_true", default=None, help="slice q, k and v from one tensor")
    shape.add_argument("--prefixes", action="store_true", default=None, help="make documents prompts with completions")
    return parser


def choose_shapes(args: argparse.Namespace) -> dict[Shape, str]:
    """Each shape to time, with the name of its variant."""
    changes = {field.name: value for field in fields(Shape) if (value := getattr(args, field.name)) is not None}
    if args.head_size:
        changes.setdefault("value_size", args.head_size)
    if args.linear and (args.variants or changes.keys() - linear.SHAPE_OPTIONS):
        raise ValueError("--linear takes a dtype, tokens, heads and their sizes, and no variant or other option")
    shapes: dict[Shape, str] = {}
    for standard in (linear.STANDARD_SHAPES if args.linear else STANDARD_SHAPES)[args.device]:
        for name, shape in vary(replace(standard, **changes), args.variants or ["standard"]).items():
            if shape.heads % shape.key_heads:
                raise ValueError(f"--key-heads ({shape.key_heads}) must divide --heads ({shape.heads})")
            if not 0 <= shape.dropout < 1:
                raise ValueError("--dropout must be at least 0 and less than 1")
            if not 0 <= shape.softcap < torch.inf:
                raise ValueError("--softcap must be finite and not negative")
            if shape.prefixes and (shape.window is not None or not shape.causal):
                raise ValueError("--prefixes is timed only causal and without a window")
            shapes.setdefault(shape, name)
    return shapes


def own_case(args: argparse.Namespace, variant: str, shape: Shape) -> Case:
    total = sum(args.lengths)
    if total == 0:
        raise ValueError("the lengths hold no token")
    if total > LARGE_PACK and not args.tokens:
        raise ValueError(f"the lengths add up to {total:,} tokens: say with --tokens how many go in the pack")
    lengths = fit(args.lengths, min(args.tokens or total, total))
    return Case(variant, "own", replace(shape, tokens=sum(lengths)), lengths, None)


def choose_cases(args: argparse.Namespace) -> list[Case]:
    cases = []
    for shape, variant in choose_shapes(args).items():
        if args.lengths is not None:
            cases.append(own_case(args, variant, shape))
            continue
        if shape.prefixes and not args.workloads:
            cases.append(Case(variant, "prompts", shape, fit(itertools.repeat(TREE_TOKENS), shape.tokens), 1))
            continue
        for name in dict.fromkeys(args.workloads or (WORKLOADS if variant == "standard" else VARIANT_WORKLOADS)):
            lengths = draw_lengths(WORKLOADS[name], shape.tokens, args.seed)
            # Away from the standard shape, the aim is to be no slower than any peer.
            target = WORKLOADS[name].targets[shape.device] if shape in STANDARD_SHAPES[shape.device] else 1
            if max(lengths) <= LONG_DOCUMENT or args.workloads or args.tokens:
                cases.append(Case(variant, name, shape, lengths, target))
    return list(dict.fromkeys(map(linear.adopt, cases) if args.linear else cases))


def run_model(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=model.__doc__, allow_abbrev=False)
    parser.add_argument("--model", action="store_true", help="chooses this benchmark")
    model.add_arguments(parser)
    return model.run(parser.parse_args(arguments))


def main(arguments: list[str]) -> int:
    if "--model" in arguments:
        return run_model(arguments)
    parser = make_parser()
    args = parser.parse_args(arguments)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    suite = linear.SUITE if args.linear else ATTENTION
    if strangers := [name for name in args.peers or [] if name not in suite.contenders]:
        parser.error(f"--peers: {strangers[0]} {'does not run with' if args.linear else 'needs'} --linear")
    try:
        cases = choose_cases(args)
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    run = {**report.environment(args.device), "seed": args.seed, "results": []}
    names = list(dict.fromkeys([OURS, *(args.peers or suite.contenders)]))
    with tqdm(total=len(cases), unit="case", mininterval=0.2 if sys.stderr.isatty() else 5, miniters=0) as bar:

        def progress(case: Case, name: str) -> None:
            bar.set_postfix_str(f"{case.variant}, {case.shape.dtype}, {case.workload}: {name}", refresh=False)
            bar.update(0)

        with suppress(KeyboardInterrupt), closing(measure_all(cases, names, args.rounds, progress, suite)) as results:
            for result in results:
                run["results"].append(result)
                if args.out:
                    report.save(run, args.out)
                bar.update()
    if not run["results"]:
        return 1
    print(report.markdown(run), end="")
    if args.out:
        draw(run, Path(f"{args.out}.png"))
    return int(sum(OURS in timed(result) for result in run["results"]) < len(cases))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
