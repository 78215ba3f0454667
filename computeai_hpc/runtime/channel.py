"""The messages between the supervisor and its launchers, which travel over srun's standard input and output.

That needs no port, and is not held up by a shared file system's caches or by a full disk.
"""

import os
import re
import select
import signal
import time
from collections import defaultdict
from contextlib import suppress
from typing import Literal

import msgspec

from computeai_hpc.common import log
from computeai_hpc.spec.plan import Container, Inputs, PlannedRole
from computeai_hpc.storage.workspace.records import RankExit, ResumePoint
from computeai_hpc.storage.workspace.samples import UsageSample


class Message(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower):
    pass


class Hello(Message, frozen=True, kw_only=True):
    """A launcher's first report. The supervisor sends `Launch` once it has a hello from every rank."""

    node_name: str
    host: str
    pid: int
    group: int  # The rank's command runs in this process group.
    master_ports: list[int] = []  # Rank 0 has one for PyTorch and one for JAX.
    ports: list[int] = []  # The launcher has reserved these for its own rank.


class Note(Message, frozen=True, kw_only=True):
    """A launcher's report of something that it has seen.

    signalled: the launcher has received SIGTERM.
    met: the ranks have connected to MASTER_PORT.
    active: the rank is printing.
    heard: the order to kill has arrived.
    memory-kill: the kernel has killed a process on this node for lack of memory.
    """

    what: Literal["signalled", "met", "active", "heard", "memory-kill"]


class Sampled(Message, frozen=True, kw_only=True):
    """A sample of a node that has GPUs, from the launcher of its first rank."""

    sample: UsageSample
    is_staging: bool  # The rank is still making its local copy of the datasets.


class Peer(msgspec.Struct, frozen=True, array_like=True):
    """Where one rank can be reached."""

    role: str
    index: int  # It is counted within the role.
    host: str
    ports: dict[str, list[int]]


class Launch(Message, frozen=True, kw_only=True):
    """The order to start the ranks, with all that a launcher needs for that."""

    argv: list[bytes]
    setup_file: str | None
    cwd: str
    variables: dict[str, str]
    resume_args: list[str]
    point: ResumePoint | None
    places: list[tuple[int, int]]  # Each rank has the number of its node and the pid of its launcher.
    gpus_per_rank: int
    has_rank_variables: bool
    report_every: float
    local_copy: Inputs | None
    launcher: str = "torch"
    container: Container | None = None
    has_gpus: bool = False
    roles: list[PlannedRole] = []
    peers: list[Peer] = []  # Each rank has one, if the ranks have roles or ports.
    pai_variables: bool = False
    node_caches: list[str] = []
    is_set_up: bool = False  # The launchers were started by the shell of --setup-once.

    def find_role(self, rank: int) -> PlannedRole | None:
        return next((role for role in self.roles if role.name == self.peers[rank].role), None)

    def find_container(self, rank: int) -> Container | None:
        role = self.find_role(rank)
        return role.container if role else self.container

    def find_launcher(self, rank: int) -> str:
        role = self.find_role(rank)
        return role.launcher if role else self.launcher

    def count_gpus(self, rank: int) -> int:
        role = self.find_role(rank)
        return role.gpus if role else self.gpus_per_rank


class Order(Message, frozen=True, kw_only=True):
    """An order to every launcher.

    stop: send SIGTERM to the rank, so that it can save.
    kill: send SIGKILL to all of the rank's processes.
    look: have the probe write the rank's stacks to the attempt's folder.
    dump: have the rank print its stacks to its log.
    warn: put the text in the rank's log.
    hurry: have the probe give up any export, since the time limit is near.
    leave: exit, since every rank has ended.
    """

    what: Literal["stop", "kill", "look", "dump", "warn", "hurry", "leave"]
    look: int = 0  # This numbers the orders to look.
    text: str = ""


Report = Hello | Note | Sampled | RankExit

# srun keeps the lines of different tasks apart only up to 1,024 bytes, so a report is sent in pieces.
_PIECE_BYTES = 900
_MORE = b"+"
_LAST = b"."
_PIECE = re.compile(rb"@computeai (?P<rank>\d+)(?P<mark>[+.])(?P<data>.*)", re.S)


def send_report(rank: int, report: Report) -> None:
    """Send a report to the supervisor. If that is gone, the launcher learns so from the end of its input."""
    data = msgspec.json.encode(report)
    with log.on_error("A report could not be sent to the supervisor.", OSError), suppress(BrokenPipeError):
        for start in range(0, len(data), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            mark = _MORE if end < len(data) else _LAST
            os.write(1, b"@computeai %d%s%s\n" % (rank, mark, data[start:end]))


class LineSplitter:
    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Take the next bytes of a stream, and return the lines that they complete."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        return lines


class ReportDecoder:
    """Puts reports together from their pieces, which may arrive mixed with those of other ranks."""

    def __init__(self) -> None:
        self._pieces: defaultdict[int, bytes] = defaultdict(bytes)

    @staticmethod
    def is_report(line: bytes) -> bool:
        return _PIECE.search(line) is not None

    def feed(self, line: bytes) -> tuple[int, Report] | None:
        """Take one line, and return the rank and its report if the line completes one."""
        piece = _PIECE.search(line)
        if piece is None:
            return None
        rank = int(piece["rank"])
        self._pieces[rank] += piece["data"]
        if piece["mark"] == _MORE:
            return None
        with log.on_error("A report was cut short, probably by the death of its launcher.", msgspec.DecodeError):
            return rank, msgspec.json.decode(self._pieces.pop(rank), type=Report)
        return None


class Signals:
    """Turns signals into a descriptor to select on. They are handled, not ignored, so children get the defaults."""

    def __init__(self, *numbers: int) -> None:
        self.fd, writer = os.pipe()
        for fd in (self.fd, writer):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.terminated = False  # SIGTERM has arrived. For a supervisor, the whole job is then being ended.
        self.add(*numbers)

    @staticmethod
    def add(*numbers: int) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def take(self) -> set[int]:
        """Return the signals that have arrived since the last call."""
        try:
            numbers = set(os.read(self.fd, 4096))
        except BlockingIOError:
            return set()
        if signal.SIGTERM in numbers:
            self.terminated = True
        for number in numbers - {signal.SIGCHLD}:
            log.debug("Received %s.", signal.Signals(number).name)
        return numbers

    def wait_for_termination(self, within: float) -> bool:
        """Wait for SIGTERM for at most so many seconds, and return whether it has arrived."""
        deadline = time.monotonic() + within
        while not self.terminated:
            readable, _, _ = select.select([self.fd], [], [], max(0, deadline - time.monotonic()))
            if not readable:
                break
            self.take()
        return self.terminated
