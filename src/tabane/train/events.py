"""A run's metrics as TensorBoard events."""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tabane.data.extras import from_extra
from tabane.train.metrics import read_metrics

_FOLDER = "tensorboard"
_NAME = "events.out.tfevents.{}.tabane"
_FLUSH_EVERY = 10  # seconds
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")  # a record's length and its checksum; the data's checksum


class Events:
    """It starts a new file from metrics.jsonl, and removes the earlier ones, so no step is missing or there twice.

    SummaryWriter would write from a thread of its own, where a full disk goes unreported and then blocks the run.
    """

    def __init__(self, run_folder: Path) -> None:
        self._messages = from_extra("tensorboardX.proto.event_pb2", "logging")
        folder = run_folder.absolute() / _FOLDER
        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob(_NAME.format("*")))
        times = {event.step: event.wall_time for path in earlier for event in self._read(path)}
        path = folder / _NAME.format(f"{time.time():.6f}")
        self._file = from_extra("tensorboardX.record_writer", "logging").RecordWriter(str(path))
        self._write(time.time(), file_version="brain.Event:2")
        self._write(time.time(), session_log={"status": "START"})  # an open TensorBoard forgets what it has read
        for metrics in read_metrics(run_folder):
            step = metrics.pop("step")
            self._write_scalars(step, metrics, times.get(step, time.time()))
        self._flush()
        for path in earlier:
            path.unlink()

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._write_scalars(step, metrics, time.time())
        if time.monotonic() - self._flushed_at > _FLUSH_EVERY:
            self._flush()

    def close(self) -> None:
        self._file.close()

    def _flush(self) -> None:
        self._file.flush()
        self._flushed_at = time.monotonic()

    def _write_scalars(self, step: int, metrics: Mapping[str, float | None], wall_time: float) -> None:
        finite = {tag: float(x) for tag, x in metrics.items() if x is not None and math.isfinite(x)}
        values = [{"tag": tag, "simple_value": x} for tag, x in finite.items()]
        self._write(wall_time, step=step, summary={"value": values})

    def _write(self, wall_time: float, **fields: Any) -> None:
        self._file.write(self._messages.Event(wall_time=wall_time, **fields).SerializeToString())

    def _read(self, path: Path) -> Iterator[Any]:
        """The events up to where a crash tore the file."""
        checksum = from_extra("tensorboardX.record_writer", "logging").masked_crc32c
        with path.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length, stated = _HEADER.unpack(header)
                if stated != checksum(header[:8]):
                    return
                record = file.read(length)
                if file.read(_FOOTER.size) != _FOOTER.pack(checksum(record)):
                    return
                yield self._messages.Event.FromString(record)
