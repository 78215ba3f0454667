"""A server's life: load, serve, roll to a new revision, restart after a crash, and make way for a successor."""

import asyncio
import os
import signal
import socket
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec
import uvloop

from computeai_hpc.cluster.schedulers.slurm.discovery import node_address
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.serving.gateway.gate import Backend, Gate, LoadError
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.listening import bind, in_background
from computeai_hpc.serving.gateway.http.server import HttpServer
from computeai_hpc.serving.gateway.notices import Notices
from computeai_hpc.serving.gateway.process import NoNamespaceError
from computeai_hpc.serving.gateway.succession import Succession
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import BEAT_EVERY, Deployment, Key, Server
from computeai_hpc.storage.workspace.layout import Workspace

if TYPE_CHECKING:
    from computeai_hpc.serving.gateway.triton.kserve import KServe

_LOOK_EVERY = 0.5
_NOTICE = 3  # seconds for which a server that is leaving still answers, until every `connect` has heard
_DRAINING_TAKES = 60
_MOST_CRASHES, _CRASHES_WITHIN = 5, 600


def say(text: str) -> None:
    print(f"computeai: {text}", flush=True)


def _app_for(folder: DeploymentFolder, deployment: Deployment, server: Server) -> Gate[Any]:
    """Each kind imports only what it needs."""
    if deployment.kind == "triton":
        from computeai_hpc.serving.gateway.triton.kserve import KServe

        return KServe(deployment, server)
    if deployment.kind == "http":
        from computeai_hpc.serving.gateway.passthrough import Passthrough

        return Passthrough(deployment, server)
    from computeai_hpc.serving.gateway.llm.app import Language

    return Language(deployment, server, folder.workspace)


def _host(deployment: Deployment) -> str:
    """Return the name or address under which callers reach this server."""
    if not deployment.is_on_network:
        return "127.0.0.1"
    if deployment.in_foreground or deployment.tls == "site":
        return socket.getfqdn()
    node = os.uname().nodename
    return node_address("{address}", os.environ.get("SLURMD_NODENAME", node), node, os.environ)


class Gateway:
    def __init__(self, folder: DeploymentFolder, job_id: str, private: Path) -> None:
        self._folder, self._private = folder, private
        self._succession = Succession(folder, job_id or folder.id)
        self._succession.look(True)
        self._deployment = deployment = folder.settings_of(self._succession.job)
        host = _host(deployment)
        self._socket = bind("" if deployment.is_on_network else host, deployment.name + deployment.id)
        earlier = folder.read_servers(recent=False)
        own = {"COMPUTEAI_ATTEMPT": str(len(earlier) + 1)} if deployment.in_foreground else os.environ
        self._server = Server(
            job=job_id,
            replica=int(own.get("COMPUTEAI_TASK", 0)),
            attempt=int(own["COMPUTEAI_ATTEMPT"]),
            host=host,
            port=self._socket.getsockname()[1],
            slurm_id=own.get("SLURM_JOB_ID"),
        )
        self._app = _app_for(folder, deployment, self._server)
        self._app.heard_of(earlier)
        self._app.admission.look_up = lambda digest: files.read_if_whole(folder.keys / f"{digest}.json", Key)
        self._others: list[Server] = []
        self._notices = Notices(deployment, folder.authority)
        self._model = ""
        self._too_large = 0  # This revision has not fitted beside another.
        self._crashes: list[float] = []
        self._stopped, self._reporting = asyncio.Event(), asyncio.Lock()

    def _look(self) -> None:
        """In a thread, so that a slow file system holds up no request."""
        with suppress(OSError, ComputeAIError):
            self._app.admission.keys = self._folder.read_keys(self._app.admission.keys)
            is_mixed = any(other.is_ready and other.revision != self._server.revision for other in self._others)
            self._succession.look(is_mixed or self._server.awaits_successor)

    def _beat(self, record: bytes) -> None:
        with suppress(OSError):
            self._folder.servers.mkdir(parents=True, exist_ok=True)
            files.replace(self._folder.servers / f"{self._server.id}.json", msgspec.Raw(record))
            self._notices.leave(msgspec.json.decode(record, type=Server), self._model, self._app.admission.keys)
            self._others = [other for other in self._folder.read_servers() if other.id != self._server.id]

    async def _report(self) -> None:
        self._server.time = time.time()
        async with self._reporting:
            await asyncio.to_thread(self._beat, msgspec.json.encode(self._server))
        self._app.heard_of(self._others)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await asyncio.to_thread(self._look)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(BEAT_EVERY)
            if self._app.backend:
                await self._count(self._app.backend)
            await self._report()

    async def _count(self, backend: Backend) -> None:
        inferences, batches = await backend.news()
        self._server.tally.inferences += inferences
        self._server.tally.batches += batches

    async def _load(self, number: int) -> None:
        """Beside the one that serves, which takes no more requests once this one is ready."""
        revision, workspace = self._folder.revision(number), self._folder.workspace
        say(f"loading {revision.model}")
        seen = [workspace.root, workspace.durable]
        seen += [] if any(map(Path(revision.path).is_relative_to, seen)) else [Path(revision.path).parent]
        backend = self._app.backend_for(revision, list(dict.fromkeys(map(str, seen))))
        try:
            await backend.start()
            if (verdict := self._folder.verdict(number)) and verdict.problem:
                raise LoadError(verdict.problem)  # Meanwhile it has failed on another replica.
        except BaseException:
            await backend.stop()
            raise
        old, self._app.backend, server = self._app.backend, backend, self._server
        server.active = time.time() - (0 if old else self._idle_so_far())
        server.state, server.revision, server.warnings = "ready", number, backend.warnings
        server.max_batch_size = backend.max_batch_size
        server.typed_request = backend.typed_request
        self._model = revision.model
        self._folder.judge(number, None)
        await self._report()
        say(f"{revision.model} is ready at {server.url}")
        if old:
            await self._retire(old)

    def _idle_so_far(self) -> float:
        """A wait in the queue does not count, nor does it restart the clock. `deployments start` does."""
        since = self._folder.restarted.stat().st_mtime if self._folder.restarted.exists() else 0
        served = [server for server in (self._server, *self._others) if server.active > since]
        latest = max(served, key=lambda server: server.time, default=None)
        return max(0, latest.time - max(server.active for server in served)) if latest else 0

    async def _retire(self, backend: Backend) -> None:
        deadline = time.monotonic() + _DRAINING_TAKES
        try:
            while backend.calls and backend.is_running and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            await self._count(backend)
        finally:
            await backend.stop()

    async def _has_crashed(self) -> bool:
        backend = self._app.backend
        if backend and backend.is_suspect and backend.is_running:
            backend.is_suspect = bool(await backend.probe())
        return backend is not None and (backend.is_suspect or not backend.is_running)

    async def _unload(self) -> None:
        backend, self._app.backend = self._app.backend, None
        self._server.state = "starting"
        await self._report()
        if backend and backend.is_suspect:  # Its calls may never end.
            await backend.stop()
        elif backend:
            await self._retire(backend)

    def _fits_beside(self, number: int) -> bool:
        command = self._folder.revision(number).command
        return number != self._too_large and not (self._deployment.gpus and command and command.fills_gpus)

    async def _roll(self, wanted: int) -> bool:
        """Put a revision into service, or see to that. Return False if this node must be given up."""
        # An update that fails on one replica is undone on all.
        is_update = self._app.backend is not None and wanted > self._server.revision
        if self._app.backend and not self._fits_beside(wanted):
            if self._server.awaits_successor:
                return True
            if self._succession.ask_for_successor(self._server):
                say("the new model does not fit beside the old one, so a successor will load it")
                self._server.awaits_successor = True
                return True
            say("the new model does not fit beside the old one, which therefore ends first")
            await self._unload()
        try:
            await self._load(wanted)
        except LoadError as error:
            if self._app.backend and error.is_for_memory:
                self._too_large = wanted
                return True
            say(f"{self._folder.revision(wanted).model} cannot be served: {error}")
            if isinstance(error, NoNamespaceError):
                with suppress(OSError):
                    self._folder.no_namespace.touch()
            is_update |= self._succession.has_predecessor(self._server, self._others)
            self._folder.judge(wanted, str(error), overrules=is_update)
            self._succession.look(True)
            if wanted in self._succession.usable:  # It has served before, so an older one is no stand-in.
                self._server.problem = str(error)
                return False
        return True

    async def _tend(self) -> int:
        """Keep the newest revision that loads in service. Return only to give up."""
        while True:
            if await self._has_crashed():
                await self._unload()
                now = time.monotonic()
                self._crashes = [*(moment for moment in self._crashes if now - moment < _CRASHES_WITHIN), now]
                what = "Triton" if self._deployment.kind == "triton" else "the server"
                if len(self._crashes) > _MOST_CRASHES:
                    say(f"{what} has crashed, again and again")
                    return 1
                say(f"{what} has crashed")
            usable = self._succession.usable
            if not usable and (self._app.backend is None or self._succession.is_rejected(self._server.revision)):
                return NOT_WORTH_A_RETRY
            is_due = usable and (self._app.backend is None or usable[0] != self._server.revision)
            if is_due and not await self._roll(usable[0]):
                return 1
            await asyncio.sleep(0.2)

    async def _until_needless(self) -> int:
        server, patience = self._server, self._deployment.idle_seconds
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if self._succession.is_relieved(server, self._others):
                say("the successor is ready")
                server.state = "leaving"
                await self._report()
                await asyncio.sleep(_NOTICE)
                return 0
            backend, last = self._app.backend, max(other.active for other in (server, *self._others))
            # Another replica's last request is heard of a little late.
            slack = 2 * BEAT_EVERY * any(other.is_alive for other in self._others)
            if patience and backend and not backend.calls and time.time() - last > patience + slack:
                say("no request has come within --idle-timeout")
                with suppress(OSError):
                    self._folder.idle.write_text(server.job)
                return 0

    async def _until_stopped(self) -> int:
        await self._stopped.wait()
        return 0

    async def run(self) -> int:
        if self._folder.is_idle(self._succession.job.id) or self._succession.is_outdated():
            return 0
        loop, deployment, context = asyncio.get_running_loop(), self._deployment, None
        for number in (signal.SIGTERM, *(signal.SIGINT, signal.SIGHUP) * deployment.in_foreground):
            loop.add_signal_handler(number, self._stopped.set)
        if deployment.tls:
            from computeai_hpc.serving.gateway.http import tls

            pair = deployment.site_certificate or tls.issue(self._folder, self._server.host, self._private)
            context, self._server.certificate = tls.context(*pair)
        self._look()
        rpc_server, dial_rpc = None, None
        if deployment.kind == "triton":
            from computeai_hpc.serving.gateway.triton import grpc_proxy

            rpc_server = await grpc_proxy.listen(cast("KServe", self._app), f"{self._private}/rpc")
            dial_rpc = partial(connections.dial_socket, f"{self._private}/rpc")
        front = HttpServer(self._app, dial_rpc, partial(connections.prove, deployment.secret, self._server.id))
        listener = await loop.create_server(
            front, sock=self._socket, ssl=context, ssl_handshake_timeout=10 if context else None
        )
        await self._report()
        in_background(self._keep_looking())
        in_background(self._keep_reporting())
        tasks = [asyncio.create_task(work) for work in (self._tend(), self._until_needless(), self._until_stopped())]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        self._server.state = "leaving"
        await self._report()
        listener.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._drain(front)
        await self._app.close()
        if rpc_server:
            await rpc_server.stop(1)
        self._server.state = "gone"
        await self._report()
        return done.pop().result()

    async def _drain(self, front: HttpServer) -> None:
        backend, self._app.backend = self._app.backend, None
        if backend:
            await self._retire(backend)
        for _ in range(100):  # for the last answers to be sent
            if front.is_busy:
                await asyncio.sleep(0.05)


def main(root: str, durable: str, deployment_id: str, job_id: str = "") -> int:
    """Run a server. `job_id` is given for each job after the deployment's first."""
    folder = DeploymentFolder(Workspace(Path(root), Path(durable)), deployment_id)
    folder.verdicts.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp") as private:

        async def run() -> int:
            return await Gateway(folder, job_id, Path(private)).run()

        return uvloop.run(run())
