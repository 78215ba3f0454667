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
from computeai_hpc.client.remote.choice import client_for
from computeai_hpc.common.text import aligned, labelled, located
from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.spec.command_line import F

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
encoding_option = click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8, such as cp1252.")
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


def print_result(text: str = "") -> None:
    click.echo(printable(text))


def print_status(text: str) -> None:
    """Progress and warnings, which are not the result."""
    click.echo(printable(text), err=True)


def warn(text: str) -> None:
    print_status(f"warning: {text}")


def tell_of_namesake(client: "Client", command: str, job: str) -> None:
    """Say how to reach each, where a name is both a job's and a deployment's."""
    if own := client.jobs.namesake(job):
        name = job.partition("/")[0]
        print_status(
            f"note: {name} is both a job and a deployment. This is the job; the deployment: computeai {command} {own}"
        )


def shown(value: object) -> object:
    """Round a number for a table."""
    return f"{value:.5g}".replace("nan", "NaN") if isinstance(value, float) else value


def say_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def say_fields(fields: Sequence[tuple[str, object]], to: Callable[[str], None] = print_result) -> None:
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


def _as_csv_cell(value: object) -> str:
    """Spell a value so that a spreadsheet neither runs it nor splits it. A negative number is no formula."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    if re.match(r"\s*[-=+@]", value) and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", value):
        value = f"'{value}"
    # A spreadsheet that expects semicolons begins a cell after one, and a row after a line break, quotes or not.
    value = re.sub(r"(?<=[\r\n;\t])(?=[ \"]*[-=+@])", "'", value)
    if sys.stdout.isatty():
        value = printable(value)
    # The csv module leaves a carriage return unquoted where lines end with a newline alone.
    return '"' + value.replace('"', '""') + '"' if re.search(r'[",\r\n]', value) else value


def say_csv(rows: Sequence[Sequence[object]]) -> None:
    sys.stdout.writelines(",".join(map(_as_csv_cell, row)) + "\n" for row in rows)


def piped_text(most: int = -1) -> str:
    from computeai_hpc.common.encoding import SAVE_AS_UTF8, text_of

    return text_of(sys.stdin.buffer.read(most), "what comes from stdin", fix=SAVE_AS_UTF8)
