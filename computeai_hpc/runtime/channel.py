"""What the supervisor and its launchers say to each other, over srun's standard input and output.

That needs no port of ours, and is not held up by a shared file system's caches or by a full disk.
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

from computeai_hpc.spec.plan import Container, Inputs, PlannedRole
from computeai_hpc.storage.workspace.records import RankExit, ResumePoint


class Message(msgspec.Struct, frozen=True, kw_only=True, tag=str.lower):
    pass


class Hello(Message, frozen=True, kw_only=True):
    node_name: str
    host: str
    pid: int
    group: int  # the process group of its command
    master_ports: list[int] = []  # Rank 0 has one for PyTorch and one for JAX.
    ports: list[int] = []  # its own


class Note(Message, frozen=True, kw_only=True):
    what: Literal["signalled", "met", "active", "heard", "memory-kill"]


class Peer(msgspec.Struct, frozen=True, array_like=True):
    role: str
    index: int
    host: str
    ports: dict[str, list[int]]


class Launch(Message, frozen=True, kw_only=True):
    argv: list[bytes]
    setup_file: str | None
    cwd: str
    variables: dict[str, str]
    resume_args: list[str]
    point: ResumePoint | None
    places: list[tuple[int, int]]  # the node and the launcher's pid, by rank
    gpus_per_rank: int
    has_rank_variables: bool
    report_every: float
    local_copy: Inputs | None
    launcher: str = "torch"
    container: Container | None = None
    has_gpus: bool = False
    roles: list[PlannedRole] = []
    peers: list[Peer] = []  # by rank, where they have roles or ports
    pai_variables: bool = False
    node_caches: list[str] = []
    is_set_up: bool = False  # The launchers were started by the shell of --setup-once.

    def role_of(self, rank: int) -> PlannedRole | None:
        return next((role for role in self.roles if role.name == self.peers[rank].role), None)

    def container_of(self, rank: int) -> Container | None:
        role = self.role_of(rank)
        return role.container if role else self.container


class Order(Message, frozen=True, kw_only=True):
    what: Literal["stop", "kill", "look", "dump", "leave"]
    look: int = 0  # Its number.


Report = Hello | Note | RankExit

# srun keeps lines from different tasks apart only up to 1,024 bytes.
_PIECE = 900
_FRAME = re.compile(rb"@computeai (\d+)([+.])(.*)", re.S)


def report(rank: int, message: Report) -> None:
    data = msgspec.json.encode(message)
    with suppress(OSError):  # the supervisor is gone, which the end of our input will tell
        for start in range(0, len(data), _PIECE):
            mark = b"+" if start + _PIECE < len(data) else b"."
            os.write(1, b"@computeai %d%s%s\n" % (rank, mark, data[start : start + _PIECE]))


class Lines:
    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        return lines


class Reports:
    def __init__(self) -> None:
        self._pieces: defaultdict[int, bytes] = defaultdict(bytes)

    @staticmethod
    def is_report(line: bytes) -> bool:
        return _FRAME.search(line) is not None

    def feed(self, line: bytes) -> tuple[int, Report] | None:
        if frame := _FRAME.search(line):
            rank = int(frame[1])
            self._pieces[rank] += frame[3]
            if frame[2] == b".":
                with suppress(msgspec.DecodeError):  # cut short by a launcher's death
                    return rank, msgspec.json.decode(self._pieces.pop(rank), type=Report)
        return None


class Signals:
    """Signals as something to select on. Handled, not ignored, so that children get the defaults."""

    def __init__(self, *numbers: int) -> None:
        self.fd, writer = os.pipe()
        for fd in (self.fd, writer):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self.terminated = False  # the job itself is being ended, not only its ranks
        self.add(*numbers)

    @staticmethod
    def add(*numbers: int) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)

    def take(self) -> set[int]:
        try:
            numbers = set(os.read(self.fd, 4096))
        except BlockingIOError:
            return set()
        self.terminated |= signal.SIGTERM in numbers
        return numbers

    def wait_for_termination(self, within: float) -> bool:
        deadline = time.monotonic() + within
        while not self.terminated and select.select([self.fd], [], [], max(0, deadline - time.monotonic()))[0]:
            self.take()
        return self.terminated
