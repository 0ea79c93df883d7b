"""The records in which attention's arguments, results and gradients travel, and what each option must be."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packattn.core.checks import DTYPES, check_like, is_dtensor
from packattn.core.operator import autocast, is_autocast_on
from packattn.core.replay import dense, empty
from packattn.plan import Plan
from packattn.plan.verify import with_verified_plan

# The kernels hold `scale`, `softcap`, their inverses and their products with scores in float32.
SMALLEST_FACTOR, LARGEST_FACTOR = 1e-30, 1e30


class Arguments(NamedTuple):
    """The arguments of the op `attend`, whose schema is made from these fields. A new one comes last, with a default.

    Tensors are `[B, T, H, D]`, or `[T, H, D]` when there is one row.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    seed: Tensor | None
    """Dropout's, as one int64."""
    queries: Tensor
    """This field and the next three are the `Plan`."""
    keys: Tensor
    slots: Tensor
    cuts: str
    scale: float | None
    softcap: float
    dropout_p: float
    alibi_slopes: Tensor | None = None
    """Shaped like `lse`: a slope for each head and query."""

    @property
    def score_scale(self) -> float:
        """`scale`, or its default."""
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale


class Upstream(NamedTuple):
    """What the backward takes besides the arguments."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor


class Gradients(NamedTuple):
    """What a backward kernel writes."""

    query: Tensor
    key: Tensor
    value: Tensor
    delta: Tensor
    """Shaped like `lse`: each row's sum of `P * dP` (0 if it sees no key), less the gradient of its `lse`."""


# Where each tensor that has heads has them, counted from its last dimension.
HEADS = {"sinks": -1} | dict.fromkeys(["query", "key", "value", "alibi_slopes", *Upstream._fields], -2)


class Options(NamedTuple):
    """What a call asks of a kernel. Each kernel in `table.py` lists those that it has."""

    softcap: bool = False
    sinks: bool = False
    dropout: bool = False
    branches: bool = False
    holes: bool = False
    scale_not_positive: bool = False
    alibi: bool = False


def make_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Plan,
    *,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float,
    dropout_p: float,
    **later: Any,
) -> Arguments:
    """Fill the record, for `with_autocast_and_seed` to finish. `later` names any of the fields that have defaults."""
    return Arguments(query, key, value, sinks, None, *plan, scale, softcap, dropout_p, **later)


def with_autocast_and_seed(arguments: Arguments) -> Arguments:
    """Apply autocast and draw dropout's seed. These depend on torch's state, so no replay may include them."""
    if is_autocast_on(arguments.query):
        query, key, value = autocast(arguments.query, arguments.key, arguments.value)
        arguments = arguments._replace(query=query, key=key, value=value)
    if arguments.dropout_p > 0:
        # Drawn outside the op: the compiler would merge two equal calls that each drew their own.
        arguments = arguments._replace(seed=torch.randint(2**63 - 1, (), device=arguments.query.device))
    return arguments


def slopes_by_query(alibi_slopes: Any, query: Tensor, cu_seqlens: Any, tokens: int) -> Tensor:
    """`[H]` or `[documents, H]` slopes as `[H, tokens]`, since a kernel does not know a document's number."""
    heads = query.shape[-2]
    shape = (cu_seqlens.shape[0] - 1, heads) if alibi_slopes.ndim == 2 else (heads,)
    check_like("alibi_slopes", alibi_slopes, shape, DTYPES, query.device)
    if alibi_slopes.ndim == 1:
        return alibi_slopes[:, None].expand(heads, tokens)
    alibi_slopes, offsets = (each.full_tensor() if is_dtensor(each) else each for each in (alibi_slopes, cu_seqlens))
    positions = torch.arange(tokens, device=offsets.device)
    documents = torch.searchsorted(offsets[1:].contiguous(), positions, right=True)
    # The rows past the last offset count as one more document.
    return pad(alibi_slopes.T, (0, 1)).index_select(1, documents.to(query.device, non_blocking=query.is_cuda))


def check_options(arguments: Arguments) -> Options:
    """Check all but `query`, `key`, `value` and the plan, and say which options are on."""
    query, sinks, cuts = arguments.query, arguments.sinks, arguments.cuts
    scale, softcap, dropout_p = arguments.scale, arguments.softcap, arguments.dropout_p
    if scale and not SMALLEST_FACTOR <= abs(scale) <= LARGEST_FACTOR:
        raise ValueError(
            f"packattn: scale must be 0, or from {SMALLEST_FACTOR} to {LARGEST_FACTOR} in size, got {scale}"
        )
    if softcap and not SMALLEST_FACTOR <= softcap <= LARGEST_FACTOR:
        raise ValueError(
            f"packattn: softcap must be 0 (off), or from {SMALLEST_FACTOR} to {LARGEST_FACTOR}, got {softcap}"
        )
    if softcap and scale and not 1e-37 <= abs(scale) / softcap <= 1e37:
        raise ValueError(f"packattn: scale / softcap must fit a float32, got {scale} / {softcap}")
    if sinks is not None:
        check_like("sinks", sinks, (query.shape[-2],), DTYPES, query.device)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"packattn: dropout_p must be at least 0 and less than 1, got {dropout_p}")
    if dropout_p > 0:
        check_like("seed", arguments.seed, (), (torch.int64,), query.device)
    if arguments.alibi_slopes is not None:
        check_like("alibi_slopes", arguments.alibi_slopes, result_shapes(arguments)[1], DTYPES, query.device)
        if cuts:
            raise ValueError("packattn: alibi_slopes cannot be used with parents, or with a plan that has cuts")
    return Options(
        softcap=softcap > 0,
        sinks=sinks is not None,
        dropout=dropout_p > 0,
        branches=cuts == "branches",
        holes=cuts == "holes",
        scale_not_positive=scale is not None and scale <= 0,
        alibi=arguments.alibi_slopes is not None,
    )


def for_kernels(arguments: Arguments) -> Arguments:
    """As kernels take them: a verified plan, a scale, a seed only under dropout, and sinks and slopes like `lse`."""
    arguments = arguments._replace(scale=arguments.score_scale, seed=arguments.seed if arguments.dropout_p else None)
    if arguments.sinks is not None:
        arguments = arguments._replace(sinks=dense(arguments.sinks, lse_dtype(arguments.query)))
    if arguments.alibi_slopes is not None:
        arguments = arguments._replace(alibi_slopes=dense(arguments.alibi_slopes, lse_dtype(arguments.query)))
    return with_verified_plan(arguments)


def lse_dtype(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


def strides(tensor: Tensor) -> tuple[int, int, int]:
    """The batch, token and head strides. One row's batch stride is 0, whatever its length."""
    stride = tensor.stride()
    return stride[0] if len(stride) == 4 and tensor.shape[0] > 1 else 0, stride[-3], stride[-2]


def result_shapes(arguments: Arguments) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `out` and `lse`."""
    *batch, tokens, heads, _ = arguments.query.shape
    return (*batch, tokens, heads, arguments.value.shape[-1]), (*batch, heads, tokens)


def empty_gradients(arguments: Arguments, lse: Tensor) -> Gradients:
    return Gradients._make(empty(like, *like.shape) for like in (arguments.query, arguments.key, arguments.value, lse))
