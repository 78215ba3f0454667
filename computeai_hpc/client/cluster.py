"""Report on the cluster as a whole: its load, its usage and its health.

Each method imports what it needs, since a submit should not wait for the code that explains a failure.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.rpc import remote
from computeai_hpc.spec.job import JobSpec

if TYPE_CHECKING:
    from computeai_hpc.client.doctor import Examination
    from computeai_hpc.cluster.avoided_nodes import AvoidedNode
    from computeai_hpc.cluster.capacity import Capacity, SubmitChoices
    from computeai_hpc.cluster.teams.usage import By, UsageReport
    from computeai_hpc.jobs.planning.flavor_offers import Offered
    from computeai_hpc.jobs.submission.dispatch import Submitted
    from computeai_hpc.registry.clean import Cleaning
    from computeai_hpc.serving.deployments.token_usage import By as TokensBy
    from computeai_hpc.serving.deployments.token_usage import TokenReport


class ClusterApi:
    """What is asked of the cluster and the workspace, and not of one job."""

    def __init__(self, site: Site) -> None:
        self._site = site

    @remote()
    def check_in(self) -> None:
        """Find the workspace, and cache the cluster's facts, so that a program's many calls need not ask for them."""
        self._site.workspace.check_format()
        self._site.remember_facts()

    @remote(uploads={"folder": "nothing"})
    def examine(self, folder: str) -> Examination:
        """Return what was found about this site, and where each setting comes from."""
        from computeai_hpc.client import doctor

        return doctor.examine(self._site, Path(folder).resolve())

    @remote(once=True)
    def clean(self, dry_run: bool = False) -> Cleaning:
        """Delete what nothing uses, and return the sizes of the workspace's parts."""
        from computeai_hpc.registry import clean

        return clean.clean(self._site, dry_run)

    @remote()
    def bad_nodes(self) -> list[AvoidedNode]:
        from computeai_hpc.cluster import avoided_nodes

        return avoided_nodes.list_avoided(self._site)

    @remote(once=True)
    def clear_bad_nodes(self, names: list[str]) -> list[str]:
        from computeai_hpc.cluster import avoided_nodes

        return avoided_nodes.clear(self._site, names)

    @remote()
    def offer(self) -> SubmitChoices:
        """Return the choices that a form for a new job can offer."""
        from computeai_hpc.cluster import capacity

        return capacity.offer(self._site)

    @remote()
    def capacity(self, cached_only: bool = False) -> Capacity:
        from computeai_hpc.cluster import capacity

        return capacity.capacity(self._site, cached_only)

    @remote(uploads={"folder": "nothing"})
    def flavors(self, folder: str) -> list[Offered]:
        from computeai_hpc.jobs.planning import flavor_offers

        return flavor_offers.offered(self._site, Path(folder).resolve())

    @remote()
    def usage(
        self,
        by: By = "project",
        since: str | None = None,
        until: str | None = None,
        project: str | None = None,
        user: str | None = None,
        everyones: bool = False,
    ) -> UsageReport:
        from computeai_hpc.cluster.teams import usage

        return usage.report(self._site, by, since, until, project, user, everyones)

    @remote()
    def tokens(
        self,
        by: TokensBy = "model",
        since: str | None = None,
        until: str | None = None,
        project: str | None = None,
        user: str | None = None,
    ) -> TokenReport:
        """Return how many tokens language models have served, and their cost."""
        from computeai_hpc.serving.deployments import token_usage

        return token_usage.report(self._site, by, since, until, project, user)

    @remote(once=True)
    def submit_proof(self, changes: JobSpec, job_id: str) -> Submitted:
        """Submit a tiny job that tests the site."""
        from computeai_hpc.client import doctor
        from computeai_hpc.jobs.submission import submit

        empty = self._site.create_workspace().cache / "doctor"
        empty.mkdir(exist_ok=True)
        return submit.submit(self._site, doctor.make_test_job(changes), empty, job_id, dry_run=False)
