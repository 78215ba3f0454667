"""A user's own sbatch script, run as sbatch would run it, once, as the supervisor's child."""

import os
import select
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.rank import processes, rendezvous, usage, variables
from computeai_hpc.runtime.supervisor import causes, clock, node_faults, working_folder
from computeai_hpc.runtime.supervisor.allocations.base import SbatchCall
from computeai_hpc.runtime.supervisor.attempt import Attempt, close_unended_attempt
from computeai_hpc.runtime.supervisor.decision import INTERRUPTIONS, Decision
from computeai_hpc.runtime.supervisor.gpu_monitor import watch_own_node
from computeai_hpc.runtime.supervisor.lifecycles.base import Lifecycle
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import Cause, Ended, Limit, Outcome, RankExit

# A script may ask for these with --signal=B:, or be sent them with scancel --batch.
_PASSED_ON = {
    signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGALRM,
    signal.SIGXCPU, signal.SIGURG, signal.SIGCONT,
}  # fmt: skip
_NOT_FATAL = (signal.SIGURG, signal.SIGCONT)  # The canary does not die of these, and so cannot report them.
_TIME_FOR_TRAP = 2  # The script's own trap has so many seconds to requeue the job, before the supervisor does.


class UserScriptLifecycle(Lifecycle):
    """Whenever Slurm starts the job, the script runs, as it would have without computeai."""

    def describe_sbatch_call(self) -> SbatchCall:
        options = self.plan.wrapped.options if self.plan.wrapped else []
        flags = tuple(os.fsdecode(option) for option in options)
        return SbatchCall(flags, folder=os.environ.get("SLURM_SUBMIT_DIR"), has_user_logs=True)

    def locate_stdout(self) -> Path:
        return Path(os.path.realpath("/proc/self/fd/1"))

    def run(self) -> int:
        """Run the script, and return its own exit status."""
        history = close_unended_attempt(TaskRecords(self.job, self.tasks[0]), self)
        if history.cancelled or history.number != self.request:
            return 1
        self.signals.add(*_PASSED_ON)
        if self.plan.wrapped and self.plan.wrapped.truncates and not history.list_attempts(self.request):
            _truncate_logs()
        return ScriptAttempt(history, self).run()


def _truncate_logs() -> None:
    """Empty the logs, as sbatch would have. They are opened to append, so that no attempt erases an earlier one's."""
    for stream in (1, 2):
        with suppress(OSError):  # A log may be /dev/null or a pipe.
            os.ftruncate(stream, 0)


def _die_of(signal_number: int) -> None:
    """End the supervisor as the script ended, so that sacct and sbatch --wait report the same."""
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)


class ScriptAttempt(Attempt):
    """One run of the user's script."""

    _checkpoints: CheckpointMonitor

    def run(self) -> int:
        """Run the script, record how it ended, and return its exit status."""
        try:
            self._checkpoints = self.prepare()
        except (OSError, ComputeAIError) as error:
            log.warning("The attempt could not be prepared.", error=error)
            self.end(causes.classify_failed_start(error), Decision(Outcome.FAILED), detail=str(error))
            return 1
        with rendezvous.reserve_port() as reserved:
            script = self._start(master_port=reserved.getsockname()[1])
            self._checkpoints.start()
            gpus = watch_own_node(self)
            self._wait_for(script, stops_at_interruption=True)
            self._checkpoints.stop()
            if gpus:
                gpus.finish()
            ended = self._conclude(script.returncode)
            self._wait_for(script, stops_at_interruption=False)
            self._checkpoints.conclude(ended.outcome)
            if gpus:
                gpus.close()
        if script.returncode < 0 and ended.cause is not Cause.CANCELLED:
            _die_of(-script.returncode)
        return script.returncode % 256 or int(self.allocation.has_left)

    def _start(self, master_port: int) -> "subprocess.Popen[bytes]":
        environ = self._make_variables(master_port)
        path = self.history.folder.script
        # The kernel would read the #! line, but scratch may be mounted so that nothing on it can be executed.
        with path.open("rb") as script:
            interpreter = script.readline().removeprefix(b"#!").strip().split(None, 1)
        argv = [*interpreter, os.fsencode(path), *self.plan.program.command[1:]]
        try:
            return subprocess.Popen(argv, env=environ, close_fds=False)
        except OSError as error:
            log.warning("The script's interpreter could not be started.", error=error)
            self.end(Cause.NOT_STARTED, Decision(Outcome.FAILED), detail=str(error))
            raise SystemExit(f"computeai: cannot start the script's interpreter: {error}") from None

    def _make_variables(self, master_port: int) -> dict[str, str]:
        host = os.uname().nodename
        node = os.environ.get("SLURMD_NODENAME", host)
        address = self.allocation.resolve_addresses({node: host})[node]
        environ = {**os.environ, **self.plan.program.variables}
        environ |= variables.for_task(self.history, self.folder, os.environ)
        environ |= variables.for_resuming(self.point, 0)
        environ |= {"MASTER_ADDR": address, "MASTER_PORT": str(master_port)}
        if self.history.records.sweep:
            # These describe the whole array, also when only some of its tasks were submitted again.
            tasks = self.history.records.tasks
            environ["SLURM_ARRAY_TASK_COUNT"] = str(len(tasks))
            environ["SLURM_ARRAY_TASK_MIN"] = str(tasks[0])
            environ["SLURM_ARRAY_TASK_MAX"] = str(tasks[len(tasks) - 1])
        return environ

    def _wait_for(self, script: "subprocess.Popen[bytes]", stops_at_interruption: bool) -> None:
        """Pass signals on until the script ends, or until Slurm interrupts the job and it is time to requeue."""
        canary = processes.SignalCanary()
        deadline = float("inf")
        while script.poll() is None and clock.now() < deadline:
            with log.on_error("The heartbeat could not be written.", OSError):
                self.write_heartbeat()
            timeout = min(self.heartbeat_interval, deadline - clock.now())
            select.select([self.signals.fd], [], [], max(0, timeout))
            for number in sorted(self.signals.take() & _PASSED_ON):
                if number in _NOT_FATAL or not canary.saw(number):
                    script.send_signal(number)
                if number == signal.SIGTERM and stops_at_interruption and self._record_stop() in INTERRUPTIONS:
                    deadline = min(deadline, clock.now() + _TIME_FOR_TRAP)
        canary.dismiss()

    def _record_stop(self) -> Cause | None:
        """Record and return why Slurm has sent SIGTERM. One from --signal or scancel --batch is the script's affair."""
        self.allocation.refresh()
        cause = self.allocation.interruption
        if cause:
            self.record_stopping(cause)
        return cause

    def _conclude(self, code: int | None) -> Ended:
        """End the attempt. `code` is None while the script is still running."""
        log.debug("The script's exit status: %s.", "none yet" if code is None else code)
        cause = self._ask_for_interruption()
        if cause in INTERRUPTIONS:
            ended = self._end_to_go_on(cause)
            if ended:
                return ended
        is_in_grace_time = cause is Cause.PREEMPTED and not self.signals.terminated
        if is_in_grace_time and commands.requeues_after_grace(os.environ):
            # Slurm may yet requeue the job, and has the last word.
            return self.end(Cause.PREEMPTED, Decision(Outcome.AGAIN, self._obstacle))
        has_run_to_its_end = cause is None or is_in_grace_time
        if has_run_to_its_end and self._has_succeeded(code):
            self._checkpoints.conclude(Outcome.DONE)
            return self.end(Cause.COMPLETED, Decision(Outcome.DONE))
        return self._end_unfinished(cause, code)

    def _has_succeeded(self, code: int | None) -> bool:
        return code == 0 and not self._checkpoints.has_failed_on_our_option(Cause.COMPLETED)

    def _ask_for_interruption(self) -> Cause | None:
        if self.is_cancelled():
            return Cause.CANCELLED
        self.allocation.refresh()
        return self.allocation.interruption

    @property
    def _obstacle(self) -> Limit:
        """Return what keeps the supervisor from requeueing an interrupted script."""
        return Limit.NO_CHECKPOINT if self.plan.recovery.enabled else Limit.RECOVERY_OFF

    def _end_to_go_on(self, cause: Cause, failure: RankExit | None = None) -> Ended | None:
        """End an interrupted attempt. Return None instead if it has no checkpoint and Slurm has not requeued it."""
        can_resume = self.plan.recovery.enabled and self._checkpoints.has_checkpoint()
        decision = self.decide(cause, progressed=True)
        if can_resume and decision.outcome is Outcome.AGAIN:
            ended = self.end(cause, decision, failure)
            self.lifecycle.requeue()
            return ended
        if self.allocation.is_requeued():
            return self.end(cause, Decision(Outcome.AGAIN), failure)
        if can_resume:
            self.allocation.has_left = True
            return self.end(cause, decision, failure)
        return None

    def _end_unfinished(self, cause: Cause | None, code: int | None) -> Ended:
        if cause is None:
            return self._end_after_failure(code or 0)
        if cause is Cause.CANCELLED:
            return self.end(cause, Decision(Outcome.CANCELLED))
        limit = self._obstacle if cause in INTERRUPTIONS else None
        return self.end(cause, Decision(Outcome.FAILED, limit))

    def _end_after_failure(self, code: int) -> Ended:
        failure = self._describe_failure(code)
        nodes = self.allocation.list_nodes()
        # With several nodes, the script's output does not say which has the fault.
        if len(nodes) == 1:
            self.fault = node_faults.find_in_output(failure, nodes[0], has_gpus="SLURM_JOB_GPUS" in os.environ)
        if self.fault:
            ended = self._end_to_go_on(Cause.BAD_NODE, failure)
            return ended or self.end(Cause.BAD_NODE, Decision(Outcome.FAILED, self._obstacle), failure)
        cause = causes.classify_failure(failure, working_folder.is_full(self.history))
        if self.plan.recovery.enabled and self._checkpoints.has_failed_on_our_option(cause):
            ended = self.end(cause, Decision(Outcome.AGAIN), failure, option_crashed=True)
            self.lifecycle.requeue()
            return ended
        return self.end(cause, Decision(Outcome.FAILED), failure)

    def _describe_failure(self, code: int) -> RankExit:
        started = self.history.again().attempts[-1].started
        tail = files.read_end(Path(started.stderr or os.devnull), started.log_start)
        has_its_gpus = usage.misses_gpus_by_mistake(tail)
        return RankExit(rank=0, host=os.uname().nodename, code=code, tail=tail, has_its_gpus=has_its_gpus)
