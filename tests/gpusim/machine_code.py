"""Checks Hopper's machine code for faults that its PTX cannot show, on every path through each kernel.

One is a register that is touched while a wgmma that uses it is in flight. The other is a register beyond those that the
warp has at that point, which setmaxnreg changes.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# A wait leaves fewer groups pending than this, so older ones need not be told apart.
MOST_GROUPS = 8
REGISTER = re.compile(r"\bR(\d+)")


class Instruction(NamedTuple):
    address: str
    guarded: bool
    name: str
    operands: str

    def __str__(self) -> str:
        return f"{self.name} {self.operands} at 0x{self.address}"


class Kernel(NamedTuple):
    name: str
    registers: int
    """How many each thread starts with."""
    instructions: list[Instruction]
    labels: dict[str, int]


class Product(NamedTuple):
    """The registers of one wgmma. `left` is empty if that operand is in shared memory."""

    sums: range
    left: range


class State(NamedTuple):
    """What a warp carries along a path."""

    registers: int
    granted: int
    """The registers that it will have once it leaves the loop in which it asks for more."""
    groups: tuple[frozenset[Product], ...]
    """The products in flight, oldest first. The last group has not been committed."""


def tool(name: str) -> Path:
    """Triton brings these, and pip's nvcc does not."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise SystemExit(f"{name} comes with Triton, which is not installed")
    return Path(spec.origin).parent / "backends/nvidia/bin" / name


def listings(path: Path) -> Iterator[str]:
    """The disassembly of a cubin, or of each one for Hopper in a library."""
    if path.suffix == ".cubin":
        yield subprocess.run([tool("nvdisasm"), path], capture_output=True, text=True, check=True).stdout
        return
    with tempfile.TemporaryDirectory() as folder:
        command: list[str | Path] = [tool("cuobjdump"), "--extract-elf", "all", path.resolve()]
        subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        for cubin in sorted(Path(folder).glob("*.sm_90*.cubin")):
            yield from listings(cubin)


def read_kernels(listing: str) -> Iterator[Kernel]:
    """Those that have a wgmma or a setmaxnreg."""
    counts = dict(re.findall(r"EIATTR_REGCOUNT.*?index@\((\S+)\)\s+\S+\s+\.word\s+(\w+)", listing, re.S))
    for name, text in re.findall(r"^\.text\.(\S+):$(.*?)(?=^//---|\Z)", listing, re.M | re.S):
        if "GMMA" not in text and "USETMAXREG" not in text:
            continue
        kernel = Kernel(name, int(counts[name], 16), [], {})
        for label, address, guard, operation, operands in re.findall(
            r"^(?:(\S+):$| +/\*(\w+)\*/ +(@\S+ )?([\w.]+)(.*);)", text, re.M
        ):
            if label:
                kernel.labels[label] = len(kernel.instructions)
            else:
                kernel.instructions.append(Instruction(address, bool(guard), operation, operands.strip()))
        yield kernel


def product_of(instruction: Instruction) -> Product:
    shape = re.match(r"\wGMMA\.64x(\d+)x\d+\.(\w+)", instruction.name)
    if not shape:
        raise ValueError(f"cannot read {instruction}")
    count = int(shape[1]) // (4 if shape[2] == "F16" else 2)
    sums, left = (REGISTER.match(operand) for operand in instruction.operands.split(", ")[:2])
    return Product(
        range(int(sums[1]), int(sums[1]) + count) if sums else range(0),
        range(int(left[1]), int(left[1]) + 4) if left else range(0),
    )


def registers_of(instruction: Instruction) -> tuple[set[int], set[int]]:
    """Those that it touches, and those that it writes.

    Outside a wgmma, an operand's first register stands for all of it. It lies within four aligned registers, and a
    product's operands and a warp's share are whole fours.
    """
    if "GMMA" in instruction.name:
        sums, left = product_of(instruction)
        return {*sums, *left, *map(int, REGISTER.findall(instruction.operands))}, {*sums}
    # A result comes first, after any predicates. A comparison has no other, and a store starts with its address.
    result = "SETP" not in instruction.name and re.match(r"(?:P\w, )*R(\d+)", instruction.operands)
    return {*map(int, REGISTER.findall(instruction.operands))}, {int(result[1])} if result else set()


def find_faults(instruction: Instruction, state: State) -> Iterator[str]:
    """Products may follow each other into the same sums. A left operand may be read, as the backward reads P."""
    touched, written = registers_of(instruction)
    own = product_of(instruction) if "GMMA" in instruction.name else None
    for product in (product for group in state.groups for product in group):
        others = {*own.left} if own and own.sums == product.sums else touched
        if busy := others.intersection(product.sums) | written.intersection(product.left):
            yield f"{instruction} touches R{min(busy)} while a wgmma that uses it is in flight"
    if max(touched, default=0) >= state.registers:
        yield f"{instruction} uses R{max(touched)}, and the warp has {state.registers} registers"


def execute(instruction: Instruction, state: State) -> State:
    name, groups = instruction.name, state.groups
    if "GMMA" in name:
        groups = (*groups[:-1], groups[-1] | {product_of(instruction)})
        if "gsb" in instruction.operands:  # a commit
            groups = (*groups, frozenset())
        if len(groups) > MOST_GROUPS + 1:
            groups = (groups[0] | groups[1], *groups[2:])
    elif name.startswith("WARPGROUP.DEPBAR"):
        groups = groups[-1 - int(instruction.operands.split()[-1], 16) :]
    elif name.startswith("USETMAXREG"):
        count = int(instruction.operands.split()[-1], 16)
        return State(count if "DEALLOC" in name else state.registers, count, groups)
    return state._replace(groups=groups)


def follow(kernel: Kernel, index: int, state: State) -> Iterator[tuple[int, State]]:
    """Where a warp may be after one instruction. A call is taken to return in the state in which it was made."""
    instruction = kernel.instructions[index]
    kind, operands = instruction.name.partition(".")[0], instruction.operands
    if kind in ("BRA", "BRX", "BRXU", "JMP", "JMX") or instruction.name.startswith("CALL.REL"):
        targets = re.search(r'`\((\S+)\)|BRANCH_TARGETS ([^"]+)', operands)
        if not targets:
            raise ValueError(f"cannot tell where {instruction} goes")
        for label in (targets[1] or targets[2]).split(","):
            yield kernel.labels[label], state
        if kind == "CALL":
            yield index + 1, state
        elif instruction.guarded or (kind == "BRA" and not operands.startswith("`")):
            yield index + 1, state._replace(registers=state.granted)
        return
    if kind not in ("EXIT", "RET", "BPT"):
        yield index + 1, execute(instruction, state)
    if instruction.guarded:
        yield index + 1, state


def check_kernel(kernel: Kernel) -> list[str]:
    registers = -(-kernel.registers // 8) * 8  # as they are handed out
    start = 0, State(registers, registers, (frozenset(),))
    seen, waiting = {start}, [start]
    faults: set[tuple[int, str]] = set()
    while waiting:
        index, state = waiting.pop()
        faults.update((index, fault) for fault in find_faults(kernel.instructions[index], state))
        following = set(follow(kernel, index, state)) - seen
        seen |= following
        waiting += following
    reached = {index for index, _ in seen}
    for index, instruction in enumerate(kernel.instructions):
        if "GMMA" in instruction.name and index not in reached:
            faults.add((index, f"found no path to {instruction}, so it is unchecked"))
    return [f"{kernel.name}: {fault}" for _, fault in sorted(faults)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a cubin, a folder of them, or a library")
    failed = False
    for path in parser.parse_args().paths:
        if not path.exists():
            parser.error(f"there is no {path}")
        count = 0
        for file in sorted(path.rglob("*.cubin")) if path.is_dir() else [path]:
            try:
                kernels = [kernel for listing in listings(file) for kernel in read_kernels(listing)]
            except subprocess.CalledProcessError as error:
                kernels, failed = [], True
                print(f"{file}: cannot be read, and is unchecked: {error.stderr.strip()}")
            for kernel in kernels:
                count += 1
                for fault in check_kernel(kernel):
                    failed = True
                    print(f"{file}: {fault}")
        print(f"{path}: checked {count} kernels that have a wgmma or a setmaxnreg")
        failed |= not count
    sys.exit(failed)


if __name__ == "__main__":
    main()
