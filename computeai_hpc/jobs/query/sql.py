"""Run a user's SQL such that it can only read, and only for so long.

The statement never sees the index or any other file, but a copy of the rows in memory. SQLite's authorizer then
refuses all but reading, which covers the statements that would open or write a file.
"""

import re
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.jobs.query.tables import Tables, quote

Cell = int | float | str | None
Bindings = list[Cell] | dict[str, Cell]

MOST_SECONDS = 10
MOST_ROWS = 100_000
MOST_BYTES = 2**26
LONGEST_TEXT = 2**20  # This holds for the statement, and for each value that it makes.
_EXAMPLE = "select name, state from jobs"
_MOST_COLUMNS_SHOWN = 60
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_COMMENT = r"--[^\n]*+|/\*.*?(?:\*/|\Z)"
_FIRST_WORD = re.compile(rf"(?:\s|{_COMMENT})*+(\w*)", re.S)
_QUOTED = re.compile(rf"""{_COMMENT}|'[^']*+'|`[^`]*+`|\[[^\]]*+\]?|"(?P<name>(?:[^"]|"")*+)\"""", re.S)


class UnknownColumnError(InputError):
    """A statement names a column that no table has."""


def refuse_unless_select(statement: str) -> None:
    """Refuse a statement that is plainly no query, before any job is read for it."""
    if len(statement) > LONGEST_TEXT:
        raise InputError("the query is over 1 MB long")
    first = _FIRST_WORD.match(statement)
    if not first or first[1].lower() not in ("select", "with", "values"):
        detail = 'It must be one statement that begins with "select" or "with". Nothing can be changed from here.'
        raise InputError("a query can only read", detail, _EXAMPLE)


def check(statement: str, bindings: Bindings, tables: Tables) -> None:
    """Raise InputError if the statement could not run on these tables."""
    with _open(tables) as database:
        _compile(database, statement, bindings)


def run(statement: str, bindings: Bindings, tables: Tables) -> tuple[list[str], list[list[Cell]]]:
    """Return the names of the result's columns, and its rows."""
    with _open(tables) as database:
        _compile(database, statement, bindings)
        tables.fill(database, statement)
        with _read_only(database), _limit_time(database):
            cursor = database.execute(statement, bindings)
            return _make_unique([column[0] for column in cursor.description]), _fetch(cursor)


@contextmanager
def _open(tables: Tables) -> Iterator[sqlite3.Connection]:
    """Yield a database with empty tables, and turn the errors of SQLite into ours."""
    with closing(sqlite3.connect(":memory:", isolation_level=None, cached_statements=0)) as database:
        database.text_factory = lambda data: data.decode(errors="replace")
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        tables.create(database)
        # The first use of this function writes to the schema, which the authorizer would refuse.
        database.execute("select * from json_each('[]')")
        try:
            yield database
        except (sqlite3.Error, OverflowError, UnicodeError) as error:
            raise _explain(str(error), tables.columns) from None


def _authorize(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY


@contextmanager
def _read_only(database: sqlite3.Connection) -> Iterator[None]:
    usual_length = database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LONGEST_TEXT)
    database.set_authorizer(_authorize)
    yield
    database.set_authorizer(None)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, usual_length)


def _compile(database: sqlite3.Connection, statement: str, bindings: Bindings) -> None:
    """Let SQLite find the statement's mistakes without running it."""
    with _read_only(database):
        database.execute(f"explain {_QUOTED.sub(_quote_strictly, statement)}", bindings).close()


def _quote_strictly(match: re.Match[str]) -> str:
    """Put a name in backticks. In double quotes, SQLite would take a mistyped column for text, and give wrong rows."""
    if match["name"] is None:
        return match[0]
    return "`" + match["name"].replace('""', '"').replace("`", "``") + "`"


@contextmanager
def _limit_time(database: sqlite3.Connection) -> Iterator[None]:
    deadline = time.monotonic() + MOST_SECONDS
    database.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    try:
        yield
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
            raise
        if time.monotonic() < deadline:  # SQLite has swallowed a Ctrl-C that came during the handler.
            raise KeyboardInterrupt from None
        title = f"the query has run for {MOST_SECONDS} s, which is the limit"
        raise InputError(title, fix="a condition for each join, such as: on metrics.job = jobs.name") from None


def _fetch(cursor: sqlite3.Cursor) -> list[list[Cell]]:
    """Return all rows. Too large a result is refused, because a part of it would pass for the whole."""
    rows = []
    size = 0
    for values in cursor:
        row = [value.hex() if isinstance(value, bytes) else value for value in values]
        rows.append(row)
        size += sum(len(value) if isinstance(value, str) else 8 for value in row)
        if len(rows) > MOST_ROWS or size > MOST_BYTES:
            title = f"the result has over {MOST_ROWS:,} rows or over 64 MB, which are the limits"
            raise InputError(title, fix='fewer columns, "where", or "limit" with "offset"')
    return rows


def _make_unique(names: list[str]) -> list[str]:
    """Add a number to a repeated name, so that no column is lost where a row becomes a dictionary."""
    unique: dict[str, None] = {}
    for name in names:
        candidate = name
        number = 1
        while candidate in unique:
            number += 1
            candidate = f"{name}_{number}"
        unique[candidate] = None
    return list(unique)


def spell(column: str) -> str:
    """Return a column's name as it must be typed."""
    return column if column.isidentifier() else quote(column)


def _describe_tables(columns: Mapping[str, Sequence[str]]) -> str:
    lines = []
    for table, names in columns.items():
        line = f"{table}: {', '.join(map(spell, names[:_MOST_COLUMNS_SHOWN]))}"
        if len(names) > _MOST_COLUMNS_SHOWN:
            line += f" and {len(names) - _MOST_COLUMNS_SHOWN:,} more, which `computeai query` lists"
        lines.append(line)
    return "\n".join(lines)


def _explain(message: str, columns: Mapping[str, Sequence[str]]) -> InputError:
    """Return the error for one of SQLite's messages, with the tables and columns that there are."""
    tables = _describe_tables(columns)
    kind, _, name = message.partition(": ")
    if kind == "no such table":
        return InputError(f'there is no table "{name}"', tables, nearest(name, columns) or _EXAMPLE)
    if kind == "no such column":
        return UnknownColumnError(f'there is no column "{name}"', tables, _suggest_column(name, columns))
    if message.startswith("cannot join using column"):
        return UnknownColumnError(message, tables)
    if message == "not authorized":
        return InputError("a query can only read", "Nothing can be changed from here.", _EXAMPLE)
    return InputError(f"the query cannot run: {message.rstrip('.')}", tables)


def _suggest_column(name: str, columns: Mapping[str, Sequence[str]]) -> str:
    known = {column: table for table, names in reversed(list(columns.items())) for column in names}
    meant = nearest(name.rpartition(".")[2], known)
    if meant:
        return f"{spell(meant)}, of the table {known[meant]}"
    return f"the table results for a parameter or a metric, or '{name}' in single quotes for text"
