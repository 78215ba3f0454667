"""Serve a laptop's requests from a Client. The agent runs on the login node for as long as the laptop's command."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec

from computeai_hpc.client import Client, Pace
from computeai_hpc.client.remote.rpc import messages, methods, values
from computeai_hpc.client.remote.rpc.messages import AgentRequest, CallRequest, FinalReply, ProgressReply
from computeai_hpc.client.remote.rpc.streams import MARK, EndedError, LostError, Mux, Stream
from computeai_hpc.client.remote.ssh.transports import Pipe
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.common.progress import Progress
from computeai_hpc.errors import InputError, UnreachableError

_SILENCE_LIMIT = 120
_LOGIN_TIMEOUT = 30
_RUN_PYTHON = 'LD_LIBRARY_PATH="$2${2:+:}$LD_LIBRARY_PATH" exec "$0" -I -S -c "$1"'
_PRINT_VARIABLES = "import json, os; print('\\n@@variables', json.dumps(dict(os.environ)))"


def _read_login_variables() -> dict[str, str]:
    """Return the variables of a login shell, which bring Slurm, modules and $SCRATCH. sshd reads no profile for us."""
    library_path = os.environ.get("LD_LIBRARY_PATH", "")
    with log.on_error("the login shell's variables cannot be read", OSError, subprocess.TimeoutExpired, ValueError):
        done = subprocess.run(
            ["bash", "-l", "-c", _RUN_PYTHON, sys.executable, _PRINT_VARIABLES, library_path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_LOGIN_TIMEOUT,
        )
        line = done.stdout.rpartition(b"\n@@variables ")[2].partition(b"\n")[0]
        found: dict[str, str] = json.loads(line)
        return {name: value for name, value in found.items() if value or name != "LD_LIBRARY_PATH"}
    return {}


@lru_cache(32)
def _keep_client(client_id: str, pace: Pace) -> Client:
    """Return the same client for each call of one screen, so that the screen keeps what it has read."""
    return Client(os.environ, pace)


def _decode_arguments(request: CallRequest, method: methods.AnyMethod) -> dict[str, Any]:
    types = methods.read_types(method)
    decoded = {}
    for name, value in request.arguments.items():
        try:
            decoded[name] = values.convert(value, types[name])
        except msgspec.ValidationError as error:
            raise InputError(f"{request.topic}.{request.method} cannot take this {name}", f"{error}.") from None
    return decoded


def _serve_call(stream: Stream, request: CallRequest) -> object:
    def report_progress(progress: Progress) -> None:
        with suppress(LostError, EndedError):  # The work goes on without the laptop.
            stream.put(ProgressReply(progress))

    client = Client(os.environ) if request.pace == "command" else _keep_client(request.client_id, request.pace)
    method = methods.find_declared_method(client, request.topic, request.method)
    arguments = _decode_arguments(request, method)
    if request.wants_progress:
        arguments[methods.WATCHER] = report_progress
    if request.token is None:
        return method(**arguments)
    from computeai_hpc.client.remote.rpc import idempotency

    folder = Site(os.environ).create_workspace().cache / "calls"
    return idempotency.run_once(folder, request.token, partial(method, **arguments))


def _serve_files(stream: Stream, request: AgentRequest) -> object:
    from computeai_hpc.client.remote.sync import mirrors

    match request:
        case messages.MirrorRequest():
            return mirrors.update(stream, Site(os.environ), request)
        case messages.OriginRequest(folder):
            return mirrors.find_origin(folder)
        case messages.DropMirrorRequest(key):
            mirrors.drop(Site(os.environ).workspace, key)
        case messages.DownloadRequest(topic, reference, only):
            list_files = methods.find_declared_method(Client(os.environ), topic, "listing")
            mirrors.send_version(stream, *list_files(reference, only))
        case messages.OutputsRequest(job, paths):
            from computeai_hpc.client.remote.sync import outputs

            outputs.send(stream, Client(os.environ).results.outputs(job, paths))
    return None


class _LaptopLog(io.TextIOBase):
    """A stand-in for stderr that passes the agent's log to the laptop."""

    def __init__(self, mux: Mux) -> None:
        self._mux = mux

    def write(self, text: str) -> int:
        self._mux.send_log(text)
        return len(text)


class Agent:
    """Serves each stream that the laptop opens in a thread of its own."""

    def __init__(self) -> None:
        self._is_set_up = threading.Event()

    def accept(self, stream: Stream) -> None:
        # The thread is no daemon, so what has begun is finished, whatever becomes of the connection.
        threading.Thread(target=self._serve, args=(stream,), daemon=False).start()

    def _serve(self, stream: Stream) -> None:
        try:
            request = stream.get(AgentRequest)
            stream.put(FinalReply(self._carry_out(stream, request)))
        except (LostError, EndedError):
            pass  # Nobody is left to hear the result.
        except Exception as error:
            stream.close(values.describe_failure(error, os.uname().nodename))
        finally:
            stream.close()

    def _carry_out(self, stream: Stream, request: AgentRequest) -> object:
        if isinstance(request, messages.SetUpRequest):
            self._set_up(stream, request)
            return None
        self._is_set_up.wait()
        match request:
            case CallRequest():
                return _serve_call(stream, request)
            case messages.TunnelRequest(host, port):
                from computeai_hpc.client.remote.rpc import tunnels

                tunnels.dial(stream, host, port)
                return None
            case messages.CommandRequest():
                from computeai_hpc.client.remote.rpc import terminals

                return terminals.run_command(stream, request)
            case _:
                return _serve_files(stream, request)

    def _set_up(self, stream: Stream, request: messages.SetUpRequest) -> None:
        try:
            if request.is_verbose:
                sys.stderr = _LaptopLog(stream.mux)
                log.start()
            os.environ.update(_read_login_variables() | request.variables | {"COMPUTEAI_CLUSTER": "here"})
        finally:
            self._is_set_up.set()


def _take_standard_streams() -> Pipe:
    """Return the pipe to the laptop. Children get neither of its ends, and a stray print cannot spoil it."""
    source = os.dup(0)
    sink = open(os.dup(1), "wb")  # noqa: SIM115
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)

    def write(data: bytes) -> None:
        sink.write(data)
        sink.flush()

    return Pipe(partial(os.read, source), write, lambda: None, lambda: UnreachableError("the laptop has gone"))


def main() -> None:
    """Serve the laptop until its connection ends, and then finish the work that has begun."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    pipe = _take_standard_streams()
    pipe.write(MARK + b"agent\n")
    Mux(pipe, "the laptop", _SILENCE_LIMIT, Agent().accept).lost.wait()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    os._exit(0)
