"""Count the work that packattn's GPU kernels do, beside FlashAttention-3's on the same input.

    tests/gpusim/run python bench/count_work.py [--seed N]

bf16, causal, 4,096 tokens, 4 query heads, 1 key head, head size 128. Figures are issued over useful
tensor FLOPs, and the backward's bytes written over the size of its gradients. They stand in for time
where there is no GPU; a time measured on one overrules them. FlashAttention-3's figures (commit
0251105, seed 0) were counted the same way and leave out its two memsets.
"""

import argparse
import sys

import numpy as np
import torch

import gpusim
import packattn

TOKENS, HEADS, KEY_HEADS, HEAD_SIZE = 4096, 4, 1, 128
COLUMNS = ("forward FLOPs", "backward FLOPs", "backward writes", "launches")
# name: (median length, log-normal sigma, leading document), FlashAttention-3's figures, our targets
WORKLOADS = {
    "tiny": ((16, 0.5, 0), (21.25, 39.77, 30.2, 7), (9.0, 10.0, 1.2, 5)),
    "short": ((56, 0.55, 0), (3.88, 4.51, 10.3, 7), (2.8, 3.0, 2.0, 5)),
    "chat": ((300, 0.8, 0), (1.35, 1.44, 9.2, 7), (1.35, 1.45, 5.0, 5)),
    "skewed": ((32, 0.0, 2048), (1.17, 1.29, 16.7, 7), (1.15, 1.2, 8.0, 5)),
    "single": ((1, 0.0, TOKENS), (1.03, 1.03, 27.0, 7), (1.07, 1.07, 27.0, 5)),
}


def lengths(median: int, sigma: float, leading: int, seed: int) -> list[int]:
    random, found = np.random.default_rng(seed), [leading] if leading else []
    while sum(found) < TOKENS:
        drawn = int(random.lognormal(np.log(median), sigma)) if sigma else median
        found.append(min(max(1, drawn), TOKENS - sum(found)))
    return found


def count(documents: list[int]) -> tuple[float, ...]:
    shapes = [(TOKENS, heads, HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    query, key, value = inputs = [torch.randn(shape).bfloat16().cuda().requires_grad_() for shape in shapes]
    offsets = torch.tensor([0, *documents]).cumsum(0).int().cuda()
    with gpusim.launches() as forward:
        out = packattn.varlen_attention(query, key, value, offsets)
    with gpusim.launches() as backward:
        gradients = torch.autograd.grad(out, inputs, torch.randn_like(out))
    pairs = sum(n * (n + 1) // 2 for n in documents) * HEADS * HEAD_SIZE
    return (
        sum(launch["tensor_flops"] for launch in forward) / (4 * pairs),
        sum(launch["tensor_flops"] for launch in backward) / (10 * pairs),
        sum(launch["bytes_written"] for launch in backward) / sum(g.nbytes for g in gradients),
        len(forward) + len(backward),
    )


def main() -> bool:
    torch.autograd.set_multithreading_enabled(False)  # its thread can abort the exit
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    seed, missed = parser.parse_args().seed, 0
    print(f"{'ours / target / FA3':20}" + "".join(f"{column:>26}" for column in COLUMNS))
    for name, (shape, peer, targets) in WORKLOADS.items():
        ours = count(lengths(*shape, seed))
        # Below 1 is less than the job needs: the work ran somewhere that is not counted.
        misses = [not 0.99 <= value <= target for value, target in zip(ours, targets, strict=True)]
        cells = [
            f"{'!' * miss}{value:.2f} / {target} / {theirs}"
            for miss, value, target, theirs in zip(misses, ours, targets, peer, strict=True)
        ]
        print(f"{name:20}" + "".join(f"{cell:>26}" for cell in cells), flush=True)
        missed += sum(misses)
    print(f"{missed} of {len(WORKLOADS) * len(COLUMNS)} work targets missed")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())
