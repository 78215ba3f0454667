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
    own: float
    scores: dict[int, float]  # These are by task, and a lower one is better.

    @property
    def place(self) -> int:
        """Return 1 for the best trial. Trials with equal scores share the better place."""
        return sum(other < self.own for other in self.scores.values()) + 1

    @property
    def has_diverged(self) -> bool:
        return self.own == math.inf

    @property
    def goes_on(self) -> bool:
        if len(self.scores) < _FEWEST_RIVALS:
            return True
        return not self.has_diverged and self.place <= len(self.list_leaders())

    def list_leaders(self) -> list[int]:
        """Return the tasks of the best third."""
        ranked = sorted(self.scores, key=self.scores.__getitem__)
        return ranked[: math.ceil(len(ranked) / _FACTOR)]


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
        standing = None
        # Buffered output brings several rungs at once, and then the last of them says the most.
        for rung in list_rungs(len(values), self._rules.first_rung):
            if rung not in self._entered:
                standing = self._enter(rung, score(values[:rung], self._goal))
                self._entered.add(rung)
        if standing is None or standing.goes_on:
            return None
        length = self._choose_length(standing, guessed_length)
        if length is None:
            return standing
        is_too_early = not self._rules.stop_after and standing.rung < length * _EARLIEST_SHARE
        is_too_late = length * _LATEST_SHARE < len(values) <= length
        return None if is_too_early or is_too_late else standing

    def _enter(self, rung: int, own: float) -> Standing | None:
        """Record the score and return the standing, or None if an earlier attempt has passed this rung."""
        if self._task in self._folder.read_rung(rung):
            return None
        self._folder.add_to_rung(rung, self._task, own)
        # The rung is read after the write, so that of two trials that come together, one sees the other.
        return Standing(rung, own, self._folder.read_rung(rung) | {self._task: own})

    def _choose_length(self, standing: Standing, guessed: float | None) -> float | None:
        """Return how many measurements a good trial has. A bad one may have given up early by itself."""
        lengths = self._folder.read_lengths()
        of_leaders = [lengths[task] for task in standing.list_leaders() if task in lengths]
        if of_leaders:
            return max(of_leaders)
        return max([guessed or 0, *lengths.values()]) or None
