"""The README and the manual: their Python runs, and their commands and links name what exists."""

import ast
import contextlib
import functools
import importlib.util
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/*/*.md")])
}
BLOCK = re.compile(r"^(?P<indent> *)(?P<fence>```+|~~~+) *(?P<name>[^\n]*)\n(?P<body>.*?)^ *(?P=fence)", re.M | re.S)
SHELLS = ("bash", "sh")
DOWNLOAD = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODERS = re.compile(r"(cross-encoder|sentence-transformers)/[\w-]*MiniLM[\w-]*")
FOLDERS = (".ci/", "bench/", "cmake/", "csrc/", "docs/", "examples/", "python/", "tests/", "triton_kernels/")


def blocks(page):
    """Each fence's name and text. Blank lines in front make a traceback point at the page's own line."""
    for block in BLOCK.finditer(PAGES[page]):
        padding = "\n" * PAGES[page].count("\n", 0, block.start("body"))
        yield block["name"], padding + re.sub(f"(?m)^{block['indent']}", "", block["body"])


def snippets(page):
    return [text for name, text in blocks(page) if name == "python"]


def run_snippets(page, model_folder):
    """A page's snippets share their names, in order. A tiny model stands in for the download."""
    # Dynamo alone decides whether a model compiles whole, and Inductor would take a minute more.
    backend = "eager" if any(DOWNLOAD in text for text in snippets(page)) else "inductor"
    names = {"__name__": "__main__"}
    with mock.patch("torch.compile", functools.partial(torch.compile, backend=backend)):
        for text in snippets(page):
            source = ENCODERS.sub(f"{model_folder}/encoder", text.replace(DOWNLOAD, model_folder))
            exec(compile(source, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_snippets_run(page, tiny_model, fresh_compiler, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if not re.search("init_process_group|init_device_mesh", "".join(snippets(page))):
        return run_snippets(page, tiny_model)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # one GPU cannot hold two ranks
    run = subprocess.run([*torchrun, "--nproc-per-node=2", __file__, page, tiny_model], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def is_python(text):
    try:
        return any(isinstance(node, ast.Call | ast.Import | ast.ImportFrom) for node in ast.walk(ast.parse(text)))
    except SyntaxError:
        return ">>> " in text


@pytest.mark.parametrize("page", PAGES)
def test_no_snippet_escapes_by_its_fence(page):
    for name, text in blocks(page):
        assert name in ("python", *SHELLS, "text", "")
        assert name == "python" or not is_python(text), text.strip()


def prose(page):
    return BLOCK.sub("", PAGES[page])


def commands(page):
    """The words of each command in a shell block, and of each piece of code within a sentence."""
    lines = [line for name, text in blocks(page) if name in SHELLS for line in text.replace("\\\n", "").splitlines()]
    for line in lines + re.findall(r"`((?:\w+=\S+ )*(?:python|pip|pytest|torchrun|[\w.]+/)[^`]*)`", prose(page)):
        yield from filter(None, (shlex.split(part, comments=True) for part in line.split("&&")))


def options_of(program, arguments):
    """An argument such as `--model`, or a subcommand, may bring options of its own."""
    command = [word for word in arguments[:1] if word.isalpha()]
    with (
        mock.patch.multiple(
            sys, argv=[str(program), *command, "--help", *arguments], path=[str(program.parent), *sys.path]
        ),
        contextlib.redirect_stdout(io.StringIO()) as usage,
        pytest.raises(SystemExit),
    ):
        runpy.run_path(str(program), run_name="__main__")
    return set(re.findall(r"--[\w-]+", usage.getvalue()))


def program_named(word, before):
    if (before, word) == ("-m", "packattn"):
        return Path(importlib.util.find_spec("packattn.__main__").origin)
    return ROOT / word if word.endswith(".py") and word.startswith(FOLDERS) else None


@pytest.mark.parametrize("page", PAGES)
def test_commands_name_files_options_and_extras_that_exist(page):
    extras = re.search(r"optional-dependencies]\n(.*?)\n\n", (ROOT / "pyproject.toml").read_text(), re.S)[1]
    for words in commands(page):
        for index, word in enumerate(words):
            if word.startswith(FOLDERS):
                assert [*ROOT.glob(word.rstrip("/")), *ROOT.glob(f"{word}.*")], word  # `--out` takes a stem
            if "pip" in words and (named := re.search(r"\[(.+)]", word)):
                assert set(named[1].split(",")) <= set(re.findall(r"(?m)^(\w+) =", extras)), word
            arguments = words[index + 1 :]
            if (word, *arguments[:1]) == ("packattn", "run"):  # The options after it are another program's.
                continue
            options = {argument.partition("=")[0] for argument in arguments if argument.startswith("--")}
            if options and "pytest" not in words and (program := program_named(word, words[index - 1])):
                assert options <= options_of(program, arguments), words


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", prose(page))):
        path = ((ROOT / page).parent / target).resolve() if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall("(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


if __name__ == "__main__":  # a rank under torchrun
    run_snippets(*sys.argv[1:])
    # DDP keeps gloo's threads alive, and one that drops its last tensor as Python shuts down aborts the process.
    os._exit(0)
