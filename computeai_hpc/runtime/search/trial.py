"""All that an attempt does because its job has a goal or a budget."""

from computeai_hpc.runtime.search.budget import Budget
from computeai_hpc.runtime.search.goal_watch import GoalWatch
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.rank_monitor import RankMonitor
from computeai_hpc.storage.workspace.records import Cause, Outcome

_CHECK_EVERY = 0.1  # So many seconds lie between looks at what the goal's thread has decided.


class TrialWatch:
    """Stops the ranks of a trial that has lost, or whose sweep has spent its budget."""

    def __init__(self, attempt: Attempt, ranks: RankMonitor) -> None:
        self._plan = attempt.plan
        self._ranks = ranks
        self._goal: GoalWatch | None = None
        self._budget: Budget | None = None
        if self._plan.goal:
            self._goal = GoalWatch(attempt.history.again(), self._plan.goal, attempt.record)
            self._goal.start()
        if self._plan.stopping.stop_early:
            self._check_goal()
        if self._plan.stopping.budget:
            self._budget = Budget(attempt, ranks.timers, ranks.stop)
            self._budget.check()

    @property
    def reason_to_stop(self) -> str:
        """Return why the trial has lost, or nothing if it has not."""
        return self._goal.reason_to_stop if self._goal else ""

    def _check_goal(self) -> None:
        if self._ranks.stop_cause:
            return
        if self.reason_to_stop:
            self._ranks.stop(Cause.STOPPED_EARLY, self._plan.recovery.save_seconds)
        else:
            self._ranks.timers.after(_CHECK_EVERY, self._check_goal)

    def conclude(self, outcome: Outcome) -> None:
        """Share the trial's result. This comes before its ending is recorded, so that whoever waits finds both."""
        if self._goal:
            self._goal.conclude(outcome)
        if not self._ranks.are_running:
            self.settle_budget()

    def settle_budget(self) -> None:
        """Close the claim on the budget, once the ranks have ended."""
        if self._budget:
            self._budget.settle()
