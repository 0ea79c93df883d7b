"""What is timed: document lengths, head shapes and options, and the least work that each case needs."""

import itertools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

# Measured on an H100 SXM: a large bf16 matrix product, and a device-to-device copy.
H100_FLOPS = 798e12
H100_BYTES = 3.0e12
# Five products, where the forward has two.
BACKWARD_FLOPS = 2.5
# With shared prefixes, half of a document is a prompt, and the rest is this many completions.
COMPLETIONS = 8
TREE_TOKENS = 2048


class Workload(NamedTuple):
    mean: float
    sigma: float
    leading: float
    """The share of the pack that its first document takes, before the drawn ones."""
    targets: dict[str, float]
    """The speed-up sought over the fastest peer, forward plus backward."""


WORKLOADS = {
    "tiny": Workload(16, 0.5, 0, {"cuda": 3.5, "cpu": 5}),
    "short": Workload(64, 0.5, 0, {"cuda": 3, "cpu": 4}),
    "instruct": Workload(200, 0.7, 0, {"cuda": 2.2, "cpu": 3}),
    "chat": Workload(450, 0.8, 0, {"cuda": 1.75, "cpu": 2.5}),
    "web": Workload(1000, 1.0, 0, {"cuda": 1.3, "cpu": 2}),
    "skewed": Workload(32, 0.5, 0.25, {"cuda": 2.5, "cpu": 2}),
    "single": Workload(1, 0, 1, {"cuda": 1, "cpu": 2}),
}

# SmolLM2-135M, for the benchmarks of whole training steps.
SMOLLM2: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    # With a cache, transformers' own backends ignore the documents.
    "use_cache": False,
}
LAYERS = 30


@dataclass(frozen=True)
class Shape:
    """Everything about a case but its lengths."""

    device: str
    dtype: str
    tokens: int
    heads: int
    key_heads: int
    head_size: int = 128
    value_size: int = 128
    causal: bool = True
    window: int | None = None
    """How many keys a query sees to the left of its own and, unless causal, to the right."""
    softcap: float = 0.0
    sinks: bool = False
    dropout: float = 0.0
    strided: bool = False
    """Whether q, k and v are slices of one projection's output."""
    prefixes: bool = False
    """Whether each document is a prompt with its completions."""
    real_activations: bool = False
    """Whether q, k and v are a trained model's, in place of random ones."""
    backward_loop: bool = False
    """Whether the backward is a plain `.backward()`, which a GPU's tensors hand to autograd's thread."""
    mma_sync: bool = False
    """Whether packattn is held to the kernels of the cards that have no `wgmma`."""

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def window_size(self) -> tuple[int, int]:
        """The window in FlashAttention's convention."""
        left = -1 if self.window is None else self.window
        return left, 0 if self.causal else left

    def __str__(self) -> str:
        size = f"{self.head_size}" + (f" (values {self.value_size})" if self.value_size != self.head_size else "")
        options = {
            "causal" if self.causal else "non-causal": True,
            f"window {self.window}": self.window is not None,
            f"softcap {self.softcap:g}": self.softcap,
            "sinks": self.sinks,
            f"dropout {self.dropout:g}": self.dropout,
            "strided": self.strided,
            "shared prefixes": self.prefixes,
            "real activations": self.real_activations,
            "through .backward()": self.backward_loop,
            "held to mma.sync": self.mma_sync,
        }
        parts = [self.dtype, f"{self.tokens:,} tokens", f"{self.heads}/{self.key_heads} heads of {size}"]
        return ", ".join(parts + [text for text, used in options.items() if used])


STANDARD_SHAPES = {
    "cuda": [Shape("cuda", "bfloat16", 16384, 32, 8)],
    "cpu": [Shape("cpu", dtype, 4096, 8, 2) for dtype in ("float32", "bfloat16")],
}


def sized(size: int) -> dict[str, Any]:
    return {"head_size": size, "value_size": size}


@dataclass(frozen=True)
class Case:
    variant: str
    workload: str
    shape: Shape
    lengths: tuple[int, ...]
    target: float | None
    mean_target: float | None = None
    """For the geometric mean over the shape's workloads, where that is not the mean of their own targets."""

    @cached_property
    def offsets(self) -> Tensor:
        return torch.tensor([0, *self.lengths]).cumsum(0).int()

    @cached_property
    def intervals(self) -> tuple[Tensor, Tensor]:
        """The first key that each query sees, and the one after its last."""
        first, last = (ends.repeat_interleave(self.offsets.diff()) for ends in (self.offsets[:-1], self.offsets[1:]))
        own = torch.arange(self.shape.tokens, dtype=torch.int32)
        left, right = (self.shape.tokens if side < 0 else side for side in self.shape.window_size)
        return first.maximum(own - left), last.minimum(own + right + 1)

    @cached_property
    def tree(self) -> tuple[Tensor, Tensor]:
        """The segments' offsets and their parents, for shared prefixes."""
        lengths = self.offsets.diff()[:, None]
        ends = self.offsets[:-1, None] + lengths * torch.arange(COMPLETIONS, 2 * COMPLETIONS + 1) // (2 * COMPLETIONS)
        segments = torch.arange(ends.numel())
        places = segments % (1 + COMPLETIONS)
        return pad(ends.flatten(), (1, 0)).int(), torch.where(places == 0, -1, segments - places).int()

    @cached_property
    def until(self) -> Tensor:
        """No query from here on sees each key."""
        if not self.shape.prefixes:
            return torch.full((self.shape.tokens,), self.shape.tokens, dtype=torch.int32)
        offsets, parents = self.tree
        return torch.where(parents < 0, self.shape.tokens, offsets[1:]).repeat_interleave(offsets.diff())

    def visible(self, queries: slice, keys: slice) -> Tensor:
        """A block of the mask, on the case's device."""
        device = self.shape.device
        first, last = (ends[queries, None].to(device) for ends in self.intervals)
        rows, columns = (torch.arange(self.shape.tokens, device=device)[span] for span in (queries, keys))
        return (first <= columns) & (columns < last) & (rows[:, None] < self.until[keys].to(device))

    def flops(self) -> dict[str, float]:
        """Useful FLOPs: those of the visible query-key pairs."""
        first, last = self.intervals
        cut = (self.offsets[1:].repeat_interleave(self.offsets.diff()) - self.until).clamp(min=0)
        pairs = int((last - first).sum() - cut.sum())
        forward = 2 * (self.shape.head_size + self.shape.value_size) * self.shape.heads * pairs
        return {"forward": forward, "both": forward * (1 + BACKWARD_FLOPS)}

    def least_bytes(self) -> dict[str, int]:
        """The forward moves q, k, v and the output once. The backward moves those and their gradients."""
        shape = self.shape
        row = (shape.heads + shape.key_heads) * (shape.head_size + shape.value_size) * shape.torch_dtype.itemsize
        return {"forward": shape.tokens * row, "both": 3 * shape.tokens * row}

    def h100_floor(self) -> dict[str, float]:
        """The seconds that an H100 needs for the arithmetic or for the bytes, whichever takes longer."""
        moved = self.least_bytes()
        return {name: max(flops / H100_FLOPS, moved[name] / H100_BYTES) for name, flops in self.flops().items()}


def fit(lengths: Iterable[int], tokens: int) -> tuple[int, ...]:
    """Keep the first `tokens` tokens of lengths that hold as many, and no empty document."""
    begins = itertools.takewhile(lambda begin: begin < tokens, itertools.accumulate(lengths, initial=0))
    return tuple(end - begin for begin, end in itertools.pairwise([*begins, tokens]) if end > begin)


def draw_lengths(workload: Workload, tokens: int, seed: int) -> tuple[int, ...]:
    """Log-normal lengths with the workload's mean, which fill the pack exactly."""
    location = math.log(workload.mean) - workload.sigma**2 / 2
    draw = random.Random(seed).lognormvariate
    drawn = (max(1, round(draw(location, workload.sigma))) for _ in itertools.count())
    return fit(itertools.chain([int(workload.leading * tokens)], drawn), tokens)
