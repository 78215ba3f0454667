"""List a job's outputs: the files that it wrote, under the paths that its script knew them by."""

import copy
import math
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.errors import InputError, printable
from computeai_hpc.jobs.status.job_refs import JobRef
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.scan import scan_task
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.storage.model_suffixes import INTACT_COPY
from computeai_hpc.storage.snapshots import frozen_code
from computeai_hpc.storage.snapshots.file_kinds import CLUTTER
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import OWN_FOLDER_PREFIX
from computeai_hpc.storage.workspace.records import Cause

MOST_FILES = 200_000
_MOST_LOOKS = 1_000_000  # A job may run in place in a whole home.
_MOST_NOTES = 10
_LONGEST_UNRECORDED = 120  # A killed attempt may have run for so many seconds after its last heartbeat.
# The working folder has links with the first two names.
_OUTPUT = "job-output"
_CHECKPOINTS = "job-checkpoints"
_AUTOSAVES = "job-autosaves"
_KEPT = "job-kept"
_PROJECT = "job-project"
_ELSEWHERE = "job-elsewhere"
_DRAFTS = (files.DRAFT_PREFIX, ".computeai-", ".nfs")


class OutputFile(NamedTuple):
    path: str  # This is its place in a copy.
    source: str
    size: int
    modified_ns: int
    executable: bool


class OutputListing(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    job_id: str
    files: list[OutputFile]
    own_folders: list[str]  # A copy in one of these would become an output itself.
    notes: list[str]


def _is_inside(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


class _ChosenPath:
    """One PATH of the user's: a file, a folder, a pattern, or a full path on the cluster."""

    def __init__(self, typed: str) -> None:
        if not typed:
            raise InputError("a path is empty", "If it comes from a shell variable, that may be unset.")
        if ".." in typed.split("/"):
            detail = f"What the script wrote above its working folder is under {_PROJECT}/."
            raise InputError(f'"{typed}" leads out of the job\'s outputs', detail, "--list, which shows their paths")
        self.typed = typed
        self.matched_in: set[str] = set()  # A copy for one task shares this set.
        self._is_absolute = os.path.isabs(typed)
        self._path = os.path.realpath(typed) if self._is_absolute else os.path.normpath(typed)

    def spell_for_task(self, prefix: str) -> list["_ChosenPath"]:
        """Return the ways to read it in one task of a sweep. A path from --list begins with the task's number."""
        if prefix and not self._is_absolute and f"{self._path}/".startswith(prefix):
            within = copy.copy(self)
            within._path = self._path[len(prefix) :] or "."
            return [self, within]
        return [self]

    def matches(self, path: str, source: str) -> bool:
        name = source if self._is_absolute else path
        return self._path == "." or _is_inside(name, self._path) or fnmatchcase(name, self._path)

    def may_match_under(self, folder: str) -> bool:
        if self._is_absolute or self._path == "." or any(mark in self._path for mark in "*?["):
            return True
        return _is_inside(folder, self._path) or _is_inside(self._path, folder)


@lru_cache(maxsize=4)
def _list_archive(archive: Path) -> frozenset[str] | None:
    """Return the paths in frozen code, or None if a purge has taken it. A sweep's tasks share one archive."""
    with log.on_error("cannot read the frozen code", OSError, tarfile.TarError), tarfile.open(archive) as tar:
        return frozenset(tar.getnames())
    return None


class _TaskOutputs:
    """Walks one task's folders. It follows a link only to what the task wrote."""

    def __init__(self, history: TaskRecords, wanted: list[_ChosenPath], notes: list[str]) -> None:
        self._history = history
        self._wanted = wanted
        self._notes = notes
        self._looks = 0
        task = history.task
        self._code_root = os.path.realpath(working_folder.locate_code_root(history))
        self._work = os.path.realpath(working_folder.locate_working_folder(history))
        self._is_in_place = history.plan.code.snapshot is None
        self._shares_folder = self._is_in_place and task.shares_folder.exists()
        self._submitted = task.job.spec.stat().st_mtime
        own = {_OUTPUT: task.output, _CHECKPOINTS: task.checkpoints, _AUTOSAVES: task.autosaves, _KEPT: task.kept}
        self._own_folders = {name: os.path.realpath(folder) for name, folder in own.items()}
        workspace = task.job.workspace
        self._workspace = {os.path.realpath(workspace.root), os.path.realpath(workspace.durable)}

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Yield the path and the source of each output. A checkpoint may come twice."""
        for name, folder in self._own_folders.items():
            yield from self._walk(folder, name)
        if self._shares_folder:
            self._notes.append(f"Other jobs ran in {self._code_root} too, so only checkpoints are taken from there.")
        else:
            yield from self._walk_code_root()
        for checkpoint in self._checkpoints:
            with suppress(FileNotFoundError):  # The job has just pruned it.
                yield from self._walk_checkpoint(checkpoint)

    def _walk_code_root(self) -> Iterator[tuple[str, str]]:
        if self._is_in_place:
            self._notes.append(
                f"The job ran in place, so its outputs are taken to be what changed in {self._code_root} while it ran."
            )
        yield from self._walk(self._work, "")
        if self._work != self._code_root:
            yield from self._walk(self._code_root, _PROJECT)

    @cached_property
    def _checkpoints(self) -> list[Checkpoint]:
        return Catalog(scan_task(self._history)).all()

    def _walk_checkpoint(self, checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
        """Yield the files of a checkpoint that is outside the folders that were walked."""
        for source in map(os.path.realpath, checkpoint.paths):
            is_walked = _is_inside(source, self._code_root) and not self._is_in_place
            if is_walked or self._is_in_own_folder(source):
                continue
            if os.path.isdir(source):
                yield from self._walk(source, self._name_checkpoint(source))
            else:
                yield self._name_checkpoint(source), source

    def _name_checkpoint(self, source: str) -> str:
        if _is_inside(source, self._work):
            return os.path.relpath(source, self._work)
        if _is_inside(source, self._code_root):
            return f"{_PROJECT}/{os.path.relpath(source, self._code_root)}"
        return _ELSEWHERE + source

    def list_unfinished_saves(self) -> list[str]:
        """Return the checkpoints that a running task has not finished writing."""
        last = self._history.attempts[-1]
        if last.ended or self._history.final_state:
            return []
        paths: list[str] = []
        # A save is under way only in the newest checkpoint of a series.
        for checkpoint in self._checkpoints:
            with log.on_error("cannot check a checkpoint", OSError), suppress(FileNotFoundError):
                if checkpoint.index == 0 and checkpoint.problem:
                    self._notes.append(f"{checkpoint.path} is left out, since it is not whole yet.")
                    paths += map(os.path.realpath, checkpoint.paths)
        return paths

    def _walk(self, top: str, name: str, follows_links: bool = True) -> Iterator[tuple[str, str]]:
        pending = [(top, name)]
        while pending:
            folder, prefix = pending.pop()
            for entry in self._list_folder(folder):
                # The probe keeps what the script wrote to a linked folder beside the link.
                path = os.path.join(prefix, entry.name.removeprefix(OWN_FOLDER_PREFIX))
                if entry.is_symlink():
                    yield from self._follow_link(entry.path, path, follows_links)
                elif entry.is_dir():
                    if self._is_worth_a_visit(entry.path, path):
                        pending.append((entry.path, path))
                elif self._is_written(entry.path):
                    yield path, entry.path

    def _list_folder(self, folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    self._count_look()
                    is_ours = entry.name.startswith(_DRAFTS) or entry.name.endswith(INTACT_COPY)
                    if not is_ours and entry.name not in CLUTTER:
                        yield entry
        except FileNotFoundError:
            pass  # The script has removed it, or has never needed it.
        except PermissionError:
            self._notes.append(f"{folder} is left out, since you may not read it.")

    def _count_look(self) -> None:
        self._looks += 1
        if self._looks > _MOST_LOOKS:
            title = f"the folders of {self._history.name} hold over {_MOST_LOOKS:,} files"
            raise InputError(title, "Nothing was copied.", "a PATH that names one folder")

    def _is_worth_a_visit(self, folder: str, path: str) -> bool:
        if folder == self._work or folder in self._workspace:
            return False
        if self._wanted and not any(wanted.may_match_under(path) for wanted in self._wanted):
            return False
        is_environment = os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")
        return not is_environment

    def _follow_link(self, link: str, path: str, follows_folders: bool) -> Iterator[tuple[str, str]]:
        """Yield what a link such as last.ckpt leads to, under the link's name."""
        target = os.path.realpath(link)
        if not self._is_in_own_folder(target) and not _is_inside(target, self._code_root):
            is_given = self._is_frozen(link) or _is_inside(os.readlink(link), self._history.plan.code.project)
            if not is_given and self._is_selected(path, link):
                self._notes.append(f"{path} is left out, since it is a link that leads out of the job's folders.")
        elif not os.path.isdir(target):
            if self._is_written(target):
                yield path, target
        elif follows_folders and not self._is_walked_anyway(link, target) and self._is_worth_a_visit(target, path):
            yield from self._walk(target, path, follows_links=False)

    def _is_selected(self, path: str, source: str) -> bool:
        return not self._wanted or any(wanted.matches(path, source) for wanted in self._wanted)

    def _is_walked_anyway(self, link: str, target: str) -> bool:
        is_probes_folder = os.path.basename(target).startswith(OWN_FOLDER_PREFIX)
        return is_probes_folder or target in self._own_folders.values() or _is_inside(link, target)

    def _is_in_own_folder(self, path: str) -> bool:
        return any(_is_inside(path, folder) for folder in self._own_folders.values())

    def _is_written(self, path: str) -> bool:
        """Return whether this is a plain file that the task wrote."""
        try:
            status = os.lstat(path)
        except OSError:  # It has been pruned, or is a link's missing target.
            return False
        if not stat.S_ISREG(status.st_mode):
            return False
        if self._is_in_own_folder(path) or not _is_inside(path, self._code_root):
            return True
        if self._is_in_place:
            return any(start <= status.st_mtime <= end for start, end in self._periods)
        return status.st_mtime >= self._submitted or not self._is_frozen(path)

    def _is_frozen(self, path: str) -> bool:
        """Return whether a path came with the code. A file's time cannot tell, since a copy may keep an old time."""
        if self._is_in_own_folder(path):
            return False
        return self._frozen_paths is None or os.path.relpath(path, self._code_root) in self._frozen_paths

    @cached_property
    def _frozen_paths(self) -> frozenset[str] | None:
        snapshot = files.read_if_whole(self._history.task.unpacked, str)
        return _list_archive(frozen_code.archive(self._history.folder, snapshot)) if snapshot else None

    @cached_property
    def _periods(self) -> list[tuple[float, float]]:
        """Return when each attempt could write, by the file server's clock."""
        periods = []
        for attempt in self._history.attempts:
            start = attempt.started.file_time
            ended = attempt.ended
            if ended is None:
                is_over = attempt is not self._history.attempts[-1] or self._history.recorded_ending
                periods.append((start, start + attempt.seconds + _LONGEST_UNRECORDED if is_over else math.inf))
                continue
            # Ranks that were interrupted may go on saving until Slurm kills them.
            late = 0 if ended.cause is Cause.COMPLETED else self._history.plan.recovery.kill_wait
            periods.append((start, (ended.file_time or start + ended.seconds) + late))
        return periods


def _describe_file(path: str, source: str, notes: list[str]) -> OutputFile | None:
    try:
        status = files.stat_afresh(Path(source))
    except FileNotFoundError:
        return None
    except PermissionError:
        notes.append(f"{source} is left out, since you may not read it.")
        return None
    return OutputFile(path, source, status.st_size, status.st_mtime_ns, bool(status.st_mode & stat.S_IXUSR))


def _list_task(history: TaskRecords, wanted: list[_ChosenPath], prefix: str, notes: list[str]) -> Iterator[OutputFile]:
    wanted = [spelling for one in wanted for spelling in one.spell_for_task(prefix)]
    outputs = _TaskOutputs(history, wanted, notes)
    unfinished = outputs.list_unfinished_saves()
    for path, source in outputs:
        matching = [one for one in wanted if one.matches(path, source)]
        if (wanted and not matching) or any(_is_inside(source, save) for save in unfinished):
            continue
        for one in matching:
            one.matched_in.add(history.name)
        if file := _describe_file(prefix + path, source, notes):
            yield file


def list_outputs(ref: JobRef, paths: list[str]) -> OutputListing:
    """List all outputs, or those that `paths` name. Each task of a whole sweep has its number as a folder."""
    records = JobRecords(ref.job)
    name = records.job.name if ref.task is None else f"{records.job.name}/{ref.task}"
    is_whole_sweep = records.sweep is not None and ref.task is None
    wanted = list(map(_ChosenPath, paths))
    started = (history for history in ref.task_records(records) if history.attempts)
    found: dict[str, OutputFile] = {}
    notes: list[str] = []
    for history in started:
        for file in _list_task(history, wanted, f"{history.index}/" if is_whole_sweep else "", notes):
            if found.setdefault(file.path, file).source != file.source:
                notes.append(f"{file.source} is left out, since another output has the path {file.path}.")
            if len(found) > MOST_FILES:
                title = f"{name} has over {MOST_FILES:,} outputs"
                raise InputError(title, "Nothing was copied.", "a PATH that names a part of them")
    notes = _shorten(list(dict.fromkeys(map(printable, notes))))
    _refuse_unmatched(name, wanted, notes)
    own_folders = [os.path.realpath(folder) for folder in (ref.job.path, ref.job.checkpoints)]
    return OutputListing(
        name=name, job_id=ref.job.id, files=sorted(found.values()), own_folders=own_folders, notes=notes
    )


def _shorten(notes: list[str]) -> list[str]:
    if len(notes) <= _MOST_NOTES:
        return notes
    return [*notes[:_MOST_NOTES], f"There are {len(notes) - _MOST_NOTES:,} more such notes."]


def _refuse_unmatched(name: str, wanted: list[_ChosenPath], notes: list[str]) -> None:
    for one in wanted:
        if not one.matched_in:
            detail = "\n".join([*notes, "PATH chooses among the files that the job wrote, and -o says where they go."])
            raise InputError(f'{name} has no output "{one.typed}"', detail, f"computeai get {name} --list")
