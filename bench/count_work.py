"""Count the work that packattn's GPU kernels do, by workload.

    tests/gpusim/run python bench/count_work.py [--seed N]       # as an H100, beside FlashAttention-3
    GPUSIM_ARCH=80 tests/gpusim/run python bench/count_work.py   # as an A100, beside packattn as an H100

bf16, causal, 4,096 tokens, 4 query heads, 1 key head, head size 128. The tree is a prompt of 1,024 tokens with 8
completions of 128. Figures are issued over useful tensor FLOPs, and the backward's bytes written over the size of its
gradients. They stand in for time where there is no GPU; a time measured on one overrules them. The figures to compare
with are for seed 0. FlashAttention-3's (commit 0251105) were counted the same way and leave out its two memsets.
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
TREE = ([1024, *[128] * 8], [-1, *[0] * 8])
# The forward's and the backward's FLOPs as an H100. Another card may issue a tenth more, and has no other target.
ON_HOPPER = {
    "tiny": (4.00, 7.61),
    "short": (1.65, 2.17),
    "chat": (1.10, 1.17),
    "skewed": (1.03, 1.08),
    "single": (1.01, 1.02),
    "tree": (1.02, 1.04),
}


def lengths(median: int, sigma: float, leading: int, seed: int) -> list[int]:
    random, found = np.random.default_rng(seed), [leading] if leading else []
    while sum(found) < TOKENS:
        drawn = int(random.lognormal(np.log(median), sigma)) if sigma else median
        found.append(min(max(1, drawn), TOKENS - sum(found)))
    return found


def count(documents: list[int], parents: list[int] | None = None) -> tuple[float, ...]:
    shapes = [(sum(documents), heads, HEAD_SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    query, key, value = inputs = [torch.randn(shape).bfloat16().cuda().requires_grad_() for shape in shapes]
    offsets = torch.tensor([0, *documents]).cumsum(0).int().cuda()
    tree = None if parents is None else torch.tensor(parents).cuda()
    with gpusim.launches() as forward:
        out = packattn.varlen_attention(query, key, value, offsets, parents=tree)
    with gpusim.launches() as backward:
        gradients = torch.autograd.grad(out, inputs, torch.randn_like(out))
    with_prompt = documents[0] * sum(documents[1:]) if parents else 0
    pairs = (sum(n * (n + 1) // 2 for n in documents) + with_prompt) * HEADS * HEAD_SIZE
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
    seed, hopper = parser.parse_args().seed, torch.cuda.get_device_capability() == (9, 0)
    title, misses = f"ours / target / {'FA3' if hopper else 'H100'}", []
    print(f"{title:22}" + "".join(f"{column:>26}" for column in COLUMNS))
    for name, on_hopper in ON_HOPPER.items():
        ours = count(lengths(*WORKLOADS[name][0], seed)) if name in WORKLOADS else count(*TREE)
        peer: tuple[float, ...] = on_hopper
        targets = tuple(round(1.1 * figure, 2) for figure in on_hopper)
        if hopper and name in WORKLOADS:
            _, peer, targets = WORKLOADS[name]
        cells = [f"{value:.2f}" for value in ours]
        for column, (target, theirs) in enumerate(zip(targets, peer, strict=True)):
            # Below 1 is less than the job needs: the work ran somewhere that is not counted.
            misses.append(not 0.99 <= ours[column] <= target)
            cells[column] = f"{'!' * misses[-1]}{cells[column]} / {target} / {theirs}"
        print(f"{name:22}" + "".join(f"{cell:>26}" for cell in cells), flush=True)
    print(f"{sum(misses)} of {len(misses)} work targets missed")
    return any(misses)


if __name__ == "__main__":
    sys.exit(main())
