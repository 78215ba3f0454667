"""Show how two jobs differ.

computeai diff resnet resnet-2
computeai diff lr/0 lr/3 --brief
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from computeai_hpc.cli.context import get_client
from computeai_hpc.cli.options import complete_names, json_option
from computeai_hpc.cli.output import print_json, print_notes, print_result, round_for_table
from computeai_hpc.common.text import aligned
from computeai_hpc.errors import printable

if TYPE_CHECKING:
    from computeai_hpc.client.types import CodeChange, JobDiff, ValuePair

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_MOST_ROWS = 40
_WIDEST_CELL = 48


@click.command()
@click.argument("a", shell_complete=complete_names("jobs"))
@click.argument("b", shell_complete=complete_names("jobs"))
@click.option("--brief", is_flag=True, help="Name the files that differ, and leave out their lines.")
@json_option
def diff(a: str, b: str, brief: bool, as_json: bool) -> None:
    """Show how two jobs differ in options, arguments, inputs, packages, code and results.

    A and B are jobs, sweeps, or tasks of sweeps such as lr/3. What looks like a secret is hidden.
    """
    found = get_client().results.diff(a, b)
    if as_json:
        print_json(found)
        return
    _print_table(found)
    _print_rest(found)
    if not brief:
        for change in found.code or []:
            _print_lines(change)
    print_notes(*found.notes)


def _print_table(found: JobDiff) -> None:
    sections = {
        "Options": found.options,
        "Arguments": found.arguments,
        "Inputs": found.inputs,
        "Packages": found.packages or [],
        "Git": found.git,
        "Results": found.results,
    }
    rows: list[list[object]] = [["", found.a, found.b]]
    below: dict[int, list[str]] = {}  # A long value would push the whole column of B off the screen.
    for title, pairs in sections.items():
        if pairs:
            rows.append([title, "", ""])
        for pair in pairs[:_MOST_ROWS]:
            cells = _format_cells(pair)
            if max(map(len, cells)) > _WIDEST_CELL:
                below[len(rows)] = aligned([[f"    {found.a}", cells[0]], [f"    {found.b}", cells[1]]])
                cells = ["", ""]
            rows.append([f"  {pair.name}", *cells])
        if len(pairs) > _MOST_ROWS:
            rows.append([f"  and {len(pairs) - _MOST_ROWS:,} more in --json", "", ""])
    for number, line in enumerate(aligned(rows)):
        click.secho("\n".join([line, *below.get(number, [])]), bold=line in sections)


def _format_cells(pair: ValuePair) -> list[str]:
    values = [round_for_table(pair.a), round_for_table(pair.b)]
    if values[0] == values[1] and pair.a != pair.b:  # Rounding must not hide a difference.
        values = [pair.a, pair.b]
    return ["-" if value is None else str(value) for value in values]


def _print_rest(found: JobDiff) -> None:
    if found.variables:
        click.secho("Variables that differed in the shell", bold=True)
        print_result(f"  {', '.join(found.variables)}")
    if found.code:
        click.secho("Code", bold=True)
        shown = found.code[:_MOST_ROWS]
        for line in aligned([[f"  {change.change}", change.path, change.remark or ""] for change in shown]):
            click.echo(line)
        if len(found.code) > len(shown):
            print_result(f"  and {len(found.code) - len(shown):,} more in --json")
    parts = {
        "options": found.options,
        "arguments": found.arguments,
        "inputs": found.inputs,
        "packages": found.packages,
        "code": found.code,
    }
    if same := [name for name, differences in parts.items() if differences == []]:
        print_result(f"The same in both: {', '.join(same)}.")


def _print_lines(change: CodeChange) -> None:
    if change.diff:
        click.echo()
        for line in change.diff.removesuffix("\n").split("\n"):
            click.secho(printable(line), fg=_COLOURS.get(line[:1]))
