"""The `mma.sync` backward sums `dq` as integers, in units of a bound. These inputs strain that bound.

ALiBi takes that kernel on every GPU from Ampere on, Hopper included.
"""

import pytest
import torch

from configs import build
from oracle import assert_accurate, exact_result

pytestmark = [pytest.mark.cuda, pytest.mark.xdist_group("alibi"), pytest.mark.every_arch]


def make(lengths, **changes):
    case = build("alibi", "cuda", lengths, **changes)
    return case.but(alibi_slopes=torch.zeros_like(case.alibi_slopes))


def assert_rows_are_accurate(case, rows):
    """Each row against its own size, where `assert_accurate` would see only the largest rows."""
    found, exact = case.run().grad_query[rows].cpu().double(), exact_result(case).grad_query[rows]
    assert ((found - exact).norm(dim=-1) <= 3 * torch.finfo(case.query.dtype).eps * exact.norm(dim=-1)).all()


def test_rows_of_every_size_keep_their_precision():
    case = make([300])
    gains = 2.0 ** torch.linspace(-110, 100, 300).roll(170)
    gains[::7] = 0
    assert_rows_are_accurate(case.but(grad_out=case.grad_out * gains.to(case.grad_out)[:, None, None]), slice(32, None))


@pytest.mark.parametrize("name", ["key", "value"])
@pytest.mark.parametrize("gain", [2.0**10, 2.0**20, 2.0**70])
def test_an_outlier_costs_nothing_to_the_rows_that_do_not_see_it(name, gain):
    case = make([300])
    getattr(case, name)[-1] *= gain
    assert_rows_are_accurate(case, slice(32, -1))


def test_sums_that_come_near_their_bound():
    """Keys and values agree in sign, so that all of a row's terms do."""
    case = make([300], causal=False)
    signs = torch.where(torch.arange(300) % 16 < 7, 1.0, -1.0).to(case.key)[:, None, None].expand_as(case.key)
    case = case.but(query=case.query * 0, key=signs * 3, value=signs * 5, grad_out=torch.ones_like(case.grad_out))
    assert_rows_are_accurate(case, slice(None))


@pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_what_is_not_finite_does_not_become_a_number(name, filler):
    case = make([300])
    clean = case.run().grad_query
    getattr(case, name)[200] = filler
    found = case.run().grad_query
    assert not found[200].isfinite().any()
    # It may spread within the document, and then not as a wrong number.
    kept = found[:200].isfinite()
    torch.testing.assert_close(found[:200][kept], clean[:200][kept], atol=2**-7, rtol=2**-6)


def test_a_float16_overflow_reaches_the_query_gradient():
    """A loss scaler must see it, even where only the queries are trained."""
    case = make([300], dtype=torch.float16, window_size=(1, 0))
    case = case.but(query=case.query * 0, key=case.key * 2**-10, value=case.value * 2**7)
    assert_accurate(case)
    case.grad_out[128] = (case.value[128] - case.value[127]).sign().repeat_interleave(2, 0) * 2**10
    assert not case.run().grad_query[128].isfinite().any()


@pytest.mark.simulated
def test_ordinary_rows_are_not_found_twice():
    import gpusim

    case = make([600])
    case.grad_out[:200] = 0  # as for a prompt that has no loss
    with gpusim.launches() as seen:
        case.run()
    (finish,) = [launch for launch in seen if launch["name"] == "finish_sums_kernel"]
    assert finish["bytes_written"] and not finish["tensor_flops"]
