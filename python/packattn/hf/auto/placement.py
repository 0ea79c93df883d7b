"""Places the tokens of a padded batch in one row. `survey` is the one place where packing waits for a GPU."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.hf.auto.inputs import take
from packattn.hf.batch.documents import document_lengths, token_index
from packattn.hf.reason import Reason
from packattn.prefixes.copies import take_rows
from packattn.prefixes.tree_mask import TreeMask
from packattn.prefixes.trie import merge

# The least share of a tree's tokens that its trunk must save. Attention takes several times as long on a shallow tree
# of short rows, a hybrid walks a tree's branches one by one, and within a tree one row's NaN may reach another.
LEAST_GAIN = 1 / 10
# What a dropped token's results hold: finite, and not zero, so that `hidden / hidden.norm() * mask` holds no NaN.
FILLER = 1.0


class Survey(NamedTuple):
    """`[B, T]` tensors, on the device or brought to the host."""

    kept: Tensor
    real: Tensor
    starts: Tensor
    blind: Tensor
    joined: Tensor
    """The tokens that must share a segment with the next, since they or earlier ones see it."""
    fingerprints: Tensor | None


class Placement(NamedTuple):
    """`N` tokens in one row, and the way back to `[B, T]`. Those with no key to see lie last."""

    shape: tuple[int, int]
    sources: Tensor
    """`[N]`: the token of the flattened batch that each place of the row holds."""
    places: Tensor
    """`[B * T]`: each token's place in the row. That of a dropped one means nothing."""
    dropped: Tensor | None
    """`[B, T]`, if any token is."""
    starts: Tensor
    """`[1, N]`: where the documents start. In a tree any token may start a branch."""
    tree: TreeMask | None
    real: Tensor | None
    """`[1, N]`, if any token of the row is masked."""
    has_holes: bool
    """Whether a masked token has keys to see."""
    classes: Tensor
    """`[B * T]` on the host: each token's place, or `N` if it is dropped."""

    def gather(self, tensor: Tensor) -> Tensor:
        """`[B, T, ...]` becomes `[1, N, ...]`."""
        return take(tensor, self.sources[None])

    def spread(self, rows: Tensor) -> Tensor:
        """`[N, ...]` becomes `[B * T, ...]`."""
        spread = take_rows(rows, self.places.to(rows.device))
        if self.dropped is None:
            return spread
        return spread.masked_fill_(self.dropped.to(rows.device).view(-1, *[1] * (rows.dim() - 1)), FILLER)


def survey(tensors: Survey, flags: dict[Reason, Tensor]) -> tuple[Survey, set[Reason]]:
    """Copy the tensors and these single flags to the host in one piece. Returns the flags that are true too."""
    kept, real, starts, blind, joined, fingerprints = tensors
    states = torch.add(kept.long(), real, alpha=2).add_(starts, alpha=4).add_(blind, alpha=8).add_(joined, alpha=16)
    parts = [states, *([] if fingerprints is None else [fingerprints]), *flags.values()]
    whole = torch.cat([part.flatten().to(states, non_blocking=part.is_cpu) for part in parts]).cpu()
    states, *rest = whole.split([part.numel() for part in parts])
    prints = None if fingerprints is None else rest.pop(0)
    kept, real, starts, blind, joined = (states.view(kept.shape) & bit > 0 for bit in (1, 2, 4, 8, 16))
    true = {name for name, flag in zip(flags, rest, strict=True) if flag}
    return Survey(kept, real, starts, blind, joined, prints), true


def place(found: Survey, share: bool, device: torch.device) -> Placement:
    """Each document follows the last, or with `share` they form trees. With fingerprints, equal blind tokens merge."""
    seeing = found.kept & ~found.blind
    kept, blind = (flags.flatten().nonzero()[:, 0] for flags in (seeing, found.kept & found.blind))
    lengths = document_lengths(found.starts, seeing)
    position = token_index(kept) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    index, seen, extra = token_index(kept), len(kept), token_index(blind)
    if found.fingerprints is not None:
        extra = found.fingerprints[blind].unique(return_inverse=True)[1]
    if share:
        assert found.fingerprints is not None
        texts = _by_block(found.fingerprints[kept], found.joined.flatten()[kept]).split(lengths.tolist())
        forest = merge([array("q", text.numpy().tobytes()) for text in texts], _is_worth_a_tree)
        _, offsets, parents, shifts, counts = (torch.frombuffer(part, dtype=torch.int64) for part in forest)
        index, seen = position + shifts.repeat_interleave(counts), len(forest.tokens)
    size = seen + (int(extra.max()) + 1 if len(extra) else 0)
    tokens, index = torch.cat([kept, blind]), torch.cat([index, extra + seen])
    sources = kept.new_empty(size).scatter_reduce_(0, index, tokens, "amin", include_self=False)
    classes = kept.new_full((found.kept.numel(),), size).index_copy_(0, tokens, index)
    # The gradient's sums then have no long one, for the dropped tokens' zeros.
    places = torch.where(classes < size, classes, token_index(classes) % size)
    depths = kept.new_zeros(size).scatter_(0, index[: len(kept)], position)
    real = found.real.flatten()[sources]

    def send(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    if share:
        # An empty root is added, since the compiler would make a graph of its own for a single segment.
        offsets, parents = pad(offsets, (0, 1), value=seen).int(), pad(parents, (0, 1), value=-1).int()
        starts, tree = torch.ones_like(real), TreeMask(send(offsets), send(parents), send(depths[None]))
    else:
        starts, tree = (depths == 0) & (token_index(depths) > 0) & (token_index(depths) <= seen), None
    return Placement(
        shape=(found.kept.shape[0], found.kept.shape[1]),
        sources=send(sources),
        places=send(places),
        dropped=None if found.kept.all() else send(~found.kept),
        starts=send(starts[None]),
        tree=tree,
        real=None if real.all() else send(real[None]),
        has_holes=not real[:seen].all(),
        classes=classes,
    )


def _by_block(fingerprints: Tensor, joined: Tensor) -> Tensor:
    """The first token of each joined run gets the fingerprint of the whole run, so that no tree forks within one."""
    edges = pad(joined, (1, 0)).diff().nonzero().view(-1, 2)
    for first, last in edges.tolist():
        fingerprints[first] = hash(fingerprints[first : last + 1].numpy().tobytes())
    return fingerprints


def _is_worth_a_tree(trunk: int, branches: int, tokens: int) -> bool:
    """A first token that all texts have is not a prefix."""
    return trunk > 1 and trunk * (branches - 1) >= LEAST_GAIN * tokens
