"""Count the work of the convolution's and linear attention's GPU kernels, beside fla's on the same input.

    GPUSIM_ARCH=80 tests/gpusim/run python bench/count_linear.py

Forward plus backward in bf16, with one key head and two heads of 128. fla is counted if `fla-core` is installed, and it
refuses Hopper on some releases of Triton. torch's own operators are not counted. A count is not a time.
"""

import argparse
import math
from typing import Any
from unittest import mock

import torch
from triton import Config
from triton.runtime import Autotuner

import gpusim
from linear import SUITE, LinearCase, LinearShape
from measure import both
from peers import Skip
from ratios import OURS
from report import table
from workloads import WORKLOADS, draw_lengths


def largest_tiles(tuner: Autotuner, arguments: Any) -> list[Config]:
    """The simulator has no times to tune by. The largest tiles read the fewest bytes, which favours the peer."""
    return [
        max(tuner.configs, key=lambda each: (math.prod(each.kwargs.values()), each.num_warps == 4, -each.num_stages))
    ]


def count(case: LinearCase, name: str) -> dict[str, str]:
    inputs = SUITE.random_inputs(case.shape)
    function = SUITE.contenders[name](case, inputs)
    with gpusim.launches() as launches:
        results = [result.cpu() for result in both(function, inputs)]
    on_host = inputs._replace(leaves=[leaf.cpu() for leaf in inputs.leaves], grad=inputs.grad.cpu())
    SUITE.check_results(case.shape, results, SUITE.expected_results(case, on_host))
    flops = sum(launch["tensor_flops"] for launch in launches) / case.flops()["both"]
    read, written = (sum(launch[key] for launch in launches) for key in ("bytes_read", "bytes_written"))
    return {
        "workload": case.workload,
        "contender": name,
        **({} if case.shape.convolution else {"tensor FLOPs / useful": f"{flops:.2f}"}),
        "bytes / least": f"{(read + written) / case.least_bytes()['both']:.2f}",
        "of which written": f"{written / case.least_bytes()['both']:.2f}",
        "launches": str(len(launches)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2048, help="in the pack (default 2048)")
    tokens = parser.parse_args().tokens
    torch.autograd.set_multithreading_enabled(False)  # its thread can abort the exit
    for convolution in (False, True):
        shape, rows, absent = LinearShape("cuda", "bfloat16", tokens, 2, 1, convolution=convolution), [], set()
        for workload, lengths in WORKLOADS.items():
            case = LinearCase("standard", workload, shape, draw_lengths(lengths, tokens, 0), None)
            for name in (OURS, "fla"):
                try:
                    rows.append(count(case, name))
                except Skip as reason:
                    absent.add(f"{name} {reason}")
        print(f"### {shape}", table(rows), *absent, sep="\n\n", end="\n\n", flush=True)


if __name__ == "__main__":
    with mock.patch.multiple(
        Autotuner,
        prune_configs=largest_tiles,
        _bench=lambda *_, **__: [0.0] * 3,
        # Or Triton would keep the choice on disk, for later runs on a real GPU.
        check_disk_cache=lambda tuner, key, configs, choose: choose(),
    ):
        main()
