"""Keep the newest revision that loads in service: load it, replace it without a gap, and restart it after a crash."""

import asyncio
import time
from pathlib import Path

from computeai_hpc.common import log
from computeai_hpc.serving.gateway.backend import Backend, LoadError, NoNamespaceError
from computeai_hpc.serving.gateway.replica import Replica, print_event
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from computeai_hpc.storage.deployments.records import Revision

_DRAIN_TIMEOUT = 60
_MOST_CRASHES = 5
_CRASH_WINDOW = 600  # Crashes are counted over this many seconds.


class Rollout:
    """Starts and stops the backends of one replica."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._app = replica.app
        self._folder = replica.folder
        self._server = replica.server
        self._succession = replica.succession
        self._too_large = 0  # The revision with this number has not fitted beside another.
        self._crash_times: list[float] = []

    async def run(self) -> int:
        """Keep a backend in service. Return only to give up, with the job's exit status."""
        while True:
            if await self._has_crashed():
                await self._unload()
                if not self._count_crash():
                    return 1
            usable = self._succession.usable
            is_serving = self._app.backend is not None
            if not usable:
                if not is_serving or self._folder.is_rejected(self._server.revision):
                    return NOT_WORTH_A_RETRY
            elif not is_serving or usable[0] != self._server.revision:
                can_go_on = await self._roll_to(usable[0])
                if not can_go_on:
                    return 1
            await asyncio.sleep(0.2)

    async def stop(self) -> None:
        """Take no more requests, and stop the backend once those under way have ended."""
        backend = self._app.backend
        self._app.backend = None
        if backend:
            await self._retire(backend)

    async def _has_crashed(self) -> bool:
        backend = self._app.backend
        if backend is None:
            return False
        if backend.is_suspect and backend.is_running:
            backend.is_suspect = bool(await backend.probe())
        return backend.is_suspect or not backend.is_running

    def _count_crash(self) -> bool:
        """Note a crash, and return whether another start is worth trying."""
        now = time.monotonic()
        self._crash_times = [moment for moment in self._crash_times if now - moment < _CRASH_WINDOW]
        self._crash_times.append(now)
        name = self._replica.kind.server_name
        if len(self._crash_times) > _MOST_CRASHES:
            print_event(f"{name} has crashed, again and again")
            return False
        print_event(f"{name} has crashed")
        return True

    async def _roll_to(self, wanted: int) -> bool:
        """Put a revision into service, or have a successor do so. Return False if this node must be given up."""
        is_update = self._app.backend is not None and wanted > self._server.revision
        if self._app.backend and not self._fits_beside(wanted):
            if self._leave_to_successor():
                return True
            print_event("the new model does not fit beside the old one, which therefore ends first")
            await self._unload()
        try:
            await self._load(wanted)
        except LoadError as error:
            return self._handle_load_error(wanted, error, is_update)
        return True

    def _fits_beside(self, number: int) -> bool:
        """Return whether a revision may be loaded while the present one still serves."""
        command = self._folder.revision(number).command
        fills_gpus = self._replica.deployment.gpus and command and command.fills_gpus
        return number != self._too_large and not fills_gpus

    def _leave_to_successor(self) -> bool:
        """Ask for a new job to load the next revision, and return whether one is coming."""
        if not self._server.awaits_successor and self._succession.ask_for_successor(self._server):
            print_event("the new model does not fit beside the old one, so a successor will load it")
            self._server.awaits_successor = True
        return self._server.awaits_successor

    def _handle_load_error(self, number: int, error: LoadError, is_update: bool) -> bool:
        """Record why a revision has not loaded. Return False if this node must be given up."""
        if self._app.backend and error.is_out_of_memory:
            self._too_large = number
            return True
        print_event(f"{self._folder.revision(number).model} cannot be served: {error}")
        if isinstance(error, NoNamespaceError):
            with log.on_error("the lack of network namespaces cannot be recorded", OSError):
                self._folder.no_namespace.touch()
        has_predecessor = self._succession.has_predecessor(self._server, self._replica.others)
        # An update that fails on one replica is undone on all.
        self._folder.record_verdict(number, str(error), overrules=is_update or has_predecessor)
        self._succession.refresh(is_changing=True)
        if number in self._succession.usable:  # It has served before, so an older revision is no stand-in.
            self._server.problem = str(error)
            return False
        return True

    def _list_mounts(self, revision: Revision) -> list[str]:
        """Return the folders that a container must see in order to load a revision."""
        workspace = self._folder.workspace
        folders = [workspace.root, workspace.durable]
        model = Path(revision.path)
        if not any(model.is_relative_to(folder) for folder in folders):
            folders.append(model.parent)
        return list(dict.fromkeys(map(str, folders)))

    async def _load(self, number: int) -> None:
        """Start a revision beside the present one, which takes no more requests once the new one is ready."""
        revision = self._folder.revision(number)
        print_event(f"loading {revision.model}")
        backend = self._app.create_backend(revision, self._list_mounts(revision))
        try:
            await backend.start()
            verdict = self._folder.verdict(number)
            if verdict and verdict.problem:
                raise LoadError(verdict.problem)  # Meanwhile it has failed on another replica.
        except BaseException:
            await backend.stop()
            raise
        old_backend = self._app.backend
        self._app.backend = backend
        server = self._server
        idle_seconds = 0 if old_backend else self._replica.measure_earlier_idle_time()
        server.active = time.time() - idle_seconds
        server.state = "ready"
        server.revision = number
        server.warnings = backend.warnings
        server.max_batch_size = backend.max_batch_size
        server.typed_request = backend.typed_request
        self._replica.model = revision.model
        self._folder.record_verdict(number, None)
        await self._replica.report()
        print_event(f"{revision.model} is ready at {server.url}")
        if old_backend:
            await self._retire(old_backend)

    async def _unload(self) -> None:
        backend = self._app.backend
        self._app.backend = None
        self._server.state = "starting"
        await self._replica.report()
        if backend is None:
            return
        if backend.is_suspect:  # Its calls may never end.
            await backend.stop()
        else:
            await self._retire(backend)

    async def _retire(self, backend: Backend) -> None:
        """Stop a backend once the requests that it has begun have ended."""
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        try:
            while backend.calls and backend.is_running and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            await self._replica.add_counts(backend)
        finally:
            await backend.stop()
