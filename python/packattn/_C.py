"""Python prefers the compiled module of this name, so this file runs only where that is missing."""

import platform
from pathlib import Path

raise ImportError(
    f"packattn's compiled module is not built for Python {platform.python_version()} in {Path(__file__).parent}: "
    "run `python -m pip install -e .` in its checkout"
)
