"""Run users' own sbatch scripts as our jobs.

Each method imports what it needs, since a submit should not wait for the code that explains a failure.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.rpc import cluster_only
from computeai_hpc.storage.workspace.layout import Workspace

if TYPE_CHECKING:
    from computeai_hpc.jobs.submission.user_script import Prepared, SbatchRequest


class ScriptsApi:
    """Users' own sbatch scripts. From a laptop, the whole `sbatch` command runs on the cluster."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @cluster_only
    def prepare(self, request: SbatchRequest, job_id: str) -> Prepared:
        """Record a job for the script, and return how sbatch is to be called for it."""
        from computeai_hpc.jobs.submission import user_script

        return user_script.prepare(self._site, request, job_id)

    @cluster_only
    def conclude(self, job_id: str, status: int | None, stdout: str, stderr: str) -> bool:
        """Record what sbatch has answered."""
        from computeai_hpc.jobs.submission import user_script

        return user_script.conclude(self._site.workspace.job(job_id), status, stdout, stderr)

    @cluster_only
    def step_environment(self, checkpoint_dir: str | None) -> dict[str, str]:
        """Return the variables for a command that `computeai exec` runs in an allocation."""
        from computeai_hpc.runtime.rank import exec_step

        root = self._site.environ.get("USER_WORKSPACE")
        if root and "COMPUTEAI_ATTEMPT" in self._site.environ:  # Inside one of our jobs, Slurm need not be asked.
            workspace = Workspace(Path(root))
        else:
            workspace = self._site.create_workspace()
        return exec_step.make_environment(workspace, self._site.profile.master_addr, checkpoint_dir, self._site.environ)
