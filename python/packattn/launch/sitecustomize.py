"""Makes a Python import packattn as soon as it has imported transformers' models, and print its savings at exit.

Every Python under `python -m packattn run` starts with this file, even an old one that lacks packattn. So it imports
only what the interpreter has already loaded, and its signatures hold strings.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# No model is built before this is imported. `transformers` itself would be too early: accelerate and torch import it
# while they are half loaded, and so does a process that only tokenizes.
MODELS = "transformers.modeling_utils"


class ImportWatcher:
    """A finder that finds `MODELS` as the finders after it do, and has its loader import packattn afterwards."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != MODELS:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: "Any") -> None:
            execute(module)
            if module.__name__ == MODELS:  # The modules of a zip file share one loader.
                register()

        spec.loader.exec_module = execute_and_register
        return spec


def import_if_present(name: str) -> None:
    try:
        __import__(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise


def register() -> None:
    """A packattn that cannot load here, such as one built for another Python, must not take transformers with it."""
    import atexit

    try:
        import_if_present("packattn")
    except Exception as error:
        sys.stderr.write(f"python -m packattn run: {sys.executable} cannot import packattn: {error!r}\n")
    atexit.register(print_savings)


def print_savings() -> None:
    total = getattr(sys.modules.get("packattn.hf.auto.savings"), "TOTAL", None)
    if total is not None and (total.tokens_given or total.unpacked):
        sys.stderr.write("".join(f"packattn: {line}\n" for line in str(total).splitlines()))


def run_hidden_sitecustomize() -> None:
    """Leave the path as the user gave it, and run the `sitecustomize` that Python would have found on it."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        import_if_present(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    try:
        run_hidden_sitecustomize()
    finally:
        sys.meta_path.insert(0, ImportWatcher())
