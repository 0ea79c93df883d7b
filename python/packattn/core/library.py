"""Registers ops in `torch.ops.packattn`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packattn.compat.torch import hide_from_dynamo
from packattn.core import compile_cache

_library = torch.library.Library("packattn", "DEF")


def implement(name: str, function: Callable[..., Any], dispatch_key: str, with_keyset: bool = False) -> None:
    _library.impl(name, hide_from_dynamo(function), dispatch_key, with_keyset=with_keyset)


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag) -> Any:
    """Define and return an inner op, which the compiler keeps whole. `fake` returns unwritten results."""
    # The compiler may hand an op any strides: what a kernel cannot read is copied, and results are contiguous.
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *tags))
    op = getattr(torch.ops.packattn, name).default
    implement(name, _refusing_none(schema, real), "CompositeExplicitAutograd")
    torch.library.register_fake(op, functools.partial(_call_fake, _refusing_none(schema, fake)), lib=_library)
    torch.library.register_vmap(op, functools.partial(_call_for_each_example, op), lib=_library)
    return op


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """Define and return an op that is made of inner ops. `function` takes the dispatch keys, and then the arguments."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # A composite comes apart at autograd's key. Inference mode skips that key, and vmap's comes before it, so without
    # the other two a DTensor or vmap would get the op whole.
    for dispatch_key in ("CompositeImplicitAutograd", "PythonTLSSnapshot", "FuncTorchBatchedDecomposition"):
        implement(name, function, dispatch_key, with_keyset=True)
    return getattr(torch.ops.packattn, name).default


def _refusing_none(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """torch's dispatcher lets None stand for any tensor."""
    declared = [each.split() for each in schema[schema.index("(") + 1 : schema.index(") ->")].split(", ")]
    required = [(index, name) for index, (kind, name) in enumerate(declared) if kind == "Tensor"]

    def call(*inputs: Any) -> Any:
        for index, name in required:
            if inputs[index] is None:
                raise ValueError(f"packattn: {name} must be a tensor, got None")
        return function(*inputs)

    return call


def _call_fake(fake: Callable[..., Any], *inputs: Any) -> Any:
    compile_cache.restore_tags()
    return fake(*inputs)


def _call_for_each_example(op: Any, info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
    """vmap's rule. Each example may have its own plan, and gets the same bits as it would alone."""
    results = [
        op(*[each.select(dim, index) if isinstance(dim, int) else each for each, dim in zip(inputs, dims, strict=True)])
        for index in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0
