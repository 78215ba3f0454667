"""One answer about all of a user's jobs in the queue, and the ways to look things up in it."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import msgspec

from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.layout import JobFolder


class QueueView(msgspec.Struct, frozen=True, kw_only=True):
    """The latest answer from the queue, as it is cached."""

    time: float = 0.0  # When the last query was made, whether or not it was answered.
    answered: float | None = None
    file_time: float = 0.0  # When the answered query was made, by the file server's clock.
    entries: list[QueueEntry] = []
    # The ids of jobs and arrays, and the sbatch files, that existed before the query. Only their absence has a meaning.
    asked: set[str] = set()
    accounted: dict[str, str] | None = None  # It is None until the states from accounting are needed.
    error: str | None = None


class QueueSnapshot(ABC):
    """The queue of one cluster, read when it is first needed. cluster/queue_cache.py does the reading."""

    def __init__(self, jobs_folder: Path) -> None:
        self._jobs_folder = jobs_folder

    @abstractmethod
    def again(self) -> "QueueSnapshot":
        """Return a new snapshot of the same queue, which has yet to be read."""

    @abstractmethod
    def _read_view(self) -> QueueView: ...

    @abstractmethod
    def _read_accounted_states(self) -> dict[str, str]: ...

    @cached_property
    def view(self) -> QueueView:
        """Return the answer, and ask for it if this is the first use."""
        return self._read_view()

    @property
    def is_loaded(self) -> bool:
        return "view" in self.__dict__

    def load(self) -> None:
        """Read the queue now, unless that has been done."""
        _ = self.view

    @cached_property
    def accounted(self) -> dict[str, str]:
        """Return the state that accounting has for each job and element of the workspace's unfinished jobs."""
        return self._read_accounted_states()

    @cached_property
    def by_id(self) -> dict[str, QueueEntry]:
        """Return the entries of this workspace's jobs. In time, Slurm gives an id out again to another job."""
        prefix = f"{self._jobs_folder}/"
        return {entry.id: entry for entry in self.view.entries if entry.script.startswith(prefix)}

    @cached_property
    def _waiting_elements(self) -> dict[str, TaskSet]:
        return {entry.id: TaskSet(entry.elements) for entry in self.by_id.values() if entry.elements}

    def entry(self, slurm_id: str) -> QueueEntry | None:
        """Return the entry of a job or element. Elements that wait may share one entry."""
        if slurm_id in self.by_id:
            return self.by_id[slurm_id]
        array_id, _, element = slurm_id.partition("_")
        shared_id = f"{array_id}_*"
        if element and int(element) in self._waiting_elements.get(shared_id, ()):
            return self.by_id[shared_id]
        return None

    @cached_property
    def _ids_by_script(self) -> dict[str, list[str]]:
        found: dict[str, set[str]] = {}
        for entry in self.view.entries:
            found.setdefault(entry.script, set()).add(entry.array_id)
        return {script: sorted(filter(str.isdecimal, ids), key=int) for script, ids in found.items()}

    def list_ids_of_request(self, job: JobFolder, request: int) -> list[str]:
        """Return the ids of the jobs and whole arrays that run this request's sbatch file, oldest first."""
        return self._ids_by_script.get(str(job.request(request, "sbatch")), [])

    def list_live_ids(self, job: JobFolder) -> list[str]:
        """Return the ids of the job's Slurm jobs and elements that have not ended."""
        prefix = f"{job.path}/"
        live = [entry for entry in self.view.entries if entry.script.startswith(prefix) and entry.is_live]
        return [slurm_id for entry in live for slurm_id in entry.ids]

    @cached_property
    def known_arrays(self) -> set[str]:
        """Return the ids of the jobs and whole arrays of which the queue or accounting has any trace."""
        return {slurm_id.partition("_")[0] for slurm_id in (*self.by_id, *self.accounted)}
