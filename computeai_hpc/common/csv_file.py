"""The one reader of CSV and TSV files, as spreadsheets, programs and people write them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from computeai_hpc.errors import InputError

_LARGEST_CELL = 64 * 2**20
_SAMPLE = 2**18
_SAMPLE_ROWS = 30
_MOST_TITLES = 5
_ONE_COLUMN = re.compile(r'"?[a-z][a-z\d_]*"?')  # A first line of this kind is a header, and no title.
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
    pass


class CsvFile:
    def __init__(self, text: str, name: str, delimiter: str | None = None) -> None:
        """Find the delimiter and any title, unless the caller knows the file well enough to name its delimiter."""
        self._name = name
        self._may_have_title = delimiter is None
        self._text = _EXCEL_HINT.sub("", text)
        self._dialect = _Dialect(delimiter) if delimiter else _dialect_of(self._text[:_SAMPLE])
        self.delimiter = self._dialect.delimiter

    def rows(self, keep_spaces: bool = False) -> Iterator[CsvRow]:
        """Yield the rows that are not blank, from the first below any title.

        Spaces around a value are dropped unless it is in quotes. With `keep_spaces`, they are dropped only from a
        file whose header has them too.
        """
        every = self._parse(keep_spaces and not self._has_spaced_header())
        first = list(islice(every, _MOST_TITLES + 1 if self._may_have_title else 0))
        yield from first[_count_titles(first) :]
        yield from every

    def _has_spaced_header(self) -> bool:
        header = next(iter(self._text[:_SAMPLE].lstrip().splitlines()), "")
        return self.delimiter != "\t" and f"{self.delimiter} " in header

    def _parse(self, keep_spaces: bool) -> Iterator[CsvRow]:
        lines: list[str] = []
        reader = _reader(_remembered(self._text, lines), self._dialect, not keep_spaces, strict=True)
        start = 1
        try:
            for cells in reader:
                # A single column spells an empty value as two quotes.
                if "".join(cells).strip() or lines[0].strip() == '""':
                    yield CsvRow(start, cells if keep_spaces else _trimmed(cells, "".join(lines)))
                start += len(lines)
                lines.clear()
        except csv.Error:
            title = f"{self._name}, line {start}: a quote is not closed, or text follows its end"
            raise QuoteError(title, fix='close it, and write a quote inside a value twice: "say ""hi"""') from None


def _remembered(text: str, lines: list[str]) -> Iterator[str]:
    for line in io.StringIO(text, newline=""):
        lines.append(line)
        yield line


def _trimmed(cells: list[str], as_written: str) -> list[str]:
    if '"' not in as_written:
        return [cell.strip() for cell in cells]
    return [cell if _quoted(cell) in as_written else cell.strip() for cell in cells]


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _reader(lines: Iterator[str], dialect: _Dialect, skip_spaces: bool, strict: bool) -> Iterator[list[str]]:
    csv.field_size_limit(_LARGEST_CELL)
    quoting: Any = csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=skip_spaces, quoting=quoting, strict=strict)


def _merit(sample: str, dialect: _Dialect) -> tuple[float, int]:
    """Return the share of rows that agree on having several columns, and then the count of those columns."""
    widths = Counter[int]()
    with suppress(csv.Error):
        rows = _reader(io.StringIO(sample, newline=""), dialect, skip_spaces=True, strict=False)
        widths.update(len(row) for row in islice(filter(any, rows), _SAMPLE_ROWS))
    agreeing = [(count / widths.total(), width) for width, count in widths.items() if width > 1 and count > widths[1]]
    return max(agreeing, default=(0, 0))


def _dialect_of(sample: str) -> _Dialect:
    header = next(iter(sample.lstrip().splitlines()), "")
    if _ONE_COLUMN.fullmatch(header):
        return _Dialect(",")
    # Bars are common in text and in patterns, so they divide columns only if the first line has them.
    delimiters = "\t;|," if "|" in header else "\t;,"
    best = max(map(_Dialect, delimiters), key=lambda dialect: _merit(sample, dialect))
    if _merit(sample, best) == (0, 0):
        best = _Dialect(max(",;\t", key=header.count))
    # Many programs write TSV with no quoting, so that a value may begin with a quote that it never closes.
    bare = _Dialect("\t", has_quotes=False)
    has_closing_quotes = re.search(r'"(\t|\r?$)', sample, re.MULTILINE)
    if not has_closing_quotes and '"' in sample and (0, 0) < _merit(sample, bare) >= _merit(sample, best):
        return bare
    return best


def _count_titles(first: list[CsvRow]) -> int:
    """Count the rows above the header that fill only their first cell."""
    count = next((at for at, row in enumerate(first) if row.width > 1), 0)
    if count == 0 or count + 1 == len(first) or _ONE_COLUMN.fullmatch(",".join(first[0].cells)):
        return 0
    is_header = not any(re.fullmatch(r"[-+.,\deE ]*\d", cell) for cell in first[count].cells)
    # Above numbers, only a sentence is a title. One word is the header of a single column.
    is_sentence = " " in first[0].cells[0] or len(first[0].cells) > 1
    return count if is_header or (is_sentence and first[count].width > 2) else 0
