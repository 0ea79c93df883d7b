"""Runs or compiles the Triton kernels with no GPU. Both change Triton for good, so the tests run this as a script."""

import itertools
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from oracle import assert_accurate, make_case
from packattn.attention import table
from packattn.attention.arguments import Arguments, Upstream, empty_gradients
from packattn.attention.checks import check
from packattn.core import machine
from packattn.core.table import Choice
from packattn.plan import HEADER_ROWS, MAX_TOKENS, Documents, cpu
from packattn.plan.format import empty_plan, empty_slots
from packattn.plan.intervals import find_documents
from packattn.triton_kernels.compat import is_tested_triton
from packattn.triton_kernels.plan import planner, trees
from packattn.triton_kernels.plan import slots as plan_slots
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.variant import variant_for

# sm_89 has the code and the memory of sm_86.
SHARED_KB = {75: 64, 80: 163, 86: 99, 90: 227, 100: 227, 120: 99}


def give_cpu_tensors_to(kernel):
    """A stand-in for the table's choice."""

    def choose(signature):
        variant = variant_for(signature, 80, tf32=False)
        return Choice("portable Triton", lambda arguments, *rest: kernel(arguments, variant, *rest), {})

    return choose


def plan_on_cpu(documents, window, slots):
    if window is None:
        return cpu.list_slots(documents, slots)
    cpu.plan_offsets(documents.query_offsets, documents.key_offsets, window, documents.queries, documents.keys, slots)


def assert_planners_agree(make_documents, window, make_slots):
    plans = []
    for plan in (plan_on_cpu, planner.plan):
        documents, slots = make_documents(), make_slots()
        plan(documents, window, slots)
        plans.append((*documents[:2], slots[:HEADER_ROWS], slots[HEADER_ROWS:][: slots[HEADER_ROWS - 1, -1]]))
    torch.testing.assert_close(*plans)


def interpret():
    plan_slots.MOST_PROGRAMS = 3  # each is slow to start here
    lengths = torch.tensor([[0, 5, 0, 300, 17, 129, 64, 33], [0, 9, 4, 140, 0, 400, 64, 16]])
    offsets, sizes = lengths.cumsum(1), (7, 560, 640, torch.device("cpu"))
    for window in ((MAX_TOKENS, 0), (20, 3)):
        assert_planners_agree(
            lambda: Documents(*empty_plan(*sizes)[:2], *offsets, None), window, lambda: empty_plan(*sizes)[2]
        )
    positions = torch.arange(150).repeat(2, 1)
    until = torch.where(positions % 70 == 3, 0, 150)
    assert_planners_agree(
        lambda: find_documents(positions // 50 * 50, positions + 1, until, 150),
        None,
        lambda: empty_slots(2, 300, 150, 150, torch.device("cpu")),
    )

    table.choose_forward, table.choose_backward = map(give_cpu_tensors_to, (portable.forward, portable.backward))
    assert_accurate(make_case([20, 250, 9], parents=[-1, 0, 0], heads=1, head_size=16, dtype=torch.float16))
    # The interpreter is wrong in bf16.
    assert_accurate(make_case([1, 0, 17, 70, 33], heads=4, key_heads=2, head_size=32, dtype=torch.float16, tail=3))
    options = dict(softcap=5.0, sinks=True, grad_lse=True, dropout_p=0.2, window_size=(9, 0), value_size=7)
    assert_accurate(
        make_case([40, 3, 9], [20, 37, 0], heads=3, key_heads=1, head_size=20, dtype=torch.float32, **options)
    )


class NoDevice:
    """As much of a driver as compiling needs."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: architecture  # Triton keeps a compiler for each device
        self.get_current_stream = lambda device: 0


def compile_only(architecture, wanted=""):
    """From now on, a launch compiles a kernel whose name holds `wanted`, and puts it in the dict that this returns."""
    compiled, run = {}, triton.JITFunction.run

    def compile_kernel(kernel, *arguments, **options):
        if wanted in kernel.__name__:
            compiled[kernel.__name__] = run(kernel, *arguments, **options | {"warmup": True})

    triton.runtime.driver.set_active(NoDevice(architecture))
    triton.JITFunction.run = compile_kernel
    machine.processors = lambda device: 1
    return compiled


def count_spills(kernel):
    """Between its first product and its last."""
    products = re.search(r"HG?MMA.*HG?MMA", kernel.asm["sass"], re.S)
    return len(re.findall(r"\b(LDL|STL)\b", products[0])) if products else 0


def compile_linear_attention(architecture):
    """The layers of Qwen3.5, bare and with every option, and those of Kimi Linear and Nemotron-H."""
    from packattn.linear.arguments import Recurrence, RecurrenceGradients, States
    from packattn.linear.checks import check_recurrence
    from packattn.linear.gpu import load_recurrence

    compiled, faults = compile_only(architecture), []
    machine.architecture = lambda device: architecture
    for layer, key_heads, value_size in (("delta", 2, 128), ("all", 4, 128), ("kda", 4, 128), ("mamba", 1, 64)):
        key, value = (torch.empty(1, 16, *shape, dtype=torch.bfloat16) for shape in ((key_heads, 128), (4, value_size)))
        gate, table, everything = torch.empty(1, 16, 4), torch.empty(16, 4, dtype=torch.int32), layer == "all"
        tensors = key, key, value, key.float() if layer == "kda" else gate, None if layer == "mamba" else gate
        plan, runs = empty_plan(1, 16, 16, key.device), table if everything else None
        arguments = Recurrence(*tensors, *plan, "branches" * everything, runs, runs, None, everything)
        signature = check_recurrence(arguments)
        launch = load_recurrence(signature._replace(options=signature.options._replace(states=everything)))
        for gradients in (None, RecurrenceGradients(*tensors)):
            launch(arguments, value, gradients, States(table, gate, gate) if everything else None)
            for name, kernel in compiled.items():
                if (spills := count_spills(kernel)) or kernel.metadata.shared > SHARED_KB[architecture] * 1024:
                    faults.append((layer, name, gradients is not None, spills, kernel.metadata.shared))
            compiled.clear()
    assert not faults, faults


def compile_mma_backward(architecture):
    """Each row of its table, bare and with each option that takes registers."""
    from packattn.triton_kernels.ampere import launch

    compiled, faults = compile_only(architecture, "ampere"), []
    sizes = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]
    for (size, value_size), option in itertools.product(sizes, ("", "branches", "softcap", "dropout")):
        shapes = (4, size), (1, size), (1, value_size), (4, value_size)
        query, key, value, out = (torch.empty(16, *shape, dtype=torch.bfloat16) for shape in shapes)
        lse, seed = torch.empty(4, 16), torch.tensor(0) if option == "dropout" else None
        options = option if option == "branches" else "", 1.0, 30.0 * (option == "softcap"), 0.1 * (option == "dropout")
        arguments = Arguments(query, key, value, None, seed, *empty_plan(1, 16, 16, query.device), *options)
        variant = variant_for(check(arguments), architecture, tf32=False)
        launch.backward(arguments, variant, Upstream(out, None, out, lse), empty_gradients(arguments, lse))
        (kernel,) = compiled.values()
        spills = count_spills(kernel)
        known = (architecture, size, option) == (80, 128, "branches")  # docs/gpu.md says why this one stays
        if spills > known or kernel.metadata.shared > SHARED_KB[architecture] * 1024:
            faults.append((size, option, spills, kernel.metadata.shared))
    assert not faults, faults


def compile_kernels(architecture):
    compiled = compile_only(architecture)
    queries, keys, slots = empty_plan(1, 16, 16, torch.device("cpu"))
    planner.plan(Documents(queries, keys, *torch.tensor([[0, 16]] * 2), None), (0, 0), slots)
    trees.plan_trees(torch.tensor([0, 16]), torch.tensor([-1]), 3, queries, keys, slots)
    expected = {
        "plan_kernel",
        "relate_kernel",
        "tree_spans_kernel",
        "forward_kernel",
        "delta_kernel",
        "one_pass_kernel",
        "backward_kernel",
    }

    query, key = (torch.empty(16, heads, 128, dtype=torch.bfloat16) for heads in (4, 1))
    for cuts in ("holes", "branches"):
        arguments = Arguments(query, key, key, None, None, queries, keys, slots, cuts, 1.0, 0.0, 0.0)
        out, lse = torch.empty_like(query), torch.empty(4, 16)
        variant = variant_for(check(arguments), architecture, tf32=False)
        tensors = Upstream(out, None, out, lse), empty_gradients(arguments, lse)
        portable.forward(arguments, variant, out, lse, only_irregular=False)
        portable.backward(arguments, variant, *tensors)
        if architecture == 90 and is_tested_triton():
            from packattn.triton_kernels.hopper import launch

            launch.backward(arguments, variant, *tensors)
            assert "HGMMA" in compiled.pop("hopper_backward_kernel").asm["sass"]
    assert set(compiled) == expected


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        interpret()
    else:
        {"mma": compile_mma_backward, "linear": compile_linear_attention}.get(sys.argv[1], compile_kernels)(
            int(sys.argv[-1])
        )
