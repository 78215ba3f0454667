"""One per allocation: picks the checkpoint, runs an attempt, and decides: done, failed or again."""

import os
import signal
import time
from contextlib import suppress

import msgspec

from computeai_hpc import __version__
from computeai_hpc.runtime import causes, variables, working_folder
from computeai_hpc.runtime.channel import Hello, Launch, Signals
from computeai_hpc.runtime.checkpoints.keeper import Keeper
from computeai_hpc.runtime.decision import INTERRUPTIONS, Tally, decide, is_failure
from computeai_hpc.runtime.hosts import Host, LocalHost, SlurmHost
from computeai_hpc.runtime.watch import Watch
from computeai_hpc.workspace import files
from computeai_hpc.workspace.history import Attempt, History
from computeai_hpc.workspace.layout import AttemptFolder, JobFolder
from computeai_hpc.workspace.records import (
    Cause,
    Ended,
    Event,
    Outcome,
    RankExit,
    ResumePoint,
    Resuming,
    Started,
    Stopping,
)

_RESERVE = 64 * 1024  # held through an attempt, so that its ending can be recorded on a full disk


def supervise(job: JobFolder, request: int) -> int:
    """The exit status: 0 only on completion, so that `afterok` means what it says."""
    signals = Signals(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
    plan = History(job).submissions[request].plan
    host: Host = SlurmHost(plan, job, request) if plan.scheduler == "slurm" else LocalHost(plan)
    while True:
        history = History(job)
        if history.attempts and not history.attempts[-1].ended and history.number == request:
            _close(history, history.attempts[-1])
            history = History(job)
        earlier = history.attempts_of(request)
        outcome = earlier[-1].ended.outcome if earlier and earlier[-1].ended else Outcome.AGAIN
        if history.cancelled or history.number != request or outcome is not Outcome.AGAIN:
            # Slurm, the user or our own earlier self has requeued a job that is over.
            return 0 if outcome is Outcome.DONE else 1
        status = Supervisor(history, host, signals).run()
        if status is not None:
            return status


def _tally(attempts: list[Attempt], cause: Cause, seconds: float, progressed: bool) -> Tally:
    earlier = [attempt.ended for attempt in attempts if attempt.ended]
    return Tally([*(e.cause for e in earlier), cause], sum(e.seconds for e in earlier) + seconds, progressed)


def _close(history: History, attempt: Attempt) -> None:
    """Record the end of an attempt whose supervisor was killed."""
    started, stopping = attempt.started, attempt.last(Stopping)
    log = files.read_text(history.folder.scheduler_log(started.slurm_id), started.log_start)
    # With no word from anyone, and Slurm starting the job again by itself, the node died.
    silent = Cause.NODE_FAILURE if started.request == history.number else Cause.LOST
    cause = (stopping.cause if stopping else causes.in_slurm_log(log)) or silent
    tally = _tally(history.attempts_of(started.request), cause, attempt.seconds, progressed=True)
    outcome, limit = decide(tally, history.submissions[started.request].plan.recovery)
    ended = Ended(
        cause=cause,
        outcome=outcome,
        limit=limit,
        time=started.time + attempt.seconds,
        seconds=attempt.seconds,
    )
    files.replace(attempt.folder.closed, ended)


class Supervisor:
    def __init__(self, history: History, host: Host, signals: Signals) -> None:
        self._history, self._host, self._signals = history, host, signals
        self._plan, self._task = history.plan, history.task
        self._earlier = history.attempts_of(history.number)
        self._began = time.monotonic()
        self._folder = self._claim_attempt()
        self._reserve = self._folder.path / ".reserve"
        self._point: ResumePoint | None = None
        self._resume_args: list[str] = []

    def _claim_attempt(self) -> AttemptFolder:
        folder = self._task.attempt(max(self._task.attempt_numbers(), default=0) + 1)
        folder.path.mkdir(parents=True)
        started = Started(
            request=self._history.number,
            time=time.time(),
            file_time=folder.path.stat().st_mtime,
            version=__version__,
            ranks=self._plan.allocation.ranks,
            slurm_id=self._host.slurm_id,
            restarts=self._host.restarts,
            nodes=self._host.nodes,
            snapshot=self._plan.code.snapshot,
            log_start=files.size(self._task.job.scheduler_log(self._host.slurm_id)),
        )
        files.append(folder.events, started)
        return folder

    def _record(self, event: Event) -> None:
        with suppress(OSError):
            files.append(self._folder.events, event)

    def run(self) -> int | None:
        """The job's exit status, or None to go on in this allocation."""
        try:
            keeper = self._prepare()
            watch = self._watch(keeper)
        except OSError as error:
            cause = Cause.DISK_FULL if error.errno in files.FULL else Cause.NOT_STARTED
            return None if self._end(cause, detail=str(error)).outcome is Outcome.AGAIN else 1
        keeper.start()
        # Once Slurm is ending the job, the way back must be asked for before it kills us.
        while watch.running and not (watch.terminated and watch.cause is not Cause.CANCELLED):
            watch.step()
        watch.take_signals()
        progressed = keeper.finish()
        cause, failure = self._diagnose(watch)
        if cause is Cause.COMPLETED:
            watch.note_if_apart()
        detail = watch.said.strip() if failure is None and is_failure(cause) else ""
        ended = self._end(cause, progressed, failure, detail)
        status = self._act(ended, watch)
        watch.close()
        return status

    def _prepare(self) -> Keeper:
        self._reserve.write_bytes(os.urandom(_RESERVE))
        working_folder.prepare(self._history)
        keeper = Keeper(History(self._task.job), self._folder, self._record)
        self._point, set_aside = keeper.choose()
        wanted = self._plan.checkpoints.resume_args
        fillable = self._point is None or variables.can_fill(wanted, self._point)
        self._resume_args = wanted if fillable else []
        self._record(Resuming(point=self._point, set_aside=set_aside, args_unfilled=not fillable))
        if self._plan.program.setup:
            script = variables.setup_script(self._plan.program.setup, self._task)
            self._folder.setup.write_text(script, encoding="utf-8")
        return keeper

    def _watch(self, keeper: Keeper) -> Watch:
        total = self._plan.recovery.total_seconds
        return Watch(
            self._plan,
            self._host,
            self._folder,
            self._signals,
            began=self._began,
            budget=total and total - sum(attempt.seconds for attempt in self._earlier),
            record=self._record,
            launch=self._launch,
            last_saved=keeper.last_sign_of_life,
            is_cancelled=self._is_cancelled,
        )

    def _is_cancelled(self) -> bool:
        """Any later request counts: only a job that has ended can be resumed."""
        return self._task.job.request(self._history.number + 1).exists()

    def _launch(self, hellos: list[Hello]) -> Launch:
        plan, stall = self._plan, self._plan.recovery.stall_seconds
        master = {"MASTER_ADDR": self._host.master_address(hellos), "MASTER_PORT": str(hellos[0].port)}
        return Launch(
            argv=plan.program.command,
            setup_file=str(self._folder.setup) if plan.program.setup else None,
            cwd=str(working_folder.of(self._history)),
            variables=master | variables.for_job(self._task, plan, self._folder, os.environ),
            resume_args=self._resume_args,
            point=self._point and working_folder.with_plain_paths(self._point, self._folder, self._resume_args),
            places=[(hello.node, hello.pid) for hello in hellos],
            inner_ranks=(plan.allocation.gpus_per_node or 1) if plan.program.launcher == "none" else None,
            report_every=stall and stall / 10,
        )

    def _diagnose(self, watch: Watch) -> tuple[Cause, RankExit | None]:
        # Asked again, since an scancel may have followed the preemption.
        by_slurm = self._host.interruption()
        finished = [end for end in watch.exits if end.code == 0 and not end.stopped]
        if len(finished) == self._plan.allocation.ranks and by_slurm in (None, Cause.OUT_OF_MEMORY):
            return Cause.COMPLETED, None
        if Cause.CANCELLED in (by_slurm, watch.cause) or self._is_cancelled():
            return Cause.CANCELLED, None
        if watch.cause in (*INTERRUPTIONS, Cause.TIME_LIMIT, Cause.STALLED):
            return (by_slurm if watch.cause is Cause.REQUEUED and by_slurm else watch.cause), None
        failure = causes.first_failure(watch.exits)
        if by_slurm or failure is None:
            unexplained = Cause.LOST if watch.launched else Cause.NOT_STARTED
            return by_slurm or unexplained, failure if by_slurm is Cause.OUT_OF_MEMORY else None
        return causes.of_failure(failure, working_folder.is_full(self._history)), failure

    def _end(self, cause: Cause, progressed: bool = False, failure: RankExit | None = None, detail: str = "") -> Ended:
        self._reserve.unlink(missing_ok=True)
        seconds = time.monotonic() - self._began
        outcome, limit = decide(_tally(self._earlier, cause, seconds, progressed), self._plan.recovery)
        ended = Ended(
            cause=cause,
            outcome=outcome,
            limit=limit,
            time=time.time(),
            file_time=self._folder.path.stat().st_mtime,
            seconds=seconds,
            failure=failure and msgspec.structs.replace(failure, tail=causes.excerpt(failure.tail)),
            detail=detail,
        )
        self._record(ended)
        return ended

    def _act(self, ended: Ended, watch: Watch) -> int | None:
        if ended.outcome is not Outcome.AGAIN:
            if self._host.requeued or (ended.outcome is Outcome.CANCELLED and not watch.terminated):
                self._host.stay_away()
            return 0 if ended.outcome is Outcome.DONE else 1
        if not watch.terminated and self._host.can_go_on_here(ended.cause):
            return None
        if event := self._host.come_back(watch.was_terminated):
            self._record(event)
        return 1
