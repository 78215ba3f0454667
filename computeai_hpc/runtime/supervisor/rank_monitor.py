"""Watch the ranks of one attempt, and stop them when there is cause."""

import os
import signal
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.runtime.channel import Hello, Note, Order, Peer, Report, Sampled
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.supervisor import clock, completion, launching, stacks
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.batch_shell import LauncherCommand
from computeai_hpc.runtime.supervisor.completion import Completion
from computeai_hpc.runtime.supervisor.gpu_monitor import GpuMonitor
from computeai_hpc.runtime.supervisor.launcher_pipes import LauncherPipes
from computeai_hpc.runtime.supervisor.silence import Silence
from computeai_hpc.runtime.supervisor.time_limit import TimeLimit
from computeai_hpc.runtime.supervisor.timers import Timers
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.spec.plan import Plan
from computeai_hpc.storage.workspace.records import Cause, RankExit, Rendezvous

# All of these are in seconds.
_KILL_WAIT = 30  # This lies between SIGTERM and SIGKILL, and is Slurm's default too.
_KILL_WAIT_AFTER_FAILURE = 5
_SRUN_TIMEOUT = 20
_RENDEZVOUS_TIMEOUT = 30
_START_TIMEOUT = 300  # A node's prolog may take minutes.
_SHORTEST_START_TIMEOUT = 10
_EXIT_TAKES = 5
_ANSWER_TAKES = 10
_LONGEST_STEP = 60
_CHECK_GPUS_EVERY = 60


def _expects_rendezvous(plan: Plan) -> bool:
    """Return whether the ranks should connect to MASTER_PORT. If they never do, each trains alone."""
    return plan.allocation.ranks > 1 and not plan.roles and LAUNCHERS[plan.program.launcher].meets_at_master


class RankMonitor:
    """Starts the launchers, and then acts on their reports, on signals and on timers with each call of `step`."""

    def __init__(self, attempt: Attempt, commands: list[LauncherCommand], checkpoints: CheckpointMonitor) -> None:
        self.folder = attempt.folder
        self.timers = Timers()
        self.stop_cause: Cause | None = None
        self.exits: list[RankExit] = []
        self.hellos: dict[int, Hello] = {}
        self.peers: list[Peer] = []
        self.silent_nodes: list[str] = []
        self.started_in_time: list[Hello] = []  # This is set when the other launchers are given up.
        self._attempt = attempt
        self._plan = attempt.plan
        self._allocation = attempt.allocation
        self._signals = attempt.signals
        self._checkpoints = checkpoints
        self._awaits_rendezvous = _expects_rendezvous(self._plan)
        self._has_one_step = bool(self._allocation.slurm_id) and len(commands) == 1
        self._is_stalled = False
        self._last_hello_at = clock.now()
        self._printed_at = clock.now()
        self._saved_at = 0.0
        self._answering: set[int] = set()  # These ranks have exited, or have confirmed the order to kill.
        self._silence = Silence(self.folder, checkpoints, attempt.began, attempt.record, self._order_look)
        self._gpus: GpuMonitor | None = None  # A job with GPUs has one, once its ranks have started.
        time_limit = TimeLimit(attempt, self.timers, self.stop, self._order_hurry)
        self._pipes = LauncherPipes(commands, self._signals.fd, self._take_report, self._note_failed_command)
        self.timers.after(0, time_limit.check)
        self.timers.after(1, self._beat)
        if self._allocation.slurm_id:
            self.timers.after(self._start_timeout, self._check_start)
        attempt.lifecycle.start_watching(self)

    @property
    def are_running(self) -> bool:
        return self._pipes.are_open

    @property
    def have_all_started(self) -> bool:
        return len(self.hellos) == self._plan.allocation.ranks

    @property
    def srun_output(self) -> str:
        """Return the end of what srun itself has printed."""
        return self._pipes.other_output

    @property
    def memory_kill_on(self) -> str | None:
        """Return the node on which a process was killed for memory, if the ranks have been silent since."""
        return self._silence.recorded.memory_kill_on

    def step(self) -> None:
        """Wait for a report, a signal or a timer, and act on it."""
        self._pipes.read(min(self.timers.seconds_until_next(), _LONGEST_STEP))
        self.take_signals()
        self.timers.run_due()

    def close(self) -> None:
        """Wait until the launchers have ended or have been given up."""
        while self.are_running:
            self.step()
        self._pipes.close()
        if self._gpus:
            self._gpus.close()

    def take_signals(self) -> None:
        was_terminated = self._signals.terminated
        numbers = self._signals.take()
        if signal.SIGUSR1 in numbers and self._allocation.slurm_id is None:  # `requeue` sends this without Slurm.
            self.stop(Cause.REQUEUED, _KILL_WAIT)
        if signal.SIGUSR2 in numbers:  # `cancel` sends this for one task of a pack.
            self.timers.after(0, self._beat)
        if self._signals.terminated and not was_terminated:
            self._stop_after_sigterm()

    def record_missed_rendezvous(self) -> None:
        """Record that the ranks have not connected to one another, if they should have."""
        if self._awaits_rendezvous:
            self._attempt.record(Rendezvous(met=False))

    def _take_report(self, rank: int, report: Report) -> None:
        match report:
            case Hello():
                self._take_hello(rank, report)
            case Note():
                self._take_note(rank, report)
            case Sampled() if self._gpus:
                self._gpus.take(self.hellos[rank].node_name, report.sample, report.is_staging)
                # The samples of many nodes share one check.
                self.timers.after(0.5, self._check_gpus)
            case RankExit():
                self._take_exit(rank, report)

    def _take_hello(self, rank: int, hello: Hello) -> None:
        self.hellos[rank] = hello
        self._last_hello_at = clock.now()
        if self.have_all_started and self.stop_cause is None:
            self._start_ranks()

    def _take_note(self, rank: int, note: Note) -> None:
        match note.what:
            case "signalled" if self.stop_cause is None:
                log.debug("The launcher of rank %d has received SIGTERM.", rank)
                self._stop_after_sigterm()
            case "met" if self._awaits_rendezvous:
                self._awaits_rendezvous = False
                self._attempt.record(Rendezvous(met=True))
            # What the ranks print once they are being stopped is no sign of life.
            case "active" if self.stop_cause is None and not self._is_stalled:
                self._printed_at = clock.now()
                self._silence.note_life()
            case "memory-kill":
                self._silence.note_memory_kill(self.hellos[rank].node_name)
            case "heard":
                self._answering.add(rank)

    def _take_exit(self, rank: int, rank_exit: RankExit) -> None:
        self._answering.add(rank)
        self.exits.append(rank_exit)
        if len(self.exits) == self._plan.allocation.ranks:
            self._pipes.send(Order(what="leave"))
            log.debug("All ranks have ended.")
            self.timers.after(_SRUN_TIMEOUT, self._check_on_srun)
        if self.stop_cause is not None:
            return
        result = completion.judge_after_exit(self._plan, self.exits)
        if result is Completion.SUCCEEDED and len(self.exits) < self._plan.allocation.ranks:
            self.stop(Cause.COMPLETED, _KILL_WAIT)
        elif rank_exit.code or result is Completion.FAILED:
            self._react_to_failed_rank(has_attempt_failed=result is Completion.FAILED)

    def _react_to_failed_rank(self, has_attempt_failed: bool) -> None:
        # A rank may die of a peer's preemption before it hears of its own.
        self._allocation.refresh()
        if self._allocation.interruption:
            self.stop(self._allocation.interruption, None)
        elif self.folder.requeue_asked.exists():
            self.stop(Cause.REQUEUED, _KILL_WAIT_AFTER_FAILURE)
        elif has_attempt_failed:
            self.stop(Cause.CRASHED, _KILL_WAIT_AFTER_FAILURE)

    def _note_failed_command(self, pid: int) -> None:
        """Stop the ranks after a launcher, or an srun, has died."""
        # srun ends the other ranks of a killed launcher, but only in its own step.
        if self._has_one_step:
            return
        if not self._allocation.slurm_id:
            for hello in self.hellos.values():
                if hello.pid == pid:
                    with suppress(ProcessLookupError):
                        os.killpg(hello.group, signal.SIGKILL)
        self.stop(Cause.LOST, _KILL_WAIT_AFTER_FAILURE)

    def _start_ranks(self) -> None:
        log.debug("All launchers have started.")
        launch = launching.make_launch_order(self._attempt, [self.hellos[rank] for rank in sorted(self.hellos)])
        self.peers = launch.peers
        self._pipes.send(launch)
        log.debug("Ranks launched: %d.", len(self.hellos))
        self._printed_at = clock.now()
        self.timers.after(_RENDEZVOUS_TIMEOUT, self.record_missed_rendezvous)
        if self._plan.recovery.stall_seconds:
            self.timers.after(0, self._check_stall)
        if self._attempt.lifecycle.reports_silence:
            self.timers.after(0, self._check_silence)
        if self._plan.allocation.gpus:
            # Some roles may have no GPU, and then neither have their nodes.
            nodes = 1 if self._plan.roles else len({hello.node_name for hello in self.hellos.values()})
            self._gpus = GpuMonitor(self._attempt, self._plan.allocation.gpus, nodes, self._order_warning)
        if self._plan.recovery.drill and not self._has_had_drill():
            self.timers.after(0, self._check_drill)

    @property
    def _start_timeout(self) -> float:
        stall_seconds = self._plan.recovery.stall_seconds or _START_TIMEOUT
        return min(max(stall_seconds, _SHORTEST_START_TIMEOUT), _START_TIMEOUT)

    def _check_start(self) -> None:
        """Give up on launchers that never start, as on a node whose mount hangs."""
        if self.have_all_started or self.stop_cause:
            return
        left = self._last_hello_at + self._start_timeout - clock.now()
        if left > 0:
            self.timers.after(left, self._check_start)
        elif not self.hellos and (self._is_srun_held_up() or not self._is_controller_answering()):
            self.timers.after(self._start_timeout, self._check_start)
        else:
            self.started_in_time = list(self.hellos.values())
            self.stop(Cause.BAD_NODE, _KILL_WAIT_AFTER_FAILURE)

    def _is_srun_held_up(self) -> bool:
        """Return whether srun may still be waiting for --setup-once, or for its step to be created."""
        return self._plan.program.has_batch_shell or "retrying" in self.srun_output

    def _is_controller_answering(self) -> bool:
        self._allocation.refresh()
        return self._allocation.has_answered

    def _check_silence(self) -> None:
        if self.stop_cause is None:
            pause = self._silence.check()
            self.timers.after(pause, self._check_silence)

    def _check_gpus(self) -> None:
        if self._gpus is None or self.stop_cause:
            return
        if self._gpus.check():
            self.stop(Cause.IDLE_GPUS, self._plan.recovery.save_seconds)
        # The flag must also clear when no more samples come.
        self.timers.after(_CHECK_GPUS_EVERY, self._check_gpus)

    def _check_stall(self) -> None:
        """Stop the ranks once they have neither printed nor saved for --stall-timeout."""
        timeout = self._plan.recovery.stall_seconds or 0
        interval = max(timeout / 10, 1)
        # Files are looked at only while nothing is printed, and a change is dated by the look that finds it.
        if clock.now() - self._printed_at > interval:
            self._saved_at = self._checkpoints.last_sign_of_life()
        left = max(self._printed_at, self._saved_at) + timeout - clock.now()
        if left > 0:
            self.timers.after(min(left, interval), self._check_stall)
        elif self.stop_cause is None:
            self._pipes.send(Order(what="dump"))
            self._silence.ask_for_stacks()
            self._silence.record_silence()
            self.timers.cancel(self._check_silence)
            self._is_stalled = True
            self.timers.after(stacks.ANSWER_TAKES, lambda: self.stop(Cause.STALLED, _KILL_WAIT_AFTER_FAILURE))

    def _has_had_drill(self) -> bool:
        history = self._attempt.history
        return any(one.ended and one.ended.cause is Cause.DRILL for one in history.list_attempts(history.number))

    def _check_drill(self) -> None:
        """Interrupt the ranks on purpose, once they have something to resume from."""
        if self.stop_cause is not None:
            return
        if self._checkpoints.is_ready_for_drill:
            self.stop(Cause.DRILL, self._plan.recovery.save_seconds)
        else:
            self.timers.after(0.2, self._check_drill)

    def _beat(self) -> None:
        """Write the heartbeat, and look in the records for a `cancel` that could not reach Slurm."""
        with log.on_error("The heartbeat could not be written, or the job's requests could not be read.", OSError):
            self._attempt.write_heartbeat()
            if self._attempt.is_cancelled():
                self.stop(Cause.CANCELLED, _KILL_WAIT)
        self.timers.after(self._attempt.heartbeat_interval, self._beat)

    def _stop_after_sigterm(self) -> None:
        cause = self._explain_sigterm()
        if cause is Cause.CANCELLED:
            # A cancellation overrides any earlier cause.
            self.stop_cause = None
        # Once Slurm has begun to end the job, it kills the ranks in its own time.
        is_ended_by_slurm = self._allocation.slurm_id and (self._signals.terminated or cause is not Cause.CANCELLED)
        self.stop(cause, None if is_ended_by_slurm else _KILL_WAIT)

    def _explain_sigterm(self) -> Cause:
        self._allocation.refresh()
        if self._allocation.interruption:
            return self._allocation.interruption
        if self._allocation.has_answered:
            # Slurm has done nothing, so this was somebody's `scancel --signal` or `kill`.
            return Cause.CANCELLED
        # The controller is silent, so guess the cause that can be undone. It is asked again before any requeue.
        return Cause.PREEMPTED

    def stop(self, cause: Cause, kill_after: float | None) -> None:
        """Have the ranks stop, and kill them after so many seconds. With None, Slurm does the killing."""
        if self.stop_cause is None:
            self.stop_cause = cause
            self._attempt.record_stopping(cause)
            if self._gpus:
                self._gpus.finish()
            # Slurm's own SIGTERM needs a second to reach every node, and no rank may get two.
            self.timers.after(0 if kill_after else 1, self._order_stop)
        if kill_after is not None:
            self.timers.after(kill_after, self._order_kill)

    def _order_stop(self) -> None:
        self._pipes.send(Order(what="stop"))

    def _order_hurry(self) -> None:
        self._pipes.send(Order(what="hurry"))

    def _order_warning(self, text: str) -> None:
        self._pipes.send(Order(what="warn", text=text))

    def _order_look(self, number: int) -> None:
        self._pipes.send(Order(what="look", look=number))

    def _order_kill(self) -> None:
        self._pipes.send(Order(what="kill"))
        log.debug("The launchers have been ordered to kill their ranks.")
        self.timers.after(_EXIT_TAKES, self._abandon_if_all_answer)
        self.timers.after(_ANSWER_TAKES, self._abandon_silent_nodes)

    def _list_nodes_without_answer(self) -> list[str]:
        nodes = {hello.node_name for hello in self.hellos.values()}
        answering = {hello.node_name for rank, hello in self.hellos.items() if rank in self._answering}
        return sorted(nodes - answering)

    def _abandon_if_all_answer(self) -> None:
        if not self._list_nodes_without_answer():
            self._pipes.abandon()

    def _abandon_silent_nodes(self) -> None:
        """Stop waiting for nodes that do not answer. Slurm takes minutes to notice that a node is dead."""
        nodes = self._list_nodes_without_answer()
        # If the supervisor's own node is among them, it is rather the file system that holds up the launchers.
        if self.are_running and self._allocation.slurm_id and os.environ.get("SLURMD_NODENAME") not in nodes:
            self.silent_nodes = nodes
        self._pipes.abandon()

    def _check_on_srun(self) -> None:
        """Stop waiting for an srun that outlives its ranks because the controller is down, as that of 26.05 does."""
        if self._is_controller_answering():
            # The launchers may still be tidying up.
            self.timers.after(10 * _SRUN_TIMEOUT, self._check_on_srun)
        else:
            self._pipes.abandon()
