"""Run a command on the login node, with the laptop's terminal or its standard streams.

The laptop sends what is typed, with empty bytes at the end, and each new size of its terminal. The cluster sends
output, with the descriptor that it is for, and then the exit status.
"""

import os
import signal
import subprocess
import sys
import termios
import threading
import tty
from contextlib import ExitStack, suppress
from typing import NamedTuple

from computeai_hpc.client.remote.rpc.messages import CommandRequest, FinalReply, TerminalInfo
from computeai_hpc.client.remote.rpc.streams import EndedError, Stream
from computeai_hpc.errors import ComputeAIError

# A pipe, a terminal or a stream raises these when its other end has gone.
_ENDINGS = (OSError, EndedError, ComputeAIError)
_STDIN = 0
_STDOUT = 1
_STDERR = 2


class _StartedCommand(NamedTuple):
    process: subprocess.Popen[bytes]
    keyboard: int
    outputs: dict[int, int]  # For each of the laptop's descriptors, this has the one to read here.


def _resize(descriptor: int, terminal: TerminalInfo) -> None:
    termios.tcsetwinsize(descriptor, (terminal.lines, terminal.columns))


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        written = os.write(descriptor, data)
        data = data[written:]


def _start_in_terminal(argv: list[str], folder: str | None, terminal: TerminalInfo) -> _StartedCommand:
    ours, theirs = os.openpty()
    _resize(ours, terminal)
    environ = os.environ | {"TERM": terminal.name}
    process = subprocess.Popen(
        ["setsid", "--ctty", *argv], cwd=folder, env=environ, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    return _StartedCommand(process, ours, {_STDOUT: ours})


def _start_with_pipes(argv: list[str], folder: str | None) -> _StartedCommand:
    stdin, keyboard = os.pipe()
    from_stdout, stdout = os.pipe()
    from_stderr, stderr = os.pipe()
    process = subprocess.Popen(argv, cwd=folder, stdin=stdin, stdout=stdout, stderr=stderr)
    for descriptor in (stdin, stdout, stderr):
        os.close(descriptor)
    return _StartedCommand(process, keyboard, {_STDOUT: from_stdout, _STDERR: from_stderr})


def _forward_output(stream: Stream, target: int, source: int) -> None:
    with suppress(*_ENDINGS):
        while data := os.read(source, 2**16):
            stream.put((target, data))


def _forward_input(stream: Stream, command: _StartedCommand, has_terminal: bool) -> None:
    """Pass the laptop's input to the command, and end the command when the laptop has gone."""
    with suppress(*_ENDINGS):
        while message := stream.get(bytes | TerminalInfo):
            if isinstance(message, bytes):
                _write_all(command.keyboard, message)
            else:
                _resize(command.keyboard, message)
    if not has_terminal:
        os.close(command.keyboard)
    with suppress(*_ENDINGS):
        while True:
            stream.get(object)
    command.process.terminate()


def run_command(stream: Stream, request: CommandRequest) -> int:
    """Run the command, and return its exit status as a shell would. This is the cluster's half."""
    argv = request.argv
    if argv[0] == "computeai":  # This installation is not on PATH.
        argv = [sys.executable, "-I", "-S", sys.argv[0], *argv[1:]]
    if request.terminal:
        command = _start_in_terminal(argv, request.folder, request.terminal)
    else:
        command = _start_with_pipes(argv, request.folder)
    forwarders = []
    for target, source in command.outputs.items():
        forwarders.append(threading.Thread(target=_forward_output, args=(stream, target, source), daemon=True))
        forwarders[-1].start()
    threading.Thread(target=_forward_input, args=(stream, command, bool(request.terminal)), daemon=True).start()
    status = command.process.wait()
    for thread in forwarders:
        thread.join(5)
    return status if status >= 0 else 128 - status


def describe_terminal() -> TerminalInfo:
    """Return the kind and the size of this process's terminal."""
    columns, lines = os.get_terminal_size(_STDIN)
    return TerminalInfo(os.environ.get("TERM", "xterm"), columns, lines)


def attach(stream: Stream, has_terminal: bool, reads_stdin: bool = True) -> int:
    """Join this process's standard streams to the command, and return its exit status. This is the laptop's half."""

    def send(message: bytes | TerminalInfo) -> None:
        with suppress(*_ENDINGS):
            stream.put(message)

    def send_input() -> None:
        with suppress(OSError):  # A stdin that cannot be read counts as ended.
            while reads_stdin and (data := os.read(_STDIN, 2**16)):
                send(data)
        send(b"")

    def send_size(*_: object) -> None:
        # This needs a thread, since the signal may come in the middle of a write.
        threading.Thread(target=send, args=(describe_terminal(),)).start()

    with stream, ExitStack() as undo:
        if has_terminal:
            undo.callback(termios.tcsetattr, _STDIN, termios.TCSADRAIN, termios.tcgetattr(_STDIN))
            tty.setraw(_STDIN, termios.TCSANOW)
            signal.signal(signal.SIGWINCH, send_size)
        threading.Thread(target=send_input, daemon=True).start()
        while True:
            message = stream.get(tuple[int, bytes] | FinalReply)
            if isinstance(message, FinalReply):
                return int(message.value)
            _write_all(*message)
