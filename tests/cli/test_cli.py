import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.language import byte_tokenizer, tiny
from support.prose import book

import tabane as tb
from tabane import models
from tabane.cli import main
from tabane.data import corpus
from tabane.train import Checkpoint, Trainer, read_metrics
from tabane.train.language import load_trained

TINY = "--size tiny --batch 2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text("the café is open\n" * 30, encoding="utf-8")


@pytest.fixture
def tabane(capsys):
    def run(line, status=0):
        assert main(shlex.split(line)) == status
        out, err = capsys.readouterr()
        assert re.fullmatch(r"error: .+\n" if status in (1, 2) else r"(note: .+\n)?", err)
        run.note = err
        return err if status in (1, 2) else out

    return run


def logged_steps(folder):
    return [json.loads(line)["step"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_training_needs_no_file(tabane):
    out = tabane(f"train {TINY} --steps 20")
    assert len(re.findall(r"^step \d+/20  loss \d\.\d+  [\d,]+ tokens/s  [\d:]+ left$", out, re.M)) == 10
    assert "Validation loss" in out and "\x1b" not in out
    assert logged_steps("runs/python-docs") == list(range(1, 21))


def test_a_terminal_gets_a_live_bar(tabane, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    out = tabane(f"train book.txt {TINY} --steps 3")
    assert "\x1b[" in out and "step 3/3" in out


def test_a_content_aware_run_logs_its_decisions_and_keeps_its_frozen_layers(tabane):
    command = f"train book.txt {TINY} --steps 300 --lr 0.01 --content-aware"
    tabane(command)
    decisions = [json.loads(line) for line in Path("runs/book/decisions.jsonl").read_text().splitlines()]
    assert (
        any(each["action"] == "frozen" for each in decisions) and Checkpoint.load("runs/book").parts["widths"]["layers"]
    )
    assert tabane("generate runs/book --prompt 'the c' --tokens 11 --temperature 0") == "the café is open\n"
    assert "already finished" in tabane(command)
    assert "gradient_skip was True" in tabane(command.replace("--content-aware", "--precision auto"), 1)
    assert "leave out --precision" in tabane(f"{command} --precision bfloat16", 1)
    assert "shard" in tabane(f"train book.txt {TINY} --relaxed-sync --out other", 1)


def test_a_trained_model_continues_a_prompt(tabane):
    command = f"train book.txt {TINY} --steps 150 --lr 0.01"
    tabane(command)
    assert tabane("generate runs/book --prompt 'the c' --tokens 11 --temperature 0") == "the café is open\n"
    samples = [tabane(f"generate runs/book --tokens 20 --temperature 5 --seed {seed}") for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert tabane("generate runs/book --prompt 'the c' --top-k 1 --top-p 0.5 --stop zz --stop ' o'") == "the café is\n"
    assert len(tabane("generate runs/book --tokens 100")) == 101 and "at most 32 tokens" in tabane.note
    assert len(tabane("generate runs/book --tokens 32")) == 33 and not tabane.note
    assert "context of 32" in tabane(f"generate runs/book --prompt {'e' * 33}", 1)
    assert "chat template" in tabane("generate runs/book --chat --prompt the", 1)
    assert "no 'Z'" in tabane("generate runs/book --prompt Z", 1)
    assert "already finished" in tabane(command)
    assert "seed was 0 and is now 1" in tabane(f"{command} --seed 1", 1)
    assert "precision was float32 and is now bfloat16" in tabane(f"{command} --precision bfloat16", 1)
    assert "architecture was gpt and is now lstm" in tabane(f"{command} --model lstm", 1)


@pytest.mark.parametrize("name", models.LANGUAGE_MODELS)
def test_every_language_model_trains_and_is_read_back(tabane, name):
    with tb.device("reference"):
        out = tabane(f"train book.txt {TINY} --steps 2 --model {name}")
        assert tabane("generate runs/book --seed 0 --tokens 30")[:-1] in out


def test_bfloat16_changes_the_loss_a_little(tabane):
    with tb.device("reference"):
        for precision in ("float32", "bfloat16"):
            tabane(f"train book.txt {TINY} --steps 1 --precision {precision} --out {precision}")
    exact, rounded = (json.loads(Path(x, "metrics.jsonl").read_text())["loss"] for x in ("float32", "bfloat16"))
    assert 0 < abs(exact - rounded) < 0.01


@pytest.mark.parametrize("lora", ["", "--lora 2"])
def test_a_pretrained_model_is_tuned_and_sampled(tabane, lora):
    with tb.device("reference"):
        tokenizer, base = byte_tokenizer(Path("base")), tiny("gpt", 258)
        base.save_pretrained("base")
        messages = [{"role": "user", "content": "Hi"}]
        reply = models.generate(base, messages, 5, tokenizer=tokenizer, temperature=0)
        assert tabane("generate base --chat --prompt Hi --tokens 5 --temperature 0") == reply + "\n"

        command = f"train book.txt --model base --batch 2 --steps 60 --lr 0.03 {lora}"
        tabane(command)
        losses = [json.loads(line)["loss"] for line in Path("runs/book/metrics.jsonl").read_text().splitlines()]
        assert losses[-1] < 0.7 * losses[0]
        assert {"lora" in key for key in Checkpoint.load("runs/book").parts["model"]} == {bool(lora)}
        ids = tokenizer.encode("the café is open\nthe")
        assert load_trained("runs/book")[0].cross_entropy(ids[:-1], ids[1:]).item() < 0.7 * losses[0]
        assert tabane("generate runs/book --prompt the --tokens 3").startswith("the")
        for name in ("base", "runs/book"):
            assert "would pass the model's context" in tabane(f"generate {name} --tokens 300", 1)
            assert tabane(f"generate {name} --prompt the").startswith("the") and not tabane.note
        assert "and is now 3" in tabane(f"{command} --lora 3", 1)

        base.lm_head.weight.assign(base.lm_head.weight * 2)
        base.save_pretrained("base")
        assert "model sha256 was" in tabane(command, 1)
        assert "base has changed" in tabane("generate runs/book", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_step_in_hand(tabane, monkeypatch, number):
    command = f"train book.txt {TINY} --steps 6 --out"
    tabane(f"{command} whole")
    step, handler = Trainer.step, signal.getsignal(number)

    def interrupted_step(trainer, batches):
        if trainer.steps_done == 2:
            signal.raise_signal(number)
        return step(trainer, batches)

    monkeypatch.setattr(Trainer, "step", interrupted_step)
    assert "saved step 3" in tabane(f"{command} parts", 128 + number)
    assert signal.getsignal(number) == handler
    assert "Resuming from step 3" in tabane(f"{command} parts")
    for name in ("checkpoint.safetensors", "metrics.jsonl"):
        assert Path("parts", name).read_bytes() == Path("whole", name).read_bytes()


def test_conversations_have_a_loss_on_the_replies_only(tabane):
    tokenizer, base = byte_tokenizer(Path("base")), tiny("gpt", 258)
    base.save_pretrained("base")
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    Path("base/chat_template.jinja").write_text(template + "{% if add_generation_prompt %}a:{% endif %}")
    replies = ["yes", "no, never", "held out"]
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": x}] for x in replies]
    Path("chat.jsonl").write_text("\n".join(json.dumps({"messages": x}) for x in chats))
    losses = []
    with tb.device("reference"):
        assert "3 conversations" in tabane("train chat.jsonl --model base --batch 2 --accumulate 2 --steps 1")
    for reply in replies[:2]:
        ids, start = tokenizer.encode(f"u:Hi<end>a:{reply}<end>"), len(tokenizer.encode("u:Hi<end>a:"))
        losses += base.eval().cross_entropy(ids[:-1], ids[1:], reduction="none").tolist()[start - 1 :]
    [metrics] = read_metrics("runs/chat")
    assert (metrics["tokens"], metrics["loss"]) == (len(losses), pytest.approx(sum(losses) / len(losses), rel=1e-5))


def test_a_prepared_corpus_trains_from_a_folder_or_a_url(tabane, monkeypatch):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *message):
            pass

    prepare = functools.partial(corpus.prepare, "prose.txt", vocab_size=300, shard_size=2000, unit="paragraph")
    Path("prose.txt").write_text(book(0, 40))
    prepare("plain")
    prepare("packed", compress=True)
    monkeypatch.setenv("TABANE_CACHE_DIR", "cache")
    with tb.device("reference"), ThreadingHTTPServer(("127.0.0.1", 0), Quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            tabane(f"train http://127.0.0.1:{server.server_port}/packed {TINY} --steps 3 --out remote")
        finally:
            server.shutdown()
        assert list(Path("cache/shards").glob("*.shard"))
        tabane(f"train plain {TINY} --steps 3 --cache local --out staged")
        assert list(read_metrics("staged")) == list(read_metrics("remote"))
        assert "staging was True and is now False" in tabane(f"train plain {TINY} --steps 3 --out staged", 1)
        out = tabane(f"train plain {TINY} --steps 3")

        tiny("gpt", 300).save_pretrained("base")
        models.load_tokenizer("plain").save("base")
        tabane("train plain --model base --steps 1 --batch 2 --out tuned")
        byte_tokenizer(Path("base"))
        assert "another tokenizer" in tabane("train plain --model base", 1)
        assert "used alone" in tabane("train plain book.txt", 1)
        shutil.rmtree("plain")
        assert tabane("generate runs/plain --seed 0") in out


def test_validation_events_and_a_plot_are_written_on_request(tabane):
    tabane(f"train book.txt {TINY} --steps 5 --evaluate-every 2 --tensorboard --plot --out run")
    assert [x["step"] for x in read_metrics("run") if "validation_loss" in x] == [2, 4, 5]
    assert Path("run/loss.png").exists() and list(Path("run/tensorboard").glob("*tfevents*"))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_config_file_gives_options_and_flags_win(tabane, encoding, newline):
    lines = ["texts = ['book.txt']", "", "size = 'tiny'", "batch = 2", "steps = 1e3", "save_every = 2", "out = '走る'"]
    Path("run.toml").write_bytes(newline.join([*lines, "lr = 1e-2", "plot = false"]).encode(encoding))
    tabane("train --steps 3 --config run.toml")
    assert "already finished" in tabane(f"train book.txt {TINY} --steps 3 --lr 0.01 --out 走る")
    assert "other.txt: No such file" in tabane("train other.txt --config run.toml", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes = 3", "unknown key 'stpes'; the nearest known one is 'steps'"),
        ("batch_size = 3", "nearest known one is 'batch'"),
        ("[train]\nsteps = 3", "table [train]"),
        ("save-every = 1\nsave_every = 2", "'save-every' twice"),
        ("steps = 2.5", "bad value for 'steps'"),
        ("steps = true", "bad value for 'steps'"),
        ("steps = 0", "bad value for 'steps'"),
        ("lr = [1]", "bad value for 'lr'"),
        ("optimizer = 'sgd'", "bad value for 'optimizer'"),
        ("steps = 1\nsize = tiny", "line 2"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tabane, text, message):
    Path("run.toml").write_text(text)
    assert message in (error := tabane("train --config run.toml", 1)) and "run.toml" in error


def test_divergence_keeps_the_last_good_checkpoint(tabane):
    assert "diverged" in tabane(f"train book.txt {TINY} --steps 5 --lr 1e30 --save-every 1", 1)
    assert Checkpoint.load(Path("runs/book")).step == 0


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train missing.txt", 1, "missing.txt: No such file"),
        ("train .", 1, ". is a folder that `tabane prepare` did not write"),
        ("train broken.jsonl", 1, 'broken.jsonl, line 3 needs a string as its "text"'),
        ("train chat.jsonl", 1, "a new model has no chat template"),
        ("train chat.jsonl book.txt", 1, "one kind at a time"),
        ("train book.txt --cache here", 1, "for staging a prepared corpus"),
        ("train --accumulate 5", 1, "5 does not divide 12"),
        ("train --optimizer sgd", 2, "muon"),
        ("train --config missing.toml", 1, "missing.toml: No such file"),
        ("train book.txt empty.txt", 1, "empty.txt is empty"),
        ("train short.txt", 1, "short.txt is too short"),
        ("train --size huge", 1, "tiny, small"),
        ("train --lr nan", 1, "lr must be positive"),
        ("train book.txt --size tiny --out book.txt", 1, "book.txt is a file"),
        ("train --steps 0", 2, "--steps"),
        ("train --model bert", 2, "gpt, llama"),
        ("train --model ./missing", 1, "neither a folder nor"),
        ("train --model . --size tiny", 1, "--size is for a new model"),
        ("train --lora 4", 1, "--lora adapts a pretrained model"),
        ("train --size tiny --window 33", 1, "context of 32, got 33"),
        ("train --precision float16", 2, "bfloat16"),
        ("train --step 1", 2, "--steps"),
        ("generate nowhere", 1, "neither a folder nor"),
        ("generate .", 1, "truncated"),
        ("generate", 2, "DIR"),
        ("fly", 2, "fly"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(tabane, line, status, message):
    for name, text in {"empty.txt": "", "short.txt": "hello", "checkpoint.safetensors": "half"}.items():
        Path(name).write_text(text)
    Path("broken.jsonl").write_text('{"text": "a"}\n\n{"body": "b"}')
    Path("chat.jsonl").write_text('{"messages": []}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in tabane(line, status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_no_command_shows_the_help(tabane):
    assert "generate" in tabane("")


def test_the_module_lists_the_cpu_and_reference_devices():
    out = subprocess.check_output([sys.executable, "-m", "tabane", "devices"], text=True)
    assert re.findall(r"^\w+", out, re.M) == ["cpu", "reference"]
    assert out.count("(default)") == 1


def test_an_ascii_locale_takes_any_text_and_names():
    def run(*arguments):
        settings = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "TABANE_DEVICE": "reference"}
        return subprocess.check_output([sys.executable, "-m", "tabane", *arguments], env=settings).decode()

    Path("book.txt").rename("本.txt")
    Path("run.toml").write_text("texts = '本.txt'\nout = '走る'\ntensorboard = true", encoding="utf-8")
    assert "tabane generate '走る'" in run("train", "--config", "run.toml", "--steps", "1", *TINY.split())
    assert run("generate", "走る", "--prompt", "café", "--stop", "é", "--tokens", "0") == "caf\\xe9\n"
