"""A rank's output: written to its log, read for metrics, and remembered for a report of its failure."""

import re
import time
from contextlib import suppress
from io import FileIO

from computeai_hpc.runtime.metrics.lines import LineReader, Row
from computeai_hpc.workspace import files
from computeai_hpc.workspace.layout import AttemptFolder

_TAIL = 24_000
_LONGEST_LINE = 4000


class Output:
    def __init__(self, attempt: AttemptFolder, rank: int) -> None:
        self._path = attempt.log(rank)
        self._metrics = attempt.parsed_metrics(rank)
        self._log: FileIO | None = None
        self._reader = LineReader()
        self._rest = b""
        self._tail = b""
        self._unsaved: Row | None = None
        self._saved_at = 0.0
        self._place: object = None
        self.disk_full = False
        self.write(b"")

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL:]
        try:
            self._log = self._log or self._path.open("ab", buffering=0)
            if self._log.write(data) != len(data):
                self.disk_full = True
        except OSError as error:  # training goes on without its log
            self.disk_full |= error.errno in files.FULL
        *lines, rest = re.split(rb"[\r\n]", self._rest + data)
        self._rest = rest[:_LONGEST_LINE]
        for line in lines:
            self._read(line)

    def _read(self, line: bytes) -> None:
        row = self._reader.read(line[:_LONGEST_LINE].decode(errors="replace"))
        if row is None:
            return
        # A progress bar says the same thing many times a second; only its last word is kept.
        if (row.epoch, row.step) == self._place:
            self._unsaved = Row(row.epoch, row.step, (self._unsaved.values if self._unsaved else {}) | row.values)
            return
        self._save()
        self._place, self._unsaved = (row.epoch, row.step), row
        self._save()  # at once, since we may be killed

    def save_metrics(self) -> None:
        if time.monotonic() - self._saved_at > 1:
            self._save()

    def _save(self) -> None:
        if self._unsaved:
            with suppress(OSError):
                files.append(self._metrics, self._unsaved)
            self._unsaved, self._saved_at = None, time.monotonic()

    def close(self) -> None:
        self._read(self._rest)
        self._save()
