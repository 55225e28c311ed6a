"""The `reference` device: each primitive's NumPy rule, unfused. It is the oracle of every test."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tabane.ir import Node, Program
from tabane.ir.types import Array
from tabane.runtime.buffers import Buffer
from tabane.runtime.counters import counters
from tabane.runtime.device import Convention, Device, Executable


def interpret(program: Program, inputs: Sequence[Array]) -> list[Array]:
    """Evaluates a Program with NumPy."""
    values: dict[Node, Any] = dict(zip(program.inputs, inputs, strict=True))
    last_reader = {x: node for node in program.nodes for x in node.operands} | dict.fromkeys(program.outputs)
    with np.errstate(all="ignore"):
        for node in program.nodes:
            assert node.primitive is not None
            start = time.perf_counter()
            value = node.primitive.reference(*[values[x] for x in node.operands], **node.params)
            counters.time(node.primitive.name, time.perf_counter() - start)
            values[node] = value if node.results else np.asarray(value)
            for operand in node.operands:
                if last_reader[operand] is node:
                    values.pop(operand, None)
    return [values[x] for x in program.outputs]


class ReferenceDevice(Device):
    name = "reference"

    def describe(self) -> dict[str, str]:
        return {"runs": f"NumPy {np.__version__}, one operator at a time"}

    def prepare(self, program: Program, convention: Convention) -> Executable:
        def run(
            buffers: Sequence[Buffer], numbers: Sequence[float], commit: Callable[[Sequence[Buffer]], None]
        ) -> None:
            inputs = [buffer.view(x.type) for buffer, x in zip(buffers, program.inputs)]
            inputs += [np.asarray(number, x.dtype) for number, x in zip(numbers, program.inputs[len(buffers) :])]
            outputs = [Buffer.holding(array, x.type) for array, x in zip(interpret(program, inputs), program.outputs)]
            counters.launches += len(program.nodes)
            try:
                commit(outputs)
            except BaseException:
                commit(outputs)
                raise

        return run


open_device = ReferenceDevice
