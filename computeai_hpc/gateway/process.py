"""An HTTP server that a command starts: a language model's engine, or a user's own service."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from computeai_hpc.errors import printable
from computeai_hpc.gateway import enclosure, replies, wire
from computeai_hpc.gateway.child import Child
from computeai_hpc.gateway.gate import LoadError
from computeai_hpc.gateway.records import Command, Deployment, Revision
from computeai_hpc.runtime import containers

_LOADING_TAKES, _HEALTH_TAKES, _ENDING_TAKES = 3600, 30, 10
_ON_LOOPBACK = "Its own port is open to everybody on its node (--host-network). --sbatch=--exclusive keeps them off it."


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return int(held.getsockname()[1])


class Process(Child):
    def __init__(self, deployment: Deployment, revision: Revision) -> None:
        super().__init__()
        self._deployment, self.revision, self._command = deployment, revision, revision.command or Command(words=[])
        self._socket = f"{self._folder}/http.sock" if any("{socket}" in word for word in self._command.words) else None
        self._port = _free_port()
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

    def _spawn(self) -> None:
        command = self._command
        argv = list(map(self.filled, command.words))
        own = {name: self.filled(value) for name, value in command.variables.items()} | {"PORT": str(self._port)}
        own |= {"PATH": f"{command.programs}:{os.environ.get('PATH', os.defpath)}"} if command.programs else {}
        if container := command.container:
            container.mounts.append(str(self._folder))
            argv, added = containers.wrap(
                container, argv, command.folder or str(self._folder), bool(self._deployment.gpus), own
            )
            own |= added
        inner = None
        if not self._socket and not command.host_network:
            self._enclosure, inner = socket.socketpair()
            self._enclosure.settimeout(10)
            argv = [sys.executable, "-I", "-S", enclosure.__file__, str(inner.fileno()), *argv]
        self.warnings += [_ON_LOOPBACK] * (not self._socket and command.host_network)
        # A tool has its own libraries; a user's service has the user's.
        environ = {k: v for k, v in os.environ.items() if command.folder or k not in ("PYTHONPATH", "PYTHONHOME")}
        self._run(argv, environ | own, command.folder or self._folder, [inner.fileno()] if inner else [])
        if inner:
            inner.close()

    async def dial(self) -> asyncio.Transport:
        if self._socket:
            return await wire.dial_socket(self._socket)
        loop = asyncio.get_running_loop()
        if self._enclosure:
            self._enclosure.send(b"?")
            if not (handed := socket.recv_fds(self._enclosure, 1, 1)[1]):
                raise ConnectionError("it has ended")
        made = socket.socket(fileno=handed[0]) if self._enclosure else socket.socket()
        try:
            made.setblocking(False)
            await loop.sock_connect(made, ("127.0.0.1", self._port))
            return (await loop.create_connection(wire.Holding, sock=made))[0]
        except BaseException:
            made.close()
            raise

    async def _health(self) -> str | None:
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

    async def probe(self) -> str | None:
        return await self._health()

    def _reason(self) -> str:
        said = [line[-300:] for line in self._last_lines()]
        if any(line.startswith(enclosure.NO_NAMESPACE) for line in said):
            return (
                "This node allows no user namespace, so others on it could reach the service without a key. "
                "Serve it with --host-network and --sbatch=--exclusive, or let it listen on the Unix socket {socket}."
            )
        status = self._process and self._process.returncode
        return printable("\n".join([f"It ended with status {status}:", *said[-6:]]))

    async def start(self) -> None:
        try:
            self._spawn()
        except OSError as error:
            raise LoadError(printable(f"{self._command.words[0]} cannot be started: {error}")) from None
        deadline, missing = asyncio.get_running_loop().time() + _LOADING_TAKES, 0
        while problem := await self._health():
            if not self.is_running:
                raise LoadError(self._reason())
            missing = missing + 1 if self._status == 404 else 0
            if missing > 100 or asyncio.get_running_loop().time() > deadline:
                raise LoadError(f"{problem}. It must answer there, on 127.0.0.1 and the port in $PORT.")
            await asyncio.sleep(0.1)

    async def stop(self) -> None:
        if process := self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(process.wait, _ENDING_TAKES)
                os.killpg(process.pid, signal.SIGKILL)
        await self._clear_up()
        if self._enclosure:
            self._enclosure.close()
