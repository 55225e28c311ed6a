"""What `tabane plan` prints: a table of layouts, and drawings of the best."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tabane.parallel import schedules
from tabane.parallel.planner import Cluster, Job, Plan, simulate
from tabane.parallel.planner.flags import megatron_flags, tabane_flags
from tabane.parallel.planner.memory import GIB, SAFE_SHARE
from tabane.parallel.planner.simulator import Span
from tabane.parallel.planner.timing import Timing

_COLOURS = {"safe": "green", "risky": "yellow", "oom": "red"}
_LETTERS = {"forward": "F", "backward": "B", "input": "I", "weight": "W", "update": "U"}
_STYLES = {"forward": "blue", "backward": "green", "input": "green", "weight": "cyan", "update": "magenta"}
_IDLE = "."
_BAR, _MOST_ROWS = 40, 16


def as_json(job: Job, cluster: Cluster, plan: Plan) -> dict[str, Any]:
    layout, memory, seconds = plan.layout, plan.memory, plan.time.total
    return {
        "tp": layout.tp,
        "cp": layout.cp,
        "pp": layout.pp,
        "dp": layout.dp,
        "ep": layout.ep,
        "micro_batch": plan.micro_batch,
        "accumulation": plan.accumulation,
        "batch": job.batch,
        "state_gib": memory.state / GIB,
        "activation_gib": (memory.activations + memory.logits) / GIB,
        "verdict": plan.verdict,
        "simulated_step_seconds": seconds,
        "simulated_mfu": job.batch
        * job.sequence
        * job.model.flops(job.sequence)
        / (seconds * job.ranks * cluster.tflops * 1e12),
        "parallel": str(layout),
    }


def print_report(name: str, job: Job, cluster: Cluster, plans: Sequence[Plan], top: int) -> None:
    console, best = Console(highlight=False, markup=False, emoji=False, soft_wrap=True), plans[0]
    console.print(
        f"{name}: {job.model.parameters:,} parameters, and {job.batch:,} sequences of {job.sequence:,} tokens a step,\n"
        f"on {job.ranks:,} × {cluster.gpu_memory:g} GiB. Memory is estimated and times are simulated, not measured.\n"
    )
    console.print(_table(job, cluster, plans[:top]))
    if len(plans) > top:
        console.print(f"and {len(plans) - top:,} more, which --top or --json shows.")
    if best.verdict == "oom":
        console.print(
            "\nNone fits. Try more GPUs, a shorter --sequence, a higher --zero, or fewer fixed sizes.", style="red"
        )
    console.print(f"\n{best.layout}, with micro-batches of {best.micro_batch}", style="bold")
    safe = SAFE_SHARE * cluster.gpu_memory
    console.print(f"\nMemory of a GPU: {best.memory.total / GIB:.2f} GiB, where up to {safe:.4g} is safe")
    console.print(_bars({part: size / GIB for part, size in best.memory._asdict().items()}, cluster.gpu_memory))
    console.print(f"\nSimulated step: {best.time.total:.4g} s")
    console.print(_bars(best.time._asdict(), best.time.total))
    console.print(_schedule(job, cluster, best, console.width))
    console.print(f"\nTabane:\n  mpiexec -n {job.ranks} tabane train {tabane_flags(job, best)}")
    console.print(f"Megatron-LM:\n  {megatron_flags(job, best) or f'It has no {best.layout.schedule} schedule.'}")


def _table(job: Job, cluster: Cluster, plans: Sequence[Plan]) -> Table:
    sizes = ["tp", "cp", "pp", "dp", *["ep"] * bool(job.model.experts), "micro_batch", "accumulation"]
    short = {"micro_batch": "micro", "accumulation": "accum"}
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="bold")
    for title in (*(short.get(x, x) for x in sizes), "state GiB", "activ. GiB", "verdict", "step s", "MFU"):
        table.add_column(title, justify="right")
    for plan in plans:
        row = as_json(job, cluster, plan)
        table.add_row(
            *(str(row[size]) for size in sizes),
            f"{row['state_gib']:.2f}",
            f"{row['activation_gib']:.2f}",
            Text(plan.verdict, _COLOURS[plan.verdict]),
            f"{row['simulated_step_seconds']:#.4g}",
            f"{row['simulated_mfu']:.1%}",
        )
    return table


def _bars(parts: Mapping[str, float], room: float) -> Text:
    """Each part starts where the one before it ends. A full row is `room`, or their sum if that is more."""
    scale, start, lines = _BAR / max(room, sum(parts.values())), 0.0, []
    for name, size in parts.items():
        if size:
            left, right = round(start * scale), round((start + size) * scale)
            lines.append(
                Text.assemble(
                    f"  {name:<12}|{' ' * left}", ("#" * (right - left), "blue"), f"{' ' * (_BAR - right)}| {size:.4g}"
                )
            )
            start += size
    return Text("\n").join(lines)


def _schedule(job: Job, cluster: Cluster, plan: Plan, width: int) -> Text:
    layout = plan.layout
    count = min(plan.accumulation, max(2 * layout.pp, 4) if layout.pp <= _MOST_ROWS else layout.pp)
    stage, last = Timing(job, layout, cluster).stages(plan.micro_batch)
    actions = schedules.schedule(layout.schedule, layout.pp, count, layout.virtual)
    timeline = simulate(actions, [stage] * (layout.pp * layout.virtual - 1) + [last])
    columns = max(width - 12, 20)
    kinds = [kind for kind in _LETTERS if any(action.kind == kind for action in actions[0])]
    text = Text(f"\nSchedule: {layout.schedule}, drawn for {count} of {plan.accumulation} micro-batches\n")
    for rank in sorted({round(i * (layout.pp - 1) / (_MOST_ROWS - 1)) for i in range(_MOST_ROWS)}):
        text += Text.assemble(
            f"  rank {rank:<4}", _row(timeline.ranks[rank], columns / timeline.duration, columns), "\n"
        )
    legend = ", ".join(f"{_LETTERS[kind]} {kind}" for kind in kinds)
    return text + f"  {legend}, {_IDLE} idle; every other micro-batch is in lower case"


def _row(spans: Sequence[Span], scale: float, columns: int) -> Text:
    row = Text()
    for action, start, end in spans:
        letter = _LETTERS[action.kind].lower() if action.micro_batch % 2 else _LETTERS[action.kind]
        row.append(_IDLE * (round(start * scale) - len(row)), "dim")
        row.append(letter * (round(end * scale) - len(row)), _STYLES[action.kind])
    return row.append(_IDLE * (columns - len(row)), "dim")
