"""--budget. Each attempt claims its time before it uses it, so that the trials together cannot spend too much."""

from collections.abc import Callable
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.supervisor import clock
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.timers import Timers
from computeai_hpc.storage.workspace.history import JobRecords, TaskRecords
from computeai_hpc.storage.workspace.records import Cause
from computeai_hpc.storage.workspace.search import Claim, count_gpu_seconds

_SHARE_AHEAD = 0.05  # The running trials together claim so much of the budget in advance, which may go unspent.
# All of these are in seconds.
_SHORTEST_LEAD = 4
_LONGEST_INTERVAL = 60
_TIME_TO_END = 1


class Budget:
    """Renews one attempt's claim, and stops the ranks once the claims of all attempts exceed the budget."""

    def __init__(self, attempt: Attempt, timers: Timers, stop: Callable[[Cause, float], None]) -> None:
        """Take `stop`, which stops the ranks for a cause and kills them after so many seconds."""
        self._attempt = attempt
        self._timers = timers
        self._stop = stop
        history = attempt.history
        self._folder = history.folder.search
        self._budget = attempt.plan.stopping.budget or 0
        self._gpus = attempt.plan.allocation.gpus
        self._save_seconds = attempt.plan.recovery.save_seconds
        allocation = attempt.allocation
        job = allocation.slurm_id or f"local-{history.number}-{history.part(history.number)}"
        self._holder = f"{job}-{allocation.restarts}"
        self._claim: Claim | None = None
        self._has_closed_sweep = False
        self._known: dict[str, Claim] = {}
        self._lead: float = _SHORTEST_LEAD  # A claim reaches so far ahead: to the next check, and through a last save.

    def check(self) -> None:
        """Claim more time, or else stop the ranks within the time that is claimed already."""
        may_run_until = self._claim.end if self._claim else clock.now()
        # Without a claim the cap could not hold, so a trial that cannot write one stops too.
        is_granted = False
        try:
            is_granted = self._renew()
        except OSError as error:
            log.warning("The sweep's budget could not be read or claimed.", error=error)
            if clock.now() + self._lead / 2 < may_run_until:
                self._timers.after(1, self.check)
                return
        if is_granted:
            self._timers.after(min(self._lead / 3, _LONGEST_INTERVAL), self.check)
            self._lead = self._choose_lead()
        else:
            self._stop(Cause.BUDGET, max(may_run_until - clock.now() - _TIME_TO_END, 0.1))

    def _renew(self) -> bool:
        """Return whether the budget has room for a longer claim. If it has none, keep later trials from starting."""
        earlier = self._claim
        self._write_claim(clock.now() + self._lead, is_open=True)
        # A listing may miss a name that is being renamed, so the claims of earlier listings are remembered.
        self._known |= {claim.attempt: claim for claim in self._folder.read_claims()}
        claimed = count_gpu_seconds(list(self._known.values()))
        if claimed + self._attempt.plan.stopping.unclaimed <= self._budget:
            return True
        self._write_claim(earlier.end if earlier else clock.now(), is_open=True)
        self._close_sweep()
        return False

    def _choose_lead(self) -> float:
        running = {claim.holder: claim.gpus for claim in self._known.values() if claim.is_open}
        fair_share = _SHARE_AHEAD * self._budget / max(sum(running.values()), self._gpus)
        longest = _LONGEST_INTERVAL + self._save_seconds + _TIME_TO_END
        return max(min(fair_share, longest), _SHORTEST_LEAD)

    def _write_claim(self, end: float, is_open: bool) -> None:
        attempt = self._attempt
        name = f"{attempt.history.index}-{attempt.folder.number}"
        claim = Claim(self._holder, name, self._gpus, attempt.began, end, is_open)
        self._folder.write_claim(claim, self._claim)
        self._claim = claim

    def _close_sweep(self) -> None:
        """Mark the budget as spent, so that no other attempt begins."""
        history = self._attempt.history
        with suppress(FileExistsError):
            history.folder.budget_spent(history.number).touch(exist_ok=False)
            self._has_closed_sweep = True

    def settle(self) -> None:
        """Give back what the attempt has claimed and not used. The attempt that met the limit empties the queue."""
        with log.on_error("The attempt's claim on the budget could not be closed.", OSError, ComputeAIError):
            self._write_claim(clock.now(), is_open=False)
            if self._has_closed_sweep:
                self._has_closed_sweep = False
                self._attempt.allocation.cancel_waiting(_list_needless_jobs(self._attempt.history))


def _list_needless_jobs(history: TaskRecords) -> list[str]:
    """Return the Slurm jobs that would only start and leave. One whose node has died must still record that."""
    needless: set[str] = set()
    needed: set[str] = set()
    for task in JobRecords(history.folder).task_records():
        last_id = task.list_slurm_ids(task.number)[-1:]
        if task.is_out_of_budget:
            needless.update(last_id)
        elif not task.recorded_ending:
            needed.update(last_id)
    return sorted(needless - needed)
