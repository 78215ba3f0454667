"""Everything that the probe has reported of a task, over all of its attempts."""

from collections import defaultdict
from dataclasses import dataclass, field

from computeai_hpc.runtime.probe_events.events import (
    Another,
    Aside,
    Best,
    Event,
    EventReader,
    Filled,
    Fit,
    Fitted,
    Load,
    Missed,
    Option,
    ProjectChanged,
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
    unsaved_loads: list[str] = field(default_factory=list)  # Those before a step, of files that the task never saved.
    options: dict[tuple[str, str], Option] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)  # The resume variables that it asked for.
    filled: list[str] = field(default_factory=list)
    is_stopped: bool = False  # The probe ended it, since it used the filled option for a second model.
    fits: dict[str, Fit] = field(default_factory=dict)
    running_fit: Fit | None = None
    resumed: str | None = None  # What the probe last resumed a training loop from.
    unsaved: str | None = None  # Why the probe's last save of a training loop failed.
    changed: set[str] = field(default_factory=set)  # The paths of the user's project that it wrote to.
    missed: set[str] = field(default_factory=set)  # The paths that it looked for, and that were not frozen.

    @property
    def loading(self) -> str | None:
        """Return the checkpoint that the probe has given to a training loop, until the loop has taken it."""
        given = self.running_fit.checkpoint if self.running_fit else None
        return None if given == self.resumed else given

    def add(self, event: Event) -> None:
        """Take in one event. Each of the three methods below ignores the events of the others."""
        self._add_activity(event)
        self._add_resume_sign(event)
        self._add_fit_event(event)

    def note_unsaved_load(self, path: str) -> None:
        if path not in self.unsaved_loads:
            self.unsaved_loads = [*self.unsaved_loads[-_MOST_LOADS:], path]

    def _add_activity(self, event: Event) -> None:
        match event:
            case Save():
                self.has_saved = True
                if event.round is None:  # The probe has begun another save of its own.
                    self.unsaved = None
            case Step():
                self.has_stepped = True
            case ProjectChanged():
                self.changed.add(event.path)
            case Missed():
                self.missed.add(event.path)

    def _add_resume_sign(self, event: Event) -> None:
        match event:
            case Load(steps=0, after_save=False) if event.path not in self.loads:
                self.loads = [*self.loads[-_MOST_LOADS:], event.path]
            case Option():
                self.options[event.program, event.flag] = event
            case Filled():
                self.filled = event.words
            case Another(is_stopped=True):
                self.is_stopped = True
            case Variable():
                self.variables.add(event.name)

    def _add_fit_event(self, event: Event) -> None:
        match event:
            case Fit():
                self.running_fit = event
                self.fits[event.call] = event
                if len(self.fits) > _MOST_FITS:
                    del self.fits[next(iter(self.fits))]
            case Fitted():
                self.running_fit = None
            case Aside() if self.running_fit and self.running_fit.library in event.library:
                self.running_fit = None
            case Resumed():
                self.resumed = event.path
            case Unsaved():
                self.unsaved = event.reason


class ProbeLog:
    """The probe's events of a task, summed up."""

    def __init__(self, task: TaskFolder | None = None) -> None:
        """Read what there is of `task`. With no task, the log stays empty."""
        self.writes = Writes()
        self.runs = Runs()
        self.attempts: defaultdict[int, AttemptEvents] = defaultdict(AttemptEvents)
        self.count = 0
        self.best: str | None = None  # The save that the training loop last held to be its best.
        self._readers: list[EventReader] = []
        if task:
            self._readers = [EventReader(task.attempt(number).probe, number) for number in task.attempt_numbers()]
        self.catch_up()
        # Only the last attempt can still be running.
        self._readers = self._readers[-1:]

    @property
    def variables(self) -> set[str]:
        """Return the resume variables that the script asked for in the attempts in which it saved."""
        return {name for seen in self.attempts.values() if seen.has_saved for name in seen.variables}

    def catch_up(self) -> None:
        """Read the events that have been written since the last call."""
        for reader in self._readers:
            for process, event in reader.read_new():
                self.count += 1
                self.writes.add(process, event)
                self.runs.add(process, event)
                self.attempts[process.attempt].add(event)
                if isinstance(event, Load) and not event.steps and event.path not in self.writes.by_path:
                    self.attempts[process.attempt].note_unsaved_load(event.path)
                if isinstance(event, Best):
                    self.best = event.path
