"""One per rank: sets RANK and the rest, starts the user's command, and reports how it ended."""

import os
import select
import signal
import subprocess
import threading
import time
from contextlib import ExitStack, suppress

import msgspec

from computeai_hpc.runtime import processes, rendezvous, usage, variables
from computeai_hpc.runtime.channel import Hello, Launch, Lines, Note, Order, Signals, report
from computeai_hpc.runtime.output import Output
from computeai_hpc.workspace import files
from computeai_hpc.workspace.layout import AttemptFolder
from computeai_hpc.workspace.records import RankExit

# The user's command may have a use for the last three, and they must not end us.
_HANDLED = (signal.SIGTERM, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# So many seconds are left for the metrics of a log that was printed faster than it could be read.
_READING_AT_THE_END = 4
_READING_WHEN_STOPPED = 0.5


def launch(attempt: AttemptFolder) -> int:
    """Always 0, since any other status makes srun kill the ranks that are still saving."""
    signals = Signals(*_HANDLED)
    rank = int(os.environ.pop("COMPUTEAI_LOCAL_RANK", "") or os.environ["SLURM_PROCID"])
    rank += int(os.environ.pop("COMPUTEAI_FIRST_RANK", 0))
    own_ports = [rendezvous.reserve_port() for _ in range(int(os.environ.pop("COMPUTEAI_PORTS", 0)))]
    claim = rendezvous.reserve_port() if rank == 0 else None
    # The command gets a process group of its own, so that its `kill 0` is not taken for a cancellation.
    host, witness = os.uname().nodename, processes.Witness(own_group=True)
    hello = Hello(
        node_name=os.environ.get("SLURMD_NODENAME", host),
        host=host,
        pid=os.getpid(),
        group=witness.group,
        port=claim.getsockname()[1] if claim else None,
        ports=[held.getsockname()[1] for held in own_ports],
    )
    report(rank, hello)
    with ExitStack() as held:
        ending = Launcher(attempt, rank, signals, witness, held).run()
        with suppress(OSError):
            files.replace(attempt.exit(rank), ending)
        report(rank, ending)
    return 0


class Launcher:
    def __init__(
        self, attempt: AttemptFolder, rank: int, signals: Signals, witness: processes.Witness, held: ExitStack
    ) -> None:
        self._held = held
        self._witness = witness
        self._attempt = attempt
        self._rank = rank
        self._signals = signals
        self._output = Output(attempt, rank)
        self._orders = Lines()
        self._inputs = [signals.fd, 0]
        self._launch: Launch | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._pipe: int | None = None
        self._code: int | None = None
        self._stopping = False
        self._killed = False
        self._unmet_port: int | None = None
        self._next_look = self._next_report = self._began = time.monotonic()
        self._oom_kills = processes.oom_kills()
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
            tail=self._output.tail if code else "",
        )

    def _is_over(self) -> bool:
        if self._code is None:
            return self._stopping and self._child is None
        # A shell dies of SIGTERM at once, while the program that it started is still saving.
        return not self._stopping or self._killed or self._pipe is None

    def _step(self) -> None:
        ready = select.select(self._inputs, [], [], 0.1 if self._output.metrics.is_behind else 1)[0]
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
        self._output.metrics.read_some()

    def _signalled(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._stopping = True
            report(self._rank, Note(what="signalled"))
        if self._witness.saw(number) or self._child is None or self._code is not None:
            return
        if number == signal.SIGTERM:
            self._stop()
        else:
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
                    self._stop()
                case Order(what="kill"):
                    self._stopping = True
                    self._kill()
                case Order(what="dump"):
                    self._output.write(b"\ncomputeai: no sign of progress. The Python stacks of this rank:\n")
                    processes.send(self._descendants(), signal.SIGURG)

    def _start(self, launch: Launch) -> None:
        if launch.is_set_up:
            launch = variables.as_set_up(launch)
        self._launch = launch
        if launch.local_copy:
            from computeai_hpc.runtime import local_copy

            self._held.enter_context(local_copy.held(launch.local_copy))
        argv, own = variables.command(launch, self._rank, variables.for_rank(launch, self._rank))
        reader, writer = os.pipe()
        try:
            self._child = subprocess.Popen(
                argv, cwd=launch.cwd, env=os.environ | own, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer,
                process_group=self._witness.group,
                close_fds=False,  # MPI reaches Slurm through a descriptor that srun left open
            )  # fmt: skip
        except OSError as error:
            self._output.write(os.fsencode(f"computeai: cannot start {error.filename}: {error.strerror}\n"))
            self._code = 127
        os.close(writer)
        self._pipe = reader
        self._inputs.append(reader)
        self._unmet_port = int(own["MASTER_PORT"]) if len(launch.places) > 1 else None
        node = launch.places[self._rank][0]
        if all(other != node for other, _ in launch.places[: self._rank]):
            launchers = [pid for other, pid in launch.places if other == node]
            arguments = (self._attempt.usage(node), launchers)
            threading.Thread(target=usage.sample_for_ever, args=arguments, daemon=True).start()

    def _read_output(self) -> None:
        if self._pipe is None:
            return
        if data := os.read(self._pipe, 1 << 16):
            self._output.write(data)
            if self._launch and self._launch.report_every and time.monotonic() >= self._next_report:
                self._next_report = time.monotonic() + self._launch.report_every
                report(self._rank, Note(what="active"))
        else:
            self._inputs.remove(self._pipe)
            self._pipe = None

    def _look_for_rendezvous(self) -> None:
        if self._unmet_port and rendezvous.is_in_use(self._unmet_port):
            self._unmet_port = None
            report(self._rank, Note(what="met"))

    def _descendants(self) -> set[int]:
        found = {process.pid for process in processes.descendants([os.getpid()])}
        return found | ({self._child.pid} if self._child and self._code is None else set())

    def _stop(self) -> None:
        if self._child and self._code is None:
            processes.ask_to_stop(self._child.pid)

    def _kill(self) -> None:
        self._killed = True
        processes.send(self._descendants(), signal.SIGKILL)
