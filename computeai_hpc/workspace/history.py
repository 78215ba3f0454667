"""Read a job's folder back: what was asked of it, and what each attempt recorded."""

from functools import cached_property
from typing import TypeVar

import msgspec

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.workspace import files
from computeai_hpc.workspace.layout import AttemptFolder, JobFolder, TaskFolder
from computeai_hpc.workspace.records import (
    FORMAT,
    Cancellation,
    Ended,
    Epitaph,
    Event,
    Job,
    Outcome,
    Pulse,
    Receipt,
    Request,
    Resubmitted,
    ResumePoint,
    Resuming,
    Saved,
    Started,
    Stranded,
    Submission,
)

E = TypeVar("E", bound=Event)
_EVENTS: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)


class DamagedJobError(ComputeAIError):
    def __init__(self, folder: JobFolder) -> None:
        super().__init__(
            f"the records of the job in {folder.path} are missing or damaged",
            "A scratch purge may have taken them.",
            f"computeai rm {folder.id}",
        )


class Attempt:
    def __init__(self, folder: AttemptFolder, events: list[Event], started: Started) -> None:
        self.folder = folder
        self.number = folder.number
        self.events = events
        self.started = started
        self.ended = self.last(Ended) or files.read(folder.closed, Ended)

    def last(self, kind: type[E]) -> E | None:
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)

    @property
    def resumed_from(self) -> ResumePoint | None:
        resuming = self.last(Resuming)
        return resuming.point if resuming else None

    @property
    def first_epochs_saved(self) -> list[int]:
        saved = self.last(Saved)
        return saved.epochs if saved else []

    @property
    def seconds(self) -> float:
        record = self.ended or files.read(self.folder.pulse, Pulse)
        return record.seconds if record else 0.0


def read_attempts(task: TaskFolder) -> list[Attempt]:
    attempts = []
    for number in task.attempt_numbers():
        folder = task.attempt(number)
        events = files.read_lines(folder.events, _EVENTS)
        if events and isinstance(events[0], Started):
            attempts.append(Attempt(folder, events, events[0]))
    return attempts


def read_requests(folder: JobFolder) -> dict[int, Request]:
    stems = (name.removesuffix(".json") for name in files.names_in(folder.requests))
    try:
        return {
            number: msgspec.json.decode(folder.request(number).read_bytes(), type=Request)
            for number in sorted(int(stem) for stem in stems if stem.isdecimal())
        }
    except (FileNotFoundError, msgspec.DecodeError):
        raise DamagedJobError(folder) from None


class _Versioned(msgspec.Struct):
    format: int


class History:
    """One reading of a job's folder."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.task = folder.task()
        job = files.read(folder.spec, Job)
        versioned = job or files.read(folder.spec, _Versioned)
        if versioned and versioned.format > FORMAT:
            raise ComputeAIError(
                f"the job in {folder.path} was written by a newer computeai",
                f"It has format {versioned.format}; this version reads format {FORMAT}.",
                "upgrade computeai",
            )
        self.requests = read_requests(folder)
        submissions = {n: request for n, request in self.requests.items() if isinstance(request, Submission)}
        if job is None or not submissions:
            raise DamagedJobError(folder)
        self.job = job
        self.submissions = submissions
        self.number = max(submissions)
        self.submission = submissions[self.number]
        self.plan = self.submission.plan
        self.cancelled = isinstance(self.requests[max(self.requests)], Cancellation)

    @cached_property
    def attempts(self) -> list[Attempt]:
        return read_attempts(self.task)

    def attempts_of(self, request: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.started.request == request]

    @property
    def epitaph(self) -> Epitaph | None:
        epitaph = files.read(self.folder.request(self.number, "epitaph.json"), Epitaph)
        return epitaph if epitaph and epitaph.attempts == len(self.attempts) else None

    @cached_property
    def recorded_ending(self) -> bool:
        """Whether the records alone say how the job ended."""
        for last in self.attempts_of(self.number)[-1:]:
            if last.ended and (last.ended.outcome is not Outcome.AGAIN or last.last(Stranded)):
                return True
        return self.cancelled or self.epitaph is not None

    def receipt(self, request: int) -> Receipt | None:
        return files.read(self.folder.request(request, "receipt.json"), Receipt)

    def slurm_ids_of(self, request: int) -> list[str]:
        receipt = self.receipt(request)
        ids = [receipt.slurm_id] if receipt else []
        for attempt in self.attempts_of(request):
            successor = attempt.last(Resubmitted)
            ids += [attempt.started.slurm_id, successor.slurm_id if successor else None]
        return [slurm_id for slurm_id in dict.fromkeys(ids) if slurm_id]

    @property
    def slurm_ids(self) -> list[str]:
        return [slurm_id for request in self.submissions for slurm_id in self.slurm_ids_of(request)]
