"""The share of a card that is simulated, the same share of a case, and how to start the simulator as that."""

import os
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import torch

from cases.workloads import Case
from packattn import _C
from provenance import ROOT

# The compute capability and the multiprocessors.
CARDS = {"H100": (90, 132), "A100": (80, 108)}
# These divide both cards evenly. A smaller share overstates the work that does not grow with the heads.
USUAL_PARTS = (4, 3, 2, 1)
MAX_PARTS = 16
LAUNCH_TIMEOUT = 3600


class Share(NamedTuple):
    """One of a card's equal parts, which is given one part of the heads."""

    card: str
    parts: int

    @property
    def multiprocessors(self) -> int:
        return CARDS[self.card][1] // self.parts

    @property
    def scale(self) -> float:
        """From the share's time to the card's. It is less than 1 where the multiprocessors were rounded down."""
        return self.multiprocessors * self.parts / CARDS[self.card][1]

    def of(self, case: Case) -> Case:
        heads, key_heads = case.shape.heads // self.parts, case.shape.key_heads // self.parts
        return replace(case, shape=replace(case.shape, heads=heads, key_heads=key_heads))


def choose_share(card: str, parts: int | None, cases: list[Case]) -> Share:
    counts = {case.shape.key_heads for case in cases}
    if parts is None:
        return Share(card, next(each for each in USUAL_PARTS if not any(count % each for count in counts)))
    if parts > MAX_PARTS:
        raise ValueError(f"--parts must be at most {MAX_PARTS}")
    if uneven := [count for count in counts if count % parts]:
        raise ValueError(f"--parts ({parts}) must divide the key heads ({min(uneven)})")
    return Share(card, parts)


def require_simulator() -> None:
    if not (torch.version.cuda or "").startswith("13."):
        raise ValueError("--modelled needs a CUDA 13 build of torch")
    if "libcudart" not in subprocess.run(["ldd", _C.__file__], capture_output=True, text=True).stdout:
        raise ValueError("--modelled needs packattn built for the simulator: tests/gpusim/run pip install '.[bench]'")


def enter_simulator(share: Share, command: list[str]) -> None:
    """Set the clock for the processes that this one starts. Off the simulator, become the Python command on it."""
    architecture = CARDS[share.card][0]
    os.environ |= {"GPUSIM_CLOCK": "1", "GPUSIM_ARCH": str(architecture), "GPUSIM_SMS": str(share.multiprocessors)}
    os.environ.setdefault("GPUSIM_TIMEOUT", str(LAUNCH_TIMEOUT))
    if not os.environ.get("GPUSIM"):
        os.execvp("bash", ["bash", str(ROOT / "tests/gpusim/run"), sys.executable, *command])
