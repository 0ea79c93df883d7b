"""Results say which code they measured, the README says what they say, and old ones still open."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import provenance
import report
from peers import PEERS
from reporting.ratios import grouped, speedup

ROOT = Path(__file__).parents[2]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.delenv("BENCH_COMMIT", raising=False)
    for name in ("csrc/cpu/a.cpp", "csrc/cuda/b.cuh", "triton_kernels/hopper/c.py", "python/packattn/__init__.py"):
        write(tmp_path / "tree" / name, name)
    return tmp_path / "tree"


def test_a_checksum_follows_its_devices_kernels_and_nothing_else(tree):
    def checksums(root=tree):
        return [provenance.kernel_checksum(device, root) for device in ("cpu", "cuda")]

    cpu, gpu = checksums()
    write(tree / "triton_kernels/__pycache__/c.pyc", "compiled")
    assert checksums(shutil.copytree(tree, tree.with_name("elsewhere"))) == [cpu, gpu]
    seen = {gpu}
    for name in ("csrc/cuda/b.cuh", "triton_kernels/hopper/c.py", "triton_kernels/new/d.py"):
        write(tree / name, "changed")
        assert checksums()[0] == cpu and checksums()[1] not in seen
        seen.add(checksums()[1])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_marked_when_code_has_changed_and_given_where_there_is_no_git(tree, monkeypatch):
    def git(*arguments):
        person = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *person, "-C", tree, *arguments], text=True).strip()

    assert provenance.commit(tree) is None
    monkeypatch.setenv("BENCH_COMMIT", "abc1234")
    assert provenance.commit(tree) == "abc1234"
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Start")
    write(tree / "bench/results/gpu.json", "{}")
    assert provenance.commit(tree) == git("rev-parse", "--short", "HEAD")
    write(tree / "csrc/cuda/b.cuh", "changed")
    assert provenance.commit(tree) == git("rev-parse", "--short", "HEAD") + "-dirty"


def test_a_package_from_another_tree_is_not_given_this_ones_commit(tree, monkeypatch):
    installed = shutil.copytree(tree / "python/packattn", tree.with_name("installed"))
    shutil.copytree(tree / "triton_kernels", installed / "triton_kernels")
    monkeypatch.setattr(provenance.packattn, "__file__", str(installed / "__init__.py"))
    assert provenance.is_installed(tree)
    write(tree / "triton_kernels/hopper/c.py", "changed")
    assert not provenance.is_installed(tree)
    assert "is not this tree's" in provenance.describe_source({"source": provenance.source("cuda")})


def test_results_from_before_the_commit_was_recorded_still_open(tmp_path, monkeypatch):
    path = Path(shutil.copy(ROOT / "tests/data/results-0.1.0.json", tmp_path))
    monkeypatch.setattr(sys, "argv", ["report.py", str(path)])
    report.main()
    text = path.with_suffix(".md").read_text(encoding="utf-8")
    assert "commit not recorded" in text and "2.88x" in text and "Not timed: flash-3" in text
    assert path.with_suffix(".png").exists()


@pytest.mark.parametrize(("name", "rows"), [("gpu", ["H100, bf16"]), ("cpu", ["cores, fp32", "cores, bf16"])])
def test_the_readme_gives_the_saved_figures_and_their_commit(name, rows):
    run = json.loads((ROOT / f"bench/results/{name}.json").read_text(encoding="utf-8"))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for row, results in zip(rows, grouped(run["results"]).values(), strict=False):
        figures = " | ".join(f"{speedup(result, 'both'):.2f}" for result in results)
        mean = report.mean_speedup(results, "both")
        assert f"{row} | {run['source']['commit']} | {figures} | **{mean:.2f}** |" in readme


def test_the_docs_name_the_gpu_peers_that_ran_and_those_that_did_not():
    run = json.loads((ROOT / "bench/results/gpu.json").read_text(encoding="utf-8"))
    page = (ROOT / "docs/status.md").read_text(encoding="utf-8")
    ran = set(report.peers_timed(next(iter(grouped(run["results"]).values())))[0])
    timed, absent = (
        set(re.findall(r"`([\w-]+)`", re.search(rf"\*\*{title}:\*\*(.*?)\n[-\n]", page, re.S)[1]))
        for title in ("Timed on the H100", "Not timed")
    )
    # The last two stand aside on these workloads by design.
    assert timed == ran and absent == PEERS.keys() - ran - {"sdpa-mask", "eager-loop"}
