"""Every Python snippet in these pages runs. A page's snippets share their names, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/promises.md", "docs/migrating.md"])
def test_snippets_run(page, fresh_compiler):
    text = (ROOT / page).read_text(encoding="utf-8")
    snippets = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert snippets
    names = {"__name__": "snippets"}
    for snippet in snippets:
        # Blank lines in front make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, snippet.start(1)) + snippet[1]
        exec(compile(source, ROOT / page, "exec"), names)
