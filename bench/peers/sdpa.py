"""The ways to run packed documents through SDPA, and plain attention for the options that it lacks."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cases.workloads import Case, Shape
from peers.common import Attend, refuse, require
from peers.flash import MAX_FLASH_HEAD
from runner.checking import Inputs, plain_attention

# A method that scores this many times the pairs inside the documents cannot win, unless the case is small anyway.
PADDED_WASTE = 40
MASK_WASTE = 8
SMALL_PAIRS = 2048**2
# Limits on memory: elements of a padded q, and of the masks or scores that are held at once.
MAX_PADDED = 2**30
MAX_SCORES = 2**28


def require_hope(case: Case, pairs: int, waste: int) -> None:
    needed = sum(length**2 for length in case.lengths)
    require(pairs <= max(waste * needed, SMALL_PAIRS), f"would score over {waste} times the pairs needed")


def require_room(scores: int) -> None:
    require(scores <= MAX_SCORES, "would hold too large a mask or score matrix")


def sdpa_backends(shape: Shape, sizes: int) -> Any:
    """Choose among SDPA's kernels for calls of `sizes` different lengths."""
    if shape.device == "cpu":
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
    # cuDNN is the fastest, but compiles for each length. The unfused kernel could take all of the GPU's memory.
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    return sdpa_kernel(backends[sizes > 1 :], set_priority=True)


def sdpa(shape: Shape, bias: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """SDPA over `[B, T, H, D]`. A bias holds the whole mask."""
    flash_fits = bias is None and shape.dtype != "float32" and shape.value_size == shape.head_size <= MAX_FLASH_HEAD
    if shape.device == "cuda" and not flash_fits and shape.key_heads != shape.heads:
        # The memory-efficient kernel has no grouped heads.
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, shape.heads // shape.key_heads, -1).flatten(2, 3) for x in (k, v))
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    causal = shape.causal and bias is None
    return scaled_dot_product_attention(q, k, v, bias, shape.dropout, causal, enable_gqa=True).transpose(1, 2)


def as_bias(shape: Shape, visible: Tensor) -> Tensor:
    """SDPA would convert a boolean mask in every call."""
    return torch.zeros_like(visible, dtype=shape.torch_dtype).masked_fill_(~visible, -torch.inf)


def document_spans(case: Case) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(case.offsets.tolist())]


def each_document(case: Case, functions: list[Attend], packed: tuple[Tensor, ...], *rest: Tensor) -> Tensor:
    """One split and one cat: slicing each document would make the backward quadratic."""
    if len(functions) == 1:
        return functions[0](*packed, *rest)
    documents = zip(functions, *(tensor.split(case.lengths, -3) for tensor in packed), strict=True)
    return torch.cat([function(*tensors, *rest) for function, *tensors in documents], -3)


def sdpa_loop(case: Case, inputs: Inputs) -> Attend:
    shape, sizes = case.shape, len(set(case.lengths))
    refuse(shape, "softcap", "sinks")
    functions: list[Attend] = []
    for span, length in zip(document_spans(case), case.lengths, strict=True):
        masked = shape.prefixes or (shape.window is not None and length > shape.window + 1)
        require_room(masked * length**2)
        functions.append(partial(sdpa, shape, as_bias(shape, case.visible(span, span)) if masked else None))

    def attend(*packed: Tensor) -> Tensor:
        with sdpa_backends(shape, sizes):
            return each_document(case, functions, tuple(tensor[None] for tensor in packed)).squeeze(0)

    return attend


def sdpa_padded(case: Case, inputs: Inputs) -> Attend:
    shape, documents, longest = case.shape, len(case.lengths), max(case.lengths)
    refuse(shape, "softcap", "sinks", "prefixes")
    require(documents > 1, "is the same as the loop on one document")
    require_hope(case, documents * longest**2, PADDED_WASTE)
    require(documents * longest * shape.heads * shape.head_size <= MAX_PADDED, "would hold too much padding")
    columns = torch.arange(longest, device=shape.device)
    real = columns < case.offsets.diff().to(shape.device)[:, None]
    rows = real.flatten().nonzero().squeeze(1)
    bias = None
    if shape.window is not None:
        require_room(documents * longest**2)
        span = document_spans(case)[case.lengths.index(longest)]
        # Padding sees its own position, so that no softmax is empty.
        bias = as_bias(shape, case.visible(span, span) & (real[:, None, None] | (columns == columns[:, None])))
    elif not shape.causal:
        bias = as_bias(shape, real[:, None, None])

    def attend(*packed: Tensor) -> Tensor:
        padded = [x.new_zeros(documents * longest, *x.shape[1:]).index_copy_(0, rows, x) for x in packed]
        with sdpa_backends(shape, 1):
            out = sdpa(shape, bias, *(tensor.unflatten(0, (documents, longest)) for tensor in padded))
        return out.flatten(0, 1).index_select(0, rows)

    return attend


def sdpa_mask(case: Case, inputs: Inputs) -> Attend:
    shape, everything = case.shape, slice(0, case.shape.tokens)
    refuse(shape, "softcap", "sinks")
    require(len(case.lengths) > 1, "is the loop with a needless mask on one document")
    require_hope(case, shape.tokens**2, MASK_WASTE)
    require_room(shape.tokens**2)
    bias = as_bias(shape, case.visible(everything, everything))

    def attend(*packed: Tensor) -> Tensor:
        with sdpa_backends(shape, 1):
            return sdpa(shape, bias, *(tensor[None] for tensor in packed)).squeeze(0)

    return attend


def eager_loop(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    require(shape.softcap or shape.sinks, "stands in for SDPA only under softcap and sinks")
    require_room(shape.heads * sum(length**2 for length in case.lengths))
    functions: list[Attend] = [
        partial(plain_attention, shape, case.visible(span, span)) for span in document_spans(case)
    ]
    return lambda q, k, v, *sinks: each_document(case, functions, (q, k, v), *sinks)
