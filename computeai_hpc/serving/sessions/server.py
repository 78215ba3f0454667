"""A session's job: JupyterLab or code-server on a private socket, behind a port that only its owner's relay can use."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import cast

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import node_address
from computeai_hpc.common import files, log
from computeai_hpc.runtime.rank import processes
from computeai_hpc.serving.gateway.http import connections, tls
from computeai_hpc.serving.gateway.http.listening import bind
from computeai_hpc.serving.sessions.kinds import Session, get_session_kind, make_token
from computeai_hpc.spec.plan import NOT_WORTH_A_RETRY
from computeai_hpc.storage.deployments.records import Server

_BUSY_SHARE = 0.2  # Using this share of a core counts as work, wherever the work was started.
_GREETING_TIMEOUT = 10
_STATUS_TIMEOUT = 10
_STOP_TIMEOUT = 5


class _CpuWatch:
    """Tells whether the processes of this job are computing."""

    def __init__(self) -> None:
        self._checked = time.monotonic()
        self._cpu_seconds = self._measure()

    @staticmethod
    def _measure() -> float:
        return sum(process.cpu_seconds for process in processes.descendants([os.getpid()]))

    def has_been_busy(self) -> bool:
        """Return whether the processes have been busy since the last call."""
        now = time.monotonic()
        cpu_seconds = self._measure()
        is_busy = cpu_seconds - self._cpu_seconds > _BUSY_SHARE * (now - self._checked)
        self._checked = now
        self._cpu_seconds = cpu_seconds
        return is_busy


class SessionServer:
    """Opens a session's port once its program answers, and ends the session when it has been idle for too long."""

    def __init__(self, session: Session, state: Path, private: Path, child: "subprocess.Popen[bytes] | None") -> None:
        self._session = session
        self._state = state
        self._private = private
        self._child = child
        self._dial = partial(connections.dial_socket, f"{private}/socket")
        self._attempt = int(os.environ["COMPUTEAI_ATTEMPT"])

    async def run(self) -> int:
        """Serve, and return the job's exit status."""
        while await self._find_last_use() is None:
            if self._child and self._child.poll() is not None:
                return NOT_WORTH_A_RETRY
            await asyncio.sleep(0.2)
        if self._child:
            server = await self._listen()
        else:
            server = Server(replica=0, attempt=self._attempt, host="", port=0)
        files.replace(self._state / "door.json", server)
        return await self._wait_until_over()

    async def _wait_until_over(self) -> int:
        idle_timeout = self._session.idle_seconds
        pause = min(10, idle_timeout / 5) if idle_timeout else 10
        last_use = time.time()
        cpus = _CpuWatch()
        while self._child is None or self._child.poll() is None:
            await asyncio.sleep(pause)
            last_use = max(last_use, await self._find_last_use() or 0)
            if cpus.has_been_busy():
                last_use = max(last_use, time.time())
            if idle_timeout and time.time() - last_use > idle_timeout:
                print("computeai: the session has been idle for its --idle-timeout", flush=True)
                (self._state / "idle").touch()
                return 0
        return 1 if self._child.returncode else 0

    async def _find_last_use(self) -> float | None:
        """Return when the session was last used, or None while its program does not answer."""
        try:
            return await get_session_kind(self._session.kind).find_last_use(self._fetch_json)
        except (OSError, ValueError, KeyError, TypeError) as error:  # This is normal until the program has started.
            log.debug("the session's program does not tell its last use: %r", error)
            return None

    async def _fetch_json(self, target: str) -> object:
        pool = connections.ConnectionPool(self._dial)
        header = f"Authorization: token {make_token(self._session.secret)}\r\n"
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT):
                response = await pool.send(b"GET", target.encode(), header.encode())
        finally:
            pool.close()
        return json.loads(response.body)

    async def _listen(self) -> Server:
        """Open the session's port, and return the record by which a relay finds it."""
        on_slurm = "SLURM_JOB_ID" in os.environ
        listener = bind("" if on_slurm else "127.0.0.1", self._state.name)
        port = listener.getsockname()[1]
        server = Server(replica=0, attempt=self._attempt, state="ready", host="127.0.0.1", port=port)
        context = None
        if on_slurm:
            node = os.uname().nodename
            server.host = node_address("{address}", os.environ.get("SLURMD_NODENAME", node), node, os.environ)
            if not self._session.no_tls:
                context, server.certificate = tls.load_context(*tls.self_signed(self._state.name, self._private))
        self._listener = await asyncio.start_server(
            partial(self._admit, server),
            sock=listener,
            ssl=context,
            ssl_handshake_timeout=_GREETING_TIMEOUT if context else None,
        )
        return server

    async def _admit(self, server: Server, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Join a connection to the session's program, if its greeting shows that it comes from the owner."""
        try:
            async with asyncio.timeout(_GREETING_TIMEOUT):
                greeting = await reader.readexactly(connections.GREETING_SIZE)
            if proof := connections.prove(self._session.secret, server.id, greeting):
                ended = asyncio.Event()
                cast(asyncio.Transport, writer.transport).pause_reading()
                writer.write(proof)
                await connections.splice(writer.transport, self._dial, b"", ended.set)
                await ended.wait()  # The writer would close the connection when it is collected.
        except (OSError, EOFError) as error:  # Port scanners cause this.
            log.debug("a connection ended before its greeting: %s", type(error).__name__)
        writer.close()


def _stop_program(child: "subprocess.Popen[bytes]") -> None:
    child.terminate()
    try:
        child.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        log.warning("the session's program has not ended within %d s, so it ends with the job", _STOP_TIMEOUT)


def main(state: str) -> int:
    """Run the session whose files are in the folder `state`, and return the job's exit status."""
    log.start(is_verbose=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    session = msgspec.json.decode(Path(state, "session.json").read_bytes(), type=Session)
    os.chdir(session.folder)
    with tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp", ignore_cleanup_errors=True) as private:
        program = get_session_kind(session.kind).prepare_program(session, Path(private))
        child = None
        if program:
            environ = {name: value for name, value in os.environ.items() if name != "JUPYTER_TOKEN"}
            try:
                child = subprocess.Popen(program.argv, env=environ | program.variables)
            except OSError as error:
                print(f"computeai: cannot start {program.argv[0]}: {error.strerror}", flush=True)
                return NOT_WORTH_A_RETRY
        try:
            return asyncio.run(SessionServer(session, Path(state), Path(private), child).run())
        finally:
            if child:
                _stop_program(child)
