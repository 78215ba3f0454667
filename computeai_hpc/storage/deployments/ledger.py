"""The tokens of every request, without its text. docs/files.md describes the files; new fields need defaults."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.storage.deployments.records import Deployment
from computeai_hpc.storage.workspace.layout import Workspace

FLUSH_EVERY = 0.5


class LedgerEntry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One request's tokens. Its amounts are as they were at the time, so a new price does not change the past."""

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


def read(path: Path) -> Iterator[LedgerEntry]:
    """Yield a ledger's entries, with the requests that are under way, or were when the server was killed."""
    unfinished = files.read_if_whole(path.with_suffix(".open"), list[LedgerEntry]) or []
    by_number = {entry.number: entry for entry in (*unfinished, *files.read_lines(path, _LINES))}
    yield from by_number.values()


def _append(path: Path, entries: list[LedgerEntry]) -> None:
    """Add entries to a ledger. An entry that is written twice after a failure has one number, and counts once."""
    with path.open("ab") as file:
        file.write(b"".join(b"\n" + msgspec.json.encode(entry) for entry in entries))
        file.flush()
        os.fsync(file.fileno())  # NFS would hold the lines back.


def _store_unfinished(path: Path, unfinished: bytes) -> None:
    if unfinished == b"[]":
        path.with_suffix(".open").unlink(missing_ok=True)
    else:
        files.replace(path.with_suffix(".open"), msgspec.Raw(unfinished), shared=True)


class TokenLedger:
    """Writes one file for each run of a server, in the user's workspace and in the project's folder."""

    def __init__(self, workspace: Workspace, deployment: Deployment) -> None:
        self._name = f"{deployment.id}-{os.urandom(5).hex()}.jsonl"
        self._workspace = workspace
        self._project_folder = deployment.project_folder
        self._backlogs: dict[Path, list[LedgerEntry]] = {}  # Each file has the entries that it still lacks.
        self._open: dict[int, LedgerEntry] = {}
        self._ended: list[LedgerEntry] = []
        self._count = 0
        self._last_unfinished = b"[]"
        self._flushing = asyncio.Lock()

    def begin(self, entry: LedgerEntry) -> None:
        """Give an entry its number, and record it as under way. Its owner goes on changing it until `end`."""
        self._count += 1
        entry.number = self._count
        self._open[entry.number] = entry

    def end(self, entry: LedgerEntry) -> None:
        """Record an entry as final, if it has been begun."""
        if self._open.pop(entry.number, None):
            self._ended.append(entry)

    def _warn_once(self, folder: Path, error: OSError) -> None:
        log.warning_once("tokens cannot be recorded in %s: %s", folder, error.strerror)

    def _create_file(self, top: Path, mode: int) -> bool:
        """Create the ledger under a folder, and return whether that has worked."""
        path = top / "tokens" / self._name
        try:
            files.make_shared(path.parent, top)
            path.touch()
            path.chmod(mode)
        except OSError as error:
            self._warn_once(path.parent, error)
            return False
        self._backlogs[path] = []
        return True

    def _create_files(self) -> None:
        if not self._create_file(self._workspace.durable, 0o600):  # A node may see the durable folder read-only.
            self._create_file(self._workspace.root, 0o600)
        if self._project_folder:
            self._create_file(Path(self._project_folder), 0o644)

    def _write(self, ended: list[LedgerEntry], unfinished: bytes) -> bool:
        """Write to every copy of the ledger. Return False if there is no copy to keep the entries for."""
        if not self._backlogs:
            self._create_files()
        for path, backlog in self._backlogs.items():
            backlog += ended
            try:
                _append(path, backlog)
                backlog.clear()
                _store_unfinished(path, unfinished)
            except OSError as error:
                self._warn_once(path.parent, error)
        return bool(self._backlogs)

    async def flush(self) -> None:
        """Write whatever has changed since the last flush."""
        async with self._flushing:
            ended = self._ended
            self._ended = []
            unfinished = msgspec.json.encode(list(self._open.values()))
            if not ended and unfinished == self._last_unfinished and not any(self._backlogs.values()):
                return
            self._last_unfinished = unfinished
            if not await asyncio.to_thread(self._write, ended, unfinished):
                self._ended = ended + self._ended

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_EVERY)
            await self.flush()
