"""The `reference` device: each primitive's NumPy rule, unfused. It is the oracle of every test."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tabane.ir import Program
from tabane.ir.interpreter import interpret, with_lengths
from tabane.ir.types import Array, DType, Type, int64, uint8
from tabane.runtime.buffers import Buffer, array_at
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention, Device, Executable, PlacedExecutable


class ReferenceDevice(Device):
    name = "reference"

    def describe(self) -> dict[str, str]:
        return {"runs": f"NumPy {np.__version__}, one operator at a time"}

    @staticmethod
    def _run(program: Program, inputs: Sequence[Array], lengths: Sequence[int] = ()) -> list[Array]:
        counters.launches += len(program.nodes)
        return interpret(program, inputs, lengths, counters.time)

    def prepare(self, program: Program, convention: Convention) -> Executable:
        def run(
            buffers: Sequence[Buffer], numbers: Sequence[float], commit: Callable[[Sequence[Buffer]], None]
        ) -> None:
            inputs = [buffer.view(x.type) for buffer, x in zip(buffers, program.inputs)]
            inputs += [np.asarray(number, x.dtype) for number, x in zip(numbers, program.inputs[len(buffers) :])]
            outputs = [Buffer.holding(array, x.type) for array, x in zip(self._run(program, inputs), program.outputs)]
            try:
                commit(outputs)
            except BaseException:
                commit(outputs)
                raise

        return run

    def prepare_placed(self, program: Program) -> PlacedExecutable:
        def run(addresses: Sequence[int], lengths: Sequence[int]) -> None:
            types = (with_lengths(x.type, lengths) for x in program.inputs + program.outputs)
            arrays, count = list(map(array_at, addresses, types)), len(program.inputs)
            for place, array in zip(arrays[count:], self._run(program, arrays[:count], lengths), strict=True):
                place[...] = array

        return run

    def move_blocks(self, table: int, count: int, adding: DType | None) -> None:
        dtype = uint8 if adding is None else adding
        for source, destination, nbytes in array_at(table, Type((count, 3), int64)).tolist():
            block, place = (array_at(at, Type((nbytes // dtype.itemsize,), dtype)) for at in (source, destination))
            with np.errstate(all="ignore"):
                place[...] = block if adding is None else place + block
        counters.launches += 1


open_device = ReferenceDevice
