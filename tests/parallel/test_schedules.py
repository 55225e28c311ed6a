"""Every schedule is complete, ends, and has the bubble and the activations that were published for it."""

import itertools
import random
from collections import Counter
from fractions import Fraction

import pytest

from tabane.parallel.layout import Layout
from tabane.parallel.planner import StageTime, closed_forms, simulate
from tabane.parallel.schedules import NAMES, Action, schedule, stage_ranks

KINDS = {"zb-h1": ("forward", "input", "weight"), "pipedream": ("forward", "backward", "update")}
TIMES = [StageTime(1, 1, 1), StageTime(5, 8, 3)]


def sizes(name):
    """(ranks, micro-batches, virtual stages)."""
    for p, m, u in itertools.product((1, 2, 3, 4, 5, 6, 8), (*range(1, 13), 16, 24), (1, 2, 3)):
        if (u > 1 and p > 1 and not m % p) if name == "interleaved" else (u == 1 and not (name == "chimera" and p % 2)):
            yield p, m, u


def run(name, p, m, u, time):
    return simulate(schedule(name, p, m, u), [time] * (p * u))


@pytest.mark.parametrize("name", NAMES)
def test_each_action_happens_once_on_a_rank_that_holds_its_stage(name):
    for p, m, u in sizes(name):
        holders = stage_ranks(name, p, u)
        expected = [
            (holders[stage][i % len(holders[stage])], Action(kind, stage, i))
            for kind, stage, i in itertools.product(KINDS.get(name, ("forward", "backward")), range(p * u), range(m))
        ]
        timeline = run(name, p, m, u, StageTime())
        assert Counter((rank, x.action) for rank, spans in enumerate(timeline.ranks) for x in spans) == Counter(
            expected
        )


@pytest.mark.parametrize("time", TIMES)
@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zb-h1"])
def test_the_idle_time_is_the_published_one(name, time):
    f, b, w = time.forward, time.backward, time.weight
    for p, m, u in sizes(name):
        if name != "zb-h1" or m >= p:
            published = (p - 1) * (f + b - 2 * w) if name == "zb-h1" else Fraction((p - 1) * (f + b), u)
            assert run(name, p, m, u, StageTime(*(Fraction(x, u) for x in time))).bubble == published


def test_chimeras_idle_share_is_the_published_one():
    for p, m, _ in sizes("chimera"):
        if not m % p:
            timeline = run("chimera", p, m, 1, StageTime(2, 1, 1))  # it counts both passes as equal slots
            assert Fraction(timeline.bubble, timeline.duration) == Fraction(p - 2, 2 * m + p - 2)


@pytest.mark.parametrize("time", TIMES)
def test_pipedream_is_never_idle_in_its_steady_state(time):
    for p in range(1, 9):
        for spans in run("pipedream", p, 4 * p, 1, time).ranks:
            steady = [x for x in spans if x.action.kind == "backward" and p <= x.action.micro_batch <= 3 * p]
            assert steady[-1].start - steady[0].start == 2 * p * time.total


def test_pipedream_keeps_up_to_p_versions_of_the_weights():
    for p in range(1, 9):
        version, stashed, most = 0, {}, 0
        for kind, _, i in schedule("pipedream", p, 3 * p)[0]:
            version += kind == "update"
            if kind == "forward":
                stashed[i] = version
            elif kind == "backward":
                del stashed[i]
            most = max(most, len({version, *stashed.values()}))
        assert most == p


@pytest.mark.parametrize("name", NAMES)
def test_the_activations_are_the_published_ones(name):
    for p, m, u in sizes(name):
        if name != "chimera" or not m % p:
            timeline = run(name, p, m, u, StageTime())
            held = [Fraction(timeline.activations(rank), u) for rank in range(p)]
            assert max(held) == min(m, {"gpipe": m, "interleaved": p + Fraction(p - 1, u)}.get(name, p))
            assert name != "chimera" or min(held) == p // 2 + 1


@pytest.mark.parametrize("name", NAMES)
def test_the_closed_forms_equal_the_simulator(name):
    draw = random.Random(0).randint
    for p, m, u in sizes(name):
        if name == "chimera" and m % p:
            continue
        layout = Layout(pp=p, virtual=u, schedule=name)
        for most in (0, 3, 20, 200):
            weight, forward, input = sorted(draw(1, 30) for _ in range(3))
            head, update = draw(0, most), draw(0, 9) * (name == "pipedream")
            stage = StageTime(forward, input, weight, update)
            last = StageTime(forward + head, input + head * draw(1, 2), weight + head, update)
            timeline = simulate(schedule(name, p, m, u), [stage] * (p * u - 1) + [last])
            assert closed_forms.duration(layout, m, stage, last) == timeline.duration
            assert closed_forms.busy_time(layout, m, stage, last) == timeline.duration - timeline.bubble
        assert all(closed_forms.activations(layout, m, rank) == timeline.activations(rank) for rank in range(p))


def test_the_simulator_finds_a_deadlock():
    first, second = schedule("gpipe", 2, 2)
    one_at_a_time = (first[0], first[2], first[1], first[3])
    with pytest.raises(ValueError, match=r"deadlocks, with rank 0 at .*backward.* and rank 1 at .*forward"):
        simulate((one_at_a_time, second), [StageTime()] * 2)


def test_interleaving_needs_whole_rounds():
    with pytest.raises(ValueError, match="a multiple of pp micro-batches, and 6 % 4 = 2"):
        schedule("interleaved", 4, 6, 2)
    with pytest.raises(ValueError, match="1 or more micro-batches, got 0"):
        schedule("1f1b", 4, 0)
