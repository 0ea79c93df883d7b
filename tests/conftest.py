"""Devices and markers. `-k cuda` selects every test that needs a GPU, real or simulated."""

import os
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch._inductor.config

pytest.register_assert_rewrite("oracle")
# On a GPU, later releases of transformers would download kernels for the models' other layers.
os.environ.setdefault("USE_HUB_KERNELS", "0")
# TRL would report each trainer that a test makes.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

HAS_CUDA = torch.cuda.is_available()
SIMULATED = os.environ.get("GPUSIM") == "1"
CASES = Counter()


def pytest_configure(config):
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
    config.addinivalue_line("markers", "cuda: needs a GPU, real or simulated")
    config.addinivalue_line("markers", "hardware: needs a real GPU")
    config.addinivalue_line("markers", "simulated: needs the simulator")
    config.addinivalue_line("markers", "caching_allocator: needs a GPU, and torch's cache, which the simulator has off")
    config.addinivalue_line("markers", "slow: left out unless -m selects it")
    config.addinivalue_line("markers", "slow_after(count): all but the first so many cases are slow")
    config.addinivalue_line("markers", "every_arch: the small set of GPU tests to repeat on each architecture")


def mark_later_cases_slow(item):
    """Each case that `mode` compiles takes seconds, so a test has two of those by default."""
    is_compiled = hasattr(item, "callspec") and item.callspec.params.get("mode") == "compiled"
    marker = item.get_closest_marker("slow_after")
    if marker or is_compiled:
        test = item.path, item.originalname
        CASES[test] += 1
        if CASES[test] > (marker.args[0] if marker else 2):
            item.add_marker(pytest.mark.slow)


def pytest_itemcollected(item):
    mark_later_cases_slow(item)
    if item.get_closest_marker("hardware"):
        item.add_marker(pytest.mark.cuda)
        item.add_marker(pytest.mark.skipif(SIMULATED, reason="needs a real GPU"))
    if item.get_closest_marker("simulated"):
        item.add_marker(pytest.mark.cuda)
        item.add_marker(pytest.mark.skipif(not SIMULATED, reason="needs the simulator"))
    if item.get_closest_marker("caching_allocator"):
        item.add_marker(pytest.mark.cuda)
    if item.get_closest_marker("cuda"):
        item.add_marker(pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU"))


@pytest.fixture(autouse=SIMULATED)
def allocator(request):
    """Tests of graphs and streams give up the exact bounds that each tensor otherwise has on the simulator."""
    import gpusim

    with gpusim.caching_allocator() if request.node.get_closest_marker("caching_allocator") else nullcontext():
        yield


@pytest.fixture(params=["cpu", "cuda"] if HAS_CUDA else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(params=["cuda:0", "cuda:1"])
def other_device(request):
    """A GPU that is not the current one, and must not become it."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    current = 1 - torch.device(request.param).index
    with torch.cuda.device(current):
        yield request.param
        assert torch.cuda.current_device() == current


@pytest.fixture
def fresh_compiler():
    """Inductor's worker pool, probes and precompiled headers would take longer than these small graphs do."""
    torch.compiler.reset()
    with torch._inductor.config.patch(
        {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    ):
        yield


@pytest.fixture
def fresh_choices():
    """For a test that changes what the machine seems to have, which is otherwise looked at once."""
    from packattn.attention import table
    from packattn.core import machine, replay
    from packattn.plan import planners

    caches = table.choose_forward, table.choose_backward, planners.for_device, machine.start_gpu

    def clear():
        replay.forget()
        for cache in caches:
            cache.cache_clear()

    clear()
    yield
    clear()


@pytest.fixture
def fresh_verifier(monkeypatch):
    """As in a new process, the kernel that checks a plan has not been loaded."""
    import triton

    from packattn.plan import gpu
    from packattn.triton_kernels.compat.launcher import cached_kernel
    from packattn.triton_kernels.plan import verify

    monkeypatch.setattr(verify, "verify_kernel", cached_kernel(triton.jit, debug=True)(verify.verify_kernel.kernel.fn))
    monkeypatch.setattr(gpu, "_can_verify", set())


@pytest.fixture
def in_graphs(fresh_compiler, fresh_verifier, monkeypatch):
    """Compiles a function for CUDA graphs. The test fails unless some were replayed."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    torch._dynamo.utils.counters.clear()
    yield partial(torch.compile, mode="reduce-overhead", fullgraph=True)
    assert replays and not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model and its tokenizer."""
    from stand_in import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


class Mode:
    """Runs a model eagerly, or compiled whole."""

    def __init__(self, compiled):
        self.compiled = compiled

    def __call__(self, model):
        return torch.compile(model, fullgraph=True, backend="eager") if self.compiled else model

    def refused(self, pattern):
        """Under compile a refusal is a RuntimeError."""
        return pytest.raises(RuntimeError if self.compiled else ValueError, match=f"packattn: .*{pattern}")


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    torch.compiler.reset()
    return Mode(request.param == "compiled")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
