"""`python -m packattn run COMMAND...`."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from packattn import __main__ as command

RUN = [sys.executable, "-m", "packattn", "run"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a command as `run` would, from this process, which saves importing torch each time."""
    monkeypatch.chdir(tmp_path)

    def launch(*words):
        become = mock.patch("os.execvpe", side_effect=SystemExit)
        with become as execute, mock.patch("signal.signal"), pytest.raises(SystemExit):
            command.main(["run", *map(str, words)])
        _, arguments, environment = execute.call_args.args
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    return launch


@pytest.fixture
def path(monkeypatch, tmp_path):
    """Writes modules to a folder on the user's PYTHONPATH. A stand-in for transformers is there from the start."""

    def write(name, text):
        (tmp_path / "user" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "user" / name).write_text(text)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "user"))
    write("transformers/__init__.py", "")
    write("transformers/modeling_utils.py", "print('models')")
    return write


@pytest.mark.slow
def test_trl_trains_from_a_yaml_file_under_torchrun(tiny_model, tmp_path):
    """The real command: `trl` starts torchrun's agent, and that starts the script."""
    pytest.importorskip("trl")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text('{"text": "One document."}\n{"text": "And another, longer one."}\n')
    options = {"model_name_or_path": tiny_model, "dataset_name": "data", "attn_implementation": "packattn_auto"}
    options |= {"output_dir": "out", "max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none"}
    (tmp_path / "sft.yaml").write_text("".join(f"{name}: {value}\n" for name, value in options.items()))
    trl = [Path(sys.executable).with_name("trl"), "sft", "--config", "sft.yaml"]
    words = [*RUN, *trl, "--nproc_per_node", "1", "--standalone", "--local_addr", "127.0.0.1"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/model.safetensors").is_file()


def test_the_savings_are_printed_at_exit(run, tiny_model):
    script = f"""
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tiny_model)!r}, attn_implementation="packattn_auto")
model(torch.tensor([[3, 4, 5]] * 2))
del model
"""
    done = run(sys.executable, "-c", script)
    assert done.stderr.splitlines()[-1] == "packattn: 6 tokens given, 3 computed"


def test_the_command_takes_over_the_process():
    """So signals reach it, and its status is the caller's. Python's own ignored signals are not handed on."""
    script = "echo $$; yes | head -n 1; exec sleep 600"
    with subprocess.Popen([*RUN, "sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        lines = [process.stdout.readline() for _ in range(2)]
        process.terminate()
        assert b"Broken pipe" not in process.stderr.read()
    assert lines == [b"%d\n" % process.pid, b"y\n"]
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("before", [[], ["--"]])
def test_arguments_reach_the_command_unchanged(run, before):
    arguments = ["--help", "--", "--device", "a b", "", "run"]
    done = run(*before, sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(3)", *arguments)
    assert (done.returncode, done.stdout) == (3, f"{arguments}\n")


def test_packattn_is_imported_after_the_models_and_in_grandchildren(run, path):
    path("packattn.py", "print('packattn')")
    script = "import importlib.util, transformers; importlib.util.find_spec('transformers.modeling_utils')\n"
    script += "print('tokenizers'); import transformers.modeling_utils; print('end')"
    done = run(sys.executable, "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {script!r}])")
    assert (done.stdout.split(), done.stderr) == (["tokenizers", "models", "packattn", "end"], "")


def test_other_processes_import_nothing_more_and_keep_their_path(run):
    words = sys.executable, "-c", "import sys; print(sorted({*sys.modules} - {'sitecustomize'}), sys.path)"
    assert run(*words).stdout == subprocess.check_output(words, text=True)


def test_the_users_sitecustomize_still_runs(run, path):
    path("sitecustomize.py", "print('mine'); value = 7")
    assert run(sys.executable, "-c", "import sitecustomize; print(sitecustomize.value)").stdout == "mine\n7\n"


def test_a_fault_in_the_users_sitecustomize_is_shown_and_stops_nothing(run, path):
    path("sitecustomize.py", "import missing_module")
    path("packattn.py", "print('packattn')")
    done = run(sys.executable, "-c", "import transformers.modeling_utils")
    assert done.stdout.split() == ["models", "packattn"] and "missing_module" in done.stderr


def test_a_python_without_packattn_is_left_alone(run, path, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    done = run(tmp_path / "other/bin/python", "-c", "import transformers.modeling_utils")
    assert (done.returncode, done.stdout, done.stderr) == (0, "models\n", "")


def test_a_packattn_that_cannot_load_is_named_and_stops_nothing(run, path):
    path("packattn.py", "import missing_module")
    done = run(sys.executable, "-c", "import transformers.modeling_utils")
    assert done.returncode == 0 and "cannot import packattn" in done.stderr and "missing_module" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "COMMAND is missing"),
        (["--"], 2, "COMMAND is missing"),
        (["./absent"], 127, "cannot run './absent': No such file"),
        (["./train.py"], 126, "write: python -m packattn run python ./train.py"),
    ],
)
def test_a_command_that_cannot_run_is_named(monkeypatch, tmp_path, capsys, words, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    with pytest.raises(SystemExit) as stopped:
        command.main(["run", *words])
    assert stopped.value.code == status and message in capsys.readouterr().err
