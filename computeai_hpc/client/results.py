"""Fetch and compare what jobs have left. Each method imports what it needs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.jobs.status import job_refs
from computeai_hpc.storage.workspace.history import JobRecords

if TYPE_CHECKING:
    from computeai_hpc.client.remote.sync.outputs import CopiedOutputs
    from computeai_hpc.jobs.results.comparison import JobDiff
    from computeai_hpc.jobs.results.outputs import OutputListing
    from computeai_hpc.jobs.results.series import TaskSeries
    from computeai_hpc.runtime.metrics.merging import By as MetricsBy
    from computeai_hpc.runtime.metrics.sources import Kind


class ResultsApi:
    """A job is given by its name, its Slurm id or its id, and one task of a sweep as JOB/3."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def diff(self, a: str, b: str) -> JobDiff:
        """Say how two jobs differ. What looks like a secret is hidden before it leaves the cluster."""
        from computeai_hpc.jobs.results import comparison

        return comparison.compare(self._site, job_refs.find(self._site, a), job_refs.find(self._site, b))

    @remote()
    def outputs(self, job: str, paths: list[str] | None = None) -> OutputListing:
        """List the files that a job wrote, or those that `paths` name."""
        from computeai_hpc.jobs.results import outputs

        return outputs.list_outputs(job_refs.find(self._site, job), paths or [])

    @remote(downloads="outputs")
    def get(
        self, job: str, folder: str, paths: list[str] | None = None, force: bool = False, watcher: Watcher | None = None
    ) -> CopiedOutputs:
        """Copy a job's outputs into a folder of the caller's machine, which is given by its full path.

        Raises InputError if a different file is in the way, unless `force` is set.
        """
        from computeai_hpc.client.remote.sync.outputs import LocalOutputs, OutputsCopy

        target = Path(folder)
        copy = OutputsCopy(target, force, ProgressMeter(watcher))

        def take_pass() -> CopiedOutputs:
            return copy.take_from(LocalOutputs(self.outputs(job, paths), target))

        return copy.complete(take_pass, is_whole_job=not paths)

    @remote()
    def count_tasks(self, job: str) -> int:
        ref = job_refs.find(self._site, job)
        return len(JobRecords(ref.job).tasks) if ref.task is None else 1

    @remote()
    def series(
        self, job: str, by: MetricsBy | None, source: Kind | None, most_points: int, known: dict[str, int]
    ) -> list[TaskSeries]:
        """Return the curves of each task that has started, unless `known` has its name with its `ended_attempts`."""
        from computeai_hpc.jobs.results import series

        found = []
        for task in job_refs.find(self._site, job).task_records():
            is_known = task.name in known and known[task.name] == series.count_ended_attempts(task)
            if task.attempts and not is_known:
                found.append(series.read_series(task, by, source, most_points))
        return found
