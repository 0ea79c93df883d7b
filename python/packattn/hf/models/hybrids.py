"""The convolutions and recurrences of hybrid models, on packattn's operators.

Their layers look a few functions up in their modelling module, and hand them `seq_idx`. So those names are wrapped, and
a packed call's `seq_idx` is a `Route`. With any other `seq_idx` the original runs, whichever package provides it.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from packattn.compat.dynamo import mark_dynamic
from packattn.core.placeholder import Placeholder
from packattn.distributed import linear as split
from packattn.linear.api import Paths, convolve, plan_paths, recur
from packattn.plan import Plan

OWN_KERNELS = "Load the model with use_kernels=False and without a patch of those layers, or pad the batch"


class Route(Placeholder):
    """What a packed call hands its layers as `seq_idx`. It counts the layers that have followed it."""

    refusal = f"packattn: a layer has given the documents to a kernel that is not packattn's. {OWN_KERNELS}"

    def __init__(self, plan: Plan, group: Any = None) -> None:
        """With a `group`, the plan is that of all its ranks' tokens."""
        self.paths, self.group, self.convolutions, self.recurrences = plan_paths(plan), group, 0, 0

    def convolve(self, *args: Any) -> Tensor:
        return convolve(*args) if self.group is None else split.convolve(self.group, *args)

    def recur(self, *args: Any, **kwargs: Any) -> Tensor:
        return recur(*args, **kwargs) if self.group is None else split.recur(self.group, *args, **kwargs)

    def on(self, device: torch.device) -> Paths:
        """The paths, for a model that is spread over several devices too."""
        queries, keys, slots, cuts = self.paths.plan
        if keys.device == device:
            return self.paths
        return plan_paths(Plan(queries.to(device), keys.to(device), slots.to(device), cuts))

    def mark_dynamic(self) -> None:
        """If the paths go into a graph, let it take any others."""
        (queries, keys, slots, _), links, runs_before, runs = self.paths
        for tensor, dim in ((queries, 1), (keys, 1), (slots, 0), (links, 2), (runs_before, 0), (runs, 0)):
            mark_dynamic(tensor, dim)

    def check_followed(self, model: Any) -> None:
        """After a forward: a layer that has not called packattn has mixed the documents."""
        convolutions, recurrences = model.packattn_mixers
        if self.convolutions < convolutions or self.recurrences < recurrences:
            raise ValueError(
                f"packattn: some layers of {type(model).__name__} did not call packattn's convolution or linear "
                f"attention, so they would mix packed documents. {OWN_KERNELS}"
            )


def _convolve(
    route: Route,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """`[B, C, T]`, which the layers have transposed from `[B, T, C]`."""
    route.convolutions += 1
    fused = "silu" if activation in ("silu", "swish") else None
    # The op takes float32 weights beside narrower tokens.
    narrower = weight.dtype == torch.float32 and hidden_states.dtype != torch.float64
    x = hidden_states.mT if narrower else hidden_states.mT.to(weight.dtype)
    out = route.convolve(x, weight, route.on(weight.device), bias, fused, dilation)
    return (out if fused or activation is None else ACT2FN[activation](out)).to(hidden_states.dtype).mT


def _delta_rule(
    route: Route,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule, and KDA, whose decay `g` is by channel. There is no cache to take a last state."""
    route.recurrences += 1
    dtype, wide = value.dtype, torch.promote_types(value.dtype, torch.float32)
    g, beta = (gate if gate.dtype == dtype else gate.to(wide) for gate in (g, beta))
    paths = route.on(value.device)
    out = route.recur(query.to(dtype), key.to(dtype), value, g, paths, beta, normalize=use_qk_l2norm_in_kernel)
    return out.to(dtype), None


def _mamba2(
    route: Route,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    """`C` is the query and `B` the key. The step `dt` scales both the value and the decay."""
    route.recurrences += 1
    dtype, wide = hidden_states.dtype, torch.promote_types(hidden_states.dtype, torch.float32)
    step = dt.to(wide) if dt_bias is None else dt.to(wide) + dt_bias
    step = (softplus(step) if dt_softplus else step).clamp(*dt_limit)
    value, paths = (hidden_states * step[..., None]).to(dtype), route.on(hidden_states.device)
    out = route.recur(C.to(dtype), B.to(dtype), value, A * step, paths, scale=1.0).to(wide)
    return out if D is None else out + D[:, None] * hidden_states


def _unfused(route: Route, *args: Any, **kwargs: Any) -> None:
    """In training a Mamba-2 layer first tries one fused function, and takes the separate ones if that gives None."""


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _unfused,
}


def install(model: Any, module: ModuleType) -> None:
    """Wrap those names of a modelling module, once. The objects are left alone, since `kernels` holds them too."""
    layers = list(model.modules())
    convolutions = sum(isinstance(layer, torch.nn.Conv1d) for layer in layers)
    model.packattn_mixers = convolutions, sum(hasattr(layer, "A_log") for layer in layers)
    for name, replacement in REPLACEMENTS.items():
        original = vars(module).get(name)
        if original is not None and not hasattr(original, "packattn_reroutes"):
            setattr(module, name, _rerouted(original, replacement))


def _rerouted(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        route = kwargs.get("seq_idx")
        return replacement(route, *args, **kwargs) if isinstance(route, Route) else original(*args, **kwargs)

    function.packattn_reroutes = True  # type: ignore[attr-defined]
    return function
