"""Look after a task's checkpoints before, during and after one attempt."""

import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from computeai_hpc.runtime import working_folder
from computeai_hpc.runtime.checkpoints import prune, rescue
from computeai_hpc.runtime.checkpoints.catalog import Catalog, Checkpoint, Part
from computeai_hpc.runtime.checkpoints.names import COPY_SUFFIX, Tier
from computeai_hpc.runtime.checkpoints.scan import Scan, of_task
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import table
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import History
from computeai_hpc.workspace.layout import AttemptFolder
from computeai_hpc.workspace.records import Continued, Event, ResumePoint, Saved, StartedOver

_QUICKEST, _SLOWEST = 0.1, 30.0  # seconds between looks


class Keeper(threading.Thread):
    def __init__(self, history: History, attempt: AttemptFolder, record: Callable[[Event], None]) -> None:
        super().__init__(daemon=True)
        self._history, self._attempt, self._record = history, attempt, record
        self._rules = history.plan.checkpoints
        self._kept = history.task.kept / f"before-attempt-{attempt.number}"
        self._roots = [history.task.checkpoints, history.task.output, working_folder.root(history)]
        self.has_checkpoint = False  # as of `finish`
        self._point: ResumePoint | None = None
        self._resumed: Checkpoint | None = None
        self._went_on: bool | None = None  # None until the script has shown whether it resumes
        self._newest: object = None
        self._first_epochs: list[int] = []
        self._changed_at = time.monotonic()
        self._gap = _SLOWEST * 10
        self._logged, self._logged_at = 0, 0.0
        self._listing_took = 0.0
        self._pruned_at: object = None
        self._finished = threading.Event()

    def choose(self) -> tuple[ResumePoint | None, list[str]]:
        """Where to resume, and the torn checkpoints that were moved out of the script's sight."""
        if len(self._history.attempts) < 2:
            return None, []
        aside = self._history.task.set_aside / f"attempt-{self._attempt.number}"
        choice, set_aside = rescue.choose(self._scan, self._roots, aside)
        self._point, self._resumed = choice.point, choice.chosen
        if choice.chosen and not any(attempt.last(Continued) for attempt in self._history.attempts):
            with suppress(OSError):  # a full disk must not keep the job from going on
                self._keep_earlier(Catalog(self._scan()))
        return self._point, set_aside

    def _scan(self) -> Scan:
        return of_task(self._history)

    def _keep_earlier(self, catalog: Catalog) -> None:
        """A script that starts over writes the same names again, and by then it would be too late."""
        room = self._rules.copy_limit
        for checkpoint in sorted(catalog.all(), key=lambda checkpoint: checkpoint.modified, reverse=True)[:100]:
            if (room := room - checkpoint.size) < 0:
                return
            for path in checkpoint.paths:
                copy = shutil.copytree if os.path.isdir(path) else shutil.copy2
                copy(path, rescue.destination(path, self._roots, self._kept))

    def run(self) -> None:
        began, pause = time.monotonic(), 0.0
        while not self._finished.wait(pause):
            with suppress(OSError):
                self._look()
            now = time.monotonic()
            # About ten looks between saves, and never more than a twentieth of the file server's time.
            pause = max(min(min(now - began, max(self._gap, now - self._changed_at)) / 10, _SLOWEST), _QUICKEST)
            pause = max(pause, 20 * self._listing_took)

    def finish(self) -> bool:
        """Whether the attempt has left a newer checkpoint than it started from."""
        self._finished.set()
        self.join(2)
        with suppress(OSError):
            if not self.is_alive():
                self._look(copy=False)
            point = Catalog(self._scan()).choose().point
            self.has_checkpoint = point is not None
            return point is not None and point != self._point and self._went_on is not False
        return False

    def last_sign_of_life(self) -> float:
        """For scripts that print nothing."""
        logged = sum(
            files.size(self._attempt.logged_metrics(rank)) for rank in (0, self._history.plan.allocation.ranks - 1)
        )
        if logged != self._logged:
            self._logged, self._logged_at = logged, time.monotonic()
        with suppress(OSError):
            self._note_change(Catalog(self._scan()))
        return max(self._changed_at, self._logged_at)

    def _note_change(self, catalog: Catalog) -> None:
        heads = [head for series in catalog.series if (head := next(iter(series), None))]
        newest = [(head.path, head.modified, len(head.parts)) for head in heads]
        if newest != self._newest:
            self._newest = newest
            self._gap, self._changed_at = time.monotonic() - self._changed_at, time.monotonic()

    def _look(self, copy: bool = True) -> None:
        before = time.monotonic()
        scan = self._scan()
        self._listing_took = time.monotonic() - before
        catalog = Catalog(scan)
        self._note_change(catalog)
        if self._resumed and self._went_on is None:
            self._see_if_resumed(self._resumed, catalog)
        if copy:
            for checkpoint in (c for series in catalog.series if series.kind == "none" for c in series):
                self._copy_beside(checkpoint)
        if self._rules.keep_last or self._rules.keep_best:
            self._prune(scan, catalog)

    def _see_if_resumed(self, resumed: Checkpoint, catalog: Catalog) -> None:
        start = self._history.attempts[-1].started.file_time
        numbered = [series for series in catalog.series if series.kind != "none" and series.tier <= Tier.LIKELY]
        for series in numbered:
            new = {checkpoint.order for checkpoint in series if checkpoint.modified > start}
            old = [checkpoint for checkpoint in series if checkpoint.modified <= start]
            same = (series.kind, series.lineage) == (resumed.kind, resumed.lineage)
            # With nothing before it in its own sequence, it is of a later fold or stage.
            reached = resumed.order if same else max((checkpoint.order for checkpoint in old), default=())
            if new and new != {reached}:
                return self._conclude(min(new) >= reached, [other for other in old if other.order > min(new)])
        if not numbered and (went_on := self._went_on_by_metrics()) is not None:
            self._conclude(went_on, [])
        return None

    def _went_on_by_metrics(self) -> bool | None:
        for source in ("logged", "parsed"):
            runs = [table.of_attempt(attempt.folder, source) for attempt in self._history.attempts]
            *before, now = ([row.epoch for row in run if row.epoch is not None] for run in runs)
            earlier = [epoch for run in before for epoch in run]
            # The last epoch printed may not have been saved, so repeating it, or the one before, proves nothing.
            if now and earlier and max(earlier) - min(earlier) >= 2:
                return now[0] > min(earlier)
        return None

    def _conclude(self, went_on: bool, in_the_way: list[Checkpoint]) -> None:
        self._went_on = went_on
        if went_on:
            self._record(Continued())
            shutil.rmtree(self._kept, ignore_errors=True)
            return
        for checkpoint in in_the_way:  # those that were too many or too large to copy
            if not rescue.destination(checkpoint.main.path, self._roots, self._kept).exists():
                rescue.move(checkpoint, self._roots, self._kept)
        self._record(StartedOver(kept_in=str(self._kept) if files.names_in(self._kept) else None))

    def _copy_beside(self, checkpoint: Checkpoint) -> None:
        """Of a file that is overwritten in place."""
        plain_files = all(part.inside is None and not part.path.endswith(".index") for part in checkpoint.parts)
        if plain_files and checkpoint.tier is not Tier.BEST and checkpoint.size <= self._rules.copy_limit:
            stale = [part for part in checkpoint.parts if not _is_copied(part)]
            if stale and checkpoint.problem is None:
                for part in stale:
                    _copy(part)

    def _prune(self, scan: Scan, catalog: Catalog) -> None:
        checkpoints = catalog.all()
        if self._went_on is False or (self._resumed and self._went_on is None and self._resumed.order):
            return
        first = sorted({c.epoch for c in checkpoints if c.epoch is not None and c.epoch <= 2} | {*self._first_epochs})
        if first != self._first_epochs:
            self._first_epochs = first
            self._record(Saved(epochs=first))
        state = [(checkpoint.path, checkpoint.modified) for checkpoint in checkpoints]
        if state == self._pruned_at and not self._finished.is_set():
            return
        self._pruned_at = state
        metric = (self._rules.keep_best or "").lower()
        scores = Scores(self._history.again(), scan.logs, checkpoints) if metric else None
        for checkpoint in prune.surplus(catalog, self._rules, lambda c: scores.of(c).get(metric) if scores else None):
            prune.delete(checkpoint)


def _is_copied(part: Part) -> bool:
    with suppress(FileNotFoundError):
        status = os.stat(part.path + COPY_SUFFIX)
        return (status.st_size, status.st_mtime) == (part.size, part.modified)
    return False


def _copy(part: Part) -> None:
    with files.draft(Path(part.path)) as draft:
        shutil.copy2(part.path, draft)
        # The script may have begun its next save since the file was checked.
        statuses = (os.stat(part.path), draft.stat())
        if all((status.st_size, status.st_mtime) == (part.size, part.modified) for status in statuses):
            draft.replace(part.path + COPY_SUFFIX)
