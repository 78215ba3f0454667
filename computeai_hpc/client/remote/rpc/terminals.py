"""A command on the login node, with the laptop's terminal or its standard streams."""

import os
import signal
import subprocess
import sys
import termios
import threading
import tty
from contextlib import ExitStack, suppress

from computeai_hpc.client.remote.rpc.streams import EndedError, Stream
from computeai_hpc.errors import ComputeAIError

_ENDINGS = (OSError, EndedError, ComputeAIError)
Size = tuple[int, int]


def _resize(fd: int, size: Size) -> None:
    termios.tcsetwinsize(fd, (size[1], size[0]))


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def host(stream: Stream, argv: list[str], folder: str | None, terminal: tuple[str, Size] | None) -> int:
    """The cluster's half. `computeai` stands for this installation."""
    argv = [sys.executable, "-I", "-S", sys.argv[0], *argv[1:]] if argv[0] == "computeai" else argv
    if terminal:
        ours, theirs = os.openpty()
        _resize(ours, terminal[1])
        environ, keyboard, screens = os.environ | {"TERM": terminal[0]}, ours, {1: ours}
        process = subprocess.Popen(
            ["setsid", "--ctty", *argv], cwd=folder, env=environ, stdin=theirs, stdout=theirs, stderr=theirs
        )
        os.close(theirs)
    else:
        (stdin, keyboard), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
        process, screens = (
            subprocess.Popen(argv, cwd=folder, stdin=stdin, stdout=stdout, stderr=stderr),
            {1: out, 2: err},
        )
        for fd in (stdin, stdout, stderr):
            os.close(fd)

    def show(number: int, fd: int) -> None:
        with suppress(*_ENDINGS):
            while data := os.read(fd, 2**16):
                stream.put((number, data))

    def listen() -> None:
        with suppress(*_ENDINGS):
            while typed := stream.get():
                _write_all(keyboard, typed) if isinstance(typed, bytes) else _resize(keyboard, typed)
        if not terminal:
            os.close(keyboard)
        with suppress(*_ENDINGS):
            while True:
                stream.get()
        process.terminate()  # the laptop has gone

    showing = [threading.Thread(target=show, args=pair, daemon=True) for pair in screens.items()]
    for thread in (*showing, threading.Thread(target=listen, daemon=True)):
        thread.start()
    status = process.wait()
    for thread in showing:
        thread.join(5)
    return status if status >= 0 else 128 - status


def own_terminal() -> tuple[str, Size]:
    columns, lines = os.get_terminal_size(0)
    return os.environ.get("TERM", "xterm"), (columns, lines)


def attend(stream: Stream, has_terminal: bool, reads_stdin: bool = True) -> int:
    """The laptop's half."""

    def send(value: object) -> None:
        with suppress(*_ENDINGS):
            stream.put(value)

    def listen() -> None:
        with suppress(OSError):
            while reads_stdin and (data := os.read(0, 2**16)):
                send(data)
        send(b"")

    with stream, ExitStack() as undo:
        if has_terminal:
            undo.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
            # In a thread, since the signal may come in the middle of a write.
            signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=send, args=(own_terminal()[1],)).start())
        threading.Thread(target=listen, daemon=True).start()
        while not isinstance(shown := stream.get(), int):
            _write_all(*shown)
        return shown
