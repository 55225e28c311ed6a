"""What the simulator finds, without its cost, so that thousands of long schedules can be priced at once.

They are exact when all stages take the same time, but for the last, which may take more in each pass; when
weight ≤ forward ≤ input on each; and when Chimera has whole rounds of micro-batches.
"""

from tabane.parallel.layout import Layout
from tabane.parallel.planner.simulator import StageTime


def duration(layout: Layout, micro_batches: int, stage: StageTime, last: StageTime) -> float:
    p, m = layout.pp, micro_batches
    if layout.schedule == "chimera":
        # The longest path meets the last stage either once in each round, or for all of one direction's half of it.
        extra, half = last.total - stage.total, p // 2
        once = 2 * stage.forward + (2 * p - 2) * stage.backward + extra
        always = (half + 1) * stage.forward + (3 * half - 1) * stage.backward + half * extra
        return (p - 2) * stage.forward + m // p * max(once, always)
    busy = busy_time(layout, m, stage, last)
    if layout.schedule == "zb-h1":
        tail = (p - 1) * stage.input + stage.weight - min(m, p) * last.weight
        return (p - 1) * stage.forward + busy + max(tail, 0)
    return (p - 1) * (stage.forward + stage.backward) + busy


def busy_time(layout: Layout, micro_batches: int, stage: StageTime, last: StageTime) -> float:
    """That of a rank which holds the last stage."""
    if layout.schedule == "chimera":
        return micro_batches * (stage.total + last.total) / 2
    return micro_batches * ((layout.virtual - 1) * stage.total + last.total)


def activations(layout: Layout, micro_batches: int, rank: int) -> int:
    """The most forward passes, of one stage each, whose activations a rank holds at once."""
    p, m = layout.pp, micro_batches
    match layout.schedule:
        case "gpipe":
            return m
        case "interleaved":
            return min(2 * (p - 1 - rank) + (layout.virtual - 1) * p + 1, m * layout.virtual)
        case "chimera":
            return p // 2 + 1 + min(rank, p - 1 - rank)
        case "zb-h1":
            return min(p, m)
    return min(p - rank, m)
