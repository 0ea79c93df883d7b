"""The contenders. Each does its setup for a case and returns a differentiable function of packed q, k and v."""

import importlib
import itertools
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

import packattn
from checking import Inputs, plain_attention
from ratios import OURS
from workloads import Case, Shape

Attend = Callable[..., Tensor]

FLEX_BLOCK = 128
# A method that scores this many times the pairs inside the documents cannot win, unless the case is small anyway.
PADDED_WASTE = 40
MASK_WASTE = 8
SMALL_PAIRS = 2048**2
# Limits on memory: elements of a padded q, and of the masks or scores that are held at once.
MAX_PADDED = 2**30
MAX_SCORES = 2**28


class Skip(Exception):
    """The contender cannot run this case, or has no hope on it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Skip(reason)


def refuse(shape: Shape, *options: str) -> None:
    for option in options:
        require(not getattr(shape, option), f"has no {option}")


def require_tensor_cores(shape: Shape) -> None:
    require(shape.device == "cuda", "needs a GPU")
    require(shape.dtype != "float32", "has no float32")


def import_peer(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Skip(f"needs {package} (no module {error.name})") from error


def ours(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    offsets, parents = (part.to(shape.device) for part in case.tree) if shape.prefixes else (case.offsets, None)
    offsets = offsets.to(shape.device)
    causal, window, softcap, dropout = shape.causal, shape.window_size, shape.softcap, shape.dropout
    return lambda q, k, v, sinks=None: packattn.varlen_attention(
        q, k, v, offsets, None, causal, None, window, softcap, sinks, parents, dropout
    )


def flash_arguments(case: Case) -> dict[str, Any]:
    offsets, longest = case.offsets.to(case.shape.device), max(case.lengths)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}


def flash_2(case: Case, inputs: Inputs) -> Attend:
    """The op under torch's `varlen_attn`, which has dropout too and costs the host less."""
    shape = case.shape
    require_tensor_cores(shape)
    refuse(shape, "softcap", "sinks", "prefixes")
    require(shape.value_size == shape.head_size, "needs equal key and value sizes")
    arguments = (*flash_arguments(case).values(), shape.dropout, shape.causal, False)
    left, right = shape.window_size
    forward = partial(torch.ops.aten._flash_attention_forward.default, window_size_left=left, window_size_right=right)
    return lambda q, k, v: forward(q, k, v, *arguments)[0]


def flash_3(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    require_tensor_cores(shape)
    function = import_peer("flash_attn_interface", "flash-attn-3").flash_attn_varlen_func
    refuse(shape, "sinks", "dropout", "prefixes")
    options = {"causal": shape.causal, "window_size": shape.window_size, "softcap": shape.softcap}
    return partial(function, **flash_arguments(case), **options)


def flash_4(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    require_tensor_cores(shape)
    function = import_peer("flash_attn.cute", "flash-attn-4").flash_attn_varlen_func
    refuse(shape, "dropout", "prefixes")
    window = (None, None) if shape.window is None else shape.window_size
    options = flash_arguments(case) | {"causal": shape.causal, "window_size": window, "softcap": shape.softcap}
    return lambda q, k, v, sinks=None: function(q, k, v, learnable_sink=sinks, **options)[0]


def cudnn(case: Case, inputs: Inputs) -> Attend:
    require_tensor_cores(case.shape)
    module = import_peer("cudnn_ragged", "nvidia-cudnn-frontend")
    refuse(case.shape, "softcap", "sinks", "prefixes")
    return partial(module.Attention.apply, module.build_graphs(case, inputs.leaves))


def flex_block_mask(case: Case) -> BlockMask:
    """Classify the blocks from their corner rows, where `create_block_mask` would evaluate every pair."""
    tokens = case.shape.tokens
    first, last, until = (ends.to(case.shape.device) for ends in (*case.intervals, case.until))
    # The rows that complete the last block see nothing.
    lows = pad(first, (0, -tokens % FLEX_BLOCK), value=tokens).view(-1, FLEX_BLOCK)
    highs = pad(last, (0, -tokens % FLEX_BLOCK)).view(-1, FLEX_BLOCK)
    begins = torch.arange(0, tokens, FLEX_BLOCK, device=first.device)
    touched = (lows.amin(1, True) < begins + FLEX_BLOCK) & (begins < highs.amax(1, True))
    full = (lows.amax(1, True) <= begins) & (begins + FLEX_BLOCK <= highs.amin(1, True))
    cuts = pad(until, (0, -tokens % FLEX_BLOCK)).view(-1, FLEX_BLOCK)
    touched &= begins[:, None] < cuts.amax(1)
    full &= begins[:, None] + FLEX_BLOCK <= cuts.amin(1)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks.int()[None, None]
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    # The masks close over [T] tensors alone, so one compilation serves every packing of a shape.
    def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= query)

    def two_sided(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key < last[query])

    def branched(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return causal(batch, head, query, key) & (query < until[key])

    mask = branched if case.shape.prefixes else causal if case.shape.causal else two_sided
    return BlockMask.from_kv_blocks(*listed(touched & ~full), *listed(full), FLEX_BLOCK, mask, (tokens, tokens))


@cache
def compiled_flex(shape: Shape) -> Attend:
    cap = shape.softcap

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def attend(mask: BlockMask, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        q, k, v = (tensor[None].transpose(1, 2) for tensor in (q, k, v))
        wanted = AuxRequest(lse=sinks is not None)
        aux: Any
        out, aux = flex_attention(q, k, v, capped if cap else None, mask, enable_gqa=True, return_aux=wanted)
        if sinks is not None:
            out = (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(out.dtype)
        return out.squeeze(0).transpose(0, 1)

    # Shapes would otherwise share one small limit on recompilations.
    torch.compiler.reset()
    return torch.compile(attend, fullgraph=True, dynamic=False)


def flex(case: Case, inputs: Inputs) -> Attend:
    require(case.shape.device == "cuda", "has no backward on the CPU")
    refuse(case.shape, "dropout")
    mask = flex_block_mask(case)
    return lambda *tensors: compiled_flex(case.shape)(mask, *tensors)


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
    flash_fits = bias is None and shape.dtype != "float32" and shape.value_size == shape.head_size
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


PEERS: dict[str, Callable[[Case, Inputs], Attend]] = {
    "flash-2": flash_2,
    "flash-3": flash_3,
    "flash-4": flash_4,
    "cudnn": cudnn,
    "flex": flex,
    "sdpa-loop": sdpa_loop,
    "sdpa-padded": sdpa_padded,
    "sdpa-mask": sdpa_mask,
    "eager-loop": eager_loop,
}
CONTENDERS = {OURS: ours, **PEERS}
