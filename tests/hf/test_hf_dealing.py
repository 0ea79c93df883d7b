"""The deal behind `packattn.balance`: what it reads of a dataset, what it keeps, and how even it is."""

import random
from itertools import chain

import pytest
import torch
import transformers
from test_hf_refusals import refused
from test_hf_trainers import data

from packattn.hf.balance.costs import quadratic_scale, read_costs
from packattn.hf.balance.dealing import Dealer

SCALE = 24576


def text(draw, length):
    return draw.choices(range(3, 1000), k=length)


def costs_of(texts, scale=SCALE, limit=None, shares=True):
    return read_costs([{"input_ids": each} for each in texts], scale, limit, shares)


def cut(items, size):
    return [items[begin : begin + size] for begin in range(0, len(items), size)]


def test_every_kind_of_dataset_gives_the_same_costs():
    draw = random.Random(0)
    texts = [text(draw, length) for length in (40, 1, 17, 100, 16)]
    texts[3][:40] = texts[0]
    expected, masks = costs_of(texts), [[1] * len(each) for each in texts]
    assert expected.tokens == [40, 1, 17, 100, 16]
    assert expected.work[3] == pytest.approx(100 + 100**2 / SCALE)
    assert expected.depths[expected.level(expected.signatures[0], expected.signatures[3])] == 32

    def padded(rows, side):
        return [([0] * 100 + row)[-100:] if side == "left" else (row + [0] * 100)[:100] for row in rows]

    for dataset in (
        data(input_ids=texts, attention_mask=masks, other=[0] * 5),
        data(input_ids=texts).with_format("torch"),
        data(input_ids=[[], *texts[::-1]]).select(range(5, 0, -1)),
        data(text=texts).with_transform(lambda rows: {"input_ids": rows["text"]}),
        [{"input_ids": torch.tensor([each])} for each in texts],
        *(data(input_ids=padded(texts, side), attention_mask=padded(masks, side)) for side in ("left", "right")),
    ):
        assert read_costs(dataset, SCALE, None, True) == expected
    assert costs_of(texts, limit=20).tokens == [20, 1, 17, 20, 16]
    with refused("no input_ids, only"):
        read_costs(data(text=["words"]), SCALE, None, True)


def test_a_pair_pays_for_its_prompt_once():
    prompt, chosen, rejected = (text(random.Random(length), length) for length in (64, 10, 5))
    apart = data(prompt_ids=[prompt], chosen_ids=[chosen], rejected_ids=[rejected])
    for dataset in (apart, data(chosen_ids=[prompt + chosen], rejected_ids=[prompt + rejected])):
        shared, alone = (read_costs(dataset, SCALE, None, shares) for shares in (True, False))
        assert (shared.tokens, shared.longest, alone.tokens) == ([79], [74], [143])


def test_a_dataset_that_draws_gives_every_rank_the_same_costs_and_moves_no_generator():
    class Cropped(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"input_ids": [5] * (random.randrange(1, 50) + int(torch.randint(50, ())))}

    results = []
    for seed in (1, 2):
        transformers.set_seed(seed)
        before = random.getstate(), torch.get_rng_state().tolist()
        results.append(read_costs(Cropped(), SCALE, None, True))
        assert before == (random.getstate(), torch.get_rng_state().tolist())
    assert results[0] == results[1]


def test_the_quadratic_term_comes_from_the_models_shape():
    weights = 4 * 4096**2 + 3 * 4096 * 11008
    assert quadratic_scale(transformers.LlamaConfig()) == pytest.approx(6 * weights / (7 * 4096))


@pytest.mark.parametrize("seed", range(40))
def test_a_deal_keeps_the_rows_their_counts_and_the_memory_and_is_no_slower(seed):
    draw = random.Random(seed)
    ranks, size, turns = draw.choice([2, 3, 8]), draw.choice([1, 2, 5]), draw.choice([1, 2, 4])
    system = text(draw, draw.choice([0, 50]))
    prompts = [system + text(draw, draw.choice([0, 30, 200])) for _ in range(draw.choice([1, 4, 50]))]
    texts = [draw.choice(prompts) + text(draw, int(draw.lognormvariate(3, 1))) for _ in range(3 * ranks * size * turns)]
    dealer, met = Dealer(costs_of(texts, draw.choice([100, SCALE])), ranks), []
    # accelerate fills an epoch's last step with rows that it has drawn already.
    for drawn in cut(cut([*range(len(texts) - 1), len(texts) - 2], size), ranks * turns):
        dealt = dealer.deal([list(batch) for batch in drawn])
        assert sorted(chain(*dealt)) == sorted(chain(*drawn)) and set(map(len, dealt)) == {size}
        before, after = ([*map(dealer.load, batches)] for batches in (drawn, dealt))
        met += before
        assert all(any(new.tokens <= old.tokens and new.longest <= old.longest for old in met) for new in after)
        assert dealer.wait(after) <= dealer.wait(before)


def test_rows_with_a_long_common_prefix_stay_together_unless_the_model_cannot_share():
    draw = random.Random(0)
    prompts = [text(draw, 512) for _ in range(4)]
    texts = [prompts[row % 4] + text(draw, draw.randrange(5, 60)) for row in range(16)]
    for shares in (True, False):
        dealt = Dealer(costs_of(texts, shares=shares), 2).deal(cut(list(range(16)), 4))
        assert all(len({row % 4 for row in batch}) == 1 for batch in dealt) == shares


@pytest.mark.parametrize(
    ("ranks", "size", "turns", "target"), [(2, 8, 2, 1.01), (8, 8, 1, 1.04), (8, 4, 4, 1.10), (8, 1, 8, 1.35)]
)
def test_the_fullest_rank_is_near_the_mean(ranks, size, turns, target):
    """Log-normal lengths of mean 1,000. They are made a tenth as long, with the quadratic term in proportion."""
    draw, rows = random.Random(0), 100 * ranks * size * turns
    costs = costs_of([[3] * int(draw.lognormvariate(4.36, 0.7) + 1) for _ in range(rows)], SCALE / 10, shares=False)
    dealer, steps = Dealer(costs, ranks), cut(cut(list(range(rows)), size), ranks * turns)
    waits = sum(dealer.wait([*map(dealer.load, dealer.deal(drawn))]) for drawn in steps)
    assert round(waits * ranks / sum(costs.work), 2) <= target
