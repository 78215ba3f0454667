"""Where a task's checkpoints may be, and which of the files there are its own."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.probe_events.writes import Write, Writes, stamp_of
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Resuming

_LATE_SAVES = 60  # After the ending is recorded, ranks may go on saving for Slurm's KillWait, and a little more.


class WritingPeriod(NamedTuple):
    """When an attempt ran, by the file server's clock."""

    start: float
    end: float
    ranks: int
    late: float = 0  # So many of its last seconds came after its recorded ending.


class SearchFolder(NamedTuple):
    folder: Path
    is_dedicated: bool  # It is there for checkpoints alone.


@dataclass
class Search:
    """The folders to look in, and what tells a task's own files from those of others."""

    places: list[SearchFolder]
    own: tuple[str, ...]  # Nobody else writes under these.
    born: float = 0  # The job was submitted at this time, by the file server's clock.
    spans: Sequence[WritingPeriod] = ()
    ranks: int = 1  # This holds where no span says.
    pattern: str | None = None
    skip: tuple[str, ...] = ()
    writes: Writes = field(default_factory=Writes)
    has_neighbours: bool = False  # Other tasks run the same script, and may write the same paths.
    private: tuple[str, ...] = ()  # Paths in the command that no other task of the sweep is given.
    incomplete: dict[str, float] = field(default_factory=dict)  # Saves that have lost a part, each with its time.

    def is_ours(self, path: str, modified: float) -> bool:
        """Return whether a file's time shows that this task may have written it."""
        if f"{path}/".startswith(self.own):
            return modified >= self.born
        return any(span.start <= modified <= span.end for span in self.spans)

    def is_our_checkpoint(self, path: str, modified: float, inside: Sequence[str] = ()) -> bool:
        """Return whether this task wrote a file or folder. Outside its own folders, others write too."""
        if not self.is_ours(path, modified):
            return False
        if f"{path}/".startswith(self.own):
            return True
        write = self._find_write(path, inside)
        if write and write.stamp:
            return write.stamp == stamp_of(write.path)
        if not write and self._would_have_been_seen(path):
            return False
        return not self.has_neighbours or path.startswith(self.private) or self.find_place(path) is not None

    def _find_write(self, path: str, inside: Sequence[str]) -> Write | None:
        """Return the save of a path, or else of the first file inside it that the probe saw."""
        inner_writes = (self.writes.find(f"{path}/{name}") for name in inside)
        return self.writes.find(path) or next(filter(None, inner_writes), None)

    def _would_have_been_seen(self, path: str) -> bool:
        """Return whether the probe sees this task's saves beside a file, so that an unseen one is another task's."""
        # The probe misses TensorFlow's files and those with an unusual suffix. In --checkpoint-dir they still count.
        place = self.find_place(path)
        if place and place.is_dedicated and (self.pattern or path.endswith(".index")):
            return False
        return os.path.dirname(path) in self._folders_written

    @cached_property
    def _folders_written(self) -> set[str]:
        return {os.path.dirname(path) for path in self.writes.by_path}

    def find_place(self, path: str) -> SearchFolder | None:
        return next((place for place in self.places if f"{path}/".startswith(f"{place.folder}/")), None)

    def attempt_at(self, modified: float) -> int:
        """Count the attempts that had begun at this time."""
        return sum(span.start <= modified for span in self.spans)

    def end_of_attempt_at(self, modified: float) -> float:
        """Return when the attempt that ran at this time ended, or the time itself if that was not recorded."""
        begun = self.attempt_at(modified)
        if not begun:
            return modified
        span = self.spans[begun - 1]
        return modified if span.end == math.inf else span.end - span.late

    def ranks_at(self, modified: float) -> int:
        """Return how many ranks the attempt had that ran at this time."""
        begun = self.attempt_at(modified)
        return self.spans[begun - 1].ranks if begun else self.ranks


def plan_search(history: TaskRecords, probe_log: ProbeLog) -> Search:
    """Return where to look for a task's checkpoints."""
    task = history.task
    places = [SearchFolder(task.checkpoints, True), SearchFolder(task.output, False)]
    shares_folder = not history.plan.code.snapshot and task.shares_folder.exists()
    if not shares_folder:
        places.append(SearchFolder(working_folder.locate_code_root(history), False))
    told = _told_folder(history)
    if told:
        places.insert(0, SearchFolder(told, True))
    resumings = filter(None, (attempt.last(Resuming) for attempt in history.attempts))
    return Search(
        places=places,
        own=(f"{task.path}/", f"{task.checkpoints}/"),
        born=task.job.spec.stat().st_mtime,
        spans=_spans(history),
        pattern=history.plan.checkpoints.pattern,
        skip=(str(task.job.workspace.root), str(task.autosaves)),
        writes=probe_log.writes,
        has_neighbours=shares_folder or len(history.records.tasks) > 1,
        private=_private_paths(history),
        incomplete={path: time for resuming in resumings for path, time in resuming.incomplete.items()},
    )


def _told_folder(history: TaskRecords) -> Path | None:
    """Return the folder of --checkpoint-dir, unless all of a sweep's tasks would share it."""
    folder = history.plan.checkpoints.folder
    if folder is None:
        return None
    path = Path(os.path.realpath(working_folder.locate_working_folder(history) / history.fill(folder)))
    # It may lead out of the frozen code by a link, to a folder that all of a sweep's tasks reach.
    is_shared = len(history.records.tasks) > 1 and history.fill(folder) == folder
    is_own = path.is_relative_to(history.task.path) or path.is_relative_to(history.task.checkpoints)
    return None if is_shared and not is_own else path


def _private_paths(history: TaskRecords) -> tuple[str, ...]:
    """Return the paths in a task's command that a sweep has filled in."""
    common = set(history.plan.program.argv)
    values = [word.rpartition("=")[2] for word in history.argv if word not in common and "/" in word]
    return tuple(os.path.realpath(working_folder.locate_working_folder(history) / value) for value in values)


def _spans(history: TaskRecords) -> list[WritingPeriod]:
    spans = []
    for attempt in history.attempts:
        start = attempt.started.file_time
        ended = attempt.ended
        plan = history.submissions[attempt.started.request].plan
        late = plan.recovery.kill_wait + _LATE_SAVES
        end = math.inf
        if ended:
            end = (ended.file_time or start + ended.seconds) + late
        ranks = plan.allocation.gpus if plan.program.launcher == "none" else attempt.started.ranks
        spans.append(WritingPeriod(start, end, ranks or 1, late))
    return spans
