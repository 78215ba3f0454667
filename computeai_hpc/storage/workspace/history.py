"""Read a job's folder back: what was asked of it, and what each attempt recorded."""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec import sweep
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.layout import AttemptFolder, JobFolder, TaskFolder
from computeai_hpc.storage.workspace.records import (
    FORMAT,
    Continued,
    Ended,
    Event,
    FirstSaves,
    Handover,
    Heartbeat,
    JobRecord,
    Loss,
    Mended,
    Outcome,
    Receipt,
    Request,
    ResumePoint,
    Resuming,
    SlurmFinalState,
    Started,
    StartedOver,
    Submission,
)

T = TypeVar("T")
E = TypeVar("E", bound=Event)
_EPITAPHS = dict[int, SlurmFinalState]
_EVENTS: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(Event)


class DamagedJobError(ComputeAIError):
    def __init__(self, folder: JobFolder) -> None:
        super().__init__(
            f"the records of the job in {folder.path} are missing or damaged",
            "A scratch purge may have taken them.",
            f"computeai rm {folder.id}",
        )


class AttemptRecords:
    def __init__(self, folder: AttemptFolder, events: list[Event], started: Started, damaged: set[Path]) -> None:
        self.folder = folder
        self.number = folder.number
        self.events = events
        self.started = started
        self.stdout_end: int | None = None  # A later attempt of a wrapped script goes on in its log from here.
        self.ended = self.last(Ended) or files.read_if_whole(folder.closed, Ended, damaged)

    def last(self, kind: type[E]) -> E | None:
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
        resuming = self.last(Resuming)
        return resuming.point if resuming else None

    @property
    def went_on_from(self) -> float:
        """Return the time of the checkpoint that it built on, as far as is known, or 0."""
        verdict = self.verdict
        if isinstance(verdict, StartedOver):
            return 0
        if verdict and verdict.modified:
            return verdict.modified
        return self.offered.modified if self.offered else 0

    @property
    def set_aside(self) -> list[str]:
        """Return where the files are that were moved before or after it."""
        return [path for event in self.events if isinstance(event, Resuming | Mended) for path in event.set_aside]

    @property
    def put_back(self) -> list[str]:
        return [path for event in self.events if isinstance(event, Resuming | Mended) for path in event.put_back]

    @property
    def seconds(self) -> float:
        record = self.ended or files.read_if_whole(self.folder.pulse, Heartbeat)
        return record.seconds if record else 0.0


def read_attempts(task: TaskFolder, damaged: set[Path]) -> list[AttemptRecords]:
    attempts = []
    for number in task.attempt_numbers():
        folder = task.attempt(number)
        events = files.read_lines(folder.events, _EVENTS, damaged)
        if events and isinstance(events[0], Started):
            attempts.append(AttemptRecords(folder, events, events[0], damaged))
    for attempt, later in pairwise(attempts):
        own = attempt.started
        if own.stdout and later.started.stdout == own.stdout and later.started.stdout_start >= own.stdout_start:
            attempt.stdout_end = later.started.stdout_start
    return attempts


def read_requests(folder: JobFolder) -> dict[int, Request]:
    stems = (name.removesuffix(".json") for name in files.names_in(folder.requests))
    try:
        return {
            number: msgspec.json.decode(files.read_bytes(folder.request(number)), type=Request)
            for number in sorted(int(stem) for stem in stems if stem.isdecimal())
        }
    except (FileNotFoundError, msgspec.DecodeError):
        raise DamagedJobError(folder) from None


class JobRecords:
    """One reading of what all of a job's tasks share."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.damaged: set[Path] = set()  # Those of the records read so far that could not be understood.
        job = files.read_if_whole(folder.spec, JobRecord)
        if (found := job.format if job else files.format_of(folder.spec)) > FORMAT:
            raise ComputeAIError(
                f"the job in {folder.path} was written by a newer computeai",
                f"It has format {found}; this version reads format {FORMAT}.",
                "upgrade computeai",
            )
        self.requests = read_requests(folder)
        self.submissions = {n: request for n, request in self.requests.items() if isinstance(request, Submission)}
        if job is None or not self.submissions:
            raise DamagedJobError(folder)
        self.job = job
        self.first_plan = self.submissions[min(self.submissions)].plan
        self.sweep = self.first_plan.sweep
        self.cluster = self.first_plan.cluster
        self.tasks = TaskSet(self.sweep.tasks if self.sweep else [(0, 1, 1)])
        self.covered = {number: _covered(request) for number, request in self.requests.items()}
        self.receipt = cache(lambda number: self._read(folder.request(number, "receipt.json"), Receipt) or Receipt())
        self.epitaphs = cache(lambda number: self._read(folder.request(number, "epitaph.json"), _EPITAPHS) or {})

    def _read(self, path: Path, kind: type[T]) -> T | None:
        return files.read_if_whole(path, kind, self.damaged)

    def requests_for(self, task: int) -> list[int]:
        return [number for number, tasks in self.covered.items() if tasks is None or task in tasks]

    @cached_property
    def begun(self) -> set[str]:
        """So that a task that waits costs no look at the file system."""
        return set(files.names_in(self.folder.tasks))

    @cached_property
    def handovers(self) -> dict[str, Handover]:
        ids = (name.removesuffix(".json") for name in files.names_in(self.folder.handovers))
        return {slurm_id: found for slurm_id in ids if (found := self._read(self.folder.handover(slurm_id), Handover))}

    @cached_property
    def slurm_ids(self) -> list[str]:
        """Of whole jobs and arrays."""
        ids = [slurm_id for number in self.submissions for slurm_id in self.receipt(number).slurm_ids]
        successors = (handover.successor for handover in self.handovers.values() if handover.successor)
        return sorted({*ids, *(successor.partition("_")[0] for successor in successors)}, key=int)

    @cached_property
    def _rows(self) -> list[bytes]:
        return self.folder.rows.read_bytes().splitlines()

    def parameters(self, task: int) -> dict[str, str]:
        if self.sweep is None or not self.sweep.names:
            return {}
        try:
            row = msgspec.json.decode(self._rows[sweep.row_of(self.sweep, task)]) if self.sweep.columns else []
        except (FileNotFoundError, IndexError, msgspec.DecodeError):
            raise DamagedJobError(self.folder) from None
        return sweep.values(self.sweep, task, row)

    def histories(self) -> Iterator["TaskRecords"]:
        return (TaskRecords(self, task) for task in self.tasks)


def _covered(request: Request) -> TaskSet | None:
    if isinstance(request, Submission):
        return request.plan.array.tasks if request.plan.array else None
    return None if request.tasks is None else TaskSet(request.tasks)


class TaskRecords:
    """One reading of one task. A plain job has the single task 0."""

    def __init__(self, source: JobFolder | JobRecords, index: int = 0) -> None:
        self.records = records = source if isinstance(source, JobRecords) else JobRecords(source)
        self.folder, self.job, self.index = records.folder, records.job, index
        numbers = records.requests_for(index)
        self.submissions = {number: records.submissions[number] for number in numbers if number in records.submissions}
        self.number = max(self.submissions)
        self.submission = self.submissions[self.number]
        self.plan = self.submission.plan
        self.cancelled = numbers[-1] != self.number

    def again(self) -> "TaskRecords":
        return TaskRecords(self.folder, self.index)

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.index}" if self.records.sweep else self.job.name

    @cached_property
    def task(self) -> TaskFolder:
        return self.folder.task(self.index)

    @property
    def inputs(self) -> tuple[Path, Path]:
        """Its DATASET_DIR and CODE_DIR."""
        pinned, own, shared = self.plan.inputs, self.folder.inputs(self.number), self.folder.workspace
        return own / "datasets" if pinned.datasets else shared.datasets, own / "code" if pinned.code else shared.code

    def fill(self, text: str, shell: bool = False) -> str:
        """With this task's parameters."""
        return sweep.fill(text, self._values, shell) if self.records.sweep else text

    @cached_property
    def _values(self) -> dict[str, str]:
        return {sweep.TASK: str(self.index)} | self.records.parameters(self.index)

    @property
    def argv(self) -> list[str]:
        every = self.records.sweep
        if every is None or self.plan.kind.runs_user_script:
            return self.plan.program.argv
        return sweep.fill_command(self.plan.program.argv, self._values, every.appended)

    @cached_property
    def attempts(self) -> list[AttemptRecords]:
        return read_attempts(self.task, self.records.damaged) if str(self.index) in self.records.begun else []

    @property
    def first_epochs_saved(self) -> set[int]:
        return {epoch for attempt in self.attempts if (saved := attempt.last(FirstSaves)) for epoch in saved.epochs}

    @property
    def loss(self) -> Loss:
        """Return what was last recorded of the loss."""
        return next(filter(None, (attempt.last(Loss) for attempt in reversed(self.attempts))), Loss())

    def attempt_at(self, modified: float) -> AttemptRecords:
        """Return the attempt that wrote a file of this time."""
        begun = (attempt for attempt in reversed(self.attempts) if attempt.started.file_time <= modified)
        return next(begun, self.attempts[0])

    def attempts_of(self, request: int) -> list[AttemptRecords]:
        return [attempt for attempt in self.attempts if attempt.started.request == request]

    @property
    def last(self) -> AttemptRecords | None:
        """Since the last `run` or `resume`."""
        return next((one for one in reversed(self.attempts_of(self.number)) if not one.is_spare), None)

    @property
    def ending(self) -> Ended | None:
        """The supervisor's last word, once there will be no other attempt."""
        ended = last.ended if (last := self.last) else None
        return ended if ended and ended.outcome is not Outcome.AGAIN else None

    @property
    def epitaph(self) -> SlurmFinalState | None:
        epitaph = self.records.epitaphs(self.number).get(self.index)
        return epitaph if epitaph and epitaph.attempts == len(self.attempts) else None

    @property
    def dead_end(self) -> Handover | None:
        ids = self.slurm_ids_of(self.number) if self.records.handovers else []
        found = self.records.handovers.get(ids[-1] if ids else f"local-{self.number}")
        return found if found and not found.successor else None

    @property
    def recorded_ending(self) -> bool:
        """Whether the records alone say how the task ended."""
        return bool(self.cancelled or self.ending or self.dead_end or self.epitaph)

    def part(self, request: int) -> int:
        array = self.submissions[request].plan.array
        return array.place(self.index)[0] if array else 0

    def slurm_ids_of(self, request: int) -> list[str]:
        array = self.submissions[request].plan.array
        part, element = array.place(self.index) if array else (0, None)
        taken = self.records.receipt(request).slurm_ids[part : part + 1]
        known = [slurm_id if element is None else f"{slurm_id}_{element}" for slurm_id in taken]
        attempts = self.attempts_of(request)
        # The last id is the one that counts.
        ids = {one.started.slurm_id or "": None for one in attempts if one.is_spare}
        for slurm_id in (*known, *(attempt.started.slurm_id for attempt in attempts)):
            while slurm_id and slurm_id not in ids:
                ids[slurm_id] = None
                handover = self.records.handovers.get(slurm_id)
                slurm_id = handover.successor if handover else None
        return list(ids)

    @property
    def slurm_ids(self) -> list[str]:
        return [slurm_id for request in self.submissions for slurm_id in self.slurm_ids_of(request)]

    @property
    def lasting_id(self) -> str:
        """Its first Slurm id, which submitit names files by; made unique where that is shared or absent."""
        first = self.submissions[min(self.submissions)].plan
        ids, packed = self.slurm_ids, first.array and first.array.pack > 1
        if not ids:
            return f"{self.folder.id}_{self.index}" if first.array else self.folder.id
        return f"{ids[0]}-{self.index}" if packed else ids[0]

    def scheduler_log(self, attempt: AttemptRecords) -> str:
        """What Slurm and srun said during it."""
        started = attempt.started
        later = next((other.started for other in self.attempts if other.number > attempt.number), None)
        same = later and (later.slurm_id, later.stderr) == (started.slurm_id, started.stderr)
        path = Path(started.stderr) if started.stderr else self.folder.scheduler_log(started.slurm_id)
        return files.read_end(path, started.log_start, later.log_start if later and same else None)


def list_changeable_paths(tasks: Iterable[TaskRecords]) -> list[str]:
    """Return the paths in an ended job's folder at which its tasks may still record something.

    A task without a final record may be requeued by hand, and the ranks of a cancelled task may still be saving.
    """
    relative_paths: set[str] = set()
    for task in tasks:
        if not task.ending:
            relative_paths.update(str(path.relative_to(task.folder.path)) for path in _list_open_ends(task))
    return sorted(relative_paths)


def _list_open_ends(task: TaskRecords) -> list[Path]:
    """Return the paths that change when a task begins another attempt, or its last attempt records more."""
    if str(task.index) not in task.records.begun:
        return [task.folder.tasks]
    numbers = task.task.attempt_numbers()
    if not numbers:
        return [task.task.attempts]
    last = task.task.attempt(numbers[-1])
    return [task.task.attempts, last.path, last.events]
