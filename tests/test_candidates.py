"""The Hopper backward's candidates are right, and `bench/tune.py candidates` judges them by every round."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from arrange import part, spans, take
from configs import build
from oracle import assert_accurate, assert_same_bits
from packattn.__main__ import describe

sys.path.insert(0, str(Path(__file__).parents[1] / "bench"))

import candidates

NAMES = ["direct_sums", "one_pass_starts", "short_first"]
LENGTHS = [3, 70, 400, 64, 17, 129, 0, 33, 200, 1]


@pytest.fixture
def select():
    query = torch.empty(1, 1, 64, dtype=torch.bfloat16, device="cuda")
    if "Gluon" not in describe(query, query):
        pytest.skip("needs the Gluon backward")
    yield candidates.select
    candidates.select([])


def assert_promises(config):
    case = build(config, "cuda", LENGTHS, tail=2)
    result = case.run()
    assert_accurate(case, result)
    assert_same_bits(case.run(), result)
    assert_same_bits(part(result, *spans(case, 2, 4))[:5], take(case, 2, 4).run())
    assert_accurate(case.but(window_size=(40, 0)))
    for causal in (True, False):
        assert_accurate(build(config, "cuda", [300, 9, 70, 100], [140, 200, 20, 0], causal=causal))


@pytest.mark.cuda
@pytest.mark.xdist_group("sinks")
def test_the_candidates_together_keep_the_promises(select):
    select(NAMES)
    assert_promises("sinks")


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_candidate_keeps_the_promises(select, name):
    assert candidates.list_rows()["together"] == NAMES
    select([name])
    assert_promises("size128")


@pytest.mark.simulated
@pytest.mark.slow
def test_one_pass_starts_spare_the_delta_pass_a_documents_first_tile(select):
    import gpusim

    case, reads = build("size128", "cuda", [200]), []
    for names in ([], ["one_pass_starts"]):
        select(names)
        with gpusim.launches() as seen:
            case.run()
        reads += [launch["bytes_read"] for launch in seen if launch["name"] == "delta_kernel"]
    assert reads[0] - reads[1] > 0.8 * 2 * case.grad_out[:64].nbytes


@pytest.mark.parametrize(
    ("chat", "single", "verdict"),
    [
        ([1.9, 1.8], [4.1, 3.9], "adopt: faster on chat"),
        ([1.9, 1.8], [4.1, 4.2], "reject: slower on single"),
        ([1.0, 2.1], [4.0, 4.0], "reject: no clear gain"),
    ],
)
def test_a_verdict_needs_every_round(chat, single, verdict):
    row = candidates.compare("new", {"chat": chat, "single": single}, {"chat": [2.0, 2.0], "single": [4.0, 4.0]})
    assert row["verdict"] == verdict


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.usefixtures("select")
def test_the_command_writes_a_row_for_each_candidate(tmp_path):
    sizes = ["--tokens=300", "--heads=4", "--key-heads=1", "--rounds=2", "--timeout=300"]
    tune = Path(candidates.__file__).with_name("tune.py")
    subprocess.run([sys.executable, tune, "candidates", *sizes, "--out", tmp_path / "t.md"], check=True)
    rows = [line.split()[1] for line in (tmp_path / "t.md").read_text().splitlines() if line.startswith("| ")]
    assert rows == ["candidate", "default", *NAMES, "together"]
