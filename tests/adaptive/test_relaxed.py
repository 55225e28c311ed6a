"""Relaxed synchronization on real ranks, against one process. A made-up clock says which rank is slow, and when."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import ranks
from support.training import at_step

import tabane as tb
from tabane import nn, optim, parallel
from tabane.adaptive import Policy, RelaxedSync
from tabane.adaptive.relaxed import timing
from tabane.data import Arrays, DataLoader
from tabane.nn import functional as F
from tabane.runtime.counters import counters
from tabane.train import Checkpoint, Run, Stopped, Trainer, read_metrics

ON_REFERENCE = {"env": {"TABANE_DEVICE": "reference"}}
BATCH, WINDOW = 12, 3
X = np.random.default_rng(0).normal(size=(5 * BATCH + 4, 4)).astype("f4")  # an epoch's last batch is short
EXAMPLES = Arrays(X, (X[:, 0] * X[:, 1] > 0).astype(np.int64))


class Job:
    """`cost(job)` gives the seconds of each forward pass, and may do anything else."""

    def __init__(self, cost=lambda job: 1, last_layer=None, **options):
        tb.seed(0)
        self.world, self.cost, self.now, self.trials = parallel.init(), cost, 0, 0
        self.rank, size = self.world.rank, self.world.size
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), last_layer or nn.Identity())
        self.sharing = parallel.sharing_of(parallel.shard(self.model, f"dp={size}"))
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.01, eps=1e-3)
        self.schedule = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.98)
        self.loader = DataLoader(EXAMPLES, BATCH // size, shuffle=True, rank=self.rank, world_size=size)
        self.relaxed = RelaxedSync(self.model, window=WINDOW, **options)
        timing.clocks = lambda world: timing.Times(self.now, 0)

    @property
    def is_detached(self):
        return self.rank in self.relaxed.detached

    def loss(self, x, y):
        if self.model.training:
            self.trials += self.is_detached
            self.now += self.cost(self)
        return F.cross_entropy(self.model(x), y)

    def step(self, x, y):
        self.optimizer.zero_grad()
        (loss := self.loss(x, y)).backward()
        self.optimizer.step()
        self.schedule.step()
        return loss

    def trainer(self, **options):
        options |= {"schedule": self.schedule, "validation": DataLoader(EXAMPLES, 10), "evaluate_every": 4}
        policies = [self.relaxed, Freezer(self)]
        return Trainer(self.model, self.loss, self.optimizer, self.loader, policies=policies, **options)

    def fit(self, folder, steps, **options):
        trainer = self.trainer(**options)
        with trainer.resumable(folder, save_every=2):
            trainer.fit(steps, progress=False)

    def until_two_steps_after_rejoining(self, *_):
        time.sleep(0.005 * bool(self.relaxed.detached))  # leaves the cores to the trials
        actions = [(x.step, x.action) for x in self.relaxed.decisions]
        return not self.relaxed.detached and (self.relaxed.steps_done - 2, "rejoined") in actions

    def outcome(self):
        weights = np.concatenate([x.numpy().ravel() for x in self.model.state_dict().values()])
        return {"steps": self.relaxed.steps_done, "weights": weights.tolist(), "decisions": self.relaxed.decisions}


class Freezer(Policy):
    """It has a collective in each step, and freezes a layer while a rank is detached."""

    name = "freezer"

    def __init__(self, job):
        super().__init__()
        self.job = job

    def _after_step(self):
        self.job.sharing.mesh.world.barrier(name=f"step {self.steps_done}")
        if self.steps_done == 5:
            self.job.model[0].requires_grad_(False)


def slow(*slow_ranks, trials=np.inf, then=lambda job: None):
    """Those ranks are five times slower, until they have made so many trial steps."""

    def cost(job):
        then(job)
        return 5 if job.rank in slow_ranks and job.trials < trials else 1

    return cost


def actions(outcome):
    return [(subject, action) for _, _, subject, action, _ in outcome["decisions"]]


def agreed(outcomes):
    assert all(each == outcomes[0] for each in outcomes)
    return outcomes[0]


@pytest.fixture(autouse=True)
def on_reference(monkeypatch):
    monkeypatch.setattr(timing, "clocks", timing.clocks)  # a Job replaces it
    with tb.device("reference"):
        yield


def with_the_trainer(folder):
    def stop(trainer, metrics):
        if job.until_two_steps_after_rejoining():
            trainer.stop()

    job = Job(lambda job: 5 if job.trials < {0: 20, 2: 40}.get(job.rank, 0) else 1)
    job.fit(folder, 10_000, callbacks=[stop], accumulate=2)
    return job.outcome()


def test_ranks_leave_and_rejoin_and_training_is_that_of_one_process(tmp_path):
    outcome = agreed(ranks.on_ranks(4, with_the_trainer, tmp_path / "ranks", **ON_REFERENCE))
    assert sorted(actions(outcome)) == [(f"rank {r}", action) for r in (0, 2) for action in ("detached", "rejoined")]
    assert outcome["decisions"][0][0] == WINDOW and "5.0 times as long" in outcome["decisions"][0][-1]
    assert "trial steps took 2,000.0 ms of work" in outcome["decisions"][-1][-1]

    (alone := Job()).fit(tmp_path / "alone", outcome["steps"], accumulate=2)
    np.testing.assert_allclose(outcome["weights"], alone.outcome()["weights"], atol=1e-5)
    for line, expected in zip(read_metrics(tmp_path / "ranks"), read_metrics(tmp_path / "alone"), strict=True):
        assert line == pytest.approx({name: expected[name] for name in line}, rel=1e-4)
        assert ("validation_loss" in line) == (line["step"] % 4 == 0)
    logged = (tmp_path / "ranks" / "decisions.jsonl").read_text().splitlines()
    assert [list(json.loads(line).values()) for line in logged] == outcome["decisions"]


class JointNorm(nn.BatchNorm1d):
    """It takes a batch of one."""

    def forward(self, x):
        return super().forward(x.reshape(-1, 1)).reshape(x.shape)


def own_loop(job, folder, steps=None):
    parts = {"model": job.model, "optimizer": job.optimizer, "schedule": job.schedule, "relaxed": job.relaxed}
    training = job.relaxed.training(job.step, job.optimizer, job.loader, steps=steps, parts=parts)
    with Run(folder, parts, save_every=3) as run, training as batches:
        for x, y in batches:
            with job.relaxed.step():
                loss = job.step(x, y)
            run.advance(loss)
            if job.until_two_steps_after_rejoining():
                break
    assert run.step == run.saved_step == job.relaxed.steps_done
    return job.outcome()


def own_loops(folder):
    """In an epoch's last batch, three ranks divide four examples."""
    recovers = own_loop(Job(slow(3, trials=10)), Path(folder, "recovers"))
    stays_slow = own_loop(Job(slow(0)), Path(folder, "stays"), 9)
    with_buffers = own_loop(Job(slow(1), JointNorm(1)), Path(folder, "buffers"), 5)
    too_few = own_loop(Job(lambda job: (1, 9, 4, 1)[job.rank], min_ranks=3), Path(folder, "few"), 12)
    job = Job()
    job.optimizer.param_groups[0]["lr"] *= 1 + job.rank
    job.schedule = optim.lr_scheduler.ExponentialLR(job.optimizer, 0.98)
    with pytest.raises(ValueError, match="drifted apart"):
        own_loop(job, Path(folder, "apart"))
    with pytest.raises(ValueError, match="needs a layout with only dp"):
        RelaxedSync(parallel.shard(nn.Linear(2, 2), "zero=1"))

    def hiccups(job):
        counters.compilations += (is_compiling := job.rank == 1 and job.relaxed.steps_done < 5)
        return 100 if is_compiling or (job.rank == 2 and job.relaxed.steps_done % 3 == 0) else 1 + job.rank / 4

    return [recovers, stays_slow, with_buffers, too_few, own_loop(Job(hiccups), Path(folder, "hiccups"), 12)]


def test_a_loop_of_ones_own(tmp_path):
    outcomes = agreed(ranks.on_ranks(4, own_loops, tmp_path, **ON_REFERENCE))
    for number, (outcome, rank) in enumerate(zip(outcomes, (3, 0, 1, 1))):
        assert actions(outcome) == [(f"rank {rank}", "detached"), (f"rank {rank}", "rejoined")]
        assert (outcome["decisions"][1][-1] == "training has ended") == (number > 0)
    assert not outcomes[-1]["decisions"]
    for number, outcome in enumerate(outcomes[:2]):
        alone = own_loop(Job(), tmp_path / str(number), outcome["steps"])
        np.testing.assert_allclose(outcome["weights"], alone["weights"], atol=1e-5)


def interruptions(folder):
    def interrupt():
        os.kill(os.getpid(), signal.SIGUSR1)

    job = Job(slow(0))
    with pytest.raises(Stopped) as stopped:
        job.fit(Path(folder, "attached"), 100, callbacks=[at_step(7, interrupt)])
    assert stopped.value.step == job.relaxed.steps_done == Checkpoint.load(Path(folder, "attached")).step == 7
    (resumed := Job()).fit(Path(folder, "attached"), 10)

    job = Job(slow(0, then=lambda job: job.trials == 2 and interrupt()))
    with pytest.raises(Stopped) as stopped:
        job.fit(Path(folder, "detached"), 10_000)
    assert stopped.value.step == Checkpoint.load(Path(folder, "detached")).step
    assert job.relaxed.decisions[-1].reason == "it has had a signal to stop"

    job = Job(slow(1))
    with pytest.raises(FloatingPointError, match="step 8"):
        job.fit(Path(folder, "nan"), 100, callbacks=[at_step(7, lambda: job.model[2].bias.assign([np.nan] * 2))])

    job = Job(slow(1))
    training = job.relaxed.training(job.step, job.optimizer, job.loader)
    unaware = Run(Path(folder, "unaware"), {"model": job.model})
    with pytest.raises(RuntimeError, match="add RelaxedSync to its parts"), unaware, training as batches:
        for batch in batches:
            with job.relaxed.step():
                unaware.advance(job.step(*batch))
    return resumed.outcome()


def test_signals_resuming_and_divergence_while_a_rank_is_detached(tmp_path):
    outcome = agreed(ranks.on_ranks(2, interruptions, tmp_path, **ON_REFERENCE))
    assert [x[-1] for x in outcome["decisions"][1:]] == ["the run has started again"]
    (alone := Job()).fit(tmp_path / "alone", 7)
    (alone := Job()).fit(tmp_path / "alone", 10)
    np.testing.assert_allclose(outcome["weights"], alone.outcome()["weights"], atol=1e-5)
    assert [line["step"] for line in read_metrics(tmp_path / "attached")] == list(range(1, 11))


def long_silence(folder):
    """Neither rank hears from the other for longer than the time limit."""

    def pause(job):
        if job.trials == 1 or (job.rank == 0 and job.relaxed.steps_done == 5):
            parallel.init(timeout=1)
            time.sleep(2)
            parallel.init(timeout=60)

    (job := Job(slow(1, then=pause))).fit(folder, 8)
    return job.outcome()


def test_a_long_detachment_does_not_time_out(tmp_path):
    assert agreed(ranks.on_ranks(2, long_silence, tmp_path, **ON_REFERENCE))["steps"] == 8


def failing(folder, rank, how):
    def fail(job):
        if job.rank == rank and job.relaxed.detached:
            {"raise": lambda: 1 / 0, "kill": lambda: os.kill(os.getpid(), signal.SIGKILL), "exit": sys.exit}[how]()

    Job(slow(0, then=fail)).fit(folder, 1_000_000)


@pytest.mark.parametrize(
    ("rank", "how", "message"),
    [
        (0, "raise", "ZeroDivisionError"),
        (1, "raise", "ZeroDivisionError"),
        (0, "kill", "rank 0 of 2: its process was killed"),
        (0, "exit", "needs rank 0, whose program has ended"),
    ],
)
def test_a_failure_ends_the_job(tmp_path, rank, how, message):
    done = ranks.attempt(2, failing, tmp_path, rank, how, timeout=60, **ON_REFERENCE)
    assert done.returncode and message in done.stderr


def test_misuse_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"call tb\.parallel\.shard"):
        RelaxedSync(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="must be above 1"):
        Job(slowness=1)
    job = Job()
    with pytest.raises(RuntimeError, match=r"use Trainer\.fit"), job.relaxed.step():
        pass
    training = job.relaxed.training(job.step, job.optimizer, job.loader)
    with pytest.raises(RuntimeError, match="enter it before"), training, Run(tmp_path, {"relaxed": job.relaxed}):
        pass
    training = job.relaxed.training(job.step, job.optimizer, DataLoader(EXAMPLES, world_size=2))
    with pytest.raises(ValueError, match="got 0 and 2"), training:
        pass


@pytest.mark.parametrize(
    ("work", "waiting", "slowness", "most", "expected"),
    [
        ([1, 1.9], 0, 1.2, 1, []),  # the other would take 2
        ([1, 2.1], 0, 1.2, 1, [1]),
        ([1, 5], 4, 2, 1, []),  # the step is 9, where it would be 5
        ([5, 1, 9, 1], 0, 2, 2, [2, 0]),
        ([5, 1, 5, 1], 0, 2, 1, []),  # one of the two would have to stay
    ],
)
def test_a_rank_is_detached_only_if_that_pays(work, waiting, slowness, most, expected):
    pace = timing.Times.pace([timing.Times(x, waiting + max(work) - x) for x in work])
    assert timing.stragglers(dict(enumerate(work)), pace, slowness, most) == expected


def own_time():
    world = parallel.init()
    stopwatch = timing.Stopwatch(world, 1)
    time.sleep(0.5 * world.rank)
    world.barrier()
    return stopwatch.lap()


def test_waiting_is_not_counted_as_work():
    (waiter_work, waiter_waiting), (sleeper_work, _) = ranks.on_ranks(2, own_time)
    assert waiter_work < min(waiter_waiting, sleeper_work)
