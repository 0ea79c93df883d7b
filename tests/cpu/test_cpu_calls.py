"""bench/calls.py compares like with like. Nothing here asserts a time."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import calls


@pytest.mark.parametrize(
    ("group", "only", "rows"),
    [
        ("decoding", "16 x 16 keys", 4),
        ("batches", "16 tokens, heads of 32, float32", 2),
        ("converters", "64 tokens", 5),
    ],
)
def test_pairs_that_agree_are_timed(tmp_path, group, only, rows):
    calls.main(["--groups", group, "--only", only, "--rounds", "1", "--out", str(tmp_path / "calls.md")])
    assert (tmp_path / "calls.md").read_text().count(only) == rows


def test_a_pair_whose_results_differ_is_not_timed():
    with pytest.raises(SystemExit, match="ones: the two results differ"):
        calls.race(calls.Pair("ones", [lambda: torch.ones(3), lambda: torch.ones(3) * 1.01], 1e-3), 1)
