"""Each planted bug must be reported or give a wrong result; the same kernels without it must be right."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.get_device_capability() != (9, 0), reason="bulk copies")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvcc") / "planted.so"
    source = Path(__file__).with_name("planted.cu")
    flags = [
        "-shared",
        "-Xcompiler=-fPIC",
        "-lineinfo",
        "-cudart=none",
        "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]",
    ]
    subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture(scope="module")
def run(library):
    entry = library.run
    entry.restype = ctypes.c_char_p

    def call(kernel, bug):
        x, out = torch.arange(128.0, device="cuda"), torch.empty(128, device="cuda")
        error = entry(kernel, ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(out.data_ptr()), bug).decode()
        return error or ("right" if torch.equal(out, x.flip(0)) else "wrong result")

    return call


@pytest.mark.parametrize(
    "kernel, bug, outcome",
    [
        *((kernel, 0, "right") for kernel in range(6)),
        pytest.param(0, 1, "wrong result", id="no cp.async wait"),
        pytest.param(0, 2, "wrong result", id="no __syncthreads"),
        pytest.param(0, 3, "out of bounds", id="one past the end"),
        pytest.param(1, 4, "deadlock", id="wrong expect_tx"),
        pytest.param(1, 5, "in flight", id="wrong phase"),
        pytest.param(1, 6, "no fence.proxy.async", id="no proxy fence"),
        pytest.param(1, 7, "race", id="no bulk store wait"),
        pytest.param(0, 8, "invalid launch", id="shared memory not opted into"),
        pytest.param(2, 9, "in flight", id="only the later load is waited for"),
        pytest.param(3, 10, "has exited", id="no cluster barrier before exit"),
        pytest.param(4, 11, "deadlock", id="setmaxnreg over budget"),
        pytest.param(4, 12, "no barrier", id="no barrier before wgmma"),
    ],
)
def test_outcome(run, kernel, bug, outcome):
    assert outcome in run(kernel, bug)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs GPUSIM_DEVICES=2")
def test_shared_memory_is_opted_into_on_each_device(library, run):
    with torch.cuda.device(1):
        assert library.allow_more_shared_memory() == 0 and run(0, 8) == "right"
    assert "invalid launch" in run(0, 8)
