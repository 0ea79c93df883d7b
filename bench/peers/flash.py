"""The kernels that take packed input as it is: each FlashAttention, torch's `varlen_attn`, and cuDNN."""

import inspect
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import varlen

from cases.workloads import Case, Shape
from peers.common import Attend, described, import_peer, refuse, require, require_tensor_cores
from runner.checking import Inputs

MAX_FLASH_HEAD = 256


def flash_arguments(case: Case) -> dict[str, Any]:
    offsets, longest = case.offsets.to(case.shape.device), max(case.lengths)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}


def require_fused(shape: Shape, *lacks: str) -> None:
    require_tensor_cores(shape)
    refuse(shape, "prefixes", *lacks)
    require(shape.head_size <= MAX_FLASH_HEAD, f"has no head size over {MAX_FLASH_HEAD}")


def require_flash_2(shape: Shape, *lacks: str) -> None:
    require_fused(shape, "sinks", *lacks)
    require(shape.value_size == shape.head_size, "needs equal key and value sizes")


def flash_2(case: Case, inputs: Inputs) -> Attend:
    """torch's own copy, through the op that `varlen_attn` wraps. That has dropout too, and costs the host less."""
    shape = case.shape
    require_flash_2(shape, "softcap")
    arguments = (*flash_arguments(case).values(), shape.dropout, shape.causal, False)
    left, right = shape.window_size
    forward = partial(torch.ops.aten._flash_attention_forward.default, window_size_left=left, window_size_right=right)
    return lambda q, k, v: forward(q, k, v, *arguments)[0]


def flash_attn(case: Case, inputs: Inputs) -> Attend:
    """FlashAttention-2 as its authors ship it."""
    shape = case.shape
    require_flash_2(shape)
    function = import_peer("flash_attn.flash_attn_interface", "flash-attn").flash_attn_varlen_func
    options = {"causal": shape.causal, "window_size": shape.window_size, "softcap": shape.softcap}
    return partial(function, **flash_arguments(case), dropout_p=shape.dropout, **options)


def varlen_attn(case: Case, inputs: Inputs) -> Attend:
    """One tensor gives both sets of offsets. Without that, later releases of torch keep a causal call from cuDNN."""
    shape = case.shape
    require_flash_2(shape, "softcap", "dropout")
    options: dict[str, Any] = {"window_size": shape.window_size}
    # torch 2.11 takes grouped heads without being asked.
    if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
        options["enable_gqa"] = shape.heads != shape.key_heads
    arguments = tuple(flash_arguments(case).values())

    def attend(*tensors: Any) -> Any:
        return varlen.varlen_attn(*tensors, *arguments, **options)

    def backend() -> str:
        """torch tells its choice only to its log."""
        with mock.patch.object(varlen, "log") as log:
            attend(*inputs.leaves)
        return "; ".join(call.args[0].removeprefix("Using ").partition(" backend")[0] for call in log.info.mock_calls)

    return described(attend, backend)


def flash_3(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    require_fused(shape, "sinks", "dropout")
    function = import_peer("flash_attn_interface", "flash-attn-3").flash_attn_varlen_func
    options = {"causal": shape.causal, "window_size": shape.window_size, "softcap": shape.softcap}
    return partial(function, **flash_arguments(case), **options)


def flash_4(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    require_fused(shape, "dropout")
    function = import_peer("flash_attn.cute", "flash-attn-4").flash_attn_varlen_func
    window = (None, None) if shape.window is None else shape.window_size
    options = flash_arguments(case) | {"causal": shape.causal, "window_size": window, "softcap": shape.softcap}
    return lambda q, k, v, sinks=None: function(q, k, v, learnable_sink=sinks, **options)[0]


def cudnn(case: Case, inputs: Inputs) -> Attend:
    require_fused(case.shape, "softcap", "sinks")
    module = import_peer("peers.cudnn_ragged", "nvidia-cudnn-frontend")
    return partial(module.Attention.apply, module.build_graphs(case, inputs.leaves))
