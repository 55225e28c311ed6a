"""Measures how much of slow storage the data loader hides: read latency behind a training step, and staging.

The data is seeded and synthetic. The slow source is an HTTP server on this machine, in a process of its own.
"""

import argparse
import itertools
import multiprocessing
import shutil
import statistics
import tempfile
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np

import tabane as tb
from tabane import nn, optim
from tabane.data import Arrays, DataLoader, Shards, ShardWriter, TokenWindows
from tabane.nn import functional as F

SHARDS = 16


class Slow(Arrays):
    latency = 0.0

    def read_batch(self, indices):
        time.sleep(self.latency)
        return super().read_batch(indices)


def step_times(latency: float, workers: int, rounds: int) -> dict[str, float]:
    """The median over the rounds of a step's mean time, with the cases taking turns."""
    rng = np.random.default_rng(0)
    dataset = Slow(rng.integers(256, size=(8192, 784), dtype=np.uint8), rng.integers(10, size=8192))
    tb.seed(0)
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = optim.Adam(model.parameters())

    def train(batches, steps: int) -> float:
        start = time.perf_counter()
        for images, labels in itertools.islice(batches, steps):
            loss = F.cross_entropy(model(tb.tensor(images) / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()
        return (time.perf_counter() - start) / steps

    cases = {
        "no latency, no read-ahead": (0, 0),
        f"no latency, {workers} workers": (0, workers),
        f"{latency * 1000:g} ms, no read-ahead": (latency, 0),
        f"{latency * 1000:g} ms, {workers} workers": (latency, workers),
    }
    times = {name: [] for name in cases}
    for _, name in itertools.product(range(rounds), cases):
        dataset.latency, count = cases[name]
        batches = DataLoader(dataset, 256, shuffle=True, num_workers=count).forever()
        train(batches, 2 * count + 2)  # uses up the head start, so that the workers must keep pace
        times[name].append(train(batches, 40))
        batches.close()
    return {name: statistics.median(each) for name, each in times.items()}


def serve(root: Path, rate: float, ports) -> None:
    """One request at a time, so that `rate` bytes a second is the limit for all of them together."""

    class Throttled(BaseHTTPRequestHandler):
        def do_GET(self):
            body, piece = (root / self.path[1:]).read_bytes(), 1 << 16
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            start = time.perf_counter()
            for sent in range(0, len(body), piece):
                time.sleep(max(start + min(sent + piece, len(body)) / rate - time.perf_counter(), 0))
                self.wfile.write(body[sent : sent + piece])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Throttled) as server:
        ports.put(server.server_port)
        server.serve_forever()


def write_tokens(root: Path, megabytes: int) -> None:
    """Independent tokens with Zipf's frequencies, once plain and once compressed."""
    rng, size = np.random.default_rng(0), megabytes * 10**6 // SHARDS
    weights = 1 / np.arange(1, 32_001)
    with (
        ShardWriter(root / "plain", "uint16", shard_size=size) as plain,
        ShardWriter(root / "zstd", "uint16", shard_size=size, compress=True) as compressed,
    ):
        for _ in range(SHARDS):
            tokens = rng.choice(len(weights), size // 2, p=weights / weights.sum())
            plain.add(tokens)
            compressed.add(tokens)


def copied(url: str, folder: Path, local: Path) -> Path:
    local.mkdir()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in folder.iterdir():
        with direct.open(f"{url}/{folder.name}/{path.name}") as source, (local / path.name).open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return local


def staging_times(root: Path, url: str) -> dict[str, tuple[float, float]]:
    """The seconds to the first batch, and to the end of an epoch that only reads."""
    cases = {
        "copy, plain": lambda local: Shards(copied(url, root / "plain", local)),
        "copy, then decompress": lambda local: Shards(copied(url, root / "zstd", local), local / "cache"),
        "staging, plain": lambda local: Shards(f"{url}/plain", local),
        "staging, Zstandard": lambda local: Shards(f"{url}/zstd", local),
    }
    Shards(f"{url}/zstd", root / "unused")  # imports the libraries
    times = {}
    for name, make in cases.items():
        start = time.perf_counter()
        batches = DataLoader(TokenWindows(make(root / "local"), 1024), 64, shuffle=True)
        arrivals = [time.perf_counter() - start for _ in batches]
        times[name] = arrivals[0], arrivals[-1]
        shutil.rmtree(root / "local")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=20, help="milliseconds added to each batch's read")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5, help="each step time is the median of this many")
    parser.add_argument("--megabytes", type=int, default=64, help="of tokens")
    parser.add_argument("--rate", type=float, default=25, help="megabytes a second that the source gives")
    args = parser.parse_args()

    steps = step_times(args.latency / 1000, args.workers, args.rounds)
    baseline = min(list(steps.values())[:2])
    print(f"{'MLP step':28}{'ms':>10}{'added':>10}")
    for name, seconds in steps.items():
        print(f"{name:28}{seconds * 1000:10.2f}{seconds / baseline - 1:10.1%}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        write_tokens(root := Path(folder), args.megabytes)
        processes = multiprocessing.get_context("spawn")
        ports = processes.Queue()
        server = processes.Process(target=serve, args=(root, args.rate * 1e6, ports), daemon=True)
        server.start()
        try:
            times = staging_times(root, f"http://127.0.0.1:{ports.get(timeout=60)}")
        finally:
            server.terminate()
        compressed = sum(path.stat().st_size for path in (root / "zstd").iterdir()) / 1e6
    print(f"\n{args.megabytes} MB ({compressed:.0f} MB compressed) in {SHARDS} shards, at {args.rate:g} MB/s")
    print(f"{'':28}{'first, s':>10}{'all, s':>10}")
    for name, (first, everything) in times.items():
        print(f"{name:28}{first:10.2f}{everything:10.2f}")


if __name__ == "__main__":
    main()
