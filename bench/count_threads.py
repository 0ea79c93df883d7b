"""Count how the CPU kernels share a pack among many threads, on a machine with any number of cores.

    python bench/count_threads.py [--threads 64] [--tokens 4096]

The kernels' own schedule lists its batches of tasks, and each goes to the thread that has had the fewest scores so far.
A cell has the least and the greatest share of a thread, forward or backward, where 1 is even. A count is not a time.
"""

import argparse
import heapq
import itertools
from typing import Any, NamedTuple
from unittest import mock

import torch

import packattn
from cases.workloads import WORKLOADS, Case, Shape, draw_lengths
from packattn import _C
from packattn.core.machine import InstructionSet
from report import table

TILE_ROWS = 256
# Heads, key heads, the head size and the value size.
HEADS = [(8, 2, 128, 128), (9, 3, 64, 64), (8, 8, 128, 128), (8, 1, 128, 128), (8, 2, 256, 256), (8, 2, 32, 32)]


class Count(NamedTuple):
    """Each field has an entry for every thread that works."""

    shares: list[float]
    """Its scores, over an even share."""
    lean: list[bool]
    scratch_bytes: list[int]


def count(shape: Shape, workload: str, threads: int, build: InstructionSet = InstructionSet.AVX2) -> list[Count]:
    """The forward's count and the backward's. No kernel runs, so the processor need not have the build."""
    case = Case("", workload, shape, draw_lengths(WORKLOADS[workload], shape.tokens, 0), None)
    first, last = case.intervals
    group = shape.heads // shape.key_heads
    scores_before = [0, *(last - first).repeat_interleave(group).cumsum(0).tolist()]
    ends = dict(itertools.pairwise(case.offsets.tolist()))

    def count_scores(query: int, *tiles: int) -> int:
        begin, end = (scores_before[min(query * group + tile * TILE_ROWS, ends[query] * group)] for tile in tiles)
        return end - begin

    counts = []

    def share_out(arguments: Any, out: torch.Tensor, lse: torch.Tensor, *_: int) -> None:
        for backward in (False, True):
            lean, scratch_bytes, batches = _C.cpu_list_tasks(arguments, out, lse, backward, build, threads)
            loads = [0] * len(lean)
            for batch in batches:
                heapq.heapreplace(loads, loads[0] + sum(count_scores(*task) for task in batch))
            even = scores_before[-1] * shape.key_heads / threads
            counts.append(Count([load / even for load in loads], lean, scratch_bytes))

    sizes = [(shape.heads, shape.head_size), (shape.key_heads, shape.head_size), (shape.key_heads, shape.value_size)]
    query, key, value = (torch.empty(shape.tokens, *size, dtype=shape.torch_dtype) for size in sizes)
    with mock.patch.object(_C, "cpu_forward", share_out):
        packattn.varlen_attention(
            query, key, value, case.offsets, causal=shape.causal, window_size=shape.window_size, softcap=shape.softcap
        )
    return counts


def describe(shape: Shape, threads: int) -> dict[str, str]:
    counts = {workload: count(shape, workload, threads) for workload in WORKLOADS}
    passes = list(itertools.chain(*counts.values()))
    row = {
        "Shape": str(shape),
        "Fewest threads": str(min(len(each.shares) for each in passes)),
        "Most lean": str(max(sum(each.lean) for each in passes)),
    }
    for workload, (forward, backward) in counts.items():
        shares = forward.shares + backward.shares
        row[workload] = f"{min(shares):.1f} to {max(shares):.1f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    shapes = [Shape("cpu", dtype, options.tokens, *heads) for dtype in ("float32", "bfloat16") for heads in HEADS]
    print(table([describe(shape, options.threads) for shape in shapes]))


if __name__ == "__main__":
    main()
