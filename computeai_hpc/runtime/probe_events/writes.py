"""The latest save of each path, and the rounds in which they were made. Memory is bounded, however long a job runs."""

import os
from dataclasses import dataclass, field, replace

import msgspec

from computeai_hpc.common import log
from computeai_hpc.runtime.probe_events.events import (
    Event,
    Exited,
    Named,
    Previous,
    ProbedProcess,
    RoundName,
    Save,
    Saved,
    Settled,
    Stamp,
    Unprotected,
)

_MOST_WRITES = 4000
_MOST_ROUNDS = 200


def stamp_of(path: str) -> Stamp | None:
    """Return the size and time that tell one version of a file from another, or None if it cannot be seen."""
    try:
        status = os.stat(path)
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            log.debug("cannot read the size and time of %s: %s", path, error)
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(eq=False, slots=True)
class Round:
    """The files that a program's ranks wrote between two optimizer steps."""

    attempt: int
    name: RoundName
    paths: set[str] = field(default_factory=set)
    previous: dict[str, Previous] = field(default_factory=dict)
    is_protected: bool = True  # Every file that it replaced has a previous version.
    is_settled: bool = False
    is_followed_by_step: bool = False
    is_followed_by_exit: bool = False


@dataclass(eq=False, slots=True)
class Write:
    """One save of a path."""

    path: str
    process: ProbedProcess
    save: Save
    round: Round | None
    holds: frozenset[str]
    replaces: Stamp | None
    stamp: Stamp | None = None
    renamed_from: str | None = None
    before: "Write | None" = None  # The save of the same path that this one replaced.

    @property
    def is_undone(self) -> bool:
        """Return whether what this save replaced is in its place again."""
        if self.replaces:
            return stamp_of(self.path) == self.replaces
        if self.save.is_new or self.round is None:
            return False
        parts = [one for one in self.round.previous.values() if one.path.startswith(f"{self.path}/")]
        return bool(parts) and all(stamp_of(one.path) == one.stamp for one in parts)

    @property
    def is_whole_folder(self) -> bool:
        """Return whether, if the path is a folder, a library saved all of it as one checkpoint."""
        # save_pretrained often exports a model into the folder that holds the checkpoints.
        return self.save.library not in (None, "save_pretrained")


def _choose_replaced(old: Write, new: Write) -> Stamp | None:
    """Return what one save has replaced. A rank that joins it late sees the file that another has just written."""
    if old.process == new.process or old.replaces is None:
        return old.replaces
    if new.replaces is None:
        return None
    return min(old.replaces, new.replaces, key=lambda stamp: stamp[1])


class Writes:
    """The saves that the probe has seen."""

    def __init__(self) -> None:
        self.by_path: dict[str, Write] = {}
        self.rounds: dict[tuple[int, RoundName], Round] = {}
        self.unprotected: dict[str, str] = {}
        self.side_folders: set[str] = set()  # Wherever the probe has kept a previous version.
        self._under_way: dict[str, set[ProbedProcess]] = {}

    def find(self, path: str) -> Write | None:
        """Return the save that made what is at this path now."""
        write = self.by_path.get(path)
        return write.before if write and write.is_undone else write

    def is_unfinished(self, path: str) -> bool:
        """Return whether a save of this path was seen to begin, and not to end on every rank."""
        return bool(self._under_way.get(path)) and not self.by_path[path].is_undone

    def add(self, process: ProbedProcess, event: Event) -> None:
        """Take in one event."""
        match event:
            case Save():
                self._begin(process, event)
            case Saved():
                self._end(process, event)
            case Named():
                self._add_name(process, event)
            case Previous():
                self._find_round(process, event.round).previous[event.path] = event
                self.side_folders.add(event.copy.rsplit("/", 2)[0])
                self.unprotected.pop(event.path, None)
            case Unprotected():
                self._find_round(process, event.round).is_protected = False
                self.unprotected[event.path] = event.reason
            case Settled():
                settled = self._find_round(process, event.round)
                settled.is_settled = True
                settled.is_followed_by_step |= event.by_step
            case Exited():
                self._find_round(process, event.round).is_followed_by_exit = True

    def _find_round(self, process: ProbedProcess, name: RoundName) -> Round:
        key = (process.attempt, name)
        if key not in self.rounds:
            self._forget_old_rounds()
            self.rounds[key] = Round(*key)
        return self.rounds[key]

    def _join(self, process: ProbedProcess, name: RoundName | None, path: str) -> Round | None:
        if name is None:
            return None
        joined = self._find_round(process, name)
        joined.paths.add(path)
        joined.is_settled = False
        return joined

    def _begin(self, process: ProbedProcess, save: Save) -> None:
        joined = self._join(process, save.round, save.path)
        self._put(Write(save.path, process, save, joined, save.holds, save.replaces))
        if save.library:
            self._under_way.setdefault(save.path, set()).add(process)

    def _end(self, process: ProbedProcess, saved: Saved) -> None:
        writers = self._under_way.get(saved.path, set())
        writers.discard(process)
        if not writers:
            self._under_way.pop(saved.path, None)
        write = self.by_path.get(saved.path)
        if write and write.process == process:
            write.holds = saved.holds
            write.stamp = saved.stamp

    def _put(self, write: Write) -> None:
        old = self.by_path.pop(write.path, None)
        if old and old.process.attempt != write.process.attempt:
            self._under_way.pop(write.path, None)
        elif old and old.process.is_first_rank and not write.process.is_first_rank:
            # Libraries have every rank call their save, and it is the first that writes.
            self.by_path[write.path] = old
            return
        if old and write.save.layout == "":  # Ranks that a script starts itself all count as the first here.
            write.save = msgspec.structs.replace(write.save, layout=old.save.layout)
        if old and old.round is write.round:
            # A file that was opened, and then handed to a library, is one save.
            write.before = old.before
            write.replaces = _choose_replaced(old, write)
        elif old:
            write.before = replace(old, before=None)
        self.by_path[write.path] = write
        self._forget_old_writes()

    def _add_name(self, process: ProbedProcess, named: Named) -> None:
        if named.how == "symlink":
            return
        joined = self._join(process, named.round, named.path)
        source = self.by_path.get(named.source)
        if source:
            write = Write(named.path, process, source.save, joined, source.holds, named.replaces)
        else:
            unseen = Save(time=named.time, path=named.path, library=None, round=named.round, is_new=False)
            write = Write(named.path, process, unseen, joined, frozenset(), named.replaces)
        if source and named.how != "copy":
            write.stamp = source.stamp
        if named.how == "rename":
            write.renamed_from = named.source
            self._rename(named.source, named.path, joined)
        self._put(write)

    def _rename(self, source: str, path: str, joined: Round | None) -> None:
        """Move the saves of a file, or of the files in a folder, to their new paths."""
        moved = [source]
        if source not in self.by_path:
            moved = [inner for inner in self.by_path if inner.startswith(f"{source}/")]
        for old_path in moved:
            write = self.by_path.pop(old_path)
            self._under_way.pop(old_path, None)
            if joined:
                joined.paths.discard(old_path)
            if old_path != source:
                self._put(replace(write, path=path + old_path.removeprefix(source), before=None))

    def _forget_old_writes(self) -> None:
        if len(self.by_path) <= _MOST_WRITES:
            return
        # A script may write data for hours between two checkpoints, so data is forgotten first.
        data_first = sorted(self.by_path.values(), key=lambda write: bool(write.holds))
        for write in data_first[: _MOST_WRITES // 4]:
            del self.by_path[write.path]
            self._under_way.pop(write.path, None)
            self.unprotected.pop(write.path, None)

    def _forget_old_rounds(self) -> None:
        if len(self.rounds) < 2 * _MOST_ROUNDS:
            return
        by_age = sorted(self.rounds, key=lambda key: (key[0], key[1].steps, key[1].number))
        for key in by_age[:_MOST_ROUNDS]:
            if self.rounds[key].is_settled:
                self.rounds.pop(key).paths.clear()
