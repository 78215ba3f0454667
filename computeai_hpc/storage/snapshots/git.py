"""What git knows about a project."""

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import msgspec

from computeai_hpc.common import files

ORIGIN = ".computeai-origin"
PLACEHOLDERS = (".gitkeep", ".gitignore", ".keep")


class Origin(msgspec.Struct, frozen=True):
    """Stands in for .git in the cluster's copy of a laptop's project."""

    machine: str
    project: str
    commit: str | None
    diff: bytes
    tracked: set[str]  # of those that were sent, and are named as outputs are


def find_root(folder: Path) -> Path | None:
    marked = (
        parent for parent in (folder, *folder.parents) if any((parent / name).exists() for name in (".git", ORIGIN))
    )
    return next(marked, None)


class Repository:
    """Answers are empty where there is no repository, no commit or no git: the snapshot needs none."""

    def __init__(self, root: Path) -> None:
        self._root, self._origin = root, files.read_if_whole(root / ORIGIN, Origin)
        self._git = shutil.which("git") if (root / ".git").exists() else None

    def _ask(self, *arguments: str) -> bytes:
        if self._git is None:
            return b""
        command = [self._git, "--no-optional-locks", "-C", str(self._root), *arguments]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        return result.stdout if result.returncode == 0 else b""

    def commit(self) -> str | None:
        if self._origin:
            return self._origin.commit
        return self._ask("rev-parse", "--verify", "HEAD").decode().strip() or None

    def diff(self) -> bytes:
        return self._origin.diff if self._origin else self._ask("diff-index", "--patch", "--no-ext-diff", "HEAD", "--")

    @cached_property
    def _tracked(self) -> set[str]:
        paths = os.fsdecode(self._ask("ls-files", "-z")).split("\0")
        # A placeholder that only keeps an output folder in git does not make it code.
        kept = [path for path in paths if not path.endswith(PLACEHOLDERS)]
        folders = {path.rpartition("/")[0] for path in kept}
        return {*kept, *folders, *(str(parent) for folder in folders for parent in Path(folder).parents)}

    def is_tracked(self, path: str) -> bool:
        return path in self._origin.tracked if self._origin else path in self._tracked
