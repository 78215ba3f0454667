"""A rank's output: written to its log, followed for metrics, and remembered for a report of its failure."""

from io import FileIO

from computeai_hpc.common import files
from computeai_hpc.runtime.metrics.follower import Follower
from computeai_hpc.storage.workspace.layout import AttemptFolder

_TAIL = 24_000


class Output:
    def __init__(self, attempt: AttemptFolder, rank: int) -> None:
        self._path = attempt.log(rank)
        self._log: FileIO | None = None
        self._tail = b""
        self.metrics = Follower(self._path, attempt.parsed_metrics(rank))
        self.disk_full = False
        self.write(b"")

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def write(self, data: bytes) -> None:
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        try:
            self._log = self._log or self._path.open("ab", buffering=0)
            written = self._log.write(data)
        except OSError as error:  # Training goes on without its log.
            self.disk_full |= error.errno in files.FULL
            return
        self.disk_full |= written != len(data)
        self.metrics.note_written(written)
