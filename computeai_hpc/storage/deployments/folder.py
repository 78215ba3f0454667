"""Where a deployment's files are, and how they are read."""

import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.deployments.records import (
    FORMAT,
    Deployment,
    Directory,
    Key,
    LoadResult,
    Revision,
    Server,
    ServiceJob,
)
from computeai_hpc.storage.versions.records import Price
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import Workspace

GATEWAY = "computeai_hpc.serving.gateway.main"


class DeploymentFolder:
    """Clients write the durable half. Servers write the half on scratch, since they may not be able to write there."""

    def __init__(self, workspace: Workspace, deployment_id: str) -> None:
        self.id = deployment_id
        self.workspace = workspace
        self.path = workspace.durable / "deployments" / deployment_id
        self.spec = self.path / "deployment.json"
        self.authority = self.path / "ca.pem"
        self.authority_key = self.path / "ca.key"
        self.keys = self.path / "keys"
        self.revisions = self.path / "revisions"
        self.state = workspace.services / deployment_id
        self.servers = self.state / "servers"
        self.verdicts = self.state / "verdicts"
        self.idle = self.state / "idle"
        self.restarted = self.state / "restarted"
        self.no_namespace = workspace.cache / "no-network-namespace"  # A node of this cluster has refused one.

    @staticmethod
    def links(workspace: Workspace) -> Path:
        """Making a link there is what claims a name."""
        return workspace.deployment_names

    @classmethod
    def named(cls, workspace: Workspace, name: str) -> "DeploymentFolder | None":
        try:
            return cls(workspace, (cls.links(workspace) / name).readlink().name) if "/" not in name else None
        except (OSError, ValueError):
            return None

    @classmethod
    def from_job(cls, workspace: Workspace, history: TaskRecords) -> "DeploymentFolder | None":
        """Return the deployment that a job serves, which its command names."""
        if not history.plan.kind.has_deployment:
            return None
        argv = history.plan.program.argv
        # The gateway's module differs between releases, so the word before it is the landmark.
        _module, _scratch, _durable, deployment_id, *_ = argv[argv.index("service") + 1 :]
        return cls(workspace, deployment_id)

    def directory(self) -> Directory:
        servers = self.read_servers()
        ready = [server for server in servers if server.is_ready]
        deployment = self.read()
        price = Price()
        if ready and (ready[0].revision > 1 or deployment.kind == "language"):
            revision = self.revision(ready[0].revision)
            deployment = self.settings_of(self.job_of(revision))
            price = revision.price
        return Directory(
            deployment=deployment,
            servers=ready,
            leaving=[server for server in servers if server.state == "leaving"],
            keys=self.read_keys(),
            is_over=False,
            price=price,
        )

    def read(self) -> Deployment:
        files.refuse_if_newer(self.spec, FORMAT)
        if (found := files.read_if_whole(self.spec, Deployment)) is None:
            raise ComputeAIError(f"{self.spec} is missing or damaged", fix=f"restore it, or delete {self.path}")
        return found

    # Each of these lists its folder first, which makes NFS look again.

    def revision_numbers(self) -> list[int]:
        """Newest first."""
        return sorted(
            (int(name[:-5]) for name in files.names_in(self.revisions) if name[:-5].isdecimal()), reverse=True
        )

    def revision(self, number: int) -> Revision:
        if (found := files.read_if_whole(self.revisions / f"{number}.json", Revision)) is None:
            raise ComputeAIError(f"revision {number} in {self.path} is missing or damaged", fix="serve it again")
        return found

    def verdict(self, number: int) -> LoadResult | None:
        name = f"{number}.json"
        return files.read_if_whole(self.verdicts / name, LoadResult) if name in files.names_in(self.verdicts) else None

    def record_verdict(self, number: int, problem: str | None, overrules: bool = False) -> None:
        with suppress(OSError):
            (files.replace if overrules else files.create)(
                self.verdicts / f"{number}.json", LoadResult(problem=problem)
            )

    def usable_revisions(self) -> list[int]:
        return [n for n in self.revision_numbers() if not ((verdict := self.verdict(n)) and verdict.problem)]

    def job_of(self, revision: Revision) -> ServiceJob:
        if revision.job:
            return revision.job
        deployment = self.read()
        return ServiceJob(id=self.id, replicas=deployment.replicas, gpus=deployment.gpus)

    def settings_of(self, job: ServiceJob) -> Deployment:
        first = self.read()
        return replace(job.settings or first, secret=first.secret, replicas=job.replicas, gpus=job.gpus)

    def settings(self) -> Deployment:
        """Return those of the job that is to serve."""
        return self.settings_of(self.job_of(self.revision(self.wanted_revision())))

    def is_idle(self, job_id: str) -> bool:
        """Say whether this job has ended for want of requests. The mark names any job but the first."""
        return self.idle.exists() and (files.read_text(self.idle) or self.id) == job_id

    def revision_jobs(self) -> dict[int, ServiceJob]:
        """Return the job of each revision, newest first."""
        return {number: self.job_of(self.revision(number)) for number in self.revision_numbers()}

    def wanted_revision(self) -> int:
        return (self.usable_revisions() or self.revision_numbers())[0]

    def read_keys(self, known: dict[str, Key] | None = None) -> dict[str, Key]:
        digests = (name.removesuffix(".json") for name in files.names_in(self.keys))
        found = ((d, (known or {}).get(d) or files.read_if_whole(self.keys / f"{d}.json", Key)) for d in digests)
        return {digest: key for digest, key in found if key}

    def read_servers(self, recent: bool = True) -> list[Server]:
        """`recent` is the last few of each replica: no more than those can be alive."""
        ids = (re.fullmatch(r"([0-9]+)-([0-9]+)(-.+)?\.json", name) for name in files.names_in(self.servers))
        by_replica: dict[tuple[str, int], list[str]] = {}
        for job, replica, _, name in sorted((one[3] or "", int(one[1]), int(one[2]), one[0]) for one in ids if one):
            by_replica.setdefault((job, replica), []).append(name)
        names = (name for own in by_replica.values() for name in (own[-6:] if recent else own))
        return [server for name in names if (server := files.read_if_whole(self.servers / name, Server))]
