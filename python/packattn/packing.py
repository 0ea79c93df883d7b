"""Converters among lengths, offsets, position ids and segment ids.

No result's shape depends on data and nothing waits for the device, so they compile whole and fit in a CUDA graph.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.compat.torch import assert_async
from packattn.core.checks import INDEX_DTYPES


def lengths_to_offsets(lengths: Tensor) -> Tensor:
    """`[3, 0, 2]` becomes `[0, 3, 3, 5]`, in the same dtype."""
    _check("lengths", lengths, (1,))
    return pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))


def offsets_to_lengths(cu_seqlens: Tensor) -> Tensor:
    """`[0, 3, 3, 5]` becomes `[3, 0, 2]`, in the same dtype."""
    _check_offsets(cu_seqlens)
    return cu_seqlens.diff()


def offsets_to_segment_ids(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Each token's document, or -1 past the last offset: `[0, 3, 3, 5]` and 6 become `[0, 0, 0, 2, 2, -1]`."""
    documents = _locate(cu_seqlens, tokens)
    return documents.masked_fill_(documents == cu_seqlens.shape[0] - 1, -1)


def offsets_to_position_ids(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Each token's place in its document, or 0 past the last offset: `[0, 3, 5]` and 6 become `[0, 1, 2, 0, 1, 0]`."""
    documents, indices = _locate(cu_seqlens, tokens), torch.arange(tokens, device=cu_seqlens.device)
    begins = cu_seqlens.to(torch.int64, copy=True)
    begins[-1:].fill_(torch.iinfo(torch.int64).max)
    return indices.sub_(begins.gather(0, documents)).clamp_(min=0)


def position_ids_to_offsets(position_ids: Tensor, max_documents: int | None = None) -> Tensor:
    """Offsets for `[T]` or `[B, T]` positions. A document starts with each row, and wherever they `restart`.

    The result is `[max_documents + 1]` int32, filled out with empty documents. The default has room for one a token.
    """
    _check("position_ids", position_ids, (1, 2))
    starts = restart(position_ids, position_ids.roll(1, -1), guess_first_position(position_ids))
    return _offsets(starts, position_ids.numel(), max_documents)


def restart(positions: Tensor, previous: Tensor, first: Tensor | int) -> Tensor:
    """Where positions fall, or repeat that of a text's `first` token. A skip or another repeat starts no document."""
    return (positions < previous) | ((positions == previous) & (positions <= first))


def guess_first_position(positions: Tensor) -> Tensor | int:
    """With no model to ask: texts start at 0, or at up to 2 in RoBERTa and its relatives."""
    if positions.numel() == 0:
        return 0
    lowest = positions.min()
    return lowest.clamp(min=0) * (lowest <= 2)


def segment_ids_to_offsets(segment_ids: Tensor, max_documents: int | None = None) -> Tensor:
    """Offsets for `[T]` or `[B, T]` ids. A document starts with each row, and wherever the id changes.

    Negative ids at the very end are padding, and lie past the last offset. The result is sized as for position ids.
    """
    _check("segment_ids", segment_ids, (1, 2))
    counts = torch.arange(segment_ids.numel() + 1, device=segment_ids.device)
    end = counts.mul_(pad(segment_ids.flatten() >= 0, (1, 0))).max()
    return _offsets(segment_ids != segment_ids.roll(1, -1), end, max_documents)


def _locate(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """For each token, the last offset that it has reached."""
    _check_offsets(cu_seqlens)
    if tokens < 0:
        raise ValueError(f"packattn: tokens must not be negative, got {tokens}")
    lengths = cu_seqlens.diff(append=cu_seqlens.new_full((1,), tokens, dtype=torch.int64))
    valid = (cu_seqlens[0] == 0) & (lengths.min() >= 0)
    assert_async(valid, "packattn: cu_seqlens must start at 0, never fall, and end at or before tokens")
    return torch.repeat_interleave(lengths, output_size=tokens)


def _offsets(starts: Tensor, end: Tensor | int, max_documents: int | None) -> Tensor:
    """The offsets of the documents before `end`, which begin with each row and wherever `starts` is true."""
    if max_documents is None:
        max_documents = starts.numel()
    elif max_documents < 0:
        raise ValueError(f"packattn: max_documents must not be negative, got {max_documents}")
    starts[..., :1].fill_(True)
    numbers = torch.arange(max_documents + 1, device=starts.device)
    offsets = torch.searchsorted(starts.flatten().cumsum(0), numbers, right=True, out_int32=True)
    assert_async(offsets[-1] >= end, "packattn: there are more documents than max_documents")
    return offsets.clamp_(max=end)


def _check_offsets(cu_seqlens: Tensor) -> None:
    _check("cu_seqlens", cu_seqlens, (1,))
    if cu_seqlens.shape[0] == 0:
        raise ValueError("packattn: cu_seqlens must hold at least its leading 0")


def _check(name: str, tensor: Tensor, dims: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in INDEX_DTYPES:
        raise TypeError(
            f"packattn: {name} must be an int32 or int64 tensor, got {getattr(tensor, 'dtype', type(tensor))}"
        )
    if tensor.dim() not in dims:
        allowed = " or ".join(f"{dim}-D" for dim in dims)
        raise ValueError(f"packattn: {name} must be {allowed}, got shape {tuple(tensor.shape)}")
