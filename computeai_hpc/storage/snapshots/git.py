"""What git knows about a project."""

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

import msgspec

from computeai_hpc.common import files, log

ORIGIN = ".computeai-origin"
PLACEHOLDERS = (".gitkeep", ".gitignore", ".keep")  # Such a file only keeps an empty folder in git.


class Origin(msgspec.Struct, frozen=True):
    """What stands in for .git in the cluster's copy of a laptop's project."""

    machine: str
    project: str
    commit: str | None
    diff: bytes
    tracked: set[str]  # Only the tracked paths that look like outputs or weights are listed.


def find_root(folder: Path) -> Path | None:
    """Return the top of the repository that holds a folder, or of the copy that a laptop has sent."""
    for candidate in (folder, *folder.parents):
        if (candidate / ".git").exists() or (candidate / ORIGIN).exists():
            return candidate
    return None


class Repository:
    """A project's repository. The answers are empty where there is no repository, no commit or no git."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._origin = files.read_if_whole(root / ORIGIN, Origin)
        self._git = shutil.which("git") if (root / ".git").exists() else None

    def _run_git(self, *arguments: str) -> bytes:
        if self._git is None:
            return b""
        command = [self._git, "--no-optional-locks", "-C", str(self._root), *arguments]
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
        if result.returncode != 0:
            log.debug("git %s failed: %s", arguments[0], result.stderr.decode(errors="replace").strip())
            return b""
        return result.stdout

    def commit(self) -> str | None:
        """Return the hash of the commit that is checked out."""
        if self._origin:
            return self._origin.commit
        return self._run_git("rev-parse", "--verify", "HEAD").decode().strip() or None

    def diff(self) -> bytes:
        """Return the changes to tracked files since that commit, as a patch."""
        if self._origin:
            return self._origin.diff
        return self._run_git("diff-index", "--patch", "--no-ext-diff", "HEAD", "--")

    @cached_property
    def _tracked(self) -> set[str]:
        paths = os.fsdecode(self._run_git("ls-files", "-z")).split("\0")
        # A placeholder that only keeps an output folder in git does not make that folder code.
        tracked_files = {path for path in paths if not path.endswith(PLACEHOLDERS)}
        folders = {path.rpartition("/")[0] for path in tracked_files}
        higher_folders = {str(parent) for folder in folders for parent in Path(folder).parents}
        return tracked_files | folders | higher_folders

    def is_tracked(self, path: str) -> bool:
        """Return whether git tracks this file, or a file in this folder."""
        if self._origin:
            return path in self._origin.tracked
        return path in self._tracked
