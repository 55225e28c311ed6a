import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.prose import GOOD, book

from tabane.cli import main
from tabane.data.corpus import open_prepared

COMMAND = [sys.executable, "-m", "tabane", "prepare"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [*GOOD.values(), book(0, 100), GOOD["Thai"], "Hi"]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def test_the_report_is_printed_and_saved(capsys):
    assert main(["prepare", "a.jsonl", "--out", "out", "--script", "thai", "--keep", "short"]) == 0
    rows = {words[0]: words[1:] for line in capsys.readouterr().out.splitlines() if (words := line.split())}
    saved = json.loads(Path("out/report.json").read_text(encoding="utf-8"))
    size = len(GOOD["Thai"].encode())
    assert rows["duplicate"][:2] == rows["kept"][:2] == ["1", str(size)] and "short" not in rows and "Note" in rows
    example = {"source": "a.jsonl, line 7", "text": GOOD["Thai"][:100]}
    assert saved["dropped"]["duplicate"] == {"count": 1, "bytes": size, "examples": [example]}


def test_processes_threads_and_terminals_do_not_change_the_bytes():
    for number, encoding in enumerate(["utf-8", "ascii"], 1):
        settings = {"PYTHONHASHSEED": str(number), "RAYON_NUM_THREADS": str(number), "PYTHONIOENCODING": encoding}
        arguments = [*COMMAND, "a.jsonl", "--compress", "--out", encoding]
        subprocess.run(arguments, env=os.environ | settings, check=True, capture_output=True)
    first, second = ({path.name: path.read_bytes() for path in Path(x).iterdir()} for x in ("utf-8", "ascii"))
    assert first == second


@pytest.mark.parametrize("tokenizer", ["first", "first/tokenizer.json"])
def test_a_tokenizer_is_taken_from_a_folder_or_a_file(tokenizer):
    assert main(["prepare", "a.jsonl", "--out", "first", "--vocab-size", "300"]) == 0
    assert main(["prepare", "a.jsonl", "--out", "second", "--tokenizer", tokenizer]) == 0
    assert open_prepared("first").shards.digest == open_prepared("second").shards.digest
    assert main(["prepare", "a.jsonl", "--out", "second", "--overwrite"]) == 0


@pytest.mark.parametrize("terminal", [False, True])
def test_the_users_text_stays_text(capsys, monkeypatch, terminal):
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")
        monkeypatch.setenv("TERM", "xterm")
    Path(name := "[red]\x1b[31m.txt").write_text("[/bold] :smile: \u202eplain words\n" * 2, encoding="utf-8")
    assert main(["prepare", name, "--unit", "line", "--out", "out"]) == 0
    out = capsys.readouterr().out
    assert r"[red]\x1b[31m.txt, line 2: '[/bold] :smile: \u202eplain words'" in out
    assert ("\x1b" in out) == terminal


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_nothing_that_looks_finished(number):
    os.mkfifo("pipe")
    with subprocess.Popen([*COMMAND, "pipe", "--out", "out"], stderr=subprocess.PIPE) as run, open("pipe", "w") as pipe:
        print(book(0, 500), file=pipe, flush=True)
        run.send_signal(number)
        pipe.close()
        assert run.communicate(timeout=60)[1] == b""
    assert not Path("out").exists() and not list(Path().rglob("manifest.json"))
    if number != signal.SIGKILL:
        assert run.returncode == 128 + number and sorted(os.listdir()) == ["a.jsonl", "pipe"]
