"""Where the hours went, and what they cost.

computeai usage --project vision --by user --since 2026-01
"""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, get_args

import click
import msgspec

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import check_one_format, csv_option, json_option
from computeai_hpc.cli.output import print_csv, print_json, print_notes, print_result, print_status, print_table
from computeai_hpc.client import types
from computeai_hpc.client.text import teams
from computeai_hpc.common.units import format_moment, money
from computeai_hpc.errors import InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import TokenGrouping, TokenReport, UsageGrouping, UsageReport

Grouping = TypeVar("Grouping", bound=str)

# The first of each is the default of --by.
_HOUR_GROUPINGS: tuple[UsageGrouping, ...] = get_args(types.UsageGrouping)
_TOKEN_GROUPINGS: tuple[TokenGrouping, ...] = ("model", "project", "key", "user", "month")
_PROVIDER_GROUPINGS: tuple[TokenGrouping, ...] = ("provider",)


@click.command()
@click.option(
    "--by",
    metavar="WHAT",
    help="Group by project (the default), user, job or month. "
    "With --tokens, group by model (the default), project, key, user or month.",
)
@click.option("--tokens", is_flag=True, help="Show what the callers of language models owe.")
@click.option("--providers", is_flag=True, help="Show what outside providers cost, for each of their models.")
@click.option("--since", metavar="DATE", help="2026-03, 2026-03-15 or 30d. Default: the start of the month.")
@click.option("--until", metavar="DATE", help="Count up to the end of that day or month. Default: now.")
@click.option("--project", metavar="NAME", help="Count one project, or a tenant's projects. Default: all of yours.")
@click.option("--user", metavar="NAME", help="Count one user's jobs.")
@click.option("--all", "all_projects", is_flag=True, help="Count every project that Slurm lets you see.")
@click.option("--plot", is_flag=True, help="Draw bars.")
@csv_option
@json_option
def usage(
    by: str | None,
    tokens: bool,
    providers: bool,
    since: str | None,
    until: str | None,
    project: str | None,
    user: str | None,
    all_projects: bool,
    plot: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show GPU and CPU hours and their cost, for every attempt of every job. With --tokens, show tokens.

    Lost hours are the hours of interrupted attempts. For your own jobs, only the time after the checkpoint that the
    job resumed from is lost. For other users' jobs, the whole attempt counts as lost.

    Idle hours are the GPU hours in which a GPU did nothing, by the summaries that jobs leave in their project's folder.
    The hours that no summary covers are unmeasured.
    """
    check_one_format(plot, as_csv, as_json)
    if tokens and providers:
        raise InputError("--tokens and --providers cannot be used together", fix="keep one of them")
    if tokens or providers:
        token_grouping = _choose_grouping(by, _PROVIDER_GROUPINGS if providers else _TOKEN_GROUPINGS)
        token_report = get_client().cluster.tokens(token_grouping, since, until, project, user)
        _print_tokens(token_report, token_grouping, plot, as_csv, as_json)
    else:
        grouping = _choose_grouping(by, _HOUR_GROUPINGS)
        report = get_client().cluster.usage(grouping, since, until, project, user, all_projects)
        _print_hours(report, grouping, plot, as_csv, as_json)


def _choose_grouping(typed: str | None, allowed: Sequence[Grouping]) -> Grouping:
    if not typed:
        return allowed[0]
    for grouping in allowed:
        if grouping == typed:
            return grouping
    raise InputError(f'that usage cannot be shown by "{typed}"', fix=f"--by {' or '.join(allowed)}")


def _print_hours(report: UsageReport, by: str, plot: bool, as_csv: bool, as_json: bool) -> None:
    _print_period(report)
    if as_csv or as_json:
        _export(by, types.UsageRow, report.lines, as_json)
    elif report.lines and plot:
        _plot(*teams.choose_hours_to_plot(report.lines, by))
    elif report.lines:
        rows = [teams.format_usage_cells(line, report.currency) for line in report.lines]
        print_table((by.upper(), *teams.USAGE_COLUMNS), rows)


def _print_tokens(report: TokenReport, by: str, plot: bool, as_csv: bool, as_json: bool) -> None:
    _print_period(report)
    if as_csv or as_json:
        _export(by, types.TokenLine, report.lines, as_json)
    elif report.lines and plot:
        _plot(f"Tokens by {by}", {line.key: line.tokens_in + line.tokens_out for line in report.lines})
    elif report.lines:
        _print_token_table(report, by)


def _print_token_table(report: TokenReport, by: str) -> None:
    """Print what each provider costs, or else what callers owe."""
    shows_cost = by == "provider"
    rows = []
    for line in report.lines:
        amount = line.cost if shows_cost else line.owed
        rows.append((*teams.format_token_cells(line), money(amount, report.currency)))
    print_table((by.upper(), *teams.TOKEN_COLUMNS, "COST" if shows_cost else "OWED"), rows)


def _print_period(report: UsageReport | TokenReport) -> None:
    period = f"From {format_moment(report.since)} to {format_moment(report.until)}"
    print_status(period if report.lines else f"{period}: nothing was used.")
    print_notes(*report.notes)


def _export(by: str, line_type: type[msgspec.Struct], lines: Sequence[msgspec.Struct], as_json: bool) -> None:
    """Print every field as JSON or CSV. The first field, which is the key, is named after --by."""
    columns = [by, *line_type.__struct_fields__[1:]]
    rows = [msgspec.structs.astuple(line) for line in lines]
    if as_json:
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        print_csv([columns, *rows])


def _plot(title: str, amounts: dict[str, float]) -> None:
    screen_width = min(shutil.get_terminal_size().columns, 120)
    label_width = max(map(len, amounts)) + 20
    print_result("\n".join([title, *teams.draw_bars(amounts, max(10, screen_width - label_width))]))
