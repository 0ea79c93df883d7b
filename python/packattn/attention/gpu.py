"""What each GPU kernel in `table.py` declines, and how it is launched. Importing this needs Triton."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from packattn import _C
from packattn.attention.arguments import Arguments, Gradients, Upstream, strides
from packattn.attention.checks import Signature
from packattn.core import machine
from packattn.core.replay import as_step, dense, dense_copy, empty, replayed, step
from packattn.triton_kernels.compat import is_tested_triton
from packattn.triton_kernels.portable import launch as portable
from packattn.triton_kernels.variant import Variant, variant_for

HOPPER = 90

Forward = Callable[[Arguments, Tensor, Tensor], None]
Backward = Callable[[Arguments, Upstream, Gradients], None]


def _variant(signature: Signature, tf32: bool = False) -> Variant:
    return variant_for(signature, machine.architecture(signature.device), tf32)


def _why_not_aligned(variant: Variant) -> str:
    return "a head size is not a multiple of 8" if variant.alignment == 1 else ""


def _why_not_tuned(variant: Variant) -> str:
    return _why_not_aligned(variant) or ("a head size is over 256" if variant.block > 256 else "")


def why_not_mma_forward(signature: Signature) -> str:
    variant = _variant(signature)
    return _why_not_aligned(variant) or machine.why_not_cuda(variant.architecture)


def why_not_wgmma_forward(signature: Signature) -> str:
    return why_not_mma_forward(signature) if _variant(signature).architecture == HOPPER else "the GPU is not Hopper"


def why_not_gluon_backward(signature: Signature) -> str:
    variant = _variant(signature)
    if variant.architecture != HOPPER:
        return "the GPU is not Hopper"
    if reason := why_not_mma_backward(signature):
        return reason
    from packattn.triton_kernels.hopper.config import scratch_fits

    return _why_not_tuned(variant) or ("" if scratch_fits(variant) else "its scratch would outweigh heads this small")


def why_not_mma_backward(signature: Signature) -> str:
    variant = _variant(signature)
    if variant.architecture < 80:
        return "the GPU is older than Ampere"
    return _why_not_aligned(variant) if is_tested_triton() else f"Gluon is untested on Triton {triton.__version__}"


def _load_cuda_forward(architecture: int, signature: Signature) -> Forward:
    def launch(arguments: Arguments, variant: Variant, out: Tensor, lse: Tensor) -> None:
        step(_C.cuda_forward, architecture, arguments, out, lse, variant.branches, empty(lse, 1))
        if variant.holes:
            portable.forward(arguments, variant, out, lse, only_irregular=True)

    return _load(_forward, launch, signature)


load_wgmma_forward = functools.partial(_load_cuda_forward, HOPPER)
load_mma_forward = functools.partial(_load_cuda_forward, 80)


def load_portable_forward(signature: Signature) -> Forward:
    return _load(_forward, portable.forward, signature)


def load_gluon_backward(signature: Signature) -> Backward:
    from packattn.triton_kernels.hopper import launch as hopper

    return _load(_backward, hopper.backward, signature)


def load_mma_backward(signature: Signature) -> Backward:
    from packattn.triton_kernels.ampere import launch as ampere

    return _load(_backward, ampere.backward, signature)


def load_portable_backward(signature: Signature) -> Backward:
    return _load(_backward, portable.backward, signature)


def _load(run: Callable[..., None], launch: Callable[..., None], signature: Signature) -> Callable[..., None]:
    """Bind `_forward` or `_backward` to a kernel. For float32, each call looks at whether torch allows tf32."""
    if signature.dtype != torch.float32:
        return functools.partial(run, launch, _variant(signature))
    exact, rounded = (replayed(functools.partial(run, launch, _variant(signature, tf32))) for tf32 in (False, True))
    return as_step(
        lambda *tensors: (rounded if torch.backends.cuda.matmul.fp32_precision == "tf32" else exact)(*tensors)
    )


def _forward(launch: Any, variant: Variant, arguments: Arguments, out: Tensor, lse: Tensor) -> None:
    if out.numel() and arguments.key.numel():
        launch(_with_readable_inputs(arguments, variant), variant, out, lse)
    else:
        step(_forward_without_pairs, arguments.sinks, out, lse)


def _forward_without_pairs(sinks: Tensor | None, out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.fill_(-torch.inf) if sinks is None else lse.copy_(sinks[:, None])


def _backward(launch: Any, variant: Variant, arguments: Arguments, upstream: Upstream, gradients: Gradients) -> None:
    grad_out, grad_lse, out, lse = upstream
    if not (out.numel() and arguments.key.numel()):
        step(_backward_without_pairs, grad_lse, gradients)
        return
    upstream = Upstream(
        grad_out=readable(grad_out, variant.alignment),
        grad_lse=None if grad_lse is None else dense(grad_lse),
        out=readable(dense(out), variant.alignment),
        lse=dense(lse),
    )
    launch(_with_readable_inputs(arguments, variant), variant, upstream, gradients)


def _backward_without_pairs(grad_lse: Tensor | None, gradients: Gradients) -> None:
    for gradient in gradients:
        gradient.zero_()
    if grad_lse is not None:
        gradients.delta.sub_(grad_lse)


def _with_readable_inputs(arguments: Arguments, variant: Variant) -> Arguments:
    return arguments._replace(
        query=readable(arguments.query, variant.alignment),
        key=readable(arguments.key, variant.alignment),
        value=readable(arguments.value, variant.alignment),
    )


def readable(tensor: Tensor, alignment: int) -> Tensor:
    """The tensor, or a copy if the kernels cannot read it where it lies."""
    return tensor if _is_readable(tensor, alignment) else dense_copy(tensor)


def _is_readable(tensor: Tensor, alignment: int) -> bool:
    batch, token, head = strides(tensor)
    aligned = not tensor.data_ptr() % 16 and not (batch | token | head) % alignment and tensor.stride()[-1] == 1
    # A tensor map counts batch rows in token strides, up to 2^30 of them, and needs a token stride under 2^34 bytes.
    mapped = token < 2**33 and (not batch or (token and not batch % token and len(tensor) * (batch // token) <= 2**29))
    return bool(aligned and mapped)
