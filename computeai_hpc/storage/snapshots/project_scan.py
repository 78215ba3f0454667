"""Sort a project's files into code to freeze, data to link, and earlier outputs to leave out."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from computeai_hpc.common.units import format_size, plural
from computeai_hpc.errors import InputError, printable
from computeai_hpc.storage.snapshots.git import PLACEHOLDERS

_CLUTTER = {
    ".git", ".computeai-origin", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache",
    ".ruff_cache", ".tox", ".DS_Store", "node_modules",
}  # fmt: skip
SOURCE = (".py", ".sh", ".so", ".c", ".cc", ".cpp", ".cu", ".jl", ".R", ".yaml", ".yml")
_PROGRAMS = SOURCE[:-2]
_DATA_FOLDER = r"(?i)(.*[-_])?(data|datasets?|pretrained)([-_].*)?"
_NUMBERED = r"([-_.]?\d[\d_.-]*)?"
_OUTPUT_WORD = r"(out|outputs?|runs|results|logs?|wandb|mlruns|multirun|work_dirs|tensorboard|saved_models)"
_OUTPUT_FOLDER = rf"(?i)({_OUTPUT_WORD}|(lightning|tb)_logs|(.*[-_.])?(checkpoints?|ckpts?)){_NUMBERED}|global_step\d+"
# A name such as exp1_out or server_logs is an output's only if there are saves in it, and held_out never is.
_MAYBE_OUTPUT_FOLDER = (
    rf"(?i)(?!(.*[-_.])?(held|hold|left|leave|drop|opt|roll)[-_.]out).*[-_.]{_OUTPUT_WORD}{_NUMBERED}"
)
_OUTPUT_FILE = (
    r"(?i)slurm-[\d_]+\.out|events\.out\.tfevents\..*"
    r"|(.*[-_.])?(ckpt|checkpoint|epoch|last|latest|best|snapshot)([-_.=\d].*)?\.(pt|pth|pth\.tar|ckpt|keras|h5)"
)
# Writing through a link would destroy the original, and scripts overwrite such files as often as they read them.
# A file such as 000123.pt is data.
_WEIGHTS = r"(?i).*\.(pth|pth\.tar|ckpt|keras|safetensors)|.*\D\.pt|.*(model|weights|net).*\.(pt|h5|hdf5|bin|pkl|npz)"
_SAVE = "(?i)" + "|".join(
    [
        _OUTPUT_FILE.removeprefix("(?i)"),
        _WEIGHTS.removeprefix("(?i)"),
        r".*(ckpt|checkpoint|epoch|step|iter|state|last|latest).*\.(pt|pkl|pickle|npz|msgpack|index|bin)",
        r"(checkpoint|ckpt|epoch|(global_)?step)[-_]?\d+",
    ]
)
BULK_FILES = 1000
MAX_FILES = 50_000


class ProjectFile(NamedTuple):
    path: str  # relative to the project
    kind: Literal["file", "folder", "link"]
    size: int = 0
    executable: bool = False
    target: str = ""


class ProjectScan:
    def __init__(
        self,
        project: Path,
        *,
        link: set[str],
        needed: set[str],
        named: set[str],
        skip: set[Path],
        is_tracked: Callable[[str], bool],
        link_over: int,
        max_size: int,
    ) -> None:
        """`needed` paths are copied whatever they are, and `named` ones are copied or linked, with all that they hold.

        `skip` holds folders such as the workspace.
        """
        self.project = project
        self.entries: list[ProjectFile] = []
        self.linked: list[str] = []
        self.guarded: list[str] = []
        self.environments: list[str] = []
        self.left_out: list[str] = []
        self.kept_by_git: set[str] = set()
        self.files = 0
        self.size = 0
        self._link = link
        self._needed = {str(folder) for path in needed for folder in (Path(path), *Path(path).parents)}
        self._named = named
        self._on_the_way = {str(folder) for path in named | link for folder in Path(path).parents}
        self._above_links = {str(folder) for path in link for folder in Path(path).parents}
        self._skip = set(map(str, skip))
        self._is_tracked = is_tracked
        self._link_over = link_over
        self._max_size = max_size
        self._visit(str(project), "", is_data=False)
        self._check_limits(slack=1)

    def _visit(self, folder: str, prefix: str, is_data: bool, is_output: bool = False) -> None:
        """Go through a folder. Of one that `is_output`, only what was asked for is taken."""
        with os.scandir(folder) as listing:
            items = sorted(listing, key=lambda item: item.name)
        for item in items:
            path = prefix + item.name
            if path in self._link:
                self._add_link(item, path)
            elif item.name in _CLUTTER or item.path in self._skip or (is_output and item.name in PLACEHOLDERS):
                continue
            elif is_output and path not in self._named and path not in self._on_the_way:
                self.left_out.append(path + "/" * item.is_dir())
            elif item.is_symlink():
                self._visit_symlink(item, path)
            elif not os.access(item.path, os.R_OK):
                self.left_out.append(path)
            elif item.is_dir():
                self._visit_folder(item, path, is_data or path in self._named, is_output)
            elif item.is_file():
                self._visit_file(item, path, is_data)
        # Going a little past the limits finds the largest folders, and still refuses a huge tree quickly.
        self._check_limits(slack=4)

    def _visit_symlink(self, item: os.DirEntry[str], path: str) -> None:
        target = Path(os.path.realpath(item.path))
        if target.is_relative_to(self.project):
            self.entries.append(ProjectFile(path, "link", target=os.path.relpath(target, Path(item.path).parent)))
        elif path not in self._on_the_way and self._is_output(item, path):
            self.left_out.append(path + "/" * item.is_dir())
        else:
            self._add_link(item, path)

    def _visit_folder(self, item: os.DirEntry[str], path: str, is_data: bool, is_in_output: bool) -> None:
        is_data = is_data or bool(re.fullmatch(_DATA_FOLDER, item.name))
        is_output = not is_data and (is_in_output or self._is_output(item, path))
        must_be_a_folder = path in self._needed or path in self._above_links or is_output
        if any(os.path.exists(f"{item.path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
            self._add_link(item, path)
            self.environments.append(path)
        elif is_output and path not in self._on_the_way and not _is_bare(item.path):
            self.left_out.append(path + "/")
        elif not must_be_a_folder and self._is_bulk(item.path, is_data):
            self._add_link(item, path)
            self.guarded.append(path)
        else:
            self.entries.append(ProjectFile(path, "folder"))
            self._visit(item.path, path + "/", is_data, is_output)

    def _visit_file(self, item: os.DirEntry[str], path: str, is_data: bool) -> None:
        status = item.stat()
        is_large = status.st_size > self._link_over and not item.name.endswith(SOURCE)
        is_weights = not is_data and re.fullmatch(_WEIGHTS, item.name)
        has_no_room = self.size + status.st_size > self._max_size / 2
        is_wanted = is_data or path in self._named
        if not is_wanted and (self._is_output(item, path) or (is_weights and has_no_room)):
            self.left_out.append(path)
        elif is_large and (has_no_room or not is_weights) and path not in self._needed:
            self._add_link(item, path)
            self.guarded.append(path)
        else:
            self.entries.append(ProjectFile(path, "file", status.st_size, bool(status.st_mode & 0o100)))
            self.files += 1
            self.size += status.st_size

    def _add_link(self, item: os.DirEntry[str], path: str) -> None:
        self.entries.append(ProjectFile(path, "link", target=os.path.realpath(item.path)))
        self.linked.append(path + "/" * item.is_dir())

    def _is_output(self, item: os.DirEntry[str], path: str) -> bool:
        if not item.is_dir():
            looks_so = bool(re.fullmatch(_OUTPUT_FILE, item.name))
        elif re.fullmatch(_OUTPUT_FOLDER, item.name):
            looks_so = not _holds_programs(item.path)
        else:
            may_be = re.fullmatch(_MAYBE_OUTPUT_FOLDER, item.name) and not _holds_programs(item.path)
            looks_so = bool(may_be) and holds_saves(item.path)
        if looks_so and self._is_tracked(path):
            self.kept_by_git.add(printable(path))
            return False
        return looks_so and path not in self._needed and path not in self._named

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
    with suppress(PermissionError), os.scandir(folder) as listing:
        return any(item.name.endswith(".py") for item in listing)
    return False


def _is_bare(folder: str) -> bool:
    """Say whether a folder is only there to be written to, with at most a file that keeps it in git."""
    with suppress(PermissionError), os.scandir(folder) as listing:
        return all(item.name in PLACEHOLDERS for item in listing)
    return False


def holds_saves(folder: str) -> bool:
    """Say whether the first files of a folder show that a training has written there."""
    names = (name for _, subfolders, files in os.walk(folder) for name in (*subfolders, *files))
    return any(re.fullmatch(_SAVE, name) for name in islice(names, BULK_FILES))
