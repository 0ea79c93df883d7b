"""`varlen_attention`, as an op and as a function, and the two steps that it is made of."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from packattn import autograd, checks, ops, shortcut
from packattn.plan import Cuts, Plan


def plan_intervals(first: Tensor, last: Tensor, until: Tensor | None, key_tokens: int) -> Plan:
    """Plan the mask in which query `i` sees key `j` when `first[i] <= j < last[i]` and `i < until[j]`.

    `first` and `last` are `[B, Tq]`, and `until` is `[B, Tk]`. Without `until`, the intervals of a document must not
    be empty, and neither of their ends may fall from one query to the next.
    """
    queries, keys, slots = torch.ops.packattn.plan_intervals.default(first, last, until, key_tokens)
    return Plan(queries, keys, slots, "" if until is None else "holes")


def plan_tree(cu_seqlens: Tensor, parents: Tensor, tokens: int, window: int, device: torch.device) -> Plan:
    """Plan one row of prefix trees. A token sees itself and `window` tokens up its path, or all if that is -1."""
    queries, keys, slots = torch.ops.packattn.plan_tree.default(cu_seqlens, parents, tokens, window, device)
    return Plan(queries, keys, slots, "branches")


def plan_pack(
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None,
    parents: Tensor | None,
    tokens: tuple[int, int],
    causal: bool,
    window: Sequence[int],
    device: torch.device,
    make_plan: Callable[..., Any] = torch.ops.packattn.plan.default,
) -> tuple[Tensor, Tensor, Tensor, Cuts]:
    """The parts of the plan for `varlen_attention`'s arguments, and so many query and key tokens."""
    if parents is None:
        window = (window[0], 0) if causal else window
        queries, keys, slots = make_plan(cu_seqlens, cu_seqlens_k, *tokens, window, device)
        return queries, keys, slots, ""
    checks.check_tree_options(tokens, cu_seqlens_k, causal)
    return plan_tree(cu_seqlens, parents, tokens[0], window[0], device)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Attend over `[B, T, H, D]` tensors under a plan, and return `[B, Tq, H, Dv]` with its `[B, H, Tq]` lse."""
    query, key, value, seed = prepare(query, key, value, sinks, dropout_p)
    inputs: Sequence[Any] = query, key, value, sinks, seed, *plan, scale, softcap, dropout_p
    if is_dtensor(query) or is_dtensor(key) or is_dtensor(value) or is_dtensor(sinks):
        # DTensor is slow to import, and some builds of torch lack it.
        from packattn import sharding

        inputs = sharding.place(*inputs)
    return torch.ops.packattn.attend.default(*inputs)


def is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "device_mesh")


def _whole(indices: Any) -> Any:
    """Every rank plans the whole pack."""
    return indices.full_tensor() if is_dtensor(indices) else indices


def prepare(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, dropout_p: float
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Apply autocast, and draw the dropout seed."""
    checks.check_no_tangents(query, key, value, sinks)
    device_type = "cpu" if query.is_cpu else query.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = (
            tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor
            for tensor in (query, key, value)
        )
    # Drawn outside the op: the compiler would merge two equal calls that each drew their own.
    return query, key, value, torch.randint(2**63 - 1, (), device=query.device) if dropout_p > 0 else None


def _varlen_attention(
    keyset: torch.DispatchKeySet,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    parents: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    checks.check_packed(query, key, value, cu_seqlens)
    checks.check_window(window_size)
    if sinks is None and parents is None and dropout_p == 0 and autograd.is_plain_on_cpu(keyset):
        window = (window_size[0], 0) if causal else window_size
        if results := shortcut.forward(query, key, value, cu_seqlens, cu_seqlens_k, window, scale, softcap):
            return results
    tokens, device = (query.shape[0], key.shape[0]), query.device
    if not autograd.is_plain(keyset):
        plan = plan_pack(_whole(cu_seqlens), _whole(cu_seqlens_k), _whole(parents), tokens, causal, window_size, device)
        return attend(query, key, value, Plan(*plan), scale, softcap, sinks, dropout_p)
    plan = plan_pack(cu_seqlens, cu_seqlens_k, parents, tokens, causal, window_size, device, ops.plan_offsets)
    query, key, value, seed = prepare(query, key, value, sinks, dropout_p)
    return autograd.attend_plainly(keyset, (query, key, value, sinks, seed, *plan, scale, softcap, dropout_p), True)


ops.library.define(
    "varlen_attention(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens, Tensor? cu_seqlens_k=None, "
    "bool causal=True, float? scale=None, SymInt[] window_size=[-1, -1], float softcap=0.0, Tensor? sinks=None, "
    "Tensor? parents=None, float dropout_p=0.0) -> (Tensor out, Tensor lse)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ops.implement("varlen_attention", _varlen_attention, "CompositeImplicitAutograd", with_keyset=True)
# Inference mode skips autograd's key, where a composite comes apart. DTensor would get it whole, with plain offsets.
ops.implement("varlen_attention", _varlen_attention, "PythonTLSSnapshot", with_keyset=True)
# The compiler's cache on disk knows the op by name, and would hand a new packattn the inner ops of an old one.
_checksum = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
torch.compiler.config.cache_key_tag += f" packattn {_checksum:x}"


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    parents: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """Attention over documents packed end to end, each of which sees only itself.

    Args:
        query: `[Tq, H, D]`.
        key: `[Tk, Hkv, D]`, where `Hkv` divides `H`.
        value: `[Tk, Hkv, Dv]`.
        cu_seqlens: `[documents + 1]` int32 or int64 offsets from 0. Rows past the last offset get zeros.
        cu_seqlens_k: The keys' offsets, where they differ from the queries'.
        causal: Hide later keys. When lengths differ, the last query is aligned with the last key.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        window_size: How many keys a query sees to the left and right of its own. -1 is unlimited.
        softcap: If positive, scores become `softcap * tanh(score / softcap)`.
        sinks: `[H]` logits that join each softmax and have no value. Differentiable.
        parents: `[documents]` int32 or int64, for shared prefixes: the segment that each one continues, or -1. Trees
            lie in depth-first order. A token sees its ancestors, and a window counts along its own path.
        dropout_p: The chance that an attention weight is dropped. It follows `torch.manual_seed`.
        return_lse: Also return the `[H, Tq]` log of each softmax's denominator. Differentiable.

    Returns:
        A contiguous `[Tq, H, Dv]` tensor, or that and `lse`.

    Example:
        >>> q = k = v = torch.randn(8, 4, 64)
        >>> varlen_attention(q, k, v, torch.tensor([0, 3, 8])).shape  # documents of 3 and 5 tokens
        torch.Size([8, 4, 64])
    """
    out, lse = torch.ops.packattn.varlen_attention.default(
        query, key, value, cu_seqlens, cu_seqlens_k, causal, scale, window_size, softcap, sinks, parents, dropout_p
    )
    return (out, lse) if return_lse else out
