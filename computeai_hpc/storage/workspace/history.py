"""Read a job's folder back: what was asked of it, and what became of each task."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec import sweep
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.attempts import AttemptRecords, read_attempts
from computeai_hpc.storage.workspace.layout import JobFolder, TaskFolder
from computeai_hpc.storage.workspace.records import (
    FORMAT,
    Ended,
    FirstSaves,
    Handover,
    JobRecord,
    Loss,
    Outcome,
    Receipt,
    Request,
    SlurmFinalState,
    Submission,
)
from computeai_hpc.storage.workspace.task_values import TaskValues
from computeai_hpc.storage.workspace.updates import find_kept

T = TypeVar("T")
_FINAL_STATES = dict[int, SlurmFinalState]


class DamagedJobError(ComputeAIError):
    def __init__(self, folder: JobFolder) -> None:
        super().__init__(
            f"the records of the job in {folder.path} are missing or damaged",
            "A scratch purge may have taken them.",
            f"computeai rm {folder.id}",
        )


def read_requests(folder: JobFolder) -> dict[int, Request]:
    """Read a job's runs, resumes and cancels, in their order. Raises DamagedJobError."""
    stems = (name.removesuffix(".json") for name in files.names_in(folder.requests))
    try:
        return {
            number: msgspec.json.decode(files.read_bytes(folder.request(number)), type=Request)
            for number in sorted(int(stem) for stem in stems if stem.isdecimal())
        }
    except (FileNotFoundError, msgspec.DecodeError):
        raise DamagedJobError(folder) from None


def _read_job_record(folder: JobFolder) -> JobRecord | None:
    """Return spec.json, or None if it is missing or damaged. Raises ComputeAIError if it has a newer format."""
    job = files.read_if_whole(folder.spec, JobRecord)
    job_format = job.format if job else files.read_format(folder.spec)
    if job_format > FORMAT:
        raise ComputeAIError(
            f"the job in {folder.path} was written by a newer computeai",
            f"It has format {job_format}; this version reads format {FORMAT}.",
            "upgrade computeai",
        )
    return job


class JobRecords:
    """One reading of what all of a job's tasks share."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.damaged: set[Path] = set()  # Those of the records read so far that could not be understood.
        job = _read_job_record(folder)
        self.requests = read_requests(folder)
        self.submissions = {
            number: request for number, request in self.requests.items() if isinstance(request, Submission)
        }
        if job is None or not self.submissions:
            raise DamagedJobError(folder)
        self.job = job
        self.first_plan = self.submissions[min(self.submissions)].plan
        self.sweep = self.first_plan.sweep
        self.values = TaskValues(folder, self.sweep, self.damaged, job.labels)
        self.cluster = self.first_plan.cluster
        self.tasks = TaskSet(self.sweep.tasks if self.sweep else [(0, 1, 1)])
        # These are the tasks that each request is for. None stands for all.
        self.covered = {number: _find_covered_tasks(request) for number, request in self.requests.items()}
        self._receipts: dict[int, Receipt] = {}
        self._final_states: dict[int, dict[int, SlurmFinalState]] = {}

    @property
    def model_name(self) -> str:
        """Return the name that the job's model is called after. A rerun's model follows those of the first job."""
        return self.first_plan.ancestry.first_name or self.job.name

    def receipt(self, request: int) -> Receipt:
        """Return what the scheduler has taken of a submission."""
        if request not in self._receipts:
            self._receipts[request] = self._read(self.folder.request(request, "receipt.json"), Receipt) or Receipt()
        return self._receipts[request]

    def final_states(self, request: int) -> dict[int, SlurmFinalState]:
        """Return by task how Slurm said that a submission ended, where the task could not record that itself."""
        if request not in self._final_states:
            self._final_states[request] = self._read(self.folder.request(request, "epitaph.json"), _FINAL_STATES) or {}
        return self._final_states[request]

    def _read(self, path: Path, kind: type[T]) -> T | None:
        return files.read_if_whole(path, kind, self.damaged)

    def submission_for(self, request: int, task: int) -> Submission:
        """Return a submission as it holds for one task, which keeps its plan if it was not waiting during an update."""
        submission = self.submissions[request]
        kept = find_kept(submission.replaced, task)
        return msgspec.structs.replace(submission, spec=kept.spec, plan=kept.plan) if kept else submission

    def requests_for(self, task: int) -> list[int]:
        """Return the numbers of the requests that concern a task."""
        return [number for number, tasks in self.covered.items() if tasks is None or task in tasks]

    @cached_property
    def begun(self) -> set[str]:
        """Return the names of the tasks' folders, so that a task that waits costs no look at the file system."""
        return set(files.names_in(self.folder.tasks))

    @cached_property
    def handovers(self) -> dict[str, Handover]:
        """Return by Slurm id what became of each Slurm job that ended with tasks left."""
        handovers = {}
        for name in files.names_in(self.folder.handovers):
            slurm_id = name.removesuffix(".json")
            if handover := self._read(self.folder.handover(slurm_id), Handover):
                handovers[slurm_id] = handover
        return handovers

    @cached_property
    def slurm_ids(self) -> list[str]:
        """Return the ids of the whole Slurm jobs and arrays, oldest first."""
        ids = [slurm_id for number in self.submissions for slurm_id in self.receipt(number).slurm_ids]
        successors = (handover.successor for handover in self.handovers.values() if handover.successor)
        return sorted({*ids, *(successor.partition("_")[0] for successor in successors)}, key=int)

    @cached_property
    def spent_budgets(self) -> set[int]:
        """Return the submissions for whose tasks the budget has no more room."""
        with_budget = (number for number, one in self.submissions.items() if one.plan.stopping.budget)
        return {number for number in with_budget if files.exists(self.folder.budget_spent(number))}

    def parameters(self, task: int) -> dict[str, str]:
        """Return the values that a sweep gives one of its tasks, or the task's labels."""
        try:
            return self.values.read(task)
        except files.DamagedRecordError:
            raise DamagedJobError(self.folder) from None

    def task_records(self) -> Iterator["TaskRecords"]:
        """Return the records of each task."""
        return (TaskRecords(self, task) for task in self.tasks)


def _find_covered_tasks(request: Request) -> TaskSet | None:
    if isinstance(request, Submission):
        return request.plan.array.tasks if request.plan.array else None
    return None if request.tasks is None else TaskSet(request.tasks)


class TaskRecords:
    """One reading of one task. A plain job has the single task 0. Requests after number `until` are left out."""

    def __init__(self, source: JobFolder | JobRecords, index: int = 0, until: int | None = None) -> None:
        records = source if isinstance(source, JobRecords) else JobRecords(source)
        self.records = records
        self.folder = records.folder
        self.job = records.job
        self.index = index
        numbers = [number for number in records.requests_for(index) if until is None or number <= until]
        self.submissions = {
            number: records.submission_for(number, index) for number in numbers if number in records.submissions
        }
        self.number = max(self.submissions)  # This is the number of the last `run` or `resume`.
        self.submission = self.submissions[self.number]
        self.plan = self.submission.plan
        self.cancelled = numbers[-1] != self.number  # Only a cancel can follow the last submission.

    def again(self) -> "TaskRecords":
        """Read the same task afresh."""
        return TaskRecords(self.folder, self.index)

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.index}" if self.records.sweep else self.job.name

    @cached_property
    def task(self) -> TaskFolder:
        return self.folder.task(self.index)

    @property
    def inputs(self) -> tuple[Path, Path]:
        """Return the task's DATASET_DIR and CODE_DIR."""
        pinned = self.folder.inputs(self.number)
        workspace = self.folder.workspace
        datasets = pinned / "datasets" if self.plan.inputs.datasets else workspace.datasets
        code = pinned / "code" if self.plan.inputs.code else workspace.code
        return datasets, code

    def fill(self, text: str, shell: bool = False) -> str:
        """Return the text with this task's parameters and paths in place of their placeholders."""
        given = self._list_placeholders([text])
        return sweep.fill(text, given, shell, self._escapes) if given else text

    def fill_command(self, words: list[str]) -> list[str]:
        """Return a command with its placeholders filled in, and with the parameters of a sweep that have none."""
        given = self._list_placeholders(words)
        if not given or self.plan.kind.runs_user_script:
            return words
        appended = self.records.sweep.appended if self.records.sweep else []
        return sweep.fill_command(words, given, appended, self._escapes)

    @property
    def _escapes(self) -> sweep.Escapes:
        return sweep.Escapes.ALL if self.records.sweep else sweep.Escapes.JOB_PATHS

    def _list_placeholders(self, texts: list[str]) -> dict[str, str]:
        if not self.plan.fills_paths or not any(f"{{{sweep.JOB}" in text for text in texts):
            return self._parameters
        from computeai_hpc.spec import job_paths

        paths = job_paths.list_paths(self.task.output, self.task.checkpoints, self.inputs[0], self.plan.inputs)
        return paths | self._parameters

    @cached_property
    def _parameters(self) -> dict[str, str]:
        if self.records.sweep is None:
            return {}
        values = {} if self.job.labels else self.records.parameters(self.index)
        return {sweep.TASK: str(self.index)} | values

    @property
    def argv(self) -> list[str]:
        """Return the task's own command."""
        return self.fill_command(self.plan.program.argv)

    @cached_property
    def attempts(self) -> list[AttemptRecords]:
        """Return the attempts of all submissions, oldest first."""
        if str(self.index) not in self.records.begun:
            return []
        return read_attempts(self.task, self.records.damaged)

    @property
    def first_epochs_saved(self) -> set[int]:
        records = (attempt.last(FirstSaves) for attempt in self.attempts)
        return {epoch for saves in records if saves for epoch in saves.epochs}

    @property
    def loss(self) -> Loss:
        """Return what was last recorded of the loss."""
        for attempt in reversed(self.attempts):
            if loss := attempt.last(Loss):
                return loss
        return Loss()

    def attempt_at(self, modified: float) -> AttemptRecords:
        """Return the attempt that wrote a file of this time."""
        begun = (attempt for attempt in reversed(self.attempts) if attempt.started.file_time <= modified)
        return next(begun, self.attempts[0])

    def list_attempts(self, request: int) -> list[AttemptRecords]:
        return [attempt for attempt in self.attempts if attempt.started.request == request]

    @property
    def last(self) -> AttemptRecords | None:
        """Return the last attempt since the last `run` or `resume`, passing over a service's spare successors."""
        return next((attempt for attempt in reversed(self.list_attempts(self.number)) if not attempt.is_spare), None)

    @property
    def ending(self) -> Ended | None:
        """Return the supervisor's record of the end, once there will be no other attempt."""
        last = self.last
        ended = last.ended if last else None
        return ended if ended and ended.outcome is not Outcome.AGAIN else None

    @property
    def has_completed(self) -> bool:
        return self.ending is not None and self.ending.outcome is Outcome.DONE

    @property
    def is_out_of_budget(self) -> bool:
        """Return whether the task was still to run when the sweep's budget was spent."""
        if self.number not in self.records.spent_budgets:
            return False
        if self.ending or self.cancelled or self.dead_end or self.final_state:
            return False
        return self.last is None or self.last.ended is not None

    @property
    def is_stopped(self) -> bool:
        """Return whether a search has ended the task on purpose."""
        return self.is_out_of_budget or (self.ending is not None and self.ending.outcome is Outcome.STOPPED)

    @property
    def has_ended_well(self) -> bool:
        return self.has_completed or self.is_stopped

    @property
    def final_state(self) -> SlurmFinalState | None:
        """Return how Slurm said that the task ended, unless the task has had another attempt since."""
        final_state = self.records.final_states(self.number).get(self.index)
        return final_state if final_state and final_state.attempts == len(self.attempts) else None

    @property
    def dead_end(self) -> Handover | None:
        """Return the record that the task's last Slurm job ended with work left and no successor, if it did."""
        if not self.records.handovers:
            return None
        last_id = next(reversed(self.list_slurm_ids(self.number)), f"local-{self.number}")
        handover = self.records.handovers.get(last_id)
        return handover if handover and not handover.successor else None

    @property
    def recorded_ending(self) -> bool:
        """Return whether the records alone say how the task ended."""
        return bool(self.cancelled or self.ending or self.is_out_of_budget or self.dead_end or self.final_state)

    def part(self, request: int) -> int:
        """Return which of a submission's Slurm arrays the task is in, counting from 0."""
        array = self.submissions[request].plan.array
        return array.place(self.index)[0] if array else 0

    def _find_submitted_id(self, request: int) -> str | None:
        """Return the id that sbatch gave the task, if a submission got so far."""
        array = self.submissions[request].plan.array
        part, element = array.place(self.index) if array else (0, None)
        slurm_ids = self.records.receipt(request).slurm_ids
        if part >= len(slurm_ids):
            return None
        return slurm_ids[part] if element is None else f"{slurm_ids[part]}_{element}"

    def list_slurm_ids(self, request: int) -> list[str]:
        """Return the Slurm ids that the task has had in one submission. The last id is the one that counts."""
        attempts = self.list_attempts(request)
        # Spare successors come first, so that none of them is the last. The dictionary is an ordered set.
        ids = {attempt.started.slurm_id or "": None for attempt in attempts if attempt.is_spare}
        for slurm_id in (self._find_submitted_id(request), *(attempt.started.slurm_id for attempt in attempts)):
            while slurm_id and slurm_id not in ids:
                ids[slurm_id] = None
                handover = self.records.handovers.get(slurm_id)
                slurm_id = handover.successor if handover else None
        return list(ids)

    @property
    def slurm_ids(self) -> list[str]:
        return [slurm_id for request in self.submissions for slurm_id in self.list_slurm_ids(request)]

    @property
    def lasting_id(self) -> str:
        """Return the first Slurm id, by which submitit names files, made unique where that id is shared or absent."""
        array = self.submissions[min(self.submissions)].plan.array
        ids = self.slurm_ids
        if not ids:
            return f"{self.folder.id}_{self.index}" if array else self.folder.id
        is_packed = array is not None and array.pack > 1
        return f"{ids[0]}-{self.index}" if is_packed else ids[0]

    def scheduler_log(self, attempt: AttemptRecords) -> str:
        """Return the end of what Slurm and srun printed during an attempt."""
        started = attempt.started
        path = Path(started.stderr) if started.stderr else self.folder.scheduler_log(started.slurm_id)
        following = next((other.started for other in self.attempts if other.number > attempt.number), None)
        stop = None
        if following and following.slurm_id == started.slurm_id and following.stderr == started.stderr:
            stop = following.log_start
        return files.read_end(path, started.log_start, stop)


def find_latest(tasks: Iterable[TaskRecords]) -> TaskRecords:
    """Return a task that has the latest request among these, as the last update of that request has left it."""

    def recency(task: TaskRecords) -> tuple[int, bool]:
        has_last_update = find_kept(task.submission.replaced, task.index) is None
        return task.number, has_last_update

    return max(tasks, key=recency)
