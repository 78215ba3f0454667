"""Compare the frozen code of two jobs, straight from their archives."""

import difflib
import hashlib
import io
import tarfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common.units import format_size
from computeai_hpc.errors import printable
from computeai_hpc.jobs.results import redaction
from computeai_hpc.storage.snapshots.file_kinds import SOURCE_SUFFIXES

LARGEST_TEXT = 2**20
MOST_LINES = 5000
_MOST_SECONDS = 10  # Matching lines takes quadratic time at worst.
_CONTEXT = 3


class CodeChange(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    change: Literal["added", "removed", "changed"]
    diff: str | None = None
    remark: str | None = None  # This says what a diff cannot, or why there is none.


class _FrozenFile(NamedTuple):
    digest: str
    executable: bool
    link: str


class _OutOfTimeError(Exception):
    """The time for matching lines is used up."""


class _TimedMatcher(difflib.SequenceMatcher[str]):
    def __init__(self, old: list[str], new: list[str], deadline: float) -> None:
        super().__init__(None, old, new)
        self._deadline = deadline

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError
        return super().find_longest_match(alo, ahi, blo, bhi)


class _FrozenCopy:
    """An open archive, with the digest of each file."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._infos = {info.name: info for info in tar if not info.isdir()}
        self.members = {name: self._describe(info) for name, info in self._infos.items()}

    def _describe(self, info: tarfile.TarInfo) -> _FrozenFile:
        digest = hashlib.sha256()
        file = self._tar.extractfile(info) if info.isfile() else None
        while file and (data := file.read(LARGEST_TEXT)):
            digest.update(data)
        return _FrozenFile(digest.hexdigest(), info.isfile() and bool(info.mode & 0o100), info.linkname)

    def read(self, path: str) -> bytes:
        """Return a file's content, up to one byte over the limit. A missing file is empty."""
        file = self._tar.extractfile(self._infos[path]) if path in self._infos else None
        return file.read(LARGEST_TEXT + 1) if file else b""


def _format_range(start: int, stop: int) -> str:
    count = stop - start
    return f"{start + 1 if count else start},{count}"


def _split_lines(content: bytes) -> list[str]:
    return [line.decode(errors="backslashreplace") for line in io.BytesIO(content)]


def _format_lines(mark: str, lines: list[str], is_python: bool) -> Iterator[str]:
    for line in lines:
        yield mark + redaction.show_line(line.removesuffix("\n"), is_python)
        if not line.endswith("\n"):
            yield r"\ No newline at end of file"


def _list_hunks(old: list[str], new: list[str], is_python: bool, deadline: float) -> Iterator[str]:
    for group in _TimedMatcher(old, new, deadline).get_grouped_opcodes(_CONTEXT):
        yield f"@@ -{_format_range(group[0][1], group[-1][2])} +{_format_range(group[0][3], group[-1][4])} @@"
        for kind, old_start, old_stop, new_start, new_stop in group:
            if kind == "equal":
                yield from _format_lines(" ", old[old_start:old_stop], is_python)
            else:
                yield from _format_lines("-", old[old_start:old_stop], is_python)
                yield from _format_lines("+", new[new_start:new_stop], is_python)


def _show_path(path: str) -> str:
    return printable(path).replace("\n", r"\n")


class TextDiffs:
    """Makes the unified diffs of one comparison, which share a limit of lines and of time."""

    def __init__(self) -> None:
        self._lines_left = MOST_LINES
        self._deadline = time.monotonic() + _MOST_SECONDS

    def add_to(self, change: CodeChange, old: bytes, new: bytes) -> CodeChange:
        """Return the change with its diff, or with the reason why it has none."""
        obstacle = self._find_obstacle(change.path, old, new)
        if obstacle:
            return msgspec.structs.replace(change, remark=obstacle)
        lines = []
        try:
            for line in _list_hunks(_split_lines(old), _split_lines(new), change.path.endswith(".py"), self._deadline):
                lines.append(line)
                if len(lines) > self._lines_left:
                    return msgspec.structs.replace(change, remark=f"not shown: past the limit of {MOST_LINES:,} lines")
        except _OutOfTimeError:
            return msgspec.structs.replace(change, remark=f"not shown: past the limit of {_MOST_SECONDS} seconds")
        if not lines:
            return change
        self._lines_left -= len(lines)
        before = "/dev/null" if change.change == "added" else f"a/{change.path}"
        after = "/dev/null" if change.change == "removed" else f"b/{change.path}"
        return msgspec.structs.replace(change, diff="\n".join([f"--- {before}", f"+++ {after}", *lines, ""]))

    def _find_obstacle(self, path: str, old: bytes, new: bytes) -> str | None:
        if b"\0" in old or b"\0" in new:
            return "not text"
        if max(len(old), len(new)) > LARGEST_TEXT:
            return f"not shown: over {format_size(LARGEST_TEXT)}"
        if redaction.is_secret_file(path, old + new):
            return "not shown: may hold secrets"
        return None


def _describe_kind(member: _FrozenFile) -> str:
    return f"a link to {_show_path(member.link)}" if member.link else "a file"


def _compare_file(path: str, old: _FrozenCopy, new: _FrozenCopy, diffs: TextDiffs) -> CodeChange:
    before = old.members.get(path)
    after = new.members.get(path)
    present = [member for member in (before, after) if member]
    change = CodeChange(path=_show_path(path), change="changed")
    if len(present) == 1:
        change = msgspec.structs.replace(change, change="added" if after else "removed")
    if any(member.link for member in present):
        return msgspec.structs.replace(change, remark=", then ".join(map(_describe_kind, present)))
    if before and after and before.executable != after.executable:
        change = msgspec.structs.replace(
            change, remark="now executable" if after.executable else "no longer executable"
        )
    return diffs.add_to(change, old.read(path), new.read(path))


def compare_archives(first: Path, second: Path, diffs: TextDiffs) -> list[CodeChange]:
    """List the files that differ. Raises OSError or TarError if an archive is missing or damaged."""
    with ExitStack() as stack:
        old = _FrozenCopy(stack.enter_context(tarfile.open(first)))
        new = _FrozenCopy(stack.enter_context(tarfile.open(second)))
        paths = [path for path in old.members | new.members if old.members.get(path) != new.members.get(path)]
        # Programs come first, so that data does not use up the limits.
        paths.sort(key=lambda path: (not path.endswith(SOURCE_SUFFIXES), path))
        return [_compare_file(path, old, new, diffs) for path in paths]
