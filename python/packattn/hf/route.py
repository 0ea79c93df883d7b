"""Which calls of a hybrid model run on packattn's operators, along which paths, and whether every layer did."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from packattn.api import plan_intervals, plan_tree
from packattn.hf.batch import Batch
from packattn.hf.documents import can_look, document_begins, token_index
from packattn.hf.placeholder import Placeholder
from packattn.hf.tree_mask import TreeMask
from packattn.linear.api import Paths, plan_paths
from packattn.plan import Plan

if TYPE_CHECKING:
    from packattn.hf.call import Call

# Every layer of these types mixes tokens by attention, or by a function that `hybrid` replaces.
HYBRIDS = (
    *("lfm2", "lfm2_moe", "lfm3"),
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "lara_mini"),
    *("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"),
    *("nemotron_h", "granitemoehybrid", "bamba", "falcon_h1", "zamba2", "mamba2"),
    *("kimi_linear", "bailing_hybrid"),
)


class Route(Placeholder):
    """What a packed call hands its layers as `seq_idx`. It counts the layers that have followed it."""

    refusal = (
        "packattn: a layer has given the documents to a kernel that is not packattn's, as it does under "
        "use_kernels=True. Load the model without that, or pad the batch"
    )

    def __init__(self, paths: Paths) -> None:
        self.paths, self.convolutions, self.recurrences = paths, 0, 0

    def on(self, device: torch.device) -> Paths:
        """The paths, for a model that is spread over several devices too."""
        queries, keys, slots, cuts = self.paths.plan
        if keys.device == device:
            return self.paths
        return plan_paths(Plan(queries.to(device), keys.to(device), slots.to(device), cuts))


def is_hybrid(config: Any) -> bool:
    # qwen4's n-gram embeddings read earlier tokens by themselves.
    return config.model_type in HYBRIDS and not getattr(config, "ple_layer_ids", None)


def takes_route(call: "Call", batch: Batch) -> bool:
    """Only a model's own code can fill a cache. It keeps the calls that may be unpacked and would return one."""
    if batch.starts is None or batch.form == "split" or batch.is_dense() or call.asks_for_cache():
        return False
    is_marked = batch.has_boundaries or call.outermost().was_given_positions or can_look(batch.starts)
    return is_marked or not call.fills_cache_by_default()


def plan_route(batch: Batch, device: torch.device) -> Route:
    if isinstance(tree := batch.mask, TreeMask):
        return Route(plan_paths(plan_tree(tree.cu_seqlens, tree.parents, batch.shape[1], -1, device)))
    assert batch.starts is not None
    first, last = document_begins(batch.starts), (token_index(batch.starts) + 1).expand(batch.shape)
    until: Tensor | None = None
    if batch.attending is not None:
        # A masked token that is not padding stays on the path, and the model's own code zeroes it.
        last, until = last * batch.attending, batch.attending * batch.shape[1]
    return Route(plan_paths(plan_intervals(first, last, until, batch.shape[1])))


def check_followed(model: Any, route: Route) -> None:
    """After a forward: a layer that has not called packattn has mixed the documents."""
    convolutions, recurrences = model.packattn_mixers
    if route.convolutions < convolutions or route.recurrences < recurrences:
        raise ValueError(
            f"packattn: some layers of {type(model).__name__} did not call packattn's convolution or linear attention, "
            "so they would mix packed documents. Load the model without use_kernels=True or a patch of those layers, "
            "or pad the batch"
        )


def count_mixers(model: Any) -> tuple[int, int]:
    """How many convolutions and recurrences a forward must run."""
    modules = list(model.modules())
    convolutions = sum(isinstance(module, torch.nn.Conv1d) for module in modules)
    return convolutions, sum(hasattr(module, "A_log") for module in modules)
