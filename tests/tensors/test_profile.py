import itertools
import json
import sys

import numpy as np
import pytest

import tabane as tb
from tabane import nn, optim
from tabane.runtime.counters import clock, counters


def line(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def launches_in(profile, path):
    profile.save_trace(path)
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_the_trace_holds_every_launch_in_order(device, tmp_path):
    x = tb.tensor(np.ones((4, 4)))
    with tb.profile() as p:
        tb.eval(tb.tanh(x @ x) @ x)
        tb.eval(tb.cumprod(x, 0) + 1)
    events = launches_in(p, tmp_path / "trace.json")
    assert len(events) == p.launches and {event["name"] for event in events} == set(p.seconds)
    assert sum(event["dur"] for event in events) == pytest.approx(1e6 * sum(p.seconds.values()))
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(events))


def test_devices_report_starts_on_the_shared_clock(device):
    starts, before = [], clock()
    with tb.profile() as p:
        p.note_launch = lambda kernel, seconds, start: starts.append(start)
        tb.eval(tb.tensor([1.0]) + 1)
    assert starts and all(before <= start <= clock() for start in starts)


def test_gaps_are_kept_and_overlaps_are_laid_end_to_end(tmp_path):
    with tb.profile() as p:
        now = clock()
        for name, start in [("a", now), ("b", now), ("c", now + 5)]:
            counters.time(name, 1.0, start)
    starts = np.array([event["ts"] for event in launches_in(p, tmp_path / "trace.json")])
    np.testing.assert_allclose(starts - starts[0], [0, 1e6, 5e6])


def test_calls_know_their_line_only_while_a_profile_is_open():
    x, layer = tb.ones(2), nn.Linear(2, 2)
    with tb.profile():
        assert ((x + 1)._value.call.origin, layer(x)._value.call.origin) == (line(), line())
        assert tb.map(layer, [x])[0]._value.call.origin == line()
    assert not hasattr((x + 1)._value.call, "origin")


def test_a_compiled_function_that_is_called_often_still_knows_the_line():
    x, double = tb.ones(2), tb.compile(lambda x: 2 * x)
    with tb.profile():
        assert {double(x)._value.call.origin for _ in range(100)} == {line()}


def test_a_bad_index_still_names_only_its_own_line():
    with tb.profile(), pytest.raises(IndexError) as caught:
        index = tb.tensor(1) + 5
        found, where = tb.ones(2)[index], line()
        (found * 2).item()
    assert str(caught.value).endswith(f"used at {where}.")


def test_what_did_not_batch_is_aggregated_by_line_and_reason():
    with tb.profile() as outer:
        counters.note_unbatched("a.py:1", "shapes differ", 2)
        with tb.profile() as inner:
            counters.note_unbatched("a.py:1", "operands differ", 4)
            counters.note_unbatched("a.py:1", "shapes differ", 3)
    counters.note_unbatched("b.py:2", "too late", 9)
    assert outer.unbatched == [("a.py:1", "shapes differ", 5), ("a.py:1", "operands differ", 4)]
    assert [each.calls for each in inner.unbatched] == [4, 3]
    assert " 5  a.py:1: shapes differ" in str(outer)
    assert "not batched" not in str(tb.profile())


@pytest.mark.parametrize(
    "hold, copies",
    [
        (lambda model: None, 0),
        (lambda model: model.weight.numpy(), 0),
        (lambda model: model.state_dict(), 2),
        (lambda model: np.asarray(model.weight), 1),
        (lambda model: model.bias * 2, 1),
    ],
)
def test_forced_copies(device, hold, copies):
    model, x = nn.Linear(3, 2), tb.tensor([1.0, 2.0, 3.0])
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    tb.eval(list(model.parameters()))
    with tb.profile() as p:
        for _ in range(2):
            optimizer.zero_grad()
            loss = model(x).sum()
            loss.backward()
            _held = hold(model)
            optimizer.step()
    assert p.forced_copies == ({line(-1): 2 * copies} if copies else {})
    assert (line(-2) in str(p)) == bool(copies)


def test_an_open_profile_cannot_be_entered_again():
    with tb.profile() as p, pytest.raises(RuntimeError, match="already open"):
        p.__enter__()
    assert not counters.timers
