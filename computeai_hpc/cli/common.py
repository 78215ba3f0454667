"""What all commands share: the client, the JOB argument, --json, and printing."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import click
import msgspec

from computeai_hpc.client import Client
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.spec.command_line import F

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def connect() -> Client:
    return Client(os.environ)


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InputError("the current folder has been deleted", fix="cd to your project") from None


def _complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    with suppress(ComputeAIError, OSError):
        return [name for name in connect().jobs.names() if name.startswith(start)]
    return []


def job_argument(many: bool = False) -> Callable[[F], F]:
    if many:
        return click.argument("jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=_complete)
    return click.argument("job", shell_complete=_complete)


def say(text: str = "") -> None:
    click.echo(printable(text))


def tell(text: str) -> None:
    """Progress and warnings, which are not the result."""
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def indented(text: str, by: int = 4) -> str:
    return "\n".join(" " * by + line for line in text.splitlines())


def say_fields(fields: Sequence[tuple[str, object]], to: Callable[[str], None] = say) -> None:
    width = max(len(label) for label, _ in fields) + 2
    for label, value in fields:
        if value:
            to(f"  {label.ljust(width)}{indented(str(value), width + 2).lstrip()}")


def say_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Never cut or wrapped, so that names and paths can be copied, and grep finds them."""
    from rich.cells import cell_len

    cells = [
        ["-" if cell is None else printable(str(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        click.secho(line.rstrip(), bold=number == 0 or None)


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
