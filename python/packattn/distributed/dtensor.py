"""DTensor's sharding rule for `attend` and its backward. The first DTensor that reaches `attend` imports it.

Along each dimension of the mesh, attention is either replicated or sharded by head. Neither communicates.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from packattn.attention.arguments import HEADS, Arguments, Upstream
from packattn.compat.distributed import Layouts, broadcast, register_sharding
from packattn.core import compile_cache


def _sharded_dimensions(query: Any, key: Any, value: Any) -> list[bool]:
    """Along which dimensions of the mesh to shard by head: all on which the inputs are not replicated."""
    placements = zip(query.placements, key.placements, value.placements, strict=True)
    sharded = [not all(placement.is_replicate() for placement in along) for along in placements]
    shards = math.prod([query.device_mesh.size(index) for index, is_sharded in enumerate(sharded) if is_sharded])
    if key.shape[-2] % shards:
        raise ValueError(
            f"packattn: key's {key.shape[-2]} heads cannot be sharded {shards} ways. "
            "Repeat the heads of key and value until the mesh divides them"
        )
    return sharded


def _placements(name: str, dimensions: int, sharded: Sequence[bool]) -> tuple[Placement, ...]:
    by_head = Shard(dimensions + HEADS[name]) if name in HEADS else Replicate()
    return tuple(by_head if is_sharded else Replicate() for is_sharded in sharded)


def place(arguments: Arguments) -> list[Any]:
    """`attend`'s arguments as its rule wants them, so that the backward need not move them again.

    Plain sinks and plans are taken to be the same on every rank.
    """
    query, key, value = arguments.query, arguments.key, arguments.value
    if not (isinstance(query, DTensor) and isinstance(key, DTensor) and isinstance(value, DTensor)):
        if isinstance(query, DTensor) or isinstance(key, DTensor) or isinstance(value, DTensor):
            raise TypeError("packattn: if one of query, key and value is a DTensor, all three must be")
        return [_own_part(name, each) for name, each in zip(Arguments._fields, arguments, strict=True)]
    mesh = query.device_mesh
    for name, each in zip(Arguments._fields, arguments, strict=True):
        if isinstance(each, DTensor) and each.device_mesh != mesh:
            raise ValueError(f"packattn: {name} must be on query's device mesh")
    sharded = _sharded_dimensions(query, key, value)

    def lift(name: str, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if name == "seed":
            tensor = _own_seed(tensor, query, sharded)
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        placements = _placements(name, tensor.dim(), sharded)
        return tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)

    return [lift(name, each) for name, each in zip(Arguments._fields, arguments, strict=True)]


def _own_part(name: str, value: Any) -> Any:
    """transformers' tensor parallelism hands attention plain tensors of a rank's own heads, but sinks as a DTensor."""
    if not isinstance(value, DTensor):
        return value
    if any(placement.is_partial() for placement in value.placements):
        raise ValueError(f"packattn: {name} cannot be Partial beside a plain query")
    return value.to_local()


def _own_seed(seed: Tensor, query: DTensor, sharded: Sequence[bool]) -> Tensor:
    """Replicas must drop the same weights, so they share a seed. Shards must drop different ones.

    Dropout adds a head's index to the seed, and a shard counts its heads from 0, so it adds those before its own.
    """
    mesh, heads = query.device_mesh, math.prod(query.shape[:-3]) * query.shape[-2]
    for index, is_sharded in enumerate(sharded):
        if is_sharded:
            heads //= mesh.size(index)
            seed = seed + mesh.get_local_rank(index) * heads
        elif mesh.size(index) > 1:
            seed = broadcast(seed, mesh, index)
    return seed


def _rule(given: dict[str, Any]) -> tuple[Layouts, Layouts]:
    """The placements of either op's results and arguments, which follow those of `query`, `key` and `value`."""
    dimensions, sharded = given["query"].ndim, _sharded_dimensions(given["query"], given["key"], given["value"])
    if "grad_out" in given:
        # Without sinks, their gradient is an empty tensor that has no heads.
        results = {"query": dimensions, "key": dimensions, "value": dimensions, "sinks" if "sinks" in given else "": 1}
    else:
        results = {"out": dimensions, "lse": dimensions - 1}
    return (
        [_placements(name, count, sharded) for name, count in results.items()],
        [_placements(name, tensor.ndim, sharded) for name, tensor in given.items()],
    )


register_sharding(torch.ops.packattn.attend.default, Arguments._fields, _rule)
register_sharding(torch.ops.packattn.attend_backward.default, Upstream._fields + Arguments._fields, _rule)

# A compiled graph holds its rank's offset into the heads, and newer versions of torch share their cache between ranks
# whose devices have one name.
compile_cache.add_tag(f"rank {torch.distributed.get_rank()}")
