"""Compiles every row of the tile tables, for every card and precision, until Triton has laid out its shared memory.

The stages after that take four times as long. This changes Triton for good, so a test runs it as a script.
"""

import sys

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend, nvidia

from packattn.attention.arguments import Arguments, Upstream, empty_gradients
from packattn.attention.checks import check
from packattn.core import machine
from packattn.plan.format import empty_plan
from packattn.triton_kernels.compat import is_tested_triton
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.portable.table import TILES
from packattn.triton_kernels.variant import variant_for
from without_gpu import SHARED_KB, NoDevice

ROWS = [(element_bytes, size, tf32) for element_bytes, size in TILES for tf32 in {False, element_bytes == 4}]

run, make_llir, needs = triton.JITFunction.run, CUDABackend.make_llir, {}


class LaidOut(Exception):
    pass


def stop_after_layout(backend, module, *rest):
    def stop(passes, *_):
        passes.run(module, "shared memory")
        raise LaidOut(module.get_int_attr("ttg.shared"))

    nvidia.passes.ttgpuir.add_to_llvmir = stop
    make_llir(backend, module, *rest)


def record(kernel, *arguments, **options):
    if kernel.__name__ == "delta_kernel":  # it has no row, and takes a few KB
        return
    try:
        needs[kernel.__name__] = run(kernel, *arguments, **options | {"warmup": True}).metadata.shared
    except LaidOut as stopped:
        needs[kernel.__name__] = stopped.args[0]


def compile_row(architecture, element_bytes, size, tf32):
    """With the options that take the most memory."""
    dtype = torch.float16 if element_bytes == 2 else torch.float32
    query, key = (torch.empty(16, heads, size, dtype=dtype) for heads in (7, 1))
    plan = empty_plan(1, 16, 16, query.device)
    arguments = Arguments(query, key, key, torch.empty(7), None, *plan, "branches", 1.0, 30.0, 0.0)
    out, lse = torch.empty_like(query), torch.empty(7, 16)
    variant = variant_for(check(arguments), architecture, tf32)
    tensors = Upstream(out, lse, out, lse), empty_gradients(arguments, lse)
    portable.forward(arguments, variant, out, lse)
    portable.backward(arguments, variant, *tensors)
    if (architecture, element_bytes) == (90, 2) and size <= 256 and is_tested_triton():
        from packattn.triton_kernels.hopper import launch

        arguments = arguments._replace(seed=torch.tensor(0), dropout_p=0.1)
        launch.backward(arguments, variant_for(check(arguments), architecture, tf32), *tensors)


if __name__ == "__main__":
    CUDABackend.make_llir, triton.JITFunction.run = stop_after_layout, record
    machine.processors = lambda device: 1
    for architecture in [*map(int, sys.argv[1:])] or SHARED_KB:
        triton.runtime.driver.set_active(NoDevice(architecture))
        for row in ROWS:
            needs.clear()
            compile_row(architecture, *row)
            print(f"sm_{architecture}", row, needs)
            assert len(needs) >= 2 and max(needs.values()) <= SHARED_KB[architecture] * 1024, (architecture, row, needs)
