"""Time forward plus backward on the CPU in one process, sharded by head and split along the tokens. A rank is a thread.

torchrun --standalone --nproc-per-node 2 bench/processes.py
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import packattn

HEADS, HEAD_SIZE = (16, 4, 4), 64
# Tokens in the pack, tokens in a document, and how many times to run it.
PACKS = ((64, 16, 200), (4096, 128, 20), (8192, 4096, 3))


def milliseconds(attention: Callable[..., Any], inputs: Iterable[Tensor], offsets: Tensor, runs: int) -> float:
    leaves, times = [tensor.detach().requires_grad_() for tensor in inputs], []
    for _ in range(1 + runs):
        dist.barrier()
        start = time.perf_counter()
        out = attention(*leaves, offsets)
        torch.autograd.grad(out, leaves, out.detach())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    lines = ["| Tokens | In a document | One process | Sharded by head | Split |", "|---|---|---|---|---|"]
    for tokens, length, runs in PACKS:
        whole = [torch.randn(tokens, heads, HEAD_SIZE, dtype=torch.bfloat16) for heads in HEADS]
        ways: list[tuple[Callable[..., Any], Iterable[Tensor]]] = [
            (packattn.varlen_attention, whole),
            (packattn.varlen_attention, [distribute_tensor(tensor, mesh, [Shard(1)]) for tensor in whole]),
            (packattn.ulysses_attention, map(packattn.split_tokens, whole)),
        ]
        times = [f"{milliseconds(*way, torch.arange(0, tokens + 1, length), runs):.2f}" for way in ways]
        lines.append(f"| {tokens:,} | {length:,} | {' | '.join(times)} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
