"""A few small checked calls that between them reach each GPU kernel, for compute-sanitizer to watch."""

from dataclasses import replace

import torch

import linear
from measure import ATTENTION, both
from ratios import OURS
from workloads import Case, Shape

# Around the tiles' edges, with a ragged end against the end of each tensor.
LENGTHS = (1, 15, 17, 64, 127, 129, 300, 33)
BASE = Shape("cuda", "bfloat16", sum(LENGTHS), heads=4, key_heads=1)
SHAPES = (
    BASE,
    replace(BASE, prefixes=True),
    replace(BASE, heads=2, head_size=256, value_size=256),
    replace(BASE, dtype="float16", head_size=64, value_size=64, causal=False, window=70, strided=True),
    replace(BASE, dtype="float32", head_size=40, value_size=24, softcap=5.0, sinks=True),
)

LINEAR_SHAPES = [
    linear.LinearShape("cuda", dtype, sum(LENGTHS), 2, 1, *sizes, convolution=convolution)
    for dtype, sizes in (("bfloat16", (128, 128)), ("float16", (40, 20)))
    for convolution in (False, True)
]

if __name__ == "__main__":
    torch.manual_seed(0)
    cases = [(ATTENTION, Case("", "", shape, LENGTHS, None)) for shape in SHAPES]
    cases += [(linear.SUITE, linear.LinearCase("", "", shape, LENGTHS, None)) for shape in LINEAR_SHAPES]
    for suite, case in cases:
        inputs = suite.random_inputs(case.shape)
        results = [result.cpu() for result in both(suite.contenders[OURS](case, inputs), inputs)]
        # The reference runs on the CPU, out of the sanitizer's way.
        inputs = inputs._replace(leaves=[leaf.cpu() for leaf in inputs.leaves], grad=inputs.grad.cpu())
        expected = suite.expected_results(replace(case, shape=replace(case.shape, device="cpu")), inputs)
        print(f"{case.shape}: relative error {suite.check_results(case.shape, results, expected):.2g}", flush=True)
