"""A backend that is made of processes of ours, whose output goes to the job's log."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from computeai_hpc.errors import printable
from computeai_hpc.serving.gateway.backend import Backend

_AN_ERROR = re.compile(r"\w(Error|Exception): |\berror: ")
# An engine with several processes ends by reporting that one of them has failed.
_AN_ECHO = re.compile(r"(?i)see root cause|initialization failed|KeyboardInterrupt|CancelledError")


class ChildProcess:
    """A process in a group of its own, whose last lines are kept."""

    def __init__(
        self, argv: list[str], environ: Mapping[str, str], cwd: Path | str | None = None, fds: Sequence[int] = ()
    ) -> None:
        self._lines = deque[str](maxlen=400)
        self._process = subprocess.Popen(
            argv,
            env=environ,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
            pass_fds=fds,
        )
        self._reader = threading.Thread(target=self._pass_on_output, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        """Return its exit status, or None while it runs."""
        return self._process.poll()

    def _pass_on_output(self, stream: IO[bytes]) -> None:
        for raw in stream:
            self._lines.append(raw.decode(errors="replace").rstrip())
            sys.stdout.buffer.write(raw)
            sys.stdout.buffer.flush()

    def last_lines(self) -> list[str]:
        """Return the end of its output, once it has ended."""
        self._reader.join(2)
        return list(self._lines)

    def describe_exit(self, name: str) -> str:
        """Return how the process ended, with the line that most likely says why at the top."""
        lines = [line[-300:] for line in self.last_lines() if line.strip()]
        ending = f"{name} ended with status {self.status}"
        if not lines:
            return printable(f"{ending}.")
        errors = [line for line in lines if _AN_ERROR.search(line) and not _AN_ECHO.search(line)]
        cause = (errors or lines)[-1].strip()
        context = lines[-5:] if len(lines) > 1 else []
        return printable("\n".join([f"{ending}: {cause}", *context]))

    async def stop(self, grace_seconds: float = 0) -> None:
        """Kill the process and its group. With `grace_seconds`, they first get SIGTERM and that long to end."""
        with suppress(ProcessLookupError, PermissionError):
            if grace_seconds:
                os.killpg(self._process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._process.wait, grace_seconds)
            os.killpg(self._process.pid, signal.SIGKILL)
        await asyncio.to_thread(self._process.wait)


class ProcessBackend(Backend):
    """A backend with a process, and a private folder for its sockets."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(tempfile.mkdtemp(prefix="computeai-", dir="/tmp"))  # A socket's path must be short.
        self._process: ChildProcess | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.status is None

    async def stop(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
