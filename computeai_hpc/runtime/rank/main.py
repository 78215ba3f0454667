"""The launcher, of which each rank has one. It starts the user's command, and reports how that ended."""

import os
import select
import signal
import subprocess
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.runtime.channel import Hello, Launch, LineSplitter, Note, Order, Sampled, Signals, send_report
from computeai_hpc.runtime.rank import command, processes, rendezvous, usage, variables
from computeai_hpc.runtime.rank.output import RankOutput
from computeai_hpc.runtime.rank.stopping import StopRequest
from computeai_hpc.spec.launchers import LAUNCHERS
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import RankExit
from computeai_hpc.storage.workspace.samples import UsageSample

# The user's command may have a use for the last three, and they must not end the launcher.
_HANDLED = (signal.SIGTERM, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# So many seconds are left for the metrics of a log that was printed faster than it could be read.
_READING_AT_THE_END = 4
_READING_WHEN_STOPPED = 0.5
_DYING_TAKES = 2
_FIRST_RENDEZVOUS_CHECK = 5  # The kernel takes long to list its connections, and the ranks are busy starting.
_ORDERS = 0  # The supervisor's orders arrive on stdin.


def launch(attempt: AttemptFolder) -> int:
    """Run one rank. Return 0 however it ends, since any other status makes srun kill ranks that are still saving."""
    signals = Signals(*_HANDLED)
    rank = int(os.environ.pop("COMPUTEAI_LOCAL_RANK", "") or os.environ["SLURM_PROCID"])
    rank += int(os.environ.pop("COMPUTEAI_FIRST_RANK", 0))
    log.start(attempt.launcher_log(rank), is_verbose=False)
    own_ports = [rendezvous.reserve_port() for _ in range(int(os.environ.pop("COMPUTEAI_PORTS", 0)))]
    master_ports = [rendezvous.reserve_port() for _ in range(2)] if rank == 0 else []
    # The command gets a process group of its own, so that its `kill 0` is not taken for a cancellation.
    canary = processes.SignalCanary(own_group=True)
    host = os.uname().nodename
    hello = Hello(
        node_name=os.environ.get("SLURMD_NODENAME", host),
        host=host,
        pid=os.getpid(),
        group=canary.group,
        master_ports=[reserved.getsockname()[1] for reserved in master_ports],
        ports=[reserved.getsockname()[1] for reserved in own_ports],
    )
    send_report(rank, hello)
    with ExitStack() as cleanup:
        launcher = RankLauncher(attempt, rank, signals, canary, cleanup)
        rank_exit = launcher.run()
        with log.on_error("The rank's exit could not be recorded.", OSError):
            files.replace(attempt.exit(rank), rank_exit)
        send_report(rank, rank_exit)
    launcher.wait_for_the_others()
    return 0


class RankLauncher:
    """Waits for the supervisor's orders, runs the rank's command, and copies its output to the rank's log."""

    def __init__(
        self, attempt: AttemptFolder, rank: int, signals: Signals, canary: processes.SignalCanary, cleanup: ExitStack
    ) -> None:
        self._cleanup = cleanup
        self._canary = canary
        self._attempt = attempt
        self._rank = rank
        self._signals = signals
        self._output = RankOutput(attempt, rank)
        self._orders = LineSplitter()
        self._watched = [signals.fd, _ORDERS]
        self._launch: Launch | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._pipe: int | None = None  # The command's output arrives here, until all its processes have closed it.
        self._code: int | None = None
        self._is_stopping = False
        self._killed_at: float | None = None
        self._stop_request: StopRequest | None = None
        self._may_leave = False
        self._unmet_ports: list[int] = []
        # The sampler's thread sends nothing itself, since the pieces of two reports must not mix.
        self._samples = deque[UsageSample]()
        self._has_seen_gpus = False
        # The probe watches the size of this file, which is the number of the supervisor's last order to look.
        self._look_request = Path(f"/dev/shm/computeai-{os.urandom(12).hex()}")
        self._began = time.monotonic()
        self._next_rendezvous_check = self._began + _FIRST_RENDEZVOUS_CHECK
        self._next_report = self._began
        self._next_oom_check = self._began
        self._oom_kills_at_start = processes.count_oom_kills()
        self._oom_kills_reported = self._oom_kills_at_start
        processes.adopt_orphans()

    def run(self) -> RankExit:
        """Act on orders, signals and output until the rank has ended, and return how it ended."""
        while True:
            is_saving = self._stop_request is not None and self._stop_request.poll()
            if self._is_over(is_saving):
                break
            self._step()
        self._kill_leftovers()
        while self._pipe is not None and select.select([self._pipe], [], [], 1)[0]:
            self._read_output()
        self._output.metrics.finish(_READING_WHEN_STOPPED if self._is_stopping else _READING_AT_THE_END)
        # A closed connection may show only at its client. That matters once all is done, and would delay a restart.
        if self._rank == 0 or self._code == 0:
            self._look_for_rendezvous()
        return self._describe_exit()

    def _describe_exit(self) -> RankExit:
        # Without an exit status, the command was stopped before it started, or is stuck.
        code = -signal.SIGTERM if self._code is None else self._code
        return RankExit(
            rank=self._rank,
            host=os.uname().nodename,
            code=code,
            stopped=self._is_stopping,
            oom_killed=code != 0 and self._has_node_run_out_of_memory(),
            disk_full=self._output.disk_full,
            started=self._child is not None,
            has_its_gpus=code != 0 and usage.misses_gpus_by_mistake(self._output.tail),
            tail=self._output.tail if code else "",
            peak_memory=processes.measure_largest_child(),
        )

    def wait_for_the_others(self) -> None:
        """Stay after a kill for memory. Slurm would take this exit for a failure, and kill ranks that still save."""
        while not self._may_leave and _ORDERS in self._watched and self._has_node_run_out_of_memory():
            self._read_orders()

    def _has_node_run_out_of_memory(self) -> bool:
        return processes.count_oom_kills() > self._oom_kills_at_start

    @property
    def _running_pid(self) -> int | None:
        """Return the pid of the rank's command, for as long as that runs."""
        if self._child is None or self._code is not None:
            return None
        return self._child.pid

    def _is_over(self, is_saving: bool) -> bool:
        if self._code is None:
            # A process that is stuck in a failed GPU's driver never dies, and the supervisor needs its output.
            is_stuck = self._killed_at is not None and time.monotonic() > self._killed_at + _DYING_TAKES
            return is_stuck or (self._is_stopping and self._child is None)
        if not self._is_stopping or self._killed_at:
            return True
        # A shell dies of SIGTERM at once, while the program that it started is still saving.
        return self._pipe is None and not is_saving

    @property
    def _longest_wait(self) -> float:
        if self._is_stopping:
            return 0.01  # No signal announces the end of a grandchild that was saving.
        return 0.1 if self._output.metrics.is_behind else 1

    def _step(self) -> None:
        ready = select.select(self._watched, [], [], self._longest_wait)[0]
        if self._pipe in ready:
            self._read_output()
        self._reap()
        for number in self._signals.take() - {signal.SIGCHLD}:
            if not self._is_stopping:
                self._take_signal(number)
        if _ORDERS in ready:
            self._read_orders()
        self._run_due_checks()
        self._output.metrics.read_some()

    def _run_due_checks(self) -> None:
        now = time.monotonic()
        if self._rank == 0 and now >= self._next_rendezvous_check:
            self._next_rendezvous_check = now + min(_FIRST_RENDEZVOUS_CHECK + (now - self._began) / 20, 45)
            self._look_for_rendezvous()
        if now >= self._next_oom_check:
            self._next_oom_check = now + 1
            self._report_memory_kills()
        self._report_samples()

    def _report_samples(self) -> None:
        """Send the node's samples, from the first that shows a GPU. A later one without GPUs is news too."""
        while self._samples:
            sample = self._samples.popleft()
            self._has_seen_gpus |= bool(sample.gpus)
            if self._has_seen_gpus:
                is_staging = self._running_pid is not None and command.is_copying(self._running_pid)
                send_report(self._rank, Sampled(sample=sample, is_staging=is_staging))

    def _report_memory_kills(self) -> None:
        kills = processes.count_oom_kills()
        if kills > self._oom_kills_reported:
            self._oom_kills_reported = kills
            send_report(self._rank, Note(what="memory-kill"))

    def _take_signal(self, number: int) -> None:
        """Pass a signal on to the command, unless it has reached the command too."""
        if number == signal.SIGTERM:
            self._take_sigterm()
        elif not self._canary.saw(number) and self._running_pid:
            processes.send([self._running_pid], number)

    def _take_sigterm(self) -> None:
        self._is_stopping = True
        self._forbid_export()
        send_report(self._rank, Note(what="signalled"))
        if self._canary.saw(signal.SIGTERM):
            self._stop_request = StopRequest(self._pipe, self._nested_step)
            self._stop_request.note_sent_to_all()
        else:
            self._ask_to_stop()

    def _reap(self) -> None:
        """Collect every child that has exited, including the orphans that the launcher has adopted."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                code = os.waitstatus_to_exitcode(status)
                if self._child and pid == self._child.pid:
                    self._code = code
                    self._child.returncode = code
                elif pid == self._canary.process.pid:
                    self._canary.process.returncode = code

    def _read_orders(self) -> None:
        data = os.read(_ORDERS, 1 << 16)
        if not data:
            # The supervisor is gone, and the next attempt must find no rank still writing.
            self._watched.remove(_ORDERS)
            self._is_stopping = True
            self._kill()
        for line in self._orders.feed(data):
            match msgspec.json.decode(line, type=Launch | Order):
                case Launch() as launch if not self._is_stopping:
                    self._start(launch)
                case Order(what="stop") if not self._is_stopping:
                    self._is_stopping = True
                    self._forbid_export()
                    self._ask_to_stop()
                case Order(what="kill"):
                    # A process may take long to die, and the supervisor must not think that this node has.
                    send_report(self._rank, Note(what="heard"))
                    self._is_stopping = True
                    self._kill()
                case Order() as order:
                    self._obey(order)

    def _obey(self, order: Order) -> None:
        """Carry out an order that does not end the rank."""
        match order.what:
            case "leave":
                self._may_leave = True
            case "hurry":
                self._forbid_export()
            case "look":
                self._ask_for_stacks(order.look)
            case "warn":
                self._output.write(f"\ncomputeai: {order.text}\n".encode())
            case "dump":
                self._output.write(b"\ncomputeai: no sign of progress. The Python stacks of this rank:\n")
                processes.send(self._list_processes(), signal.SIGURG)

    def _ask_for_stacks(self, look: int) -> None:
        with log.on_error("The rank could not be asked for its stacks.", OSError):
            self._look_request.touch(0o600)
            self._cleanup.callback(self._look_request.unlink, missing_ok=True)
            os.truncate(self._look_request, look)

    def _forbid_export(self) -> None:
        """Make the file that tells the probe not to export the model, even if the script exits with 0."""
        mark = Path(f"{self._look_request}-ending")
        with log.on_error("The probe could not be told that the rank is ending.", OSError):
            mark.touch(0o600)
            self._cleanup.callback(mark.unlink, missing_ok=True)

    def _start(self, launch: Launch) -> None:
        if launch.is_set_up:
            launch = variables.adopt_setup(launch)
        self._launch = launch
        if launch.local_copy:
            from computeai_hpc.runtime.rank import local_copy

            self._cleanup.enter_context(local_copy.held(launch.local_copy))
        own = variables.for_rank(launch, self._rank) | {"COMPUTEAI_LOOK": str(self._look_request)}
        argv, own = command.make_command(launch, self._rank, self._make_node_caches(launch) | own)
        folder_variable = LAUNCHERS[launch.launcher].temporary_folder_variable
        if folder_variable:
            import shutil

            self._cleanup.callback(shutil.rmtree, own[folder_variable], ignore_errors=True)
        self._spawn(launch, argv, os.environ | own)
        if len(launch.places) > 1:
            jax_port = own["JAX_COORDINATOR_ADDRESS"].rpartition(":")[2]
            self._unmet_ports = [int(own["MASTER_PORT"]), int(jax_port)]
        self._start_sampling(launch)

    def _spawn(self, launch: Launch, argv: list[str], environ: dict[str, str]) -> None:
        if not launch.has_rank_variables:
            # By this variable, Open MPI takes a process for one of srun's ranks, and aborts. Lightning asks Open MPI.
            environ.pop("SLURM_STEP_ID", None)
        reader, writer = os.pipe()
        try:
            self._child = subprocess.Popen(
                argv,
                cwd=launch.cwd,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                process_group=self._canary.group,
                close_fds=False,  # MPI reaches Slurm through a descriptor that srun left open.
            )
        except OSError as error:
            self._output.write(os.fsencode(f"computeai: cannot start {error.filename}: {error.strerror}\n"))
            self._code = 127
        os.close(writer)
        self._pipe = reader
        self._watched.append(reader)

    def _start_sampling(self, launch: Launch) -> None:
        """Sample what the job uses on this node, if this is the node's first rank."""
        node, _ = launch.places[self._rank]
        if any(other == node for other, _ in launch.places[: self._rank]):
            return
        arguments = (self._attempt.usage(node), launch, node, self._samples.append)
        threading.Thread(target=usage.sample_for_ever, args=arguments, daemon=True).start()

    def _make_node_caches(self, launch: Launch) -> dict[str, str]:
        """Make a private folder on this node, and return the variables for caches that are to name it."""
        names = [name for name in launch.node_caches if name not in os.environ]
        if not names:
            return {}
        import tempfile

        folder = tempfile.TemporaryDirectory(prefix="computeai-", dir="/tmp", ignore_cleanup_errors=True)
        return dict.fromkeys(names, self._cleanup.enter_context(folder))

    def _read_output(self) -> None:
        if self._pipe is None:
            return
        data = os.read(self._pipe, 1 << 16)
        if not data:
            self._watched.remove(self._pipe)
            self._pipe = None
            return
        self._output.write(data)
        now = time.monotonic()
        if self._launch and now >= self._next_report:
            self._next_report = now + min(0.5 + (now - self._began) / 20, self._launch.report_every)
            send_report(self._rank, Note(what="active"))

    def _look_for_rendezvous(self) -> None:
        if self._unmet_ports and rendezvous.is_any_in_use(self._unmet_ports):
            self._unmet_ports = []
            send_report(self._rank, Note(what="met"))

    @property
    def _nested_step(self) -> dict[str, str] | None:
        """Return the variables that mark the rank's processes, if Pyxis runs them in a step of their own."""
        container = self._launch.find_container(self._rank) if self._launch else None
        if container and container.runtime == "pyxis":
            return {"COMPUTEAI_LOOK": str(self._look_request)}
        return None

    def _list_processes(self) -> set[int]:
        """Return all of the rank's processes."""
        found = {process.pid for process in processes.descendants([os.getpid()])}
        if self._nested_step:
            found |= processes.find_outsiders_with(self._nested_step, processes.ProcessTree())
        if self._running_pid:
            found.add(self._running_pid)
        return found

    def _ask_to_stop(self) -> None:
        if self._running_pid:
            self._stop_request = StopRequest(self._pipe, self._nested_step)
            self._stop_request.send(self._running_pid)

    def _kill_leftovers(self) -> None:
        """Kill what is left of the rank. Orphans come to the launcher, so without a child there is none to look for."""
        self._canary.process.kill()
        self._canary.process.wait()
        if self._nested_step or processes.has_children():
            self._kill()

    def _kill(self) -> None:
        if self._killed_at is None:
            self._killed_at = time.monotonic()
        processes.send(self._list_processes(), signal.SIGKILL)
