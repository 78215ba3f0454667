"""What the app knows of the jobs, kept fresh in the background."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from textual.dom import DOMNode
from textual.notifications import SeverityLevel
from textual.signal import Signal

from computeai_hpc.errors import ComputeAIError
from computeai_hpc.tui.background_calls import BackgroundCalls

if TYPE_CHECKING:
    from computeai_hpc.client import Client
    from computeai_hpc.client.types import ActiveJobs, EndedJobs, JobRow

ACTIVE = ("PENDING", "RUNNING")

# These are seconds between looks at the jobs' files.
_SHORTEST_PAUSE = 1.5
_PAUSE_WITHOUT_INPUT = 4  # It is longer because drawing costs more than looking.
_PAUSE_AFTER_ERROR = 30
_LONGEST_PAUSE = 60
_IDLE_SHARE_OF_A_CORE = 0.005

_INTERRUPTIONS = {"node-failure": "lost a node", "bad-node": "met a bad node"}


class _StoreOwner(Protocol):
    """What the store needs from the app."""

    calls: BackgroundCalls

    @property
    def polling_client(self) -> Client: ...
    @property
    def is_idle(self) -> bool: ...
    @property
    def seconds_since_input(self) -> float: ...
    def show_notice(self, text: str, severity: SeverityLevel = "information") -> None: ...


class _ActiveReading(NamedTuple):
    active: ActiveJobs
    tasks: dict[str, list[JobRow]]
    cpu_seconds: float


def list_news(before: JobRow, now: JobRow) -> Iterator[tuple[str, SeverityLevel]]:
    """Yield a notice for each thing that has happened to a job between two looks."""
    if now.interruptions > before.interruptions:
        name, _, cause = now.interrupted_by.rpartition(": ")
        happened = _INTERRUPTIONS.get(cause, f"was {cause}")
        yield f"{name} {happened}", "warning"
    if now.state == "RUNNING" and before.state == "PENDING":
        verb = "resumed" if now.attempts > 1 and not now.tasks else "started"
        yield f"{now.name} has {verb}", "information"
    if now.idle_gpus and not before.idle_gpus:
        yield f"{now.name} has idle GPUs", "warning"
    if now.state not in ACTIVE and before.state in ACTIVE:
        yield _describe_ending(now)


def _describe_ending(job: JobRow) -> tuple[str, SeverityLevel]:
    text = f"{job.name}: {job.state}"
    if job.note:
        text += f" ({job.note})"
    if job.state in ("FAILED", "UNKNOWN"):
        return text, "warning"
    return text, "information"


class JobStore:
    """Reads the active jobs often, and the ended jobs only when the workspace has changed."""

    def __init__(self, app: _StoreOwner) -> None:
        assert isinstance(app, DOMNode)
        self.changed = Signal[None](app, "jobs changed")
        self.active: ActiveJobs | None = None
        self.ended: list[JobRow] = []
        self.is_complete = False  # This says whether all ended jobs have been read.
        self.tasks: dict[str, list[JobRow]] = {}  # Each sweep that is unfolded has its tasks here.
        self.problem: str | None = None
        self._app = app
        self._recently_active: dict[str, JobRow] = {}
        self._stamp: object = None  # This changes whenever the ended jobs may have changed.
        self._cpu_seconds = 0.0  # The last look cost this much.
        self._next_look = 0.0

    def list_jobs(self) -> list[JobRow]:
        """Return all jobs. A job that has just ended stays among the first, until it is read as ended."""
        recent = self._recently_active
        return [*recent.values(), *(job for job in self.ended if job.id not in recent)]

    def refresh_if_due(self) -> None:
        if time.monotonic() >= self._next_look:
            self.refresh()

    def hurry(self) -> None:
        """Look again soon, because the user is back at the keys."""
        self._next_look = min(self._next_look, time.monotonic() + _SHORTEST_PAUSE + 10 * self._cpu_seconds)

    def refresh(self) -> None:
        self._next_look = math.inf
        unfolded = list(self.tasks)
        is_idle = self._app.is_idle

        def read() -> _ActiveReading:
            began = time.thread_time()
            job_list = self._app.polling_client.for_screen(is_idle).board
            active = job_list.live()
            tasks = {job_id: job_list.tasks(job_id) for job_id in unfolded}
            return _ActiveReading(active, tasks, time.thread_time() - began)

        if self._stamp is None:  # The first look shows ended jobs before Slurm is asked, which may take long.
            self._stamp = ()
            self._read_ended(check=False)
        self._app.calls.start("active", read, self._take_active, self._take_error)

    def _choose_pause(self) -> float:
        """Return the seconds until the next look. A busy workspace gets a longer pause, to keep its cost small."""
        if self._app.seconds_since_input > 10:
            pause = max(_PAUSE_WITHOUT_INPUT, self._cpu_seconds / _IDLE_SHARE_OF_A_CORE)
        else:
            pause = max(_SHORTEST_PAUSE, 10 * self._cpu_seconds)
        return min(pause, _LONGEST_PAUSE)

    def _take_active(self, reading: _ActiveReading) -> None:
        active = reading.active
        # A sweep may have been folded or unfolded during the look.
        tasks = {job_id: reading.tasks.get(job_id, known) for job_id, known in self.tasks.items()}
        has_changed = (self.active, self.tasks, self.problem) != (active, tasks, None)
        self.active = active
        self.tasks = tasks
        self.problem = None
        self._cpu_seconds = reading.cpu_seconds
        self._next_look = time.monotonic() + self._choose_pause()
        self._remember_and_announce(active.lines)
        # A job that computeai did not submit never appears among the ended jobs, so it is forgotten now.
        self._recently_active = {
            job_id: job for job_id, job in self._recently_active.items() if not job.foreign or job in active.lines
        }
        if active.stamp != self._stamp:
            self._stamp = active.stamp
            self._read_ended(check=True)
        if has_changed:
            self.changed.publish(None)

    def _remember_and_announce(self, jobs: list[JobRow]) -> None:
        for job in jobs:
            if job.id in self._recently_active:
                for text, severity in list_news(self._recently_active[job.id], job):
                    self._app.show_notice(text, severity)
            self._recently_active[job.id] = job

    def _read_ended(self, check: bool) -> None:
        stamp = self._stamp
        self._app.calls.start(
            "ended",
            lambda: self._app.polling_client.board.past(check),
            lambda ended: self._take_ended(ended, check, stamp),
            self._take_error,
        )

    def _take_ended(self, ended: EndedJobs, was_checked: bool, stamp: object) -> None:
        self.ended = ended.lines
        self.is_complete = ended.complete
        if ended.complete and stamp == self._stamp and self.active:
            self._retire_ended(self.active)
        elif was_checked and not ended.complete:
            self._read_ended(check=True)
        self.changed.publish(None)

    def _retire_ended(self, active: ActiveJobs) -> None:
        """Announce how the jobs that are no longer active have ended, and drop them from the recent jobs."""
        active_ids = {job.id for job in active.lines}
        just_ended = [job for job in self.ended if job.id in self._recently_active and job.id not in active_ids]
        self._remember_and_announce(just_ended)
        self._recently_active = {job_id: job for job_id, job in self._recently_active.items() if job_id in active_ids}

    def _take_error(self, error: ComputeAIError) -> None:
        # The cause may be an unfolded sweep that has been removed, so the sweeps are folded and read again at once.
        pause = 0 if self.tasks else _PAUSE_AFTER_ERROR
        self._next_look = time.monotonic() + pause
        self.problem = str(error)
        self.tasks = {}
        self.changed.publish(None)
