"""Chooses and launches the GPU kernels. The choice rests on the device, dtype, head shape and options alone."""

import functools
import importlib
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.cuda import _DeviceGuard as DeviceGuard

from packattn import _C
from packattn.backends import cpu, machine, native
from packattn.intervals import Documents
from packattn.plan import Cuts
from packattn.problem import Gradients, Problem, words
from packattn.triton_kernels.compat import is_tested_triton
from packattn.triton_kernels.plan import planner
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.variant import Variant


class Kernels(NamedTuple):
    variant: Variant
    not_cuda_forward: str
    """Why the CUDA forward cannot serve, or nothing if it can."""
    not_hopper_backward: str


@functools.cache
def _choose(device: int, *constants: Any) -> Kernels:
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        raise RuntimeError(f"packattn needs a GPU of compute capability 8.0 or later, and query is on {capability}")
    variant = Variant(*constants, architecture=10 * capability[0] + capability[1])  # type: ignore[misc]
    shared = {
        "the tuned kernels are 16-bit": variant.element_bytes != 2,
        "a head size is not a multiple of 8": variant.alignment == 1,
        "a head size is over 256": variant.block > 256,
        "dropout is on": variant.dropout,
    }
    not_cuda = machine.why_not_cuda(capability)
    forward = {not_cuda: bool(not_cuda)}
    backward = {
        "the GPU is not Hopper": variant.architecture != 90,
        f"Gluon is untested on Triton {triton.__version__}": not is_tested_triton(),
    }
    not_cuda, not_hopper = (
        next((why for why, holds in (shared | own).items() if holds), "") for own in (forward, backward)
    )
    if not not_hopper and not _hopper().scratch_fits(variant):
        not_hopper = "its scratch would outweigh heads this small"
    return Kernels(variant, not_cuda, not_hopper)


def _kernels(query: Tensor, value: Tensor, softcap: bool = False, dropout: bool = False, cuts: Cuts = "") -> Kernels:
    element_bytes, by_query, by_value = query.element_size(), query.shape, value.shape
    tf32 = element_bytes == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    shape = by_query[-2], by_value[-2], by_query[-1], by_value[-1]
    return _choose(query.get_device(), element_bytes, *shape, softcap, dropout, cuts, tf32)


@functools.cache
def _hopper() -> ModuleType:
    return importlib.import_module("packattn.triton_kernels.hopper.launch")


def describe(query: Tensor, value: Tensor) -> str:
    variant, not_cuda, not_hopper = _kernels(query, value)
    forward = (
        f"portable Triton ({not_cuda})" if not_cuda else "CUDA wgmma" if variant.architecture == 90 else "CUDA mma.sync"
    )
    backward = f"portable Triton ({not_hopper})" if not_hopper else "Gluon wgmma"
    return f"forward: {forward}; backward: {backward}"


def _readable(tensor: Tensor, variant: Variant) -> Tensor:
    """The tensor, or a copy if the kernels cannot read it where it lies."""
    address, batch, token, head = words(tensor)
    aligned = not address % 16 and not (batch | token | head) % variant.alignment and tensor.stride()[-1] == 1
    # A tensor map counts batch rows in token strides, up to 2^30 of them, and needs a token stride under 2^34 bytes.
    mapped = token < 2**33 and (not batch or (token and not batch % token and len(tensor) * (batch // token) <= 2**29))
    return tensor if aligned and mapped else tensor.new_empty(tensor.shape).copy_(tensor)


def _prepare(problem: Problem) -> tuple[Problem, Kernels]:
    query, key, value = problem[:3]
    kernels = _kernels(query, value, problem.softcap > 0, problem.seed is not None, problem.plan.cuts)
    variant = kernels.variant
    return Problem(_readable(query, variant), _readable(key, variant), _readable(value, variant), *problem[3:]), kernels


def take_offsets(name: str, offsets: Tensor, tokens: int, device: torch.device) -> Tensor:
    """Offsets on the GPU are checked by the planner, and those on the CPU here."""
    if offsets.is_cuda:
        return offsets.contiguous()
    return upload(name, cpu.take_offsets(name, offsets, tokens, offsets.device), device)


def upload(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Bring an argument to the GPU without blocking."""
    if tensor.is_cuda:
        return tensor
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"packattn: {name} must be on the GPU in a CUDA graph, which would not see it change")
    # A pinned copy of its own, so that the caller may change theirs while this one is in flight.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def plan(documents: Documents, window: tuple[int, int] | None, slots: Tensor) -> None:
    with DeviceGuard(slots.get_device()):
        planner.plan(documents, window, slots)


def write_reach(keys: Tensor, slots: Tensor) -> None:
    with DeviceGuard(slots.get_device()):
        planner.write_reach(keys, slots)


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    if not (out.numel() and problem.key.numel()):
        out.zero_()
        lse.fill_(-torch.inf) if problem.sinks is None else lse.copy_(problem.sinks[:, None])
        return
    problem, kernels = _prepare(problem)
    device, variant = out.get_device(), kernels.variant
    # The CUDA kernels take each row's maximum before they scale it.
    in_cuda = not kernels.not_cuda_forward and problem.scale > 0
    with DeviceGuard(device):
        if in_cuda:
            tickets, stream = lse.new_empty(1), torch._C._cuda_getCurrentRawStream(device)
            _C.cuda_forward(
                native.describe(problem, out, lse),
                variant.architecture == 90,
                device,
                stream,
                variant.branches,
                tickets.data_ptr(),
            )
        if not in_cuda or variant.holes:
            portable.forward(problem, variant, out, lse, only_irregular=in_cuda)


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, gradients: Gradients
) -> None:
    if not (out.numel() and problem.key.numel()):
        torch._foreach_zero_(list(gradients))
        if grad_lse is not None:
            gradients.delta.sub_(grad_lse)
        return
    problem, (variant, _, not_hopper) = _prepare(problem)
    arguments = (
        problem,
        variant,
        _readable(out.contiguous(), variant),
        lse,
        _readable(grad_out, variant),
        grad_lse,
        gradients,
    )
    with DeviceGuard(out.get_device()):
        if not not_hopper:
            _hopper().backward(*arguments)
        if not_hopper or variant.holes:
            portable.backward(*arguments, only_irregular=not not_hopper)
