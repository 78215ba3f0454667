"""The supervisor's end of the channel: start srun or the launchers themselves, give orders, and read reports."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from computeai_hpc.cluster.schedulers.slurm.commands import log_command
from computeai_hpc.common import log
from computeai_hpc.runtime.channel import Launch, LineSplitter, Order, Report, ReportDecoder
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand

_KEPT_OUTPUT = 4000  # So many characters of srun's own output are kept.


class LauncherPipes:
    """The processes that run an attempt's launchers, and the pipes to and from them."""

    def __init__(
        self,
        commands: list[LauncherCommand],
        wake_up: int,
        on_report: Callable[[int, Report], None],
        on_failure: Callable[[int], None],
    ) -> None:
        """Start the commands.

        `wake_up` is a descriptor that ends a wait. `on_failure` gets the pid of a command that has failed.
        """
        self.other_output = ""  # This is the end of all that was no report, such as srun's own messages.
        self._on_report = on_report
        self._on_failure = on_failure
        self._reports = ReportDecoder()
        self._selector = selectors.DefaultSelector()
        self._selector.register(wake_up, selectors.EVENT_READ)
        self._started = time.monotonic()
        self._children = [self._spawn(command) for command in commands]

    def _spawn(self, command: LauncherCommand) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            command.argv, env=command.environ, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0
        )
        for stream in filter(None, (child.stdout, child.stderr)):
            self._selector.register(stream, selectors.EVENT_READ, (LineSplitter(), child))
        return child

    @property
    def are_open(self) -> bool:
        # The descriptor that ends a wait is always registered.
        return len(self._selector.get_map()) > 1

    def read(self, timeout: float) -> None:
        """Wait for output for at most so many seconds, and pass on the reports in it."""
        for key, _ in self._selector.select(timeout):
            if key.data:
                self._read_stream(key)

    def _read_stream(self, key: selectors.SelectorKey) -> None:
        lines, child = key.data
        data = os.read(key.fd, 1 << 16)
        for line in lines.feed(data):
            self._take_line(line)
        if data:
            return
        self._selector.unregister(key.fileobj)
        if key.fileobj is not child.stdout:
            return
        status = child.wait()
        log_command(child.args, self._started, f"status {status}")
        if status:
            self._on_failure(child.pid)

    def _take_line(self, line: bytes) -> None:
        if ReportDecoder.is_report(line):
            decoded = self._reports.feed(line)
            if decoded:
                self._on_report(*decoded)
            return
        self.other_output = (self.other_output + line.decode(errors="replace") + "\n")[-_KEPT_OUTPUT:]
        with log.on_error("A line of srun's output could not be copied to the scheduler's log.", OSError):
            os.write(2, line + b"\n")

    def send(self, message: Launch | Order) -> None:
        """Send a message to every launcher."""
        line = msgspec.json.encode(message) + b"\n"
        for child in self._children:
            # The pipe is broken if the command has exited.
            with log.on_error("An order could not be sent to the launchers.", OSError), suppress(BrokenPipeError):
                if child.stdin:
                    child.stdin.write(line)
                    child.stdin.flush()

    def abandon(self) -> None:
        """Stop waiting for the launchers. srun kills those that it can still reach."""
        for child in self._children:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM)
        for key in list(self._selector.get_map().values()):
            if key.data:
                self._selector.unregister(key.fileobj)
        log.debug("The supervisor no longer waits for the launchers.")

    def close(self) -> None:
        self._selector.close()
        for child in self._children:
            for stream in filter(None, (child.stdin, child.stdout, child.stderr)):
                with suppress(OSError):  # Closing flushes an order that a broken pipe has refused.
                    stream.close()
