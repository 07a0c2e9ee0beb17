"""Runs the manual's examples. A `text` block that follows one is what it prints."""

import re
from pathlib import Path

import pytest

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    if any(printed for _, printed in BLOCK.findall(page.read_text("utf-8")))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_print_what_the_page_says(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}
    for k, (code, printed) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        (path := tmp_path / f"example_{k}.py").write_text(code, "utf-8")
        exec(compile(code, path, "exec"), scope)
        assert capsys.readouterr().out == printed
