"""Read metrics that a script prints as a table."""

import re

from computeai_hpc.runtime.metrics import rows
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.spec import goals

_HEADER = re.compile(r"[\s|]*(?:epoch|step|iter)(?:[\s|]+[a-z][\w/@().%-]*){2,}[\s|]*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)
_BOXED = re.compile(r"\|\s*([\w/]+)\s*\|\s*(\S*)\s*\|\s*")


class Columns:
    """A header such as "Epoch box_loss cls_loss", with rows of numbers below it, as YOLO and fastai print."""

    def __init__(self) -> None:
        self._names: list[str] = []

    def read(self, line: str) -> MetricsRow | None:
        if not self._names and not _HEADER.fullmatch(line):
            return None
        cells = line.partition("%")[0].replace("|", " ").split()
        if _HEADER.fullmatch(line):
            names = [cell.lower() for cell in cells]
            is_header = any(map(goals.is_quality, names)) and re.search(r"\S(\s\s|\t|\s?\|)", line.strip())
            # A name of two words, such as "Training Loss", would shift the columns.
            has_two_words = "|" not in line and re.search(r"(?i)\b(train(ing)?|val\w*|test) \w", line)
            self._names = names if is_header and not has_two_words else []
            return None
        place = re.fullmatch(r"(\d{1,12})(/\d+)?", cells[0]) if cells else None
        # A progress bar may follow the last column.
        if not place or len(cells) - ("%" in line) != len(self._names):
            return None
        named = zip(self._names, [place[1], *cells[1:]], strict=False)
        return rows.make_row({name: float(cell) for name, cell in named if _NUMBER.fullmatch(cell)})


class Box:
    """A box of "| name | value |" lines with a count of time steps among them, as Stable Baselines prints."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._section = ""
        self._values: goals.Metrics = {}

    def read(self, line: str) -> MetricsRow | None:
        match = _BOXED.fullmatch(line)
        if match is None:
            self._step = None
            self._values = {}
            return None
        name, cell = match[1].lower(), match[2]
        if not cell:
            self._section = name
        elif name == "total_timesteps" and cell.isdecimal():
            self._step = int(cell)
        elif _NUMBER.fullmatch(cell):
            self._values[goals.on_split(name, goals.split_in(self._section))] = rows.finite(float(cell))
        if self._step is None or not self._values:
            return None
        values, self._values = self._values, {}
        return MetricsRow(None, self._step, values)
