"""Fetch and compare what jobs have left. Each method imports what it needs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.jobs.status import job_refs

if TYPE_CHECKING:
    from computeai_hpc.client.remote.sync.outputs import CopiedOutputs
    from computeai_hpc.jobs.results.outputs import OutputListing


class ResultsApi:
    """A job is given by its name, its Slurm id or its id, and one task of a sweep as JOB/3."""

    def __init__(self, site: Site) -> None:
        self._site = site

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
