import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import zstandard

import tabane as tb
from tabane.data import DataLoader, Shards, ShardWriter, TokenWindows

PATIENCE = 30  # seconds before a test that would hang fails
ROWS = np.arange(60)[:, None] + np.random.default_rng(0).integers(2, size=(60, 1000)) * np.arange(1000)
READ_ALL = "import sys, tabane as tb; print(sum(x.sum() for x in tb.data.Shards(*sys.argv[1:])))"


def write(folder, compress=True):
    """Six shards of ten records, each of which starts with its own number."""
    with ShardWriter(folder, "int32", (1000,), shard_size=40_000, compress=compress) as writer:
        for row in ROWS:
            writer.add(row)
    return sorted(folder.glob("*.shard*"))


def numbers(loader):
    return [number for batch in loader for number in batch[:, 0].tolist()]


def staged(cache):
    return [path for path in cache.iterdir() if path.suffix != ".lock"]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def served(tmp_path):
    """Compressed shards over HTTP. `send` may be replaced, and `requests` counts the shards asked for."""
    state = SimpleNamespace(files=write(tmp_path / "set"), requests=Counter(), cache=tmp_path / "cache")
    state.send = lambda output, name, body: output.write(body)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path[1:]
            if not path.is_file():
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(path.stat().st_size))
            self.end_headers()
            if path.suffix == ".json":
                return self.wfile.write(path.read_bytes())
            state.requests[path.name] += 1
            state.send(self.wfile, path.name, path.read_bytes())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # clients hang up on purpose
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        state.url = f"http://127.0.0.1:{server.server_port}/set"
        yield state
        server.shutdown()
        thread.join()
    assert not any("read-ahead" in x.name for x in threading.enumerate())


@pytest.fixture(params=["folder", "http"])
def source(request, served):
    return served.url if request.param == "http" else served.files[0].parent


def test_every_kind_of_source_gives_the_same_batches(served, tmp_path):
    write(tmp_path / "plain", compress=False)
    sources = [served.url, served.url + "/", tmp_path / "set", f"file://{tmp_path}/set", tmp_path / "plain"]
    loaders = [DataLoader(Shards(x, tmp_path / str(i)), 7, True, num_workers=i) for i, x in enumerate(sources)]
    epochs = [np.concatenate(list(loader)) for loader in loaders]
    assert all(np.array_equal(epoch, ROWS[epochs[0][:, 0]]) for epoch in epochs)
    assert sorted(epochs[0][:, 0]) == list(range(60)) != epochs[0][:, 0].tolist()
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)


def test_training_starts_on_the_first_shard_and_the_rest_arrive_unasked(served):
    released = threading.Event()

    def send(output, name, body):
        if served.requests.total() > 1:
            released.wait(PATIENCE)
        output.write(body)

    served.send = send
    batches = iter(DataLoader(Shards(served.url, served.cache), 2, True))
    first = [next(batches) for _ in range(5)]
    assert len(list(served.cache.glob("*.shard"))) == 1
    released.set()
    wait_until(lambda: len(list(served.cache.glob("*.shard"))) == 6)
    assert numbers([*first, *batches]) == numbers(DataLoader(Shards(served.url, served.cache), 2, True))
    assert list(served.requests.values()) == [1] * 6


def test_a_shard_is_decompressed_while_it_arrives(served, tmp_path):
    with ShardWriter(tmp_path / "set", "uint8", compress=True, overwrite=True) as writer:
        writer.add(np.random.default_rng(0).integers(4, size=5 << 20))

    def send(output, name, body):
        output.write(body[:-1000])
        wait_until(lambda: any(x.stat().st_size for x in served.cache.glob("*.draft")))
        output.write(body[-1000:])

    served.send = send
    assert len(Shards(served.url, served.cache)[0]) == 5 << 20


def test_each_node_stages_only_its_share_in_any_number_of_epochs(served, tmp_path):
    for rank in range(6):
        windows = TokenWindows(Shards(served.url, tmp_path / f"node{rank // 3}"), 500)
        loader = DataLoader(windows, 4, True, rank=rank, world_size=6)
        while loader.epoch < 3:
            list(loader)
    assert [len(staged(tmp_path / name)) for name in ("node0", "node1")] == [3, 3]
    assert served.requests.total() == 6


def test_resuming_on_a_fresh_node_starts_with_the_shards_that_come_next(served, tmp_path):
    loader = DataLoader(Shards(tmp_path / "set", tmp_path / "other"), 10)
    loader.load_state_dict(loader.state_dict() | {"batch": 4})
    resumed = DataLoader(Shards(served.url, served.cache), 10, num_workers=0)
    resumed.load_state_dict(loader.state_dict())
    assert numbers(resumed) == list(range(40, 60))
    assert next(iter(served.requests)) == served.files[4].name


def test_leaving_a_loop_ends_the_transfers(served):
    finished, released = [], threading.Event()

    def trickle(output, name, body):
        for i in range(len(body)):
            output.write(body[i : i + 1])
            if name != served.files[0].name:
                released.wait(PATIENCE / len(body))
        finished.append(name)

    served.send = trickle
    for _ in DataLoader(Shards(served.url, served.cache), 10, num_workers=3):
        wait_until(lambda: served.requests.total() > 1)
        break
    assert finished == [served.files[0].name] and len(staged(served.cache)) == 1
    released.set()


def flipped(body):
    return body[:-50] + bytes([body[-50] ^ 1]) + body[-49:]


@pytest.mark.parametrize(
    "damage", [flipped, lambda x: x[:-9], lambda x: x + b"\0", lambda x: b"", lambda x: b"<html>".ljust(len(x))]
)
def test_a_damaged_shard_is_refused_at_its_batch_and_never_kept(served, source, damage):
    path, seen = served.files[2], []
    path.write_bytes(damage(whole := path.read_bytes()))
    loader = DataLoader(Shards(source, served.cache), 5, num_workers=2)
    with pytest.raises(tb.FormatError, match=f"{path.name} is damaged"):
        seen.extend(loader)
    assert numbers(seen) == list(range(20))
    assert not any(x.suffix == ".draft" or x.name.startswith(path.name[6:22]) for x in staged(served.cache))
    path.write_bytes(whole)
    assert next(loader.forever())[0, 0] == 20


def test_a_missing_shard_is_named(served, source):
    served.files[1].unlink()
    with pytest.raises(FileNotFoundError, match=served.files[1].name):
        Shards(source, served.cache)[10]


def test_a_broken_connection_is_named(served):
    served.send = lambda output, name, body: output.write(body[:500])
    with pytest.raises(OSError, match=f"{served.files[0].name} cannot be read"):
        Shards(served.url, served.cache)[0]
    assert staged(served.cache) == []


def test_nothing_is_decompressed_past_the_stated_size(served, source):
    compressor = zstandard.ZstdCompressor().compressobj()
    body = b"".join(compressor.compress(bytes(1 << 20)) for _ in range(256)) + compressor.flush()
    served.files[0].write_bytes(body)
    path = served.files[0].with_name("manifest.json")
    manifest = json.loads(path.read_bytes())
    manifest["shards"][0]["stored_size"] = len(body)
    path.write_text(json.dumps(manifest))
    shards = Shards(source, served.cache)
    tracemalloc.start()
    try:
        with pytest.raises(tb.FormatError, match="decompresses to more than the manifest's 40,000 bytes"):
            shards[0]
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert staged(served.cache) == []


@pytest.mark.parametrize("damage", [flipped, lambda x: x[:100]])
def test_a_restart_reuses_undamaged_copies_only(served, damage):
    list(Shards(served.url, served.cache))
    path = staged(served.cache)[0]
    path.write_bytes(damage(path.read_bytes()))
    assert np.array_equal(list(Shards(served.url, served.cache)), ROWS)
    assert served.requests.total() == 7


def test_processes_share_one_transfer_and_take_over_from_one_that_was_killed(served):
    released = threading.Event()

    def stall_once(output, name, body):
        if served.requests.total() == 1:
            released.wait(PATIENCE)
        output.write(body)

    def start():
        return subprocess.Popen([sys.executable, "-c", READ_ALL, served.url, served.cache], stdout=subprocess.PIPE)

    served.send = stall_once
    with start() as doomed:
        try:
            wait_until(lambda: served.requests)
            others = [start(), start()]
        finally:
            doomed.kill()
            released.set()
    assert [int(x.communicate(timeout=2 * PATIENCE)[0]) for x in others] == [ROWS.sum()] * 2
    assert served.requests.total() == 7 and len(staged(served.cache)) == 6


def test_a_program_that_ends_in_mid_epoch_exits_quietly(served):
    program = "import sys, tabane as tb; kept = tb.data.DataLoader(tb.data.Shards(*sys.argv[1:])).forever(); next(kept)"
    ended = subprocess.run([sys.executable, "-c", program, served.url, served.cache], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("noticed", ["before", "while writing"])
def test_a_full_disk(served, monkeypatch, noticed):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if noticed == "before":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=39_999))
    else:
        monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=rf"cache has no room for the 40,000 bytes of .*{served.files[0].name}"):
        list(DataLoader(Shards(served.url, served.cache)))
    assert staged(served.cache) == []


def test_a_source_that_cannot_be_mapped_needs_a_cache(source):
    with pytest.raises(ValueError, match="give cache="):
        Shards(source)
