import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def path(request):
    """The example that the test's file is named after."""
    return str(EXAMPLES / request.path.name.removeprefix("test_"))


@pytest.fixture
def example(path):
    """What the example defines."""
    return SimpleNamespace(**runpy.run_path(path))


@pytest.fixture
def run(path, monkeypatch, capsys):
    """Runs the example as a program with the given arguments, and returns what it prints."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def final(run):
    """Runs the example, and returns the last number that it prints after `label`."""
    return lambda label, *arguments: float(re.findall(rf"{label} ([\d.]+)", run(*arguments))[-1])


@pytest.fixture
def refusal(run):
    """Runs the example, which must exit with one line, and returns that line."""

    def refusal(*arguments):
        with pytest.raises(SystemExit) as caught:
            run(*arguments)
        (line,) = caught.value.code.splitlines()
        return line

    return refusal
