"""Runs a test on two gloo ranks, or four, which start once, meet through a file and talk over loopback.

@on_two_ranks
def test_something(dtype):  # parameters must pickle, and there are no fixtures
    assert dist.get_world_size() == 2
"""

import atexit
import contextlib
import datetime
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

RANKS = 2
# Only a deadlock waits this long. A rank that fails or dies ends its test at once.
PATIENCE = datetime.timedelta(minutes=5)


def _serve(rank, ranks, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, ranks, rank)
    # Inductor's worker pool, probes and precompiled headers would take longer than these small graphs do.
    config = importlib.import_module("torch._inductor.config")
    config.compile_threads, config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = 1, False, False
    while True:
        sys.path[:], module, name, arguments = pipe.recv()
        try:
            torch.compiler.reset()
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class _Ranks:
    def __init__(self, ranks):
        # Ranks fork from one process that has paid for the imports.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["packattn", "pytest", "torch._dynamo", "torch.distributed.fsdp"])
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, ranks, f"{self.folder.name}/store", theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, *call):
        for pipe in self.pipes:
            pipe.send((sys.path, *call))
        running = list(self.pipes)
        while running:
            ready = wait(running, PATIENCE.total_seconds())
            assert ready, "the ranks are stuck"
            for pipe in ready:
                running.remove(pipe)
                if failure := pipe.recv():
                    pytest.fail(f"on rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


_started = []


@atexit.register
def stop_ranks():
    """The next test gets new ones."""
    while _started:
        _started.pop().stop()


def on_two_ranks(test, ranks=RANKS):
    @pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
    @functools.wraps(test)
    def run(**arguments):
        if not _started or len(_started[0].pipes) != ranks:
            stop_ranks()
            _started.append(_Ranks(ranks))
        try:
            _started[0].run(test.__module__, test.__name__, arguments)
        except BaseException:
            # The other rank may be waiting in a collective.
            stop_ranks()
            raise

    return run


on_four_ranks = functools.partial(on_two_ranks, ranks=4)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        yield folder[0]
        dist.barrier()


def gather(tensor, dim=0):
    parts = [torch.empty(tensor.shape, dtype=tensor.dtype) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach().contiguous())
    return torch.cat(parts, dim)


def total(tensor):
    return gather(tensor[None]).sum(0)
