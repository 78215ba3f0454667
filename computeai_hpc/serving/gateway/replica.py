"""One server of a deployment as the others see it: its record, and what it reads about them."""

import asyncio
import os
import socket
import time

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import node_address
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.serving.gateway.backend import Backend
from computeai_hpc.serving.gateway.http.listening import bind
from computeai_hpc.serving.gateway.kinds import get_kind
from computeai_hpc.serving.gateway.notices import Notices
from computeai_hpc.serving.gateway.succession import Succession
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import BEAT_EVERY, Deployment, Key, Server

REFRESH_EVERY = 0.5


def print_event(text: str) -> None:
    """Print a line to the deployment's log, which `computeai logs` shows."""
    print(f"computeai: {text}", flush=True)


def _find_host(deployment: Deployment) -> str:
    """Return the name or address under which callers reach this server."""
    if not deployment.is_on_network:
        return "127.0.0.1"
    if deployment.in_foreground or deployment.tls == "site":
        return socket.getfqdn()
    node = os.uname().nodename
    return node_address("{address}", os.environ.get("SLURMD_NODENAME", node), node, os.environ)


class Replica:
    """Holds a server's port, app and record, and keeps them in step with the deployment's files."""

    def __init__(self, folder: DeploymentFolder, job_id: str) -> None:
        self.folder = folder
        self.succession = Succession(folder, job_id or folder.id)
        self.succession.refresh(is_changing=True)
        self.deployment = deployment = folder.get_settings(self.succession.job)
        self.kind = get_kind(deployment.kind)
        host = _find_host(deployment)
        self.socket = bind("" if deployment.is_on_network else host, deployment.name + deployment.id)
        earlier = folder.read_servers(recent=False)
        self.server = Server(
            job=job_id, replica=0, attempt=len(earlier) + 1, host=host, port=self.socket.getsockname()[1]
        )
        if not deployment.in_foreground:
            self.server.replica = int(os.environ.get("COMPUTEAI_TASK", 0))
            self.server.attempt = int(os.environ["COMPUTEAI_ATTEMPT"])
            self.server.slurm_id = os.environ.get("SLURM_JOB_ID")
        self.app = self.kind.create_app(folder.workspace, deployment, self.server)
        self.app.note_other_servers(earlier)
        self.app.admission.look_up = self._read_key
        self.others: list[Server] = []
        self.model = ""
        self._notices = Notices(deployment, folder.authority)
        self._reporting = asyncio.Lock()

    def _read_key(self, digest: str) -> Key | None:
        return files.read_if_whole(self.folder.keys / f"{digest}.json", Key)

    def refresh(self) -> None:
        """Read the keys and the revisions again. This blocks while the file system is slow."""
        try:
            self.app.admission.keys = self.folder.read_keys(self.app.admission.keys)
            is_mixed = any(other.is_ready and other.revision != self.server.revision for other in self.others)
            self.succession.refresh(is_mixed or self.server.awaits_successor)
        except (OSError, ComputeAIError) as error:
            log.warning_once("the deployment's keys and revisions cannot be read: %s", error)

    def _exchange_records(self, record: bytes) -> None:
        try:
            self.folder.servers.mkdir(parents=True, exist_ok=True)
            files.replace(self.folder.servers / f"{self.server.id}.json", msgspec.Raw(record))
            self._notices.leave(msgspec.json.decode(record, type=Server), self.model, self.app.admission.keys)
            self.others = [other for other in self.folder.read_servers() if other.id != self.server.id]
        except OSError as error:
            log.warning_once("this server's record cannot be renewed: %s", error)

    async def report(self) -> None:
        """Write this server's record, and read the records of the others."""
        self.server.time = time.time()
        async with self._reporting:
            await asyncio.to_thread(self._exchange_records, msgspec.json.encode(self.server))
        self.app.note_other_servers(self.others)

    async def add_counts(self, backend: Backend) -> None:
        """Add a backend's latest inferences and batches to this server's record."""
        inferences, batches = await backend.take_counts()
        self.server.tally.inferences += inferences
        self.server.tally.batches += batches

    async def keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_EVERY)
            await asyncio.to_thread(self.refresh)

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(BEAT_EVERY)
            if self.app.backend:
                await self.add_counts(self.app.backend)
            await self.report()

    def measure_earlier_idle_time(self) -> float:
        """Return for how long the deployment had been idle when a server last reported.

        A wait in the queue does not count, and does not restart the clock. `deployments start` restarts it.
        """
        restarted = self.folder.restarted
        since = restarted.stat().st_mtime if restarted.exists() else 0
        served = [server for server in (self.server, *self.others) if server.active > since]
        if not served:
            return 0
        last_report = max(server.time for server in served)
        last_request = max(server.active for server in served)
        return max(0, last_report - last_request)
