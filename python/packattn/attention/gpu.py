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
    if not is_tested_triton():
        return f"Gluon is untested on Triton {triton.__version__}"
    from packattn.triton_kernels.hopper.config import scratch_fits

    return _why_not_tuned(variant) or ("" if scratch_fits(variant) else "its scratch would outweigh heads this small")


def _load_cuda_forward(architecture: int, signature: Signature) -> Forward:
    def launch(arguments: Arguments, variant: Variant, out: Tensor, lse: Tensor) -> None:
        _C.cuda_forward(architecture, arguments, out, lse, variant.branches, lse.new_empty(1))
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


def load_portable_backward(signature: Signature) -> Backward:
    return _load(_backward, portable.backward, signature)


def _load(step: Callable[..., None], launch: Callable[..., None], signature: Signature) -> Callable[..., None]:
    """Bind `_forward` or `_backward` to a kernel. For float32, each call looks at whether torch allows tf32."""
    exact = functools.partial(step, launch, _variant(signature))
    if signature.dtype != torch.float32:
        return exact
    rounded = functools.partial(step, launch, _variant(signature, tf32=True))
    return lambda *tensors: (rounded if torch.backends.cuda.matmul.fp32_precision == "tf32" else exact)(*tensors)


def _forward(launch: Any, variant: Variant, arguments: Arguments, out: Tensor, lse: Tensor) -> None:
    if not (out.numel() and arguments.key.numel()):
        out.zero_()
        lse.fill_(-torch.inf) if arguments.sinks is None else lse.copy_(arguments.sinks[:, None])
        return
    with machine.on_gpu(out.get_device()):
        launch(_with_readable_inputs(arguments, variant), variant, out, lse)


def _backward(launch: Any, variant: Variant, arguments: Arguments, upstream: Upstream, gradients: Gradients) -> None:
    grad_out, grad_lse, out, lse = upstream
    if not (out.numel() and arguments.key.numel()):
        for gradient in gradients:
            gradient.zero_()
        if grad_lse is not None:
            gradients.delta.sub_(grad_lse)
        return
    if not _is_upstream_readable(upstream, variant.alignment):
        upstream = Upstream(
            grad_out=readable(grad_out, variant.alignment),
            grad_lse=None if grad_lse is None else grad_lse.contiguous(),
            out=readable(out.contiguous(), variant.alignment),
            lse=lse.contiguous(),
        )
    with machine.on_gpu(out.get_device()):
        launch(_with_readable_inputs(arguments, variant), variant, upstream, gradients)


def _with_readable_inputs(arguments: Arguments, variant: Variant) -> Arguments:
    if _are_readable(variant.alignment, arguments.query, arguments.key, arguments.value):
        return arguments
    return arguments._replace(
        query=readable(arguments.query, variant.alignment),
        key=readable(arguments.key, variant.alignment),
        value=readable(arguments.value, variant.alignment),
    )


def readable(tensor: Tensor, alignment: int) -> Tensor:
    """The tensor, or a copy if the kernels cannot read it where it lies."""
    return tensor if _are_readable(alignment, tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


@_C.Memo
def _are_readable(alignment: int, *tensors: Tensor) -> bool:
    return all(_is_readable(tensor, alignment) for tensor in tensors)


@_C.Memo
def _is_upstream_readable(upstream: Upstream, alignment: int) -> bool:
    dense = all(each is None or each.is_contiguous() for each in (upstream.grad_lse, upstream.out, upstream.lse))
    return dense and _is_readable(upstream.grad_out, alignment) and _is_readable(upstream.out, alignment)


def _is_readable(tensor: Tensor, alignment: int) -> bool:
    batch, token, head = strides(tensor)
    aligned = not tensor.data_ptr() % 16 and not (batch | token | head) % alignment and tensor.stride()[-1] == 1
    # A tensor map counts batch rows in token strides, up to 2^30 of them, and needs a token stride under 2^34 bytes.
    mapped = token < 2**33 and (not batch or (token and not batch % token and len(tensor) * (batch // token) <= 2**29))
    return bool(aligned and mapped)
