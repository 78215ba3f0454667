"""A submitit job whose state comes from the job's own records, so that it needs no accounting."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import submitit
from submitit.core import core, utils

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError
from computeai_hpc.executor import bundle

R = TypeVar("R", covariant=True)
_UNFINISHED = ("PENDING", "RUNNING")


class _JobWatcher(core.InfoWatcher):
    """One reading of a whole array serves all its jobs."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, tuple[str, int | None]] = {}  # by submitit's id: our id, and the task
        self._readings: dict[str, tuple[float, dict[int | None, dict[str, str]]]] = {}

    def register_job(self, job_id: str) -> None:
        pass

    def forget(self, job_id: str) -> None:
        self._readings.pop(self.places.get(job_id, (job_id,))[0], None)

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        job, task = self.places.get(job_id, (job_id, None))
        good_until, tasks = self._readings.get(job, (0.0, {}))
        unfinished = tasks.get(task, {}).get("State", "PENDING") in _UNFINISHED
        if mode != "cache" and time.monotonic() > good_until and (unfinished or mode == "force"):
            before = time.monotonic()
            tasks = _read(job)
            self._readings[job] = (time.monotonic() + max(0.2, 5 * (time.monotonic() - before)), tasks)
        return tasks.get(task, {"State": "PENDING" if mode == "cache" else "UNKNOWN"})

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode)["State"]

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return self.get_state(job_id, mode) not in _UNFINISHED


def _client() -> Any:
    from computeai_hpc.client import Client

    return Client(dict(os.environ))


def _read(job: str) -> dict[int | None, dict[str, str]]:
    try:
        now = _client().jobs.status(job)
    except InputError:  # it has been removed
        return {}
    found = {}
    for index, one in {None: now, **{task.task: task for task in now.tasks}}.items():
        state = "TIMEOUT" if one.state == "FAILED" and one.cause == "time-limit" else str(one.state)
        nodes = one.attempts[-1].nodes if one.attempts else ""
        found[index] = {
            "JobID": one.slurm_ids[-1] if one.slurm_ids else "",
            "State": state,
            "NodeList": nodes,
            "Name": one.name,
        }
    return found


class Job(submitit.Job[R]):
    watcher: _JobWatcher = _JobWatcher()
    _has_files = False

    def __init__(self, folder: Path | str, job_id: str, tasks: Sequence[int] = (0,)) -> None:
        self._place: tuple[str, int | None] = (job_id, None)
        self._bundle: Path | None = None
        super().__init__(folder, job_id, tasks)

    def attach(self, job: str, task: int | None, pickles: Path) -> Self:
        for one in (self, *self._sub_jobs):
            one.__dict__.update(_place=(job, task), _bundle=pickles)
        self._register_in_watcher()
        return self

    def _register_in_watcher(self) -> None:
        if self._bundle:
            self.watcher.places[self.job_id] = self._place

    def done(self, force_check: bool = False) -> bool:
        """Not by the result's file, which an attempt that will be retried also leaves."""
        return self.watcher.is_done(self.job_id, "force" if force_check else "standard")

    def wait(self) -> None:
        began = time.monotonic()
        while not self.done():
            time.sleep(min(0.2 + (time.monotonic() - began) / 50, 2))

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        if self.state == "COMPLETED":
            self._results_timeout_s = 70  # NFS may hide a new file for a minute
        elif not self.paths.result_pickle.exists():
            name = self.get_info("cache").get("Name", self.job_id)
            log = (self.stderr() or self.stdout() or "")[-4000:]
            title = f"Job {self.job_id} (task {self.task_id}) has no result (state: {self.state})."
            raise utils.UncompletedJobError(f"{title} Try: computeai why {name}\n{log}")
        return super()._get_outcome_and_result()

    @property
    def _address(self) -> str:
        job, task = self._place
        return job if task is None else f"{job}/{task}"

    def cancel(self, check: bool = True) -> None:
        try:
            _client().jobs.cancel(self._address)
        except ComputeAIError:
            if check:
                raise
        self.watcher.forget(self.job_id)

    def _interrupt(self, timeout: bool = False) -> None:
        """Interrupt the job as a preemption would, so that its checkpoint() can be tested."""
        _client().jobs.requeue(self._address)

    @property
    def paths(self) -> utils.JobPaths:
        """Make the files of the submission when they are first asked for, so that a large array costs none."""
        if self._bundle and not self._has_files:
            self._has_files = True
            with suppress(OSError, ComputeAIError):  # The folder may be read-only by now, or the job removed.
                self._write_files(self._bundle)
        return self._paths

    def _write_files(self, pickles: Path) -> None:
        paths = self._paths
        paths.folder.mkdir(parents=True, exist_ok=True)
        if not paths.submitted_pickle.exists():
            _create(paths.submitted_pickle, bundle.read(pickles, self._place[1] or 0))
        if not paths.submission_file.exists():
            _create(paths.submission_file, _client().jobs.original(self._address)[2].encode())


def _create(path: Path, content: bytes) -> None:
    """Write a whole file, unless the job itself has just done so."""
    with files.draft(path) as draft, suppress(FileExistsError):
        draft.write_bytes(content)
        os.link(draft, path)
