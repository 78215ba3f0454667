"""Run users' own sbatch scripts as our jobs.

Each method imports what it needs, since a submit should not wait for the code that explains a failure.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.storage.workspace.layout import Workspace

if TYPE_CHECKING:
    from computeai_hpc.jobs.submission.user_script import Prepared, SbatchRequest


class ScriptsApi:
    """Users' own sbatch scripts."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def prepare(self, request: SbatchRequest, job_id: str) -> Prepared:
        from computeai_hpc.jobs.submission import user_script

        return user_script.prepare(self._site, request, job_id)

    def conclude(self, job_id: str, status: int | None, stdout: str, stderr: str) -> bool:
        from computeai_hpc.jobs.submission import user_script

        return user_script.conclude(self._site.workspace.job(job_id), status, stdout, stderr)

    def step_environment(self, checkpoint_dir: str | None) -> dict[str, str]:
        from computeai_hpc.runtime.rank import exec_step

        known = self._site.environ.get("USER_WORKSPACE")  # inside one of our jobs, with no need to ask Slurm
        workspace = (
            Workspace(Path(known))
            if known and "COMPUTEAI_ATTEMPT" in self._site.environ
            else self._site.create_workspace()
        )
        return exec_step.environment(workspace, self._site.profile.master_addr, checkpoint_dir, self._site.environ)
