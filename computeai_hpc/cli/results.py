"""checkpoints and metrics."""

import os
import shutil
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import click
import msgspec

from computeai_hpc.cli.common import connect, job_argument, json_option, say, say_csv, say_json, say_table, tell
from computeai_hpc.client import Client
from computeai_hpc.errors import InputError, nearest, printable
from computeai_hpc.jobs.status import JobStatus
from computeai_hpc.spec.goals import lower_is_better, parse_goal, plottable
from computeai_hpc.spec.units import format_duration, format_size

if TYPE_CHECKING:
    from computeai_hpc.jobs.results import CheckpointReport

Record = dict[str, Any]
_KEYS = ("job", "epoch", "step")


def _shown(value: object) -> object:
    return f"{value:.5g}" if isinstance(value, float) else value


@click.command()
@job_argument()
@json_option
def checkpoints(job: str, as_json: bool) -> None:
    """List a job's checkpoints. A star marks the one that it would go on from."""
    found = connect().jobs.checkpoints(job)
    if as_json:
        return say_json(found)
    if not found:
        return tell(
            "No checkpoints were found. --checkpoint-dir and --checkpoint-pattern cover other places and names."
        )
    folder = os.path.commonpath([os.path.dirname(checkpoint.path) for checkpoint in found])
    rows = [
        (
            checkpoint.epoch,
            checkpoint.step,
            format_size(checkpoint.size),
            format_duration(max(0, time.time() - checkpoint.modified)),
            _state(checkpoint),
            _shown(checkpoint.loss),
            _shown(checkpoint.accuracy),
            os.path.relpath(checkpoint.path, folder),
        )
        for checkpoint in found
    ]
    say_table(("EPOCH", "STEP", "SIZE", "AGE", "STATE", "LOSS", "ACCURACY", "FILE"), rows)
    return say(f"in {folder}")


def _state(checkpoint: "CheckpointReport") -> str:
    if checkpoint.problem:
        return f"torn: {checkpoint.problem}"
    state = "the probe's" if checkpoint.by_probe else "intact"
    return f"{state} *" if checkpoint.resumes else state


def _latest(client: Client, job: JobStatus, parameters: set[str]) -> Iterator[Record]:
    states = {task.name: task.state for task in job.tasks}
    for task in client.jobs.latest_metrics(job.id):
        own: Record = {"job": task.name, "state": states.get(task.name, job.state)}
        given = {f"given_{name}" if name in own else name: value for name, value in task.parameters.items()}
        last = {"epoch": task.last.epoch, "step": task.last.step} | task.last.values
        # A script may well log its own lr, or be given the name of its loss.
        yield (
            own
            | given
            | {f"last_{name}" if name in {*own, *parameters} else name: value for name, value in last.items()}
        )


def _ranked(records: list[Record], sort: str | None) -> list[Record]:
    numbers = list(
        dict.fromkeys(name for record in records for name, value in record.items() if isinstance(value, float))
    )
    usual = (name for start in ("val", "eval", "") for name in numbers if name.startswith(start) and "loss" in name)
    text = sort or next(usual, None) or next((name for name in numbers if lower_is_better(name) is not None), None)
    if text is None:
        return records
    metric, lowest = parse_goal(text, "--sort")
    if metric not in numbers:
        raise InputError(
            f'there is no metric "{metric}"', f"There are: {', '.join(numbers)}.", nearest(metric, numbers) or ""
        )
    return sorted(records, key=lambda r: (r.get(metric) is None, (r.get(metric) or 0) * (1 if lowest else -1)))


def _plot(records: list[Record], columns: list[str], metric: str, is_usage: bool) -> None:
    import plotext

    if metric not in columns or metric in _KEYS:
        known = [column for column in columns if column not in _KEYS]
        fix = f"--plot {nearest(metric, known) or known[0]}" if known else ""
        raise InputError(f'there is no metric "{metric}"', f"There are: {', '.join(known)}.", fix)
    points = [record for record in records if record.get(metric) is not None]
    epochs = [(record["job"], record.get("epoch")) for record in points]
    by_epoch = len(set(epochs)) == len(epochs) and all(epoch is not None for _, epoch in epochs)
    axis = "seconds" if is_usage else "step" if not by_epoch and "step" in columns else "epoch"
    names = list(dict.fromkeys(record["job"] for record in points))
    for number, name in enumerate(names):
        own = [record for record in points if record["job"] == name and record.get(axis) is not None]
        marker = "*+ox#%"[number % 6] if len(names) > 1 else "braille"
        label = name if len(names) > 1 else None
        plotext.plot([r[axis] for r in own], [plottable(r[metric]) for r in own], marker=marker, label=label)
    plotext.theme("clear")
    plotext.title(f"{printable(metric)} by {axis}")
    plotext.plotsize(min(shutil.get_terminal_size().columns, 120), 20)
    click.echo(plotext.build())


@click.command()
@job_argument(many=True)
@click.option("--plot", metavar="[METRIC]", is_flag=False, flag_value="", help="Plot one metric. Default: the loss.")
@click.option("--by", type=click.Choice(["epoch", "step"]), help="Default: by epoch, if there are several.")
@click.option("--sort", metavar="METRIC[:min|:max]", help="Rank a sweep's tasks by this. Default: the loss.")
@click.option("--usage", is_flag=True, help="CPU, memory and GPU use on each node instead.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def metrics(
    jobs: tuple[str, ...],
    plot: str | None,
    by: Literal["epoch", "step"] | None,
    sort: str | None,
    usage: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show the metrics of jobs, from their logs. An epoch that was repeated after a resume appears once.

    For a sweep, the tasks are ranked by their last values, with their parameters as columns.
    """
    if as_csv + as_json + (plot is not None) > 1:
        raise InputError("--plot, --csv and --json cannot be used together", fix="keep one of them")
    client = connect()
    records: list[Record] = []
    found_jobs = list(map(client.jobs.status, jobs))
    ranking = any(found.tasks for found in found_jobs) and plot is None and not usage and not by
    if not ranking:
        found_jobs = [
            one
            for found in found_jobs
            for one in ([client.jobs.status(t.name) for t in found.tasks if t.attempts] if found.tasks else [found])
        ]
    for found in found_jobs:
        if ranking:
            records += _latest(
                client, found, {name for job in found_jobs for task in job.tasks[:1] for name in task.parameters}
            )
        elif usage:
            for attempt, sample in map(msgspec.structs.astuple, client.jobs.usage(found.id)):
                records.append({"job": found.name, "attempt": attempt} | msgspec.structs.asdict(sample))
        else:
            for row in client.jobs.metrics(found.id, by):
                place = {"job": found.name, "epoch": row.epoch, "step": row.step}
                records.append(place | row.values | place)
    if ranking or sort:
        records = _ranked(records, sort)
    if as_json:
        return say_json(records)
    columns = list(dict.fromkeys(name for record in records for name, value in record.items() if value is not None))
    if not records:
        return tell(
            "No samples yet."
            if usage
            else 'No metrics were found. Print lines such as "epoch 3 loss=0.41", or use computeai.log.'
        )
    if plot is not None:
        usual = next((name for name in columns if "loss" in name), "memory" if usage else columns[-1])
        return _plot(records, columns, plot.lower() or usual, usage)
    if as_csv:
        rows: list[list[Any]] = [columns, *([record.get(name) for name in columns] for record in records)]
        return say_csv(rows)
    if len(found_jobs) == 1 and not ranking:
        columns.remove("job")
    sized = {"memory", "gpu_memory"} if usage else set()
    cells = [[format_size(r[c] or 0) if c in sized else _shown(r.get(c)) for c in columns] for r in records]
    return say_table(columns, cells)
