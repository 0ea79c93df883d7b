"""Dropout follows torch's seed, and every kernel drops the weights that the oracle's hash names."""

import pytest
import torch

from configs import WITH_DROPOUT, build, each_config
from oracle import assert_accurate, assert_same_bits


@each_config(WITH_DROPOUT, every_arch=["dropout"])
@pytest.mark.parametrize("chance", [1e-9, 0.1, 0.5, 0.95])
def test_kernels_drop_the_same_weights_as_the_oracle(device, config, chance):
    case = build(config, device, [3, 1, 150, 20], [5, 1, 140, 20], dropout_p=chance, dropout_seed=5)
    assert_accurate(case)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
def test_the_reference_drops_the_same_weights_as_the_oracle(device):
    assert_accurate(build("everything", device, [3, 600], [5, 70], dtype=torch.float64, causal=False))


def test_the_seed_decides_the_mask(device):
    case = build("dropout", device, [5, 70])
    first = case.run()
    assert not torch.equal(case.but(dropout_seed=None).run().out, first.out)
    assert not torch.equal(case.but(dropout_seed=1).run().out, first.out)
    assert_same_bits(case.run(), first)


def test_without_dropout_no_random_number_is_drawn(device):
    case, generator = build("plain", device, [5, 70]), torch.cuda if device == "cuda" else torch
    before = generator.get_rng_state()
    case.run()
    assert torch.equal(generator.get_rng_state(), before)


def test_weights_are_dropped_at_the_rate_and_independently(device):
    case = build("dropout", device, [64] * 6, causal=False)
    one_hot = torch.eye(64, device=device).bfloat16().repeat(6, 1)[:, None]
    out = case.but(query=torch.zeros_like(case.query), value=one_hot).run().out.cpu().float()
    dropped = (out == 0).unflatten(0, (6, 64))  # [document, query, head, key]
    torch.testing.assert_close(out[out != 0], torch.full_like(out[out != 0], 1 / 64 / 0.75), rtol=2**-7, atol=0)

    def assert_rate(events, chance):
        assert abs(events.float().mean() - chance) < 5 * (chance * (1 - chance) / events.numel()) ** 0.5

    assert_rate(dropped, 0.25)
    for dim in range(4):
        assert_rate(dropped.unflatten(dim, (-1, 2)).all(dim + 1), 0.25**2)
