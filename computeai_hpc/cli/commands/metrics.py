"""Show the metrics of jobs.

computeai metrics resnet --plot loss
"""

from __future__ import annotations

import shutil
from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import check_one_format, csv_option, jobs_argument, json_option
from computeai_hpc.cli.output import print_csv, print_json, print_status, print_table, print_warnings, round_for_table
from computeai_hpc.client import metric_records
from computeai_hpc.client.metric_records import SOURCES, Record
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import printable
from computeai_hpc.spec import goals

if TYPE_CHECKING:
    from computeai_hpc.client.types import MetricsGrouping, MetricsSource

_POSITION_COLUMNS = ("job", "epoch", "step", "epochs_done")
_BYTE_COLUMNS = ("memory", "gpu_memory")
_MARKERS = "*+ox#%"
_MOST_NOTES = 10
_NO_METRICS = 'No metrics were found. Print lines such as "epoch 3 loss=0.41", or use computeai.log.'


@click.command()
@jobs_argument
@click.option("--plot", metavar="[METRIC]", is_flag=False, flag_value="", help="Plot one metric. Default: the loss.")
@click.option(
    "--by", type=click.Choice(["epoch", "step"]), help="One row for each. Default: epoch, if there are several epochs."
)
@click.option(
    "--sort", metavar="METRIC[:min|:max]", help="Rank by this metric. Default: the metric that picks a sweep's winner."
)
@click.option("--source", type=click.Choice(SOURCES), help="Where to take the numbers from. Default: the best source.")
@click.option("--usage", is_flag=True, help="Show the CPU, memory and GPU use on each node instead.")
@csv_option
@json_option
def metrics(
    jobs: tuple[str, ...],
    plot: str | None,
    by: MetricsGrouping | None,
    sort: str | None,
    source: MetricsSource | None,
    usage: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show the metrics of jobs, and where they came from. An epoch that was repeated after a resume appears once.

    A sweep's tasks are ranked by the model that each task leaves, with their parameters as columns.
    """
    check_one_format(plot is not None, as_csv, as_json)
    client = get_client()
    statuses = list(map(client.jobs.status, jobs))
    query = metric_records.MetricsQuery(plot=plot, by=by, sort=sort, source=source, usage=usage)
    found = metric_records.read(client, statuses, query)
    _print_notes(found.notes)
    if as_json:
        print_json(found.records)
    elif not found.records:
        print_status("No samples yet." if usage else _NO_METRICS)
    elif plot is not None:
        _plot(found.records, plot.lower())
    elif as_csv:
        _print_as_csv(found.records)
    else:
        _print_as_table(found.records, found.needs_job_column)


def _print_notes(notes: list[str]) -> None:
    """Print the first notes, and also the last note, which says how a sweep was ranked."""
    for note in notes[:_MOST_NOTES]:
        print_status(note)
    if len(notes) > _MOST_NOTES:
        print_status(notes[-1])


def _list_columns(records: list[Record]) -> list[str]:
    """Return the names that have a value in any record. The first is always "job"."""
    return list(dict.fromkeys(name for record in records for name, value in record.items() if value is not None))


def _is_usage(columns: list[str]) -> bool:
    return "host" in columns


def _print_as_csv(records: list[Record]) -> None:
    columns = _list_columns(records)
    rows = [[record.get(column) for column in columns] for record in records]
    print_csv([columns, *rows])


def _print_as_table(records: list[Record], needs_job_column: bool) -> None:
    columns = _list_columns(records)
    if not needs_job_column:
        columns = columns[1:]

    def format_cell(record: Record, column: str) -> object:
        if column in _BYTE_COLUMNS and _is_usage(columns):
            return format_size(record[column] or 0)
        return round_for_table(record.get(column))

    print_table(columns, [[format_cell(record, column) for column in columns] for record in records])


def _choose_metric(columns: list[str], typed: str) -> str:
    """Return the metric to plot, which by default is the loss."""
    fallback = "memory" if _is_usage(columns) else columns[-1]
    metric = typed or next(filter(goals.is_loss, columns), fallback)
    plottable = [column for column in columns if column not in _POSITION_COLUMNS]
    if metric not in plottable:
        raise metric_records.make_unknown_metric_error(metric, plottable, "--plot")
    return metric


def _choose_axis(points: list[Record], columns: list[str]) -> str:
    """Return the column for the x axis. Epochs serve only if each point has an epoch of its own."""
    if _is_usage(columns):
        return "seconds"
    epochs = {(point["job"], point["epoch"]) for point in points if point.get("epoch") is not None}
    if len(epochs) == len(points):
        return "epoch"
    for name in ("step", "epochs_done"):
        if name in columns:
            return name
    return "epoch"


def _plot(records: list[Record], typed_metric: str) -> None:
    columns = _list_columns(records)
    metric = _choose_metric(columns, typed_metric)
    points = [record for record in records if metric_records.has_finite_value(record, metric)]
    click.echo(_draw(points, metric, _choose_axis(points, columns)))
    if len(points) < sum(record.get(metric) is not None for record in records):
        print_warnings(f"{metric} is NaN in places, which are not drawn")


def _draw(points: list[Record], metric: str, axis: str) -> str:
    """Return a plot with a curve for each job. It has no colours, so several curves get a marker each."""
    import plotext

    jobs = list(dict.fromkeys(point["job"] for point in points))
    for index, job in enumerate(jobs):
        own = [point for point in points if point["job"] == job and point.get(axis) is not None]
        xs = [point[axis] for point in own]
        ys = [goals.plottable(point[metric]) for point in own]
        if len(jobs) > 1:
            plotext.plot(xs, ys, marker=_MARKERS[index % len(_MARKERS)], label=job)
        else:
            plotext.plot(xs, ys, marker="braille")
    plotext.theme("clear")
    plotext.title(f"{printable(metric)} by {axis}")
    plotext.plotsize(min(shutil.get_terminal_size().columns, 120), 20)
    return str(plotext.build())
