"""A trained model's queries and keys, from a recording that needs no network. Running this file records it again.

activations.npz has one key head of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), with its three query heads, on
2,048 tokens of Python's language reference. Each channel is rounded to 6 bits.
"""

import argparse
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cases.workloads import Case
from runner.checking import Inputs, random_inputs

RECORDING = Path(__file__).with_suffix(".npz")
MODEL, TOKENS, HEAD_SIZE, GROUP = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 64, 3
# A hard head for the forward: its scores outgrow a row's running maximum four times as often as the average one's.
LAYER, KEY_HEAD = 20, 1
LEVELS = 2**6


def split_to_fit(lengths: Iterable[int]) -> tuple[int, ...]:
    """A document that is longer than the recording becomes several."""
    return tuple(min(TOKENS, length - begin) for length in lengths for begin in range(0, length, TOKENS))


@cache
def recording() -> Tensor:
    """`[tokens, 4, 64]`: the three query heads, then the key head."""
    with np.load(RECORDING) as saved:
        return torch.from_numpy(saved["levels"] * saved["steps"] + saved["lows"])


def recorded_inputs(case: Case) -> Inputs:
    """Each document is the start of the recording, whose heads and channels repeat to fill the shape.

    The values and the gradient stay random, since no kernel's path depends on them.
    """
    shape, inputs = case.shape, random_inputs(case.shape)
    rows = recording().to(shape.device)[torch.cat([torch.arange(length) for length in case.lengths])]
    rows = rows[..., torch.arange(shape.head_size) % HEAD_SIZE]
    query, key = (leaf.detach() for leaf in inputs.leaves[:2])
    # At a multiple of the recorded head size, this leaves the scaled scores as they were.
    query.copy_(rows[:, torch.arange(shape.heads) % GROUP] * (HEAD_SIZE / shape.head_size) ** 0.5)
    key.copy_(rows[:, GROUP:])
    return inputs


def record() -> None:
    from pydoc_data.topics import topics

    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    seen = []

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        seen.append(torch.cat([query[0].split(GROUP)[KEY_HEAD], key[0, KEY_HEAD, None]]).transpose(0, 1))
        out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("record", attend)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="record", dtype=torch.float32)
    text = " ".join(f"{topics['naming']} {topics['objects']}".split())
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS])
    values = seen[LAYER].numpy()
    lows, steps = values.min(0), np.ptp(values, 0) / (LEVELS - 1)
    np.savez_compressed(RECORDING, levels=((values - lows) / steps).round().astype(np.uint8), steps=steps, lows=lows)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    record()
