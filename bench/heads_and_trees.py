"""Model few key heads beside groups of two, and trees beside their rows apart, by the simulator's clock."""

import argparse
import itertools
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import report
from cases.workloads import STANDARD_SHAPES, WORKLOADS, Case, draw_lengths, sized
from modelled.share import CARDS, Share, choose_share, enter_simulator, require_simulator
from reporting.ratios import OURS, timed
from run import positive
from runner.measure import ATTENTION
from runner.worker import measure_all

STANDARD = STANDARD_SHAPES["cuda"][0]
# Query heads, key heads and their size.
HEADS = ((16, 2, 128), (28, 4, 128), (8, 2, 256), (14, 2, 64), (4, 1, 256))
PACKS = ("web", "single")
# So many trees, each a prefix of this length, with so many branches of that length.
TREES = {
    "One token over 32 rows of 99": (1, 1, 32, 99),
    "24 tokens over 24 rows of 150": (1, 24, 24, 150),
    "Six prompts of 350, with two answers of 70": (6, 350, 2, 70),
    "A prompt of 700, with 12 completions of 90": (1, 700, 12, 90),
}


@dataclass(frozen=True)
class Forest(Case):
    """Documents that each have a prefix of this length, and then equal branches."""

    prefix: int = 0
    branches: int = 1

    @cached_property
    def tree(self) -> tuple[Tensor, Tensor]:
        segments = [0]
        parents: list[int] = []
        for length in self.lengths:
            segments += [self.prefix, *[(length - self.prefix) // self.branches] * self.branches]
            parents += [-1, *[len(parents)] * self.branches]
        return torch.tensor(segments).cumsum(0).int(), torch.tensor(parents).int()


class Pair(NamedTuple):
    case: Case
    baseline: Case


def head_pair(heads: int, key_heads: int, size: int, workload: str, tokens: int) -> Pair:
    shape = replace(STANDARD, tokens=tokens, heads=heads, key_heads=key_heads, **sized(size))
    name = f"{heads}/{key_heads} x {size}, {workload}, {tokens:,} tokens"
    case = Case("", name, shape, draw_lengths(WORKLOADS[workload], tokens, 0), None)
    return Pair(case, replace(case, shape=replace(shape, key_heads=heads // 2)))


def tree_pair(name: str, trees: int, prefix: int, branches: int, length: int) -> Pair:
    lengths, rows = (prefix + branches * length,) * trees, (prefix + length,) * (trees * branches)
    shape = replace(STANDARD, tokens=sum(lengths), prefixes=True)
    forest = Forest("", name, shape, lengths, None, prefix=prefix, branches=branches)
    return Pair(forest, Case("", name, replace(STANDARD, tokens=sum(rows)), rows, None))


def model_cases(share: Share, cases: list[Case]) -> list[dict[str, Any]]:
    """Each one's entry, from a process that is that share of the card."""
    from modelled.contest import modelled_suite

    def progress(case: Case, name: str) -> None:
        if name == OURS:
            print(f"{case.workload} ({case.shape})", file=sys.stderr)

    enter_simulator(share, sys.argv)
    entries = []
    for result in measure_all(cases, [OURS], 1, progress, modelled_suite(ATTENTION, share)):
        if OURS not in timed(result):
            raise SystemExit(f"{result['workload']}: {result['contenders'][OURS]['failed']}")
        entries.append(result["contenders"][OURS])
    return entries


def pair_row(pair: Pair, share: Share, entry: dict[str, Any], baseline: dict[str, Any]) -> dict[str, str]:
    main = max(entry["launches"]["backward"], key=lambda launch: launch["seconds"])
    return {
        "case": pair.case.workload,
        "share": f"1/{share.parts}",
        **{
            f"modelled {name}µs": " / ".join(f"{each[step]['median'] * 1e6:,.0f}" for step in ("forward", "both"))
            for name, each in (("", entry), ("baseline ", baseline))
        },
        "modelled ratio": f"{entry['both']['median'] / baseline['both']['median']:.2f}",
        "backward's SMs / tensor / DRAM": " / ".join(f"{main['busy'][unit]:.0%}" for unit in ("sms", "tensor", "dram")),
    }


def model_pairs(card: str, pairs: list[Pair]) -> str:
    """A table of them. The two of a pair run on the same share of the card."""
    rows = []
    for share, found in itertools.groupby(pairs, lambda pair: choose_share(card, None, list(pair))):
        group = list(found)
        entries = iter(model_cases(share, [case for pair in group for case in pair]))
        rows += [pair_row(pair, share, next(entries), next(entries)) for pair in group]
    return report.table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", nargs="?", default="H100", type=str.upper, choices=CARDS)
    parser.add_argument("--tokens", type=positive, default=4096, help="in a pack of few key heads (default 4096)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the tables here too")
    args = parser.parse_args()
    try:
        require_simulator()
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    enter_simulator(Share(args.card, 1), sys.argv)
    parts = [
        f"# Few key heads and trees on a modelled {args.card}, with no GPU",
        report.heading(report.environment("cuda")),
        "**Every time and ratio here is modelled by the simulator's clock. No GPU measured it.** Times are forward / "
        "forward plus backward, in bfloat16, and the ratio is of the latter. The last column is how busy the "
        "backward's longest kernel keeps those units.",
        "## Few key heads, over the same query heads in groups of two",
        model_pairs(args.card, [head_pair(*heads, pack, args.tokens) for heads in HEADS for pack in PACKS]),
        f"## Trees, over their rows apart, at {STANDARD.heads}/{STANDARD.key_heads} heads of {STANDARD.head_size}",
        model_pairs(args.card, [tree_pair(name, *tree) for name, tree in TREES.items()]),
    ]
    text = "\n\n".join(parts) + "\n"
    print(text, end="")
    if args.out:
        args.out.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
