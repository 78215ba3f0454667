"""Ask about jobs, parameters and metrics in SQL.

computeai query "select name, state, seconds from jobs where state = 'FAILED'"
computeai query "select name, lr, val_loss from results where lr < 0.01" --csv
"""

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import csv_option, json_option
from computeai_hpc.cli.output import (
    print_csv,
    print_json,
    print_outcome,
    print_status,
    print_table,
    read_stdin,
    round_for_table,
)
from computeai_hpc.client.waiting import raise_if_query_failed
from computeai_hpc.errors import InputError

_MOST_BYTES = 2**22  # The client refuses a statement long before this.


@click.command()
@click.argument("statement", required=False, metavar="[SQL|-]")
@csv_option
@json_option
def query(statement: str | None, as_csv: bool, as_json: bool) -> None:
    """Run one read-only SQL statement over the tables jobs, parameters, metrics and results.

    With no statement, the tables' columns are listed. With -, the statement is read from stdin.
    """
    if as_csv and as_json:
        raise InputError("--csv and --json cannot be used together", fix="keep one of them")
    if statement is None:
        _list_tables(as_csv, as_json)
        return
    if statement == "-":
        statement = read_stdin(_MOST_BYTES)
    result = get_client().queries.select(statement)
    if as_json:
        print_json(result.make_records())
    elif as_csv:
        print_csv([result.columns, *result.rows])
    elif result.rows:
        print_table(result.columns, [list(map(_format_cell, row)) for row in result.rows])
    else:
        print_status("No rows match.")
    raise_if_query_failed([result])


def _format_cell(value: object) -> object:
    """Round as other tables do, but spell out a large number, such as a sum of seconds."""
    if isinstance(value, float) and 1e5 <= abs(value) < 1e15:
        return round(value)
    return round_for_table(value)


def _list_tables(as_csv: bool, as_json: bool) -> None:
    tables = get_client().queries.tables()
    if as_csv:
        rows = [(table, column) for table, columns in tables.items() for column in columns]
        print_csv([("table", "column"), *rows])
    else:
        lines = [f"{table}: {', '.join(columns)}" for table, columns in tables.items()]
        print_outcome(tables, "\n".join(lines), as_json)
