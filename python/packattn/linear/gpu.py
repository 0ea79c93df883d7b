"""Launches the Triton kernels, in triton_kernels/linear. Importing this needs Triton."""

import functools
from collections.abc import Callable

from torch import Tensor

from packattn.attention.gpu import readable
from packattn.linear.arguments import Convolution, ConvolutionGradients, Recurrence, RecurrenceGradients
from packattn.linear.checks import ConvolutionSignature, RecurrenceSignature
from packattn.triton_kernels.linear import convolution, launch
from packattn.triton_kernels.linear.variant import Variant


def load_convolution(signature: ConvolutionSignature) -> Callable[..., None]:
    vector = 16 // signature.dtype.itemsize
    alignment = 1 if signature.channels % vector else vector
    variant = convolution.Variant(
        signature.channels, signature.width, signature.dilation, alignment=alignment, **signature.options._asdict()
    )
    return functools.partial(_convolve, variant)


def load_recurrence(signature: RecurrenceSignature) -> Callable[..., None]:
    variant = Variant(
        element_bytes=signature.dtype.itemsize,
        heads=signature.heads,
        key_heads=signature.key_heads,
        key_size=signature.key_size,
        value_size=signature.value_size,
        **signature.options._asdict(),
    )
    return functools.partial(_recur, variant)


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous and on 16 bytes, so that where a tensor lies changes neither the compiled kernel nor its bits."""
    return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.new_empty(tensor.shape).copy_(tensor)


def _convolve(
    variant: convolution.Variant, arguments: Convolution, out: Tensor, gradients: ConvolutionGradients | None
) -> None:
    x, bias = readable(arguments.x[:, :, None], variant.alignment)[:, :, 0], arguments.bias
    arguments = arguments._replace(x=x, bias=None if bias is None else _dense(bias))
    if gradients is None:
        convolution.forward(arguments, variant, out)
    else:
        convolution.backward(arguments, variant, readable(out[:, :, None], variant.alignment)[:, :, 0], gradients)


def _recur(variant: Variant, arguments: Recurrence, out: Tensor, gradients: RecurrenceGradients | None) -> None:
    arguments = arguments._replace(
        query=readable(arguments.query, variant.alignment),
        key=readable(arguments.key, variant.alignment),
        value=readable(arguments.value, variant.alignment),
        log_decay=_dense(arguments.log_decay),
        beta=None if arguments.beta is None else _dense(arguments.beta),
    )
    if gradients is None:
        launch.forward(arguments, variant, out)
    else:
        launch.backward(arguments, variant, readable(out, variant.alignment), gradients)
