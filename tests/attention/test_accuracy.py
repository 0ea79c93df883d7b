"""Promise 7: errors are bounded by plain attention's, at every tile edge and on inputs that are far from Gaussian."""

import contextlib
from pathlib import Path

import pytest
import torch

from configs import CONFIGS, EVERY_ARCH, MAIN, build, each_config
from oracle import Case, assert_accurate, exact_result, make_case

TILES = (16, 32, 64, 128, 256)
DRIFT = (2, 5)  # only for long documents whose keys or values share a large offset


@each_config(every_arch=EVERY_ARCH)
def test_ragged_lengths(device, config):
    assert_accurate(build(config, device, [1, 0, 17, 2, 65, 33, 259, 7, 128], tail=3))


@each_config(every_arch=EVERY_ARCH)
def test_ragged_cross_attention(device, config):
    assert_accurate(build(config, device, [5, 70, 0, 1, 130, 9], [131, 15, 4, 67, 66, 0], causal=False, tail=1))


@each_config(["plain", "size128", "fp32"], every_arch=["plain"])
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("causal", [True, False])
def test_tile_edges(device, config, tile, causal):
    assert_accurate(build(config, device, [tile - 1, tile, tile + 1], causal=causal))


@each_config(["fp16", "group3", "size128", "group7", "group8", "group16"])
def test_tile_edges_in_rows_of_grouped_heads(device, config):
    group = CONFIGS[config]["heads"] // CONFIGS[config]["key_heads"]
    assert_accurate(build(config, device, [tile // group + step for tile in TILES for step in (0, 1)]))


@each_config(["plain", "size128"])
def test_long_document(device, config):
    assert_accurate(build(config, device, [3, 777]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 63, 80, 127, 129, 160, 255, 257, 511, 512])
def test_head_sizes_on_the_cpu(dtype, size):
    assert_accurate(make_case([3, 70], head_size=size, dtype=dtype))
    assert_accurate(make_case([3, 70], head_size=size, value_size=513 - size, key_heads=1, dtype=dtype))


@contextlib.contextmanager
def allowing_tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@pytest.mark.cuda
def test_fp32_uses_tf32_only_while_torch_allows_it():
    case = build("fp32", "cuda", [5, 130])
    with allowing_tf32():
        rough = case.run()
    fine = case.run()
    assert_accurate(case, fine)
    for found, expected in zip(rough[:5], fine, strict=False):
        assert 0 < torch.dist(found, expected) < 2**-8 * expected.norm()


@pytest.mark.cuda
@pytest.mark.every_arch
@pytest.mark.parametrize("size", [256, 512])
def test_tf32_at_the_largest_head_sizes(size):
    """There it needs tiles of its own to fit 99 KB of shared memory."""
    case = build("fp32", "cuda", [5, 40], head_size=size)
    with allowing_tf32():
        result = case.run()
    for found, expected in zip(result[:5], exact_result(case), strict=False):
        assert torch.dist(found.cpu().double(), expected) < 2**-8 * expected.norm()


def test_fp64(device):
    assert_accurate(build("extras", device, [3, 0, 600], [5, 2, 590], dtype=torch.float64, tail=2))


@each_config(["plain", "size128"])
@pytest.mark.parametrize("shifted", ["key", "value", "key value"])
@pytest.mark.parametrize(("lengths", "factors"), [([9, 30, 64], (2, 3)), ([70, 300], DRIFT)], ids=["short", "long"])
def test_drift(device, config, shifted, lengths, factors):
    case = build(config, device, lengths)
    assert_accurate(case.but(**{name: getattr(case, name) + 16 for name in shifted.split()}), factors=factors)


@each_config(["plain", "size128"])
def test_short_documents_do_not_take_the_row_sum_from_the_rounded_output(device, config):
    """That would leave the query's gradient wrong by more than its own size."""
    case = build(config, device, [9, 30, 32])
    case = case.but(key=case.key + 16, value=case.value + 16)
    found, exact = case.run().grad_query.cpu(), exact_result(case).grad_query
    assert torch.dist(found.double(), exact) < 0.05 * exact.norm()


@pytest.mark.parametrize("layer", [0, 1])
def test_activations_of_a_trained_model(device, layer):
    recorded = torch.load(Path(__file__).parents[1] / "data" / "activations.pt", map_location=device)
    assert_accurate(Case(**recorded[layer]), factors=DRIFT)


@each_config(["plain", "fp16", "fp32"])
@pytest.mark.parametrize("shape", ["peaked", "rising", "falling", "outliers", "tiny"])
def test_scores_that_are_not_gaussian(device, config, shape):
    case = build(config, device, [40, 200])
    query, key = case.query.clone(), case.key.clone()
    if shape == "peaked":
        query *= 8
    elif shape == "outliers":
        key[::37, :, 3] = 40
    elif shape == "tiny":
        query *= 1e-3
    else:  # Each tile of keys moves the running maximum, or none does.
        query[..., 0] = 8 if shape == "rising" else -8
        key[..., 0] = torch.linspace(-20, 20, len(key), device=device)[:, None]
    assert_accurate(case.but(query=query, key=key))


@each_config(MAIN)
@pytest.mark.parametrize("lengths", [[1], [5, 64, 200]], ids=str)
def test_huge_values_stay_finite(device, config, lengths):
    case = build(config, device, lengths)
    case = case.but(**{name: torch.full_like(getattr(case, name), 133120) for name in ("query", "key", "value")})
    result = case.run()
    assert all(part.isfinite().all() for part in result if part is not None)
    if case.sinks is None:
        assert_accurate(case.but(query=torch.zeros_like(case.query)), [result.out, *[None] * 5])


@each_config(["plain", "size128", "size256", "fp32"], every_arch=["plain"])
def test_huge_values_give_each_key_one_share(device, config):
    case = build(config, device, [200], causal=False)
    case = case.but(**{name: torch.full_like(getattr(case, name), 133120) for name in ("query", "key", "value")})
    grad_value = case.but(grad_out=torch.ones_like(case.grad_out)).run().grad_value
    group = case.query.shape[1] // case.key.shape[1]
    # The weights are rounded to the dtype.
    torch.testing.assert_close(grad_value, torch.full_like(grad_value, group))


@each_config(["size512"])
@pytest.mark.parametrize("gain", [1e3, 1e5])
def test_keys_that_tie_at_a_huge_score_whose_sum_is_rounded(device, config, gain):
    """The forward and the backward need not add up a score's terms in the same order."""
    case = build(config, device, [70], causal=False)
    key = (case.key[:1] * gain).expand_as(case.key).contiguous()
    grad_value = case.but(query=case.query * gain, key=key, grad_out=torch.ones_like(case.grad_out)).run().grad_value
    torch.testing.assert_close(grad_value, torch.ones_like(grad_value))


@each_config(["plain", "fp16", "odd", "dropout", "fp32"])
@pytest.mark.parametrize("score", [-(2**27), 2**17, 2**23, 2**25, 2**29])
def test_keys_that_tie_where_lse_is_too_coarse_to_count_them(device, config, score, parents=None):
    """Every third query has this score for every key. The rest are ordinary, in the same tiles."""
    # The CPU takes a document's keys in several chunks only past 512.
    case = build(config, device, [70, 9, 140 if device == "cuda" else 600], scale=0.5, parents=parents)
    case.query[::3], case.query[..., 0], case.key[..., 0] = 0, 0, 2**15
    query = case.query.clone()
    query[::3, :, 0] = score / 2**14
    result = case.but(query=query).run()
    assert_accurate(case, [result.out, None, None, None, result.grad_value, None])


@each_config(["plain"])
def test_keys_that_tie_in_a_tree(device, config):
    test_keys_that_tie_where_lse_is_too_coarse_to_count_them(device, config, 2**25, [-1, 0, 0])


@each_config(["plain", "fp16", "size128", "fp32"])
@pytest.mark.parametrize("score", [-250_000, 250_000])
def test_equal_scores_far_from_zero_share_the_weight(device, config, score):
    """A finite stand-in for -inf would outweigh the negative scores, and both overflow fp16."""
    case = build(config, device, [5, 64, 200], scale=0.125)
    level = score / 0.125 / 128 / case.key.shape[2]
    extreme = case.but(query=torch.full_like(case.query, 128), key=torch.full_like(case.key, level))
    result = extreme.run()
    assert all(part.isfinite().all() for part in result[:5])
    assert_accurate(case.but(query=torch.zeros_like(case.query)), [result.out, *[None] * 5])
    if config != "fp16":  # Plain attention, which sets the bound, overflows.
        assert_accurate(extreme, result)


@each_config(["plain", "fp32"])
def test_unequal_scores_far_below_zero(device, config):
    case = build(config, device, [5, 64, 200], scale=0.125)
    level = (250_000 / 0.125 / case.key.shape[2]) ** 0.5
    assert_accurate(case.but(query=case.query + level, key=case.key - level))


@pytest.mark.parametrize("queries", [1, 200])
def test_one_key_in_fp16(device, queries):
    case = build("fp16", device, [queries], [1], causal=False)
    assert_accurate(case.but(query=case.query * 3, key=case.key * 3, value=case.value * 3))


def test_the_oracle_agrees_with_torch():
    case = build("fp16", "cpu", [70], dtype=torch.float64)

    def sdpa(query, key, value, *_, **__):
        heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return out.transpose(0, 1), out

    assert_accurate(case, case.run(sdpa)._replace(lse=None))


@pytest.mark.parametrize("fault", ["scale", "mask", "tail", "nan", "precision"])
def test_the_oracle_notices_faults(fault):
    case = build("fp32", "cpu", [30, 70], tail=1)
    wrong = {
        "scale": case.but(scale=32**-0.5 * 1.0001),
        "mask": case.but(window_size=(68, 0)),
        "precision": case.but(key=case.key.half().float()),
    }
    result = wrong.get(fault, case).run()
    if fault not in wrong:
        result.grad_key[-1, 0, 0] = 1e-30 if fault == "tail" else torch.nan
    with pytest.raises(AssertionError):
        assert_accurate(case, result)
