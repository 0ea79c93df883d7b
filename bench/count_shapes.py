"""Count the GPU kernels' work on one long document, for the head shapes of real models.

    tests/gpusim/run python bench/count_shapes.py                  # as an H100
    GPUSIM_ARCH=80 tests/gpusim/run python bench/count_shapes.py   # as an A100

bf16, causal, 2,048 tokens. Figures are issued over useful tensor FLOPs, and the bytes that the backward asks for over
the size of q, k, v and the output. They stand in for time where there is no GPU; a time measured on one overrules them.
"""

import sys

import torch

import gpusim
import packattn

TOKENS = 2048
COLUMNS = ("forward FLOPs", "backward FLOPs", "backward reads")
# name: (heads, key heads, head size, value size, dropout), targets on Hopper, targets elsewhere
SHAPES = {
    "Llama, 128": ((4, 1, 128, 128, 0.0), (1.07, 1.07, 10), (1.07, 1.1, 16)),
    "Phi-3, 96": ((2, 2, 96, 96, 0.0), (1.1, 1.1, 10), (1.1, 1.1, 16)),
    "DeepSeek, 192/128": ((2, 2, 192, 128, 0.0), (1.1, 1.1, 12), (1.1, 1.1, 25)),
    "Qwen3.5, 256": ((2, 1, 256, 256, 0.0), (1.07, 1.07, 14), (1.07, 1.1, 25)),
    "Gemma 4, 512": ((2, 1, 512, 512, 0.0), (1.55, 1.5, 40), (1.55, 1.9, 60)),
    "dropout, 64": ((2, 2, 64, 64, 0.1), (1.1, 1.1, 10), (1.1, 1.1, 16)),
}


def count(heads: int, key_heads: int, size: int, value_size: int, dropout_p: float) -> tuple[float, ...]:
    shapes = (heads, size), (key_heads, size), (key_heads, value_size)
    query, key, value = inputs = [torch.randn(TOKENS, *shape).bfloat16().cuda().requires_grad_() for shape in shapes]
    with gpusim.launches() as forward:
        out = packattn.varlen_attention(query, key, value, torch.tensor([0, TOKENS]).cuda(), dropout_p=dropout_p)
    with gpusim.launches() as backward:
        torch.autograd.grad(out, inputs, torch.randn_like(out))
    pairs = TOKENS * (TOKENS + 1) // 2 * heads
    return (
        sum(launch["tensor_flops"] for launch in forward) / (2 * pairs * (size + value_size)),
        sum(launch["tensor_flops"] for launch in backward) / (2 * pairs * (3 * size + 2 * value_size)),
        sum(launch["bytes_read"] for launch in backward) / sum(tensor.nbytes for tensor in (*inputs, out)),
    )


def main() -> bool:
    torch.autograd.set_multithreading_enabled(False)  # its thread can abort the exit
    hopper, missed = torch.cuda.get_device_capability() == (9, 0), 0
    print(f"{'ours / target':20}" + "".join(f"{column:>18}" for column in COLUMNS))
    for name, (shape, on_hopper, elsewhere) in SHAPES.items():
        # Below 1 is less than the job needs: the work ran somewhere that is not counted.
        cells = [
            (not 0.99 <= value <= target, value, target)
            for value, target in zip(count(*shape), on_hopper if hopper else elsewhere, strict=True)
        ]
        print(
            f"{name:20}" + "".join(f"{'!' * miss + f'{value:.2f} / {target}':>18}" for miss, value, target in cells),
            flush=True,
        )
        missed += sum(miss for miss, *_ in cells)
    print(f"{missed} of {len(SHAPES) * len(COLUMNS)} targets missed")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main())
