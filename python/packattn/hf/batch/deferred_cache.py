"""The cache that a hybrid returns by default, from a call that has run on packattn's operators and not filled it.

Only the model's own code can fill it, and few scripts use it. So it is filled when it is first used, by running the
backbone again. Unless that gives the results that it gave at first, the cache raises.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from packattn.hf.batch.documents import latest
from packattn.hf.batch.marks import CACHES, given_cache
from packattn.hf.rounding import relative_errors, tolerance

ASK = "Pass use_cache=True to the call that should fill it"


class Debt(NamedTuple):
    """What it takes to run a backbone's call again."""

    model: Any
    inputs: dict[str, Any]
    real: Tensor | None
    last: Tensor
    """What the call gave for each row's last real token."""
    has_gradients: bool
    device: str
    autocast: torch.dtype | None
    is_sharded: bool


class DeferredCache(DynamicCache):
    """It becomes the model's own cache when anything looks at its layers."""

    debt: Debt | None = None

    @property
    def layers(self) -> Any:
        return self.own_layers if self.debt is None else settled(self).layers

    @layers.setter
    def layers(self, layers: Any) -> None:
        self.own_layers = layers

    def __repr__(self) -> str:
        return super().__repr__() if self.debt is None else "DeferredCache()"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self.debt is None else settled(self).__reduce_ex__(protocol)


def settled(cache: Any) -> Any:
    if isinstance(cache, DeferredCache) and cache.debt is not None:
        filled = _pay(cache.debt)
        cache.__class__, cache.__dict__ = type(filled), vars(filled)
    return cache


def with_deferred_cache(output: Any, model: Any, inputs: dict[str, Any], real: Tensor | None, is_sharded: bool) -> Any:
    """A backbone's named outputs for these inputs, with the cache that it would have returned."""
    names = [name for name in CACHES if name in getattr(type(output), "__dataclass_fields__", ())]
    if len(names) == 0:
        return output
    cache, device = DeferredCache(), output[0].device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    last = _at_last_token(output[0], real)
    cache.debt = Debt(model, inputs, real, last, torch.is_grad_enabled(), device, autocast, is_sharded)
    return type(output)(**{**output, names[0]: cache})


def _at_last_token(hidden: Tensor, real: Tensor | None) -> Tensor:
    if real is None or hidden.shape[:2] != real.shape:
        return hidden.detach()[:, -1].clone()
    last = latest(real)[:, -1].to(hidden.device)
    return hidden.detach()[torch.arange(len(last), device=last.device), last] * (last >= 0)[:, None]


def _pay(debt: Debt) -> Any:
    if debt.is_sharded:
        raise ValueError(f"packattn: this cache was not filled, and one rank cannot run its batch again alone. {ASK}")
    with torch.set_grad_enabled(debt.has_gradients), torch.autocast(debt.device, debt.autocast, bool(debt.autocast)):
        debt.model.packattn_state.cache_is_read = True
        output = debt.model.forward(**debt.inputs | {"use_cache": True, "return_dict": True})
        limit = tolerance(output[0].dtype, debt.device)
    if relative_errors(_at_last_token(output[0], debt.real), debt.last).max() > limit:
        raise ValueError(
            f"packattn: this cache was not filled, and its model or batch has changed since, or draws noise. {ASK}"
        )
    return given_cache(output)
