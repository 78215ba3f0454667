"""A session's job: JupyterLab or code-server on a private socket, behind a door that only its owner's relay opens."""

import asyncio
import hashlib
import hmac
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import node_address
from computeai_hpc.common import files
from computeai_hpc.runtime.rank import attach, processes
from computeai_hpc.serving.gateway.http import connections, tls
from computeai_hpc.serving.gateway.http.listening import bind
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from computeai_hpc.storage.deployments.records import Server

Kind = Literal["jupyter", "vscode", "shell"]
_BUSY = 0.2  # of a core: so much is work, wherever it was started
_FOR_A_GREETING = 10


class Session(msgspec.Struct, frozen=True, kw_only=True):
    """services/ID/session.json"""

    format: int = 1
    kind: Kind
    secret: str
    python: str
    folder: str
    idle_seconds: int | None
    no_tls: bool = False


def token_of(secret: str) -> str:
    """What a browser holds. It does not open the door."""
    return hmac.new(secret.encode(), b"browser", "sha256").hexdigest()


def cookie_of(secret: str) -> str:
    return hashlib.sha256(token_of(secret).encode()).hexdigest()


def _command(session: Session, private: Path) -> tuple[list[str], dict[str, str]]:
    if session.kind == "jupyter":
        (private / "token").write_text(token_of(session.secret))
        flags = [
            "--no-browser",
            f"--ServerApp.sock={private}/socket",
            "--ServerApp.allow_root=True",
            "--ServerApp.allow_remote_access=True",
        ]
        variables = {"JUPYTER_TOKEN_FILE": f"{private}/token", "JUPYTER_RUNTIME_DIR": str(private)}
        return [
            session.python,
            "-m",
            "jupyterlab",
            *flags,
            f"--ServerApp.root_dir={session.folder}",
            "--KernelManager.transport=ipc",
        ], variables
    (private / "config.yaml").write_text(f'auth: password\nhashed-password: "{cookie_of(session.secret)}"\n')
    flags = [
        f"--config={private}/config.yaml",
        f"--socket={private}/socket",
        "--disable-telemetry",
        "--disable-update-check",
    ]
    return ["code-server", *flags, f"--session-socket={private}/ipc", session.folder], {}


class SessionServer:
    def __init__(self, state: Path, private: Path) -> None:
        self._session = msgspec.json.decode((state / "session.json").read_bytes(), type=Session)
        self._state, self._private = state, private
        self._dial = partial(connections.dial_socket, f"{private}/socket")
        self._cpu = (time.monotonic(), 0.0)

    async def _admit(self, server: Server, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            async with asyncio.timeout(_FOR_A_GREETING):
                proof = connections.prove(
                    self._session.secret, server.id, await reader.readexactly(connections.GREETING_SIZE)
                )
            if proof:
                ended = asyncio.Event()
                writer.transport.pause_reading()  # type: ignore[attr-defined]
                writer.write(proof)
                await connections.splice(writer.transport, self._dial, b"", ended.set)
                await ended.wait()  # the writer would close the connection as it goes
        writer.close()

    async def _get(self, target: str) -> object:
        pool, header = (
            connections.ConnectionPool(self._dial),
            f"Authorization: token {token_of(self._session.secret)}\r\n",
        )
        try:
            async with asyncio.timeout(10):
                return json.loads((await pool.send(b"GET", target.encode(), header.encode())).body)
        finally:
            pool.close()

    async def _last_use(self) -> float | None:
        """None until it answers. An open tab that only polls is no use."""
        if self._session.kind == "shell":
            entered = any(
                attach.MARK in environ for _, environ in attach.processes_of(os.environ["COMPUTEAI_ATTEMPT_DIR"])
            )
            return time.time() * entered
        with suppress(OSError, ValueError, KeyError, TypeError):
            match await self._get("/api/status" if self._session.kind == "jupyter" else "/healthz"):
                case {"lastHeartbeat": int(milliseconds)}:
                    return milliseconds / 1000
                case {"last_activity": str(moment)}:
                    is_busy = '"busy"' in json.dumps(await self._get("/api/kernels?no_track_activity=1"))
                    return time.time() if is_busy else datetime.fromisoformat(moment).timestamp()
        return None

    def _is_working(self) -> bool:
        before, self._cpu = (
            self._cpu,
            (time.monotonic(), sum(p.cpu_seconds for p in processes.descendants([os.getpid()]))),
        )
        return self._cpu[1] - before[1] > _BUSY * (self._cpu[0] - before[0])

    async def _open_door(self) -> Server:
        node, on_slurm = os.uname().nodename, "SLURM_JOB_ID" in os.environ
        listener = bind("" if on_slurm else "127.0.0.1", self._state.name)
        host = (
            node_address("{address}", os.environ.get("SLURMD_NODENAME", node), node, os.environ)
            if on_slurm
            else "127.0.0.1"
        )
        server = Server(
            replica=0,
            attempt=int(os.environ["COMPUTEAI_ATTEMPT"]),
            state="ready",
            host=host,
            port=listener.getsockname()[1],
        )
        context = None
        if on_slurm and not self._session.no_tls:
            context, server.certificate = tls.context(*tls.self_signed(self._state.name, self._private))
        self._door = await asyncio.start_server(
            partial(self._admit, server),
            sock=listener,
            ssl=context,
            ssl_handshake_timeout=_FOR_A_GREETING if context else None,
        )
        return server

    async def keep(self, child: "subprocess.Popen[bytes] | None") -> int:
        while await self._last_use() is None:
            if child and child.poll() is not None:
                return NOT_WORTH_A_RETRY
            await asyncio.sleep(0.2)
        attempt, patience, used = int(os.environ["COMPUTEAI_ATTEMPT"]), self._session.idle_seconds, time.time()
        files.replace(
            self._state / "door.json",
            await self._open_door() if child else Server(replica=0, attempt=attempt, host="", port=0),
        )
        self._is_working()
        while not child or child.poll() is None:
            await asyncio.sleep(min(10, (patience or 100) / 5))
            used = max(used, await self._last_use() or 0, time.time() * self._is_working())
            if patience and time.time() - used > patience:
                print("computeai: it has been idle for its --idle-timeout", flush=True)
                (self._state / "idle").touch()
                return 0
        return int(child.returncode != 0)


def main(state: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    session, child = msgspec.json.decode(Path(state, "session.json").read_bytes(), type=Session), None
    os.chdir(session.folder)
    with tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp", ignore_cleanup_errors=True) as private:
        if session.kind != "shell":
            argv, variables = _command(session, Path(private))
            try:
                child = subprocess.Popen(
                    argv, env={k: v for k, v in os.environ.items() if k != "JUPYTER_TOKEN"} | variables
                )
            except OSError as error:
                print(f"computeai: cannot start {argv[0]}: {error.strerror}", flush=True)
                return NOT_WORTH_A_RETRY
        try:
            return asyncio.run(SessionServer(Path(state), Path(private)).keep(child))
        finally:
            with suppress(subprocess.TimeoutExpired):
                if child:
                    child.terminate()
                    child.wait(5)
