"""What lies between a backbone and its caller: which tokens that reads, and how it can skip the copies too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from packattn.compat.torch import module_hooks, output_hooks
from packattn.hf.auto import tokens
from packattn.hf.auto.placement import Placement
from packattn.hf.batch.call import Call
from packattn.hf.models.layers import walk
from packattn.hf.patch.running import thread
from packattn.prefixes.copies import number_classes, sum_rows

# The least share of the tokens that must have been saved, for a head's work on them to outweigh a copy of the logits.
WORTH_A_COPY = 1 / 4


class Head(NamedTuple):
    """All that a backbone's results pass through, if that is transformers' own or known to be like it."""

    read: Tensor | None
    """`[B, T]`: the tokens that its loss or its result for a row depends on, if it computes either."""
    is_noisy: bool
    learns: bool
    """Whether it has a parameter that needs a gradient."""


def find(call: Call, causal: bool) -> Head | None:
    batch, chain = call.batch, call.chain()
    assert batch is not None
    outermost = chain[-1].model
    if outermost is call.model or not all(each.signature.known for each in chain):
        return None
    inner = {each.model for each in chain} - {outermost}
    # A model between the two, such as one that holds a vision tower, hands the backbone's results on as they are.
    parts = [child for child in outermost.children() if not isinstance(child, PreTrainedModel)]
    layers = walk(outermost, parts, hooks=[hook for model in inner for hook in output_hooks(model)])
    if layers.obstacle:
        return None
    # From the outside, since a model between the two may be handed labels that it has no loss for.
    reads = (tokens.read_by_head(each, batch, causal) for each in chain[:0:-1] if batch.real is not None)
    read = next((each.to(batch.real.device) for each in reads if each is not None), None)  # type: ignore[union-attr]
    learns = any(each.requires_grad for part in parts for each in part.parameters())
    return Head(read, bool(layers.noise or layers.vouched), learns)


def skip_copies(outer: Call, placement: Placement) -> list[RemovableHandle]:
    """Make a plain output embedding compute each token of the row once, and the filler once, in this call."""
    head, keep = outer.model.get_output_embeddings(), outer.given.get("logits_to_keep")
    if len(placement.sources) > len(placement.places) * (1 - WORTH_A_COPY) or isinstance(keep, Tensor) or keep:
        return []
    # Under tensor parallelism or quantisation its weight is something else.
    if type(head) is not torch.nn.Linear or type(head.weight) is not torch.nn.Parameter:
        return []
    if "forward" in vars(head) or module_hooks(vars(head)):
        return []
    shape, held = placement.shape, list[Tensor]()
    firsts, ranks = number_classes(placement.classes)

    def hold_back(module: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if thread.call is not outer or len(args) != 1 or args[0].shape[:-1] != shape:
            return None
        held.append(args[0])
        return (args[0].detach()[:, :0],)

    def compute(module: Any, args: tuple[Any, ...], empty: Tensor) -> Tensor | None:
        if thread.call is not outer or not held:
            return None
        # The empty result has the dtype that autocast gives.
        operands = (None if each is None else each.to(empty.dtype) for each in (held.pop(), module.weight, module.bias))
        return _SpreadLinear.apply(*operands, firsts, ranks)

    return [head.register_forward_pre_hook(hold_back), head.register_forward_hook(compute, prepend=True)]


class _SpreadLinear(torch.autograd.Function):
    """`linear(hidden[firsts], weight, bias)[ranks]`, worked out within its own result. The indices are on the host."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, firsts: Tensor, ranks: Tensor) -> Tensor:
        result = hidden.new_empty(*hidden.shape[:2], len(weight))
        logits, count, width = result.view(len(ranks), -1), len(firsts), weight.shape[1]
        indices = firsts.to(hidden.device, non_blocking=True), ranks.to(hidden.device, non_blocking=True)
        ctx.save_for_backward(hidden, weight, *indices)
        spare = logits[count:].view(-1)
        room = spare[: count * width].view(count, width) if len(spare) >= count * width else None
        distinct = torch.index_select(hidden.flatten(0, 1), 0, indices[0], out=room)
        if bias is None:
            torch.mm(distinct, weight.T, out=logits[:count])
        else:
            torch.addmm(bias, distinct, weight.T, out=logits[:count])
        # No rank exceeds its own index. So from the end, the rows past those that are still to be read can be written.
        end = len(ranks)
        while (begin := int(torch.searchsorted(firsts, end))) < end:
            torch.index_select(logits[:begin], 0, indices[1][begin:end], out=logits[begin:end])
            end = begin
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, firsts, ranks), needs = ctx.saved_tensors, ctx.needs_input_grad
        summed, rows = sum_rows(gradient.reshape(len(ranks), -1), ranks, len(firsts)), hidden.flatten(0, 1)
        return (
            torch.zeros_like(rows).index_copy(0, firsts, summed @ weight).view(hidden.shape) if needs[0] else None,
            summed.T @ rows.index_select(0, firsts) if needs[1] else None,
            summed.sum(0) if needs[2] else None,
            None,
            None,
        )
