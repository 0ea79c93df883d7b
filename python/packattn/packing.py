"""Converters among lengths, offsets, position ids and segment ids.

No result's shape depends on data and nothing waits for the device, so they compile whole and fit in a CUDA graph.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.checks import INDEX_DTYPES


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
    _, documents = _locate(cu_seqlens, tokens)
    return documents.masked_fill(documents == cu_seqlens.shape[0] - 1, -1)


def offsets_to_position_ids(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Each token's place in its document, or 0 past the last offset: `[0, 3, 5]` and 6 become `[0, 1, 2, 0, 1, 0]`."""
    indices, documents = _locate(cu_seqlens, tokens)
    return (indices - cu_seqlens[documents]).masked_fill(documents == cu_seqlens.shape[0] - 1, 0)


def position_ids_to_offsets(position_ids: Tensor, max_documents: int | None = None) -> Tensor:
    """Offsets for `[T]` or `[B, T]` positions. A document starts with each row, and wherever they do not rise by one.

    The result is `[max_documents + 1]` int32, filled out with empty documents. The default has room for one a token.
    """
    _check("position_ids", position_ids, (1, 2))
    return _offsets(_number_documents(position_ids, step=1), max_documents)


def segment_ids_to_offsets(segment_ids: Tensor, max_documents: int | None = None) -> Tensor:
    """Offsets for `[T]` or `[B, T]` ids. A document starts with each row, and wherever the id changes.

    Negative ids at the very end are padding, and lie past the last offset. The result is sized as for position ids.
    """
    _check("segment_ids", segment_ids, (1, 2))
    padding = (segment_ids >= 0).flatten().flip(0).cumsum(0).flip(0) == 0
    return _offsets(_number_documents(segment_ids, step=0).masked_fill(padding, -1), max_documents)


def _locate(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's index, and the last offset that it has reached."""
    _check_offsets(cu_seqlens)
    if tokens < 0:
        raise ValueError(f"packattn: tokens must not be negative, got {tokens}")
    valid = (cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1].long() <= tokens)
    torch._assert_async(valid, "packattn: cu_seqlens must start at 0, never fall, and end at or before tokens")
    indices = torch.arange(tokens, device=cu_seqlens.device)
    return indices, torch.searchsorted(cu_seqlens.long().contiguous(), indices, right=True) - 1


def _number_documents(ids: Tensor, step: int) -> Tensor:
    """Each token's document, over all rows, when ids rise by `step` within a document."""
    starts = (ids != ids.roll(1, -1) + step) | (torch.arange(ids.shape[-1], device=ids.device) == 0)
    return starts.flatten().cumsum(0) - 1


def _offsets(documents: Tensor, max_documents: int | None) -> Tensor:
    """Where each document begins, given each token's document, or -1 for the padding at the end."""
    if max_documents is None:
        max_documents = documents.shape[0]
    elif max_documents < 0:
        raise ValueError(f"packattn: max_documents must not be negative, got {max_documents}")
    else:
        torch._assert_async((documents < max_documents).all(), "packattn: there are more documents than max_documents")
    numbers = torch.arange(max_documents + 1, device=documents.device)
    return torch.searchsorted(documents.masked_fill(documents < 0, max_documents), numbers, out_int32=True)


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
