"""The compiled module, csrc/module.cpp. It reads tensors through DLPack, and records by the names of their fields."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import Tensor

from packattn.attention.arguments import Arguments, Gradients, Upstream
from packattn.linear.arguments import Convolution, Recurrence, RecurrenceGradients, States
from packattn.plan import Documents, Plan

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# packattn.core.replay describes these three.
def replayed(function: Callable[_Parameters, _Result], /) -> Callable[_Parameters, _Result]: ...
def step(function: Callable[..., _Result], /, *arguments: object, **keywords: object) -> _Result: ...
def forget() -> None: ...
def launcher(
    launch_by_triton: Callable[..., object], constexprs: list[bool], tensor_map: type, /
) -> Callable[[int | tuple[int, ...], tuple[object, ...], dict[str, object]], None]: ...
def check_storage(names: tuple[str, ...], values: tuple[object, ...], /) -> None: ...
def seal(writes: str | None, queries: Tensor, keys: Tensor, slots: Tensor, cuts: str, /) -> None: ...
def unless_sealed(
    function: Callable[[Tensor, Tensor, Tensor, str], None],
    writes: str,
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    cuts: str,
    /,
) -> None: ...
def fingerprint(writes: str, first: Tensor, second: Tensor, /) -> int: ...
def check_offsets(name: str, offsets: Tensor, tokens: int, /) -> None: ...
def check_parents(parents: Tensor, /) -> None: ...
def cpu_plan_offsets(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    window: tuple[int, int],
    queries: Tensor,
    keys: Tensor,
    slots: Tensor,
    /,
) -> None: ...
def cpu_list_slots(documents: Documents, slots: Tensor, /) -> None: ...
def cpu_plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, plan: Plan, /) -> None: ...
def cpu_plan_trees(
    cu_seqlens: Tensor, parents: Tensor, window: int, queries: Tensor, keys: Tensor, slots: Tensor, /
) -> None: ...
def cpu_verify_plan(plan: Plan, /) -> None: ...
def cpu_forward(arguments: Arguments, out: Tensor, lse: Tensor, instruction_set: int, threads: int, /) -> None: ...
def cpu_backward(
    arguments: Arguments, upstream: Upstream, gradients: Gradients, instruction_set: int, threads: int, /
) -> None: ...
def cpu_convolve(
    arguments: Convolution,
    taps: Tensor,
    out: Tensor,
    grad_x: Tensor | None,
    grad_taps: Tensor | None,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...
def cpu_recur(
    arguments: Recurrence,
    out: Tensor,
    gradients: RecurrenceGradients | None,
    states: States | None,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...

# For the tests: the CPU kernels with every thread lean, and the schedule that csrc/python/tasks.h describes.
cpu_lean_forward = cpu_forward
cpu_lean_backward = cpu_backward

def cpu_list_tasks(
    arguments: Arguments, out: Tensor, lse: Tensor, backward: bool, instruction_set: int, threads: int, /
) -> tuple[list[bool], list[int], list[list[tuple[int, int, int]]]]: ...

# Only in a build with CUDA.
cuda_version: int  # of the toolkit that built it: 13000 for 13.0

def cuda_forward(
    architecture: int, arguments: Arguments, out: Tensor, lse: Tensor, branches: bool, tickets: Tensor, /
) -> None: ...
