"""A few small checked calls that between them reach each GPU kernel, for compute-sanitizer to watch."""

import argparse
from dataclasses import replace

import torch

from cases import linear, mma_sync
from cases.workloads import Case, Shape, sized
from reporting.ratios import OURS
from runner.measure import ATTENTION, Suite
from runner.timing import both

# Around the tiles' edges, with a ragged end against the end of each tensor.
LENGTHS = (1, 15, 17, 64, 127, 129, 300, 33)
BASE = Shape("cuda", "bfloat16", sum(LENGTHS), heads=4, key_heads=1)
SHAPES = (
    BASE,
    replace(BASE, prefixes=True),
    *(replace(BASE, heads=2, **sized(size)) for size in (72, 96, 256, 512)),
    replace(BASE, heads=2, head_size=192),
    replace(BASE, dropout=0.1, **sized(64)),
    replace(BASE, dtype="float16", causal=False, window=70, strided=True, **sized(64)),
    replace(BASE, dtype="float32", head_size=40, value_size=24, softcap=5.0, sinks=True),
)

LINEAR_SHAPES = [
    linear.LinearShape("cuda", dtype, sum(LENGTHS), 2, 1, *sizes, convolution=convolution)
    for dtype, sizes in (("bfloat16", (128, 128)), ("float16", (40, 20)))
    for convolution in (False, True)
]


def check(suite: Suite, case: Case) -> str:
    inputs = suite.random_inputs(case.shape)
    results = [result.cpu() for result in both(suite.contenders[OURS](case, inputs), inputs)]
    # The reference would drop other weights.
    if case.shape.dropout:
        if not all(result.isfinite().all() for result in results):
            raise SystemExit(f"{case.shape}: a result is not finite")
        return "finite"
    # The reference runs on the CPU, out of the sanitizer's way.
    inputs = inputs._replace(leaves=[leaf.cpu() for leaf in inputs.leaves], grad=inputs.grad.cpu())
    expected = suite.expected_results(replace(case, shape=replace(case.shape, device="cpu")), inputs)
    return f"relative error {suite.check_results(case.shape, results, expected):.2g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mma-sync", action="store_true", help="hold attention to an A100's kernels")
    held = parser.parse_args().mma_sync
    torch.manual_seed(0)
    cases = [(ATTENTION, Case("", "", replace(shape, mma_sync=held), LENGTHS, None)) for shape in SHAPES]
    if held:
        mma_sync.hold()
    else:
        cases += [(linear.SUITE, linear.LinearCase("", "", shape, LENGTHS, None)) for shape in LINEAR_SHAPES]
    for suite, case in cases:
        print(f"{case.shape}: {check(suite, case)}", flush=True)


if __name__ == "__main__":
    main()
