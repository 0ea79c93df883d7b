"""The right answers for the convolution and linear attention: fp64 loops along each document or branch alone.

They share no code with packattn's plan, kernels or reference, and autograd takes their gradients.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import Tensor
from torch.nn.functional import conv1d, normalize, pad, silu, softplus

import packattn
from oracle import offsets

CHUNK = 32
# The tensors and results that have no row for each token.
NOT_BY_TOKEN = ("weight", "bias", "initial_state", "state")
# The arguments that make each model's recurrence.
KINDS = {
    "delta": {"beta": True, "by_channel": False},
    "mamba": {"beta": False, "by_channel": False},
    "kda": {"beta": True, "by_channel": True},
    "gated": {"beta": False, "by_channel": True},
}


@dataclass
class Case:
    """The arguments of one call, and the gradient that flows back into its output."""

    tensors: dict[str, Tensor]
    """The differentiable arguments, by name."""
    cu_seqlens: Tensor
    grad_out: Tensor
    parents: Tensor | None = None
    options: dict = field(default_factory=dict)
    grad_state: Tensor | None = None
    """If there is one, the call returns its states."""

    @property
    def is_convolution(self):
        return "x" in self.tensors

    @property
    def function(self):
        return packattn.varlen_conv1d if self.is_convolution else packattn.varlen_linear_attention

    def but(self, **changes):
        tensors = {name: changes.pop(name, tensor) for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, **changes)

    def by_token(self, change, **changes):
        """The case with `change` applied to every tensor that has a row for each token."""
        rows = {name: change(tensor) for name, tensor in self.tensors.items() if name not in NOT_BY_TOKEN}
        return self.but(**rows, grad_out=change(self.grad_out), **changes)

    def forward(self, function=None):
        options = self.options | ({} if self.grad_state is None else {"return_state": True})
        return (self.function if function is None else function)(
            **self.tensors, cu_seqlens=self.cu_seqlens, parents=self.parents, **options
        )

    def run(self, function=None):
        """The output, any states and the gradients, by name."""
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in self.tensors.items()}
        results = self.but(**leaves).forward(function)
        results = {"out": results} if self.grad_state is None else dict(zip(("out", "state"), results, strict=True))
        upstream = [self.grad_out, self.grad_state][: len(results)]
        gradients = torch.autograd.grad([*results.values()], [*leaves.values()], upstream, materialize_grads=True)
        return {name: each.detach() for name, each in results.items()} | dict(zip(leaves, gradients, strict=True))

    def with_states(self, initial=True):
        """The case with random initial states, and a gradient for those that it returns."""
        draw, tensors, dtype = _drawer(1, self.grad_out.device), self.tensors, self.grad_out.dtype
        if self.is_convolution:
            shape = (tensors["weight"].shape[1] - 1) * self.options.get("dilation", 1), tensors["x"].shape[1]
        else:
            shape = tensors["value"].shape[1], tensors["key"].shape[2], tensors["value"].shape[2]
            dtype = torch.promote_types(dtype, torch.float32)
        state, grad_state = draw(dtype, 2, len(self.cu_seqlens) - 1, *shape)
        return replace(self, tensors=tensors | ({"initial_state": state} if initial else {}), grad_state=grad_state)


def _drawer(seed, device):
    generator = torch.Generator().manual_seed(seed)

    def draw(dtype, *shape, change=lambda drawn: drawn):
        return change(torch.randn(shape, generator=generator, dtype=torch.float64)).to(dtype).to(device)

    return draw


def _parents(parents, device):
    return None if parents is None else torch.tensor(parents, dtype=torch.int32, device=device)


def recurrence_case(
    lengths,
    kind="delta",
    *,
    heads=2,
    key_heads=1,
    key_size=16,
    value_size=48,
    dtype=torch.bfloat16,
    device="cpu",
    tail=0,
    parents=None,
    seed=0,
    **options,
):
    """Unit keys, and decays that leave a state alive for a few chunks. `tail` adds rows past the last offset."""
    draw, tokens, wide = _drawer(seed, device), sum(lengths) + tail, torch.promote_types(dtype, torch.float32)
    channels = [key_size] * KINDS[kind]["by_channel"]
    tensors = {
        "query": draw(dtype, tokens, key_heads, key_size),
        "key": draw(dtype, tokens, key_heads, key_size, change=lambda drawn: normalize(drawn, dim=2)),
        "value": draw(dtype, tokens, heads, value_size),
        "log_decay": draw(wide, tokens, heads, *channels, change=lambda drawn: -softplus(2 * drawn - 6)),
    }
    if KINDS[kind]["beta"]:
        tensors["beta"] = draw(wide, tokens, heads, change=torch.sigmoid)
    grad_out = draw(dtype, tokens, heads, value_size)
    return Case(tensors, offsets(lengths, device), grad_out, _parents(parents, device), options)


def convolution_case(
    lengths,
    *,
    channels=72,
    width=4,
    bias=True,
    dtype=torch.bfloat16,
    device="cpu",
    tail=0,
    parents=None,
    seed=0,
    **options,
):
    draw, tokens = _drawer(seed, device), sum(lengths) + tail
    tensors = {"x": draw(dtype, tokens, channels), "weight": draw(dtype, channels, width)}
    if bias:
        tensors["bias"] = draw(dtype, channels)
    options.setdefault("activation", "silu")
    return Case(tensors, offsets(lengths, device), draw(dtype, tokens, channels), _parents(parents, device), options)


# Few shapes, because each compiles its own GPU kernels. Values of 48 are a whole block of columns and a part of one.
CONFIGS = {
    "delta": partial(recurrence_case, kind="delta"),
    "mamba": partial(recurrence_case, kind="mamba", dtype=torch.float16),
    "kda": partial(recurrence_case, kind="kda"),
    "conv": convolution_case,
}
# These take the tuned kernels, on the cards that have them.
TUNED = {
    "tuned_delta": partial(recurrence_case, kind="delta", key_size=128, value_size=128),
    "tuned_mamba": partial(recurrence_case, kind="mamba", key_size=128, value_size=64),
}


def each_config(names=CONFIGS, every_arch=()):
    marks = {name: [pytest.mark.every_arch] * (name in every_arch) for name in names}
    return pytest.mark.parametrize("config", [pytest.param(name, marks=marks[name]) for name in names])


# For a rare variant, whose GPU kernels no other test compiles.
slow_on_a_gpu = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]
)


def build(config, device, lengths, **changes):
    return (CONFIGS | TUNED)[config](lengths, device=device, **changes)


def _segments(cu_seqlens, parents):
    bounds = list(pairwise(cu_seqlens.tolist()))
    return zip(bounds, [-1] * len(bounds) if parents is None else parents.tolist(), strict=True)


def convolve_paths(
    x, weight, cu_seqlens, bias=None, activation=None, dilation=1, parents=None, initial_state=None, return_state=False
):
    """torch's own convolution on each segment's whole path, rounded to the dtype before and after the activation."""
    paths, rows, wide = [], [], torch.promote_types(x.dtype, torch.float32)
    reach = (weight.shape[1] - 1) * dilation
    for segment, ((begin, end), parent) in enumerate(_segments(cu_seqlens, parents)):
        history = x.new_zeros(reach, x.shape[1]) if initial_state is None else initial_state[segment]
        history = paths[parent] if parent >= 0 else history
        paths.append(torch.cat([history, x[begin:end]]))
        arguments = weight[:, None].to(wide), None if bias is None else bias.to(wide)
        total = conv1d(pad(paths[-1].T, (1, 0)).to(wide), *arguments, dilation=dilation, groups=len(weight))
        total = total.T[1 + len(history) - reach :]
        rows.append(silu(total.to(x.dtype)) if activation else total.to(x.dtype))
    out = torch.cat([*rows, x[int(cu_seqlens[-1]) :].masked_fill(torch.tensor(True), 0)])
    return (out, torch.stack([path[len(path) - reach :] for path in paths])) if return_state else out


def _token_step(state, query, key, value, log_decay, beta):
    """The definition. Each tensor is `[heads, 1, size]`."""
    state = log_decay.exp().mT * state
    state = state + key.mT @ (value if beta is None else beta * (value - key @ state))
    return state, query @ state


def _chunk_step(state, query, key, value, log_decay, beta):
    """The usual chunked algorithm. Gates, states and the inverse are float32, and products take and give the dtype."""
    dtype, wide, count = query.dtype, state.dtype, query.shape[1]

    def matmul(left, right):
        return (left.to(dtype).to(wide) @ right.to(dtype).to(wide)).to(dtype).to(wide)

    running = log_decay.to(wide).clamp(min=-200).cumsum(1)
    earlier = torch.ones(count, count, dtype=torch.bool).tril()[..., None]
    decays = (running[:, :, None] - running[:, None]).masked_fill(~earlier, -torch.inf).exp()

    def pairs(left):
        return (left.to(wide)[:, :, None] * key.to(wide)[:, None] * decays).sum(3).to(dtype).to(wide)

    if beta is not None:
        identity = torch.eye(count, dtype=wide)
        system = identity + (beta * pairs(key)).tril(-1)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        value = matmul(inverse, beta * (value - matmul(key * running.exp(), state)))
    out = matmul(query * running.exp(), state) + matmul(pairs(query), value)
    last = running[:, -1:]
    return last.exp().mT * state + matmul((key * (last - running).exp()).mT, value), out


def _unit(rows):
    return rows * (rows.square().sum(2, keepdim=True) + 1e-6).rsqrt()


def _recur(
    step,
    size,
    query,
    key,
    value,
    log_decay,
    cu_seqlens,
    beta=None,
    scale=None,
    parents=None,
    normalize=False,
    initial_state=None,
    return_state=False,
):
    wide = torch.promote_types(value.dtype, torch.float32)
    if normalize:
        query, key = (_unit(part.to(wide)).to(part.dtype) for part in (query, key))
    group, scale = value.shape[1] // key.shape[1], key.shape[2] ** -0.5 if scale is None else scale
    tensors = [query.repeat_interleave(group, 1), key.repeat_interleave(group, 1), value, log_decay, beta]
    tensors = [(part if part.dim() == 3 else part[..., None]).transpose(0, 1) for part in tensors if part is not None]
    segments = list(_segments(cu_seqlens, parents))
    steps = [[min(size, end - start) for start in range(begin, end, size)] for (begin, end), _ in segments]
    tail = len(value) - int(cu_seqlens[-1])
    pieces = zip(
        *(part.split([*(count for counts in steps for count in counts), tail], 1) for part in tensors), strict=True
    )
    states, rows = {-1: torch.zeros(value.shape[1], key.shape[2], value.shape[2], dtype=wide)}, []
    for segment, ((_, parent), counts) in enumerate(zip(segments, steps, strict=True)):
        states[segment] = states[parent] if parent >= 0 or initial_state is None else initial_state[segment]
        for _ in counts:
            states[segment], out = step(states[segment], *next(pieces), *[None] * (beta is None))
            rows.append((scale * out).to(value.dtype))
    out = torch.cat([*rows, next(pieces)[2].masked_fill(torch.tensor(True), 0)], 1).transpose(0, 1)
    return (out, torch.stack([*states.values()][1:])) if return_state else out


def token_by_token(**arguments):
    return _recur(_token_step, 1, **arguments)


def chunked(size=CHUNK, **arguments):
    return _recur(_chunk_step, size, **arguments)


def _on_cpu(case, dtype=None):
    moved = {name: tensor.detach().to("cpu", dtype) for name, tensor in case.tensors.items()}
    grad_state = None if case.grad_state is None else case.grad_state.to("cpu", dtype)
    return case.but(**moved, grad_out=case.grad_out.to("cpu", dtype), grad_state=grad_state)


def exact_result(case, recurrence=token_by_token):
    return _on_cpu(case, torch.float64).run(convolve_paths if case.is_convolution else recurrence)


def assert_accurate(case, result=None, exact=None):
    """Against fp64, the largest error and the L2 error of each part of `result`, which by default is `case.run()`.

    In 16 bits each may be twice that of plain torch in the same dtype, and three times for gradients. Every dtype is
    also allowed the rounding of its sums: 64 units of the accumulator's, times the size of the result.
    """
    result, exact = result or case.run(), exact or exact_result(case)
    dtype = case.grad_out.dtype
    plain = exact if dtype == torch.float64 else _on_cpu(case).run(convolve_paths if case.is_convolution else chunked)
    accumulator = torch.finfo(torch.promote_types(dtype, torch.float32))
    for name, actual in result.items():
        like, want = case.tensors.get(name, case.grad_state if name == "state" else case.grad_out), exact[name]
        assert (actual.shape, actual.dtype, actual.device) == (like.shape, like.dtype, like.device), name
        actual = actual.cpu().double()
        assert actual.isfinite().all(), f"{name} is not finite"
        if name not in NOT_BY_TOKEN:
            assert not actual[int(case.cu_seqlens[-1]) :].any(), f"{name} must be zero past the last offset"
        error, plain_error = (actual - want).abs(), (plain[name].double() - want).abs().nan_to_num(0, 0, 0)
        rounding = 64 * accumulator.eps * want.abs() + accumulator.tiny
        for norm in (torch.amax, torch.linalg.vector_norm) if want.numel() else ():
            bound = (2 if name in ("out", "state") else 3) * norm(plain_error) + norm(rounding)
            assert norm(error) <= bound, (
                f"{name}: {norm.__name__} of the error is {norm(error):.3g}, plain torch's is {norm(plain_error):.3g} "
                f"and the bound is {bound:.3g}; the worst is at {(error == error.max()).nonzero()[0].tolist()}"
            )


def assert_same_bits(actual, expected):
    for name, tensor in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (tensor.shape, tensor.dtype), name
        differs = actual[name].contiguous().view(torch.uint8) != tensor.contiguous().view(torch.uint8)
        assert not differs.any(), f"{name} differs, first at {differs.nonzero()[0].tolist()}"


def rows_of(result, tokens):
    """Some tokens of a result. The gradients of the weight and the bias belong to no token."""
    return {name: tensor[tokens] for name, tensor in result.items() if name not in NOT_BY_TOKEN}
