"""metrics."""

import math
import shutil
from typing import TYPE_CHECKING, Any, Literal

import click
import msgspec

from computeai_hpc.cli.common import (
    connect,
    job_argument,
    json_option,
    print_status,
    say_csv,
    say_json,
    say_table,
    shown,
)
from computeai_hpc.client import Client
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError, nearest, printable
from computeai_hpc.jobs.status.reports import JobStatus
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal, Metrics

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.results import TaskMetrics

Record = dict[str, Any]
_KEYS = ("job", "epoch", "step", "epochs_done")
_SOURCES = ("logged", "probe", "tensorboard", "csv", "trainer-state", "printed")
_MOST_NOTES = 10
_NONE_FOUND = 'No metrics were found. Print lines such as "epoch 3 loss=0.41", or use computeai.log.'


def _numbers(values: Metrics) -> dict[str, float]:
    """Tell NaN from a missing value. It is null again in JSON."""
    return {name: math.nan if value is None else value for name, value in values.items()}


def _no_such_metric(metric: str, names: list[str], option: str) -> InputError:
    fix = f"{option} {nearest(metric, names) or names[0]}" if names else ""
    return InputError(f'there is no metric "{metric}"', f"There are: {', '.join(names)}.", fix)


def _asked_goal(sort: str, names: list[str]) -> Goal:
    goal = goals.parse_goal(sort, "--sort")
    meant = [goal.metric] if goal.metric in names else goals.meanings(goal.metric, names)
    if not meant:
        raise _no_such_metric(goal.metric, names, "--sort")
    return goal._replace(metric=meant[0])


def _of_task(task: "TaskMetrics", state: str, parameters: set[str]) -> Record:
    record: Record = {"job": task.name, "state": state}
    taken = {*record, *parameters}
    record |= {f"given_{name}" if name in record else name: value for name, value in task.parameters.items()}
    own = {"epoch": task.epoch, "step": task.step} | _numbers(task.standing.values)
    # A script may well log its own lr, or be given the name of its loss.
    return record | {f"last_{name}" if name in taken else name: value for name, value in own.items()}


def _ranking(client: Client, jobs: list[JobStatus], sort: str | None) -> tuple[list[Record], list[str]]:
    """Return a record for each task, the winner first, and notes."""
    states = {job.name: job.state for job in jobs} | {task.name: task.state for job in jobs for task in job.tasks}
    tasks = [task for job in jobs for task in client.jobs.standings(job.id)]
    names = list(dict.fromkeys(name for task in tasks for name in task.standing.values))
    goal = _asked_goal(sort.removeprefix("last_"), names) if sort else goals.goal_among([t.standing for t in tasks])
    notes = [f"From {task.source}." for task in tasks if task.source][:1]
    notes += [f"{task.name}: {note}" for task in tasks for note in task.notes]
    if goal:
        tasks.sort(key=lambda task: task.standing.place(goal))
        notes.append(f"Ranked by {goal}, of the model that each task leaves.")
    elif names:
        notes.append("Not ranked, since no name tells which way is better. Try: --sort METRIC:min, or METRIC:max")
    parameters = {name for task in tasks for name in task.parameters}
    return [_of_task(task, states.get(task.name, ""), parameters) for task in tasks], notes


def _tasks_of(jobs: list[JobStatus]) -> list[tuple[str, str]]:
    """Return the name and the address of each job, and of each task that has begun."""
    found = []
    for job in jobs:
        tasks = [(task.name, f"{job.id}/{task.task}") for task in job.tasks if task.attempts]
        found += tasks if job.tasks else [(job.name, job.id)]
    return found


def _usage(client: Client, jobs: list[JobStatus]) -> list[Record]:
    return [
        {"job": name, "attempt": node.attempt} | msgspec.structs.asdict(node.sample)
        for name, address in _tasks_of(jobs)
        for node in client.jobs.usage(address)
    ]


def _rows(
    client: Client, jobs: list[JobStatus], by: Any, metric: str | None, source: Any
) -> tuple[list[Record], list[str]]:
    records, notes = [], []
    tasks = _tasks_of(jobs)
    for name, address in tasks:
        table = client.jobs.metrics(address, by, metric, source)
        own = [f"From {table.source}.", *table.notes] if table.source else table.notes
        notes += [f"{name}: {note}" if len(tasks) > 1 else note for note in own]
        for row in table.rows:
            place: Record = {"job": name, "epoch": row.epoch, "step": row.step}
            if row.progress is not None:
                place["epochs_done"] = row.epochs_done
            records.append(place | _numbers(row.values) | place)
    return records, notes


def _sorted(records: list[Record], sort: str) -> list[Record]:
    numbers = (name for record in records for name, value in record.items() if isinstance(value, float))
    goal = _asked_goal(sort, list(dict.fromkeys(numbers)))
    finite = [record for record in records if _has(record, goal.metric)]
    return sorted(finite, key=goal.rank) + [record for record in records if not _has(record, goal.metric)]


def _has(record: Record, metric: str) -> bool:
    value = record.get(metric)
    return isinstance(value, int | float) and math.isfinite(value)


def _axis(points: list[Record], columns: list[str]) -> str:
    if "host" in columns:
        return "seconds"
    epochs = [(record["job"], record.get("epoch")) for record in points]
    if len(set(epochs)) == len(epochs) and all(epoch is not None for _, epoch in epochs):
        return "epoch"
    return next((name for name in ("step", "epochs_done") if name in columns), "epoch")


def _plot(records: list[Record], columns: list[str], metric: str) -> None:
    import plotext

    if metric not in columns or metric in _KEYS:
        raise _no_such_metric(metric, [column for column in columns if column not in _KEYS], "--plot")
    points = [record for record in records if _has(record, metric)]
    axis = _axis(points, columns)
    names = list(dict.fromkeys(record["job"] for record in points))
    for number, name in enumerate(names):
        own = [record for record in points if record["job"] == name and record.get(axis) is not None]
        marker = "*+ox#%"[number % 6] if len(names) > 1 else "braille"
        label = name if len(names) > 1 else None
        plotext.plot([r[axis] for r in own], [goals.plottable(r[metric]) for r in own], marker=marker, label=label)
    plotext.theme("clear")
    plotext.title(f"{printable(metric)} by {axis}")
    plotext.plotsize(min(shutil.get_terminal_size().columns, 120), 20)
    click.echo(plotext.build())
    if len(points) < sum(record.get(metric) is not None for record in records):
        print_status(f"warning: {metric} is NaN in places, which are not drawn")


def _say_records(records: list[Record], columns: list[str]) -> None:
    sized = {"memory", "gpu_memory"} if "host" in columns else set()

    def cell(record: Record, column: str) -> object:
        return format_size(record[column] or 0) if column in sized else shown(record.get(column))

    say_table(columns, [[cell(record, column) for column in columns] for record in records])


def _show(records: list[Record], plot: str | None, as_csv: bool, names_job: bool) -> None:
    columns = list(dict.fromkeys(name for record in records for name, value in record.items() if value is not None))
    if plot is not None:
        usual = next(filter(goals.is_loss, columns), "memory" if "host" in columns else columns[-1])
        _plot(records, columns, plot.lower() or usual)
    elif as_csv:
        say_csv([columns, *([record.get(name) for name in columns] for record in records)])
    else:
        _say_records(records, columns if names_job else columns[1:])


@click.command()
@job_argument(many=True)
@click.option("--plot", metavar="[METRIC]", is_flag=False, flag_value="", help="Plot one metric. Default: the loss.")
@click.option("--by", type=click.Choice(["epoch", "step"]), help="Default: by epoch, if there are several.")
@click.option("--sort", metavar="METRIC[:min|:max]", help="Rank by this. Default: what names a sweep's winner.")
@click.option("--source", type=click.Choice(_SOURCES), help="Where to take the numbers from. Default: the best.")
@click.option("--usage", is_flag=True, help="CPU, memory and GPU use on each node instead.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def metrics(
    jobs: tuple[str, ...],
    plot: str | None,
    by: Literal["epoch", "step"] | None,
    sort: str | None,
    source: str | None,
    usage: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show the metrics of jobs, and where they came from. An epoch that was repeated after a resume appears once.

    A sweep's tasks are ranked by the model that each leaves, with their parameters as columns.
    """
    if as_csv + as_json + (plot is not None) > 1:
        raise InputError("--plot, --csv and --json cannot be used together", fix="keep one of them")
    client = connect()
    found = list(map(client.jobs.status, jobs))
    is_ranking = any(job.tasks for job in found) and plot is None and not (usage or by or source)
    if is_ranking:
        records, notes = _ranking(client, found, sort)
    elif usage:
        records, notes = _usage(client, found), []
    else:
        records, notes = _rows(client, found, by, (plot or sort or "").lower().partition(":")[0] or None, source)
    if sort and not is_ranking:
        records = _sorted(records, sort)
    for note in notes[:_MOST_NOTES] + notes[_MOST_NOTES:][-1:]:
        print_status(note)
    if as_json:
        say_json(records)
    elif not records:
        print_status("No samples yet." if usage else _NONE_FOUND)
    else:
        _show(records, plot, as_csv, names_job=is_ranking or len(_tasks_of(found)) > 1)
