"""Asynchronous successive halving. A trial passes a rung only if it is in the best third of those that came there.

A rung is a number of measurements of the goal. No trial waits for another, so each decides once, when it arrives.
"""

import math
from typing import NamedTuple

from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.search import StopRules
from computeai_hpc.storage.workspace.search import SearchRecords

_FACTOR = 3
_FEWEST_RIVALS = 3
# A trial's length shows which rungs are too early to tell, and too late to save much.
_EARLIEST_SHARE = 1 / 27
_LATEST_SHARE = 0.6


class Standing(NamedTuple):
    """Where a trial stands among all that have come to a rung."""

    rung: int
    place: int  # The best is 1. Trials with equal scores share the better place.
    trials: int
    has_diverged: bool

    @property
    def goes_on(self) -> bool:
        if self.trials < _FEWEST_RIVALS:
            return True
        return not self.has_diverged and self.place <= math.ceil(self.trials / _FACTOR)


def list_rungs(measurements: int, first_rung: int) -> list[int]:
    """Return the rungs that a trial with so many measurements has reached."""
    rungs = []
    rung = first_rung
    while rung <= measurements:
        rungs.append(rung)
        rung *= _FACTOR
    return rungs


def score(values: list[float | None], goal: Goal) -> float:
    """Return a number that is lower for a better trial: its best value so far, unless it has become NaN."""
    if values[-1] is None:
        return math.inf
    return min(goal.rank({goal.metric: value}) for value in values)


class Halving:
    """One trial's part in the halving."""

    def __init__(self, folder: SearchRecords, task: int, goal: Goal, rules: StopRules) -> None:
        self._folder = folder
        self._task = task
        self._goal = goal
        self._rules = rules
        self._entered: set[int] = set()

    def enter_rungs(self, values: list[float | None], guessed_length: float | None = None) -> Standing | None:
        """Enter the trial at each rung that it has newly reached. Return its standing if it should be stopped."""
        losing = None
        for rung in list_rungs(len(values), self._rules.first_rung):
            if rung in self._entered:
                continue
            standing = self._enter(rung, score(values[:rung], self._goal))
            self._entered.add(rung)
            if standing and not standing.goes_on and self._is_worth_stopping(rung, len(values), guessed_length):
                losing = losing or standing
        return losing

    def _enter(self, rung: int, own: float) -> Standing | None:
        """Record the score and return the standing, or None if an earlier attempt has passed this rung."""
        if self._task in self._folder.read_rung(rung):
            return None
        self._folder.add_to_rung(rung, self._task, own)
        # The rung is read after the write, so that of two trials that come together, one sees the other.
        scores = self._folder.read_rung(rung) | {self._task: own}
        better = sum(other < own for other in scores.values())
        return Standing(rung, better + 1, len(scores), has_diverged=own == math.inf)

    def _is_worth_stopping(self, rung: int, measurements: int, guessed_length: float | None) -> bool:
        length = self._folder.read_length()
        if self._rules.stop_after:
            return length is None or measurements < length
        if length is None:
            return rung >= (guessed_length or 0) * _EARLIEST_SHARE
        return rung >= length * _EARLIEST_SHARE and measurements <= length * _LATEST_SHARE
