"""Compiled FlexAttention: with its defaults, autotuned, and at each block size with the options that suit a case."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from cases.workloads import Case, Shape
from peers.common import Attend, described, import_peer, refuse, require, require_tensor_cores
from runner.checking import Inputs, check_results, expected_results
from runner.timing import PASSES, both, quick_time

DEFAULT_BLOCK = 128
Options = dict[str, Any]


def forward_tiles(queries: int, keys: int, stages: int, warps: int, **flags: bool) -> Options:
    options = {"BLOCK_M": queries, "BLOCK_N": keys, "num_stages": stages, "num_warps": warps, **flags}
    return {f"fwd_{name}": value for name, value in options.items()}


def backward_tiles(walked: int, held: int, stages: int, warps: int, **flags: bool) -> Options:
    """Each half of the backward holds one tile, of keys or of queries, and walks over tiles of the others."""
    options = {"BLOCK_M1": walked, "BLOCK_N1": held, "BLOCK_M2": held, "BLOCK_N2": walked}
    options |= {"num_stages": stages, "num_warps": warps, **flags}
    return {f"bwd_{name}": value for name, value in options.items()}


# Pairs of a forward's and a backward's `kernel_options`, by block size. Empty ones leave Inductor its defaults.
# ROWS_GUARANTEED_SAFE and BLOCKS_ARE_CONTIGUOUS would be false promises: a document may start in the middle of a block.
CANDIDATES: dict[int, list[tuple[Options, Options]]] = {
    128: [
        ({}, {}),
        (forward_tiles(128, 128, 2, 8, PRESCALE_QK=True), backward_tiles(64, 64, 3, 4)),
        (forward_tiles(64, 64, 3, 4), backward_tiles(32, 64, 3, 4)),
        (forward_tiles(128, 128, 3, 8, USE_TMA=True), backward_tiles(64, 128, 3, 8, USE_TMA=True)),
    ],
    64: [
        (forward_tiles(64, 64, 3, 4), backward_tiles(64, 64, 2, 4)),
        (forward_tiles(64, 64, 1, 4), backward_tiles(64, 64, 1, 4)),
        (forward_tiles(64, 32, 2, 4), backward_tiles(32, 64, 2, 4)),
    ],
    32: [
        (forward_tiles(32, 32, 2, 2), backward_tiles(32, 32, 2, 4)),
        (forward_tiles(16, 32, 1, 2), backward_tiles(16, 32, 1, 2)),
    ],
}


def block_mask(case: Case, block: int) -> BlockMask:
    """Classify the blocks from their corner rows, where `create_block_mask` would evaluate every pair."""
    tokens = case.shape.tokens
    first, last, until = (ends.to(case.shape.device) for ends in (*case.intervals, case.until))
    # The rows that complete the last block see nothing.
    lows = pad(first, (0, -tokens % block), value=tokens).view(-1, block)
    highs = pad(last, (0, -tokens % block)).view(-1, block)
    begins = torch.arange(0, tokens, block, device=first.device)
    touched = (lows.amin(1, True) < begins + block) & (begins < highs.amax(1, True))
    full = (lows.amax(1, True) <= begins) & (begins + block <= highs.amin(1, True))
    cuts = pad(until, (0, -tokens % block)).view(-1, block)
    touched &= begins[:, None] < cuts.amax(1)
    full &= begins[:, None] + block <= cuts.amin(1)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks.int()[None, None]
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    # The masks close over [T] tensors alone, so one compilation serves every packing of a shape.
    def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key <= query)

    def two_sided(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key < last[query])

    def branched(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return causal(batch, head, query, key) & (query < until[key])

    mask = branched if case.shape.prefixes else causal if case.shape.causal else two_sided
    return BlockMask.from_kv_blocks(*listed(touched & ~full), *listed(full), block, mask, (tokens, tokens))


def attend(mask: BlockMask, options: Any, cap: float, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    q, k, v = (tensor[None].transpose(1, 2) for tensor in (q, k, v))
    change, wanted = capped if cap else None, AuxRequest(lse=bool(sinks))
    aux: Any
    out, aux = flex_attention(q, k, v, change, mask, enable_gqa=True, kernel_options=options, return_aux=wanted)
    for sink in sinks:
        out = (out * torch.sigmoid(aux.lse - sink[:, None])[..., None]).to(out.dtype)
    return out.squeeze(0).transpose(0, 1)


@cache
def compiled(mode: str) -> Attend:
    # Each shape and each set of options is one more compilation of the same function.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = 10_000
    return torch.compile(attend, fullgraph=True, dynamic=False, mode=mode)


def binder(case: Case, block: int, mode: str = "default") -> Callable[[Options], Attend]:
    """Builds the case's mask. What it returns takes `kernel_options`, and gives the contender's function."""
    require(case.shape.device == "cuda", "has no backward on the CPU")
    require(not case.shape.mma_sync, "would be held to mma.sync too")
    refuse(case.shape, "dropout")
    function, mask = compiled(mode), block_mask(case, block)
    return lambda options: partial(function, mask, options, case.shape.softcap)


def with_defaults(case: Case, inputs: Inputs) -> Attend:
    return binder(case, DEFAULT_BLOCK)({})


def autotuned(case: Case, inputs: Inputs) -> Attend:
    """Inductor times its own list of tiles, on a dense mask."""
    return binder(case, DEFAULT_BLOCK, "max-autotune-no-cudagraphs")({})


def on_flash_4(case: Case, inputs: Inputs) -> Attend:
    require_tensor_cores(case.shape)
    import_peer("flash_attn.cute", "flash-attn-4")
    return binder(case, DEFAULT_BLOCK)({"BACKEND": "FLASH"})


def defaults_cut_to(block: int) -> AbstractContextManager[Any]:
    """For the call that compiles the backward.

    torch 2.11 finds no backward if its default tiles exceed a block, though `kernel_options` would replace them.
    """
    from torch._inductor.choices import InductorChoices

    defaults = InductorChoices.get_flex_attention_bwd_configs

    def cut_to_block(*arguments: Any) -> list[Any]:
        sides = ("block_m1", "block_n1", "block_m2", "block_n2")
        return [
            replace(tiles, **{side: min(getattr(tiles, side), block) for side in sides})
            for tiles in defaults(*arguments)
        ]

    return mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", cut_to_block)


# Why a candidate would not compile or gave a wrong result, by shape, block size and place. It is not tried again.
_unfit: dict[tuple[Shape, int, int], str] = {}


class NoCandidate(RuntimeError):
    pass


class Found(NamedTuple):
    options: Options
    seconds: float
    tried: int
    """How many candidates gave the right result."""


def timed_trial(function: Attend, inputs: Inputs) -> tuple[list[Tensor], float, float]:
    """The results, the forward's seconds and the backward's."""
    results, device = both(function, inputs), inputs.grad.device.type
    alone, together = (quick_time(device, partial(run, function, inputs)) for run in PASSES.values())
    return results, alone, together - alone


def search(
    case: Case,
    inputs: Inputs,
    block: int,
    bind: Callable[[Options], Attend],
    trial: Callable[[Attend, Inputs], tuple[list[Tensor], float, float]] = timed_trial,
) -> Found:
    """The fastest forward's options with the fastest backward's."""
    expected = expected_results(case, inputs)
    forwards, backwards = [], []
    for place, (forward, backward) in enumerate(CANDIDATES[block]):
        if (case.shape, block, place) in _unfit:
            continue
        try:
            with defaults_cut_to(block):
                results, forward_seconds, backward_seconds = trial(bind(forward | backward), inputs)
            check_results(case.shape, results, expected)
        except Exception as error:
            _unfit[case.shape, block, place] = str(error)
            continue
        forwards.append((forward_seconds, forward))
        backwards.append((backward_seconds, backward))
    if not forwards:
        raise NoCandidate(f"no candidate serves this shape. The first: {_unfit[case.shape, block, 0]}")
    best = [min(times, key=itemgetter(0)) for times in (forwards, backwards)]
    return Found(best[0][1] | best[1][1], best[0][0] + best[1][0], len(forwards))


def choice(options: Options, tried: int, candidates: int) -> str:
    settings = " ".join(f"{name}={value}" for name, value in options.items()) or "Inductor's defaults"
    return f"{settings} ({tried} of {candidates} candidates ran)"


def tuned(block: int, case: Case, inputs: Inputs) -> Attend:
    """The search runs in the first call, as the compilation does, so the setup is the block mask alone."""
    bind = binder(case, block)
    found = cache(partial(search, case, inputs, block, bind))

    @cache
    def function() -> Attend:
        best = bind(found().options)
        with defaults_cut_to(block):
            both(best, inputs)
        return best

    return described(
        lambda *tensors: function()(*tensors), lambda: choice(found().options, found().tried, len(CANDIDATES[block]))
    )
