"""Read metrics that a script prints as a table."""

import re

from computeai_hpc.runtime.metrics import rows
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals

_HEADER = re.compile(r"[\s|]*(?:epoch|step|iter)(?:[\s|]+[a-z][\w/@().%-]*){2,}[\s|]*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)
_COLUMN_GAP = re.compile(r"\S(\s\s|\t|\s?\|)")
_NAME_OF_TWO_WORDS = re.compile(r"\b(train(ing)?|val\w*|test) \w", re.IGNORECASE)
_EPOCH_OR_STEP = re.compile(r"(\d{1,12})(/\d+)?")
_BOXED = re.compile(r"\|\s*([\w/]+)\s*\|\s*(\S*)\s*\|\s*")


class Columns:
    """A header such as "Epoch box_loss cls_loss", with rows of numbers below it, as YOLO and fastai print."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def read(self, line: str) -> MetricsRow | None:
        """Return the row that a line gives, if it belongs to a table. Call this for each line in turn."""
        if _HEADER.fullmatch(line):
            self._names = _read_header(line)
            return None
        if not self._names:
            return None
        cells = _split_cells(line)
        has_progress_bar = "%" in line  # Its percentage follows the last column.
        if len(cells) != len(self._names) + int(has_progress_bar):
            return None
        place = _EPOCH_OR_STEP.fullmatch(cells[0])
        if not place:
            return None
        named = zip(self._names, [place[1], *cells[1:]], strict=False)
        return rows.make_row({name: float(cell) for name, cell in named if _NUMBER.fullmatch(cell)})


def _split_cells(line: str) -> list[str]:
    return line.partition("%")[0].replace("|", " ").split()


def _read_header(line: str) -> list[str]:
    """Return the names of the columns, or nothing if the line is a sentence or its columns are in doubt."""
    names = [cell.lower() for cell in _split_cells(line)]
    if not any(map(goals.is_quality, names)) or not _COLUMN_GAP.search(line.strip()):
        return []
    # A name of two words, such as "Training Loss", would shift the columns.
    if "|" not in line and _NAME_OF_TWO_WORDS.search(line):
        return []
    return names


class Box:
    """A box of "| name | value |" lines with a count of time steps among them, as Stable Baselines prints."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._section = ""
        self._values: goals.Metrics = {}

    def read(self, line: str) -> MetricsRow | None:
        """Return the values that are complete with this line, if it belongs to a box."""
        match = _BOXED.fullmatch(line)
        if match is None:
            self._step = None
            self._values = {}
            return None
        name = match[1].lower()
        cell = match[2]
        if not cell:
            self._section = name
        elif name == "total_timesteps" and cell.isdecimal():
            self._step = int(cell)
        elif _NUMBER.fullmatch(cell):
            self._values[goals.on_split(name, goals.split_in(self._section))] = rows.finite(float(cell))
        if self._step is None or not self._values:
            return None
        values = self._values
        self._values = {}
        return MetricsRow(None, self._step, values)
