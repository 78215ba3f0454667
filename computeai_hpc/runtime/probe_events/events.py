"""The events that the probe writes, and the orders that it reads."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from computeai_hpc.common import files

Stamp = tuple[int, int]  # A file's size, and its time in nanoseconds.
ANY = "*"  # A fork's orders have this for a program, a flag or a call, and are then for the first that trains.


class RoundName(NamedTuple):
    """Names the files that a program writes between two optimizer steps. Its ranks arrive at the same name."""

    program: str
    steps: int
    number: int


class Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="event", tag=str.lower):
    time: float


class Save(Event, frozen=True, kw_only=True):
    """A save has begun."""

    path: str
    library: str | None  # None for a file that the script opened itself. No Saved follows then.
    round: RoundName | None = None  # None for the probe's own save of a training loop.
    holds: frozenset[str] = frozenset()
    replaces: Stamp | None = None
    is_new: bool = True
    sought: Literal["file", "folder"] | None = None  # What the script had looked for before it began to train.
    call: str | None = None  # The call of `fit` that was running, and its step.
    step: int = 0
    # This file in the task's exports/ says which model it holds. It is "" from a rank that leaves that to the first.
    layout: str | None = None


class Saved(Event, frozen=True, kw_only=True):
    """A save has ended well."""

    path: str
    holds: frozenset[str]
    stamp: Stamp | None


class Named(Event, frozen=True, kw_only=True):
    """A file or folder has got a name, by a rename, a link or a copy."""

    round: RoundName
    how: Literal["rename", "link", "copy", "symlink"]
    source: str
    path: str
    replaces: Stamp | None


class Previous(Event, frozen=True, kw_only=True):
    """The version of `path` that a save replaces is kept as `copy`."""

    round: RoundName
    path: str
    copy: str
    stamp: Stamp


class Unprotected(Event, frozen=True, kw_only=True):
    """The version of `path` that a save replaces could not be kept."""

    round: RoundName
    path: str
    reason: str


class Settled(Event, frozen=True, kw_only=True):
    """The script has gone on after a round of saves."""

    round: RoundName
    by_step: bool


class Exited(Event, frozen=True, kw_only=True):
    """A process has ended in good order after a round of saves."""

    round: RoundName


class Another(Event, frozen=True, kw_only=True):
    """A program has gone on to train another model."""

    program: str
    is_stopped: bool  # The probe has ended it, since that model was about to resume from the first one's checkpoint.


class Load(Event, frozen=True, kw_only=True):
    """The script has loaded a file or folder, after so many optimizer steps."""

    path: str
    steps: int
    after_save: bool


class Step(Event, frozen=True, kw_only=True):
    """A process has made its first optimizer step."""


class Option(Event, frozen=True, kw_only=True):
    """The script's parser has an option that plainly means resuming."""

    program: str
    flag: str
    takes: Literal["path", "nothing"] | None  # None for a value that we could not give.
    is_used: bool


class Filled(Event, frozen=True, kw_only=True):
    """The probe has added these words to the script's arguments."""

    words: list[str]


class Variable(Event, frozen=True, kw_only=True):
    """The script asked for one of the resume variables."""

    name: str


class Fit(Event, frozen=True, kw_only=True):
    """A call of a library's training loop has begun."""

    call: str
    program: str
    library: str
    is_saved: bool  # The probe saves it.
    by_script: bool  # The script resumes it.
    checkpoint: str | None  # The probe resumes it from this.
    shapes: str
    settings: str
    origin: str | None


class Resumed(Event, frozen=True, kw_only=True):
    """A training loop has taken the checkpoint that the probe gave it."""

    call: str
    path: str


class Fitted(Event, frozen=True, kw_only=True):
    """A call of a training loop has returned."""

    call: str


class Best(Event, frozen=True, kw_only=True):
    """A training loop holds this save to be its best so far."""

    path: str


class Unsaved(Event, frozen=True, kw_only=True):
    """The probe could not save a training loop."""

    reason: str


class ProjectChanged(Event, frozen=True, kw_only=True, tag="changed"):
    """The script has written to this path of the user's project, which could not be copied first."""

    path: str


class Missed(Event, frozen=True, kw_only=True):
    """The script has looked for this path of the project, which was left out of the frozen copy."""

    path: str


class Exporting(Event, frozen=True, kw_only=True):
    """The script has ended, and its model is being exported. This is repeated, as a sign of life."""


class Aside(Event, frozen=True, kw_only=True):
    """The probe has stopped observing a library."""

    library: str


_OfSaves = Save | Saved | Named | Previous | Unprotected | Settled | Exited
_OfTheScript = Load | Step | Option | Filled | Variable | Aside | Another | ProjectChanged | Missed | Exporting
_OfFits = Fit | Resumed | Fitted | Unsaved | Best
_DECODER: "msgspec.json.Decoder[Event]" = msgspec.json.Decoder(_OfSaves | _OfTheScript | _OfFits)


class FillOrder(msgspec.Struct, frozen=True, kw_only=True):
    """Tells the probe to give a checkpoint to a program's resume option."""

    program: str
    flag: str
    path: str
    shards: dict[int, str]


class FitOrder(msgspec.Struct, frozen=True, kw_only=True):
    """Tells the probe to resume one call of a training loop."""

    checkpoint: str
    step: int
    origin: str | None  # What the script asked to start from in its first attempt.
    own: list[str]  # The script's own saves. If it loads one, it resumes by itself.
    shapes: str
    settings: str | None  # None where the user may have changed them on purpose.
    library: str | None = None  # A fork's order is only for this library's loop.


class Orders(msgspec.Struct, frozen=True, kw_only=True):
    """What the supervisor tells the probe for one attempt, in orders.json."""

    task: str
    beside: str
    attempt: int
    first_started: float  # Both times are by the file server's clock.
    started: float
    keep_earlier: bool  # Keep what earlier attempts saved, in case the script starts over.
    roots: list[str]
    command: list[str]
    earlier: dict[str, float]  # The checkpoints of earlier attempts, each with its time.
    fill: FillOrder | None
    manages_fits: bool
    save_every: int
    fits: dict[str, FitOrder]
    guarded: list[str]  # These two are paths in the project, as the plan has them.
    left_out: list[str]
    is_fork_start: bool = False  # `earlier` has the checkpoint that --from named.
    exports: str | None = None  # The model is to be exported to this folder.


class ProbedProcess(NamedTuple):
    attempt: int
    file: str

    @property
    def is_first_rank(self) -> bool:
        return self.file.startswith("0-")


class EventReader:
    """Reads the events that have been added to an attempt's files since the last call."""

    def __init__(self, folder: Path, attempt: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._offsets: dict[str, int] = {}

    def read_new(self) -> Iterator[tuple[ProbedProcess, Event]]:
        """Yield the new events, each with the process that wrote it."""
        grown = []
        for name in files.names_in(self._folder):
            with suppress(FileNotFoundError):
                status = files.stat_afresh(self._folder / name)
                if status.st_size > self._offsets.get(name, 0):
                    grown.append((status.st_mtime, name))
        # A shell script may run several programs in turn.
        for _, name in sorted(grown):
            process = ProbedProcess(self._attempt, name)
            for event in self._read_rest(name):
                yield process, event

    def _read_rest(self, name: str) -> Iterator[Event]:
        with (self._folder / name).open("rb") as file:
            file.seek(self._offsets.get(name, 0))
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offsets[name] = self._offsets.get(name, 0) + len(line)
                if line != b"\n":
                    with suppress(msgspec.DecodeError):  # A full disk may have cut the line short.
                        yield _DECODER.decode(line)
