"""One query for all of a user's jobs, shared by all their processes, at most once in the site's interval."""

import time
from contextlib import suppress
from functools import cached_property

import msgspec

from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm.queue import QueueEntry
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, UnreachableError
from computeai_hpc.spec.plan import SchedulerName
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace.history import JobRecords


class QueueView(msgspec.Struct, frozen=True, kw_only=True):
    time: float = 0.0  # of the last question
    answered: float | None = None
    file_time: float = 0.0  # of the question that was answered, by the file server's clock
    entries: list[QueueEntry] = []
    # Only of what existed before the query does absence say anything: ids of jobs and arrays, and sbatch files.
    asked: set[str] = set()
    accounted: dict[str, str] | None = None  # None until somebody needs it
    error: str | None = None


class Queue:
    """Slurm is asked only when an answer is first needed."""

    def __init__(self, site: Site, fresh: bool = False) -> None:
        self.fresh = fresh
        self._site = site
        self._path = site.cached("queue")
        self._queues = {site.cluster_name: self}

    def of(self, cluster_name: str | None) -> "Queue":
        """Return the queue of the cluster that a job is on. Each has ids of its own."""
        if cluster_name not in self._queues:
            self._queues[cluster_name] = Queue(self._site.on(cluster_name), self.fresh)
            self._queues[cluster_name]._queues = self._queues
        return self._queues[cluster_name]

    @property
    def is_loaded(self) -> bool:
        return "view" in self.__dict__

    @cached_property
    def view(self) -> QueueView:
        cached = files.read_if_whole(self._path, QueueView) or QueueView()
        if (self._site.is_watching or not self.fresh) and abs(time.time() - cached.time) < self._site.query_interval:
            return cached
        # So that other processes do not ask while we wait for the answer.
        cached = self._store(msgspec.structs.replace(cached, time=time.time()))
        try:
            return self._store(self._ask())
        except ComputeAIError as error:
            # A controller in trouble is the last to want more queries, so the failure is cached too.
            return self._store(msgspec.structs.replace(cached, time=time.time(), error=error.detail or error.title))

    def _store(self, view: QueueView) -> QueueView:
        with suppress(OSError):
            files.replace(self._path, view)
        return view

    def _ask(self) -> QueueView:
        asked: set[str] = set()
        for job in self._site.workspace.unfinished_jobs():
            with suppress(ComputeAIError):
                records = JobRecords(job)
                if records.cluster == self._site.cluster_name:
                    asked.update(records.slurm_ids)
                    asked.update(str(job.request(number, "sbatch")) for number in records.submissions)
        file_time = 0.0
        with suppress(OSError):
            file_time = self._path.stat().st_mtime
        entries = self._site.queries.my_jobs(self._site.environ)
        return QueueView(time=time.time(), answered=time.time(), file_time=file_time, entries=entries, asked=asked)

    @cached_property
    def by_id(self) -> dict[str, QueueEntry]:
        ours = f"{self._site.workspace.jobs}/"  # Slurm gives an id out again in time
        return {entry.id: entry for entry in self.view.entries if entry.script.startswith(ours)}

    @cached_property
    def _together(self) -> dict[str, TaskSet]:
        return {entry.id: TaskSet(entry.elements) for entry in self.by_id.values() if entry.elements}

    def entry(self, slurm_id: str) -> QueueEntry | None:
        array, _, element = slurm_id.partition("_")
        if slurm_id not in self.by_id and element and int(element) in self._together.get(f"{array}_*", ()):
            return self.by_id[f"{array}_*"]
        return self.by_id.get(slurm_id)

    @cached_property
    def by_script(self) -> dict[str, list[str]]:
        """The ids of jobs and whole arrays, oldest first."""
        found: dict[str, set[str]] = {}
        for entry in self.view.entries:
            found.setdefault(entry.script, set()).add(entry.id.partition("_")[0])
        return {script: sorted(filter(str.isdecimal, ids), key=int) for script, ids in found.items()}

    @cached_property
    def accounted(self) -> dict[str, str]:
        if self.view.accounted is not None:
            return self.view.accounted
        states: dict[str, str] = {}
        with suppress(ComputeAIError):  # accounting may be down, or absent
            ids = sorted(filter(str.isdecimal, self.view.asked))
            states = self._site.queries.accounted_states(ids, self._site.environ)
        self._store(msgspec.structs.replace(self.view, accounted=states))
        return states

    @cached_property
    def known_arrays(self) -> set[str]:
        return {slurm_id.partition("_")[0] for slurm_id in (*self.by_id, *self.accounted)}


def asked_now(site: Site, scheduler: SchedulerName, cluster_name: str | None) -> Queue:
    """For those who act on the answer, and so cannot make do with the last one known."""
    found = Queue(site.on(cluster_name), fresh=True)
    if make_scheduler(scheduler).has_queue and found.view.error:
        raise UnreachableError("Slurm cannot be reached", found.view.error, "again in a few minutes")
    return found
