"""Watch the ranks of one attempt, and stop them when there is cause."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from computeai_hpc.common import files
from computeai_hpc.runtime.channel import Hello, Launch, Note, Order, Peer, Report, Signals
from computeai_hpc.runtime.checkpoints.monitor import CheckpointMonitor
from computeai_hpc.runtime.supervisor import clock, completion, stacks
from computeai_hpc.runtime.supervisor.allocations import Allocation
from computeai_hpc.runtime.supervisor.batch_shell import Command
from computeai_hpc.runtime.supervisor.launcher_pipes import LauncherPipes
from computeai_hpc.runtime.supervisor.silence import Silence
from computeai_hpc.spec.plan import LAUNCHERS, Plan
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Cause, Event, Heartbeat, RankExit, Rendezvous, Stopping

SRUN_PATIENCE = 20
AFTER_FAILURE = 5  # seconds from SIGTERM to SIGKILL for the other ranks
LOCAL_KILL_WAIT = 30  # as Slurm's default
RENDEZVOUS_PATIENCE = 30
START_PATIENCE = 300  # A node's prolog may take minutes.
_SHORTEST_START_PATIENCE = 10
_EXIT_TAKES = 5
_ANSWER_TAKES = 10
_ASK_AHEAD = 20  # Slurm is asked for the time left so much earlier, so that a slow answer costs no time to save.
_PULSE_EVERY = 60
_LEAD = 0.5  # the share of a service's time that is left when its successor is submitted
_ASK_AGAIN_AFTER = 10  # at the least; it is looked after four times
_LOOK_FOR_UPDATE_EVERY = 2
_LAST_WORDS = 2  # kept back from the time limit, for the record and the requeue


class RankMonitor:
    def __init__(
        self,
        plan: Plan,
        host: Allocation,
        attempt: AttemptFolder,
        signals: Signals,
        *,
        launchers: list[Command],
        began: float,
        budget: float | None,
        record: Callable[[Event], None],
        launch: Callable[[list[Hello]], Launch],
        monitor: CheckpointMonitor,
        is_cancelled: Callable[[], bool],
        wants_drill: bool,
    ) -> None:
        """`budget` is what is left of the total time, counted from `began`."""
        self.cause: Cause | None = None
        self.exits: list[RankExit] = []
        self.hellos: dict[int, Hello] = {}
        self.peers: list[Peer] = []
        self.silent_nodes: list[str] = []
        self.started_in_time: list[Hello] = []  # This is set when the other launchers are given up.
        self._plan, self._host, self._attempt, self._signals = plan, host, attempt, signals
        self._began, self._budget = began, budget
        self._record, self._launch, self._monitor = record, launch, monitor
        self._is_cancelled = is_cancelled
        self._wants_drill = wants_drill
        self._is_stalled = False
        self._saved_at = 0.0
        self._answering: set[int] = set()  # The ranks that have been heard from since the order to kill.
        self._heard_at = clock.now()  # When the last launcher started.
        self._silence = Silence(attempt, monitor, began, record, self._order_look)
        self._timers: dict[Callable[[], None], float] = {}
        self._active_at = clock.now()
        self._met = (
            plan.allocation.ranks == 1 or bool(plan.roles) or not LAUNCHERS[plan.program.launcher].meets_at_master
        )
        self._has_one_step = bool(host.slurm_id) and len(launchers) == 1
        self._pipes = LauncherPipes(launchers, signals.fd, self._hear, self._lose_launcher)
        self._after(0, self._check_time)
        self._after(1, self._pulse)
        if host.slurm_id:
            self._after(self._start_patience, self._check_start)
        if plan.recovery.service == "deployment" and host.slurm_id:
            self._after(_LOOK_FOR_UPDATE_EVERY, self._look_for_update)

    @property
    def running(self) -> bool:
        return self._pipes.are_open

    @property
    def said(self) -> str:
        """Return what srun itself has printed."""
        return self._pipes.said

    def step(self, most: float = 60) -> None:
        due = min(self._timers.values(), default=float("inf")) - clock.now()
        self._pipes.read(max(0, min(due, most)))
        self.take_signals()
        for action, when in list(self._timers.items()):
            if when <= clock.now() and action in self._timers:
                del self._timers[action]
                action()

    def take_signals(self) -> None:
        before = self._signals.terminated
        numbers = self._signals.take()
        if signal.SIGUSR1 in numbers and self._host.slurm_id is None:  # `requeue` without Slurm
            self._stop(Cause.REQUEUED, LOCAL_KILL_WAIT)
        if signal.SIGUSR2 in numbers:  # `cancel` of one task of a pack
            self._after(0, self._pulse)
        if self._signals.terminated and not before:
            self._interrupted()

    def _lose_launcher(self, pid: int) -> None:
        # srun ends the other ranks of a killed launcher, but only in its own step.
        if self._has_one_step:
            return
        for hello in () if self._host.slurm_id else self.hellos.values():
            if hello.pid == pid:
                with suppress(ProcessLookupError):
                    os.killpg(hello.group, signal.SIGKILL)
        self._stop(Cause.LOST, AFTER_FAILURE)

    def _hear(self, rank: int, report: Report) -> None:
        match report:
            case Hello():
                self.hellos[rank] = report
                self._heard_at = clock.now()
                if len(self.hellos) == self._plan.allocation.ranks and self.cause is None:
                    self._start_ranks()
            case Note(what="signalled") if self.cause is None:
                self._interrupted()
            case Note(what="met") if not self._met:
                self._met = True
                self._record(Rendezvous(met=True))
            # What the ranks print once they are being stopped is no sign of life.
            case Note(what="active") if self.cause is None and not self._is_stalled:
                self._active_at = clock.now()
                self._silence.note_life()
            case Note(what="memory-kill"):
                self._silence.note_memory_kill(self.hellos[rank].node_name)
            case Note(what="heard"):
                self._answering.add(rank)
            case RankExit():
                self._answering.add(rank)
                self.exits.append(report)
                if len(self.exits) == self._plan.allocation.ranks:
                    self._pipes.tell(Order(what="leave"))
                    self._after(SRUN_PATIENCE, self._check_on_srun)
                if self.cause is None:
                    self._judge(report)

    def _judge(self, last: RankExit) -> None:
        if self._plan.roles or self._plan.end_after:
            verdict = completion.verdict(self._plan, self.exits)
        else:
            verdict = False if last.code else None
        if verdict and len(self.exits) < self._plan.allocation.ranks:
            self._stop(Cause.COMPLETED, LOCAL_KILL_WAIT)
        elif last.code or verdict is False:
            # A rank may die of a peer's preemption before it hears of its own.
            cause = self._host.interruption()
            if cause:
                self._stop(cause, None)
            elif self._attempt.requeue_asked.exists():
                self._stop(Cause.REQUEUED, AFTER_FAILURE)
            elif verdict is False:
                self._stop(Cause.CRASHED, AFTER_FAILURE)

    def _start_ranks(self) -> None:
        launch = self._launch([self.hellos[rank] for rank in sorted(self.hellos)])
        self.peers = launch.peers
        self._pipes.tell(launch)
        self._active_at = clock.now()
        self._after(RENDEZVOUS_PATIENCE, self.note_if_apart)
        if self._plan.recovery.stall_seconds:
            self._after(0, self._check_stall)
        if not self._plan.recovery.service:
            self._after(0, self._check_silence)
        if self._wants_drill:
            self._after(0, self._check_drill)

    @property
    def _start_patience(self) -> float:
        stall = self._plan.recovery.stall_seconds or START_PATIENCE
        return min(max(stall, _SHORTEST_START_PATIENCE), START_PATIENCE)

    def _check_start(self) -> None:
        """Give up on launchers that never start, as on a node whose mount hangs."""
        if self.launched or self.cause:
            return
        left = self._heard_at + self._start_patience - clock.now()
        if left > 0:
            self._after(left, self._check_start)
        elif not self.hellos and self._srun_may_not_have_begun():
            self._after(self._start_patience, self._check_start)
        else:
            self.started_in_time = list(self.hellos.values())
            self._stop(Cause.BAD_NODE, AFTER_FAILURE)

    def _srun_may_not_have_begun(self) -> bool:
        if self._plan.program.has_batch_shell or "retrying" in self.said:
            return True
        self._host.interruption()
        return not self._host.answered

    def _check_silence(self) -> None:
        if self.cause is None:
            self._after(self._silence.check(), self._check_silence)

    def _check_drill(self) -> None:
        if self.cause is None and self._monitor.is_ready_for_drill:
            self._stop(Cause.DRILL, self._plan.recovery.save_seconds)
        elif self.cause is None:
            self._after(0.2, self._check_drill)

    def _interrupted(self) -> None:
        """With no other explanation, a SIGTERM is somebody's `scancel --signal` or `kill`."""
        # If the controller is silent, guess that which can be undone: it is asked again before any requeue.
        cause = self._host.interruption() or (Cause.CANCELLED if self._host.answered else Cause.PREEMPTED)
        if self.cause is not None and cause is Cause.CANCELLED:
            self.cause = None
        # Slurm kills the ranks in its own time, once it has begun to end the job.
        by_slurm = self._host.slurm_id and (self._signals.terminated or cause is not Cause.CANCELLED)
        self._stop(cause, None if by_slurm else LOCAL_KILL_WAIT)

    def _stop(self, cause: Cause, kill_after: float | None) -> None:
        if self.cause is None:
            self.cause = cause
            self._record(Stopping(cause=cause))
            # Late enough for Slurm's own SIGTERM to have reached every node, so that no rank gets two.
            self._after(0 if kill_after else 1, self._order_stop)
        if kill_after is not None:
            self._after(kill_after, self._order_kill)

    def _order_stop(self) -> None:
        self._pipes.tell(Order(what="stop"))

    def _order_look(self, number: int) -> None:
        self._pipes.tell(Order(what="look", look=number))

    def _order_kill(self) -> None:
        self._pipes.tell(Order(what="kill"))
        self._after(_EXIT_TAKES, self._abandon_if_all_answer)
        self._after(_ANSWER_TAKES, self._abandon_silent_nodes)

    def _nodes_without_answer(self) -> list[str]:
        nodes = {hello.node_name for hello in self.hellos.values()}
        return sorted(nodes - {self.hellos[rank].node_name for rank in self._answering & self.hellos.keys()})

    def _abandon_if_all_answer(self) -> None:
        if not self._nodes_without_answer():
            self._pipes.abandon()

    def _abandon_silent_nodes(self) -> None:
        """Slurm takes minutes to notice a dead node, and the other ranks have lost it long before."""
        nodes = self._nodes_without_answer()
        # If our own node is among them, it is rather the file system that holds up the launchers.
        if self.running and self._host.slurm_id and os.environ.get("SLURMD_NODENAME") not in nodes:
            self.silent_nodes = nodes
        self._pipes.abandon()

    def _check_on_srun(self) -> None:
        """Launchers may still be tidying up. Or srun waits for a controller that is down, as that of 26.05 does."""
        self._host.interruption()
        if self._host.answered:
            self._after(10 * SRUN_PATIENCE, self._check_on_srun)
        else:
            self._pipes.abandon()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers[action] = min(clock.now() + seconds, self._timers.get(action, float("inf")))

    def _check_time(self) -> None:
        budget = self._budget and self._budget - (clock.now() - self._began)
        allocated = self._host.seconds_left()
        is_deployment = self._plan.recovery.service == "deployment"
        if is_deployment and allocated and (budget or float("inf")) > allocated + self._plan.recovery.save_seconds:
            # Early costs nothing, since this job ends as soon as the next is ready, and the queue may be long.
            self._after(allocated * (1 - _LEAD), self._call_successor)
        limits = [seconds for seconds in (allocated, budget) if seconds is not None]
        if not limits:
            return
        left = min(limits)
        save = self._plan.recovery.save_seconds
        last_words = min(_LAST_WORDS, save / 10)
        until_stop = left - last_words - save
        if until_stop > _ASK_AHEAD + 1:
            self._after(until_stop - _ASK_AHEAD, self._check_time)
        else:
            ends_at = clock.now() + left - last_words
            self._after(until_stop, lambda: self._stop(Cause.TIME_LIMIT, max(ends_at - clock.now(), 0.1)))

    def _look_for_update(self) -> None:
        if self._attempt.successor_asked.exists():
            self._call_successor()
        else:
            self._after(_LOOK_FOR_UPDATE_EVERY, self._look_for_update)

    def _call_successor(self) -> None:
        if self.cause is None and not self._host.call_successor():
            self._after(max(_ASK_AGAIN_AFTER, (self._plan.allocation.seconds or 0) * _LEAD / 4), self._call_successor)

    def _check_stall(self) -> None:
        patience = self._plan.recovery.stall_seconds or 0
        interval = max(patience / 10, 1)
        # Files are looked at only while nothing is printed, and a change is dated by the look that finds it.
        if clock.now() - self._active_at > interval:
            self._saved_at = self._monitor.last_sign_of_life()
        left = max(self._active_at, self._saved_at) + patience - clock.now()
        if left > 0:
            self._after(min(left, interval), self._check_stall)
        elif self.cause is None:
            self._pipes.tell(Order(what="dump"))
            self._silence.look()
            self._silence.declare()
            self._timers.pop(self._check_silence, None)
            self._is_stalled = True
            self._after(stacks.ANSWER_TAKES, lambda: self._stop(Cause.STALLED, AFTER_FAILURE))

    def _pulse(self) -> None:
        seconds = clock.now() - self._began
        with suppress(OSError):
            files.replace(self._attempt.pulse, Heartbeat(seconds=seconds))
            if self._is_cancelled():  # for when `cancel` could not reach Slurm
                self._stop(Cause.CANCELLED, LOCAL_KILL_WAIT)
        self._after(min(1 + seconds / 10, _PULSE_EVERY), self._pulse)

    def note_if_apart(self) -> None:
        if not self._met:
            self._record(Rendezvous(met=False))

    @property
    def is_terminated(self) -> bool:
        return self._signals.terminated

    @property
    def memory_kill_on(self) -> str | None:
        """Return the node on which a process was killed for memory, if the ranks have been silent since."""
        return self._silence.recorded.memory_kill_on

    @property
    def launched(self) -> bool:
        return len(self.hellos) == self._plan.allocation.ranks

    def close(self) -> None:
        while self.running:
            self.step()
        self._pipes.close()
