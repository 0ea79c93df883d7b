"""Counts the bytes that torch's own operators move in one packed layer of a hybrid model, forward plus backward.

The simulator's clock does not see them. Matrix products are left out, since every path has the same. The peer is the
same layer with kernels that copy nothing, which is the least that it can move with fla or mamba-ssm.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel

import packattn  # noqa: F401

HIDDEN_SIZE = 64
DOCUMENT = 16
NOT_COUNTED = {"mm", "addmm", "bmm", "_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}


class FreeKernel(torch.autograd.Function):
    """Stands for another package's kernel, with a result like its first argument."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(like)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.empty_like, ctx.saved_tensors)


def free_delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
    return FreeKernel.apply(value, query, key, value, g, beta), None


class Layer(NamedTuple):
    model_type: str
    config: dict[str, Any]
    kernels: dict[str, Callable[..., Any]]
    """What the other packages provide, by its name in the modelling module."""


LAYERS = {
    "Qwen3.5": Layer(
        "qwen3_5_text",
        dict(layer_types=["linear_attention"], num_hidden_layers=1, linear_num_key_heads=16, linear_num_value_heads=32),
        {
            "causal_conv1d_fn": lambda x, *_, **__: FreeKernel.apply(x, x),
            "torch_chunk_gated_delta_rule": free_delta_rule,
        },
    ),
    "Nemotron-H": Layer(
        "nemotron_h",
        dict(layers_block_type=["linear_attention"], mamba_num_heads=64, mamba_head_dim=64, n_groups=8),
        {"mamba2_split_conv1d_scan_combined": lambda x, *_, **__: FreeKernel.apply(x[..., :HIDDEN_SIZE], x)},
    ),
}


class ByteCounter(TorchDispatchMode):
    """Each operator reads its arguments and writes its results once."""

    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if op.namespace == "aten" and not op.is_view and name not in NOT_COUNTED:
            tensors = (each for each in tree_leaves((args, result)) if isinstance(each, Tensor))
            self.moved[name] += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        return result


def count_pack(model: Any, kernels: dict[str, Callable[..., Any]], documents: int) -> Counter[str]:
    mixer, calls = next(module for module in model.modules() if hasattr(module, "A_log")), []
    positions = torch.arange(DOCUMENT).repeat(documents)[None]
    with mixer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(input_ids=positions, position_ids=positions, use_cache=False)
    (args, kwargs), upstream = calls[0], torch.ones(*positions.shape, HIDDEN_SIZE, dtype=model.dtype)
    with mock.patch.dict(vars(sys.modules[type(mixer).__module__]), kernels), ByteCounter() as counter:
        torch.autograd.grad(mixer(*args, **kwargs), list(mixer.parameters()), upstream, allow_unused=True)
    return counter.moved


def bytes_a_token(layer: Layer, peer: bool) -> Counter[str]:
    """By operator, in bfloat16. The difference between two packs leaves the weights out."""
    sizes = dict(hidden_size=HIDDEN_SIZE, intermediate_size=HIDDEN_SIZE, vocab_size=DOCUMENT)
    config = AutoConfig.for_model(layer.model_type, **sizes, **layer.config)
    model = AutoModel.from_config(config, attn_implementation="packattn", dtype=torch.bfloat16).train()
    small, large = (count_pack(model, layer.kernels if peer else {}, documents) for documents in (2, 3))
    return Counter({name: moved // DOCUMENT for name, moved in (large - small).items()})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, layer in LAYERS.items():
        for label, peer in (("packattn", False), ("kernels that copy nothing", True)):
            moved = bytes_a_token(layer, peer)
            largest = ", ".join(f"{operator} {count:,}" for operator, count in moved.most_common(4))
            print(f"{name}, {label}: {moved.total():,} bytes a token ({largest})")


if __name__ == "__main__":
    main()
