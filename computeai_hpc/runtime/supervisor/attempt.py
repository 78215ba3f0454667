"""One attempt at a task: pick the checkpoint, run, and record how it ended."""

import os
import threading
import time
from itertools import islice
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Hello, Launch, Peer, Signals
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.rank import variables
from computeai_hpc.runtime.registration import pending
from computeai_hpc.runtime.supervisor import (
    batch_shell,
    causes,
    clock,
    ending,
    fault_reports,
    inputs,
    node_faults,
    working_folder,
)
from computeai_hpc.runtime.supervisor.allocations import Allocation
from computeai_hpc.runtime.supervisor.decision import AttemptCounts, decide, is_failure
from computeai_hpc.runtime.supervisor.rank_monitor import RankMonitor
from computeai_hpc.spec.plan import LAUNCHERS
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import (
    Cause,
    Ended,
    Event,
    Fault,
    Limit,
    NodeFault,
    Outcome,
    RankExit,
    ResumePoint,
    Started,
    Stopping,
)

_PAUSES = (0.2, 0.8, 2)
_REPORT_EVERY = 5  # A launcher says at most so often that its rank prints.
_RESERVE = 64 * 1024  # held through an attempt, so that its ending can be recorded on a full disk


def _decide(
    history: TaskRecords, request: int, cause: Cause, seconds: float, progressed: bool, same_faults: int = 0
) -> tuple[Outcome, Limit | None]:
    earlier = [attempt.ended for attempt in history.attempts_of(request) if attempt.ended and not attempt.is_spare]
    # What we brought about ourselves is not held against the job.
    counted = [ended.cause for ended in earlier if ended.cause is not Cause.DRILL and not ended.option_crashed]
    tally = AttemptCounts([*counted, cause], sum(ended.seconds for ended in earlier) + seconds, progressed, same_faults)
    return decide(tally, history.submissions[request].plan.recovery)


def close_last(history: TaskRecords) -> TaskRecords:
    """Record the end of an attempt whose supervisor was killed."""
    attempt = next((one for one in reversed(history.attempts) if not one.is_spare), None)
    if attempt is None or attempt.ended:
        return history
    if history.plan.recovery.service and attempt.started.slurm_id in history.records.handovers:
        return history  # our predecessor, which serves until we are ready
    started, stopping = attempt.started, attempt.last(Stopping)
    # With no word from anyone, and Slurm starting the job again by itself, the node died.
    silent = Cause.NODE_FAILURE if started.request == history.number else Cause.LOST
    cause = (stopping.cause if stopping else causes.in_slurm_log(history.scheduler_log(attempt))) or silent
    outcome, limit = _decide(history, started.request, cause, attempt.seconds, progressed=True)
    seconds = attempt.seconds
    files.replace(
        attempt.folder.closed,
        Ended(cause=cause, outcome=outcome, limit=limit, time=started.time + seconds, seconds=seconds),
    )
    return history.again()


class Attempt:
    def __init__(self, history: TaskRecords, host: Allocation) -> None:
        self.history, self.host, self.plan = history, host, history.plan
        self.began = clock.now()
        self.folder = history.task.attempt(max(history.task.attempt_numbers(), default=0) + 1)
        self.folder.path.mkdir(parents=True)
        self.point: ResumePoint | None = None
        self.unrecorded: list[Event] = []  # These are tried again with the next event.
        self.has_lost_output = False
        self.fault: NodeFault | None = None
        self._recording = threading.Lock()
        self._reserve = self.folder.path / ".reserve"
        self._seen_request = max(history.records.requests)
        log, log_start = host.begin_attempt()
        stdout = Path(os.path.realpath("/proc/self/fd/1")) if self.plan.wrapped else None
        started = Started(
            request=history.number,
            time=time.time(),
            file_time=self.folder.path.stat().st_mtime,
            version=__version__,
            ranks=self.plan.allocation.ranks,
            slurm_id=host.slurm_id,
            own_id=host.slurm_id and os.environ["SLURM_JOB_ID"],
            restarts=host.restarts,
            nodes=host.nodes,
            snapshot=self.plan.code.snapshot,
            log_start=log_start,
            stdout=str(stdout) if stdout else None,
            stdout_start=files.size(stdout) if stdout else 0,
            stderr=str(log) if stdout else None,
        )
        files.append(self.folder.events, started)

    def record(self, *events: Event) -> None:
        with self._recording:
            self.unrecorded += events
            try:
                files.append(self.folder.events, *self.unrecorded)
                self.unrecorded.clear()
            except OSError as error:
                files.report_unwritten(self.folder.events, error)

    def prepare(self) -> CheckpointMonitor:
        self._reserve.write_bytes(os.urandom(_RESERVE))
        working_folder.prepare(self.history)
        inputs.prepare(self.history)
        monitor = CheckpointMonitor(self.history.again(), self.folder.number, self.record)
        self.point = monitor.beginning.resuming.point
        self.record(monitor.beginning.resuming)
        return monitor

    def is_cancelled(self) -> bool:
        """Any later request for this task counts: only one that has ended can be resumed."""
        if not files.exists(self.history.folder.request(self._seen_request + 1)):
            return False
        now = self.history.again()
        if now.cancelled or now.number != self.history.number:
            return True
        self._seen_request = max(now.records.requests)
        return False

    def decide(self, cause: Cause, progressed: bool) -> tuple[Outcome, Limit | None]:
        seconds = clock.now() - self.began
        same_faults = 0
        if self.fault:
            run = node_faults.EndedAttempt(self.fault, seconds, progressed)
            same_faults = fault_reports.count_in_a_row(self.history, self.folder.number, self.point, run)
        return _decide(self.history, self.history.number, cause, seconds, progressed, same_faults)

    def _predecessor_serves(self) -> bool:
        """Then it is for that one to see to another successor."""
        if self.plan.recovery.service != "deployment" or (now := self.history.again()).cancelled:
            return False
        earlier = (
            one.started.slurm_id
            for one in now.attempts_of(now.number)
            if one.number < self.folder.number and not one.ended
        )
        return any(
            slurm_id in now.records.handovers and self.host.is_queued(slurm_id) for slurm_id in earlier if slurm_id
        )

    def end(
        self,
        cause: Cause,
        decision: tuple[Outcome, Limit | None],
        failure: RankExit | None = None,
        detail: str = "",
        option_crashed: bool = False,
    ) -> Ended:
        self._reserve.unlink(missing_ok=True)
        spare = decision[0] is not Outcome.DONE and cause is not Cause.HANDED_OVER and self._predecessor_serves()
        ended = Ended(
            cause=cause,
            outcome=Outcome.AGAIN if spare else decision[0],
            limit=None if spare else decision[1],
            spare=spare,
            option_crashed=option_crashed,
            time=time.time(),
            file_time=self.folder.path.stat().st_mtime,
            seconds=clock.now() - self.began,
            failure=failure and msgspec.structs.replace(failure, tail=causes.excerpt(failure.tail)),
            fault=self.fault,
            detail=detail,
            lost_output=self.has_lost_output,
        )
        if cause is Cause.COMPLETED and not pending.note(self.history):
            ended = msgspec.structs.replace(ended, uncatalogued=True)
        if self.fault and ended.limit is Limit.SAME_FAULT:
            fault_reports.withdraw(self.history, self.host, self.fault)
        elif self.fault:
            fault_reports.avoid(self.history, self.host, self.folder.number, self.fault)
        self.record(ended)
        # Quotas are often counted with a delay, so the room that was just freed may take a moment.
        for pause in _PAUSES:
            if self.unrecorded:
                time.sleep(pause)
                self.record()
        return ended


class RankAttempt(Attempt):
    """Entering runs it, and gives its ending. Leaving waits for ranks that Slurm still allows to save."""

    def __init__(self, history: TaskRecords, host: Allocation, signals: Signals) -> None:
        super().__init__(history, host)
        self._signals = signals
        self._watch: RankMonitor | None = None
        self._monitor: CheckpointMonitor | None = None
        self._ended: Ended | None = None

    def __enter__(self) -> Ended:
        try:
            monitor = self.prepare()
            watch = self._watch = self._start(monitor)
        except (OSError, ComputeAIError) as error:
            cause = causes.classify_failed_start(error)
            if isinstance(error, OSError) and error.errno in files.BROKEN_MOUNT and self.host.slurm_id:
                cause = Cause.BAD_NODE
                self.fault = NodeFault(kind=Fault.FILES, nodes=[os.environ["SLURMD_NODENAME"]], evidence=str(error))
            return self.end(cause, self.decide(cause, False), detail=str(error))
        self._monitor = monitor
        monitor.start()
        # Once Slurm is ending the job, the way back must be asked for before it kills us.
        while watch.running and not (self._signals.terminated and watch.cause is not Cause.CANCELLED):
            watch.step()
        watch.take_signals()
        monitor.stop()
        self._ended = self._conclude(watch, monitor)
        return self._ended

    def _conclude(self, watch: RankMonitor, monitor: CheckpointMonitor) -> Ended:
        cause, failure, self.fault = ending.diagnose(self.history, self.folder, self.host, watch, self.is_cancelled)
        self.has_lost_output = any(one.disk_full for one in watch.exits)
        if cause is Cause.COMPLETED:
            watch.note_if_apart()
        detail = watch.said.strip() if failure is None and is_failure(cause) else ""
        if failure and not self.fault and self.plan.gives_up_with(failure.code):
            return self.end(cause, (Outcome.FAILED, None), failure)
        if monitor.has_failed_on_our_option(cause):
            return self.end(Cause.CRASHED, (Outcome.AGAIN, None), failure, option_crashed=True)
        progress_counts = cause is Cause.TIME_LIMIT or self.fault is not None
        decision = self.decide(cause, progress_counts and monitor.has_progressed())
        # Whoever waits for the job finds its files in order. Where time is short, that comes after the ending.
        if decision[0] is not Outcome.AGAIN and cause is not Cause.TIME_LIMIT and not self._signals.terminated:
            monitor.conclude(decision[0])
        return self.end(cause, decision, failure, detail)

    def __exit__(self, *_: object) -> None:
        if self._watch:
            self._watch.close()
        if self._monitor and self._ended:
            self._monitor.conclude(self._ended.outcome)

    def _start(self, monitor: CheckpointMonitor) -> RankMonitor:
        if self.plan.program.setup:
            script = variables.setup_script(self._filled(self.plan.program.setup), self.history.inputs[1])
            self.folder.setup.write_text(script, encoding="utf-8")
        if self.plan.program.launcher == "ray":
            self.folder.ray_token.touch(0o600)
            self.folder.ray_token.write_text(os.urandom(32).hex(), encoding="ascii")
        total, earlier = self.plan.recovery.total_seconds, self.history.attempts_of(self.history.number)
        has_had_drill = any(one.ended and one.ended.cause is Cause.DRILL for one in earlier)
        wants_drill = self.plan.recovery.drill and not has_had_drill
        return RankMonitor(
            self.plan,
            self.host,
            self.folder,
            self._signals,
            launchers=self._launchers(),
            began=self.began,
            budget=total and total - sum(attempt.seconds for attempt in earlier),
            record=self.record,
            launch=self._launch,
            monitor=monitor,
            wants_drill=wants_drill,
            is_cancelled=self.is_cancelled,
        )

    def _filled(self, lines: list[str]) -> list[str]:
        return [self.history.fill(line, shell=True) for line in lines]

    def _launchers(self) -> list[batch_shell.Command]:
        launchers = self.host.launchers(self.folder)
        program, history = self.plan.program, self.history.again()
        if not program.has_batch_shell:
            return launchers
        # Each is one text, since a here-document may span its lines.
        setup, teardown = self._filled(["\n".join(program.setup_once), "\n".join(program.teardown)])
        script = batch_shell.script(
            program.loads, setup, teardown, working_folder.locate_working_folder(history), history.inputs[1]
        )
        self.folder.batch_shell.write_text(script, encoding="utf-8")
        job_variables = variables.for_ranks(history, self.folder, os.environ)
        return [batch_shell.around(launchers, self.folder.batch_shell, job_variables)]

    def _launch(self, hellos: list[Hello]) -> Launch:
        plan, stall, point = self.plan, self.plan.recovery.stall_seconds, self.point
        nodes = {name: at for at, name in enumerate(dict.fromkeys(hello.node_name for hello in hellos))}
        needs_all = plan.roles or LAUNCHERS[plan.program.launcher].ports
        hosts = {hello.node_name: hello.host for hello in (hellos if needs_all else hellos[:1])}
        addresses = self.host.addresses(hosts) if len(nodes) > 1 else dict.fromkeys(hosts, variables.LOOPBACK)
        address = addresses[hellos[0].node_name]
        port, jax_port = hellos[0].master_ports
        master = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "JAX_COORDINATOR_ADDRESS": f"{address}:{jax_port}"}
        wanted = plan.checkpoints.resume_args
        resume_args = wanted if point and variables.can_fill(wanted, point) else []
        return Launch(
            argv=list(map(os.fsencode, self.history.argv)),
            setup_file=str(self.folder.setup) if plan.program.setup else None,
            cwd=str(working_folder.locate_working_folder(self.history)),
            variables=master | variables.for_ranks(self.history.again(), self.folder, os.environ),
            resume_args=resume_args,
            point=point and working_folder.with_plain_paths(point, self.folder, resume_args),
            places=[(nodes[hello.node_name], hello.pid) for hello in hellos],
            gpus_per_rank=plan.gpus_per_rank,
            has_rank_variables=plan.has_rank_variables,
            report_every=min(stall / 10, _REPORT_EVERY) if stall else _REPORT_EVERY,
            local_copy=plan.inputs if plan.inputs.local_disks else None,
            launcher=plan.program.launcher,
            container=plan.program.container,
            has_gpus=plan.allocation.has_gpu,
            roles=plan.roles,
            peers=[self._peer(rank, hello, addresses) for rank, hello in enumerate(hellos)] if needs_all else [],
            pai_variables=plan.program.pai_variables,
            node_caches=plan.program.node_caches,
            is_set_up=plan.program.has_batch_shell,
        )

    def _peer(self, rank: int, hello: Hello, addresses: dict[str, str]) -> Peer:
        role, index = self.plan.role_of(rank) if self.plan.roles else (None, rank)
        free = iter(hello.ports)
        ports = {name: list(islice(free, count)) for name, count in self.plan.ports_of(role).items()}
        return Peer(role.name if role else "", index, addresses[hello.node_name], ports)
