"""Says which code a result measured. As a program, it says whether saved results measured the kernels that are here."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import packattn
from packattn import _C

ROOT = Path(__file__).resolve().parents[1]
KERNELS = {"cpu": ["csrc/cpu"], "cuda": ["csrc/cuda", "triton_kernels"]}
SOURCES = (".cpp", ".cu", ".cuh", ".h", ".py")
DIGITS = 12


def sources(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.suffix in SOURCES)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def kernel_checksum(device: str, root: Path = ROOT) -> str:
    """Of the names and contents of the sources of one device's kernels."""
    digest = hashlib.sha256()
    for folder in KERNELS[device]:
        for name, content in sorted(sources(root / folder).items()):
            digest.update(f"{folder}/{name} {len(content)}\n".encode() + content)
    return digest.hexdigest()[:DIGITS]


def commit(root: Path = ROOT) -> str | None:
    """With "-dirty" if anything but results and pages has changed. A copy with no .git takes `BENCH_COMMIT`."""
    if not (root / ".git").exists() or not shutil.which("git"):
        return os.environ.get("BENCH_COMMIT") or None

    def git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", root, *arguments], capture_output=True, text=True).stdout.strip()

    code = ("bench", "cmake", "csrc", "python", "triton_kernels", "CMakeLists.txt", ":!bench/results")
    changes = git("status", "--porcelain", "--", *code)
    head = git("rev-parse", "--verify", "--quiet", "--short", "HEAD") or os.environ.get("BENCH_COMMIT")
    return head + "-dirty" * bool(changes) if head else None


def is_installed(root: Path = ROOT) -> bool:
    """Whether the packattn that Python imports has this tree's Python and Triton sources."""
    package = Path(packattn.__file__).parent
    kernels = {f"triton_kernels/{name}": content for name, content in sources(root / "triton_kernels").items()}
    return package == root / "python/packattn" or sources(package) == sources(root / "python/packattn") | kernels


def source(device: str) -> dict[str, str | None]:
    """This tree says nothing of a packattn that was installed from another."""
    known = is_installed()
    return {
        "commit": commit() if known else None,
        "kernels": kernel_checksum(device) if known else None,
        "module": hashlib.sha256(Path(_C.__file__).read_bytes()).hexdigest()[:DIGITS],
    }


def describe_source(run: dict[str, Any]) -> str:
    found = run.get("source", {})
    if "module" in found and not found["kernels"]:
        return "commit and kernels unknown, because the installed packattn is not this tree's"
    return f"commit {found.get('commit') or 'not recorded'}, kernels {found.get('kernels') or 'not recorded'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, metavar="RESULTS.json")
    paths = parser.parse_args().results
    here = {device: kernel_checksum(device) for device in KERNELS}
    print(f"Here: commit {commit() or 'unknown'}, CPU kernels {here['cpu']}, GPU kernels {here['cuda']}")
    for path in paths:
        try:
            run = json.loads(path.read_text(encoding="utf-8"))
            kernels = run.get("source", {}).get("kernels")
        except (OSError, ValueError, AttributeError) as error:
            parser.error(f"{path} is not a result of the benchmark: {error}")
        verdict = ": the same as here" if kernels in here.values() else ": not those that are here"
        print(f"{path}: {describe_source(run)}{verdict if kernels else ''}")


if __name__ == "__main__":
    main()
