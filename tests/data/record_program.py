"""Exports a program that uses every op, and saves it with its inputs and results. Later releases must still run it.

Run this with a release installed, and keep the files that earlier releases wrote:

    python tests/data/record_program.py 0.1.0
"""

import sys
from pathlib import Path

import torch

import packattn
from packattn.api import attend, plan_intervals, plan_tree
from packattn.linear.api import plan_paths

ops = torch.ops.packattn


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # A plan that the release made, held as a constant.
        self.tree = plan_tree(torch.tensor([0, 2, 4, 6]), torch.tensor([-1, 0, 0]), 6, -1, torch.device("cpu"))
        self.tree.slots[2 + self.tree.slots[1, -1] :] = 0

    def forward(self, query, key, value, sinks, cu_seqlens, parents):
        options = dict(scale=0.3, window_size=(2, 0), softcap=4.0, sinks=sinks, return_lse=True)
        results = [*packattn.varlen_attention(query, key, value, cu_seqlens, **options)]
        results.append(packattn.varlen_attention(query, key, value, cu_seqlens, parents=parents))

        last = torch.arange(1, 7)[None]
        plans = plan_tree(cu_seqlens, parents, 6, 2, query.device), plan_intervals(last - 3, last, last + 1, 6)
        results += [attend(query[None], key[None], value[None], plan)[0] for plan in (*plans, self.tree)]

        gates = torch.zeros(6, 2) - 0.5, torch.ones(6, 2)
        for tree in (None, parents):
            results.append(packattn.varlen_conv1d(key[:, 0], value[:4, 0], cu_seqlens, query[0, 0], "silu", 2, tree))
            results.append(
                packattn.varlen_linear_attention(value, key, query, gates[0], cu_seqlens, gates[1], 0.3, tree)
            )
            history, state = key[:4].expand(4, 6, 4)[:3], query[:3, :, :, None].expand(3, 2, 4, 4)
            results += packattn.varlen_conv1d(key[:, 0], value[:4, 0], cu_seqlens, None, None, 2, tree, history, True)
            recurring = value, key, query, gates[0], cu_seqlens, gates[1], 0.3, tree
            results += packattn.varlen_linear_attention(*recurring, True, state, True)
        paths = plan_paths(plan_intervals(last * 0, last, (last != 3) * 6, 6))
        convolving, recurring = (key[:, 0], value[:4, 0], None), (value, key, query, *gates)
        results += ops.convolve_backward(value[:, 0], *convolving, *paths.plan, paths.links, True, 1)
        results += ops.recur_backward(query, *recurring, *paths.plan, None, None, None)
        documents = *ops.plan(cu_seqlens, None, 6, 6, (-1, 0), query.device), ""
        results += ops.recur_with_states_backward(query, state, *recurring, *documents, cu_seqlens, state, None, True)

        plan = ops.plan(cu_seqlens, cu_seqlens, 6, 6, (-1, 1), query.device)
        inputs = query, key, value, sinks, torch.tensor(7), *plan, "", None, 0.0, 0.25
        out, lse = ops.attend(*inputs)
        return *results, out, lse, *ops.attend_backward(query, None, out, lse, *inputs)


if __name__ == "__main__":
    torch.manual_seed(0)
    floats = torch.randn(6, 2, 4), torch.randn(6, 1, 4), torch.randn(6, 1, 4), torch.randn(2)
    inputs = *floats, torch.tensor([0, 2, 3, 6]), torch.tensor([-1, 0, 0])
    program = torch.export.export(EveryOp(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    results = repr([result.tolist() for result in EveryOp()(*inputs)])
    torch.export.save(program, Path(__file__).with_name(f"program-{sys.argv[1]}.pt2"), extra_files={"results": results})
