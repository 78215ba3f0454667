"""A user's own sbatch script, run as sbatch would run it, once, as the supervisor's child."""

import os
import select
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.channel import Signals
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.rank import processes, rendezvous, usage, variables
from computeai_hpc.runtime.supervisor import causes, clock, node_faults, working_folder
from computeai_hpc.runtime.supervisor.allocations import Allocation
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Ended, Heartbeat, Limit, Outcome, RankExit, Stopping

# What a script may ask for with --signal=B:, or be sent with scancel --batch.
_PASSED_ON = {
    signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGALRM,
    signal.SIGXCPU, signal.SIGURG, signal.SIGCONT,
}  # fmt: skip
_TRAP_TAKES = 2  # what a script's own trap is given to requeue, before we would


def run(history: TaskRecords, request: int, host: Allocation, signals: Signals) -> int:
    """The script's own exit status. Whenever Slurm starts the job, the script runs, as it would have."""
    if history.cancelled or history.number != request:
        return 1
    signals.add(*_PASSED_ON)
    if history.plan.wrapped and history.plan.wrapped.truncates and not history.attempts_of(request):
        # The logs are opened to append, so that a second attempt does not erase the first's.
        for stream in (1, 2):
            with suppress(OSError):
                os.ftruncate(stream, 0)
    attempt = Attempt(history, host)
    try:
        monitor = attempt.prepare()
    except (OSError, ComputeAIError) as error:
        attempt.end(causes.classify_failed_start(error), (Outcome.FAILED, None), detail=str(error))
        return 1
    with rendezvous.reserve_port() as claim:
        script = _start(attempt, claim.getsockname()[1])
        monitor.start()
        _attend(script, attempt, signals)
        monitor.stop()
        ended = _conclude(attempt, script.returncode, monitor, signals)
        _attend(script, attempt, signals, to_the_end=True)
        monitor.conclude(ended.outcome)
    cause = ended.cause
    if script.returncode < 0 and cause is not Cause.CANCELLED:
        with suppress(OSError):  # as the script died, for sacct and --wait
            signal.signal(-script.returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -script.returncode)
    return script.returncode % 256 or int(host.left)


def _start(attempt: Attempt, port: int) -> "subprocess.Popen[bytes]":
    node = os.uname().nodename
    (address,) = attempt.host.addresses({os.environ.get("SLURMD_NODENAME", node): node}).values()
    environ = {**os.environ, **attempt.history.plan.program.variables}
    environ |= variables.for_task(attempt.history, attempt.folder, os.environ)
    environ |= variables.for_resuming(attempt.point, 0) | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    if attempt.history.records.sweep:  # the whole array's, also when only some tasks were submitted again
        tasks = attempt.history.records.tasks
        whole = {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[len(tasks) - 1]}
        environ |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in whole.items()}
    # As the kernel would, but scratch may be mounted so that nothing on it can be executed.
    with attempt.history.folder.script.open("rb") as script:
        interpreter = script.readline().removeprefix(b"#!").strip().split(None, 1)
    argv = [*interpreter, os.fsencode(attempt.history.folder.script), *attempt.plan.program.command[1:]]
    try:
        return subprocess.Popen(argv, env=environ, close_fds=False)
    except OSError as error:
        attempt.end(Cause.NOT_STARTED, (Outcome.FAILED, None), detail=str(error))
        raise SystemExit(f"computeai: cannot start the script's interpreter: {error}") from None


def _attend(script: "subprocess.Popen[bytes]", attempt: Attempt, signals: Signals, to_the_end: bool = False) -> None:
    """Until the script ends; or, once Slurm is ending the job, for only as long as we can wait."""
    witness, deadline = processes.SignalCanary(), float("inf")
    while script.poll() is None and clock.now() < deadline:
        seconds = clock.now() - attempt.began
        with suppress(OSError):
            files.replace(attempt.folder.pulse, Heartbeat(seconds=seconds))
        select.select([signals.fd], [], [], max(0, min(1 + seconds / 10, 60, deadline - clock.now())))
        for number in sorted(signals.take() & _PASSED_ON):
            if number in (signal.SIGURG, signal.SIGCONT) or not witness.saw(number):
                script.send_signal(number)
            # A SIGTERM from --signal or scancel --batch is the script's own business.
            if number == signal.SIGTERM and not to_the_end and (cause := attempt.host.interruption()):
                attempt.record(Stopping(cause=cause))
                if cause in INTERRUPTIONS:
                    deadline = min(deadline, clock.now() + _TRAP_TAKES)
    witness.dismiss()


def _go_on(
    attempt: Attempt, cause: Cause, monitor: CheckpointMonitor, signals: Signals, failure: RankExit | None = None
) -> Ended | None:
    """End an interrupted attempt, unless the script has nothing to go on from and Slurm has not requeued it."""
    host = attempt.host
    may_go_on = attempt.plan.recovery.enabled and monitor.has_checkpoint()
    decision = attempt.decide(cause, True)
    if may_go_on and decision[0] is Outcome.AGAIN:
        ended = attempt.end(cause, decision, failure)
        host.requeue_self(signals)
        return ended
    if host.is_requeued():
        return attempt.end(cause, (Outcome.AGAIN, None), failure)
    if may_go_on:
        host.left = True
        return attempt.end(cause, decision, failure)
    return None


def _conclude(attempt: Attempt, code: int | None, monitor: CheckpointMonitor, signals: Signals) -> Ended:
    host = attempt.host
    cause = Cause.CANCELLED if attempt.is_cancelled() else host.interruption()
    if cause in INTERRUPTIONS and (ended := _go_on(attempt, cause, monitor, signals)):
        return ended
    limit = Limit.NO_CHECKPOINT if attempt.plan.recovery.enabled else Limit.RECOVERY_OFF
    if cause is Cause.PREEMPTED and not signals.terminated and commands.requeues_after_grace(os.environ):
        return attempt.end(cause, (Outcome.AGAIN, limit))  # so that Slurm has the last word
    has_ended_well = code == 0 and (cause is None or (cause is Cause.PREEMPTED and not signals.terminated))
    if has_ended_well and not monitor.has_failed_on_our_option(Cause.COMPLETED):
        monitor.conclude(Outcome.DONE)
        return attempt.end(Cause.COMPLETED, (Outcome.DONE, None))
    if cause is Cause.CANCELLED:
        return attempt.end(cause, (Outcome.CANCELLED, None))
    if cause is not None:
        return attempt.end(cause, (Outcome.FAILED, limit if cause in INTERRUPTIONS else None))
    return _conclude_failure(attempt, code or 0, limit, monitor, signals)


def _conclude_failure(attempt: Attempt, code: int, limit: Limit, monitor: CheckpointMonitor, signals: Signals) -> Ended:
    host, history = attempt.host, attempt.history
    started = history.again().attempts[-1].started
    tail = files.read_end(Path(started.stderr or os.devnull), started.log_start)
    has_its_gpus = usage.misses_gpus_by_mistake(tail)
    failure = RankExit(rank=0, host=os.uname().nodename, code=code, tail=tail, has_its_gpus=has_its_gpus)
    nodes = host.node_names()
    # With several nodes, the script's output does not say which has the fault.
    if len(nodes) == 1 and (fault := node_faults.in_output(failure, nodes[0], "SLURM_JOB_GPUS" in os.environ)):
        attempt.fault = fault
        ended = _go_on(attempt, Cause.BAD_NODE, monitor, signals, failure)
        return ended or attempt.end(Cause.BAD_NODE, (Outcome.FAILED, limit), failure)
    cause = causes.classify_failure(failure, working_folder.is_full(history))
    if attempt.plan.recovery.enabled and monitor.has_failed_on_our_option(cause):
        ended = attempt.end(cause, (Outcome.AGAIN, None), failure, option_crashed=True)
        host.requeue_self(signals)
        host.left = True
        return ended
    return attempt.end(cause, (Outcome.FAILED, None), failure)
