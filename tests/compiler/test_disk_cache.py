import os
import subprocess
import sys

import pytest

from tabane.compiler import disk_cache
from tabane.compiler.disk_cache import DiskCache

SCRIPT = """
import tabane as tb
with tb.profile() as p:
    total = tb.exp(tb.tensor([[0.0, 0.0]]) @ tb.tensor([[1.0], [2.0]])).item()
print(total, p.compilations > 0)
"""


def start(folder):
    environment = os.environ | {"TABANE_CACHE_DIR": str(folder), "TABANE_DEVICE": "cpu"}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=pipe, stderr=pipe, text=True, env=environment)


def compiles(process):
    """Whether the process, which must give the right answer quietly, had to compile."""
    out, errors = process.communicate(timeout=120)
    assert (process.returncode, errors, out.split()[0]) == (0, "", "1.0")
    return out.split()[1] == "True"


def test_concurrent_processes_fill_one_cache_that_the_next_one_uses(tmp_path):
    assert any([compiles(process) for process in [start(tmp_path) for _ in range(4)]])  # noqa: C419
    assert not compiles(start(tmp_path))
    assert not list(tmp_path.rglob("draft-*"))


def test_damaged_files_are_rebuilt(tmp_path):
    assert compiles(start(tmp_path))
    files = sorted(tmp_path.rglob("*.kernel"))
    contents = [path.read_bytes() for path in files]
    damage = [contents[0][:-9], contents[1][:200] + b"\xff" * 8 + contents[1][208:], b"", contents[0]]
    assert len(files) >= len(damage)
    for path, content in zip(files, damage):
        path.write_bytes(content)
    assert compiles(start(tmp_path))
    assert not compiles(start(tmp_path))


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    blocker = tmp_path / "file"
    blocker.write_text("mine")
    assert compiles(start(blocker))
    assert blocker.read_text() == "mine"


@pytest.fixture
def cache_in(tmp_path, monkeypatch):
    monkeypatch.setenv("TABANE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_another_processor_does_not_get_this_ones_code(cache_in):
    assert DiskCache("avx512").get("kernel", lambda: b"wide") == b"wide"
    assert DiskCache("avx2").get("kernel", lambda: b"narrow") == b"narrow"
    assert DiskCache("avx512").get("kernel", lambda: b"rebuilt") == b"wide"


def test_a_failed_write_leaves_nothing_behind(cache_in, monkeypatch):
    def refuse(*paths):
        raise PermissionError("read-only")

    monkeypatch.setattr(os, "replace", refuse)
    assert DiskCache("").get("kernel", lambda: b"code") == b"code"
    assert not list(cache_in.rglob("*.kernel"))


def test_the_cache_is_bounded(cache_in, monkeypatch):
    monkeypatch.setattr(disk_cache, "_FILE_LIMIT", 10)
    for i in range(50):
        DiskCache("").get(str(i), lambda: b"code")
    assert 5 <= len(list(cache_in.rglob("*.kernel"))) <= 11
