"""The inner interface, `plan_intervals` and `attend`, against a dense mask: batches, caches, padding and trees."""

import random
from dataclasses import dataclass

import pytest
import torch

from arrange import among_nan, part
from configs import MAIN, build, each_config
from oracle import Case, Document, assert_accurate, assert_same_bits
from packattn.api import attend, plan_intervals

WITH_UNTIL = ["plain", "everything"]


@dataclass
class Batch(Case):
    """A case whose tokens are the rows of a batch, end to end, under the mask that the intervals define."""

    first: torch.Tensor = None
    last: torch.Tensor = None
    until: torch.Tensor | None = None

    @property
    def visible(self):
        rows, queries = self.first.shape
        keys = torch.arange(len(self.key) // rows)
        visible = (self.first.cpu()[..., None] <= keys) & (keys < self.last.cpu()[..., None])
        return visible if self.until is None else visible & (torch.arange(queries)[:, None] < self.until.cpu()[:, None])

    def documents(self):
        for row, visible in enumerate(self.visible):
            spans = (slice(row * tokens, (row + 1) * tokens) for tokens in visible.shape)
            yield Document(*spans, visible, self.kept((0, visible.shape[0]), (0, visible.shape[1]), row))

    def forward(self):
        """Keys and values lie as in a cache: head-major, with room to spare."""
        query, key, value = (
            tensor.unflatten(0, (len(self.first), -1)) for tensor in (self.query, self.key, self.value)
        )
        rows, tokens, heads, _ = key.shape
        key, value = (
            among_nan(
                tensor, (rows, heads, tokens + 3, tensor.shape[3]), lambda cache: cache.transpose(1, 2)[:, :tokens]
            )
            for tensor in (key, value)
        )
        plan = plan_intervals(self.first, self.last, self.until, tokens)
        out, lse = attend(query, key, value, plan, self.scale, self.softcap, self.sinks, self.dropout_p)
        assert out.is_contiguous()
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    def with_nan_in_the_padding(self):
        """Queries that see no key, and keys that no query sees."""
        blind, unseen = (~self.visible.any(dim).flatten().to(self.query.device)[:, None, None] for dim in (2, 1))
        padding = {"query": blind, "grad_out": blind, "key": unseen, "value": unseen}
        return self.but(**{name: getattr(self, name).masked_fill(rows, torch.nan) for name, rows in padding.items()})


def make_batch(config, device, first, last, until=None, key_tokens=None):
    rows, queries = first.shape
    case = build(config, device, [rows * queries], [rows * (key_tokens or queries)])
    return Batch(
        **vars(case), first=first.to(device), last=last.to(device), until=until if until is None else until.to(device)
    )


def bounds(*rows):
    """Where each token's document starts and stops, from each row's lengths."""
    lengths = [torch.tensor(row) for row in rows]
    stops = torch.stack([row.cumsum(0).repeat_interleave(row) for row in lengths])
    return stops - torch.stack([row.repeat_interleave(row) for row in lengths]), stops


@each_config([*MAIN, "dropout"], every_arch=["plain"])
@pytest.mark.parametrize("mask", ["causal", "full", "window", "chunks", "image"])
def test_packed_rows(device, config, mask):
    first, stops = bounds([150], [3, 1, 129, 17], [70, 80])
    positions = torch.arange(150).expand(3, -1)
    last = stops if mask == "full" else positions + 1
    if mask == "window":
        first = first.maximum(positions - 20)
    elif mask == "chunks":
        first = positions - (positions - first) % 48
    elif mask == "image":
        last = torch.where((positions >= 10) & (positions < 66), 66, last)
    assert_accurate(make_batch(config, device, first, last))


@each_config(MAIN, every_arch=["size128"])
@pytest.mark.parametrize("queries", [1, 5, 70])
def test_a_cache_with_nan_before_and_after_its_tokens(device, config, queries):
    starts, filled = torch.tensor([[0], [37], [130]]), torch.tensor([[300], [165], [131]])
    last = filled - queries + 1 + torch.arange(queries)
    assert_accurate(make_batch(config, device, starts.expand_as(last), last, key_tokens=300).with_nan_in_the_padding())


@pytest.mark.xdist_group("until")
@each_config(WITH_UNTIL)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("padding_sees", [True, False], ids=["padding_sees_keys", "padding_is_blind"])
def test_padding_and_holes_that_hold_nan(device, config, causal, padding_sees):
    real = torch.ones(5, 140, dtype=torch.bool)
    real[0, :67], real[1, 9:], real[2, 3:135], real[3, ::3], real[4] = False, False, False, False, False
    last = (torch.arange(1, 141) if causal else torch.full((140,), 140)) * (real | padding_sees)
    assert_accurate(make_batch(config, device, last * 0, last, real * 140).with_nan_in_the_padding())


def forest(seed, tokens):
    """Random trees of segments in depth-first order: each token's root, and the end of its subtree."""
    generator, roots, until, path = random.Random(seed), [], [tokens] * tokens, []
    while len(roots) < tokens:
        start = len(roots)
        while path and generator.random() < 0.4:
            for token in path.pop():
                until[token] = start
        path.append(range(start, min(start + generator.choice([1, 3, 16, 70]), tokens)))
        roots += [path[0].start] * len(path[-1])
    return roots, until


@pytest.mark.xdist_group("until")
@each_config(WITH_UNTIL)
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("seed", [0, 2])
def test_prefix_trees(device, config, window, seed):
    first, until = torch.tensor([forest(seed + row, 200) for row in range(2)]).unbind(1)
    batch = make_batch(config, device, first, torch.arange(1, 201).expand(2, -1), until)
    if window:  # A window counts ancestors, so where a branch starts, `first` falls.
        too_old = batch.visible.flip(2).cumsum(2).flip(2) > window
        batch = batch.but(first=first.maximum(too_old.sum(2)).to(device))
        assert (batch.first.diff() < 0).any()
    assert_accurate(batch)


@pytest.mark.xdist_group("until")
@each_config(WITH_UNTIL)
@pytest.mark.parametrize("seed", range(3))
def test_with_until_any_intervals_will_do(device, config, seed):
    generator = torch.Generator().manual_seed(seed)
    first, last = torch.randint(-20, 170, (2, 2, 90), generator=generator)
    until = torch.randint(-20, 120, (2, 150), generator=generator)
    assert_accurate(make_batch(config, device, first.int(), last.int(), until.int(), key_tokens=150))


@pytest.mark.xdist_group("until")
@each_config(["plain"])
def test_a_document_gives_the_same_bits_in_any_row_beside_any_tree(device, config):
    first, _ = bounds([140, 60], [60, 140])
    until = torch.full((2, 200), 200)
    until[0, 150:160], until[1, 5] = 160, 0
    batch = make_batch(config, device, first, torch.arange(1, 201).expand(2, -1), until)
    alone = build(config, device, [140])
    for name in ("query", "key", "value", "grad_out"):
        getattr(batch, name)[:140] = getattr(batch, name)[260:] = getattr(alone, name)
        getattr(batch, name)[140:260] = torch.nan
    result = batch.run()
    for tokens in (slice(140), slice(260, 400)):
        assert_same_bits(part(result, tokens, tokens), alone.run())


def test_one_plan_serves_every_head_shape_and_is_only_read(device):
    first, _ = bounds([5, 135])
    plan = plan_intervals(first.to(device), torch.arange(1, 141, device=device)[None], None, 140)
    before = [tensor.clone() for tensor in plan[:3]]

    def planned(query, key, value, *_, **options):
        return [output[0] for output in attend(query[None], key[None], value[None], plan)]

    for config in ("plain", "size128", "fp32", "plain"):
        case = build(config, device, [5, 135])
        assert_same_bits(case.run(planned), case.run())
    assert all(map(torch.equal, plan[:3], before))


@pytest.mark.parametrize(("rows", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
@pytest.mark.parametrize("with_until", [False, True])
def test_empty_batches(device, rows, queries, keys, with_until):
    first = torch.zeros(rows, queries, dtype=torch.int64, device=device)
    plan = plan_intervals(first, first + keys, first.new_full((rows, keys), queries) if with_until else None, keys)
    query, key = (
        torch.ones(rows, tokens, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        for tokens in (queries, keys)
    )
    out, lse = attend(query, key, key, plan)
    assert out.shape == query.shape
    assert (lse == -torch.inf).all()
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), (query, key))))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("first", lambda good: good[0]),
        ("first", lambda good: good.float()),
        ("last", lambda good: good[:, :3]),
        ("last", lambda good: good.to("meta")),
        ("until", lambda good: good[:1]),
        ("until", lambda good: good.bool()),
    ],
)
def test_bad_intervals_are_named(device, name, wrong):
    good = torch.ones(2, 4, dtype=torch.int64, device=device)
    with pytest.raises((TypeError, ValueError), match=name):
        plan_intervals(**dict.fromkeys(("first", "last", "until"), good) | {name: wrong(good)}, key_tokens=4)


def test_without_until_intervals_that_fall_are_refused():
    with pytest.raises(RuntimeError, match="first and last"):
        plan_intervals(torch.tensor([[0, 1, 0]]), torch.tensor([[2, 3, 3]]), None, 3)


@pytest.mark.parametrize("shapes", [((1, 4), (1, 4)), ((2, 5), (2, 4)), ((2, 4), (2, 3))], ids=str)
def test_a_plan_for_other_sizes_is_refused(device, shapes):
    first = torch.zeros(2, 4, dtype=torch.int64, device=device)
    query, key = (torch.zeros(*shape, 2, 64, device=device) for shape in shapes)
    with pytest.raises(ValueError, match="plan"):
        attend(query, key, key, plan_intervals(first, first + 4, None, 4))
