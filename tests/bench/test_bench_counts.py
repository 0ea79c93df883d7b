"""The targets for the work that attention's GPU kernels issue, counted on the simulator in bf16 and causal."""

import numpy as np
import pytest
import torch

import packattn

pytestmark = [pytest.mark.simulated, pytest.mark.slow]

# 4,096 tokens at 4/1 heads of 128. The documents' median, log-normal sigma and leading length, then Hopper's targets:
# forward and backward FLOPs over the useful ones, the backward's bytes written over its gradients', and launches.
WORKLOADS = {
    "tiny": ((16, 0.5, 0), (9.0, 10.0, 1.2, 5)),
    "short": ((56, 0.55, 0), (2.8, 3.0, 2.0, 5)),
    "chat": ((300, 0.8, 0), (1.35, 1.45, 5.0, 5)),
    "skewed": ((32, 0.0, 2048), (1.15, 1.2, 8.0, 5)),
    "single": ((1, 0.0, 4096), (1.07, 1.07, 27.0, 5)),
}
TREE = [1024, *[128] * 8], [-1, *[0] * 8]
# The forward's and the backward's FLOPs as an H100. Another card may issue a tenth more, and has no other target.
ON_HOPPER = {
    "tiny": (4.00, 7.61),
    "short": (1.65, 2.17),
    "chat": (1.10, 1.17),
    "skewed": (1.03, 1.08),
    "single": (1.01, 1.02),
    "tree": (1.02, 1.04),
}
# One document of 2,048. Heads, key heads, the two sizes and dropout, then the targets on Hopper and elsewhere:
# forward and backward FLOPs over the useful ones, and the backward's bytes read over those of q, k, v and the output.
SHAPES = {
    "Llama": ((4, 1, 128, 128, 0.0), (1.07, 1.07, 10), (1.07, 1.1, 16)),
    "Phi-3": ((2, 2, 96, 96, 0.0), (1.1, 1.1, 10), (1.1, 1.1, 16)),
    "DeepSeek": ((2, 2, 192, 128, 0.0), (1.1, 1.1, 12), (1.1, 1.1, 25)),
    "Qwen3.5": ((2, 1, 256, 256, 0.0), (1.07, 1.07, 14), (1.07, 1.1, 25)),
    "Gemma 4": ((2, 1, 512, 512, 0.0), (1.55, 1.5, 40), (1.55, 1.9, 60)),
    "dropout": ((2, 2, 64, 64, 0.1), (1.1, 1.1, 10), (1.1, 1.1, 16)),
}


def draw(median, sigma, leading):
    random, found = np.random.default_rng(0), [leading] if leading else []
    while sum(found) < 4096:
        drawn = int(random.lognormal(np.log(median), sigma)) if sigma else median
        found.append(min(max(1, drawn), 4096 - sum(found)))
    return found


def count(lengths, parents=None, heads=4, key_heads=1, size=128, value_size=128, dropout=0.0):
    import gpusim

    rows = (heads, size), (key_heads, size), (key_heads, value_size)
    inputs = [torch.randn(sum(lengths), *row).bfloat16().cuda().requires_grad_() for row in rows]
    offsets, tree = torch.tensor([0, *lengths]).cumsum(0).int().cuda(), parents and torch.tensor(parents).cuda()
    with gpusim.launches() as forward:
        out = packattn.varlen_attention(*inputs, offsets, parents=tree, dropout_p=dropout)
    with gpusim.launches() as backward:
        torch.autograd.grad(out, inputs, torch.randn_like(out))

    def total(launches, counter):
        return sum(launch[counter] for launch in launches)

    pairs = heads * (sum(n * (n + 1) // 2 for n in lengths) + (lengths[0] * sum(lengths[1:]) if parents else 0))
    gradients = sum(tensor.nbytes for tensor in inputs)
    return {
        "forward": total(forward, "tensor_flops") / (2 * pairs * (size + value_size)),
        "backward": total(backward, "tensor_flops") / (2 * pairs * (3 * size + 2 * value_size)),
        "written": total(backward, "bytes_written") / gradients,
        "launches": len(forward) + len(backward),
        "read": total(backward, "bytes_read") / (gradients + out.nbytes),
    }


def assert_within(counts, names, targets):
    print(counts)
    for name, target in zip(names, targets, strict=True):
        # Below 1 is less than the job needs: the work ran somewhere that is not counted.
        assert 0.99 <= counts[name] <= target, name


def is_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.parametrize("name", ON_HOPPER)
def test_work_by_workload(name):
    counts = count(draw(*WORKLOADS[name][0])) if name in WORKLOADS else count(*TREE)
    if is_hopper() and name in WORKLOADS:
        assert_within(counts, ("forward", "backward", "written", "launches"), WORKLOADS[name][1])
    else:
        assert_within(counts, ("forward", "backward"), [round(1.1 * figure, 2) for figure in ON_HOPPER[name]])


@pytest.mark.parametrize("name", SHAPES)
def test_work_by_head_shape(name):
    shape, on_hopper, elsewhere = SHAPES[name]
    assert_within(count([2048], None, *shape), ("forward", "backward", "read"), on_hopper if is_hopper() else elsewhere)
