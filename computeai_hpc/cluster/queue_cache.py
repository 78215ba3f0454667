"""One query for all of a user's jobs, shared by all their processes, at most once in the site's interval."""

import time
from contextlib import suppress

import msgspec

from computeai_hpc.cluster import query_cache
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.snapshot import QueueSnapshot, QueueView
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.plan import SchedulerName
from computeai_hpc.storage.workspace.history import JobRecords


class Queue(QueueSnapshot):
    """The queue of the site's cluster. With `fresh`, Slurm is asked even if the cached answer is recent."""

    def __init__(self, site: Site, fresh: bool = False) -> None:
        super().__init__(site.workspace.jobs)
        self.fresh = fresh
        self._site = site
        self._path = site.cached("queue")
        self._queues = {site.cluster_name: self}

    def for_cluster(self, cluster_name: str | None) -> "Queue":
        """Return the queue of the cluster that a job is on. Each cluster has ids of its own."""
        if cluster_name not in self._queues:
            other = Queue(self._site.on(cluster_name), self.fresh)
            other._queues = self._queues
            self._queues[cluster_name] = other
        return self._queues[cluster_name]

    def again(self) -> "Queue":
        return Queue(self._site, self.fresh)

    def _read_view(self) -> QueueView:
        cached = files.read_if_whole(self._path, QueueView) or QueueView()
        may_use_cache = self._site.is_watching or not self.fresh
        if may_use_cache and abs(time.time() - cached.time) < self._site.query_interval:
            return cached
        # The time is stored first, so that other processes do not ask while we wait for the answer.
        query_cache.store(self._path, msgspec.structs.replace(cached, time=time.time()))
        try:
            view = self._query()
        except ComputeAIError as error:
            # A controller in trouble is the last to want more queries, so the failure is cached too.
            view = msgspec.structs.replace(cached, time=time.time(), error=error.detail or error.title)
        query_cache.store(self._path, view)
        return view

    def _query(self) -> QueueView:
        asked = self._list_unfinished()
        file_time = 0.0
        with log.on_error(f"cannot read the time of {self._path}", OSError), suppress(FileNotFoundError):
            file_time = self._path.stat().st_mtime
        entries = self._site.queries.my_jobs(self._site.environ)
        return QueueView(time=time.time(), answered=time.time(), file_time=file_time, entries=entries, asked=asked)

    def _list_unfinished(self) -> set[str]:
        """Return the Slurm ids and the sbatch files of the unfinished jobs on this cluster."""
        found: set[str] = set()
        for job in self._site.workspace.unfinished_jobs():
            with log.on_error(f"cannot read the records of the job {job.id}", ComputeAIError):
                records = JobRecords(job)
                if records.cluster == self._site.cluster_name:
                    found.update(records.slurm_ids)
                    found.update(str(job.request(number, "sbatch")) for number in records.submissions)
        return found

    def _read_accounted_states(self) -> dict[str, str]:
        if self.view.accounted is not None:
            return self.view.accounted
        states: dict[str, str] = {}
        with log.on_error("Slurm's accounting is down, or the cluster has none", ComputeAIError):
            slurm_ids = sorted(filter(str.isdecimal, self.view.asked))
            states = self._site.queries.accounted_states(slurm_ids, self._site.environ)
        query_cache.store(self._path, msgspec.structs.replace(self.view, accounted=states))
        return states


def snapshot_queue(site: Site, scheduler: SchedulerName, cluster_name: str | None) -> Queue:
    """Return the queue as it is now, for a caller who acts on it. Raise UnreachableError if it cannot be read."""
    queue = Queue(site.on(cluster_name), fresh=True)
    make_scheduler(scheduler).snapshot(queue)
    return queue
