"""The places that a task's metrics may come from, the most trustworthy first."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.common import files
from computeai_hpc.common.units import format_size
from computeai_hpc.errors import InputError
from computeai_hpc.runtime.checkpoints import names as file_names
from computeai_hpc.runtime.metrics import log_files, merging, tensorboard
from computeai_hpc.runtime.metrics.log_reader import LogReader
from computeai_hpc.runtime.metrics.rows import MetricsRow, MetricsRun
from computeai_hpc.spec import goals
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Cause

Kind = Literal["logged", "probe", "tensorboard", "csv", "trainer-state", "printed"]
_FileReader = Callable[[str], list[MetricsRow]]
_LOOPS = ("Lightning", "the Trainer", "Keras")
_LOGGERS = ("wandb.log", "SummaryWriter")
_ROWS = msgspec.json.Decoder(MetricsRow)
_READ_WHOLE = 2**21  # Of a wrapped script's log, all but so many bytes at each end are thinned.
_BLOCK = 2**19
_LARGEST_LOG = 2**28
_UNREAD_AT_MOST = 2**14


@dataclass
class MetricsSource:
    kind: Kind
    label: str
    series: list[list[MetricsRun]]  # Each is a sequence of runs that follow one another. The series stand side by side.
    notes: list[str] = field(default_factory=list)

    @cached_property
    def rows(self) -> list[MetricsRow]:
        return [row for runs in self.series for row in merging.surviving(runs) if row.values]

    @cached_property
    def names(self) -> set[str]:
        return {name for row in self.rows for name in row.values}

    @cached_property
    def epochs(self) -> set[int]:
        return {row.epoch for row in self.rows if row.epoch is not None}

    @property
    def has_quality(self) -> bool:
        return any(map(goals.is_quality, self.names))


def find_file(attempt: AttemptFolder, stem: str) -> Path | None:
    """Find the file of the lowest rank that has one, since some scripts print from their last rank."""
    matches = (re.fullmatch(rf"{stem}-(\d+)\.jsonl", name) for name in files.names_in(attempt.path))
    first = min(filter(None, matches), key=lambda match: int(match[1]), default=None)
    return attempt.path / first[0] if first else None


def recorded(attempt: AttemptFolder, stem: str) -> Iterator[MetricsRow]:
    """Yield the rows of one of an attempt's files of metrics: "logged", "seen" or "parsed"."""
    path = find_file(attempt, stem)
    return files.each_line(path, _ROWS) if path else iter(())


def printed(attempt: AttemptRecords) -> Iterator[MetricsRow]:
    """Yield the rows of the lines that an attempt printed."""
    if attempt.started.stdout is not None:
        return _read_user_script_rows(attempt)
    if attempt.ended and attempt.ended.cause in (Cause.LOST, Cause.NODE_FAILURE):
        return _read_killed_launcher_rows(attempt.folder)
    return recorded(attempt.folder, "parsed")


def _read_killed_launcher_rows(attempt: AttemptFolder) -> Iterator[MetricsRow]:
    """Yield the rows that a launcher has recorded, and then those of the lines that it had no time to read."""
    rows = list(recorded(attempt, "parsed"))
    yield from rows
    last = next((row for row in reversed(rows) if row.has_place), None)
    if rows and last is None:  # Rows with no place cannot be told from those that are recorded.
        return
    parsed = find_file(attempt, "parsed")
    rank = int(parsed.stem.partition("-")[2]) if parsed else 0
    log = attempt.log(rank)
    text = files.read_end(log, most=_UNREAD_AT_MOST)
    if files.size(log) > _UNREAD_AT_MOST:
        text = text.partition("\n")[2]
    for row in LogReader().feed(text.encode()):
        if last is None or merging.follows(row, last):
            yield row


def _read_user_script_rows(attempt: AttemptRecords) -> Iterator[MetricsRow]:
    """Read a log that does not pass through a launcher."""
    path = Path(attempt.started.stdout or "")
    start = attempt.started.stdout_start
    end = attempt.stdout_end or files.size(path)
    if not path.is_file():
        return
    reader = LogReader()
    with path.open("rb") as file:
        at = start
        while at < end:
            if at - start >= _LARGEST_LOG and end - at > _READ_WHOLE:  # Of a huge log, the middle is skipped.
                at = end - _READ_WHOLE
                reader = LogReader()
            thin = at - start >= _READ_WHOLE and end - at > _READ_WHOLE
            file.seek(at)
            yield from reader.feed(file.read(min(_BLOCK, end - at)), thin)
            at += _BLOCK
    yield from reader.finish()
    if end - start > 2 * _READ_WHOLE + _BLOCK:
        yield MetricsRow(thinned=end - start - 2 * _READ_WHOLE)


class Sources:
    """All the sources of one task's metrics."""

    def __init__(self, history: TaskRecords, logs: list[str]) -> None:
        """Prepare to read a task's metrics. `logs` are its files that may hold some."""
        self.unread: list[str] = []
        self._history = history
        self._logs = sorted(filter(os.path.exists, logs), key=os.path.getmtime)

    def __iter__(self) -> Iterator[MetricsSource]:
        """Yield those that have rows. Each is read only when it is reached."""
        for group in self._groups():
            yield from (source for source in group if source.rows)

    def _groups(self) -> Iterator[list[MetricsSource]]:
        yield self._logged
        yield self._seen
        yield self._tensorboard
        yield self._guessed

    def best(self, suits: Callable[[MetricsSource], object] = lambda _: True) -> MetricsSource | None:
        """Return the first that suits. One that has only speeds and learning rates comes last."""
        others = []
        for source in filter(suits, self):
            if source.has_quality or source.kind == "logged":
                return source
            others.append(source)
        return next(iter(others), None)

    def _read_attempts(self, read: Callable[[AttemptRecords], Iterator[MetricsRow]]) -> list[MetricsRun]:
        return [MetricsRun(list(read(attempt)), attempt.number) for attempt in self._history.attempts]

    @cached_property
    def _logged(self) -> list[MetricsSource]:
        runs = self._read_attempts(lambda attempt: recorded(attempt.folder, "logged"))
        return [MetricsSource("logged", "computeai.log", [runs])]

    @cached_property
    def _seen(self) -> list[MetricsSource]:
        runs = self._read_attempts(lambda attempt: recorded(attempt.folder, "seen"))
        found = []
        for library in (*_LOOPS, *_LOGGERS):
            own = [MetricsRun([row for row in run.rows if row.library == library], run.attempt) for run in runs]
            series = merging.by_metric(own) if library == "SummaryWriter" else [own]
            found.append(MetricsSource("probe", f"{library}, through the probe", series))
        return found

    def _read(self, path: str, read: _FileReader) -> list[MetricsRow]:
        """Return a file's rows. If it cannot be read, note why for the user."""
        try:
            return read(path)
        except FileNotFoundError:  # The script has pruned it.
            pass
        except OSError as error:
            self.unread.append(f"{path}: {error.strerror}")
        except InputError as error:
            self.unread.append(error.title)
        return []

    def _read_files(self, paths: list[str], read: _FileReader) -> tuple[list[list[MetricsRun]], list[str]]:
        """Return the series of these files, and the files that were used.

        The files that each start of a script makes anew follow one another. Others that give the same metrics are of
        other runs, such as folds, and only the newest is used.
        """
        series = []
        used: list[str] = []
        taken: set[str] = set()
        for runs in self._read_lineages(paths, read):
            names = {name for run in runs.values() for row in run.rows for name in row.values}
            repeated = sorted(filter(goals.is_quality, taken & names))
            if repeated:
                self.unread += [f"{path}: a newer file has {repeated[0]} too" for path in runs]
                continue
            series.append(self._assign_attempts(runs))
            used += runs
            taken |= names
        return series[::-1], sorted(used)

    def _read_lineages(self, paths: list[str], read: _FileReader) -> list[dict[str, MetricsRun]]:
        """Group the files that differ only in the start that made them. The group with the newest file comes first."""
        lineages = defaultdict[str, dict[str, MetricsRun]](dict)
        for path in paths:
            rows = self._read(path, read)
            folder, name = os.path.split(path)
            if any(row.values for row in rows):
                lineage = file_names.lineage(f"{folder}/{name.partition('.')[0]}")
                lineages[lineage][path] = MetricsRun(rows)
        return sorted(lineages.values(), key=lambda runs: -paths.index(next(reversed(runs))))

    def _assign_attempts(self, runs: dict[str, MetricsRun]) -> list[MetricsRun]:
        """Give each of several files the attempt that wrote it. A single file may be of them all."""
        if len(runs) == 1:
            return list(runs.values())
        attempt_at = self._history.attempt_at
        return [MetricsRun(run.rows, attempt_at(os.path.getmtime(path)).number) for path, run in runs.items()]

    @cached_property
    def _tensorboard(self) -> list[MetricsSource]:
        paths = [path for path in self._logs if os.path.basename(path).startswith(tensorboard.PREFIX)]
        series, used = self._read_files(paths, tensorboard.read_scalars)
        folders = ", ".join(dict.fromkeys(map(os.path.dirname, used)))
        each = [own for runs in series for own in merging.by_metric(runs)]
        return [MetricsSource("tensorboard", f"TensorBoard's files in {folders}", each)]

    @cached_property
    def _guessed(self) -> list[MetricsSource]:
        """Return the guessed sources, the one with the most epochs first. Each counts its own way, so none is mixed."""
        found = [self._csv(), self._trainer_state(), self._printed()]
        return sorted(found, key=lambda source: -len(source.epochs))

    def _csv(self) -> MetricsSource:
        ended = self._history.attempts[-1].ended if self._history.attempts else None
        # Python closes its files when it exits by itself, also after an exception.
        has_exited = ended and (ended.cause is Cause.COMPLETED or (ended.failure and ended.failure.code == 1))
        paths = [path for path in self._logs if path.endswith((".csv", ".tsv"))]
        series, used = self._read_files(paths, lambda path: log_files.read_csv(path, is_closed=bool(has_exited)))
        return MetricsSource("csv", ", ".join(used), series)

    def _trainer_state(self) -> MetricsSource:
        # Each holds the whole history up to its own step.
        for path in reversed(self._logs):
            if not path.endswith(".json"):
                continue
            rows = self._read(path, log_files.read_trainer_state)
            if rows:
                return MetricsSource("trainer-state", path, [[MetricsRun(rows)]])
        return MetricsSource("trainer-state", "", [])

    def _printed(self) -> MetricsSource:
        runs = self._read_attempts(printed)
        source = MetricsSource("printed", "the lines that it printed", [runs])
        thinned = sum(row.thinned for run in runs for row in run.rows)
        if thinned:
            source.notes.append(f"Only some lines of {format_size(thinned)} of its output were read.")
        return source
