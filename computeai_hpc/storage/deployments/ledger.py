"""The tokens of every request, without its text. docs/files.md describes the files; new fields need defaults."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.deployments.records import Deployment
from computeai_hpc.storage.workspace.layout import Workspace

FLUSH_EVERY = 0.5


class LedgerEntry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Amounts are as they were at the time, so that a new price changes nothing past."""

    format: int
    number: int = 0  # within its file
    time: float
    deployment: str
    key: str
    holder: str
    project: str = ""
    model: str
    provider: str = ""
    upstream: str = ""  # the provider's model, or a deployment of ours
    tokens_in: int = 0
    tokens_out: int = 0
    cache_read: int = 0  # These two are parts of tokens_in.
    cache_write: int = 0
    cache_write_1h: int = 0  # This part of cache_write is kept for an hour, which costs more.
    estimated: bool = False  # the upstream gave no count
    outcome: Literal["cut off", "answered", "abandoned", "failed"] = "cut off"
    owed: float = 0
    cost: float = 0


_LINES = msgspec.json.Decoder(LedgerEntry)


def read(log: Path) -> Iterator[LedgerEntry]:
    """With the requests that are under way, or were when the server was killed."""
    unfinished = files.read_if_whole(log.with_suffix(".open"), list[LedgerEntry]) or []
    yield from {entry.number: entry for entry in (*unfinished, *files.read_lines(log, _LINES))}.values()


class TokenLedger:
    """One file for each run of a server, in the user's workspace and in the project's folder."""

    def __init__(self, workspace: Workspace, deployment: Deployment) -> None:
        self._name = f"{deployment.id}-{os.urandom(5).hex()}.jsonl"
        self._workspace = workspace
        self._shared = deployment.project_folder
        self._logs: dict[Path, list[LedgerEntry]] = {}  # each with what it still lacks
        self._open: dict[int, LedgerEntry] = {}
        self._ended: list[LedgerEntry] = []
        self._count = 0
        self._written = b"[]"
        self._flushing = asyncio.Lock()

    def begin(self, entry: LedgerEntry) -> None:
        self._count = entry.number = self._count + 1
        self._open[entry.number] = entry

    def end(self, entry: LedgerEntry) -> None:
        if self._open.pop(entry.number, None):
            self._ended.append(entry)

    def _make(self, top: Path, is_shared: bool) -> bool:
        with suppress(OSError):
            files.make_shared(top / "tokens", top)
            (log := top / "tokens" / self._name).touch()
            log.chmod(0o644 if is_shared else 0o600)
            self._logs[log] = []
            return True
        return False

    def _write(self, ended: list[LedgerEntry], unfinished: bytes) -> bool:
        if not self._logs:  # a node may see the durable folder read-only
            _ = self._make(self._workspace.durable, False) or self._make(self._workspace.root, False)
            _ = self._shared and self._make(Path(self._shared), True)
        for log, lacking in self._logs.items():
            lacking += ended
            with suppress(OSError), log.open("ab") as file:
                # A line that is written twice after a failure has the same number, and counts once.
                file.write(b"".join(b"\n" + msgspec.json.encode(entry) for entry in lacking))
                file.flush()
                os.fsync(file.fileno())  # NFS would hold it back
                lacking.clear()
                if unfinished != b"[]":
                    files.replace(log.with_suffix(".open"), msgspec.Raw(unfinished), shared=True)
                else:
                    log.with_suffix(".open").unlink(missing_ok=True)
        return bool(self._logs)

    async def flush(self) -> None:
        async with self._flushing:
            ended = self._ended
            self._ended = []
            unfinished = msgspec.json.encode(list(self._open.values()))
            if ended or unfinished != self._written or any(self._logs.values()):
                self._written = unfinished
                if not await asyncio.to_thread(self._write, ended, unfinished):
                    self._ended[:0] = ended

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_EVERY)
            await self.flush()
