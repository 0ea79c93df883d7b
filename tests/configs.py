"""The head shapes and options that the tests share. On a GPU each costs seconds of Triton compilation, so they are few.

Lengths, causality, windows and the positive values of scale, softcap and dropout compile nothing: vary them freely.
"""

import pytest
import torch

from oracle import make_case

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
EXTRAS = {"softcap": 5.0, "sinks": True, "grad_lse": True}

CONFIGS = {
    # Each group size is packed into tiles in its own way.
    "plain": dict(dtype=bf16, heads=2, key_heads=2, head_size=64),
    "fp16": dict(dtype=fp16, heads=4, key_heads=2, head_size=64),
    "group3": dict(dtype=bf16, heads=9, key_heads=3, head_size=64),
    "size128": dict(dtype=bf16, heads=4, key_heads=1, head_size=128),
    "group7": dict(dtype=fp16, heads=7, key_heads=1, head_size=96),
    "group8": dict(dtype=bf16, heads=8, key_heads=1, head_size=40, value_size=72),
    "group16": dict(dtype=bf16, heads=16, key_heads=1, head_size=8),
    "size192": dict(dtype=bf16, heads=1, key_heads=1, head_size=192, value_size=128),
    "size256": dict(dtype=bf16, heads=2, key_heads=1, head_size=256),
    "size512": dict(dtype=bf16, heads=1, key_heads=1, head_size=512),
    "dropout": dict(dtype=bf16, heads=2, key_heads=1, head_size=64, dropout_p=0.25),
    "extras": dict(dtype=bf16, heads=4, key_heads=2, head_size=64, **EXTRAS),
    "sinks": dict(dtype=fp16, heads=2, key_heads=2, head_size=128, sinks=True, grad_lse=True),
    # The tuned kernels multiply these sizes in two parts.
    "everything80": dict(dtype=bf16, heads=4, key_heads=2, head_size=80, dropout_p=0.1, **EXTRAS),
    "everything192": dict(dtype=fp16, heads=2, key_heads=1, head_size=192, value_size=128, dropout_p=0.1, **EXTRAS),
    # The portable GPU kernels serve these.
    "fp32": dict(dtype=fp32, heads=2, key_heads=1, head_size=32),
    "size1": dict(dtype=bf16, heads=2, key_heads=2, head_size=1),
    "odd": dict(dtype=fp16, heads=3, key_heads=1, head_size=65, value_size=33),
    "alibi": dict(dtype=bf16, heads=4, key_heads=2, head_size=64, alibi="by_head"),
    "everything": dict(dtype=fp32, heads=4, key_heads=2, head_size=20, value_size=7, dropout_p=0.1, **EXTRAS),
}
WITHOUT_DROPOUT = [name for name, config in CONFIGS.items() if "dropout_p" not in config]
WITH_DROPOUT = [name for name in CONFIGS if name not in WITHOUT_DROPOUT]
# One for each way through the kernels.
MAIN = ["plain", "size128", "extras", "fp32"]
EVERY_ARCH = ["plain", "size128", "size256", "extras", "fp32"]
# A head shape for each size that the CUDA forwards are built for, and some between. A forward alone compiles nothing.
FORWARD_SHAPES = {
    "64": dict(heads=2, key_heads=2, head_size=64),
    "96": dict(heads=3, key_heads=1, head_size=96),
    "128": dict(heads=2, key_heads=1, head_size=128),
    "192_128": dict(heads=2, key_heads=1, head_size=192, value_size=128),
    "256": dict(heads=1, key_heads=1, head_size=160, value_size=256),
    "384_392": dict(heads=1, key_heads=1, head_size=384, value_size=392),
    "512": dict(heads=2, key_heads=1, head_size=512),
    "80_72_group7": dict(heads=7, key_heads=1, head_size=80, value_size=72),
    "456_264_group8": dict(heads=8, key_heads=1, head_size=456, value_size=264),
}


def build(config, device, lengths, key_lengths=None, **changes):
    return make_case(lengths, key_lengths, device=device, **(CONFIGS[config] | changes))


def each_config(names=tuple(CONFIGS), every_arch=()):
    """Parametrise a test over `config`, and mark those to repeat on each GPU architecture.

    Under `--dist loadgroup` one worker takes each config, and so compiles it once. A test that compiles more kernels
    adds an `xdist_group` of its own, which splits it off.
    """
    marks = {name: [pytest.mark.xdist_group(name)] + [pytest.mark.every_arch] * (name in every_arch) for name in names}
    return pytest.mark.parametrize("config", [pytest.param(name, marks=marks[name]) for name in names])
