"""Follow a task's checkpoints during one attempt, and tidy up after it."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.runtime.checkpoints import copies, prune, scan
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics.divergence import LossWatch
from computeai_hpc.runtime.probe_events.ledger import AttemptEvents, ProbeLog
from computeai_hpc.runtime.resuming import fits, outlook, start, verdict
from computeai_hpc.runtime.resuming.verdict import ResumeVerdict
from computeai_hpc.runtime.supervisor import clock, originals, packages
from computeai_hpc.spec import goals
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import (
    Added,
    Cause,
    Continued,
    Event,
    FirstSaves,
    Mended,
    Outcome,
    Outlook,
    ProjectChanges,
    StartedOver,
    Unjudged,
    Unloaded,
    Way,
)

_SHORTEST_PAUSE = 0.1  # Seconds between looks.
_LONGEST_PAUSE = 30.0
_QUIET = 2  # A save is taken to be over once none of its files has changed for this many seconds.
_MOST_UNPROTECTED = 5
_MOST_PATHS = 50
_COLLECT_EVERY = 700  # This is Python's own default.


@contextmanager
def _tolerating_file_errors(message: str) -> Iterator[None]:
    """Log an error of the file system, and go on. It is normal for a script to remove a file that we have listed."""
    with log.on_error(message, OSError):
        try:
            yield
        except FileNotFoundError as error:
            log.debug("%s: %s", message, error)


class CheckpointMonitor(threading.Thread):
    """A thread of the supervisor that protects and prunes checkpoints, and records whether the attempt resumed."""

    def __init__(self, history: TaskRecords, number: int, record: Callable[[Event], None]) -> None:
        """Prepare attempt `number`, which has just been recorded as started."""
        super().__init__(daemon=True)
        self._history = history
        self._attempt = next(attempt for attempt in history.attempts if attempt.number == number)
        self._record = record
        self._rules = history.plan.checkpoints
        self._probe_log = ProbeLog(history.task)
        self.beginning = start.prepare(history, self._probe_log)
        self.is_ready_for_drill = False
        self._verdict: ResumeVerdict | None = None
        self._outlook: Outlook | None = None
        self._added: list[str] = []
        self._newest: object = None  # This changes whenever the newest save of any series does.
        self._forecast_for: object = None  # These two say for which state the work was last done.
        self._pruned_for: object = None
        self._first_epochs: list[int] = []
        self._changed_at = time.monotonic()
        self._gap = _LONGEST_PAUSE * 10  # The seconds between the last two saves.
        self._signs_of_life = 0
        self._last_sign_at = 0.0
        self._stopped = threading.Event()
        self._is_concluded = False
        self._project = ProjectChanges()
        self._knows_packages = history.plan.kind.is_service
        self._loss = LossWatch(history, self._attempt)

    @property
    def _events(self) -> AttemptEvents:
        return self._probe_log.attempts[self._attempt.number]

    def run(self) -> None:
        # Garbage was left to pile up for a quick start. Each look now leaves a catalog, which refers to itself.
        gc.set_threshold(_COLLECT_EVERY)
        began = time.monotonic()
        pause = 0.0
        while not self._stopped.wait(pause):
            before = time.monotonic()
            listing_took = 0.0
            with _tolerating_file_errors("cannot look after the checkpoints"):
                catalog = self._look()
                listing_took = time.monotonic() - before
                self._maintain(catalog)
            now = time.monotonic()
            # That is about ten looks between saves, and never more than a twentieth of the file server's time.
            expected_gap = min(now - began, max(self._gap, now - self._changed_at))
            pause = max(min(expected_gap / 10, _LONGEST_PAUSE), _SHORTEST_PAUSE, 20 * listing_took)

    def stop(self) -> None:
        self._stopped.set()

    def _take_over(self) -> Catalog:
        """End the thread, and look once more from the caller's."""
        self.stop()
        self.join(1)
        if self.is_alive():  # It is copying or checking a large file, and still uses its own ProbeLog.
            self._probe_log = ProbeLog(self._history.task)
        return self._look()

    def _look(self) -> Catalog:
        """Read the probe's news and list the folders. No checkpoint is opened."""
        self._probe_log.catch_up()
        catalog = Catalog(scan.scan_task(self._history, self._probe_log))
        self._note_change(catalog)
        if self._events.filled != self._added:
            self._added = self._events.filled
            self._record(Added(words=self._added))
        has_start = self._attempt.number > 1 or self.beginning.is_fork_start
        if has_start and not (self._verdict and self._verdict.is_final):
            self._judge(catalog)
        return catalog

    def _note_change(self, catalog: Catalog) -> None:
        newest = [(head.path, head.modified, len(head.parts)) for head in catalog.heads]
        if newest != self._newest:
            self._newest = newest
            if catalog.heads:
                self._note_first_epochs(list(catalog.heads[0].series.slice(0, 3)))
            self._gap = time.monotonic() - self._changed_at
            self._changed_at = time.monotonic()

    def _judge(self, catalog: Catalog) -> None:
        """Record whether the attempt has resumed or started over, if the signs of that have changed."""
        found = verdict.judge_resume(self._history, self.beginning, self._events, catalog)
        if found is None or found == self._verdict:
            return
        self._verdict = found
        name = start.kept_name(self._attempt.number)
        if found.went_on:
            modified = self.beginning.earlier.get(found.loaded or "")
            self._record(Continued(path=found.loaded, modified=modified, is_new_stage=found.is_new_stage))
        else:
            self._record(StartedOver(kept_in=str(self._history.task.kept / name), loaded=found.loaded))

    def _maintain(self, catalog: Catalog) -> None:
        if self._verdict and self._verdict.went_on and self._verdict.is_final:
            self._drop_kept()
        copies.make_room(self._history.task, catalog)
        unprotected = copies.refresh(catalog, self._rules.copy_limit) | self._probe_log.writes.unprotected
        self._forecast(catalog, unprotected)
        self._prune(catalog, is_running=True)
        self._note_loss(catalog, is_running=True)
        self._note_project([])
        self._note_packages()

    def _note_packages(self) -> None:
        if self._knows_packages:
            return
        found = packages.compare(self._history, self._attempt)
        if found is not None:
            self._knows_packages = True
            if found.changes:
                self._record(found)

    def _note_project(self, newer: list[str]) -> None:
        """Record which of the project's own files the script has changed, or has looked for in vain."""
        changed = {*self._events.changed, *newer}
        # A folder is newer whenever a file in it is.
        changed -= {os.path.dirname(path) for path in changed}
        found = ProjectChanges(changed=sorted(changed)[:_MOST_PATHS], missed=sorted(self._events.missed)[:_MOST_PATHS])
        if found != self._project:
            self._project = found
            self._record(found)

    def _note_loss(self, catalog: Catalog, is_running: bool) -> None:
        if self._history.plan.kind.is_service:
            return
        loss = self._loss.find_change(catalog.scan.logs, is_running)
        if loss:
            self._record(loss)

    def _drop_kept(self) -> None:
        """Delete the copies that were kept in case this attempt started over."""
        for home in copies.homes(self._history.task, self._probe_log.writes):
            files.delete_tree(home / self._history.task.kept.name / start.kept_name(self._attempt.number))

    def _forecast(self, catalog: Catalog, unprotected: dict[str, str]) -> None:
        """Bring the forecast of a restart up to date, and note whether a drill could interrupt the script now."""
        state = (self._newest, self._probe_log.count, self._verdict, unprotected)
        if state != self._forecast_for:
            self._write_outlook(catalog, unprotected)
            self._forecast_for = state
        if self._outlook and self._outlook.way is Way.FIT:
            self.is_ready_for_drill = self._events.has_stepped
        elif self._outlook and self._outlook.path:
            has_gone_on = any(one.is_settled for one in self._probe_log.writes.rounds.values())
            self.is_ready_for_drill = has_gone_on or time.monotonic() - self._changed_at > _QUIET

    def _write_outlook(self, catalog: Catalog, unprotected: dict[str, str]) -> None:
        history = self._history.again()
        chosen = catalog.choose(outlook.needs_epoch(history, self._probe_log)).chosen
        found = outlook.forecast_resume(history, catalog.scan.search, self._probe_log, chosen)
        # A file that is being overwritten is not whole for a moment.
        if found.way is Way.NO_SAVE and catalog.heads and self._outlook:
            found = self._outlook
        if found.way is Way.NO_SAVE and not (self._events.has_stepped or unprotected):
            return
        shown = dict(islice(unprotected.items(), _MOST_UNPROTECTED))
        found = msgspec.structs.replace(found, unprotected=shown, unsaved=self._events.unsaved)
        if found != self._outlook:
            files.replace(self._attempt.folder.outlook, found)
            self._outlook = found

    def _prune(self, catalog: Catalog, is_running: bool, has_completed: bool = False) -> None:
        if not self._may_prune():
            return
        have_metrics_arrived = time.monotonic() - self._changed_at > prune.METRICS_LAG
        state = (self._newest, self._logged_bytes(), have_metrics_arrived)
        if state == self._pruned_for and is_running:
            return
        self._pruned_for = state
        checkpoints = catalog.all()
        self._note_first_epochs(checkpoints)
        scores = Scores(self._history.again(), catalog.scan.logs, checkpoints, has_completed)
        for part in list(prune.surplus(catalog, self._rules, scores, is_running)):
            prune.delete(part)
        if not is_running:
            self._note_unjudged(checkpoints, scores)

    def _may_prune(self) -> bool:
        if not (self._rules.keep_last or self._rules.keep_best):
            return False
        # A script that starts over saves low numbers, which would be deleted in favour of the old ones.
        has_earlier_numbers = any(self.beginning.reached.values())
        return not has_earlier_numbers or bool(self._verdict and self._verdict.went_on)

    def _note_unjudged(self, checkpoints: list[Checkpoint], scores: Scores) -> None:
        """Record that --keep-best found its metric for no checkpoint, if so."""
        numbered = [one for one in checkpoints if one.order]
        if not self._rules.keep_best or not numbered:
            return
        metrics = goals.match_metric(self._rules.keep_best, scores.names)
        if all(scores.metrics_for(one).keys().isdisjoint(metrics) for one in numbered):
            self._record(Unjudged(metrics=sorted(scores.names)[:_MOST_PATHS]))

    def _note_first_epochs(self, checkpoints: list[Checkpoint]) -> None:
        """Record the lowest epochs saved, which show how the script counts even after they are pruned."""
        first = {one.epoch for one in checkpoints if one.epoch is not None and one.epoch <= 2}
        if not first <= set(self._first_epochs):
            self._first_epochs = sorted({*first, *self._first_epochs})
            self._record(FirstSaves(epochs=self._first_epochs))

    def _logged_bytes(self) -> int:
        ranks = {0, self._history.plan.allocation.ranks - 1}
        folder = self._attempt.folder
        return sum(files.size(folder.logged_metrics(rank)) + files.size(folder.seen_metrics(rank)) for rank in ranks)

    def last_sign_of_life(self) -> float:
        """Return when a script that prints nothing last saved or logged. The supervisor's own thread calls this."""
        with _tolerating_file_errors("cannot look for signs of life"):
            events = sum(files.size(path) for path in self._attempt.folder.probe.glob("0-*"))
            heads = Catalog(scan.scan_task(self._history, ProbeLog())).heads
            signs = hash((events, self._logged_bytes(), *((head.path, head.modified) for head in heads)))
            if signs != self._signs_of_life:
                self._signs_of_life = signs
                self._last_sign_at = clock.now()
        return self._last_sign_at

    def state_of_files(self) -> object:
        """Return a value that changes whenever a script that prints nothing saves or logs. No folder is listed."""
        with _tolerating_file_errors("cannot read the size of the metrics files"):
            return self._newest, self._probe_log.count, self._logged_bytes()
        return None

    def has_begun_training(self) -> bool:
        """Return whether the script has stepped, saved or given a metric."""
        if self._events.has_stepped or self._events.has_saved:
            return True
        with _tolerating_file_errors("cannot read the size of the metrics files"):
            return bool(files.size(self._attempt.folder.parsed_metrics(0)) or self._logged_bytes())
        return False

    def has_checkpoint(self) -> bool:
        """Return whether there is anything to resume from, without opening it."""
        if self._outlook and self._outlook.way is not Way.NO_SAVE:
            return True
        with _tolerating_file_errors("cannot look for a checkpoint"):
            return bool(self._take_over().heads or fits.autosaves(self._probe_log))
        return False

    def has_progressed(self) -> bool:
        """Return whether the attempt has added to the job's work. No checkpoint is opened, since time may be short."""
        with _tolerating_file_errors("cannot tell whether the attempt has saved"):
            catalog = self._take_over()
            if self._verdict and not self._verdict.went_on:
                return False
            if any(write.process.attempt == self._attempt.number for write in fits.autosaves(self._probe_log)):
                return True
            finished = list(islice(self._finished_saves(catalog), 2))
            if len(finished) == 1:
                return not self._was_last_slice_in_vain()
            return bool(finished)
        return False

    def _finished_saves(self, catalog: Catalog) -> Iterator[Checkpoint]:
        """Yield the saves of this attempt, without those that the probe saw being cut short."""
        for head in catalog.heads:
            for save in head.series.since(self._attempt.started.file_time):
                if not self._probe_log.writes.is_unfinished(save.path):
                    yield save

    def _was_last_slice_in_vain(self) -> bool:
        """Return whether what the slice before this one saved has turned out to be torn."""
        if len(self._history.attempts) < 2:
            return False
        before = self._history.attempts[-2]
        if not before.ended or before.ended.cause is not Cause.TIME_LIMIT:
            return False
        return before.offered == self.beginning.resuming.point

    def has_failed_on_our_option(self, cause: Cause) -> bool:
        """Return whether the script must run once more, without the resume option that the probe filled in."""
        if self._history.records.first_plan.ancestry.fork:  # It would then train from the start.
            return False
        planned = self.beginning.resuming.outlook
        if cause not in (Cause.CRASHED, Cause.COMPLETED) or planned is None or planned.way is not Way.OPTION:
            return False
        with _tolerating_file_errors("cannot read the probe's last events"):
            self._take_over()
        # A shell script may go on after the probe has stopped one of its programs, and end well.
        if self._events.is_stopped:
            return True
        has_trained = self._events.has_stepped or self._events.has_saved
        return cause is Cause.CRASHED and bool(self._events.filled) and not has_trained

    def conclude(self, outcome: Outcome) -> None:
        """Record whether the attempt resumed, and tidy up, once the ranks have ended. A second call does nothing."""
        if self._is_concluded:
            return
        self._is_concluded = True
        with _tolerating_file_errors("cannot tidy up the checkpoints"):
            catalog = self._take_over()
            self._note_loss(catalog, is_running=False)
            self._note_packages()
            code = self._history.plan.code
            tasks = len(self._history.records.tasks)
            self._note_project(originals.changed_since(code, self._attempt.started.file_time, tasks))
            if self._events.loading:
                self._record(Unloaded(path=self._events.loading))
            elif self._verdict and self._verdict.went_on:
                self._drop_kept()
            if outcome is Outcome.AGAIN:
                return
            self._leave_whole_files(catalog, outcome)
            self._prune(catalog, is_running=False, has_completed=outcome is Outcome.DONE)

    def _leave_whole_files(self, catalog: Catalog, outcome: Outcome) -> None:
        """Undo a save that the task's end cut short, and remove our copies if the task has completed."""
        history = self._history.again()
        if history.attempts[-1].number != self._attempt.number:  # A later attempt has taken over.
            return
        has_started_over = any(isinstance(one.verdict, StartedOver) for one in history.attempts)
        rescue = start.mend(history, self._probe_log, history.attempts[-1], is_complete=outcome is Outcome.DONE)
        if rescue.put_back:
            self._record(Mended(set_aside=rescue.set_aside, put_back=rescue.put_back))
        if outcome is Outcome.DONE:
            copies.remove_all(history.task, catalog.scan, spare_kept=has_started_over)
