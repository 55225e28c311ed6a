"""Copying or adding a list of blocks of memory, which is how a group's rows are collected and handed back."""

from __future__ import annotations

from tabane.devices.cpu.instructions import compute
from tabane.devices.cpu.language import Pointer, Value, call, function, loop, spans, target
from tabane.ir.types import DType, float32, int64, uint8, widened


def generate_mover(adding: DType | None) -> None:
    @function
    def move(table: Pointer, count: Value) -> None:
        dtype = uint8 if adding is None else adding
        for i in loop(0, count):
            (source, destination), nbytes = (Pointer.at(table[3 * i + j], dtype) for j in (0, 1)), table[3 * i + 2]
            if adding is None:
                call("memcpy", destination, source, nbytes, returns=int64)
                continue
            for at, lanes, mask in spans(0, nbytes // dtype.itemsize, target().lanes(float32)):
                a, b = (
                    compute("cast", (x + at).load(lanes, mask), dtype=widened(dtype)) for x in (source, destination)
                )
                (destination + at).store(compute("cast", a + b, dtype=dtype), mask)
