"""Arithmetic on the documents of a batch, at fixed shapes and with no host sync.

Documents are held as `starts`: `[B, T]` booleans, true at the first token of each document but a row's first.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

IGNORED_LABEL = -100


def token_index(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.shape[-1], device=tensor.device)


def latest(flags: Tensor) -> Tensor:
    """The index of the last true flag at or before each token, or -1."""
    return torch.where(flags, token_index(flags), -1).cummax(1).values


def earliest(flags: Tensor) -> Tensor:
    """The index of the first true flag at or after each token, or T."""
    return flags.shape[1] - 1 - latest(flags.flip(1)).flip(1)


def at(values: Tensor, index: Tensor) -> Tensor:
    """`values[b, index[b, t]]`, with an index of -1 or T taken as the row's nearest token."""
    return values.gather(1, index.clamp(0, values.shape[1] - 1))


def previous_real(values: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The value at the last real token before each token, and which real tokens have one."""
    if real is None:
        return values.roll(1, 1), (token_index(values) > 0).expand(values.shape)
    before = pad(latest(real), (1, -1), value=-1)
    return at(values, before), real & (before >= 0)


def segment_starts(ids: Tensor, real: Tensor | None) -> Tensor:
    """Where an id changes from one real token to the next."""
    previous, follows = previous_real(ids, real)
    return (ids != previous) & follows


def document_begins(starts: Tensor) -> Tensor:
    """The index at which each token's document begins."""
    return (token_index(starts) * starts).cummax(1).values


def document_ends(starts: Tensor) -> Tensor:
    """The index just after each token's document."""
    return starts.shape[1] - document_begins(pad(starts.flip(1), (1, -1))).flip(1)


def document_lengths(starts: Tensor, counted: Tensor) -> Tensor:
    """How many counted tokens each document has, through all rows, if it has any. Only this waits for the device."""
    rows = torch.arange(len(starts), device=starts.device)[:, None] * starts.shape[1]
    return (rows + starts.cumsum(1))[counted].unique_consecutive(return_counts=True)[1]


def count_within(starts: Tensor, counted: Tensor) -> Tensor:
    """How many counted tokens of its own document come before each counted token. The others get 0."""
    before = counted.cumsum(1) - counted.long()
    return (before - before.gather(1, document_begins(starts))) * counted


def recount(items: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`Trainer`'s count of a step's labels, less the share that this batch has lost. A smaller count never had it."""
    items = items.to(before.device)
    return items - (items >= before) * (before - after) * items / before.clamp(min=1)


def same_document(starts: Tensor) -> Tensor:
    """The `[B, 1, T, T]` mask, for the cases that are dense already."""
    document = starts.cumsum(1)
    return (document[:, :, None] == document[:, None, :])[:, None]


def visible(mask: Tensor) -> Tensor:
    """A boolean or additive mask as booleans. Additive masks hide with anything from -1e4 down."""
    return mask > -5e3 if mask.is_floating_point() else mask.bool()


def restrict(mask: Tensor, allowed: Tensor) -> Tensor:
    """A boolean or additive mask that also hides whatever `allowed` does."""
    if mask.is_floating_point():
        return torch.where(allowed, mask, torch.finfo(mask.dtype).min)
    return mask.bool() & allowed
