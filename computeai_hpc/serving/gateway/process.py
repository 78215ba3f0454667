"""An HTTP server that a command starts: a language model's engine, or a user's own service."""

import asyncio
import os
import re
import socket
import time

from msgspec.structs import replace

from computeai_hpc.errors import printable
from computeai_hpc.runtime.rank import containers
from computeai_hpc.serving.gateway import network_namespace
from computeai_hpc.serving.gateway.backend import LoadError, NoNamespaceError
from computeai_hpc.serving.gateway.child import ChildProcess, ProcessBackend
from computeai_hpc.serving.gateway.http import client, connections
from computeai_hpc.storage.deployments.records import Command, Deployment, Revision

_LOAD_TIMEOUT = 3600
_HEALTH_TIMEOUT = 30
_STOP_TIMEOUT = 10
_MOST_404S = 100  # After so many in a row, the server is up and the health path is wrong.
_ON_LOOPBACK = "Its own port is open to everybody on this machine (--host-network)."
# A site's own interface does not exist in a network namespace, and on one node it would only open more ports.
_ONLY_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), "lo")


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return int(held.getsockname()[1])


class HttpProcess(ProcessBackend):
    """Runs a server on a Unix socket, in a network namespace of its own, or else on the node's loopback."""

    def __init__(self, deployment: Deployment, revision: Revision) -> None:
        super().__init__()
        self.revision = revision
        self._deployment = deployment
        self._command = revision.command or Command(words=[])
        self._socket_path = None if self._command.needs_port else f"{self._folder}/http.sock"
        self._port = _find_free_port()
        self._on_host_network = revision.job.on_host_network if revision.job else self._command.host_network
        self._namespace_link: socket.socket | None = None  # Sockets from inside the namespace arrive over this.
        self._health_status = 0

    def fill_placeholders(self, text: str) -> str:
        """Return the text with {port}, {model} and the like replaced."""
        gpus = max(1, self._deployment.gpus)
        values = {
            "model": self.revision.path,
            "base": self._command.base,
            "name": self._deployment.name,
            "port": self._port,
            "socket": self._socket_path,
            "gpus": gpus,
            "devices": ",".join(map(str, range(gpus))),
            "cpus": os.environ.get("SLURM_CPUS_PER_TASK") or os.cpu_count(),
            "config": f"{self._folder}/config.json",
        }
        return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)

    def _make_variables(self, in_namespace: bool) -> dict[str, str]:
        command = self._command
        variables = {"PORT": str(self._port)}
        if in_namespace or command.engine:
            variables |= _ONLY_LOOPBACK
        variables |= {name: self.fill_placeholders(value) for name, value in command.variables.items()}
        if command.programs:
            variables["PATH"] = f"{command.programs}:{os.environ.get('PATH', os.defpath)}"
        return variables

    def _run(self, words: list[str], link: socket.socket | None = None) -> ChildProcess:
        """Start a command in the server's environment. With a `link` to the gateway, it gets a network of its own."""
        command = self._command
        folder = command.folder or str(self._folder)
        argv = [self.fill_placeholders(word) for word in words]
        variables = self._make_variables(in_namespace=bool(link))
        if command.container:
            container = replace(command.container, mounts=[*command.container.mounts, str(self._folder)])
            has_gpus = bool(self._deployment.gpus)
            argv, added = containers.wrap(container, argv, folder, has_gpus, variables, in_namespace=bool(link))
            variables |= added
        environ = dict(os.environ)
        if not command.folder:  # An engine has its own libraries, while a user's service needs the user's.
            environ.pop("PYTHONPATH", None)
            environ.pop("PYTHONHOME", None)
        descriptors = []
        if link:
            argv = [*network_namespace.COMMAND, str(link.fileno()), *argv]
            descriptors.append(link.fileno())
        try:
            return ChildProcess(argv, environ | variables, folder, descriptors)
        except OSError as error:
            raise LoadError(printable(f"{words[0]} cannot be started: {error}")) from None

    async def _check_gpus(self) -> None:
        self._process = check = self._run(self._command.gpu_check)
        while check.status is None:
            await asyncio.sleep(0.1)
        if check.status:
            lines = [line for line in check.last_lines() if line.strip()]
            reason = lines[-1][:500] if lines else f"the check ended with {check.status}"
            raise LoadError(printable(f"{self._command.engine} cannot use the GPU that it was given: {reason}"))

    def _spawn(self) -> ChildProcess:
        if self._socket_path:
            return self._run(self._command.words)
        if self._on_host_network:
            if not self._deployment.on_slurm:  # On Slurm, the job has taken its whole node.
                self.warnings.append(_ON_LOOPBACK)
            return self._run(self._command.words)
        self._namespace_link, inner_end = socket.socketpair()
        self._namespace_link.settimeout(10)
        with inner_end:
            return self._run(self._command.words, inner_end)

    def _make_socket(self) -> socket.socket:
        """Return a new TCP socket in the server's network."""
        if self._namespace_link is None:
            return socket.socket()
        self._namespace_link.send(b"?")
        _, descriptors, _, _ = socket.recv_fds(self._namespace_link, 1, 1)
        if not descriptors:
            raise ConnectionError("it has ended")
        return socket.socket(fileno=descriptors[0])

    async def dial(self) -> asyncio.Transport:
        """Open a connection to the server."""
        if self._socket_path:
            return await connections.dial_socket(self._socket_path)
        loop = asyncio.get_running_loop()
        own_socket = self._make_socket()
        try:
            own_socket.setblocking(False)
            await loop.sock_connect(own_socket, ("127.0.0.1", self._port))
            transport, _ = await loop.create_connection(connections.Holding, sock=own_socket)
        except BaseException:
            own_socket.close()
            raise
        connections.send_at_once(transport)
        return transport

    async def probe(self) -> str | None:
        path = self._command.health
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT), client.request(self.dial, b"GET", path.encode()) as response:
                self._health_status = response.status
        except OSError as error:
            self._health_status = 0
            return str(error) or f"{path} gives no answer"
        if response.status >= 400:
            return f"{path} answers {response.status}"
        return None

    def _describe_exit(self) -> str:
        assert self._process
        return self._process.describe_exit("The server")

    def _make_exit_error(self, process: ChildProcess) -> LoadError:
        if network_namespace.NO_NAMESPACE in process.last_lines():
            return NoNamespaceError(
                "This node allows no network namespace, so others on it could reach the server without a key.\n"
                f"`computeai deployments start {self._deployment.name}` will take a whole node instead."
            )
        return LoadError(self._describe_exit())

    async def start(self) -> None:
        if self._deployment.gpus and self._command.gpu_check:
            await self._check_gpus()
        self._process = process = self._spawn()
        deadline = time.monotonic() + _LOAD_TIMEOUT
        count_of_404s = 0
        while problem := await self.probe():
            if not self.is_running:
                raise self._make_exit_error(process)
            count_of_404s = count_of_404s + 1 if self._health_status == 404 else 0
            if count_of_404s > _MOST_404S or time.monotonic() > deadline:
                raise LoadError(f"{problem}. The server must answer there, on 127.0.0.1 and the port in $PORT.")
            await asyncio.sleep(0.1)

    async def stop(self) -> None:
        if self._process:
            await self._process.stop(_STOP_TIMEOUT)
        if self._namespace_link:
            self._namespace_link.close()
        await super().stop()
