"""Checks and times alternatives to the GPU backward's tables, and prints the entries to commit.

    python bench/tune.py hopper --head-size 128     # triton_kernels/hopper/config.py
    python bench/tune.py ampere --head-size 128     # triton_kernels/ampere/config.py, for this card
    python bench/tune.py key_gradient               # a column of triton_kernels/portable/table.py

A table's alternatives compile side by side, each in its own process, and then take the GPU one at a time.
"""

import argparse
import itertools
import math
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from cases.workloads import STANDARD_SHAPES, WORKLOADS, Case, Shape, draw_lengths, sized
from packattn.attention import table as kernels
from packattn.triton_kernels.portable.table import HOPPER_TILES, TILES, Tiles, TileSet
from peers import CONTENDERS
from reporting.ratios import OURS
from runner.checking import check_results, expected_results, random_inputs
from runner.measure import describe
from runner.timing import both, sample

COLUMNS = TileSet._fields


def alternatives(table: str, size: int) -> list[Any]:
    if table == "hopper":
        from packattn.triton_kernels.hopper.config import SETTINGS

        choices = itertools.product((64, 128, 256, 512, 1024), (2, 3, 4) if size == 64 else (2,))
        return [SETTINGS[size]._replace(section_slots=slots, stages=stages) for slots, stages in choices]
    if table == "ampere":
        from packattn.triton_kernels.ampere.config import Settings

        every = itertools.starmap(Settings, itertools.product((128, 64, 32), (64, 32, 16), (2, 1), (8, 4)))
        # A thread has registers for up to 128 floats of `dk` and `dv`, and 32 scores.
        return [
            each
            for each in every
            if 768 <= each.keys * size / each.warps <= 2048 and each.keys * each.rows <= 1024 * each.warps
        ]
    sides = (16, 32) if table == "short" else (32, 64, 128)
    return [Tiles(*tiles) for tiles in itertools.product(sides, sides, (4, 8), (1, 2))]


def install(table: str, size: int, candidate: Any) -> None:
    if table == "hopper":
        from packattn.triton_kernels.hopper.config import SETTINGS

        SETTINGS[size] = candidate
        return
    if table == "ampere":
        from packattn.triton_kernels.ampere import config

        for by_width in config.SETTINGS.values():
            by_width.update(dict.fromkeys(by_width, candidate))
        kernels.BACKWARD = tuple(kernel for kernel in kernels.BACKWARD if "wgmma" not in kernel.name)
        return
    changes = {table: candidate}
    if table == "key_gradient":
        changes["query_gradient"] = TILES[2, size].query_gradient._replace(
            warps=candidate.warps, stages=candidate.stages
        )
    TILES[2, size] = HOPPER_TILES[2, size] = TILES[2, size]._replace(**changes)
    kernels.BACKWARD = tuple(kernel for kernel in kernels.BACKWARD if "Gluon" not in kernel.name)
    if table == "forward":
        kernels.FORWARD = tuple(kernel for kernel in kernels.FORWARD if "CUDA" not in kernel.name)


def shape_of(args: argparse.Namespace, tokens: int) -> Shape:
    heads = {"heads": args.heads, "key_heads": args.key_heads}
    return replace(STANDARD_SHAPES["cuda"][0], tokens=tokens, **heads, **sized(args.head_size))


def attempt(args: argparse.Namespace, candidate: Any, timed: bool) -> list[float] | str:
    """The median seconds of forward plus backward on each workload, or what went wrong."""
    install(args.table, args.head_size, candidate)
    shape = shape_of(args, args.tokens if timed else 16)
    inputs, times = random_inputs(shape), []
    try:
        with torch.autograd.set_multithreading_enabled(False):
            for name in args.workloads:
                case = Case("", name, shape, draw_lengths(WORKLOADS[name], shape.tokens, 0), None)
                call: Callable[[], Any] = partial(both, CONTENDERS[OURS](case, inputs), inputs)
                check_results(shape, call(), expected_results(case, inputs))
                times.append(statistics.median(sample("cuda", call, 5) for _ in range(3)) if timed else 0)
    except Exception as error:
        return describe(error)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="table", required=True)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--head-size", type=int, choices=(64, 96, 128, 192, 256, 512), default=128)
    shared.add_argument("--heads", type=int, default=32)
    shared.add_argument("--key-heads", type=int, default=8)
    shared.add_argument("--tokens", type=int, default=16384)
    for table in ("hopper", "ampere", *COLUMNS):
        command = commands.add_parser(table, parents=[shared])
        command.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "chat", "web", "skewed"])
        command.add_argument("--first", type=int, help="try only this many alternatives")
    args = parser.parse_args()
    if min(args.heads, args.key_heads, args.tokens) < 1 or args.heads % args.key_heads:
        parser.error("--heads, --key-heads and --tokens must be positive, and --key-heads must divide --heads")
    if args.table in COLUMNS and (2, args.head_size) not in TILES:
        parser.error("the portable table's head sizes are powers of two")
    if args.table == "hopper" and args.head_size > 256:
        parser.error("the Hopper backward's head sizes end at 256")
    tried = alternatives(args.table, args.head_size)[: args.first]

    # Forking spares each process the imports. This one has not touched the GPU, and a fault ends only its candidate.
    def run(candidate: Any, timed: bool) -> Any:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            return process.submit(attempt, args, candidate, timed).result()

    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        pool.starmap(attempt, [(args, candidate, False) for candidate in tried], chunksize=1)
    results = [(candidate, run(candidate, True)) for candidate in tried]
    timed = sorted(
        (result for result in results if not isinstance(result[1], str)), key=lambda result: math.prod(result[1])
    )
    print(
        tabulate(
            [[candidate, *(1e3 * t for t in times)] for candidate, times in timed],
            ["ms", *args.workloads],
            floatfmt=".3f",
        )
    )
    for candidate, outcome in results:
        if isinstance(outcome, str):
            print(f"{candidate} failed: {outcome}")
    if timed:
        print(f"\nBest on {torch.cuda.get_device_name()} for {args.table} at head size {args.head_size}: {timed[0][0]}")


if __name__ == "__main__":
    main()
