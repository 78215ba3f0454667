"""A submitit job whose state comes from the job's own records, so that it needs no accounting."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import submitit
from submitit.core import core, utils

from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.executor import bundle

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.jobs.status.reports import JobStatus, TaskStatus

R = TypeVar("R", covariant=True)
_UNFINISHED = ("PENDING", "RUNNING")
_Info = dict[str, str]  # This is what sacct would say of a job, under sacct's names.


class _JobWatcher(core.InfoWatcher):
    """Tells submitit the state of jobs. One reading of a whole array serves all its tasks."""

    def __init__(self) -> None:
        super().__init__()
        # Each of submitit's ids has computeai's id of the job, and the task's number if the job is an array.
        self.places: dict[str, tuple[str, int | None]] = {}
        # Each job has the time until which its reading is good, and the reading.
        self._readings: dict[str, tuple[float, dict[int | None, _Info]]] = {}

    def register_job(self, job_id: str) -> None:
        """Do nothing, since there is no list of jobs to ask sacct about."""

    def forget(self, job_id: str) -> None:
        """Drop the last reading of a job, so that the next question reads it anew."""
        job, _ = self.places.get(job_id, (job_id, None))
        self._readings.pop(job, None)

    def get_info(self, job_id: str, mode: str = "standard") -> _Info:
        job, task = self.places.get(job_id, (job_id, None))
        good_until, tasks = self._readings.get(job, (0.0, {}))
        last_known = tasks.get(task, {"State": "PENDING"})
        if mode == "cache":
            return last_known
        may_have_changed = last_known["State"] in _UNFINISHED or mode == "force"
        if may_have_changed and time.monotonic() > good_until:
            tasks = self._read_again(job)
        return tasks.get(task, {"State": "UNKNOWN"})

    def _read_again(self, job: str) -> dict[int | None, _Info]:
        began = time.monotonic()
        tasks = _read_tasks(job)
        now = time.monotonic()
        # A slow reading is good for longer, so that waiting takes little of the file server's time.
        self._readings[job] = (now + max(0.2, 5 * (now - began)), tasks)
        return tasks

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode)["State"]

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode) not in _UNFINISHED


def _make_client() -> "Client":
    from computeai_hpc.client import Client

    return Client(dict(os.environ))


def _read_tasks(job: str) -> dict[int | None, _Info]:
    """Return the state of each of a job's tasks, and under None that of the whole job."""
    try:
        whole = _make_client().jobs.status(job)
    except InputError:
        return {}  # The job has been removed.
    found: dict[int | None, _Info] = {None: _describe(whole)}
    for task in whole.tasks:
        found[task.task] = _describe(task)
    return found


def _describe(status: "JobStatus | TaskStatus") -> _Info:
    has_timed_out = status.state == "FAILED" and status.cause == "time-limit"
    return {
        "JobID": status.slurm_ids[-1] if status.slurm_ids else "",
        "State": "TIMEOUT" if has_timed_out else str(status.state),
        "NodeList": status.attempts[-1].nodes if status.attempts else "",
        "Name": status.name,
    }


class Job(submitit.Job[R]):
    """What the Executor returns for each function. Users pickle these, so the attributes keep their names."""

    watcher: _JobWatcher = _JobWatcher()
    _has_files = False

    def __init__(self, folder: Path | str, job_id: str, tasks: Sequence[int] = (0,)) -> None:
        self._place: tuple[str, int | None] = (job_id, None)
        self._bundle: Path | None = None
        super().__init__(folder, job_id, tasks)

    def attach(self, job: str, task: int | None, pickles: Path) -> Self:
        """Connect this object, and those of its ranks, to a task of a submitted job and to the job's pickles."""
        for part in (self, *self._sub_jobs):
            part.__dict__.update(_place=(job, task), _bundle=pickles)
        self._register_in_watcher()
        return self

    def _register_in_watcher(self) -> None:
        if self._bundle:
            self.watcher.places[self.job_id] = self._place

    def done(self, force_check: bool = False) -> bool:
        """Return whether the job has ended. submitit goes by the result's file, which a retried attempt leaves too."""
        return self.watcher.is_done(self.job_id, "force" if force_check else "standard")

    def wait(self) -> None:
        began = time.monotonic()
        while not self.done():
            time.sleep(min(0.2 + (time.monotonic() - began) / 50, 2))

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        if self.state == "COMPLETED":
            self._results_timeout_s = 70  # NFS may hide a new file for a minute.
        elif not self.paths.result_pickle.exists():
            name = self.get_info("cache").get("Name", self.job_id)
            tail = (self.stderr() or self.stdout() or "")[-4000:]
            title = f"Job {self.job_id} (task {self.task_id}) has no result (state: {self.state})."
            raise utils.UncompletedJobError(f"{title} Try: computeai why {name}\n{tail}")
        return super()._get_outcome_and_result()

    @property
    def _reference(self) -> str:
        job, task = self._place
        return job if task is None else f"{job}/{task}"

    def cancel(self, check: bool = True) -> None:
        try:
            _make_client().jobs.cancel(self._reference)
        except ComputeAIError as error:
            if check:
                raise
            log.warning("Job %s could not be cancelled.", self.job_id, error=error)
        self.watcher.forget(self.job_id)

    def _interrupt(self, timeout: bool = False) -> None:
        """Interrupt the job as a preemption would, so that its checkpoint() can be tested."""
        _make_client().jobs.requeue(self._reference)

    @property
    def paths(self) -> utils.JobPaths:
        """Return the job's paths. Its files are made on this first use, so that a large array costs none."""
        if self._bundle and not self._has_files:
            self._has_files = True
            # The folder may be read-only by now, or the job removed.
            with log.on_error("The files of the submission could not be written.", OSError, ComputeAIError):
                self._write_files(self._bundle)
        return self._paths

    def _write_files(self, pickles: Path) -> None:
        paths = self._paths
        paths.folder.mkdir(parents=True, exist_ok=True)
        if not paths.submitted_pickle.exists():
            _, task = self._place
            _create(paths.submitted_pickle, bundle.read(pickles, task or 0))
        if not paths.submission_file.exists():
            sbatch_file = _make_client().jobs.original(self._reference)[2]
            _create(paths.submission_file, sbatch_file.encode())


def _create(path: Path, content: bytes) -> None:
    """Write a whole file, unless the job itself has just done so."""
    with files.draft(path) as draft, suppress(FileExistsError):
        draft.write_bytes(content)
        os.link(draft, path)
