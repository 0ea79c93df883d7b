"""The private names of `torch.distributed`, which is slow to import or absent. So import this on first use."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import Placement

from packattn.compat import find

# Looking this up imports the functional collectives, which registers their gradients.
_wait = find("torch.distributed._functional_collectives:wait_tensor", "a collective")
_broadcast = find("torch.distributed._functional_collectives:broadcast", "dropout on DTensors")
_all_gather = find("torch:ops._c10d_functional.all_gather_into_tensor", "a split pack")
_all_to_all = find("torch:ops._c10d_functional.all_to_all_single", "a split pack")

# Each collective is waited for at once, because a lazy wrapper would keep attention off the eager path.


def broadcast(tensor: Tensor, mesh: Any, dimension: int) -> Tensor:
    """The tensor of the first rank along a dimension of the mesh."""
    return _wait(_broadcast(tensor, 0, (mesh, dimension)))


def all_gather(tensor: Tensor, group: Any) -> Tensor:
    return _wait(_all_gather(tensor.contiguous(), group.size(), group.group_name))


def all_to_all(tensor: Tensor, group: Any) -> Tensor:
    """Send `tensor[rank]` to each rank."""
    ones = [1] * group.size()
    return _wait(_all_to_all(tensor.contiguous(), ones, ones, group.group_name))


_Spec = find("torch.distributed.tensor._dtensor_spec:DTensorSpec", "DTensor")
_Choice, _Choices, _CacheKey = (
    find(f"torch.distributed.tensor._op_schema:{name}", "DTensor")
    for name in ("OpSpec", "OpStrategy", "RuntimeSchemaInfo")
)
_register = find("torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator.register_op_strategy", "DTensor")

Layouts = Sequence[tuple[Placement, ...]]


def register_sharding(op: Any, names: Sequence[str], rule: Callable[[dict[str, Any]], tuple[Layouts, Layouts]]) -> None:
    """Give DTensor one way to shard an op whose arguments are `names`.

    `rule` takes the tensor arguments by name, each with a `shape`, `ndim`, `device_mesh` and `placements`. It returns
    the placements of the results, and those that the arguments must have. The public `register_sharding` would offer
    several ways, and DTensor might then shard the backward unlike the forward.
    """

    def strategy(call: Any) -> Any:
        # Arguments at the end that have their defaults are left out.
        arguments = zip(names, call.args_schema, strict=False)
        given = {name: each.strategies[0].output_spec for name, each in arguments if isinstance(each, _Choices)}
        mesh = next(iter(given.values())).mesh
        results, wanted = ([_Spec(mesh, placements) for placements in layouts] for layouts in rule(given))
        return _Choices([_Choice(tuple(results), wanted)])

    # Every argument joins the cache's key, since it matters which of the optional tensors are None.
    _register(op, strategy, _CacheKey(0))
