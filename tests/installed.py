"""Checks the packattn that this Python imports, on every device, with no package beyond its transformers extra."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import torch

from packattn import __main__ as self_check
from stand_in import save_tiny_model

assert self_check.main([]) == 0
assert all((files("packattn") / name).is_file() for name in ("py.typed", "_C.pyi"))

runtimes = set(re.findall(r"\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))
assert len(runtimes) == 1, f"packattn does not share torch's threads: {runtimes}"

example = Path(__file__).parents[1] / "examples/finetune.py"
options = "--backend aot_eager --tokens 256 --steps 5 --learning-rate 0.01"
with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, example, "--model", save_tiny_model(Path(folder)), *options.split()]
    # On a GPU, later releases of transformers would download kernels for the model's other layers.
    output = subprocess.check_output(command, text=True, env=os.environ | {"USE_HUB_KERNELS": "0"})
print(f"\n{example.name} on {'cuda' if torch.cuda.is_available() else 'cpu'}\n{output}")
before, after = re.search(r"([\d.]+) before, ([\d.]+) after", output).groups()
assert float(after) < float(before) - 0.5
assert "Graphs compiled: 1. Graph breaks: 0." in output
