"""What every attempt at a task has in common: it picks a checkpoint, and records its start and its ending."""

import os
import threading
import time

import msgspec

from computeai_hpc import __version__
from computeai_hpc.common import files, log
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.registration import pending
from computeai_hpc.runtime.supervisor import causes, clock, fault_reports, inputs, slices, working_folder
from computeai_hpc.runtime.supervisor.allocations import granted
from computeai_hpc.runtime.supervisor.decision import AttemptCounts, Decision, decide
from computeai_hpc.runtime.supervisor.lifecycles.base import Lifecycle
from computeai_hpc.runtime.supervisor.node_faults import EndedAttempt, count_in_a_row
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import (
    Cause,
    Ended,
    Event,
    Heartbeat,
    Limit,
    NodeFault,
    Outcome,
    RankExit,
    ResumePoint,
    Resuming,
    Started,
    Stopping,
)

_PAUSES_BEFORE_REWRITE = (0.2, 0.8, 2)
_RESERVE = 64 * 1024  # So many bytes are held through an attempt, so that its ending can be recorded on a full disk.
_LONGEST_HEARTBEAT_INTERVAL = 60


def _count_attempts(history: TaskRecords, request: int, cause: Cause, seconds: float) -> tuple[list[Cause], float]:
    """Return the causes and the seconds that count against a submission, with those of the attempt just ended."""
    endings = [attempt.ended for attempt in history.list_attempts(request) if attempt.ended and not attempt.is_spare]
    # An ending that computeai brought about itself is not held against the job.
    counted = [ended.cause for ended in endings if ended.cause is not Cause.DRILL and not ended.option_crashed]
    return [*counted, cause], sum(ended.seconds for ended in endings) + seconds


def close_unended_attempt(history: TaskRecords, lifecycle: Lifecycle) -> TaskRecords:
    """Record the ending of the last attempt, if its supervisor was killed. Return the task's records after that."""
    attempt = next((attempt for attempt in reversed(history.attempts) if not attempt.is_spare), None)
    if attempt is None or attempt.ended or lifecycle.may_still_run(history, attempt):
        return history
    request = attempt.started.request
    cause = _infer_cause(history, attempt)
    seconds = attempt.seconds
    counted, total_seconds = _count_attempts(history, request, cause, seconds)
    counts = AttemptCounts(counted, total_seconds, progressed=True)
    outcome, limit = decide(counts, history.submissions[request].plan.recovery, lifecycle.rules)
    ended = Ended(cause=cause, outcome=outcome, limit=limit, time=attempt.started.time + seconds, seconds=seconds)
    log.debug("Attempt %d of %s has recorded no ending. %s", attempt.number, history.name, _describe_ending(ended))
    files.replace(attempt.folder.closed, ended)
    return history.again()


def _infer_cause(history: TaskRecords, attempt: AttemptRecords) -> Cause:
    """Return the likeliest cause for the end of an attempt whose supervisor was killed."""
    stopping = attempt.last(Stopping)
    if stopping:
        return stopping.cause
    logged = causes.in_slurm_log(history.scheduler_log(attempt))
    if logged:
        return logged
    # If nothing was logged and Slurm has started the job again by itself, the node died.
    if attempt.started.request == history.number:
        return Cause.NODE_FAILURE
    return Cause.LOST


def _describe_ending(ended: Ended) -> str:
    sentences = [f"Cause: {ended.cause}, after {ended.seconds:.0f} s.", f"Decision: {ended.outcome}."]
    if ended.limit:
        sentences.append(f"Limit reached: {ended.limit}.")
    if ended.spare:
        sentences.append("An earlier job of this service is still serving.")
    if ended.option_crashed:
        sentences.append("The script failed on the resume option that was filled in.")
    if ended.fault:
        sentences.append(f"Fault of {', '.join(ended.fault.nodes) or 'no one node'}: {ended.fault.kind}.")
    return " ".join(sentences)


def _log_checkpoint_choice(resuming: Resuming) -> None:
    point = resuming.point
    if point:
        log.debug("Checkpoint: %s (epoch %s, step %s).", point.path, point.epoch, point.step)
    else:
        log.debug("Checkpoint: none.")
    if resuming.outlook:
        log.debug("Way to resume: %s, from %s.", resuming.outlook.way, resuming.outlook.path)
    if resuming.set_aside or resuming.put_back:
        log.debug("Set aside: %s. Put back: %s.", resuming.set_aside, resuming.put_back)


class Attempt:
    """One attempt at a task. Making it creates its folder and records its start. A subclass runs it."""

    def __init__(self, history: TaskRecords, lifecycle: Lifecycle) -> None:
        self.history = history
        self.plan = history.plan
        self.lifecycle = lifecycle
        self.allocation = lifecycle.allocation
        self.signals = lifecycle.signals
        self.began = clock.now()
        self.folder = history.task.attempt(max(history.task.attempt_numbers(), default=0) + 1)
        self.folder.path.mkdir(parents=True)
        self.point: ResumePoint | None = None
        self.unrecorded: list[Event] = []  # These could not be written, and are tried again with the next event.
        self.has_lost_output = False
        self.was_in_vain = False
        self.fault: NodeFault | None = None
        self._recording = threading.Lock()
        self._reserve = self.folder.path / ".reserve"
        self._last_seen_request = max(history.records.requests)
        log.start(self.folder.supervisor_log)
        self.allocation.begin_attempt()
        self._record_start()

    def _record_start(self) -> None:
        allocation = self.allocation
        started = Started(
            request=self.history.number,
            time=time.time(),
            file_time=self.folder.path.stat().st_mtime,
            version=__version__,
            ranks=self.plan.allocation.ranks,
            slurm_id=allocation.slurm_id,
            own_id=os.environ["SLURM_JOB_ID"] if allocation.slurm_id else None,
            restarts=allocation.restarts,
            nodes=allocation.nodes,
            granted=granted.read(self.plan, os.environ) if allocation.slurm_id else None,
            snapshot=self.plan.code.snapshot,
            log_start=allocation.scheduler_log.start,
        )
        stdout = self.lifecycle.locate_stdout()
        if stdout:
            stderr = allocation.scheduler_log.path
            started = msgspec.structs.replace(
                started, stdout=str(stdout), stdout_start=files.size(stdout), stderr=str(stderr)
            )
        files.append(self.folder.events, started)
        log.debug("Attempt %d of %s has started on %s.", self.folder.number, self.history.name, allocation.nodes)
        if allocation.slurm_id:
            log.debug("Slurm job: %s. Restarts so far: %d.", allocation.slurm_id, allocation.restarts)

    @property
    def seconds(self) -> float:
        """Return how long the attempt has run."""
        return clock.now() - self.began

    @property
    def heartbeat_interval(self) -> float:
        return min(1 + self.seconds / 10, _LONGEST_HEARTBEAT_INTERVAL)

    def write_heartbeat(self) -> None:
        """Record how long the attempt has run, in case the supervisor is killed."""
        files.replace(self.folder.heartbeat, Heartbeat(seconds=self.seconds))

    def record(self, *events: Event) -> None:
        """Append events to the attempt's records. Any thread may call this."""
        with self._recording:
            self.unrecorded += events
            try:
                files.append(self.folder.events, *self.unrecorded)
                self.unrecorded.clear()
            except OSError as error:
                kinds = ", ".join(type(event).__name__ for event in self.unrecorded)
                log.warning("These events could not be recorded: %s.", kinds, error=error)
                files.report_unwritten(self.folder.events, error)

    def record_stopping(self, cause: Cause) -> None:
        """Record why the attempt is about to end, since Slurm may kill the supervisor before the ranks have ended."""
        self.record(Stopping(cause=cause))
        log.debug("The attempt is being stopped: %s.", cause)

    def prepare(self) -> CheckpointMonitor:
        """Make the task's folders and choose its checkpoint. Return the monitor of its checkpoints, not yet started."""
        self._reserve.write_bytes(os.urandom(_RESERVE))
        working_folder.prepare(self.history)
        inputs.prepare(self.history)
        checkpoints = CheckpointMonitor(self.history.again(), self.folder.number, self.record)
        resuming = checkpoints.beginning.resuming
        self.point = resuming.point
        self.record(resuming)
        _log_checkpoint_choice(resuming)
        return checkpoints

    def is_cancelled(self) -> bool:
        """Return whether the records ask this attempt to stop.

        Any later request for this task counts, because only a task that has ended can be resumed.
        """
        if not files.exists(self.history.folder.request(self._last_seen_request + 1)):
            return False
        now = self.history.again()
        if now.cancelled or now.number != self.history.number:
            return True
        self._last_seen_request = max(now.records.requests)
        return False

    def decide(self, cause: Cause, progressed: bool) -> Decision:
        """Return what the decision table says, if the attempt ends now for this cause."""
        seconds = self.seconds
        rules = self.lifecycle.rules
        same_faults = 0
        if self.fault:
            attempts = fault_reports.list_earlier_attempts(self.history, self.folder.number, self.point)
            attempts.append(EndedAttempt(self.fault, seconds, progressed))
            same_faults = count_in_a_row(attempts, rules.saves_checkpoints)
        counted, total_seconds = _count_attempts(self.history, self.history.number, cause, seconds)
        log.debug(
            "Endings that count: %s. Retries allowed: %d. Time used: %.0f s.",
            ", ".join(counted),
            self.plan.recovery.retries,
            total_seconds,
        )
        counts = AttemptCounts(counted, total_seconds, progressed, same_faults, slices.was_short(self.plan, seconds))
        return decide(counts, self.plan.recovery, rules)

    def end(
        self,
        cause: Cause,
        decision: Decision,
        failure: RankExit | None = None,
        detail: str = "",
        option_crashed: bool = False,
    ) -> Ended:
        """Record and return the attempt's ending. If it cannot be written, it stays in `unrecorded`."""
        self._reserve.unlink(missing_ok=True)
        detail = self._prepare_to_end(cause, decision.outcome) or detail
        is_spare = self._is_spare(cause, decision)
        if is_spare:
            decision = Decision(Outcome.AGAIN)
        if failure:
            failure = msgspec.structs.replace(failure, tail=causes.excerpt(failure.tail))
        ended = Ended(
            cause=cause,
            outcome=decision.outcome,
            limit=decision.limit,
            spare=is_spare,
            option_crashed=option_crashed,
            time=time.time(),
            file_time=self.folder.path.stat().st_mtime,
            seconds=self.seconds,
            failure=failure,
            fault=self.fault,
            detail=detail,
            in_vain=self.was_in_vain,
            lost_output=self.has_lost_output,
        )
        has_result = cause is Cause.COMPLETED or decision.outcome is Outcome.STOPPED
        if has_result and not pending.mark_pending(self.history):
            ended = msgspec.structs.replace(ended, uncatalogued=True)
        self._report_fault(decision)
        log.debug("The attempt has ended. %s", _describe_ending(ended))
        self.record(ended)
        # Quotas are often counted with a delay, so the space of the reserve may take a moment to come free.
        for pause in _PAUSES_BEFORE_REWRITE:
            if self.unrecorded:
                time.sleep(pause)
                self.record()
        return ended

    def _prepare_to_end(self, cause: Cause, outcome: Outcome) -> str:
        """Do whatever must come before the record of the ending. Return a reason for that record, or nothing."""
        return ""

    def _is_spare(self, cause: Cause, decision: Decision) -> bool:
        """Return whether the attempt ends before it has relieved an earlier job, so that its ending does not count."""
        if decision.outcome is Outcome.DONE or cause is Cause.HANDED_OVER:
            return False
        return self.lifecycle.has_running_predecessor(self.history, self.folder.number)

    def _report_fault(self, decision: Decision) -> None:
        if self.fault is None:
            return
        if decision.limit is Limit.SAME_FAULT:
            fault_reports.clear_nodes(self.history, self.allocation, self.fault)
        else:
            fault_reports.avoid_nodes(self.history, self.allocation, self.folder.number, self.fault)
