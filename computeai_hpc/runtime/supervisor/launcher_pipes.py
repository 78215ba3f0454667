"""The supervisor's end of the channel: start srun or the launchers themselves, give orders, and read reports."""

import os
import selectors
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress

import msgspec

from computeai_hpc.runtime.channel import Launch, Lines, Order, Report, Reports
from computeai_hpc.runtime.supervisor.batch_shell import Command


class LauncherPipes:
    def __init__(
        self,
        commands: list[Command],
        wake_up: int,
        on_report: Callable[[int, Report], None],
        on_failure: Callable[[int], None],
    ) -> None:
        """`wake_up` is a descriptor that ends a wait. `on_failure` gets the pid of a command that has failed."""
        self.said = ""  # This is what srun itself has printed.
        self._on_report = on_report
        self._on_failure = on_failure
        self._reports = Reports()
        self._selector = selectors.DefaultSelector()
        self._selector.register(wake_up, selectors.EVENT_READ)
        self._children = [self._spawn(*command) for command in commands]

    def _spawn(self, argv: list[str], environ: dict[str, str]) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        child = subprocess.Popen(argv, env=environ, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0)
        for stream in filter(None, (child.stdout, child.stderr)):
            self._selector.register(stream, selectors.EVENT_READ, (Lines(), child))
        return child

    @property
    def are_open(self) -> bool:
        return len(self._selector.get_map()) > 1

    def read(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if key.data:
                self._read(key)

    def _read(self, key: selectors.SelectorKey) -> None:
        lines, child = key.data
        data = os.read(key.fd, 1 << 16)
        for line in lines.feed(data):
            if not Reports.is_report(line):
                self.said = (self.said + line.decode(errors="replace") + "\n")[-4000:]
                with suppress(OSError):
                    os.write(2, line + b"\n")
            elif report := self._reports.feed(line):
                self._on_report(*report)
        if not data:
            self._selector.unregister(key.fileobj)
            if key.fileobj is child.stdout and child.wait():
                self._on_failure(child.pid)

    def tell(self, message: Launch | Order) -> None:
        for child in self._children:
            with suppress(OSError):
                if child.stdin:
                    child.stdin.write(msgspec.json.encode(message) + b"\n")
                    child.stdin.flush()

    def abandon(self) -> None:
        """Stop waiting for the launchers. srun kills those that it can still reach."""
        for child in self._children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
        for key in list(self._selector.get_map().values()):
            if key.data:
                self._selector.unregister(key.fileobj)

    def close(self) -> None:
        self._selector.close()
        for child in self._children:
            for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
                with suppress(OSError):
                    stream.close()
