"""`python -m packattn`."""

import subprocess
import sys

import pytest
import torch

from packattn import __main__ as command


def test_it_runs_without_transformers_and_triton():
    script = "import runpy, sys; sys.modules.update(transformers=None, triton=None)\n"
    script += "runpy.run_module('packattn', run_name='__main__')"
    run = subprocess.run([sys.executable, "-c", script, "--device", "cpu"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"torch {torch.__version__}" in run.stdout
    assert "Build: CPU kernels" in run.stdout


def test_it_names_and_checks_a_kernel_for_each_dtype(device, capsys):
    assert command.main(["--device", device]) == 0
    output = capsys.readouterr().out
    assert output.count("self-check passed") == 4 * (torch.cuda.device_count() if device == "cuda" else 1)
    assert "float64   PyTorch reference" in output


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_kernel_fails_the_self_check(monkeypatch, capsys, factor):
    right = command.varlen_attention
    monkeypatch.setattr(command, "varlen_attention", lambda *arguments: right(*arguments) * factor)
    assert command.main(["--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 4


def test_a_missing_tool_is_reported_in_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(command.table, "choose_forward", lambda signature: command.machine.start_triton())
    assert command.main(["--device", "cpu"]) == 1
    assert "FAILED: packattn needs Triton" in capsys.readouterr().out


def test_a_bad_head_size_is_named(capsys):
    with pytest.raises(SystemExit):
        command.main(["--head-size", "513"])
    assert "--head-size must be" in capsys.readouterr().err
