"""Each planted misuse of a device, a context, a stream or a graph is refused or gives a wrong result.

The same program without it is right.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import gpusim

pytestmark = pytest.mark.caching_allocator
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs GPUSIM_DEVICES=2")
driver = ctypes.CDLL("libcuda.so.1")
driver.cudaGetErrorString.restype = ctypes.c_char_p


@triton.jit
def add(values, AMOUNT: tl.constexpr):
    at = values + tl.arange(0, 4)
    tl.store(at, tl.load(at) + AMOUNT)


def add_one(values):
    return add[(1,)](values, 1)


def zeros(device="cuda"):
    return torch.zeros(4, device=device)


def handle(stream):
    return ctypes.c_void_p(stream and stream.cuda_stream)


def check(status):
    if status:
        driver.cudaGetLastError()
        raise RuntimeError(driver.cudaGetErrorString(status).decode())


def launch(kernel, values, stream=None):
    """As packattn's launcher does it, with none of Triton's care for the context and the stream."""
    arguments = [ctypes.c_void_p(values.data_ptr()), ctypes.c_void_p(), ctypes.c_void_p()]
    pointers = (ctypes.c_void_p * 3)(*map(ctypes.addressof, arguments))
    check(
        driver.cuLaunchKernel(ctypes.c_void_p(kernel.function), 1, 1, 1, 128, 1, 1, 0, handle(stream), pointers, None)
    )


def clear(values, stream=None):
    check(driver.cudaMemsetAsync(ctypes.c_void_p(values.data_ptr()), 0, ctypes.c_size_t(16), handle(stream)))


@pytest.fixture
def kernel():
    """Loaded on device 0."""
    return add_one(zeros())


# Devices and contexts


def test_a_launch_needs_a_context(kernel):
    values = zeros()
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(RuntimeError, match="no context"):
            thread.submit(launch, kernel, values).result()
        thread.submit(driver.cudaSetDevice, 0).result()
        thread.submit(launch, kernel, values).result()
    assert values.tolist() == [1] * 4


@two_devices
def test_a_launch_needs_the_function_stream_and_memory_of_its_own_device(kernel):
    here, there, far = zeros(), zeros("cuda:1"), torch.cuda.Stream(1)
    with pytest.raises(RuntimeError, match="device 0 touches memory of device 1"):
        launch(kernel, there)
    with pytest.raises(RuntimeError, match="on device 0, in a stream of device 1"):
        launch(kernel, here, far)
    with pytest.raises(RuntimeError, match="on device 0, in a stream of device 1"):
        clear(here, far)
    with torch.cuda.device(1):
        with pytest.raises(RuntimeError, match="on device 1, but it was loaded on device 0"):
            launch(kernel, there)
        launch(add_one(there), there, far)
    assert (here.tolist(), there.tolist()) == ([0] * 4, [2] * 4)


@two_devices
def test_torch_keeps_each_tensor_on_its_device():
    there = torch.arange(4.0).to("cuda:1")
    assert (there + 1).device == torch.randn_like(there).device == torch.ones(1, device="cuda:1").device == there.device
    assert there.to("cuda:0").tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="found cuda:1 and cuda:0"):
        there + zeros()


# Streams


def produce_slowly(values):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)
        values.fill_(10)
    return side


@pytest.mark.parametrize(
    ("consume", "early", "in_order"),
    [(add_one, 10, 11), (lambda values: values.add_(1), 10, 11), (clear, 10, 0)],
    ids=["a kernel", "an operator", "a memset"],
)
@pytest.mark.parametrize("waits", [False, True])
def test_work_that_does_not_wait_for_a_slow_stream_goes_first(consume, early, in_order, waits):
    values = zeros()
    side = produce_slowly(values)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    consume(values)
    torch.cuda.synchronize()
    assert values.tolist() == [in_order if waits else early] * 4


def test_an_event_covers_only_the_work_before_it():
    values = zeros()
    side = produce_slowly(values)
    event = side.record_event()
    with torch.cuda.stream(side):
        add_one(values)
    assert not event.query() and values[0] == 0
    event.synchronize()
    assert event.query() and not side.query() and values[0] == 10
    while not side.query():
        pass
    assert values[0] == 11


@pytest.mark.parametrize("pinned", [False, True])
def test_pinned_memory_is_read_late_and_pageable_memory_at_once(pinned):
    source = torch.ones(4, pin_memory=pinned)
    torch.cuda._sleep(1)
    values = source.to("cuda", non_blocking=True)
    source.zero_()
    assert values.tolist() == [0 if pinned else 1] * 4


def test_a_copy_to_the_host_lands_only_once_it_is_waited_for():
    values, target = zeros(), torch.ones(4, pin_memory=True)
    torch.cuda._sleep(1)
    target.copy_(values, non_blocking=True)
    assert target[0] == 1
    torch.cuda.current_stream().synchronize()
    assert target[0] == 0


@pytest.mark.parametrize("shared", [False, True])
def test_held_streams_take_turns_and_so_overwrite_scratch_that_they_share(shared):
    scratch, results = [zeros(), zeros()], []
    for index in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1)
            results.append(scratch[0 if shared else index].fill_(index).clone())
    torch.cuda.synchronize()
    assert (results[0][0] == results[1][0]) == shared


# Graphs


def test_a_capture_runs_nothing_and_a_replay_reads_what_is_there_then(kernel):
    values, graph, step = zeros(), torch.cuda.CUDAGraph(), torch.tensor(2.0)
    with torch.cuda.graph(graph):
        add_one(values)
        result, noise = values.mul_(step) + 1, torch.rand(4, device="cuda")
    assert values[0] == 0
    step.zero_()  # The graph has the value that a host's scalar had.
    torch.manual_seed(0)
    graph.replay()
    first = noise.clone()
    with gpusim.launches() as seen:
        graph.replay()
    assert (values[0], result[0], len(seen)) == (6, 7, 1)
    torch.manual_seed(0)
    assert torch.equal(first, torch.rand(4, device="cuda")) and not torch.equal(first, noise)


def in_another_stream(values):
    with torch.cuda.stream(torch.cuda.default_stream()):
        values.add_(1)


def allocate(_):
    pointer = ctypes.c_void_p()
    check(driver.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(16)))
    check(driver.cudaFree(pointer))


IN_A_CAPTURE = {
    "a first load": (lambda values: add[(1,)](values, 2), r"first loaded in a capture \(.entry add"),
    "a launch outside": (lambda values: launch(add_one(values), values), "no part of the capture"),
    "a memset outside": (clear, "no part of the capture"),
    "an operator outside": (in_another_stream, "no part of the capture"),
    "item": (lambda values: values[0].item(), "waiting for a stream"),
    "a pageable copy": (lambda values: values.copy_(torch.ones(4), non_blocking=True), "waiting for a stream"),
    "the device's wait": (lambda _: torch.cuda.synchronize(), "waiting for the device"),
    "an event's wait": (lambda _: torch.cuda.current_stream().record_event().synchronize(), "waiting for an event"),
    "a poll": (lambda _: torch.cuda.current_stream().query(), "polling"),
    "cudaMalloc": (allocate, "cudaMalloc is not permitted"),
    "the default stream joins": (
        lambda _: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
        "default stream cannot wait",
    ),
}


@pytest.mark.parametrize("name", IN_A_CAPTURE)
def test_a_capture_refuses(kernel, name):
    values, (mistake, reason) = zeros(), IN_A_CAPTURE[name]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        add_one(values)
        with pytest.raises(RuntimeError, match=reason):
            mistake(values)
    mistake(values)


@pytest.mark.parametrize("joins", [False, True])
def test_a_stream_that_a_capture_forks_must_join_it_again(kernel, joins):
    values, origin, side, graph = zeros(), torch.cuda.Stream(), torch.cuda.Stream(), ctypes.c_void_p()
    check(driver.cudaStreamBeginCapture(handle(origin), 0))
    side.wait_stream(origin)
    launch(kernel, values, side)
    if joins:
        origin.wait_stream(side)
        check(driver.cudaStreamEndCapture(handle(origin), ctypes.byref(graph)))
    else:
        with pytest.raises(RuntimeError, match="without waiting for a stream that joined"):
            check(driver.cudaStreamEndCapture(handle(origin), ctypes.byref(graph)))
    assert bool(graph) == joins and values[0] == 0


def test_a_capture_cannot_wait_for_work_outside_it():
    values, event, graph = zeros(), torch.cuda.Event(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        produce_slowly(values).record_event(event)
        graph.capture_begin()
        values.add_(1)
        with pytest.raises(RuntimeError, match="cannot wait for work outside"):
            event.wait()
        graph.capture_end()


@pytest.mark.parametrize(("work", "reason"), [(add_one, "out of bounds"), (torch.Tensor.zero_, "has been freed")])
def test_a_replay_finds_memory_that_has_gone(kernel, work, reason):
    values, graph = torch.zeros(2**22, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work(values)
    graph.replay()
    del values
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match=reason):
        graph.replay()
