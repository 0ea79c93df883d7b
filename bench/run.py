"""Time packattn beside its peers. docs/benchmarks.md describes the method."""

import argparse
import itertools
import sys
from contextlib import closing, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import modelled
import report
from activations import split_to_fit
from cases import linear
from cases.lengths import ALL_COLUMNS, parse_lengths, read_lengths
from cases.packs import sample_packs
from cases.variants import mean_target, target, variants, vary
from cases.workloads import STANDARD_SHAPES, TREE_TOKENS, WORKLOADS, Case, Shape, draw_lengths, fit
from modelled.share import CARDS, Share, choose_share, enter_simulator, require_simulator
from packattn.attention.checks import MAX_HEAD_SIZE
from peers import PEERS
from reporting.chart import draw
from reporting.ratios import OURS, timed
from runner.checking import TOLERANCES
from runner.measure import ATTENTION
from runner.worker import measure_all
from steps import model

VARIANT_WORKLOADS = ("short", "chat", "single")
# Real activations change the forward's path only in documents of several tiles.
RECORDED_WORKLOADS = ("instruct", "chat", "web")
DEFAULT_PACKS = 5
NO_PEERS = "none"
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


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)

    def add_list(group: argparse._ActionsContainer, flag: str, names: list[str], text: str) -> None:
        group.add_argument(flag, nargs="+", choices=names, metavar="NAME", help=f"{text}: {', '.join(names)}")

    parser.add_argument("--device", choices=STANDARD_SHAPES, help="the default is the GPU, if there is one")
    parser.add_argument("--model", action="store_true", help="time a whole training step instead: see --model --help")
    parser.add_argument("--linear", action="store_true", help="time linear attention and the convolution instead")
    parser.add_argument("--rule", choices=linear.OTHER_SHAPES, help="with --linear on a GPU: another recurrence")
    parser.add_argument("--out", type=Path, metavar="STEM", help="write STEM.json, STEM.md and STEM.png")
    peers = list(dict.fromkeys([*PEERS, *modelled.ATTENTION_PEERS, *linear.PEERS, NO_PEERS]))
    add_list(parser, "--peers", peers, "the default is all that have the operator")
    parser.add_argument("--rounds", type=positive, default=5, help="samples of each contender (default 5)")
    parser.add_argument("--seed", type=whole, default=0, help="of the workloads' lengths and the sampled packs")
    parser.add_argument("--timeout", type=positive, metavar="SECONDS", help="stop a contender whose turn takes longer")

    clock = parser.add_argument_group("without a GPU")
    text = "take the times from the simulator's clock, as this card (default H100)"
    clock.add_argument("--modelled", nargs="?", const="H100", type=str.upper, choices=CARDS, help=text)
    text = "simulate 1/N of the heads on 1/N of the card (default 4, or the most below it that divides the key heads)"
    clock.add_argument("--parts", type=positive, metavar="N", help=text)

    own = parser.add_argument_group("documents")
    documents = own.add_mutually_exclusive_group()
    add_list(
        documents, "--workloads", list(WORKLOADS), f"the default is all, or {' '.join(VARIANT_WORKLOADS)} in a variant"
    )
    documents.add_argument("--lengths", nargs="+", metavar="N", help="one pack, parted by commas or spaces")
    documents.add_argument("--lengths-file", type=Path, metavar="FILE", help="a data set's: CSV, JSON, .npy or text")
    own.add_argument("--lengths-column", metavar="NAME", help=f"a name, a number from 1, or {ALL_COLUMNS}")
    own.add_argument("--packs", type=positive, help=f"to sample if your lengths overflow one (default {DEFAULT_PACKS})")

    shape = parser.add_argument_group("shape and options")
    groups = variants(STANDARD_SHAPES["cpu"][0])
    names = ["standard", "all", *groups, *(name for members in groups.values() for name in members)]
    add_list(shape, "--variants", names, "named changes to the shape, or groups of them")
    shape.add_argument("--dtype", choices=TOLERANCES)
    shape.add_argument("--tokens", type=positive, help="in a pack")
    for flag in ("--heads", "--key-heads", "--head-size", "--value-size"):
        shape.add_argument(flag, type=positive)
    shape.add_argument("--non-causal", dest="causal", action="store_false", default=None)
    shape.add_argument("--window", type=whole, help="keys seen beside the query's own")
    shape.add_argument("--softcap", type=float)
    shape.add_argument("--sinks", action="store_true", default=None)
    shape.add_argument("--dropout", type=float)
    shape.add_argument("--strided", action="store_true", default=None, help="slice q, k and v from one tensor")
    shape.add_argument("--prefixes", action="store_true", default=None, help="make documents prompts with completions")
    for flag, text in (
        ("--real-activations", "take q and k from a trained model"),
        ("--backward-loop", "call .backward(), as a training loop does"),
        ("--mma-sync", "hold packattn to an A100's kernels, against FlashAttention-2"),
    ):
        shape.add_argument(flag, action="store_true", default=None, help=text)
    return parser


def choose_shapes(args: argparse.Namespace, own: list[int]) -> dict[Shape, str]:
    """Each shape to time, with the name of its variant."""
    changes = {field.name: value for field in fields(Shape) if (value := getattr(args, field.name)) is not None}
    if args.lengths and sum(own) <= LARGE_PACK:
        changes.setdefault("tokens", sum(own))
    if args.mma_sync and args.device != "cuda":
        raise ValueError("--mma-sync needs a GPU")
    if args.head_size:
        changes.setdefault("value_size", args.head_size)
    if args.linear and (args.variants or changes.keys() - linear.SHAPE_OPTIONS):
        raise ValueError("--linear takes a dtype, tokens, heads and their sizes, and no variant or other option")
    if args.rule and not (args.linear and args.device == "cuda"):
        raise ValueError("--rule needs --linear, and a GPU or --modelled")
    shapes: dict[Shape, str] = {}
    standards = (linear.STANDARD_SHAPES if args.linear else STANDARD_SHAPES)[args.device]
    for standard in [linear.OTHER_SHAPES[args.rule]] if args.rule else standards:
        for name, shape in vary(replace(standard, **changes), args.variants or ["standard"]).items():
            if shape.heads % shape.key_heads:
                raise ValueError(f"--key-heads ({shape.key_heads}) must divide --heads ({shape.heads})")
            if not args.linear and max(shape.head_size, shape.value_size) > MAX_HEAD_SIZE:
                raise ValueError(f"--head-size and --value-size must be at most {MAX_HEAD_SIZE}")
            if not 0 <= shape.dropout < 1:
                raise ValueError("--dropout must be at least 0 and less than 1")
            if not 0 <= shape.softcap < torch.inf:
                raise ValueError("--softcap must be finite and not negative")
            if shape.prefixes and (shape.window is not None or not shape.causal):
                raise ValueError("--prefixes is timed only causal and without a window")
            shapes.setdefault(shape, name)
    return shapes


def own_lengths(args: argparse.Namespace) -> list[int]:
    """The user's lengths, or none."""
    if args.lengths_column and not args.lengths_file:
        raise ValueError("--lengths-column needs --lengths-file")
    if args.packs and not (args.lengths or args.lengths_file):
        raise ValueError("--packs needs --lengths or --lengths-file")
    try:
        if args.lengths_file:
            return read_lengths(args.lengths_file, args.lengths_column)
        return parse_lengths(args.lengths) if args.lengths else []
    except ValueError as error:
        raise ValueError(f"{args.lengths_file or '--lengths'}: {error}") from error


def own_cases(args: argparse.Namespace, variant: str, shape: Shape, own: list[int]) -> list[Case]:
    packs = sample_packs(own, shape.tokens, args.packs or DEFAULT_PACKS, args.seed)
    names = [f"own-{number + 1}" for number in range(len(packs))] if sum(own) > shape.tokens else ["own"]
    return [
        Case(variant, name, replace(shape, tokens=sum(pack)), pack, None)
        for name, pack in zip(names, packs, strict=True)
    ]


def workload_cases(args: argparse.Namespace, variant: str, shape: Shape) -> list[Case]:
    if shape.prefixes and not args.workloads:
        return [Case(variant, "prompts", shape, fit(itertools.repeat(TREE_TOKENS), shape.tokens), 1)]
    usual = RECORDED_WORKLOADS if shape.real_activations else WORKLOADS if variant == "standard" else VARIANT_WORKLOADS
    names = list(dict.fromkeys(args.workloads or usual))
    drawn = {name: draw_lengths(WORKLOADS[name], shape.tokens, args.seed) for name in names}
    return [
        Case(variant, name, shape, lengths, target(shape, name), mean_target(shape, names))
        for name, lengths in drawn.items()
        if max(lengths) <= LONG_DOCUMENT or args.workloads or args.tokens
    ]


def choose_cases(args: argparse.Namespace, own: list[int]) -> list[Case]:
    cases = []
    for shape, variant in choose_shapes(args, own).items():
        for case in own_cases(args, variant, shape, own) if own else workload_cases(args, variant, shape):
            cases.append(replace(case, lengths=split_to_fit(case.lengths)) if shape.real_activations else case)
    return list(dict.fromkeys(map(linear.adopt, cases) if args.linear else cases))


def choose_device(args: argparse.Namespace) -> str:
    if args.modelled:
        if args.device == "cpu":
            raise ValueError("--modelled has no clock for --device cpu")
        return "cuda"
    if args.parts:
        raise ValueError("--parts needs --modelled")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: torch finds no GPU")
    return args.device or ("cuda" if torch.cuda.is_available() else "cpu")


def choose_contenders(args: argparse.Namespace) -> list[str]:
    usual = linear.PEERS if args.linear else PEERS
    simulated = modelled.LINEAR_PEERS if args.linear else modelled.ATTENTION_PEERS
    able = simulated if args.modelled else usual
    against_flash_2 = ["flash-attn" if args.modelled else "flash-2"]
    names = [name for name in args.peers or (against_flash_2 if args.mma_sync else able) if name != NO_PEERS]
    for name in names:
        if name not in [*usual, *simulated]:
            raise ValueError(f"--peers: {name} {'does not run with' if args.linear else 'needs'} --linear")
        if name not in able:
            reason = f"does not run with --modelled, which has {', '.join(able)}"
            raise ValueError(f"--peers: {name} {reason if args.modelled else 'needs --modelled'}")
    return list(dict.fromkeys([OURS, *names]))


def describe_share(share: Share) -> dict[str, Any]:
    details = {**share._asdict(), "multiprocessors": share.multiprocessors}
    return {"hardware": f"a modelled {share.card}, with no GPU", "modelled": details}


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
    try:
        args.device = choose_device(args)
        names = choose_contenders(args)
        own = own_lengths(args)
        cases = choose_cases(args, own)
        if share := args.modelled and choose_share(args.modelled, args.parts, cases):
            require_simulator()
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    suite = linear.SUITE if args.linear else ATTENTION
    if share:
        enter_simulator(share, [__file__, *arguments])
        from modelled.contest import modelled_suite

        suite = modelled_suite(suite, share)
        cases = [replace(case, target=None, mean_target=None) for case in cases]
    run = {**report.environment(args.device), **(describe_share(share) if share else {}), "seed": args.seed}
    run["results"] = []
    if own:
        run["lengths"] = {"documents": len(own), "tokens": sum(own), "longest": max(own)}
    with tqdm(total=len(cases), unit="case", mininterval=0.2 if sys.stderr.isatty() else 5, miniters=0) as bar:

        def progress(case: Case, name: str) -> None:
            bar.set_postfix_str(f"{case.variant}, {case.shape.dtype}, {case.workload}: {name}", refresh=False)
            bar.update(0)

        results = measure_all(cases, names, args.rounds, progress, suite, args.timeout)
        with suppress(KeyboardInterrupt), closing(results):
            for result in results:
                run["results"].append(result)
                if args.out:
                    report.save(run, args.out)
                bar.update()
    if not run["results"]:
        return 1
    print(report.markdown(run), end="")
    if args.out and len(names) > 1:
        draw(run, Path(f"{args.out}.png"))
    return int(sum(OURS in timed(result) for result in run["results"]) < len(cases))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
