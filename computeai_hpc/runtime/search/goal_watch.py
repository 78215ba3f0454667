"""Follow a trial's goal during one attempt, share it with the other trials, and say when the trial should stop."""

import threading
import time
from collections.abc import Callable

import msgspec

from computeai_hpc.common import log
from computeai_hpc.common.units import plural
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.search import length
from computeai_hpc.runtime.search.halving import Halving, Standing
from computeai_hpc.runtime.search.measurements import Measurements, read_measurements
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Event, GoalMissing, Outcome

# All of these are in seconds.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 30
_PATIENCE = 3600  # A first evaluation may take long to come.
_PATIENCE_AFTER_EVALUATION = 60
_AGE_RATIO = 30  # A trial runs past its rung for at most one part in so many of its time.
_WORK_RATIO = 20  # Reading takes at most one part of the time in so many.
_MOST_NAMES = 50


def _was_stopped_early(history: TaskRecords) -> bool:
    return any(attempt.ended and attempt.ended.cause is Cause.STOPPED_EARLY for attempt in history.attempts)


class GoalWatch(threading.Thread):
    """A thread of the supervisor, since reading a script's logs may take long."""

    def __init__(self, history: TaskRecords, goal: Goal, record: Callable[[Event], None]) -> None:
        """Take the task's records, which must show the attempt that has just started."""
        super().__init__(daemon=True)
        self.reason_to_stop = ""
        self._history = history
        self._goal = goal
        self._record = record
        self._folder = history.folder.search
        self._rules = history.plan.stopping
        self._halving = Halving(self._folder, history.index, goal, self._rules)
        # Whoever resumes a trial that was stopped early wants to see its end.
        self._may_stop = self._rules.stop_early and not _was_stopped_early(history)
        self._judged = 0  # The trial had so many measurements when it was last compared.
        self._missing: GoalMissing | None = None
        self._stopped = threading.Event()
        self._looking = threading.Lock()

    def run(self) -> None:
        began = time.monotonic()
        pause = _SHORTEST_PAUSE
        while self._may_stop and not self.reason_to_stop and not self._stopped.wait(pause):
            before = time.monotonic()
            with self._looking, log.on_error("The trial could not be compared with others.", OSError, ComputeAIError):
                self._look(age=before - began)
            now = time.monotonic()
            pause = max(min((now - began) / _AGE_RATIO, _LONGEST_PAUSE), _SHORTEST_PAUSE, _WORK_RATIO * (now - before))

    def _look(self, age: float) -> None:
        found = read_measurements(self._history, self._goal, is_running=True)
        if self._stopped.is_set():  # The next attempt will decide.
            return
        has_evaluated = any(map(goals.is_held_out, found.other_metrics))
        if found.values or age > (_PATIENCE_AFTER_EVALUATION if has_evaluated else _PATIENCE):
            self._note_if_missing(found)
        if len(found.values) == self._judged:
            return
        guessed_length = length.guess_length(length.read_options(self._history), found.rows)
        standing = self._halving.enter_rungs(found.values, guessed_length)
        self._judged = len(found.values)
        if standing:
            self.reason_to_stop = self._explain(standing)

    def _explain(self, standing: Standing) -> str:
        when = f"After {plural(standing.rung, 'measurement')} of {self._goal.metric}"
        if standing.has_diverged:
            return f"{when}, that was NaN or infinite."
        return f"{when}, it was in place {standing.place} of {len(standing.scores)}, and only the best third go on."

    def _note_if_missing(self, found: Measurements) -> None:
        missing = GoalMissing(is_missing=not found.values, metrics=found.other_metrics[:_MOST_NAMES])
        if missing != self._missing and (missing.is_missing or self._missing):
            self._missing = missing
            self._record(missing)

    def stop(self) -> None:
        self._stopped.set()

    def conclude(self, outcome: Outcome) -> None:
        """Leave the result of a trial that has ended to the trials that come after it."""
        self.stop()
        if outcome is Outcome.AGAIN:
            return
        with self._looking, log.on_error("The trial's result could not be shared.", OSError, ComputeAIError):
            found = read_measurements(self._history, self._goal, is_running=False)
            if found.values or outcome is Outcome.DONE:
                self._note_if_missing(found)
            if self._rules.stop_early:
                self._share_rungs(found.values, outcome)
            self._tell_sampler(found.values, outcome)

    def _share_rungs(self, values: list[float | None], outcome: Outcome) -> None:
        self._halving.enter_rungs(values)
        if values and outcome is Outcome.DONE:
            self._folder.add_length(self._history.index, len(values))

    def _tell_sampler(self, values: list[float | None], outcome: Outcome) -> None:
        trial = self._history.records.values.read_trial(self._history.index)
        if trial is None:
            return
        finite = [value for value in values if value is not None]
        best = (min if self._goal.lowest else max)(finite, default=None)
        ended = msgspec.structs.replace(trial, outcome=outcome, measurements=len(values), best=best)
        self._history.records.values.write_trial(self._history.index, ended)
