"""usage."""

import shutil
from collections.abc import Sequence
from typing import Any, get_args

import click
import msgspec

from computeai_hpc.cli.common import connect, json_option, print_result, print_status, say_csv, say_json, say_table
from computeai_hpc.client.text import teams
from computeai_hpc.cluster.teams.usage import By, UsageRow
from computeai_hpc.common.text import aligned
from computeai_hpc.common.units import format_moment
from computeai_hpc.errors import InputError
from computeai_hpc.serving.deployments.token_usage import TokenLine


def _export(by: str, lines: Sequence[Any], fields: Sequence[str], as_json: bool) -> None:
    columns = [by, *fields[1:]]
    rows = [msgspec.structs.astuple(line) for line in lines]
    say_json([dict(zip(columns, row, strict=True)) for row in rows]) if as_json else say_csv([columns, *rows])


def _plot(title: str, amounts: dict[str, float]) -> None:
    width = max(10, min(shutil.get_terminal_size().columns, 120) - max(map(len, amounts)) - 20)
    print_result("\n".join([title, *aligned(teams.bars(amounts, width))]))


def _ways(tokens: bool, providers: bool) -> list[str]:
    """Return what --by may be. The first is its default."""
    if providers:
        return ["provider"]
    if tokens:
        return ["model", "project", "key", "user", "month"]
    return list(get_args(By))


@click.command()
@click.option(
    "--by", metavar="WHAT", help="project (the default), user, job or month. Tokens: model, key too, and no job."
)
@click.option("--tokens", is_flag=True, help="What the callers of language models owe.")
@click.option("--providers", is_flag=True, help="What outside providers cost, by their models.")
@click.option("--since", metavar="DATE", help="2026-03, 2026-03-15 or 30d. Default: the start of the month.")
@click.option("--until", metavar="DATE", help="Up to the end of that day or month. Default: now.")
@click.option("--project", metavar="NAME", help="One project, or a tenant's. Default: all of yours.")
@click.option("--user", metavar="NAME", help="One user's jobs.")
@click.option("--all", "everyones", is_flag=True, help="Every project that Slurm lets you see.")
@click.option("--plot", is_flag=True, help="Draw bars.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def usage(tokens: bool, providers: bool, plot: bool, as_csv: bool, as_json: bool, **query: Any) -> None:
    """Show GPU and CPU hours and their cost, for every attempt of every job; or tokens.

    Lost hours are those of interrupted attempts: for your own jobs, the part after the checkpoint from which they
    went on; for others, all.
    """
    if plot + as_csv + as_json > 1:
        raise InputError("--plot, --csv and --json cannot be used together", fix="keep one of them")
    ways = _ways(tokens, providers)
    if (by := query["by"] or ways[0]) not in ways or (tokens and providers):
        raise InputError(
            "that usage cannot be shown in this way",
            fix=f"--by {' or '.join(ways)}, with one of --tokens and --providers at most",
        )
    query["by"], cluster = by, connect().cluster
    if tokens or providers:
        report: Any = cluster.tokens(**{name: value for name, value in query.items() if name != "everyones"})
        fields, columns = TokenLine.__struct_fields__, teams.token_columns(providers)
        rows = [teams.token_cells(line, report.currency, providers) for line in report.lines]
        bars = f"Tokens by {by}", {line.key: line.tokens_in + line.tokens_out for line in report.lines}
    else:
        report, fields, columns = cluster.usage(**query), UsageRow.__struct_fields__, teams.USAGE_COLUMNS
        rows, bars = (
            [teams.usage_cells(line, report.currency) for line in report.lines],
            teams.to_plot(report.lines, by),
        )
    print_status(
        f"From {format_moment(report.since)} to {format_moment(report.until)}"
        + ": nothing was used." * (not report.lines)
    )
    for note in report.notes:
        print_status(f"note: {note}")
    if as_csv or as_json:
        _export(by, report.lines, fields, as_json)
    elif rows:
        _plot(*bars) if plot else say_table((by.upper(), *columns), rows)
