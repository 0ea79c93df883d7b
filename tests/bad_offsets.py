"""Passes bad offsets on the GPU. A device-side assertion ends a process's use of CUDA, so each try has its own."""

import multiprocessing
import sys

import torch

# Each should describe three documents in 8 tokens.
BAD_OFFSETS = {
    "past_the_last_row": [0, 3, 7, 9],
    "far_past_the_last_row": [0, 3, 2**30, 2**31 - 1],
    "decreasing": [0, 5, 3, 8],
    "negative": [0, -3, 7, 8],
    "no_leading_zero": [1, 3, 7, 8],
    "lengths": [3, 4, 1, 0],
    "right_only_in_32_bits": [0, 3, 7, 2**32 + 8],
}
# By heading, whose last word is the argument that the assertion must name.
TRIES = {f"{fault} cu_seqlens": {"cu_seqlens": values} for fault, values in BAD_OFFSETS.items()} | {
    "decreasing cu_seqlens_k": {"cu_seqlens_k": BAD_OFFSETS["decreasing"]},
    "tree decreasing cu_seqlens": {"cu_seqlens": BAD_OFFSETS["decreasing"], "parents": [-1, 0, 0]},
    "tree out_of_order parents": {"parents": [-1, -1, 0]},
    "tree out_of_range parents": {"parents": [-1, 2**40, -7]},
}


def attend(offsets):
    import packattn

    tokens = torch.zeros(8, 2, 64, dtype=torch.bfloat16, device="cuda")
    offsets = {name: torch.tensor(values, device="cuda") for name, values in offsets.items()}
    try:
        packattn.varlen_attention(tokens, tokens, tokens, **offsets)
        torch.cuda.synchronize()
    except RuntimeError as error:
        print("stopped:", error, flush=True)


if __name__ == "__main__":
    sys.modules["transformers"] = None  # Each try would spend seconds importing it.
    for heading, changes in TRIES.items():
        print("trying", heading, flush=True)
        offsets = {"cu_seqlens": [0, 3, 7, 8]} | changes
        process = multiprocessing.get_context("fork").Process(target=attend, args=(offsets,))
        process.start()
        process.join()
