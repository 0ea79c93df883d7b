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
    tries = [(fault, "cu_seqlens") for fault in BAD_OFFSETS] + [("decreasing", "cu_seqlens_k")]
    for fault, name in tries:
        print("trying", fault, name, flush=True)
        offsets = {"cu_seqlens": [0, 3, 7, 8]} | {name: BAD_OFFSETS[fault]}
        process = multiprocessing.get_context("fork").Process(target=attend, args=(offsets,))
        process.start()
        process.join()
