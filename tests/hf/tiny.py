"""Tiny models, packed batches, and the right answer: eager attention on each document alone."""

import copy

import torch
from shrink import FIRST_TOKEN, VOCABULARY, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

import packattn  # noqa: F401  (registers the backend)

# Longer than every window, chunk and threshold of a tiny model, and out of step with them.
LENGTHS = (11, 1, 21, 6)
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def build(config, implementation, auto=AutoModelForCausalLM):
    """The same weights for every implementation. They are large, so that attention is sharp and no gate is shut."""
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def pair(model_type, auto=AutoModelForCausalLM, **changes):
    """A model under packattn, and its twin under eager attention."""
    config = tiny_config(model_type, **changes)
    return build(config, "packattn", auto), build(config, "eager", auto)


def random_documents(lengths=LENGTHS, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(FIRST_TOKEN, VOCABULARY, (length,), generator=generator) for length in lengths]


def random_tree(seed=0):
    """Two trees, with forks three deep, a duplicate and a prefix. Windows end within segments and span several."""
    trunk, left, twig, other, right, apart = random_documents((9, 4, 10, 2, 12, 5), seed)
    paths = ([trunk, left, twig], [apart], [trunk, right], [trunk, left, other], [trunk[:3], apart], [trunk, right])
    return [*map(torch.cat, paths), trunk[:6]]


def count_tree(rows):
    """The tokens of these lists once they share what is worth it: a trunk that saves a tenth of its tree."""
    rows = [row for row in rows if not any(other[: len(row)] == row != other for other in rows)]
    distinct = len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})
    forks = [(index, set(tokens)) for index, tokens in enumerate(zip(*rows, strict=False)) if len(set(tokens)) > 1]
    if not forks:
        return distinct
    trunk, branches = forks[0]
    if trunk > 1 and trunk * (len(branches) - 1) >= distinct / 10:
        return distinct
    return sum(count_tree([row for row in rows if row[trunk] == token]) for token in branches)


def pack(documents, **options):
    """`input_ids`, `labels` and `position_ids`, as transformers' own collator makes them."""
    return DataCollatorWithFlattening(**options)([{"input_ids": document} for document in documents])


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


def padded(documents, side="right"):
    def fill(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    return {"input_ids": fill(documents, 1), "attention_mask": fill([torch.ones_like(row) for row in documents], 0)}


def with_holes(documents):
    """Each row is a prompt that is padded on the left, a hole, and an answer that is padded on the right."""
    halves = padded([ids[:3] for ids in documents], "left"), padded([ids[3:] for ids in documents])
    return {
        name: torch.cat([halves[0][name], torch.full((len(documents), 2), name == "input_ids"), halves[1][name]], 1)
        for name in halves[0]
    }


def alone(model, documents, **inputs):
    """The first output of each document run by itself, joined: `[tokens, width]`."""
    return torch.cat([model(input_ids=document[None], **inputs)[0][0] for document in documents])


def loss_alone(model, documents):
    """The mean over all predicted tokens."""
    total = sum(
        torch.nn.functional.cross_entropy(alone(model, [document])[:-1].float(), document[1:], reduction="sum")
        for document in documents
    )
    return total / sum(len(document) - 1 for document in documents)


def gradients(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    return float((actual - expected).abs().max() / expected.abs().max())


# In fp32 the two sides differ by about 1e-6, and by 1e-2 or more when one key is masked wrongly.
EXACT = 1e-4


def assert_exact(actual, expected):
    assert relative_error(actual, expected) < EXACT


def count_calls(op):
    """A context whose `.calls` holds the arguments of each eager call of one of packattn's ops."""

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is getattr(torch.ops.packattn, op).default:
                self.calls.append(args)
            return function(*args, **kwargs or {})

    counter = Counter()
    counter.calls = []
    return counter
