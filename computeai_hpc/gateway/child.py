"""A backend that is a process of ours, whose output goes to the job's log."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from computeai_hpc.gateway.gate import Backend


class Child(Backend):
    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(tempfile.mkdtemp(prefix="computeai-", dir="/tmp"))  # a socket's path must be short
        self._said = deque[str](maxlen=400)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _run(
        self, argv: list[str], environ: Mapping[str, str], cwd: Path | str | None = None, fds: Sequence[int] = ()
    ) -> None:
        self._process = subprocess.Popen(
            argv, env=environ, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            process_group=0, pass_fds=fds,
        )  # fmt: skip
        self._reader = threading.Thread(target=self._pass_on_output, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def _pass_on_output(self, stream: IO[bytes]) -> None:
        for raw in stream:
            self._hear(raw.decode(errors="replace").rstrip())
            sys.stdout.buffer.write(raw)
            sys.stdout.buffer.flush()

    def _hear(self, line: str) -> None:
        self._said.append(line)

    def _last_lines(self) -> list[str]:
        """Of one that has ended."""
        self._reader.join(2)
        return list(self._said)

    async def _clear_up(self) -> None:
        """Once it has been killed."""
        if self._process:
            await asyncio.to_thread(self._process.wait)
        shutil.rmtree(self._folder, ignore_errors=True)
