"""The C++ planner and kernels."""

import enum
import functools

import torch
from torch import Tensor

from packattn import _C
from packattn.backends import native
from packattn.intervals import Documents
from packattn.plan import empty_intervals_plan
from packattn.problem import Gradients, Problem, words


class InstructionSet(enum.IntEnum):
    """The builds of the kernels, as csrc/cpu/attention.h numbers them."""

    PORTABLE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 3


@functools.cache
def instruction_set(dtype: torch.dtype) -> InstructionSet:
    """The widest build that torch would use itself, so that `ATEN_CPU_CAPABILITY` holds for both."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and dtype == torch.bfloat16 and torch.cpu.get_capabilities()["avx512_bf16"]:
        return InstructionSet.AVX512_BF16
    return InstructionSet.__members__.get(capability, InstructionSet.PORTABLE)


def describe(query: Tensor, value: Tensor) -> str:
    """Say which kernel runs, and why."""
    build = instruction_set(query.dtype)
    products = "the processor's bfloat16 dot products" if build == InstructionSet.AVX512_BF16 else "float32 products"
    return (
        f"C++ {build.name} kernels with {products}, on up to {torch.get_num_threads()} threads, "
        f"because torch's CPU capability is {torch.backends.cpu.get_cpu_capability()}"
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    problem = _with_dense_rows(problem)
    _C.cpu_forward(native.describe(problem, out, lse), instruction_set(out.dtype), torch.get_num_threads())


def backward(
    problem: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, gradients: Gradients
) -> None:
    problem, out, grad_out = _with_dense_rows(problem), _dense_rows(out), _dense_rows(grad_out)
    _C.cpu_backward(
        native.describe(problem, out, lse),
        words(grad_out),
        native.address(grad_lse),
        words(gradients.query),
        words(gradients.key),
        words(gradients.value),
        gradients.delta.data_ptr(),
        instruction_set(out.dtype),
        torch.get_num_threads(),
    )


def _dense_rows(tensor: Tensor) -> Tensor:
    """The kernels read any batch, token and head strides, but a head's elements must be adjacent."""
    return tensor if tensor.stride()[-1] == 1 else tensor.contiguous()


def _with_dense_rows(problem: Problem) -> Problem:
    query, key, value = problem[:3]
    if query.stride()[-1] == key.stride()[-1] == value.stride()[-1] == 1:
        return problem
    return problem._replace(query=_dense_rows(query), key=_dense_rows(key), value=_dense_rows(value))


def take_offsets(name: str, offsets: Tensor, tokens: int, device: torch.device) -> Tensor:
    """Check the offsets' values, and return them as `plan` reads them."""
    offsets = (offsets if offsets.is_cpu else offsets.to(device)).contiguous()
    _C.check_offsets(name, _offsets(offsets), offsets.shape[0], tokens)
    return offsets


def plan(documents: Documents, window: tuple[int, int] | None, slots: Tensor) -> None:
    """Write the slots, and also the spans if there is a window to make them from."""
    queries, keys, query_offsets, key_offsets, irregular = documents
    batch, query_tokens, _ = queries.shape
    _C.cpu_plan(
        _offsets(query_offsets),
        _offsets(key_offsets),
        native.address(irregular),
        query_offsets.shape[-1] - 1,
        batch,
        query_tokens,
        keys.shape[1],
        window,
        (queries.data_ptr(), keys.data_ptr(), slots.data_ptr()),
    )


def plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> tuple[Tensor, ...]:
    """The plan that `intervals.find_documents` leads to, in one call."""
    batch, query_tokens = first.shape
    first, last, until = first.contiguous(), last.contiguous(), None if until is None else until.contiguous()
    queries, keys, slots = parts = empty_intervals_plan(first, key_tokens)
    addresses = queries.data_ptr(), keys.data_ptr(), slots.data_ptr()
    _C.cpu_plan_intervals(_offsets(first), _offsets(last), _offsets(until), batch, query_tokens, key_tokens, addresses)
    return parts


def _offsets(offsets: Tensor | None) -> tuple[int, bool]:
    return (0, False) if offsets is None else (offsets.data_ptr(), offsets.dtype is torch.int64)
