"""A rank's output: written to its log, followed for metrics, and remembered for a report of its failure."""

from io import FileIO

from computeai_hpc.common import files, log
from computeai_hpc.runtime.metrics.follower import Follower
from computeai_hpc.storage.workspace.layout import AttemptFolder

_TAIL_BYTES = 24_000


class RankOutput:
    def __init__(self, attempt: AttemptFolder, rank: int) -> None:
        self.disk_full = False
        self._path = attempt.log(rank)
        self.metrics = Follower(self._path, attempt.parsed_metrics(rank))
        self._file: FileIO | None = None
        self._tail = b""
        self._has_logged_error = False
        self.write(b"")  # This creates the file.

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def write(self, data: bytes) -> None:
        """Append to the rank's log. If that fails, training goes on without it."""
        self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        try:
            if self._file is None:
                self._file = self._path.open("ab", buffering=0)
            written = self._file.write(data)
        except OSError as error:
            self._note_error(error)
            return
        if written != len(data):
            self.disk_full = True
        self.metrics.note_written(written)

    def _note_error(self, error: OSError) -> None:
        if error.errno in files.FULL:
            self.disk_full = True
        # Every later print would fail in the same way.
        if not self._has_logged_error:
            self._has_logged_error = True
            log.warning("The rank's output could not be written.", error=error)
