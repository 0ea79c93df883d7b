"""DTensor's sharding rule for `attend` and its backward. The first DTensor that reaches `attend` imports it.

Along each dimension of the mesh, attention is either replicated or sharded by head. Neither communicates.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema, OpSpec, OpStrategy, RuntimeSchemaInfo

# Where each argument and result has its heads, counted from the end. Any other is replicated.
HEADS = {"query": -2, "key": -2, "value": -2, "out": -2, "grad_out": -2, "lse": -2, "grad_lse": -2, "sinks": -1}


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


def place(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, seed: Tensor | None, *rest: Any
) -> list[Any]:
    """`attend`'s inputs as its rule wants them, so that the backward need not move them again.

    Plain sinks and plans are taken to be the same on every rank.
    """
    if not (isinstance(query, DTensor) and isinstance(key, DTensor) and isinstance(value, DTensor)):
        if isinstance(query, DTensor) or isinstance(key, DTensor) or isinstance(value, DTensor):
            raise TypeError("packattn: if one of query, key and value is a DTensor, all three must be")
        return [query, key, value, _own_sinks(sinks), seed, *rest]
    mesh = query.device_mesh
    for name, tensor in (("key", key), ("value", value), ("sinks", sinks)):
        if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
            raise ValueError(f"packattn: {name} must be on query's device mesh")
    sharded = _sharded_dimensions(query, key, value)

    def lift(name: str, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        placements = _placements(name, tensor.dim(), sharded)
        return tensor if tensor.placements == placements else tensor.redistribute(mesh, placements)

    inputs = [lift("query", query), lift("key", key), lift("value", value), lift("sinks", sinks)]
    return inputs + [lift("", each) for each in (None if seed is None else _own_seed(seed, query, sharded), *rest)]


def _own_sinks(sinks: Any) -> Tensor:
    """transformers' tensor parallelism hands attention plain tensors of a rank's own heads, but sinks as they lie."""
    if any(placement.is_partial() for placement in sinks.placements):
        raise ValueError("packattn: sinks cannot be Partial beside a plain query")
    return sinks.to_local()


def _own_seed(seed: Tensor, query: DTensor, sharded: Sequence[bool]) -> Tensor:
    """Replicas must drop the same weights, and shards others. Dropout adds a head's index to the seed."""
    mesh, heads = query.device_mesh, math.prod(query.shape[:-3]) * query.shape[-2]
    for index, is_sharded in enumerate(sharded):
        if is_sharded:
            heads //= mesh.size(index)
            seed = seed + mesh.get_local_rank(index) * heads
        elif mesh.size(index) > 1:
            seed = collectives.wait_tensor(collectives.broadcast(seed, 0, (mesh, index)))
    return seed


def _strategy(call: OpSchema) -> OpStrategy:
    """One choice, which follows the inputs. Among several, DTensor might shard the backward unlike the forward."""
    names = [argument.name for argument in call.op._schema.arguments]
    specs = {
        name: argument.strategies[0].output_spec
        for name, argument in zip(names, call.args_schema, strict=True)
        if isinstance(argument, OpStrategy)
    }
    query = specs["query"]
    sharded = _sharded_dimensions(query, specs["key"], specs["value"])

    def spec(name: str, dimensions: int) -> DTensorSpec:
        return DTensorSpec(query.mesh, _placements(name, dimensions, sharded))

    if call.op is torch.ops.packattn.attend.default:
        outputs = [spec("out", query.ndim), spec("lse", query.ndim - 1)]
    else:
        outputs = [spec(name, query.ndim) for name in ("query", "key", "value")]
        outputs.append(spec("sinks" if "sinks" in specs else "", 1))
    return OpStrategy([OpSpec(tuple(outputs), [spec(name, given.ndim) for name, given in specs.items()])])


for _op in (torch.ops.packattn.attend.default, torch.ops.packattn.attend_backward.default):
    # Every argument joins the cache's key, since it matters which of the optional tensors are None.
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(_op, _strategy, RuntimeSchemaInfo(0))

# A compiled graph holds its rank's offset into the heads, and newer versions of torch share their cache between ranks
# whose devices have one name. Dynamo comes through here before that cache is asked.
torch.compiler.config.cache_key_tag += f" rank {torch.distributed.get_rank()}"
