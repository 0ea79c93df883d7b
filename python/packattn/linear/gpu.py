"""Launches the Triton kernels, in triton_kernels/linear. Importing this needs Triton."""

import functools
from collections.abc import Callable

from torch import Tensor

from packattn.attention.gpu import readable
from packattn.core import machine
from packattn.core.replay import dense_copy
from packattn.linear.arguments import Convolution, ConvolutionGradients, Recurrence, RecurrenceGradients, States
from packattn.linear.checks import ConvolutionSignature, RecurrenceSignature
from packattn.triton_kernels.linear import convolution, launch
from packattn.triton_kernels.linear.variant import FAR_STRIDE, Variant


def load_convolution(signature: ConvolutionSignature) -> Callable[..., None]:
    vector = 16 // signature.dtype.itemsize
    alignment = 1 if signature.channels % vector else vector
    variant = convolution.Variant(
        signature.channels, signature.width, signature.dilation, alignment=alignment, **signature.options._asdict()
    )
    return functools.partial(_convolve, variant)


def load_recurrence(signature: RecurrenceSignature) -> Callable[..., None]:
    """The portable kernels take unit copies of the queries and keys, so calls with the norm and without share them."""
    plain = _variant(signature._replace(options=signature.options._replace(normalize=False)))
    return functools.partial(_recur, _variant(signature) if plain.tuned else plain)


@functools.cache
def _variant(signature: RecurrenceSignature) -> Variant:
    device, dtype, heads, key_heads, key_size, value_size, options = signature
    return Variant(machine.architecture(device), dtype, heads, key_heads, key_size, value_size, **options._asdict())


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


def _near(tensor: Tensor, variant: Variant) -> Tensor:
    """The tensor, or a copy if the kernels cannot read it where it lies, or its tokens lie too far apart."""
    return readable(tensor, variant.alignment) if tensor.stride(1) < FAR_STRIDE else dense_copy(tensor)


def _recur(
    variant: Variant, arguments: Recurrence, out: Tensor, gradients: RecurrenceGradients | None, states: States | None
) -> None:
    arguments = arguments._replace(
        query=_near(arguments.query, variant),
        key=_near(arguments.key, variant),
        value=_near(arguments.value, variant),
        log_decay=_dense(arguments.log_decay),
        beta=None if arguments.beta is None else _dense(arguments.beta),
    )
    states = states and states._replace(initial=_dense(states.initial))
    if gradients is None:
        launch.forward(arguments, variant, out, states)
    else:
        launch.backward(arguments, variant, _near(out, variant), gradients, states)
