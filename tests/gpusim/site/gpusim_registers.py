"""Adds to a Triton kernel's PTX what the clock needs of its machine code: how many registers it got, and its spills."""

import re
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

# A label or a branch, in nvdisasm's listing.
BLOCK_END = re.compile(r"^\.L_\w+:|\b(?:BRA|BRX|EXIT)\b", re.M)
PTX_LINE = re.compile(r'"\.nv_debug_ptx_txt", line (\d+)')
SPILL = re.compile(r"\b(LD|ST)L\b(\S*)")


def spills(listing: str) -> dict[int, list[str]]:
    """The simulator's own instruction for each local load and store, by the line of PTX that it goes before.

    A spill has no line of its own, and ptxas moves its neighbours about. So it takes the middle line of its block.
    """
    found = defaultdict(list)
    for block in BLOCK_END.split(listing):
        lines = [int(line) for line in PTX_LINE.findall(block)]
        for verb, suffix in SPILL.findall(block) if lines else ():
            words = 4 if ".128" in suffix else 2 if ".64" in suffix else 1
            found[statistics.median_low(lines)].append(f"spill.{verb.lower()}.x{words};")
    return found


def with_registers(ptx: str, cubin: bytes) -> str:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)

        def output(*command: str) -> str:
            return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout

        usage = output(knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
        registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
        listing = output(knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx") if int(stack) else ""
    lines = ptx.split("\n")
    for number, added in spills(listing).items():
        lines[number - 1] = " ".join([*added, lines[number - 1]])
    return re.sub(r"(?m)^\.(reqntid|maxntid)", rf".maxnreg {registers} \g<0>", "\n".join(lines), count=1)
