"""What all commands share: the client, the JOB argument, --json, and printing."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import click
import msgspec

from computeai_hpc.client import Client
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.remote.choice import client_for
from computeai_hpc.spec.command_line import F
from computeai_hpc.spec.text import aligned, labelled, located

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def connect() -> Client:
    return client_for(os.environ)


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise InputError("the current folder has been deleted", fix="cd to your project") from None


def full_path(text: str) -> str:
    return located(text, current_folder())


def completing(topic: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """For the shell, with the names of one of the client's topics."""

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        with suppress(ComputeAIError, OSError):
            return [name for name in getattr(connect(), topic).names() if name.startswith(start)]
        return []

    return complete


def job_argument(many: bool = False) -> Callable[[F], F]:
    if many:
        return click.argument("jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=completing("jobs"))
    return click.argument("job", shell_complete=completing("jobs"))


def topic(listing: Callable[..., None]) -> click.Group:
    """A group of commands that lists when it is given none."""

    @functools.wraps(listing)
    def alone_or_first(**values: object) -> None:
        context = click.get_current_context()
        if (command := context.invoked_subcommand) is None:
            listing(**values)
        else:
            context.default_map = {command: values if command == "list" else {"as_json": values["as_json"]}}

    return click.group(invoke_without_command=True)(json_option(alone_or_first))


def topic_with_list(described: Callable[[], None]) -> click.Group:
    """For one that has a `list` of its own."""

    @functools.wraps(described)
    def listing(as_json: bool) -> None:
        click.get_current_context().invoke(group.commands["list"], as_json=as_json)

    group = topic(listing)
    return group


def say(text: str = "") -> None:
    click.echo(printable(text))


def tell(text: str) -> None:
    """Progress and warnings, which are not the result."""
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def say_fields(fields: Sequence[tuple[str, object]], to: Callable[[str], None] = say) -> None:
    for line in labelled(fields):
        to(line)


def say_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for number, line in enumerate(aligned([header, *rows])):
        click.secho(line, bold=number == 0 or None)


def confirm(yes: bool) -> None:
    if yes:
        return
    click.echo("Delete? [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("nothing was deleted, since there is nobody to ask", fix="--yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise ComputeAIError("nothing was deleted")


def _as_text(cell: object) -> object:
    """So that a spreadsheet does not run it. A negative number is no formula."""
    is_formula = (
        isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell)
    )
    return f"'{cell}" if is_formula else cell


def say_csv(rows: Sequence[Sequence[object]]) -> None:
    import csv

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_as_text, row) for row in rows)


def piped_text(most: int = -1) -> str:
    from computeai_hpc.formats.tables import text_of

    try:
        return text_of(sys.stdin.buffer.read(most))
    except ValueError:
        raise InputError("what comes from stdin is not text", fix="save it as UTF-8") from None
