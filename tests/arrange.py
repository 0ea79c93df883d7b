"""Ways to lay out, cut and repeat a case's tensors."""

import torch

from oracle import Result

INPUTS = ("query", "key", "value", "grad_out")


def among_nan(tensor, shape, view):
    """The same values, as a view of a buffer of this shape that is NaN everywhere else."""
    return view(tensor.new_full(shape, torch.nan)).copy_(tensor)


# For a tensor of t tokens, h heads and size d: the buffer's shape, and the view of it.
LAYOUTS = {
    "contiguous": lambda t, h, d: ((t + 2, h, d), lambda buffer: buffer[1:-1]),
    "fused_qkv": lambda t, h, d: ((t, 3, h, d), lambda buffer: buffer[:, 1]),
    "fused_by_head": lambda t, h, d: ((t, h, 3, d), lambda buffer: buffer[:, :, 1]),
    "head_major": lambda t, h, d: ((h, t + 1, d), lambda buffer: buffer.transpose(0, 1)[:t]),
    "one_wider": lambda t, h, d: ((t, h, d + 1), lambda buffer: buffer[..., :d]),
    "sixteen_wider": lambda t, h, d: ((t, h, d + 16), lambda buffer: buffer[..., 8:-8]),
    "offset_one": lambda t, h, d: ((t * h * d + 1,), lambda buffer: buffer[1:].view(t, h, d)),
    "last_stride_two": lambda t, h, d: ((t, h, 2 * d), lambda buffer: buffer[..., ::2]),
    "size_major": lambda t, h, d: ((d, h, t), lambda buffer: buffer.permute(2, 1, 0)),
}


def lay_out(case, **layouts):
    tensors = {name: getattr(case, name) for name in layouts}
    return case.but(**{name: among_nan(old, *LAYOUTS[layouts[name]](*old.shape)) for name, old in tensors.items()})


def take(case, start, stop):
    """Documents `start` to `stop`, as a pack of their own in fresh memory."""
    query_offsets = case.cu_seqlens[start : stop + 1]
    key_offsets = query_offsets if case.cu_seqlens_k is None else case.cu_seqlens_k[start : stop + 1]
    queries, keys = spans(case, start, stop)
    return case.but(
        **{name: getattr(case, name)[queries].clone() for name in ("query", "grad_out")},
        **{name: getattr(case, name)[keys].clone() for name in ("key", "value")},
        grad_lse=None if case.grad_lse is None else case.grad_lse[:, queries].clone(),
        cu_seqlens=query_offsets - query_offsets[0],
        cu_seqlens_k=None if case.cu_seqlens_k is None else key_offsets - key_offsets[0],
    )


def spans(case, start, stop):
    key_offsets = case.cu_seqlens if case.cu_seqlens_k is None else case.cu_seqlens_k
    return tuple(slice(int(offsets[start]), int(offsets[stop])) for offsets in (case.cu_seqlens, key_offsets))


def part(result, queries, keys):
    """Some tokens of a result. The sinks' gradient belongs to no token."""
    out, lse, grad_query, grad_key, grad_value, _ = result
    return Result(out[queries], lse[:, queries], grad_query[queries], grad_key[keys], grad_value[keys])


def repeat(case, times):
    """A self-attention pack, many times over."""
    lengths = case.cu_seqlens.diff().repeat(times)
    return case.but(
        **{name: getattr(case, name).repeat(times, 1, 1) for name in INPUTS},
        grad_lse=None if case.grad_lse is None else case.grad_lse.repeat(1, times),
        cu_seqlens=torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)]),
    )


def assert_repeats(result, once):
    """Documents are isolated, so a repeated pack gives the values of one copy again and again."""
    for name, whole, piece in zip(Result._fields[:5], result, once, strict=False):
        whole, piece = (whole.T, piece.T) if name == "lse" else (whole, piece)
        copies = whole.unflatten(0, (-1, len(piece)))
        assert torch.equal(copies, piece.expand_as(copies)), name
