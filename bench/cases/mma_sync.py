"""Holds packattn to the kernels that an A100 gets, on a card that has newer matrix instructions.

It is a pytest plugin too: `PYTHONPATH=bench pytest -p cases.mma_sync -k cuda`.
"""

import os

from packattn.core import machine

AMPERE = 80
# Hopper has wgmma, and the cards from a B200 up to an RTX 50 have tcgen05. The others use mma.sync by themselves.
NEWER_INSTRUCTIONS = range(90, 120)
_real_architecture = machine.architecture


def hold() -> None:
    """Call this before packattn's first use of a GPU. It lasts for the process, and holds every Triton kernel in it."""
    os.environ |= {"DISABLE_MMA_V3": "1", "DISABLE_MMA_V5": "1"}
    machine.architecture = lambda device: (
        AMPERE if (found := _real_architecture(device)) in NEWER_INSTRUCTIONS else found
    )


def pytest_configure() -> None:
    hold()
