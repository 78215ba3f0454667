"""A server's life: load, serve, roll to a new revision, restart after a crash, and make way for a successor."""

import asyncio
import os
import signal
import socket
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from computeai_hpc.gateway import rpc, wire
from computeai_hpc.gateway.front import Front, bind, in_background
from computeai_hpc.gateway.kserve import KServe
from computeai_hpc.gateway.records import BEAT_EVERY, DeploymentFolder, Notice, Server, Tally
from computeai_hpc.gateway.triton import LoadError, Triton
from computeai_hpc.schedulers.slurm.discovery import node_address
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from computeai_hpc.workspace import files
from computeai_hpc.workspace.layout import Workspace

_LOOK_EVERY = 0.5
_NOTICE = 3  # seconds for which a server that is leaving still answers, until every `connect` has heard
_DRAINING_TAKES = 60
_MOST_CRASHES, _CRASHES_WITHIN = 5, 600


def say(text: str) -> None:
    print(f"computeai: {text}", flush=True)


class Gateway:
    def __init__(self, folder: DeploymentFolder, private: Path) -> None:
        self._folder, self._private, self._deployment = folder, private, folder.read()
        deployment, node = self._deployment, os.uname().nodename
        host = "127.0.0.1"
        if deployment.on_slurm:
            own_name = os.environ.get("SLURMD_NODENAME", node)
            host = (
                socket.getfqdn() if deployment.tls == "site" else node_address("{address}", own_name, node, os.environ)
            )
        self._socket = bind("" if deployment.on_slurm else host, deployment.name + deployment.id)
        self._server = Server(
            replica=int(os.environ.get("COMPUTEAI_TASK", 0)),
            attempt=int(os.environ["COMPUTEAI_ATTEMPT"]),
            host=host,
            port=self._socket.getsockname()[1],
            slurm_id=os.environ.get("SLURM_JOB_ID"),
        )
        self._app = KServe(deployment, self._server)
        self._others: list[Server] = []
        self._holders: dict[str, str] = {}
        self._model = ""
        self._usable: list[int] = []
        self._crashes: list[float] = []
        self._stopped, self._reporting = asyncio.Event(), asyncio.Lock()

    def _look(self) -> None:
        """In a thread, so that a slow file system holds up no request."""
        with suppress(OSError):
            self._app.admission.keys = self._folder.read_keys(self._app.admission.keys)
            is_mixed = any(other.is_ready and other.revision != self._server.revision for other in self._others)
            if is_mixed or self._folder.revision_numbers()[:1] != self._usable[:1]:
                self._usable = self._folder.usable_revisions()

    def _beat(self, record: bytes) -> None:
        with suppress(OSError):
            self._folder.servers.mkdir(parents=True, exist_ok=True)
            files.replace(self._folder.servers / f"{self._server.id}.json", msgspec.Raw(record))
            self._others = [other for other in self._folder.read_servers() if other.id != self._server.id]

    async def _report(self) -> None:
        self._server.time = time.time()
        async with self._reporting:
            tally = msgspec.structs.replace(self._server.tally, errors=self._server.tally.errors - self._app.under_way)
            await asyncio.to_thread(self._beat, msgspec.json.encode(msgspec.structs.replace(self._server, tally=tally)))
            if self._deployment.project_folder:
                await asyncio.to_thread(self._tell_members, self._notice(tally))

    def _notice(self, tally: Tally) -> Notice:
        deployment, server, holders = self._deployment, self._server, Counter[str]()
        # Kept, since a key may be revoked.
        self._holders |= {digest: key.holder for digest, key in self._app.admission.keys.items()}
        for caller, use in tally.keys.items():
            holders[self._holders.get(caller, deployment.owner)] += use.requests
        return Notice(
            name=deployment.name,
            owner=deployment.owner,
            model=self._model,
            state=server.state,
            url=server.url,
            time=server.time,
            requests=tally.requests,
            errors=tally.errors,
            holders=holders,
        )

    def _tell_members(self, notice: Notice) -> None:
        folder = Path(self._deployment.project_folder or "", "deployments", self._deployment.id)
        with suppress(OSError):
            files.replace(folder / f"{self._server.id}.json", notice, shared=True)

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            await asyncio.to_thread(self._look)

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(BEAT_EVERY)
            if self._app.triton:
                await self._count(self._app.triton)
            await self._report()

    async def _count(self, triton: Triton) -> None:
        inferences, batches = await triton.news()
        self._server.tally.inferences += inferences
        self._server.tally.batches += batches

    async def _load(self, number: int) -> None:
        """Beside the one that serves, which takes no more requests once this one is ready."""
        revision, workspace = self._folder.revision(number), self._folder.workspace
        say(f"loading {revision.model}")
        seen = [workspace.root, workspace.durable]
        seen += [] if any(map(Path(revision.path).is_relative_to, seen)) else [Path(revision.path).parent]
        triton = Triton(self._deployment, revision, list(dict.fromkeys(map(str, seen))))
        try:
            await triton.start()
        except BaseException:
            await triton.stop()
            raise
        old, self._app.triton, server = self._app.triton, triton, self._server
        server.active = time.time() - (0 if old else self._idle_so_far())
        server.state, server.revision, server.warnings = "ready", number, triton.warnings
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

    async def _retire(self, triton: Triton) -> None:
        deadline = time.monotonic() + _DRAINING_TAKES
        try:
            while triton.calls and triton.is_running and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            await self._count(triton)
        finally:
            await triton.stop()

    async def _tend(self) -> int:
        """Keeps the newest revision that loads in service. Returns only to give up."""
        while True:
            triton = self._app.triton
            if triton and triton.is_suspect and triton.is_running:
                triton.is_suspect = bool(await triton.probe())
            if triton and (triton.is_suspect or not triton.is_running):
                self._app.triton, self._server.state = None, "starting"
                await self._report()
                await triton.stop()
                self._crashes = [
                    *(t for t in self._crashes if time.monotonic() - t < _CRASHES_WITHIN),
                    time.monotonic(),
                ]
                say(f"Triton has crashed{', again and again' * (len(self._crashes) > _MOST_CRASHES)}")
                if len(self._crashes) > _MOST_CRASHES:
                    return 1
            if not self._usable and self._app.triton is None:
                return NOT_WORTH_A_RETRY
            if self._usable and (self._app.triton is None or self._usable[0] != self._server.revision):
                wanted = self._usable[0]
                try:
                    await self._load(wanted)
                except LoadError as error:
                    say(f"{self._folder.revision(wanted).model} cannot be served: {error}")
                    # An update that fails on one replica is undone on all.
                    self._folder.judge(
                        wanted, str(error), overrules=bool(self._app.triton) and wanted > self._server.revision
                    )
                    self._usable = self._folder.usable_revisions()
                    if (
                        wanted in self._usable
                    ):  # it has served before, so an older one is no stand-in; another node may do
                        self._server.problem = str(error)
                        return 1
            await asyncio.sleep(0.2)

    async def _until_needless(self) -> int:
        server, patience = self._server, self._deployment.idle_seconds
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if any(
                other.replica == server.replica and other.attempt > server.attempt and other.is_ready
                for other in self._others
            ):
                say("the successor is ready")
                server.state = "leaving"
                await self._report()
                await asyncio.sleep(_NOTICE)
                return 0
            triton, last = self._app.triton, max(other.active for other in (server, *self._others))
            # Another replica's last request is heard of a little late.
            slack = 2 * BEAT_EVERY * any(other.is_alive for other in self._others)
            if patience and triton and not triton.calls and time.time() - last > patience + slack:
                say("no request has come within --idle-timeout")
                with suppress(OSError):
                    self._folder.idle.touch()
                return 0

    async def _until_stopped(self) -> int:
        await self._stopped.wait()
        return 0

    async def run(self) -> int:
        if self._folder.idle.exists():
            return 0
        loop, deployment, context = asyncio.get_running_loop(), self._deployment, None
        loop.add_signal_handler(signal.SIGTERM, self._stopped.set)
        if deployment.tls:
            from computeai_hpc.gateway import tls

            pair = deployment.site_certificate or tls.issue(self._folder, self._server.host, self._private)
            context, self._server.certificate = tls.context(*pair)
        self._look()
        rpc_server = await rpc.listen(self._app, f"{self._private}/rpc")
        proof = partial(wire.prove, deployment.secret, self._server.id)
        front = Front(self._app, partial(wire.dial_socket, f"{self._private}/rpc"), proof)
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
        await rpc_server.stop(1)
        self._server.state = "gone"
        await self._report()
        return done.pop().result()

    async def _drain(self, front: Front) -> None:
        triton, self._app.triton = self._app.triton, None
        if triton:
            await self._retire(triton)
        for _ in range(100):  # for the last answers to be sent
            if front.is_busy:
                await asyncio.sleep(0.05)


def main(root: str, durable: str, deployment_id: str) -> int:
    folder = DeploymentFolder(Workspace(Path(root), Path(durable)), deployment_id)
    folder.verdicts.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp") as private:
        return uvloop.run(Gateway(folder, Path(private)).run())
