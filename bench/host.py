"""Time the host's part of a call, and count the Python and C functions that it enters.

    python bench/host.py                                    # on a GPU, with a pack so small that the host is the limit
    tests/gpusim/run python bench/host.py --against ../old  # with no GPU: the simulated driver skips every kernel
    python bench/host.py --device cpu --against ../old      # 16 tokens, with the kernels' own time

`--against` names other checkouts, each built in place. Each runs in a process of its own, and they take turns.
"""

import argparse
import contextlib
import gc
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

# Heads, key heads, head size, dtype and offsets.
PACKS = {"cuda": (32, 8, 128, torch.bfloat16, [0, 40, 128]), "cpu": (9, 3, 64, torch.float32, [0, 16])}
CALLS_IN_A_SAMPLE = 20

_calls: dict[str, Callable[[], Any]] = {}
_settings = contextlib.ExitStack()


def count_calls(call: Callable[[], Any]) -> int:
    """How many Python and C functions `sys.setprofile` sees this thread enter."""
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call") - 1  # The last is `setprofile`.


class OnlyAllocates(torch.autograd.Function):
    """What torch itself takes for any function with attention's results and gradients."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(query), torch.empty_like(query)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(query, key, value, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def make_inputs(device: str) -> list[Tensor]:
    heads, key_heads, size, dtype, offsets = PACKS[device]
    tensors = [torch.randn(offsets[-1], count, size).to(device, dtype) for count in (heads, key_heads, key_heads)]
    return [*tensors, torch.tensor(offsets, dtype=torch.int32, device=device)]


def make_calls(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> dict[str, Callable[[], Any]]:
    """Each is named for what it calls, `packattn.varlen_attention` or the op, and for its passes."""
    import packattn

    constants, grad = (query, key, value), query.clone()
    leaves = [tensor.detach().requires_grad_() for tensor in constants]
    # Empty documents give more shapes than packattn remembers.
    last = cu_seqlens.cpu()[-1:]
    unmet = itertools.cycle(
        [torch.cat([cu_seqlens.cpu(), last.repeat(count)]).to(query.device) for count in range(300)]
    )
    function: Any = packattn.varlen_attention
    op = torch.ops.packattn.varlen_attention
    return {
        "function, no gradients": partial(function, *constants, cu_seqlens),
        "function, forward": partial(function, *leaves, cu_seqlens),
        "function, both": lambda: torch.autograd.grad(function(*leaves, cu_seqlens), leaves, grad),
        "op, no gradients": partial(op, *constants, cu_seqlens),
        "op, forward": partial(op, *leaves, cu_seqlens),
        "op, both": lambda: torch.autograd.grad(op(*leaves, cu_seqlens)[0], leaves, grad),
        "op, both, new shapes": lambda: torch.autograd.grad(op(*leaves, next(unmet))[0], leaves, grad),
        "only allocating, both": lambda: torch.autograd.grad(OnlyAllocates.apply(*leaves)[0], leaves, grad),
    }


def import_checkout(root: Path) -> None:
    """Import a checkout's packattn in place of the installed one."""
    modules = []
    for name, folder in (("packattn", "python/packattn"), ("packattn.triton_kernels", "triton_kernels")):
        spec: Any = importlib.util.spec_from_file_location(name, root / folder / "__init__.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        modules.append((spec.loader, sys.modules[name]))
    for loader, module in modules:
        loader.exec_module(module)


def start(checkout: Path | None, device: str) -> dict[str, int]:
    """Warm this process's calls up, and return their counts."""
    if checkout:
        import_checkout(checkout)
    torch.set_num_threads(1)  # Only this thread's time is counted.
    _calls.update(make_calls(*make_inputs(device)))
    # As in the benchmark. Otherwise the time to wake autograd's thread would count, which a model pays once a step.
    _settings.enter_context(torch.autograd.set_multithreading_enabled(False))
    if "GPUSIM" in os.environ:
        import gpusim

        _settings.enter_context(gpusim.kernels_skipped())
    for call in [*_calls.values()] * 3:
        call()
    gc.freeze()
    return {name: count_calls(call) for name, call in _calls.items()}


def sample(name: str, device: str) -> float:
    """Microseconds of this thread's time a call."""
    call = _calls[name]
    for _ in range(CALLS_IN_A_SAMPLE // 4):
        call()
    torch.get_device_module(device).synchronize()
    begin = time.thread_time()
    for _ in range(CALLS_IN_A_SAMPLE):
        call()
    return (time.thread_time() - begin) / CALLS_IN_A_SAMPLE * 1e6


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=PACKS, default="cuda")
    parser.add_argument("--against", nargs="+", type=Path, default=[], metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=100, help="samples of each call (default 100)")
    parser.add_argument("--out", type=Path, metavar="FILE.md", help="also write the table here")
    args = parser.parse_args(arguments)
    for checkout in args.against:
        if not (checkout / "python/packattn").is_dir():
            parser.error(f"--against: {checkout} is not a checkout of packattn")

    # The simulator turns torch's caching allocator off, and a GPU would have it.
    os.environ.pop("PYTORCH_NO_CUDA_MEMORY_CACHING", None)
    checkouts = [None, *args.against]
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in checkouts]
    counts = [worker.submit(start, each, args.device).result() for worker, each in zip(workers, checkouts, strict=True)]
    rows = []
    for name in counts[0]:
        rounds = [[worker.submit(sample, name, args.device).result() for worker in workers] for _ in range(args.rounds)]
        for index, checkout in enumerate(checkouts):
            median = statistics.median(times[index] for times in rounds)
            ratio = statistics.median(times[0] / times[index] for times in rounds) if checkout else None
            label = checkout.resolve().name if checkout else "installed"
            rows.append([name, label, counts[index][name], median, ratio])
    for worker in workers:
        worker.shutdown()
    headers = ["call", "checkout", "functions entered", "median µs", "installed / this"]
    table = tabulate(rows, headers, "github", floatfmt=("", "", "", ".1f", ".2f"))
    print(table)
    if args.out:
        import report  # Not above: a worker must not import the installed packattn.

        run = report.environment(args.device)
        kernels = "a simulated driver that skips kernels" if "GPUSIM" in os.environ else run["hardware"]
        about = f"CPU time of one thread of {run['host']}, with {kernels}. {report.heading(run)}"
        args.out.write_text(f"# The host's time for a call\n\n{about}\n\n{table}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
