"""Every valid layout for a job, best first."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from tabane.parallel import schedules
from tabane.parallel.layout import Layout
from tabane.parallel.planner.cluster import Cluster
from tabane.parallel.planner.job import Job
from tabane.parallel.planner.memory import GIB, MIXED_PRECISION, Memory, Profile, Verdict
from tabane.parallel.planner.timing import StepTime, Timing

_ORDER = {verdict: i for i, verdict in enumerate(get_args(Verdict))}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What is decided already. The search tries every value of what is None."""

    tp: int | None = None
    cp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None
    micro_batch: int | None = None
    sp: bool | None = None  # wherever tp ≥ 2
    zero: int = 1
    virtual: int = 1
    schedule: str = "1f1b"


class Plan(NamedTuple):
    layout: Layout
    micro_batch: int
    accumulation: int
    memory: Memory
    time: StepTime
    verdict: Verdict


def plans_for(job: Job, cluster: Cluster, choices: Choices, profile: Profile = MIXED_PRECISION) -> list[Plan]:
    """Sorted by verdict, and then by step time; those out of memory by size.

    If there is none, ValueError has the arithmetic that failed for the layout that came nearest.
    """
    plans: list[Plan] = []
    misses: list[tuple[int, str]] = []
    sizes = [choices.micro_batch] if choices.micro_batch else divisors(job.batch)
    for layout in _layouts(job, choices, misses):
        if faults := list(job.layout_faults(layout)):
            misses.append((len(faults), f"{layout}: {' Also, '.join(faults)}"))
            continue
        fitting = [size for size in sizes if not job.batch % (size * layout.dp) and not job.batch_fault(layout, size)]
        if not fitting:
            misses.append((0, f"{layout}: {job.batch_fault(layout, sizes[0])}"))
            continue
        timing = Timing(job, layout, cluster, profile)
        for size in fitting:
            memory = profile.memory(job, layout, size)
            verdict = memory.verdict(cluster.gpu_memory * GIB)
            plans.append(Plan(layout, size, job.batch // (size * layout.dp), memory, timing.step(size), verdict))
    if not plans:
        nearest = min(misses, key=lambda miss: miss[0])[1]
        raise ValueError(nearest if len(misses) == 1 else f"no layout is valid. The nearest is {nearest}")
    return sorted(plans, key=merit)


def merit(plan: Plan) -> tuple[int, float]:
    """Less is better."""
    return _ORDER[plan.verdict], sum(plan.memory if plan.verdict == "oom" else plan.time)


def divisors(number: int) -> list[int]:
    small = [i for i in range(1, math.isqrt(number) + 1) if not number % i]
    return sorted({*small, *(number // i for i in small)})


def _layouts(job: Job, choices: Choices, misses: list[tuple[int, str]]) -> Iterator[Layout]:
    """Those that use all the ranks. Why any other was passed over is added to `misses`."""
    c, model = choices, job.model
    dp = c.dp or (c.ep if c.ep != 1 else None)
    schedules.check(c.schedule, c.pp or 2, c.virtual)
    _check_ranks(job.ranks, {"tp": c.tp, "cp": c.cp, "pp": c.pp, "dp": dp})
    # Where dp is free too, it can take the ranks that no valid size of another axis would.
    limits = (model.heads, job.sequence, model.layers) if dp is None else (0, 0, 0)
    axes = ([given] if given else divisors(math.gcd(job.ranks, n)) for given, n in zip((c.tp, c.cp, c.pp), limits))
    for tp, cp, pp in itertools.product(*axes):
        data, left = divmod(job.ranks, tp * cp * pp)
        if left or dp not in (None, data):
            continue
        settings: dict[str, Any] = {"dp": data, "tp": tp, "cp": cp, "pp": pp, "sp": tp > 1 if c.sp is None else c.sp}
        for ep in [c.ep] if c.ep else sorted({1, data if model.experts else 1}):
            try:
                yield Layout(**settings, ep=ep, zero=c.zero, virtual=c.virtual, schedule=c.schedule)
            except ValueError as error:
                misses.append((sys.maxsize, f"dp={data},tp={tp},cp={cp},pp={pp}: {error}"))


def _check_ranks(ranks: int, sizes: dict[str, int | None]) -> None:
    given = {axis: size for axis, size in sizes.items() if size}
    product, is_whole = math.prod(given.values()), len(given) == len(sizes)
    if product != ranks if is_whole else ranks % product:
        arithmetic = f"{' × '.join(given)} = {' × '.join(map(str, given.values()))}"
        raise ValueError(
            f"ranks must equal tp × cp × pp × dp, and {ranks} is not {'' if is_whole else 'a multiple of '}{arithmetic}"
            f"{f' = {product}' if len(given) > 1 else ''}."
        )
