"""One per rank: sets RANK and the rest, starts the user's command, and reports how it ended."""

import os
import select
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.runtime.channel import Hello, Launch, LineSplitter, Note, Order, Signals, send_report
from computeai_hpc.runtime.rank import processes, rendezvous, usage, variables
from computeai_hpc.runtime.rank.output import Output
from computeai_hpc.runtime.rank.stopping import Stop
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import RankExit

# The user's command may have a use for the last three, and they must not end us.
_HANDLED = (signal.SIGTERM, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# So many seconds are left for the metrics of a log that was printed faster than it could be read.
_READING_AT_THE_END = 4
_READING_WHEN_STOPPED = 0.5
_DYING_TAKES = 2


def launch(attempt: AttemptFolder) -> int:
    """Always 0, since any other status makes srun kill the ranks that are still saving."""
    signals = Signals(*_HANDLED)
    rank = int(os.environ.pop("COMPUTEAI_LOCAL_RANK", "") or os.environ["SLURM_PROCID"])
    rank += int(os.environ.pop("COMPUTEAI_FIRST_RANK", 0))
    log.start(attempt.launcher_log(rank), is_verbose=False)
    own_ports = [rendezvous.reserve_port() for _ in range(int(os.environ.pop("COMPUTEAI_PORTS", 0)))]
    master_ports = [rendezvous.reserve_port() for _ in range(2)] if rank == 0 else []
    # The command gets a process group of its own, so that its `kill 0` is not taken for a cancellation.
    host, witness = os.uname().nodename, processes.SignalCanary(own_group=True)
    hello = Hello(
        node_name=os.environ.get("SLURMD_NODENAME", host),
        host=host,
        pid=os.getpid(),
        group=witness.group,
        master_ports=[held.getsockname()[1] for held in master_ports],
        ports=[held.getsockname()[1] for held in own_ports],
    )
    send_report(rank, hello)
    with ExitStack() as held:
        launcher = RankLauncher(attempt, rank, signals, witness, held)
        ending = launcher.run()
        with log.on_error("The rank's exit could not be recorded.", OSError):
            files.replace(attempt.exit(rank), ending)
        send_report(rank, ending)
    launcher.wait_for_the_others()
    return 0


class RankLauncher:
    def __init__(
        self, attempt: AttemptFolder, rank: int, signals: Signals, witness: processes.SignalCanary, held: ExitStack
    ) -> None:
        self._held = held
        self._witness = witness
        self._attempt = attempt
        self._rank = rank
        self._signals = signals
        self._output = Output(attempt, rank)
        self._orders = LineSplitter()
        self._inputs = [signals.fd, 0]
        self._launch: Launch | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._pipe: int | None = None
        self._code: int | None = None
        self._stopping = False
        self._killed_at: float | None = None
        self._stop: Stop | None = None
        self._may_leave = False
        self._unmet_ports: list[int] = []
        self._look_request = Path(f"/dev/shm/computeai-{os.urandom(12).hex()}")
        self._next_look = self._next_report = self._began = time.monotonic()
        self._oom_kills = self._oom_kills_reported = processes.oom_kills()
        self._next_oom_check = self._began
        processes.adopt_orphans()

    def run(self) -> RankExit:
        while not self._is_over():
            self._step()
        self._kill()
        while self._pipe is not None and select.select([self._pipe], [], [], 1)[0]:
            self._read_output()
        self._output.metrics.finish(_READING_WHEN_STOPPED if self._stopping else _READING_AT_THE_END)
        self._look_for_rendezvous()
        code = -signal.SIGTERM if self._code is None else self._code
        return RankExit(
            rank=self._rank,
            host=os.uname().nodename,
            code=code,
            stopped=self._stopping,
            oom_killed=code != 0 and processes.oom_kills() > self._oom_kills,
            disk_full=self._output.disk_full,
            started=self._child is not None,
            has_its_gpus=code != 0 and usage.misses_gpus_by_mistake(self._output.tail),
            tail=self._output.tail if code else "",
        )

    def wait_for_the_others(self) -> None:
        """Stay after a kill for memory. Slurm would take our exit for a failure, and kill ranks that still save."""
        while not self._may_leave and 0 in self._inputs and processes.oom_kills() > self._oom_kills:
            self._read_orders()

    def _is_over(self) -> bool:
        is_saving = self._stop is not None and self._stop.is_saving()
        if self._code is None:
            # A process that is stuck in a failed GPU's driver never dies, and its last words are needed.
            is_stuck = self._killed_at is not None and time.monotonic() > self._killed_at + _DYING_TAKES
            return is_stuck or (self._stopping and self._child is None)
        if not self._stopping or self._killed_at:
            return True
        # A shell dies of SIGTERM at once, while the program that it started is still saving.
        return self._pipe is None and not is_saving

    def _step(self) -> None:
        is_in_a_hurry = self._output.metrics.is_behind or self._stopping
        ready = select.select(self._inputs, [], [], 0.1 if is_in_a_hurry else 1)[0]
        if self._pipe in ready:
            self._read_output()
        self._reap()
        for number in self._signals.take() - {signal.SIGCHLD}:
            if not self._stopping:
                self._signalled(number)
        if 0 in ready:
            self._read_orders()
        now = time.monotonic()
        if self._rank == 0 and now >= self._next_look:
            self._next_look = now + min(1 + (now - self._began) / 20, 45)
            self._look_for_rendezvous()
        if now >= self._next_oom_check:
            self._next_oom_check = now + 1
            self._report_memory_kills()
        self._output.metrics.read_some()

    def _report_memory_kills(self) -> None:
        kills = processes.oom_kills()
        if kills > self._oom_kills_reported:
            self._oom_kills_reported = kills
            send_report(self._rank, Note(what="memory-kill"))

    def _signalled(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._stopping = True
            send_report(self._rank, Note(what="signalled"))
        has_reached_all = self._witness.saw(number)
        if number == signal.SIGTERM and has_reached_all:
            self._stop = Stop(self._pipe, self._nested_step)
            self._stop.note_sent_to_all()
        elif number == signal.SIGTERM:
            self._ask_to_stop()
        elif not has_reached_all and self._child and self._code is None:
            processes.send([self._child.pid], number)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                if self._child and ended[0] == self._child.pid:
                    self._code = self._child.returncode = code
                elif ended[0] == self._witness.process.pid:
                    self._witness.process.returncode = code

    def _read_orders(self) -> None:
        data = os.read(0, 1 << 16)
        if not data:  # the supervisor is gone, and its successor must find no rank still writing
            self._inputs.remove(0)
            self._stopping = True
            self._kill()
        for line in self._orders.feed(data):
            match msgspec.json.decode(line, type=Launch | Order):
                case Launch() as launch if not self._stopping:
                    self._start(launch)
                case Order(what="stop") if not self._stopping:
                    self._stopping = True
                    self._ask_to_stop()
                case Order(what="kill"):
                    # A process may take long to die, and the supervisor must not think that this node has.
                    send_report(self._rank, Note(what="heard"))
                    self._stopping = True
                    self._kill()
                case Order(what="leave"):
                    self._may_leave = True
                case Order(what="look") as order:
                    self._ask_for_stacks(order.look)
                case Order(what="dump"):
                    self._output.write(b"\ncomputeai: no sign of progress. The Python stacks of this rank:\n")
                    processes.send(self._descendants(), signal.SIGURG)

    def _ask_for_stacks(self, look: int) -> None:
        with suppress(OSError):
            self._look_request.touch(0o600)
            self._held.callback(self._look_request.unlink, missing_ok=True)
            os.truncate(self._look_request, look)

    def _start(self, launch: Launch) -> None:
        if launch.is_set_up:
            launch = variables.as_set_up(launch)
        self._launch = launch
        if launch.local_copy:
            from computeai_hpc.runtime.rank import local_copy

            self._held.enter_context(local_copy.held(launch.local_copy))
        own = variables.for_rank(launch, self._rank) | {"COMPUTEAI_LOOK": str(self._look_request)}
        argv, own = variables.command(launch, self._rank, self._node_caches(launch) | own)
        if launch.launcher == "ray":
            import shutil

            self._held.callback(shutil.rmtree, own["COMPUTEAI_RAY_FOLDER"], ignore_errors=True)
        environ = os.environ | own
        if not launch.has_rank_variables:
            # By this, Open MPI takes a process for one of srun's ranks, and aborts. Lightning asks it.
            environ.pop("SLURM_STEP_ID", None)
        reader, writer = os.pipe()
        try:
            self._child = subprocess.Popen(
                argv, cwd=launch.cwd, env=environ, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer,
                process_group=self._witness.group,
                close_fds=False,  # MPI reaches Slurm through a descriptor that srun left open
            )  # fmt: skip
        except OSError as error:
            self._output.write(os.fsencode(f"computeai: cannot start {error.filename}: {error.strerror}\n"))
            self._code = 127
        os.close(writer)
        self._pipe = reader
        self._inputs.append(reader)
        if len(launch.places) > 1:
            self._unmet_ports = [int(own["MASTER_PORT"]), int(own["JAX_COORDINATOR_ADDRESS"].rpartition(":")[2])]
        node = launch.places[self._rank][0]
        if all(other != node for other, _ in launch.places[: self._rank]):
            launchers = [pid for other, pid in launch.places if other == node]
            arguments = (self._attempt.usage(node), launchers)
            threading.Thread(target=usage.sample_for_ever, args=arguments, daemon=True).start()

    def _node_caches(self, launch: Launch) -> dict[str, str]:
        names = [name for name in launch.node_caches if name not in os.environ]
        if not names:
            return {}
        import tempfile

        folder = tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp", ignore_cleanup_errors=True)
        return dict.fromkeys(names, self._held.enter_context(folder))

    def _read_output(self) -> None:
        if self._pipe is None:
            return
        if data := os.read(self._pipe, 1 << 16):
            self._output.write(data)
            now = time.monotonic()
            if self._launch and now >= self._next_report:
                self._next_report = now + min(0.5 + (now - self._began) / 20, self._launch.report_every)
                send_report(self._rank, Note(what="active"))
        else:
            self._inputs.remove(self._pipe)
            self._pipe = None

    def _look_for_rendezvous(self) -> None:
        if any(map(rendezvous.is_in_use, self._unmet_ports)):
            self._unmet_ports = []
            send_report(self._rank, Note(what="met"))

    @property
    def _nested_step(self) -> dict[str, str] | None:
        """Return the variables that mark the rank's processes, if Pyxis runs them in a step of their own."""
        container = self._launch.find_container(self._rank) if self._launch else None
        if container and container.runtime == "pyxis":
            return {"COMPUTEAI_LOOK": str(self._look_request)}
        return None

    def _descendants(self) -> set[int]:
        found = {process.pid for process in processes.descendants([os.getpid()])}
        if self._nested_step:
            found |= processes.outside_with(self._nested_step, processes.ProcessTree())
        return found | ({self._child.pid} if self._child and self._code is None else set())

    def _ask_to_stop(self) -> None:
        if self._child and self._code is None:
            self._stop = Stop(self._pipe, self._nested_step)
            self._stop.send(self._child.pid)

    def _kill(self) -> None:
        self._killed_at = self._killed_at or time.monotonic()
        processes.send(self._descendants(), signal.SIGKILL)
