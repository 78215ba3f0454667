"""Follow a rank's log for metrics, with so little of the launcher's time that printing never waits for it."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.runtime.metrics.rows import MetricsRow

if TYPE_CHECKING:
    from computeai_hpc.runtime.metrics.log_reader import LogReader

_SHARE = 0.1  # Reading may take this share of the time.
_MOST_CREDIT = 0.3  # It may take so many seconds at a stretch.
_BLOCK = 2**14
_THIN_BLOCK = 2**19
_FAR_BEHIND = 2**21  # Lines are thinned while more bytes than this wait.
_TOO_FAR_BEHIND = 2**29
_POINTS_OF_FIRST_EPOCH = 200


class Follower:
    """Reads the metrics that a rank prints, and appends them to a file of rows."""

    def __init__(self, log_file: Path, metrics: Path) -> None:
        self._log = log_file
        self._metrics = metrics
        self._reader: LogReader | None = None
        self._offset = self.size = files.size(log_file)
        self._written_at = 0.0
        self._credit = _MOST_CREDIT
        self._credited_at = time.monotonic()
        self._epochs: set[int | None] = set()
        self._place: object = None
        self._unsaved: MetricsRow | None = None
        self._saved_at = 0.0
        self._thinned = 0

    @property
    def is_behind(self) -> bool:
        return self._offset < self.size

    def note_written(self, count: int) -> None:
        """Note that so many bytes have been added to the log."""
        self.size += count
        self._written_at = time.time()

    def read_some(self) -> None:
        """Read as much as the share of time allows."""
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited_at) * _SHARE, _MOST_CREDIT)
        self._credited_at = now
        while self.is_behind and self._credit > 0:
            before = time.monotonic()
            self._read_block()
            self._credit -= time.monotonic() - before
        if self._unsaved and now - self._saved_at > 1:
            self._save([])

    def finish(self, seconds: float) -> None:
        """Read the rest. If that takes longer than `seconds`, go on to the end of the log."""
        deadline = time.monotonic() + seconds
        while self.is_behind:
            if time.monotonic() > deadline:
                self._skip_to_last(_THIN_BLOCK // 8)
            self._read_block()
        last_rows = self._reader.finish() if self._reader else []
        self._save(self._worth_saving(last_rows, self._written_at))
        if self._thinned:
            self._append([MetricsRow(thinned=self._thinned)])

    def _skip_to_last(self, count: int) -> None:
        skipped = self.size - count - self._offset
        if skipped > 0:
            self._thinned += skipped
            self._offset += skipped
            self._reader = None

    def _read_block(self) -> None:
        # A launcher starts once for each rank, and many ranks print nothing.
        from computeai_hpc.runtime.metrics.log_reader import LogReader

        if self.size - self._offset > _TOO_FAR_BEHIND:
            self._skip_to_last(_FAR_BEHIND)
        waiting = self.size - self._offset
        thin = waiting > _FAR_BEHIND
        count = _THIN_BLOCK if thin else min(waiting, _BLOCK)
        data = b""
        with (
            log.on_error("cannot read printed metrics", OSError),
            self._log.open("rb", buffering=0) as file,
        ):
            file.seek(self._offset)
            data = file.read(count)
        self._offset += len(data) or waiting
        if thin:
            self._thinned += len(data)
        self._reader = self._reader or LogReader()
        # Only the newest lines are known to have been printed just now.
        printed_at = self._written_at if waiting <= _BLOCK else None
        self._append(self._worth_saving(self._reader.feed(data, thin), printed_at))

    def _worth_saving(self, rows: Iterable[MetricsRow], printed_at: float | None) -> list[MetricsRow]:
        """Keep the first and the last row of each place, since a progress bar is drawn many times a second."""
        due = []
        for row in rows:
            row = msgspec.structs.replace(row, time=printed_at)
            place = self._place_of(row)
            if place == self._place:
                earlier = self._unsaved.values if self._unsaved else {}
                self._unsaved = msgspec.structs.replace(row, values=earlier | row.values)
                continue
            if self._unsaved:
                due.append(self._unsaved)
            due.append(row)
            self._place = place
            self._unsaved = None
        return due

    def _place_of(self, row: MetricsRow) -> object:
        """Return what the rows that are merged have in common. The first epoch has many places, for a curve."""
        if len(self._epochs) < 2 and not row.is_adrift:
            self._epochs.add(row.epoch)
        if len(self._epochs) > 1:
            return row.epoch, row.step, row.is_adrift
        within = row.batch if row.progress is None else round(row.progress * _POINTS_OF_FIRST_EPOCH)
        return row.epoch, row.step, row.is_adrift, within

    def _save(self, rows: list[MetricsRow]) -> None:
        if self._unsaved:
            rows = [*rows, self._unsaved]
        self._append(rows)
        self._unsaved = None
        self._saved_at = time.monotonic()

    def _append(self, rows: list[MetricsRow]) -> None:
        if rows:
            with log.on_error("cannot record the printed metrics", OSError):
                files.append(self._metrics, *rows)
