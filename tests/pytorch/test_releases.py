"""What other releases bring: packattn's earlier exported programs, and a torch that has dropped a private name."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import packattn
from packattn.compat import find

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("path", sorted(DATA.glob("program-*.pt2")), ids=lambda path: path.stem)
def test_a_program_that_an_earlier_release_exported_gives_the_same_results(path):
    extra = {"results": ""}
    program = torch.export.load(path, extra_files=extra)
    expected = [torch.tensor(result) for result in ast.literal_eval(extra["results"])]
    for each in (program, program.run_decompositions()):
        torch.testing.assert_close(list(each.module()(*program.example_inputs[0])), expected)


def test_private_names_stand_only_under_compat():
    private = re.compile(
        r"\b(torch|triton|forward_ad|DTensor)(\.\w+)*\._[A-Za-z]|from (torch|triton)\S* import _[A-Za-z]"
    )
    root = Path(packattn.__file__).parent
    sources = [path for path in root.rglob("*.py") if not {"compat", "hf"} & set(path.relative_to(root).parts)]
    assert [str(path) for path in sources if private.search(path.read_text())] == []


def test_a_missing_name_raises_when_it_is_used_or_is_replaced():
    missing = find("torch._C:_no_such_name", "a feature")
    with pytest.raises(NotImplementedError, match=r"a feature needs torch\._C:_no_such_name"):
        missing()
    with pytest.warns(UserWarning, match="a feature needs"):
        assert find("torch._no_such_module:name", "a feature", len) is len


WITHOUT_PRIVATE_NAMES = """
import pkgutil, sys
sys.modules["transformers"] = None
import torch

resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name + "_is_gone")
import packattn

value = torch.ones(5, 1, 4, requires_grad=True)
arguments = torch.zeros(5, 1, 4), torch.zeros(5, 1, 4), value, torch.tensor([0, 2, 5]), None, False
packattn.varlen_attention(*arguments).sum().backward()
torch.testing.assert_close(value.grad, torch.ones(5, 1, 4))
try:
    packattn.varlen_attention(*(each.to("meta") for each in arguments[:4]))
except NotImplementedError as error:
    print(error)
"""


def test_eager_attention_outlives_every_private_name():
    run = subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "which this release of torch lacks" in run.stdout and "is turned off" in run.stderr
