"""A few small checked calls that between them reach each GPU kernel, for compute-sanitizer to watch."""

from dataclasses import replace

import torch

from checking import check_results, expected_results, random_inputs
from measure import both
from peers import ours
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

if __name__ == "__main__":
    torch.manual_seed(0)
    for shape in SHAPES:
        case, inputs = Case("", "", shape, LENGTHS, None), random_inputs(shape)
        results = [result.cpu() for result in both(ours(case, inputs), inputs)]
        # The reference runs on the CPU, out of the sanitizer's way.
        inputs = inputs._replace(leaves=[leaf.cpu() for leaf in inputs.leaves], grad=inputs.grad.cpu())
        expected = expected_results(replace(case, shape=replace(shape, device="cpu")), inputs)
        print(f"{shape}: relative error {check_results(shape, results, expected):.2g}", flush=True)
