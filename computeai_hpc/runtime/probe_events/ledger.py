"""Everything that the probe has reported of a task, over all of its attempts."""

from collections import defaultdict
from dataclasses import dataclass, field

from computeai_hpc.runtime.probe_events.events import (
    Another,
    Aside,
    Best,
    Changed,
    Event,
    EventReader,
    Filled,
    Fit,
    Fitted,
    Load,
    Missed,
    Option,
    ProbedProcess,
    Resumed,
    Save,
    Step,
    Unsaved,
    Variable,
)
from computeai_hpc.runtime.probe_events.runs import Runs
from computeai_hpc.runtime.probe_events.writes import Writes
from computeai_hpc.storage.workspace.layout import TaskFolder

_MOST_LOADS = 200
_MOST_FITS = 200


@dataclass
class AttemptEvents:
    """What the script did in one attempt, apart from saving."""

    has_stepped: bool = False
    has_saved: bool = False
    loads: list[str] = field(default_factory=list)  # Those that a process made before it stepped or saved.
    options: dict[tuple[str, str], Option] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)  # The resume variables that it asked for.
    filled: list[str] = field(default_factory=list)
    is_stopped: bool = False  # The probe ended it, since it used the filled option for a second model.
    fits: dict[str, Fit] = field(default_factory=dict)
    running_fit: Fit | None = None
    resumed: str | None = None  # What the probe last resumed a training loop from.
    unsaved: str | None = None
    changed: set[str] = field(default_factory=set)
    missed: set[str] = field(default_factory=set)

    @property
    def loading(self) -> str | None:
        """Return the checkpoint that the probe has given to a training loop, until the loop has taken it."""
        given = self.running_fit.checkpoint if self.running_fit else None
        return None if given == self.resumed else given


class ProbeLog:
    def __init__(self, task: TaskFolder | None = None) -> None:
        """Read what there is of `task`. With no task, the ledger stays empty."""
        self.writes = Writes()
        self.runs = Runs()
        self.attempts: defaultdict[int, AttemptEvents] = defaultdict(AttemptEvents)
        self.count = 0
        self.best: str | None = None  # The save that the training loop last held to be its best.
        numbers = task.attempt_numbers() if task else []
        self._readers = [EventReader(task.attempt(number).probe, number) for number in numbers if task]
        self.catch_up()
        # Only the last attempt can still be running.
        self._readers = self._readers[-1:]

    @property
    def variables(self) -> set[str]:
        """Return the resume variables that the script asked for in the attempts in which it saved."""
        return {name for doings in self.attempts.values() if doings.has_saved for name in doings.variables}

    def catch_up(self) -> None:
        for reader in self._readers:
            for process, event in reader.news():
                self.count += 1
                self.writes.add(process, event)
                self.runs.add(process, event)
                self._add(process, event)

    def _add(self, process: ProbedProcess, event: Event) -> None:
        doings = self.attempts[process.attempt]
        match event:
            case Save():
                doings.has_saved = True
                if event.round is None:
                    doings.unsaved = None
            case Step():
                doings.has_stepped = True
            case Load(steps=0, after_save=False) if event.path not in doings.loads:
                doings.loads = [*doings.loads[-_MOST_LOADS:], event.path]
            case Option():
                doings.options[event.program, event.flag] = event
            case Filled():
                doings.filled = event.words
            case Another(is_stopped=True):
                doings.is_stopped = True
            case Variable():
                doings.variables.add(event.name)
            case Fit():
                doings.running_fit = doings.fits[event.call] = event
                if len(doings.fits) > _MOST_FITS:
                    del doings.fits[next(iter(doings.fits))]
            case Fitted():
                doings.running_fit = None
            case Aside() if doings.running_fit and doings.running_fit.library in event.library:
                doings.running_fit = None
            case Resumed():
                doings.resumed = event.path
            case Changed():
                doings.changed.add(event.path)
            case Missed():
                doings.missed.add(event.path)
            case Best():
                self.best = event.path
            case Unsaved():
                doings.unsaved = event.reason
