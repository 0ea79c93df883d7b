"""The contenders. Each does its setup for a case and returns a differentiable function of packed q, k and v."""

from collections.abc import Callable
from functools import partial

import packattn
from cases.workloads import Case, Shape
from packattn.attention import table
from packattn.attention.arguments import Options
from packattn.attention.checks import Signature
from peers import flash, flex
from peers.common import Attend, Skip, described
from peers.sdpa import eager_loop, sdpa_loop, sdpa_mask, sdpa_padded
from reporting.ratios import OURS
from runner.checking import Inputs

__all__ = ["CONTENDERS", "PEERS", "Attend", "Skip", "our_kernels", "ours", "sdpa_loop"]


def our_kernels(shape: Shape, inputs: Inputs) -> str:
    """The rows of packattn's tables that serve the shape."""
    options = Options(softcap=shape.softcap > 0, sinks=shape.sinks, dropout=shape.dropout > 0, branches=shape.prefixes)
    sizes = shape.heads, shape.key_heads, shape.head_size, shape.value_size
    signature = Signature(inputs.grad.device, shape.torch_dtype, *sizes, options)
    names = f"{table.choose_forward(signature).name} forward and {table.choose_backward(signature).name} backward"
    if shape.mma_sync and "wgmma" in names:
        raise RuntimeError(f"packattn was not held to mma.sync: it ran {names}")
    return names


def ours(case: Case, inputs: Inputs) -> Attend:
    shape = case.shape
    offsets, parents = (part.to(shape.device) for part in case.tree) if shape.prefixes else (case.offsets, None)
    offsets = offsets.to(shape.device)
    causal, window, softcap, dropout = shape.causal, shape.window_size, shape.softcap, shape.dropout
    return described(
        lambda q, k, v, sinks=None: packattn.varlen_attention(
            q, k, v, offsets, None, causal, None, window, softcap, sinks, parents, dropout
        ),
        partial(our_kernels, shape, inputs),
    )


PEERS: dict[str, Callable[[Case, Inputs], Attend]] = {
    "flash-2": flash.flash_2,
    "flash-attn": flash.flash_attn,
    "flash-3": flash.flash_3,
    "flash-4": flash.flash_4,
    "varlen-attn": flash.varlen_attn,
    "cudnn": flash.cudnn,
    "flex": flex.with_defaults,
    "flex-autotune": flex.autotuned,
    **{f"flex-{block}": partial(flex.tuned, block) for block in flex.CANDIDATES},
    "flex-flash": flex.on_flash_4,
    "sdpa-loop": sdpa_loop,
    "sdpa-padded": sdpa_padded,
    "sdpa-mask": sdpa_mask,
    "eager-loop": eager_loop,
}
CONTENDERS = {OURS: ours, **PEERS}
