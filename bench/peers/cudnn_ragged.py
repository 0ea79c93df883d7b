"""cuDNN's fused attention on packed input, through the graph API of `nvidia-cudnn-frontend`."""

from functools import cache
from typing import Any

import cudnn
import torch
from torch import Tensor

from cases.workloads import Case

DATA_TYPES = {torch.bfloat16: cudnn.data_type.BFLOAT16, torch.float16: cudnn.data_type.HALF}
FLOAT = cudnn.data_type.FLOAT


@cache
def handle() -> int:
    created = cudnn.create_handle()
    cudnn.set_stream(created, torch.cuda.current_stream().cuda_stream)
    return created


def round_up(tokens: int) -> int:
    """cuDNN sizes its buffers in whole tiles of 64 tokens."""
    return -(-tokens // 64) * 64


class Graph:
    """One pass. Packed `[T, H, D]` tensors are described as `[documents, H, longest, D]` with ragged offsets."""

    def __init__(self, case: Case, inputs: list[Tensor], outputs: list[Tensor], backward: bool) -> None:
        self.case = case
        self.graph = cudnn.pygraph(
            io_data_type=DATA_TYPES[case.shape.torch_dtype],
            intermediate_data_type=FLOAT,
            compute_data_type=FLOAT,
            handle=handle(),
        )
        self.constants: dict[Any, Tensor] = {}
        sources = [self.describe(self.graph.tensor(dim=[1] * 4, stride=[1] * 4), tensor) for tensor in inputs]
        if backward:
            total = round_up(case.shape.tokens)
            totals = {"max_total_seq_len_q": total, "max_total_seq_len_kv": total}
            results = self.graph.sdpa_backward(*sources, **self.options(), **totals)
        else:
            results = self.graph.sdpa(*sources, **self.options(), generate_stats=True)
        for result, tensor in zip(results, outputs, strict=True):
            self.describe(result.set_output(True), tensor)
        self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self.uids = [port.get_uid() for port in (*sources, *results)]
        self.pointers = {port.get_uid(): tensor.data_ptr() for port, tensor in self.constants.items()}
        self.workspace_bytes = max(1, self.graph.get_workspace_size())

    def constant(self, values: Tensor) -> Any:
        port = self.graph.tensor(dim=[len(values), 1, 1, 1], stride=[1] * 4, data_type=values.dtype)
        self.constants[port] = values.to(self.case.shape.device)
        return port

    def describe(self, port: Any, like: Tensor) -> Any:
        longest, row = round_up(max(self.case.lengths)), like.stride(0)
        port.set_dim([len(self.case.lengths), like.shape[1], longest, like.shape[2]])
        port.set_stride([longest * row, like.stride(1), row, 1])
        port.set_data_type(like.dtype)
        # Ragged offsets count elements, not tokens.
        port.set_ragged_offset(self.constant(self.case.offsets.long() * row))
        return port

    def options(self) -> dict[str, Any]:
        shape, lengths = self.case.shape, self.case.offsets.diff()
        left, right = shape.window_size
        return {
            "attn_scale": shape.head_size**-0.5,
            "use_padding_mask": True,
            "seq_len_q": self.constant(lengths),
            "seq_len_kv": self.constant(lengths),
            # The left bound counts the query's own key, and the right bound does not.
            "diagonal_band_left_bound": None if left < 0 else left + 1,
            "diagonal_band_right_bound": None if right < 0 else right,
            # The seed and offset are fixed, which costs what fresh ones would.
            "dropout": (shape.dropout, *(self.constant(torch.tensor([n])) for n in (1, 0))) if shape.dropout else None,
        }

    def __call__(self, *tensors: Tensor) -> None:
        """Run on the inputs followed by the outputs."""
        pointers = {uid: tensor.data_ptr() for uid, tensor in zip(self.uids, tensors, strict=True)}
        workspace = tensors[0].new_empty(self.workspace_bytes, dtype=torch.uint8)
        self.graph.execute(self.pointers | pointers, workspace.data_ptr(), handle=handle())


def empty_outputs(q: Tensor, v: Tensor) -> list[Tensor]:
    """The output and the softmax statistics."""
    tokens, heads, _ = q.shape
    return [q.new_empty(tokens, heads, v.shape[2]), q.new_empty(round_up(tokens), heads, 1, dtype=torch.float32)]


def empty_gradients(inputs: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def build_graphs(case: Case, inputs: list[Tensor]) -> tuple[Graph, Graph]:
    """The forward and backward for q, k and v laid out like `inputs`."""
    out, stats = empty_outputs(inputs[0], inputs[2])
    return (
        Graph(case, inputs, [out, stats], backward=False),
        Graph(case, [*inputs, out, out, stats], empty_gradients(inputs), backward=True),
    )


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: tuple[Graph, Graph], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, stats = empty_outputs(q, v)
        graphs[0](q, k, v, out, stats)
        ctx.graph = graphs[1]
        ctx.save_for_backward(q, k, v, out, stats)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, out, stats = ctx.saved_tensors
        gradients = empty_gradients(inputs)
        ctx.graph(*inputs, out, grad.contiguous(), stats, *gradients)
        return None, *gradients
