"""An attempt whose ranks the supervisor starts itself, through srun or as local processes."""

import os
from typing import TYPE_CHECKING

from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.supervisor import causes, ending, fault_reports, launching
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.decision import Decision, is_failure
from computeai_hpc.runtime.supervisor.rank_monitor import RankMonitor
from computeai_hpc.spec.job_kinds import INFERS
from computeai_hpc.storage.workspace.records import Cause, Ended, Fault, NodeFault, Outcome, RankExit

if TYPE_CHECKING:
    from computeai_hpc.runtime.search.trial import TrialWatch

_MOST_RANKS_LOGGED = 20


class RankAttempt(Attempt):
    """Call `run`, see to the job's requeue if it needs one, and then call `close`."""

    _to_close: tuple[RankMonitor, CheckpointMonitor, Ended] | None = None
    _trial: "TrialWatch | None" = None

    def run(self) -> Ended:
        """Run the ranks, and record and return the ending. They may still be saving if Slurm is ending the job."""
        try:
            self._choose_values()
            checkpoints = self.prepare()
            launching.write_launcher_files(self)
            ranks = RankMonitor(self, launching.make_launcher_commands(self), checkpoints)
        except (OSError, ComputeAIError) as error:
            return self._end_unstarted(error)
        checkpoints.start()
        self._watch_trial(ranks)
        while ranks.are_running and not self._must_hurry(ranks):
            ranks.step()
        ranks.take_signals()
        checkpoints.stop()
        ended = self._conclude(ranks, checkpoints)
        self._to_close = (ranks, checkpoints, ended)
        return ended

    def close(self) -> None:
        """Wait for ranks that Slurm still allows to save, and then tidy up the checkpoints."""
        if self._to_close is None:
            return
        ranks, checkpoints, ended = self._to_close
        ranks.close()
        if self._trial:
            self._trial.settle_budget()
        checkpoints.conclude(ended.outcome)

    def _choose_values(self) -> None:
        if self.history.records.values.has_sampler:
            from computeai_hpc.runtime.search import sampling

            sampling.choose_values(self.history)

    def _watch_trial(self, ranks: RankMonitor) -> None:
        if self.plan.goal or self.plan.stopping.budget:
            from computeai_hpc.runtime.search.trial import TrialWatch

            self._trial = TrialWatch(self, ranks)

    def _prepare_to_end(self, cause: Cause, outcome: Outcome) -> str:
        if self._trial is None:
            return ""
        self._trial.conclude(outcome)
        return self._trial.reason_to_stop if cause is Cause.STOPPED_EARLY else ""

    def _must_hurry(self, ranks: RankMonitor) -> bool:
        """Return whether Slurm is ending a job that may need a requeue, which must come before Slurm's SIGKILL."""
        return self.signals.terminated and ranks.stop_cause is not Cause.CANCELLED

    def _end_unstarted(self, error: Exception) -> Ended:
        log.warning("The ranks could not be started.", error=error)
        cause = causes.classify_failed_start(error)
        if fault_reports.is_broken_mount(error, self.allocation):
            cause = Cause.BAD_NODE
            self.fault = NodeFault(kind=Fault.FILES, nodes=[os.environ["SLURMD_NODENAME"]], evidence=str(error))
        return self.end(cause, self.decide(cause, progressed=False), detail=str(error))

    def _conclude(self, ranks: RankMonitor, checkpoints: CheckpointMonitor) -> Ended:
        _log_exits(ranks.exits)
        cause, failure, self.fault = ending.diagnose(self, ranks)
        self.has_lost_output = any(rank_exit.disk_full for rank_exit in ranks.exits)
        if cause is Cause.COMPLETED:
            ranks.record_missed_rendezvous()
        if failure and not self.fault and self.plan.gives_up_with(failure.code):
            log.debug("Exit status %d means that no other attempt would help.", failure.code)
            return self.end(cause, Decision(Outcome.FAILED), failure)
        if checkpoints.has_failed_on_our_option(cause):
            return self.end(Cause.CRASHED, Decision(Outcome.AGAIN), failure, option_crashed=True)
        progressed = self._has_progressed(cause, checkpoints)
        self.was_in_vain = cause is Cause.TIME_LIMIT and not progressed
        decision = self.decide(cause, progressed)
        if self._may_tidy_first(cause, decision):
            checkpoints.conclude(decision.outcome)
        # If no rank has reported a failure, only srun's own output can explain one.
        detail = ranks.srun_output.strip() if failure is None and is_failure(cause) else ""
        return self.end(cause, decision, failure, detail)

    def _has_progressed(self, cause: Cause, checkpoints: CheckpointMonitor) -> bool:
        """Return whether the attempt has added to the job's work. Look only if the decision depends on that."""
        progress_counts = cause is Cause.TIME_LIMIT or self.fault is not None
        if progress_counts and INFERS in self.plan.program.variables:
            from computeai_hpc.storage.inference.records import InferenceFolder

            return InferenceFolder(self.history.folder).has_progressed(self.history.index, self.folder.number)
        return progress_counts and checkpoints.has_progressed()

    def _may_tidy_first(self, cause: Cause, decision: Decision) -> bool:
        """Return whether to tidy up before the ending is recorded, so that whoever waits finds the files in order."""
        is_time_short = cause is Cause.TIME_LIMIT or self.signals.terminated
        return decision.outcome is not Outcome.AGAIN and not is_time_short


def _log_exits(exits: list[RankExit]) -> None:
    """Log one line for each way in which ranks have exited. A line for each rank would slow down a large job."""
    ranks_by_exit: dict[tuple[int, bool], list[int]] = {}
    for rank_exit in exits:
        ranks_by_exit.setdefault((rank_exit.code, rank_exit.stopped), []).append(rank_exit.rank)
    for (code, was_stopped), ranks in ranks_by_exit.items():
        how = "after being told to stop" if was_stopped else "by themselves"
        some = sorted(ranks)[:_MOST_RANKS_LOGGED]
        log.debug("Ranks that exited with status %d %s: %s (%d in all).", code, how, some, len(ranks))
