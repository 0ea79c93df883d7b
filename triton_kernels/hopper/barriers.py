"""The rings of barriers through which the warps of a block hand work to each other."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from packattn.triton_kernels.compat.gluon import barrier


class Barriers(NamedTuple):
    """docs/gpu.md has a table of who arrives at each, and who waits."""

    item_full: Any
    item_empty: Any
    values_full: Any
    values_empty: Any
    keys_read: Any
    step_sent: Any
    step_full: Any
    step_empty: Any
    weights_full: Any
    scores_full: Any
    scores_empty: Any
    turn: Any
    panel_full: Any
    panel_empty: Any


@gluon.jit
def make_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.jit
def stage_of(ring: gl.shared_memory_descriptor, use: gl.tensor) -> Any:
    """The n-th use of a ring takes stage n modulo its length."""
    return ring.index((use.to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """A barrier keeps only the parity of its uses, so a warp must not be a whole lap of the ring ahead or behind."""
    mbarrier.wait(stage_of(barriers, use), (use.to(gl.uint32) // barriers.shape[0] % 2).to(gl.int32))


@gluon.jit
def wait_for_previous(barriers: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """Wait for the use that had this stage before, if there was one."""
    wait(barriers, use + barriers.shape[0])


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """One thread arrives for the whole warp or warpgroup, once all of its threads are here."""
    barrier()
    mbarrier.arrive(stage_of(barriers, use))
