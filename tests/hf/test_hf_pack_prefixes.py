"""`pack_prefixes` and its pack, with no model."""

import pickle
import random
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import packattn
from packattn import pack_prefixes
from packattn.prefixes import log_probs

SEQUENCES = [[5, 6, 7], [9], [5, 6, 8, 9], [5, 6, 7], [5]]


def random_sequences(generator):
    """Each continues some prefix of an earlier one, from few enough tokens that they also meet by chance."""
    sequences, alphabet = [], generator.choice((1, 2, 3, 50))
    for _ in range(generator.randint(1, 12)):
        stem = generator.choice([[], *sequences])
        stem = stem[: generator.choice((len(stem), generator.randint(0, len(stem))))]
        tail = generator.choices(range(alphabet), k=generator.choice((0, 1, 2, 7, 30)))
        sequences.append(stem + tail or [0])
    return sequences


def prefixes_in(pack):
    """The tokens on each token's path, read from the offsets and parents alone."""
    ids, offsets = pack.inputs["input_ids"][0].tolist(), pack.cu_seqlens.tolist()
    found = []
    for segment, parent in enumerate(pack.parents.tolist()):
        stem, begin = () if parent < 0 else found[offsets[parent + 1] - 1], offsets[segment]
        found += [(*stem, *ids[begin : end + 1]) for end in range(begin, offsets[segment + 1])]
    return found


def plain_log_probs(pack, logits, sequences, prompts, temperature=1.0):
    rows = pack.unpack((logits / temperature).log_softmax(2))
    return [row[range(n - 1, len(ids) - 1), ids[n:]] for row, ids, n in zip(rows, sequences, prompts, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_random_sets_of_sequences(seed):
    generator = random.Random(seed)
    for _ in range(50):
        sequences = random_sequences(generator)
        wanted = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
        tokens = len(wanted) + generator.choice((0, 0, 5))
        prompts = [generator.randint(1, len(ids)) for ids in sequences]
        room = generator.choice((None, tokens - 1, tokens))
        length = tokens if tokens > len(wanted) or seed % 2 else None
        pack = pack_prefixes(sequences, length, prompt_lengths=prompts, logits_length=room)

        found = prefixes_in(pack)
        assert sorted(found) == sorted(wanted)
        assert pack.inputs["position_ids"][0, : len(found)].tolist() == [len(prefix) - 1 for prefix in found]
        for rows, ids in zip(pack.unpack(torch.arange(tokens)), sequences, strict=True):
            assert [found[row] for row in rows] == [tuple(ids[: end + 1]) for end in range(len(ids))]

        query = torch.randn(tokens, 1, 4, dtype=torch.float64)
        tree = packattn.varlen_attention(query, query, query, pack.cu_seqlens, parents=pack.parents)
        alone = torch.cat(pack.unpack(query[None]))
        offsets = torch.tensor([0, *map(len, sequences)]).cumsum(0)
        torch.testing.assert_close(
            torch.cat(pack.unpack(tree[None])), packattn.varlen_attention(alone, alone, alone, offsets)
        )

        logits = torch.randn(1, tokens, 50, dtype=torch.float64, requires_grad=True)
        expected = plain_log_probs(pack, logits, sequences, prompts, 0.7)
        weights = [torch.randn_like(each) for each in expected]
        gradient = torch.autograd.grad(expected, logits, weights)
        for given in (logits, logits[:, pack.logits_to_keep]):
            actual = pack.log_probs(given, temperature=0.7)
            torch.testing.assert_close(actual, expected)
            torch.testing.assert_close(torch.autograd.grad(actual, logits, weights), gradient)


def test_the_layout_and_its_padding():
    pack = pack_prefixes(SEQUENCES, 8, pad_token_id=1, logits_length=4)
    assert pack.inputs["input_ids"].tolist() == [[5, 6, 7, 8, 9, 9, 1, 1]]
    assert pack.inputs["position_ids"].tolist() == [[0, 1, 2, 2, 3, 0, 0, 0]]
    assert pack.cu_seqlens.tolist() == [0, 2, 3, 5, 6, 6, 6, 6, 6]
    assert pack.parents.tolist() == [-1, 0, 0, -1, -1, -1, -1, -1]
    assert pack.logits_to_keep.tolist() == [0, 1, 3, 0]


@pytest.mark.parametrize("convert", [tuple, torch.tensor, lambda ids: torch.tensor(ids).int().numpy()])
def test_any_kind_of_sequence(convert):
    pack = pickle.loads(pickle.dumps(pack_prefixes(convert(ids) for ids in SEQUENCES)))
    assert [ids.tolist() for ids in pack.unpack(pack.inputs["input_ids"])] == SEQUENCES


def test_a_tree_deeper_than_the_recursion_limit():
    depth = sys.getrecursionlimit() + 50
    sequences = [[1] * stem + [2] for stem in range(depth, 0, -1)]
    pack = pack_prefixes(sequences)
    assert pack.inputs["input_ids"].shape == (1, 2 * depth)
    assert [ids.tolist() for ids in pack.unpack(pack.inputs["input_ids"])] == sequences


def test_unpacking_sums_the_gradients_of_a_shared_token(device):
    pack = pack_prefixes(SEQUENCES).to(device)
    assert {pack.inputs["input_ids"].device.type, pack.parents.device.type, pack.logits_to_keep.device.type} == {device}
    hidden = torch.randn(1, 6, 2, 3, device=device, requires_grad=True)
    torch.cat(pack.unpack(hidden)).sum().backward()
    assert hidden.grad[0, :, 1, 2].tolist() == [4, 3, 2, 1, 1, 1]


def test_log_probs_make_nothing_of_the_logits_size_but_the_gradient(monkeypatch):
    class Large(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.untyped_storage().nbytes() > logits.nbytes // 8:
                storages.add(result.untyped_storage().data_ptr())
                alive.append(result)
            return result

    monkeypatch.setattr(log_probs, "CPU_CHUNK", 2000)
    sequences = [[*range(40), branch, 7, 8] for branch in range(8)]
    pack, storages, alive = pack_prefixes(sequences), set(), []
    logits = torch.randn(1, 64, 1000, dtype=torch.bfloat16, requires_grad=True)
    with Large():
        actual = pack.log_probs(logits)
        (gradient,) = torch.autograd.grad(torch.cat(actual).sum(), logits)
    assert storages == {logits.data_ptr(), gradient.data_ptr()}
    torch.testing.assert_close(actual, plain_log_probs(pack, logits.float(), sequences, [1] * 8))


def test_log_probs_keep_a_likely_tokens_gradient_and_ignore_unread_logits(device):
    pack = pack_prefixes([[0, 1, 2]], 4, prompt_lengths=2).to(device)
    logits = torch.full((1, 4, 3), torch.nan, dtype=torch.bfloat16)
    logits[0, 1] = torch.tensor([0.0, -torch.inf, 8.0])
    logits = logits.to(device).requires_grad_()
    pack.log_probs(logits)[0].sum().backward()
    expected = torch.zeros(1, 4, 3)
    expected[0, 1] = torch.tensor([-1, 0, 1]) * torch.tensor(-8.0).sigmoid()
    torch.testing.assert_close(logits.grad.cpu(), expected.bfloat16(), atol=0, rtol=1e-2)


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([], {}, "sequences is empty"),
        ([[1], []], {}, r"sequences\[1\] is empty"),
        (None, {}, "sequences must be a list of lists"),
        ({"input_ids": [[1]]}, {}, "sequences must be a list of lists"),
        ([1, 2], {}, r"sequences\[0\] must be a list or a 1-D tensor"),
        (["text"], {}, r"sequences\[0\] must be .* got str"),
        ([[1], [1, 2.5]], {}, r"sequences\[1\] must be .* integers"),
        ([[2**63]], {}, r"sequences\[0\] must be .* integers"),
        ([torch.ones(3)], {}, r"sequences\[0\] must be .* integers"),
        ([torch.ones(3, dtype=torch.bool)], {}, r"sequences\[0\] must be .* integers"),
        ([torch.ones(1, 3, dtype=torch.int64)], {}, r"sequences\[0\] must be .* 1-D"),
        ([[1, 2], [1, -100]], {}, r"sequences\[1\] holds -100"),
        (SEQUENCES, {"length": 5}, "6 tokens .* more than length=5"),
        (SEQUENCES, {"length": 8.0}, "length must be an integer"),
        (SEQUENCES, {"pad_token_id": None}, "pad_token_id must be an integer"),
        (SEQUENCES, {"pad_token_id": -1}, "pad_token_id must not be negative"),
        (SEQUENCES, {"prompt_lengths": 0}, "prompt_lengths must be from 1"),
        (SEQUENCES, {"prompt_lengths": 2}, r"prompt_lengths .* sequences\[1\]"),
        (SEQUENCES, {"prompt_lengths": torch.tensor([1, 1])}, "prompt_lengths has 2 entries for 5"),
        (SEQUENCES, {"logits_length": 2}, "more than logits_length=2"),
        (SEQUENCES, {"logits_length": 7}, "logits_length=7 is more than"),
    ],
)
def test_bad_input(sequences, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^packattn: .*{message}"):
        pack_prefixes(sequences, **options)


def test_tensors_that_are_not_the_packs():
    pack = pack_prefixes(SEQUENCES)
    for wrong in (torch.ones(1, 5, 10), torch.ones(2, 6, 10), torch.ones(()), None):
        with pytest.raises(ValueError, match=r"^packattn: tensor must be \[1, 6, \.\.\.\]"):
            pack.unpack(wrong)
        with pytest.raises(ValueError, match=r"^packattn: logits must be \[1, 6, vocabulary\]"):
            pack.log_probs(wrong)
    with pytest.raises(ValueError, match=r"^packattn: temperature"):
        pack.log_probs(torch.ones(1, 6, 10), 0)
