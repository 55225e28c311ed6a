"""The loop of a scan: for each step it points the body's launch list at that step's rows, and runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tabane.compiler.views import View
from tabane.devices.cpu.language import Pointer, Value, Variable, call, function, leave, loop, run, when, where
from tabane.devices.cpu.launches import THREAD_NUMBER, Code, Launch, Tasks, Word, read, working_space
from tabane.devices.cpu.runner import ARENA_ADDRESS, FINISHED, FIRST_SLOT, generate_runner
from tabane.ir.lengths import padded
from tabane.ir.types import int64, uint8


class _Scan(NamedTuple):
    bind: Any
    lead: Any
    body: Any  # its launch list
    launches: Any
    table: Any
    rows_entry: Any  # where the table has a step's row count
    counts: Any
    steps: Any
    rows: Any
    reverse: Any
    carries: Any
    slots: Any
    arena: Any  # the body's, as an offset into scratch memory


class _Carry(NamedTuple):
    init: Any
    final: Any
    row_bytes: Any
    nbytes: Any
    copies: Any  # the offset of two copies in scratch memory, which the steps read and write in turn
    room: Any
    output_slot: Any


class _Slot(NamedTuple):
    start: Any
    row_bytes: Any  # 0 for a shared operand
    slot: Any


def _copy(destination: Value, source: Value, nbytes: Value) -> None:
    with when(nbytes > 0):
        call("memcpy", Pointer.at(destination, uint8), Pointer.at(source, uint8), nbytes, returns=int64)


def generate_scan() -> None:
    @function
    def scan(words: Pointer, first: Value, last: Value, scratch: Pointer) -> None:
        given, rest = read(_Scan, words)
        table, space, backward = (
            Pointer.at(given.table, int64),
            working_space(scratch, uint8).address,
            given.reverse.differs(0),
        )
        table[ARENA_ADDRESS] = space + given.arena

        def carry(i: Value) -> _Carry:
            return read(_Carry, rest + i * len(_Carry._fields))[0]

        def exchange(each: _Carry, turn: Value, had: Value, count: Value | int) -> None:
            """Examples that join take their carry from `final`, and those that leave put it there."""
            current = space + each.copies + turn * each.room
            _copy(current + had * each.row_bytes, each.final + had * each.row_bytes, (count - had) * each.row_bytes)
            _copy(each.final + count * each.row_bytes, current + count * each.row_bytes, (had - count) * each.row_bytes)

        for i in loop(0, given.carries):
            _copy(carry(i).final, carry(i).init, carry(i).nbytes)
        done, had = Variable(0), Variable(0)
        for step in loop(0, given.steps):
            count = Pointer.at(given.counts, int64)[where(backward, given.steps - 1 - step, step)]
            row = where(backward, given.rows - done.value - count, done.value)
            for i in loop(0, given.carries):
                each = carry(i)
                exchange(each, step & 1, had.value, count)
                table[FIRST_SLOT + i] = space + each.copies + (step & 1) * each.room
                table[FIRST_SLOT + each.output_slot] = space + each.copies + (~step & 1) * each.room
            for i in loop(0, given.slots):
                slot, _ = read(_Slot, rest + given.carries * len(_Carry._fields) + i * len(_Slot._fields))
                table[FIRST_SLOT + slot.slot] = slot.start + row * slot.row_bytes
            table[given.rows_entry] = count
            body = Pointer.at(given.body, int64)
            run(given.bind, body)
            table[FINISHED] = run(given.lead, body, 0, given.launches, scratch[THREAD_NUMBER])
            with when(table[FINISHED].differs(0)):
                leave(1)
            done.value, had.value = done.value + count, count
        for i in loop(0, given.carries):
            exchange(carry(i), given.steps & 1, had.value, 0)


class ScanBody(NamedTuple):
    """What the loop needs to know of the body's launch list, at the largest row count."""

    address: int
    launches: int
    table: int
    rows_entry: int
    arena_bytes: int
    work: int


def scan_launch(operands: Sequence[View], results: Sequence[View], params: dict[str, Any], body: ScanBody) -> Launch:
    (counts, *inputs), carries, per_row = operands, params["carries"], params["carries"] + params["sequences"]
    rows = inputs[carries].shape[0]

    def row_bytes(view: View) -> int:
        return view.size // view.shape[0] * view.dtype.itemsize

    words: list[Word] = []
    scratch = 0
    for i, (init, final) in enumerate(zip(inputs[:carries], results)):
        nbytes = init.size * init.dtype.itemsize
        words += _Carry(init, final, row_bytes(init), nbytes, scratch, padded(nbytes, 64), len(inputs) + i)
        scratch += 2 * padded(nbytes, 64)
    slots = [_Slot(view, row_bytes(view) if i < per_row else 0, i) for i, view in enumerate(inputs) if i >= carries]
    slots += [_Slot(view, row_bytes(view), len(inputs) + i) for i, view in enumerate(results) if i >= carries]
    runner = Code("bind", generate_runner), Code("lead", generate_runner)
    header = _Scan(*runner, *body[:4], counts, counts.size, rows, int(params["reverse"]), carries, len(slots), scratch)
    return Launch(
        f"scan {counts.size} steps of {inputs[0].shape}",
        Code("scan", generate_scan),
        [*header, *words, *(word for slot in slots for word in slot)],
        Tasks(1),
        body.work * counts.size,
        scratch + body.arena_bytes,
    )
