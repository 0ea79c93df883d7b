"""Named changes to the standard shape, and the speed-up that is sought on each."""

from dataclasses import replace
from typing import Any

from cases.workloads import STANDARD_SHAPES, WORKLOADS, Shape, sized

# Against FlashAttention-2, over all the workloads.
MMA_SYNC_MEAN_TARGET = 1.5
# Against SDPA, since no FlashAttention has that head size.
SIZE_512_TARGET = 2


def variants(base: Shape) -> dict[str, dict[str, dict[str, Any]]]:
    """Changes to a shape, by group and by name."""
    return {
        "shapes": {
            "size-256": sized(256),
            "small-heads": {"heads": 9, "key_heads": 3, **sized(64)},
            "equal-heads": {"key_heads": base.heads},
            "small-pack": {"tokens": 2048},
            "large-pack": {"tokens": 163840},
            "non-causal": {"causal": False},
        },
        "options": {
            "window": {"window": 256},
            "softcap": {"softcap": 30.0},
            "sinks": {"sinks": True},
            "dropout": {"dropout": 0.1},
            "value-size": {"head_size": 192, "value_size": 128},
            "prefixes": {"prefixes": True},
        },
        "corners": {
            "fp16": {"dtype": "float16"},
            "size-32": sized(32),
            "size-72": sized(72),
            "size-80": sized(80),
            "size-96": sized(96),
            "size-512": sized(512),
            "one-key-head": {"key_heads": 1},
            "strided": {"strided": True},
        },
        "realistic": {
            "real-activations": {"real_activations": True},
            "backward-loop": {"backward_loop": True},
        },
    }


def vary(base: Shape, names: list[str]) -> dict[str, Shape]:
    """The shapes that `names` select, in that order: variants, groups of them, `all` or `standard`."""
    found = {}
    for wanted in names:
        if wanted == "standard":
            found[wanted] = base
        for group, members in variants(base).items():
            found |= {name: replace(base, **members[name]) for name in members if wanted in (name, group, "all")}
    return found


def target(shape: Shape, workload: str) -> float:
    if shape in STANDARD_SHAPES[shape.device]:
        return WORKLOADS[workload].targets[shape.device]
    # Elsewhere the aim is to be no slower than any peer.
    return SIZE_512_TARGET if shape == replace(STANDARD_SHAPES["cuda"][0], **sized(512)) else 1


def mean_target(shape: Shape, workloads: list[str]) -> float | None:
    held = replace(STANDARD_SHAPES["cuda"][0], mma_sync=True)
    return MMA_SYNC_MEAN_TARGET if shape == held and set(workloads) == set(WORKLOADS) else None
