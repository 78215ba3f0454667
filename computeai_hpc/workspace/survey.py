"""Sort a project's files into code to freeze, data to link, and earlier outputs to leave out."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from computeai_hpc.errors import InputError, printable
from computeai_hpc.spec.units import format_size, plural

_CLUTTER = {
    ".git", ".computeai-origin", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache",
    ".ruff_cache", ".tox", ".DS_Store", "node_modules",
}  # fmt: skip
SOURCE = (".py", ".sh", ".so", ".c", ".cc", ".cpp", ".cu", ".jl", ".R", ".yaml", ".yml")
_PROGRAMS = SOURCE[:-2]
_DATA_FOLDER = r"(?i)(.*[-_])?(data|datasets?|pretrained)([-_].*)?"
_OUTPUT_FOLDER = (
    r"(?i)(.*[-_.])?(out|outputs?|runs|results|checkpoints?|ckpts?|logs?|wandb|mlruns|multirun|work_dirs"
    r"|tensorboard|saved_models)([-_.]?\d[\d_.-]*)?|global_step\d+"
)
_OUTPUT_FILE = (
    r"(?i)slurm-[\d_]+\.out|events\.out\.tfevents\..*"
    r"|(.*[-_.])?(ckpt|checkpoint|epoch|last|latest|best|snapshot)([-_.=\d].*)?\.(pt|pth|pth\.tar|ckpt|keras|h5)"
)
# Writing through a link would destroy the original, and scripts overwrite such files as often as they read them.
# A file such as 000123.pt is data.
_WEIGHTS = r"(?i).*\.(pth|pth\.tar|ckpt|keras|safetensors)|.*\D\.pt|.*(model|weights|net).*\.(pt|h5|hdf5|bin|pkl|npz)"
BULK_FILES = 1000
MAX_FILES = 50_000


class Entry(NamedTuple):
    path: str  # relative to the project
    kind: Literal["file", "folder", "link"]
    size: int = 0
    executable: bool = False
    target: str = ""


class Survey:
    def __init__(
        self,
        project: Path,
        *,
        link: set[str],
        needed: set[str],
        skip: set[Path],
        is_tracked: Callable[[str], bool],
        link_over: int,
        max_size: int,
    ) -> None:
        """`needed` paths are frozen whatever their names; `skip` holds folders such as the workspace."""
        self.project = project
        self.entries: list[Entry] = []
        self.linked: list[str] = []
        self.left_out: list[str] = []
        self.kept_by_git: set[str] = set()
        self.files = 0
        self.size = 0
        self._link = link
        self._needed = {str(folder) for path in needed | link for folder in (Path(path), *Path(path).parents)}
        self._skip = set(map(str, skip))
        self._is_tracked = is_tracked
        self._link_over = link_over
        self._max_size = max_size
        self._visit(str(project), "", is_data=False)
        self._check_limits(slack=1)

    def _visit(self, folder: str, prefix: str, is_data: bool) -> None:
        with os.scandir(folder) as listing:
            items = sorted(listing, key=lambda item: item.name)
        for item in items:
            path = prefix + item.name
            if path in self._link:
                self._add_link(item, path)
            elif item.name in _CLUTTER or item.path in self._skip:
                continue
            elif item.is_symlink():
                self._visit_symlink(item, path)
            elif not os.access(item.path, os.R_OK):
                self.left_out.append(path)
            elif item.is_dir():
                self._visit_folder(item, path, is_data)
            elif item.is_file():
                self._visit_file(item, path, is_data)
        # Going a little past the limits finds the largest folders, and still refuses a huge tree quickly.
        self._check_limits(slack=4)

    def _visit_symlink(self, item: os.DirEntry[str], path: str) -> None:
        target = Path(os.path.realpath(item.path))
        if target.is_relative_to(self.project):
            self.entries.append(Entry(path, "link", target=os.path.relpath(target, Path(item.path).parent)))
        elif self._is_output(path, _OUTPUT_FOLDER if item.is_dir() else _OUTPUT_FILE):
            self.left_out.append(path + "/" * item.is_dir())
        else:
            self._add_link(item, path)

    def _visit_folder(self, item: os.DirEntry[str], path: str, is_data: bool) -> None:
        is_data = is_data or bool(re.fullmatch(_DATA_FOLDER, item.name))
        if any(os.path.exists(f"{item.path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
            return self._add_link(item, path)
        if not is_data and self._is_output(path, _OUTPUT_FOLDER) and not _holds_programs(item.path):
            return self.left_out.append(path + "/")
        if path not in self._needed and self._is_bulk(item.path, is_data):
            return self._add_link(item, path)
        self.entries.append(Entry(path, "folder"))
        return self._visit(item.path, path + "/", is_data)

    def _visit_file(self, item: os.DirEntry[str], path: str, is_data: bool) -> None:
        status = item.stat()
        large = status.st_size > self._link_over and not item.name.endswith(SOURCE)
        weights = not is_data and re.fullmatch(_WEIGHTS, item.name)
        no_room = self.size + status.st_size > self._max_size / 2
        if not is_data and (self._is_output(path, _OUTPUT_FILE) or (weights and no_room)):
            self.left_out.append(path)
        elif large and not weights and path not in self._needed:
            self._add_link(item, path)
        else:
            self.entries.append(Entry(path, "file", status.st_size, bool(status.st_mode & 0o100)))
            self.files += 1
            self.size += status.st_size

    def _add_link(self, item: os.DirEntry[str], path: str) -> None:
        self.entries.append(Entry(path, "link", target=os.path.realpath(item.path)))
        self.linked.append(path + "/" * item.is_dir())

    def _is_output(self, path: str, pattern: str) -> bool:
        named_so = re.fullmatch(pattern, path.rpartition("/")[2])
        if named_so and self._is_tracked(path):
            self.kept_by_git.add(printable(path))
            return False
        return bool(named_so) and path not in self._needed

    def _is_bulk(self, folder: str, is_data: bool) -> bool:
        """Whether it is a mass of files with no code or checkpoints among them. Stops as soon as it can tell."""
        pending, count, size = deque([folder]), 0, 0
        while pending:
            try:
                listing = os.scandir(pending.popleft())
            except PermissionError:
                continue
            with listing:
                for item in listing:
                    if item.name.endswith(_PROGRAMS if is_data else SOURCE):
                        return False
                    if item.is_dir(follow_symlinks=False):
                        if not is_data and re.fullmatch(_OUTPUT_FOLDER, item.name):
                            return False
                        pending.append(item.path)
                    elif not is_data and any(re.fullmatch(names, item.name) for names in (_OUTPUT_FILE, _WEIGHTS)):
                        return False
                    elif count <= BULK_FILES:
                        bytes_ = item.stat(follow_symlinks=False).st_size
                        # Elsewhere, large files are linked one by one, so that new files stay in the job.
                        size += bytes_ if is_data or bytes_ <= self._link_over else 0
                    count += 1
                    if count > 10 * BULK_FILES:
                        return True
            if count > BULK_FILES or size > self._link_over:
                return True
        return False

    def _check_limits(self, slack: int) -> None:
        if self.size <= slack * self._max_size and self.files <= MAX_FILES:
            return
        sizes, counts = Counter[str](), Counter[str]()
        for entry in self.entries:
            top = "".join(entry.path.partition("/")[:2])
            sizes[top] += entry.size
            counts[top] += entry.kind == "file"
        largest = [top for top, _ in (counts if self.files > MAX_FILES else sizes).most_common(5)]
        rows = [f"{format_size(sizes[top]):>9}  {top} ({plural(counts[top], 'file')})" for top in largest]
        raise InputError(
            f"{self.project} is too large to freeze: the limit is {format_size(self._max_size)} "
            f"and {plural(MAX_FILES, 'file')}",
            "\n".join(["The largest parts:", *rows]),
            f"--link {self.project / largest[0]}, or --in-place to run without a copy",
        )


def _holds_programs(folder: str) -> bool:
    """A package may well be called `checkpoint` or `logs`."""
    with os.scandir(folder) as listing:
        return any(item.name.endswith(".py") for item in listing)
