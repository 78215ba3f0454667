"""Sort a project's files into code to freeze, data to link, and earlier outputs to leave out."""

import os
import stat
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from computeai_hpc.common.units import format_size, plural
from computeai_hpc.errors import InputError, printable
from computeai_hpc.storage.snapshots import file_kinds
from computeai_hpc.storage.snapshots.git import PLACEHOLDERS

_BULK_FILES = 1000  # A folder with more files than this is linked, unless it has code or weights.
_MOST_FILES = 50_000


class ProjectFile(NamedTuple):
    path: str  # It is relative to the project.
    kind: Literal["file", "folder", "link"]
    size: int = 0
    executable: bool = False
    target: str = ""


class ProjectScan:
    """Walks a project when it is made, and then holds what the job is to get."""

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
        """Scan the project. Raises InputError if the copy would be larger than `max_size`.

        `link` paths are linked, and `needed` paths are copied, whatever they are. `named` paths, which the command
        mentions, are copied or linked with all that they hold. `skip` has folders such as the workspace. Data that is
        larger than `link_over` is linked.
        """
        self.project = project
        self.entries: list[ProjectFile] = []
        self.linked: list[str] = []
        self.guarded: list[str] = []  # The user did not ask for these links, so a write must not go through them.
        self.environments: list[str] = []
        self.left_out: list[str] = []
        self.kept_by_git: set[str] = set()  # These might have been left out, but for being tracked.
        self.files = 0
        self.size = 0
        self._link = link
        self._needed = {str(Path(path)) for path in needed} | _list_parents(needed)
        self._named = named
        self._above_links = _list_parents(link)
        self._above_wanted = _list_parents(named | link)
        self._skip = set(map(str, skip))
        self._is_tracked = is_tracked
        self._link_over = link_over
        self._max_size = max_size
        self._visit_contents(str(project), "", is_data=False, is_output=False)
        self._check_limits(slack=1)

    def _visit_contents(self, folder: str, prefix: str, is_data: bool, is_output: bool) -> None:
        """Go through a folder. Of a folder of outputs, only what was asked for is taken."""
        with os.scandir(folder) as listing:
            items = sorted(listing, key=lambda item: item.name)
        if not is_data and self._is_copy_of_outputs(prefix.removesuffix("/"), items):
            is_output = True
        for item in items:
            path = prefix + item.name
            if path in self._link:
                self._add_link(item, path)
            elif self._is_skipped_silently(item, is_output):
                continue
            elif is_output and path not in self._named and path not in self._above_wanted:
                self.left_out.append(_mark_folder(item, path))
            else:
                self._visit(item, path, is_data, is_output)
        # Going a little past the limits finds the largest folders, and still refuses a huge tree quickly.
        self._check_limits(slack=4)

    def _is_copy_of_outputs(self, path: str, items: list[os.DirEntry[str]]) -> bool:
        """Return whether `get` has made a folder, which the user has not since made a part of the project."""
        names = [item.name for item in items]
        if file_kinds.GET_MARK not in names or not path or path in self._needed:
            return False
        from computeai_hpc.storage.snapshots import copied_outputs

        return copied_outputs.holds_only_copies(self.project / path) and not self._is_kept_by_git(path)

    def _is_skipped_silently(self, item: os.DirEntry[str], is_in_output: bool) -> bool:
        if item.name in file_kinds.CLUTTER or item.path in self._skip:
            return True
        return is_in_output and item.name in PLACEHOLDERS

    def _visit(self, item: os.DirEntry[str], path: str, is_in_data: bool, is_in_output: bool) -> None:
        is_data = is_in_data or path in self._named
        if item.is_symlink():
            self._visit_symlink(item, path)
        elif not os.access(item.path, os.R_OK):
            self.left_out.append(path)
        elif item.is_dir():
            is_data = is_data or file_kinds.names_data_folder(item.name)
            is_output = not is_data and (is_in_output or self._is_output(item, path))
            self._visit_folder(item, path, is_data, is_output)
        elif item.is_file():
            self._visit_file(item, path, is_in_data)

    def _visit_symlink(self, item: os.DirEntry[str], path: str) -> None:
        target = Path(os.path.realpath(item.path))
        if target.is_relative_to(self.project):
            self.entries.append(ProjectFile(path, "link", target=os.path.relpath(target, Path(item.path).parent)))
        elif path not in self._above_wanted and self._is_output(item, path):
            self.left_out.append(_mark_folder(item, path))
        else:
            self._add_link(item, path)

    def _visit_folder(self, item: os.DirEntry[str], path: str, is_data: bool, is_output: bool) -> None:
        may_be_linked = not (is_output or path in self._needed or path in self._above_links)
        if is_environment(item.path):
            self._add_link(item, path)
            self.environments.append(path)
        elif is_output and path not in self._above_wanted and not _is_bare(item.path):
            self.left_out.append(f"{path}/")
        elif may_be_linked and self._is_bulk(item.path, is_data):
            self._add_guarded_link(item, path)
        else:
            self.entries.append(ProjectFile(path, "folder"))
            self._visit_contents(item.path, f"{path}/", is_data, is_output)

    def _visit_file(self, item: os.DirEntry[str], path: str, is_in_data: bool) -> None:
        is_wanted = is_in_data or path in self._named
        if not is_wanted and self._is_output(item, path):
            self.left_out.append(path)
        elif not is_in_data and file_kinds.names_weights(item.name):
            self._visit_weights(item, path)
        elif item.stat().st_size > self._link_over and not item.name.endswith(file_kinds.SOURCE_SUFFIXES):
            self._link_unless_needed(item, path)
        else:
            self._add_file(item, path)

    def _visit_weights(self, item: os.DirEntry[str], path: str) -> None:
        """Copy weights while there is room, because scripts overwrite such files as often as they read them."""
        size = item.stat().st_size
        is_named = path in self._named
        is_tracked = not is_named and self._is_kept_by_git(path)
        has_room = self.size + size <= self._max_size / 2
        if has_room or (is_named and size <= self._link_over):
            self._add_file(item, path)
        elif is_named or is_tracked:
            self._link_unless_needed(item, path)
        else:
            self.left_out.append(path)

    def _link_unless_needed(self, item: os.DirEntry[str], path: str) -> None:
        if path in self._needed:
            self._add_file(item, path)
        else:
            self._add_guarded_link(item, path)

    def _add_file(self, item: os.DirEntry[str], path: str) -> None:
        status = item.stat()
        self.entries.append(ProjectFile(path, "file", status.st_size, bool(status.st_mode & stat.S_IXUSR)))
        self.files += 1
        self.size += status.st_size

    def _add_link(self, item: os.DirEntry[str], path: str) -> None:
        self.entries.append(ProjectFile(path, "link", target=os.path.realpath(item.path)))
        self.linked.append(_mark_folder(item, path))

    def _add_guarded_link(self, item: os.DirEntry[str], path: str) -> None:
        self._add_link(item, path)
        self.guarded.append(path)

    def _is_output(self, item: os.DirEntry[str], path: str) -> bool:
        """Return whether a path is an earlier output that the job does not need."""
        if not _looks_like_output(item) or self._is_kept_by_git(path):
            return False
        return path not in self._needed and path not in self._named

    def _is_kept_by_git(self, path: str) -> bool:
        """Ask git about a path that may be left out. A laptop sends the answers along, since it sends no .git."""
        is_tracked = self._is_tracked(path)
        if is_tracked:
            self.kept_by_git.add(printable(path))
        return is_tracked

    def _is_bulk(self, folder: str, is_data: bool) -> bool:
        """Return whether a folder is a mass of files with no code or checkpoints, stopping as soon as that is clear."""
        count = 0
        size = 0
        for items in _walk_breadth_first(folder):
            for item in items:
                if _forbids_link(item, is_data):
                    return False
                if count <= _BULK_FILES:
                    size += self._measure_bulk(item, is_data)
                count += 1
                if count > 10 * _BULK_FILES:
                    return True
            if count > _BULK_FILES or size > self._link_over:
                return True
        return False

    def _measure_bulk(self, item: os.DirEntry[str], is_data: bool) -> int:
        """Return how many bytes an entry adds to the case for linking its whole folder."""
        if item.is_dir(follow_symlinks=False):
            return 0
        size = item.stat(follow_symlinks=False).st_size
        # Outside data folders, large files are linked one by one, so that new files beside them stay in the job.
        return size if is_data or size <= self._link_over else 0

    def _check_limits(self, slack: int) -> None:
        if self.size <= slack * self._max_size and self.files <= _MOST_FILES:
            return
        sizes = Counter[str]()
        counts = Counter[str]()
        for entry in self.entries:
            first_name, slash, _ = entry.path.partition("/")
            sizes[first_name + slash] += entry.size
            counts[first_name + slash] += int(entry.kind == "file")
        ranking = counts if self.files > _MOST_FILES else sizes
        largest = [part for part, _ in ranking.most_common(5)]
        rows = [f"{format_size(sizes[part]):>9}  {part} ({plural(counts[part], 'file')})" for part in largest]
        raise InputError(
            f"{self.project} is too large to freeze: the limit is {format_size(self._max_size)} "
            f"and {plural(_MOST_FILES, 'file')}",
            "\n".join(["The largest parts:", *rows]),
            f"--link {self.project / largest[0]}, or --in-place to run without a copy",
        )


def _list_parents(paths: set[str]) -> set[str]:
    return {str(folder) for path in paths for folder in Path(path).parents}


def _mark_folder(item: os.DirEntry[str], path: str) -> str:
    """Return the path as it is shown, with a slash at the end of a folder."""
    return f"{path}/" if item.is_dir() else path


def _walk_breadth_first(top: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """Yield the entries of each readable folder, lazily, since one folder may have millions."""
    pending = deque([top])

    def list_folder(folder: str) -> Iterator[os.DirEntry[str]]:
        with suppress(PermissionError), os.scandir(folder) as listing:
            for item in listing:
                if item.is_dir(follow_symlinks=False):
                    pending.append(item.path)
                yield item

    while pending:
        yield list_folder(pending.popleft())


def _forbids_link(item: os.DirEntry[str], is_data: bool) -> bool:
    """Return whether this entry keeps its folder from being linked as a whole."""
    if is_data:
        return item.name.endswith(file_kinds.PROGRAM_SUFFIXES)
    if item.name.endswith(file_kinds.SOURCE_SUFFIXES):
        return True
    if item.is_dir(follow_symlinks=False):
        return file_kinds.names_output_folder(item.name)
    return file_kinds.names_output_file(item.name) or file_kinds.names_weights(item.name)


def _looks_like_output(item: os.DirEntry[str]) -> bool:
    """Return whether a file or folder seems to be the output of an earlier run."""
    if not item.is_dir():
        return file_kinds.names_output_file(item.name)
    if file_kinds.names_output_folder(item.name):
        return not _holds_python_code(item.path)
    if file_kinds.may_name_output_folder(item.name):
        return not _holds_python_code(item.path) and holds_saves(item.path)
    return False


def is_environment(folder: str | os.PathLike[str]) -> bool:
    """Return whether a folder is a virtual environment or a conda environment."""
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def _holds_python_code(folder: str) -> bool:
    """Return whether a folder has Python files, since a package may well be called `checkpoint` or `logs`."""
    with suppress(PermissionError), os.scandir(folder) as listing:
        return any(item.name.endswith(".py") for item in listing)
    return False


def _is_bare(folder: str) -> bool:
    """Return whether a folder is only there to be written to, with at most a file that keeps it in git."""
    with suppress(PermissionError), os.scandir(folder) as listing:
        return all(item.name in PLACEHOLDERS for item in listing)
    return False


def holds_saves(folder: str) -> bool:
    """Return whether the first names in a folder show that a training has written there."""
    names = (name for _, subfolders, files in os.walk(folder) for name in (*subfolders, *files))
    return any(file_kinds.names_save(name) for name in islice(names, _BULK_FILES))
