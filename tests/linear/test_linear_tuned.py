"""Linear attention's tuned GPU kernels, held to the tests that the other files run on small heads."""

from functools import partial

import pytest
import test_linear_accuracy as accuracy
import test_linear_compile as compiling
import test_linear_paths as paths
import test_linear_promises as promises
import test_linear_states as states
import torch
from linear_oracle import TUNED, assert_accurate, build, recurrence_case

# One worker compiles the kernels, which two would do side by side.
pytestmark = [pytest.mark.cuda, pytest.mark.xdist_group("tuned_linear")]
slow = pytest.mark.slow

# These need few kernels of their own.
QUICK = {
    "isolated": partial(promises.test_a_document_is_the_same_bits_alone_and_among_poison, value=torch.nan),
    "huge_decays": accuracy.test_small_decays_survive_beside_huge_ones,
    "strong_decay": accuracy.test_a_strong_decay_keeps_the_digits_of_its_small_gradient,
    "positive_decays": accuracy.test_positive_log_decays,
    "norm": accuracy.test_normalize,
}
OTHERS = {
    "overflow": accuracy.test_a_state_that_overflows_is_not_finite_and_stays_in_its_document,
    "offset": accuracy.test_values_with_a_large_offset,
    **{f"decay_{each}": partial(accuracy.test_one_decay_throughout, log_decay=each) for each in (0, -100, -torch.inf)},
    "tail": promises.test_rows_past_the_last_offset_get_zeros_and_reach_nothing,
    "repeatable": promises.test_every_run_gives_the_same_bits,
    "zero_strides": promises.test_tensors_with_strides_of_zero,
    "far_strides": promises.test_views_that_span_more_than_two_to_the_31_elements,
    "no_tokens": partial(promises.test_empty_documents_and_packs, lengths=[], tail=3, dtype=None),
    "padded_rows": partial(
        paths.test_padded_rows_skip_their_padding, documents=paths.ENDS, with_until=False, dtype=torch.bfloat16
    ),
    "forest": paths.test_a_forest,
    "many_leaves": paths.test_more_leaves_than_are_listed_at_once,
    "comb": paths.test_as_many_forks_as_the_segments_allow,
    "isolated_tree": paths.test_a_tree_is_the_same_bits_alone_and_after_poison,
    "states": partial(states.test_documents, initial=True),
    "forest_states": partial(states.test_a_forest, initial=True),
    "isolated_states": states.test_a_document_is_the_same_bits_alone_and_among_poison,
    **{
        f"cut_{cut}": partial(states.test_a_document_that_is_cut_and_continued_equals_the_whole, cut=cut)
        for cut in (31, 64)
    },
}


@pytest.mark.every_arch
def test_lengths_around_each_edge():
    """One document is long enough to have a ticket for each head."""
    assert_accurate(build("tuned_delta", "cuda", [1, 15, 17, 0, 33, 49, 64, 65, 260], tail=3))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        pytest.param(config, name, marks=[slow] * (config != "tuned_delta" or name not in QUICK))
        for config in TUNED
        for name in QUICK | OTHERS
    ],
)
def test_as_on_small_heads(config, name):
    (QUICK | OTHERS)[name]("cuda", config)


@pytest.mark.parametrize(("beta", "repeated"), [(2, True), pytest.param(1, True, marks=slow), (0, False)])
def test_beta_at_its_ends(beta, repeated):
    accuracy.test_beta_at_its_ends("cuda", "tuned_delta", beta, repeated)


@slow
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("heads", "key_heads", "key_size", "value_size"), [(16, 1, 64, 64), (5, 5, 64, 128)])
def test_other_heads(heads, key_heads, key_size, value_size, normalize):
    """A group of two teams, and heads that do not fill a short document's last ticket."""
    sizes = dict(heads=heads, key_heads=key_heads, key_size=key_size, value_size=value_size)
    case = recurrence_case([70, 3], device="cuda", tail=1, normalize=normalize, **sizes)
    assert_accurate(case.but(log_decay=case.tensors["log_decay"].bfloat16(), beta=case.tensors["beta"].bfloat16()))


@slow
@pytest.mark.every_arch
def test_the_norm_on_a_forest_with_states():
    case = build("tuned_delta", "cuda", **paths.FOREST, tail=3, normalize=True)
    case.tensors["key"] *= 5
    assert_accurate(case.with_states())


@slow
@pytest.mark.caching_allocator
@pytest.mark.parametrize("parents", [None, [-1, 0, 0]], ids=["documents", "tree"])
def test_one_cuda_graph_serves_every_packing(parents):
    compiling.test_one_cuda_graph_serves_every_packing("tuned_delta", parents)


@pytest.mark.parametrize("lengths", [[16] * 16, [256]], ids=["short", "long"])
def test_memory(lengths):
    shape = dict(key_size=128, value_size=128)
    promises.test_memory_is_at_most_three_times_the_tensors_and_their_gradients("cuda", shape, lengths, 1)
