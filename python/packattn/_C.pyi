"""The compiled module, csrc/module.cpp. Every `int` that stands for a tensor is its address, or 0 for none."""

from typing import TypeAlias

_Tensor: TypeAlias = tuple[int, int, int, int]  # the address, then the batch, token and head strides
_Offsets: TypeAlias = tuple[int, bool]  # the address, and whether they are int64 and not int32
_Plan: TypeAlias = tuple[int, int, int]  # queries, keys and slots

class Attention:
    def __init__(
        self,
        dtype: int,
        sizes: tuple[int, int, int, int, int, int, int],
        query: _Tensor,
        key: _Tensor,
        value: _Tensor,
        out: _Tensor,
        lse: int,
        plan: _Plan,
        scale: float,
        softcap: float,
        sinks: int,
        dropout_p: float,
        seed: int,
        /,
    ) -> None: ...

class PlannedForward:
    def __init__(self, attention: Attention, /) -> None: ...
    def __call__(self, addresses: list[int], instruction_set: int, threads: int, /) -> None: ...

class PackedForward:
    def __init__(
        self,
        planned: PlannedForward,
        offsets: int,
        wide: tuple[bool, bool],
        window: tuple[int, int],
        slot_words: int,
        /,
    ) -> None: ...
    def __call__(self, addresses: list[int], instruction_set: int, threads: int, /) -> None: ...

def check_offsets(name: str, offsets: _Offsets, size: int, tokens: int, /) -> None: ...
def cpu_plan(
    query_offsets: _Offsets,
    key_offsets: _Offsets,
    irregular: int,
    count: int,
    batch: int,
    query_tokens: int,
    key_tokens: int,
    window: tuple[int, int] | None,
    plan: _Plan,
    /,
) -> None: ...
def cpu_plan_intervals(
    first: _Offsets, last: _Offsets, until: _Offsets, batch: int, query_tokens: int, key_tokens: int, plan: _Plan, /
) -> None: ...
def cpu_forward(attention: Attention, instruction_set: int, threads: int, /) -> None: ...
def cpu_backward(
    attention: Attention,
    grad_out: _Tensor,
    grad_lse: int,
    grad_query: _Tensor,
    grad_key: _Tensor,
    grad_value: _Tensor,
    delta: int,
    instruction_set: int,
    threads: int,
    /,
) -> None: ...

# Only in a build with CUDA.
cuda_version: int  # of the toolkit that built it: 13000 for 13.0

def cuda_forward(
    attention: Attention, hopper: bool, device: int, stream: int, branches: bool, tickets: int, /
) -> None: ...
