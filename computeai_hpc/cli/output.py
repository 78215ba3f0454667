"""Print results on stdout and everything else on stderr, and read the user's answers."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence

import click
import msgspec

from computeai_hpc.common.text import aligned, labelled
from computeai_hpc.errors import ComputeAIError, InputError, printable

INTERRUPTED = 130  # A shell reports this exit status for Ctrl-C.
_ITEMS_PER_BATCH = 50

Printer = Callable[[str], None]


def print_result(text: str = "") -> None:
    click.echo(printable(text))


def print_status(text: str) -> None:
    """Print progress or advice, which goes to stderr because it is not the result."""
    click.echo(printable(text), err=True)


def print_warnings(*warnings: str) -> None:
    for warning in warnings:
        print_status(f"warning: {warning}")


def print_notes(*notes: str) -> None:
    for note in notes:
        print_status(f"note: {note}")


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_encoded_list(items: Sequence[bytes]) -> None:
    """Print what print_json would, given the JSON of each item. Batches keep a long list from being copied whole."""
    if not items:
        print_json([])
        return
    separator = b"[\n"
    for start in range(0, len(items), _ITEMS_PER_BATCH):
        batch = msgspec.json.format(b"[" + b",".join(items[start : start + _ITEMS_PER_BATCH]) + b"]")
        click.echo(separator + batch.removeprefix(b"[\n").removesuffix(b"\n]"), nl=False)
        separator = b",\n"
    click.echo(b"\n]")


def print_outcome(value: object, text: str, as_json: bool) -> None:
    """Print the value for --json, and otherwise the text."""
    if as_json:
        print_json(value)
    else:
        print_result(text)


def print_fields(fields: Sequence[tuple[str, object]], print_line: Printer = print_result) -> None:
    """Print each field that has a value, after its label."""
    for line in labelled(fields):
        print_line(line)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    header_line, *lines = aligned([header, *rows])
    click.secho(header_line, bold=True)
    if lines:
        click.echo("\n".join(lines))


def print_list(
    items: Sequence[object], header: Sequence[str], rows: Iterable[Sequence[object]], as_json: bool, if_empty: str
) -> None:
    """Print the items for --json, and otherwise their rows as a table, or a hint if there are no items."""
    if as_json:
        print_json(items)
    elif items:
        print_table(header, rows)
    else:
        print_status(if_empty)


def round_for_table(value: object) -> object:
    """Return a float as text with five significant digits, and any other value as it is."""
    if isinstance(value, float):
        return f"{value:.5g}".replace("nan", "NaN")
    return value


def print_csv(rows: Sequence[Sequence[object]]) -> None:
    for row in rows:
        sys.stdout.write(",".join(map(_format_csv_cell, row)) + "\n")


def _format_csv_cell(value: object) -> str:
    """Spell a value so that a spreadsheet neither runs it nor splits it. A negative number is no formula."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    if re.match(r"\s*[-=+@]", value) and not re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", value):
        value = f"'{value}"
    # A spreadsheet that expects semicolons begins a cell after one, and a row after a line break, quotes or not.
    value = re.sub(r"(?<=[\r\n;\t])(?=[ \"]*[-=+@])", "'", value)
    if sys.stdout.isatty():
        value = printable(value)
    # The csv module leaves a carriage return unquoted where lines end with a newline alone.
    if re.search(r'[",\r\n]', value):
        return '"' + value.replace('"', '""') + '"'
    return value


def confirm_deletion(yes: bool) -> None:
    """Ask before deleting, unless --yes was given. Raise an error if the user does not agree."""
    if yes:
        return
    click.echo("Delete? [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("nothing was deleted, since there is nobody to ask", fix="--yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise ComputeAIError("nothing was deleted")


def read_stdin(most_bytes: int = -1) -> str:
    from computeai_hpc.common.encoding import SAVE_AS_UTF8, decode

    return decode(sys.stdin.buffer.read(most_bytes), "what comes from stdin", fix=SAVE_AS_UTF8)
