"""A server's life: it listens, serves until it is idle, replaced or told to stop, and then drains its requests."""

import asyncio
import os
import signal
import ssl
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from computeai_hpc.common import log
from computeai_hpc.serving.gateway import speedups
from computeai_hpc.serving.gateway.http import connections
from computeai_hpc.serving.gateway.http.listening import in_background
from computeai_hpc.serving.gateway.http.server import HttpServer
from computeai_hpc.serving.gateway.replica import REFRESH_EVERY, Replica, print_event
from computeai_hpc.serving.gateway.rollout import Rollout
from computeai_hpc.storage.deployments.folder import DeploymentFolder
from computeai_hpc.storage.deployments.records import BEAT_EVERY
from computeai_hpc.storage.workspace.layout import Workspace

_LEAVING_SECONDS = 3  # A server that is leaving still answers for this long, until every `connect` has noticed.
_SECONDS_FOR_LAST_ANSWERS = 5
_TLS_HANDSHAKE_TIMEOUT = 10


class Gateway:
    """Runs one replica from its start to its end. `private` is a folder that only this process uses."""

    def __init__(self, replica: Replica, private: Path) -> None:
        self._replica = replica
        self._private = private
        self._rollout = Rollout(replica)
        self._stopped = asyncio.Event()

    async def run(self) -> int:
        """Serve, and return the job's exit status."""
        replica = self._replica
        if replica.folder.is_idle(replica.succession.job.id) or replica.succession.is_outdated():
            return 0
        self._catch_signals()
        context = self._set_up_tls()
        replica.refresh()
        async with replica.app.serve_grpc(self._private) as dial_grpc:
            finished = await self._serve(dial_grpc, context)
        replica.server.state = "gone"
        await replica.report()
        return finished.result()

    def _catch_signals(self) -> None:
        numbers = [signal.SIGTERM]
        if self._replica.deployment.in_foreground:
            numbers += [signal.SIGINT, signal.SIGHUP]
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._stopped.set)

    def _set_up_tls(self) -> ssl.SSLContext | None:
        """Return the context for TLS, if the deployment uses it, and put the certificate in the server's record."""
        replica = self._replica
        if not replica.deployment.tls:
            return None
        from computeai_hpc.serving.gateway.http import tls

        pair = replica.deployment.site_certificate or tls.issue(replica.folder, replica.server.host, self._private)
        context, replica.server.certificate = tls.load_context(*pair)
        return context

    async def _serve(self, dial_grpc: connections.Dial | None, context: ssl.SSLContext | None) -> asyncio.Task[int]:
        """Answer requests until there is a reason to end, and drain them. Return the task that found the reason."""
        replica = self._replica
        prove = partial(connections.prove, replica.deployment.secret, replica.server.id)
        http_server = HttpServer(replica.app, dial_grpc, prove)
        handshake_timeout = _TLS_HANDSHAKE_TIMEOUT if context else None
        listener = await asyncio.get_running_loop().create_server(
            http_server, sock=replica.socket, ssl=context, ssl_handshake_timeout=handshake_timeout
        )
        await replica.report()
        in_background(replica.keep_refreshing())
        in_background(replica.keep_reporting())
        reasons_to_end = (self._rollout.run(), self._wait_until_needless(), self._wait_for_signal())
        tasks = [asyncio.create_task(work) for work in reasons_to_end]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        replica.server.state = "leaving"
        await replica.report()
        listener.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._rollout.stop()
        deadline = time.monotonic() + _SECONDS_FOR_LAST_ANSWERS
        while http_server.is_busy and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await replica.app.close()
        return done.pop()

    async def _wait_for_signal(self) -> int:
        await self._stopped.wait()
        return 0

    async def _wait_until_needless(self) -> int:
        """Return once a successor has taken over, or the deployment has been idle for too long."""
        replica = self._replica
        while True:
            await asyncio.sleep(REFRESH_EVERY)
            if replica.succession.is_relieved(replica.server, replica.others):
                print_event("the successor is ready")
                replica.server.state = "leaving"
                await replica.report()
                await asyncio.sleep(_LEAVING_SECONDS)
                return 0
            if self._is_idle():
                print_event("no request has come within --idle-timeout")
                with log.on_error("the deployment cannot be marked as idle", OSError):
                    replica.folder.idle.write_text(replica.server.job)
                return 0

    def _is_idle(self) -> bool:
        replica = self._replica
        timeout = replica.deployment.idle_seconds
        backend = replica.app.backend
        if not timeout or backend is None or backend.calls:
            return False
        if any(other.is_alive for other in replica.others):
            timeout += 2 * BEAT_EVERY  # Another replica's last request is heard of a little late.
        last_request = max(server.active for server in (replica.server, *replica.others))
        return time.time() - last_request > timeout


def main(root: str, durable: str, deployment_id: str, job_id: str = "") -> int:
    """Run a server, and return its exit status. `job_id` is given for each job after the deployment's first."""
    if not log.is_verbose():
        log.start(is_verbose=False)
    folder = DeploymentFolder(Workspace(Path(root), Path(durable)), deployment_id)
    folder.verdicts.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp") as private:

        async def run() -> int:
            return await Gateway(Replica(folder, job_id), Path(private)).run()

        return speedups.run_event_loop(run())


def serve_in_foreground(arguments: Sequence[str], variables: Mapping[str, str]) -> int:
    """Run a router in this process until Ctrl-C, and return the exit status.

    `arguments` come from `Deployments.route_here`. `variables` are the user's --env. They become this process's
    environment, as they would a job's, because aiohttp and OpenSSL look there for a proxy and for certificates.
    """
    os.environ.update(variables)
    return main(*arguments)
