"""Where a deployment's files are, and how they are read."""

import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.common import files, log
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
_SERVER_FILE = re.compile(r"(?P<replica>[0-9]+)-(?P<attempt>[0-9]+)(?P<job>-.+)?\.json")
_MOST_ALIVE = 6  # No more servers of one replica than this can be alive at once.


def list_server_files(folder: Path, recent: bool = True) -> list[Path]:
    """Return the servers' records or notices in a folder. With `recent`, leave out those too old to be alive."""
    by_replica: dict[tuple[str, int], list[tuple[int, str]]] = {}
    for name in files.names_in(folder):
        if parts := _SERVER_FILE.fullmatch(name):
            replica = (parts["job"] or "", int(parts["replica"]))
            by_replica.setdefault(replica, []).append((int(parts["attempt"]), name))
    paths = []
    for replica in sorted(by_replica):
        attempts = sorted(by_replica[replica])
        if recent:
            attempts = attempts[-_MOST_ALIVE:]
        paths += [folder / name for _, name in attempts]
    return paths


class DeploymentFolder:
    """The files of one deployment, in two folders.

    Clients write in the durable folder. Servers write on scratch, since a node may see the other read-only.
    """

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
        """Return the folder with a link for each deployment's name. Making a link there is what claims a name."""
        return workspace.deployment_names

    @classmethod
    def named(cls, workspace: Workspace, name: str) -> "DeploymentFolder | None":
        """Return the deployment with this name, if there is one."""
        if "/" in name:
            return None
        try:
            return cls(workspace, (cls.links(workspace) / name).readlink().name)
        except (OSError, ValueError):  # The name is as a user typed it, so it may be too long or no file's name at all.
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
        """Return the servers, keys and settings that a caller needs in order to reach the deployment."""
        servers = self.read_servers()
        ready = [server for server in servers if server.is_ready]
        deployment = self.read()
        price = Price()
        # Triton's first revision adds nothing, and may hold an example that is too large to read twice a second.
        if ready and (ready[0].revision > 1 or deployment.engine is None):
            revision = self.revision(ready[0].revision)
            deployment = self.get_settings(self.get_job(revision))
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
        """Return the settings with which the deployment was made."""
        files.refuse_if_newer(self.spec, FORMAT)
        deployment = files.read_if_whole(self.spec, Deployment)
        if deployment is None:
            raise ComputeAIError(f"{self.spec} is missing or damaged", fix=f"restore it, or delete {self.path}")
        return deployment

    # Each of these lists its folder first, which makes NFS look again.

    def revision_numbers(self) -> list[int]:
        """Return the number of every revision, newest first."""
        stems = (name.removesuffix(".json") for name in files.names_in(self.revisions) if name.endswith(".json"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def revision(self, number: int) -> Revision:
        revision = files.read_if_whole(self.revisions / f"{number}.json", Revision)
        if revision is None:
            raise ComputeAIError(f"revision {number} in {self.path} is missing or damaged", fix="serve it again")
        return revision

    def verdict(self, number: int) -> LoadResult | None:
        """Return whether a revision has loaded, or None if no server has finished trying it."""
        name = f"{number}.json"
        return files.read_if_whole(self.verdicts / name, LoadResult) if name in files.names_in(self.verdicts) else None

    def record_verdict(self, number: int, problem: str | None, overrules: bool = False) -> None:
        """Record that a revision has loaded, or why it has not. The first verdict stands unless this `overrules` it."""
        write = files.replace if overrules else files.create
        with log.on_error(f"the verdict on revision {number} cannot be recorded", OSError), suppress(FileExistsError):
            write(self.verdicts / f"{number}.json", LoadResult(problem=problem))

    def is_rejected(self, number: int) -> bool:
        """Return whether a revision has failed to load."""
        verdict = self.verdict(number)
        return bool(verdict and verdict.problem)

    def usable_revisions(self) -> list[int]:
        """Return the numbers of the revisions that have not failed to load, newest first."""
        return [number for number in self.revision_numbers() if not self.is_rejected(number)]

    def get_job(self, revision: Revision) -> ServiceJob:
        """Return the job that is to serve a revision."""
        if revision.job:
            return revision.job
        deployment = self.read()
        return ServiceJob(id=self.id, replicas=deployment.replicas, gpus=deployment.gpus)

    def get_settings(self, job: ServiceJob) -> Deployment:
        """Return the deployment's settings as they hold for one of its jobs."""
        first = self.read()
        return replace(job.settings or first, secret=first.secret, replicas=job.replicas, gpus=job.gpus)

    def settings(self) -> Deployment:
        """Return the settings of the job that is to serve."""
        return self.get_settings(self.get_job(self.revision(self.wanted_revision())))

    def is_idle(self, job_id: str) -> bool:
        """Return whether this job has ended for want of requests. The file is empty for the deployment's first job."""
        return self.idle.exists() and (files.read_text(self.idle) or self.id) == job_id

    def revision_jobs(self) -> dict[int, ServiceJob]:
        """Return the job of each revision, newest first."""
        return {number: self.get_job(self.revision(number)) for number in self.revision_numbers()}

    def wanted_revision(self) -> int:
        """Return the newest revision that has not failed to load, or the newest of all if each has failed."""
        return (self.usable_revisions() or self.revision_numbers())[0]

    def read_keys(self, known: dict[str, Key] | None = None) -> dict[str, Key]:
        """Return the keys by their hashes. A key's file never changes, so the `known` keys are not read again."""
        known = known or {}
        keys = {}
        for name in files.names_in(self.keys):
            digest = name.removesuffix(".json")
            if key := known.get(digest) or files.read_if_whole(self.keys / f"{digest}.json", Key):
                keys[digest] = key
        return keys

    def read_servers(self, recent: bool = True) -> list[Server]:
        """Return the records of the servers. With `recent`, those that are too old to be alive are left out."""
        servers = (files.read_if_whole(path, Server) for path in list_server_files(self.servers, recent))
        return [server for server in servers if server]
