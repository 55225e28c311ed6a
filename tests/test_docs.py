"""The documentation's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?s:.*?))^ *```$", re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\(([^):#]+)(?:#[^)]*)?\)")


def script_of(markdown):
    """The Python blocks in order, each on the lines that it has in the page, so that a traceback points there."""
    script = ""
    for block in BLOCK.finditer(markdown):
        if block["language"] == "python":
            script += "\n" * (markdown.count("\n", 0, block.start("code")) - script.count("\n"))
            script += textwrap.dedent(block["code"])
    return script


def links_of(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    return {(page.parent / target).resolve() for target in LOCAL_LINK.findall(re.sub(r"`[^`]*`", "", prose))}


def test_python_blocks_keep_their_lines():
    markdown = "Text\n```python\na = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  b = 2\n  ```\n"
    assert script_of(markdown).splitlines() == ["", "", "a = 1", "", "", "", "", "", "", "b = 2"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    # In a process of its own, as a reader would run it: an example may change what is global.
    script = tmp_path / page.name
    script.write_text(script_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    assert [target for target in links_of(page) if not target.exists()] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= links_of(README)
