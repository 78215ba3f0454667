"""Read back what each attempt of a task recorded."""

from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import AttemptFolder, TaskFolder
from computeai_hpc.storage.workspace.records import (
    Continued,
    Ended,
    Event,
    Heartbeat,
    Mended,
    ResumePoint,
    Resuming,
    Started,
    StartedOver,
)

E = TypeVar("E", bound=Event)
_EVENTS: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)


class AttemptRecords:
    """One reading of one attempt's events."""

    def __init__(self, folder: AttemptFolder, events: list[Event], started: Started, damaged: set[Path]) -> None:
        self.folder = folder
        self.number = folder.number
        self.events = events
        self.started = started
        self.stdout_end: int | None = None  # A later attempt of a wrapped script goes on in its log from here.
        self.ended = self.last(Ended) or files.read_if_whole(folder.closed, Ended, damaged)

    def last(self, kind: type[E]) -> E | None:
        """Return the attempt's last event of this kind."""
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)

    @property
    def is_spare(self) -> bool:
        return self.ended is not None and self.ended.spare

    @property
    def verdict(self) -> Continued | StartedOver | None:
        """Return whether the script went on from earlier work, or None if nothing has shown that."""
        return next((event for event in reversed(self.events) if isinstance(event, Continued | StartedOver)), None)

    @property
    def offered(self) -> ResumePoint | None:
        """Return the checkpoint that the script was offered."""
        resuming = self.last(Resuming)
        return resuming.point if resuming else None

    @property
    def starts_from_fork(self) -> bool:
        """Return whether the script was offered the checkpoint that --from named, which alone has no time."""
        return self.offered is not None and not self.offered.modified

    @property
    def went_on_from(self) -> float:
        """Return the time of the checkpoint that the attempt built on, as far as is known, or 0."""
        verdict = self.verdict
        if isinstance(verdict, StartedOver):
            return 0
        if verdict and verdict.modified:
            return verdict.modified
        return self.offered.modified if self.offered else 0

    @property
    def set_aside(self) -> list[str]:
        """Return the new paths of the torn files that were moved before or after the attempt."""
        return [path for event in self.events if isinstance(event, Resuming | Mended) for path in event.set_aside]

    @property
    def put_back(self) -> list[str]:
        return [path for event in self.events if isinstance(event, Resuming | Mended) for path in event.put_back]

    @property
    def seconds(self) -> float:
        """Return how long the attempt is known to have run."""
        record = self.ended or files.read_if_whole(self.folder.heartbeat, Heartbeat)
        return record.seconds if record else 0.0


def read_attempts(task: TaskFolder, damaged: set[Path]) -> list[AttemptRecords]:
    """Read the attempts that have recorded their start, and add the paths of damaged records to `damaged`."""
    attempts = []
    for number in task.attempt_numbers():
        folder = task.attempt(number)
        events = files.read_lines(folder.events, _EVENTS, damaged)
        if events and isinstance(events[0], Started):
            attempts.append(AttemptRecords(folder, events, events[0], damaged))
    for attempt, later in pairwise(attempts):
        started = attempt.started
        shares_output = started.stdout and later.started.stdout == started.stdout
        if shares_output and later.started.stdout_start >= started.stdout_start:
            attempt.stdout_end = later.started.stdout_start
    return attempts
