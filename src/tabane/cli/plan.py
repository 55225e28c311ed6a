"""`tabane plan`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tabane.cli.config import read_table
from tabane.cli.plan_report import as_json, print_report
from tabane.parallel import schedules
from tabane.parallel.planner import PRESETS, Choices, Cluster, Job, architecture_of, plans_for

_USUAL_BATCH, _LONGEST_USUAL_SEQUENCE = 1024, 8192
_MOST = 2**32  # keeps the search for divisors short


def _searched(help: str) -> Any:
    return Option(min=1, help=help, show_default="the best")


def plan(
    model: Annotated[
        str, Option(help=f"One of {', '.join(PRESETS)}; or a config.json, its folder, or its name on the Hub.")
    ],
    gpus: Annotated[int, Option(min=1, max=_MOST, help="In all.")] = 8,
    gpu_memory: Annotated[float | None, Option(metavar="GiB", help="Of each.", show_default="the cluster's")] = None,
    sequence: Annotated[
        int | None, Option(min=1, help="Tokens in each.", show_default=f"the context, up to {_LONGEST_USUAL_SEQUENCE}")
    ] = None,
    batch: Annotated[
        int | None,
        Option(min=1, max=_MOST, help="Sequences in each step.", show_default=f"{_USUAL_BATCH}, or the next that fits"),
    ] = None,
    tp: Annotated[int | None, _searched("Tensor ranks.")] = None,
    cp: Annotated[int | None, _searched("Context ranks.")] = None,
    pp: Annotated[int | None, _searched("Pipeline ranks.")] = None,
    dp: Annotated[int | None, _searched("Data ranks.")] = None,
    ep: Annotated[int | None, _searched("Expert ranks: 1, or as many as data ranks.")] = None,
    micro_batch: Annotated[int | None, _searched("Sequences in each forward pass.")] = None,
    virtual_stages: Annotated[int, Option(min=1, help="Stages on each pipeline rank, interleaved.")] = 1,
    schedule: Annotated[
        str | None, Option(help=f"One of {', '.join(schedules.NAMES)}.", show_default="1f1b, or interleaved")
    ] = None,
    zero: Annotated[int, Option(min=0, max=3, help="The stage of ZeRO.")] = Choices.zero,
    sp: Annotated[bool | None, Option(help="Sequence parallelism.", show_default="wherever tp is 2 or more")] = None,
    cluster: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Its GPUs and network.", show_default="H100s, 8 to a node")
    ] = None,
    top: Annotated[int, Option(min=1, help="Rows in the table.")] = 10,
    in_json: Annotated[bool, Option("--json", help="Print all the layouts as JSON, best first.")] = False,
) -> None:
    """Rank the ways to train a model on a GPU cluster, by estimated memory and simulated step time."""
    architecture = architecture_of(model)
    machines = Cluster() if cluster is None else _read_cluster(cluster)
    if gpu_memory is not None:
        machines = dataclasses.replace(machines, gpu_memory=gpu_memory)
    unit = gpus * (micro_batch or 1)  # a multiple of it suits every layout
    sequence = sequence or min(architecture.context, _LONGEST_USUAL_SEQUENCE)
    job = Job(architecture, batch or _USUAL_BATCH + -_USUAL_BATCH % unit, sequence, gpus)
    schedule = schedule or ("interleaved" if virtual_stages > 1 else Choices.schedule)
    choices = Choices(
        tp=tp,
        cp=cp,
        pp=pp,
        dp=dp,
        ep=ep,
        micro_batch=micro_batch,
        sp=sp,
        zero=zero,
        virtual=virtual_stages,
        schedule=schedule,
    )
    plans = plans_for(job, machines, choices)
    if in_json:
        print("[" + ",\n ".join(json.dumps(as_json(job, machines, each)) for each in plans) + "]")
    else:
        print_report(model, job, machines, plans, top)


def _read_cluster(path: Path) -> Cluster:
    settings = read_table(path, [field.name for field in dataclasses.fields(Cluster)])
    try:
        return Cluster(**{name: value for name, (_, value) in settings.items()})
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from None
