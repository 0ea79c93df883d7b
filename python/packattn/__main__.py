"""`python -m packattn`: versions, the build, the kernel that each device and dtype gets and why, and a self-check."""

import argparse
import importlib.metadata
import platform
import sys
from itertools import accumulate

import torch
from torch import Tensor

from packattn import _C, launch, varlen_attention
from packattn.attention import table
from packattn.attention.arguments import Options
from packattn.attention.checks import MAX_HEAD_SIZE, Signature
from packattn.core import machine

LENGTHS = (1, 0, 37, 150)
# The relative L2 error that the self-check allows: some tens of roundings in fp32 and fp64, and two in 16 bits.
LIMITS = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-18, torch.float64: 2**-47}


def versions() -> str:
    found = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in ("packattn", "triton", "transformers"):
        distribution = next(iter(importlib.metadata.distributions(name=name)), None)
        found.append(f"{name} {distribution.version if distribution else 'not installed'}")
    return ", ".join(found)


def devices() -> dict[str, str]:
    threads, capability = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    found = {"cpu": f"{platform.machine()}, {threads} threads, torch's CPU capability is {capability}"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}"
    return found


def describe(query: Tensor, value: Tensor) -> str:
    """Which kernels a call with no options gets, and why it gets no faster ones."""
    shape = query.shape[-2], value.shape[-2], query.shape[-1], value.shape[-1]
    signature = Signature(query.device, query.dtype, *shape, Options())
    forward, backward = table.choose_forward(signature), table.choose_backward(signature)
    if forward.name == "C++":
        return f"C++, built for {machine.instruction_set(query.dtype).name}"
    return str(forward) if str(forward) == str(backward) else f"forward: {forward}; backward: {backward}"


def plain_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    documents = zip(*(tensor.transpose(0, 1).split(list(LENGTHS), 1) for tensor in (query, key, value)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    return torch.cat([attend(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in documents], 1).transpose(0, 1)


def self_check(query: Tensor, key: Tensor, value: Tensor) -> float:
    """The largest relative L2 error of the output and the three gradients, against PyTorch's attention in fp64."""
    inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
    exact_inputs = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    out = varlen_attention(query, key, value, torch.tensor([0, *accumulate(LENGTHS)], device=query.device))
    exact_out, grad_out = plain_attention(*exact_inputs), torch.randn_like(out)
    found = out, *torch.autograd.grad(out, inputs, grad_out)
    exact = exact_out, *torch.autograd.grad(exact_out, exact_inputs, grad_out.cpu().double())
    errors = [torch.dist(ours.cpu().double(), right) / right.norm() for ours, right in zip(found, exact, strict=True)]
    return torch.stack(errors).max().item()


def report(device: str, dtype: torch.dtype, head_size: int) -> bool:
    """Print one dtype's kernel and self-check, and return whether it passed."""
    query, key, value = (torch.randn(sum(LENGTHS), heads, head_size).to(device, dtype) for heads in (4, 2, 2))
    print(f"  {str(dtype).removeprefix('torch.'):9} {describe(query, value)}", flush=True)
    error = self_check(query, key, value)
    passed = error <= LIMITS[dtype]
    print(f"  {'':9} self-check {'passed' if passed else 'FAILED'}: error {error:.1e}, limit {LIMITS[dtype]:.1e}")
    return passed


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"]:
        launch.run(arguments[1:])
    epilog = "`python -m packattn run COMMAND...` runs a command with the transformers backends registered."
    parser = argparse.ArgumentParser(prog="python -m packattn", description=__doc__, epilog=epilog)
    parser.add_argument("--head-size", type=int, default=64, help="the head size to describe and check (default: 64)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="one kind of device (default: all)")
    options = parser.parse_args(arguments)
    if not 1 <= options.head_size <= MAX_HEAD_SIZE:
        parser.error(f"--head-size must be from 1 to {MAX_HEAD_SIZE}")
    chosen = {device: name for device, name in devices().items() if device.startswith(options.device or "")}
    if not chosen:
        parser.error(f"--device {options.device}: torch sees no such device")

    print(versions())
    cuda = f"and CUDA {machine.dotted(_C.cuda_version)}" if hasattr(_C, "cuda_forward") else "without CUDA"
    print(f"Build: CPU kernels, {cuda} kernels ({_C.__file__})")
    torch.manual_seed(0)
    passed = []
    for device, name in chosen.items():
        print(f"\n{device} ({name}), head size {options.head_size}")
        try:
            passed += [report(device, dtype, options.head_size) for dtype in LIMITS]
        except (ImportError, RuntimeError) as error:
            print(f"  FAILED: {error}")
            passed.append(False)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
