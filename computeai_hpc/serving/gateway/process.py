"""An HTTP server that a command starts: a language model's engine, or a user's own service."""

import asyncio
import os
import re
import socket
import sys

from msgspec.structs import replace

from computeai_hpc.errors import printable
from computeai_hpc.runtime.rank import containers
from computeai_hpc.serving.gateway import network_namespace
from computeai_hpc.serving.gateway.child import Child, ChildProcess
from computeai_hpc.serving.gateway.gate import LoadError
from computeai_hpc.serving.gateway.http import connections, replies
from computeai_hpc.storage.deployments.records import Command, Deployment, Revision

ENCLOSE = [sys.executable, "-I", "-S", network_namespace.__file__]
_LOADING_TAKES, _HEALTH_TAKES, _ENDING_TAKES = 3600, 30, 10
_ON_LOOPBACK = "Its own port is open to everybody on this machine (--host-network)."
# A site's own interface does not exist in a network namespace, and on one node it would only open more ports.
_ONLY_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), "lo")


class NoNamespaceError(LoadError):
    pass


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return int(held.getsockname()[1])


class HttpProcess(Child):
    def __init__(self, deployment: Deployment, revision: Revision) -> None:
        super().__init__()
        self._deployment, self.revision, self._command = deployment, revision, revision.command or Command(words=[])
        self._socket = None if self._command.needs_port else f"{self._folder}/http.sock"
        self._port = _free_port()
        self._on_host_network = revision.job.on_host_network if revision.job else self._command.host_network
        self._enclosure: socket.socket | None = None

    def filled(self, text: str) -> str:
        gpus = max(1, self._deployment.gpus)
        values = {
            "model": self.revision.path,
            "base": self._command.base,
            "name": self._deployment.name,
            "port": self._port,
            "socket": self._socket,
            "gpus": gpus,
            "devices": ",".join(map(str, range(gpus))),
            "cpus": os.environ.get("SLURM_CPUS_PER_TASK") or os.cpu_count(),
            "config": f"{self._folder}/config.json",
        }
        return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)

    def _run(self, words: list[str], gateway: socket.socket | None = None) -> ChildProcess:
        """Start a command in the server's environment. With a socket to the `gateway`, in a network of its own."""
        command = self._command
        folder = command.folder or str(self._folder)
        argv = list(map(self.filled, words))
        own = {"PORT": str(self._port)}
        if gateway or command.engine:
            own |= _ONLY_LOOPBACK
        own |= {name: self.filled(value) for name, value in command.variables.items()}
        if command.programs:
            own["PATH"] = f"{command.programs}:{os.environ.get('PATH', os.defpath)}"
        if command.container:
            container = replace(command.container, mounts=[*command.container.mounts, str(self._folder)])
            has_gpus = bool(self._deployment.gpus)
            argv, added = containers.wrap(container, argv, folder, has_gpus, own, in_namespace=bool(gateway))
            own |= added
        # A tool has its own libraries; a user's service has the user's.
        environ = {k: v for k, v in os.environ.items() if command.folder or k not in ("PYTHONPATH", "PYTHONHOME")}
        try:
            if gateway is None:
                return ChildProcess(argv, environ | own, folder)
            return ChildProcess([*ENCLOSE, str(gateway.fileno()), *argv], environ | own, folder, [gateway.fileno()])
        except OSError as error:
            raise LoadError(printable(f"{words[0]} cannot be started: {error}")) from None

    async def _check_gpus(self) -> None:
        self._process = check = self._run(self._command.gpu_check)
        while check.status is None:
            await asyncio.sleep(0.1)
        if check.status:
            said = [line for line in check.last_lines() if line.strip()] or [f"the check ended with {check.status}"]
            raise LoadError(printable(f"{self._command.engine} cannot use the GPU that it was given: {said[-1][:500]}"))

    def _spawn(self) -> ChildProcess:
        if self._socket:
            return self._run(self._command.words)
        if self._on_host_network:
            if not self._deployment.on_slurm:  # A job has taken its whole node.
                self.warnings.append(_ON_LOOPBACK)
            return self._run(self._command.words)
        self._enclosure, inner = socket.socketpair()
        self._enclosure.settimeout(10)
        with inner:
            return self._run(self._command.words, inner)

    async def dial(self) -> asyncio.Transport:
        if self._socket:
            return await connections.dial_socket(self._socket)
        loop = asyncio.get_running_loop()
        if self._enclosure:
            self._enclosure.send(b"?")
            if not (handed := socket.recv_fds(self._enclosure, 1, 1)[1]):
                raise ConnectionError("it has ended")
        made = socket.socket(fileno=handed[0]) if self._enclosure else socket.socket()
        try:
            made.setblocking(False)
            await loop.sock_connect(made, ("127.0.0.1", self._port))
            return (await loop.create_connection(connections.Holding, sock=made))[0]
        except BaseException:
            made.close()
            raise

    async def probe(self) -> str | None:
        try:
            async with (
                asyncio.timeout(_HEALTH_TAKES),
                replies.ask(self.dial, b"GET", self._command.health.encode()) as reply,
            ):
                self._status = reply.status
                return None if reply.status < 400 else f"{self._command.health} answers {reply.status}"
        except OSError as error:
            self._status = 0
            return str(error) or f"{self._command.health} gives no answer"

    def _reason(self) -> str:
        assert self._process
        return self._process.ending("It")

    def _failure(self, process: ChildProcess) -> LoadError:
        if network_namespace.NO_NAMESPACE in process.last_lines():
            return NoNamespaceError(
                "This node allows no network namespace, so others on it could reach the server without a key.\n"
                f"`computeai deployments start {self._deployment.name}` will take a whole node instead."
            )
        return LoadError(self._reason())

    async def start(self) -> None:
        if self._deployment.gpus and self._command.gpu_check:
            await self._check_gpus()
        self._process = process = self._spawn()
        deadline, missing = asyncio.get_running_loop().time() + _LOADING_TAKES, 0
        while problem := await self.probe():
            if not self.is_running:
                raise self._failure(process)
            missing = missing + 1 if self._status == 404 else 0
            if missing > 100 or asyncio.get_running_loop().time() > deadline:
                raise LoadError(f"{problem}. It must answer there, on 127.0.0.1 and the port in $PORT.")
            await asyncio.sleep(0.1)

    async def stop(self) -> None:
        if self._process:
            await self._process.stop(_ENDING_TAKES)
        if self._enclosure:
            self._enclosure.close()
        await super().stop()
