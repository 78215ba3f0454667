"""The one reader of CSV and TSV files, as spreadsheets, programs and people write them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from computeai_hpc.errors import InputError

_LARGEST_CELL = 64 * 2**20
_SAMPLE_SIZE = 2**18
_SAMPLE_ROWS = 30
_MOST_TITLES = 5
_ONE_COLUMN = re.compile(r'"?[a-z][a-z\d_]*"?')  # A first line of this kind is a header, and no title.
_NUMBER = re.compile(r"[-+.,\deE ]*\d")
_EXCEL_HINT = re.compile(r'\A"?sep=."?(?=[\r\n])')


class CsvRow(NamedTuple):
    line: int  # The row begins on this line.
    cells: list[str]

    @property
    def width(self) -> int:
        """Count the cells up to the last that has a value."""
        return max((at for at, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class _Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool = True


class QuoteError(InputError):
    """A quote in a CSV file is not closed, or text follows its end."""


class CsvFile:
    """The text of a table, whose delimiter and title lines are found by looking at its first rows."""

    def __init__(self, text: str, name: str, delimiter: str | None = None, rest: Iterable[str] = ()) -> None:
        """Find the delimiter and any title, unless the caller knows the file well enough to name its delimiter.

        Of a large file, `text` may be the first lines, and `rest` gives the others.
        """
        self._name = name
        self._rest = rest
        self._may_have_title = delimiter is None
        self._text = _EXCEL_HINT.sub("", text)
        self._dialect = _Dialect(delimiter) if delimiter else _detect_dialect(self._text[:_SAMPLE_SIZE])
        self.delimiter = self._dialect.delimiter

    def rows(self, keep_spaces: bool = False, keep_broken: bool = False) -> Iterator[CsvRow]:
        """Yield the rows that are not blank, from the first below any title.

        Spaces around a value are dropped unless it is in quotes. With `keep_spaces`, they are dropped only from a
        file whose header has them too. With `keep_broken`, a row whose bad quotes spoil only one line has no cells.
        """
        rows = self._parse(keep_spaces and not self._has_spaced_header(), keep_broken)
        if self._may_have_title:
            first_rows = list(islice(rows, _MOST_TITLES + 1))
            yield from first_rows[_count_titles(first_rows) :]
        yield from rows

    def _has_spaced_header(self) -> bool:
        header = _take_first_line(self._text[:_SAMPLE_SIZE])
        return self.delimiter != "\t" and f"{self.delimiter} " in header

    def _parse(self, keep_spaces: bool, keep_broken: bool) -> Iterator[CsvRow]:
        lines: list[str] = []  # These are the lines of the row that is being read, as they were written.
        every_line = chain(io.StringIO(self._text, newline=""), self._rest)
        reader = _make_reader(_record_lines(every_line, lines), self._dialect, not keep_spaces, strict=True)
        start = 1
        for cells in _mark_errors(reader):
            if cells is None:
                if not keep_broken or len(lines) > 1:
                    title = f"{self._name}, line {start}: a quote is not closed, or text follows its end"
                    raise QuoteError(title, fix='close it, and write a quote inside a value twice: "say ""hi"""')
                yield CsvRow(start, [])
            elif "".join(cells).strip() or lines[0].strip() == '""':  # A single column spells an empty value so.
                yield CsvRow(start, cells if keep_spaces else _trim_unquoted(cells, "".join(lines)))
            start += len(lines)
            lines.clear()


def _mark_errors(reader: Iterator[list[str]]) -> Iterator[list[str] | None]:
    """Yield each row, or None for one that cannot be read. A reader then goes on with the next line."""
    while True:
        try:
            yield from reader
            return
        except csv.Error:
            yield None


def _take_first_line(text: str) -> str:
    return next(iter(text.lstrip().splitlines()), "")


def _record_lines(text: Iterable[str], lines: list[str]) -> Iterator[str]:
    """Yield the lines of a text, and add each to `lines` as it is taken."""
    for line in text:
        lines.append(line)
        yield line


def _trim_unquoted(cells: list[str], as_written: str) -> list[str]:
    if '"' not in as_written:
        return [cell.strip() for cell in cells]
    return [cell if _quote(cell) in as_written else cell.strip() for cell in cells]


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _make_reader(lines: Iterator[str], dialect: _Dialect, skip_spaces: bool, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(_LARGEST_CELL)
    quoting: Any = csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=skip_spaces, quoting=quoting, strict=strict)


class _DialectScore(NamedTuple):
    agreement: float = 0  # The share of rows that have the same number of columns, which is more than one.
    columns: int = 0


def _score_dialect(sample: str, dialect: _Dialect) -> _DialectScore:
    """Return how well a dialect divides the first rows into columns. A higher score is better."""
    widths = Counter[int]()
    with suppress(csv.Error):  # The rows before the error are enough to go by.
        rows = _make_reader(io.StringIO(sample, newline=""), dialect, skip_spaces=True, strict=False)
        widths.update(len(row) for row in islice(filter(any, rows), _SAMPLE_ROWS))
    undivided_rows = widths[1]
    scores = [
        _DialectScore(count / widths.total(), width)
        for width, count in widths.items()
        if width > 1 and count > undivided_rows
    ]
    return max(scores, default=_DialectScore())


def _detect_dialect(sample: str) -> _Dialect:
    header = _take_first_line(sample)
    if _ONE_COLUMN.fullmatch(header):
        return _Dialect(",")
    # Bars are common in text and in patterns, so they divide columns only if the first line has them.
    delimiters = "\t;|," if "|" in header else "\t;,"
    best = max(map(_Dialect, delimiters), key=lambda dialect: _score_dialect(sample, dialect))
    if not _score_dialect(sample, best).columns:
        best = _Dialect(max(",;\t", key=header.count))
    # Many programs write TSV with no quoting, so that a value may begin with a quote that it never closes.
    has_closing_quotes = re.search(r'"(\t|\r?$)', sample, re.MULTILINE)
    if '"' in sample and not has_closing_quotes:
        unquoted = _Dialect("\t", has_quotes=False)
        score = _score_dialect(sample, unquoted)
        if score.columns and score >= _score_dialect(sample, best):
            return unquoted
    return best


def _count_titles(rows: list[CsvRow]) -> int:
    """Count the rows above the header that fill only their first cell."""
    count = next((position for position, row in enumerate(rows) if row.width > 1), 0)
    if count == 0 or count + 1 == len(rows) or _ONE_COLUMN.fullmatch(",".join(rows[0].cells)):
        return 0
    return count if _is_title(rows[0], above=rows[count]) else 0


def _is_title(row: CsvRow, above: CsvRow) -> bool:
    has_numbers_below = any(map(_NUMBER.fullmatch, above.cells))
    if not has_numbers_below:
        return True
    if _NUMBER.fullmatch(row.cells[0]):  # It is a row whose other values are missing.
        return False
    # Above numbers, only a sentence is a title. One word is the header of a single column.
    is_sentence = " " in row.cells[0] or len(row.cells) > 1
    return is_sentence and above.width > 2
