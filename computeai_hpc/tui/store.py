"""What the app knows of the jobs, kept fresh in the background."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from textual.signal import Signal

from computeai_hpc.errors import ComputeAIError

if TYPE_CHECKING:
    from computeai_hpc.jobs.status.job_list import ActiveJobs, EndedJobs, JobRow
    from computeai_hpc.tui.app import ComputeAI

QUICKEST = 1.5  # seconds between looks at the files
RESTING = 4  # the same while no key is pressed, since drawing costs more than looking
CORE_SHARE = 0.005  # while idle
ACTIVE = ("PENDING", "RUNNING")


def news(before: JobRow | None, now: JobRow) -> Iterator[tuple[str, bool]]:
    """Each notice, with whether it is bad."""
    if before is None:
        return
    if now.interruptions > before.interruptions:
        name, _, cause = now.interrupted_by.rpartition(": ")
        happened = {"node-failure": "lost a node", "bad-node": "met a bad node"}.get(cause, f"was {cause}")
        yield f"{name} {happened}", True
    if now.state == "RUNNING" and before.state == "PENDING":
        yield f"{now.name} has {'resumed' if now.attempts > 1 and not now.tasks else 'started'}", False
    if now.state not in ACTIVE and before.state in ACTIVE:
        yield f"{now.name}: {now.state}{f' ({now.note})' if now.note else ''}", now.state in ("FAILED", "UNKNOWN")


class Store:
    def __init__(self, app: ComputeAI) -> None:
        self.changed = Signal[None](app, "jobs changed")
        self.live: ActiveJobs | None = None
        self.past: list[JobRow] = []
        self.is_complete = False  # whether the history has been read through
        self.tasks: dict[str, list[JobRow]] = {}  # of the sweeps that are unfolded
        self.problem: str | None = None
        self._app = app
        self._seen: dict[str, JobRow] = {}
        self._stamp: object = None
        self._cost = 0.0
        self._due = 0.0

    def lines(self) -> list[JobRow]:
        """A job that has just ended stays until the history has it."""
        current = self._seen
        return [*current.values(), *(line for line in self.past if line.id not in current)]

    def tick(self) -> None:
        if time.monotonic() >= self._due:
            self.refresh()

    def hurry(self) -> None:
        """Somebody is back at the keys."""
        self._due = min(self._due, time.monotonic() + QUICKEST + 10 * self._cost)

    def refresh(self) -> None:
        self._due = float("inf")
        unfolded, idle = list(self.tasks), self._app.is_idle

        def look() -> tuple[ActiveJobs, dict[str, list[JobRow]], float]:
            before, client = time.thread_time(), self._app.watcher.for_screen(idle)
            live = client.board.live()
            tasks = {job: client.board.tasks(job) for job in unfolded}
            return live, tasks, time.thread_time() - before

        if self._stamp is None:  # before Slurm is asked, which may take long
            self._stamp = ()
            self._read_past(check=False)
        self._app.errands.send("live", look, self._got_live, self._failed)

    def _got_live(self, found: tuple[ActiveJobs, dict[str, list[JobRow]], float]) -> None:
        before, (self.live, tasks, self._cost) = (self.live, dict(self.tasks), self.problem), found
        # A busy workspace is looked at less often, so that its cost stays a small share of one core.
        pause = max(RESTING, self._cost / CORE_SHARE) if self._app.seconds_untouched > 10 else 10 * self._cost
        self._due, self.problem = time.monotonic() + min(max(pause, QUICKEST), 60), None
        self.tasks = {job: tasks.get(job, lines) for job, lines in self.tasks.items()}
        self._take(self.live.lines)
        self._seen = {job: line for job, line in self._seen.items() if not line.foreign or line in self.live.lines}
        if self.live.stamp != self._stamp:
            self._stamp = self.live.stamp
            self._read_past(check=True)
        if before != (self.live, self.tasks, None):
            self.changed.publish(None)

    def _take(self, lines: list[JobRow]) -> None:
        for line in lines:
            for text, bad in news(self._seen.get(line.id), line):
                self._app.tell(text, "warning" if bad else "information")
            self._seen[line.id] = line

    def _read_past(self, check: bool) -> None:
        stamp = self._stamp
        self._app.errands.send(
            "past",
            lambda: self._app.watcher.board.past(check),
            lambda past: self._got_past(past, check, stamp),
            self._failed,
        )

    def _got_past(self, past: EndedJobs, checked: bool, stamp: object) -> None:
        self.past, self.is_complete = past.lines, past.complete
        if past.complete and stamp == self._stamp and self.live:
            live = {line.id for line in self.live.lines}
            self._take([line for line in past.lines if line.id in self._seen and line.id not in live])
            self._seen = {job: line for job, line in self._seen.items() if job in live}
        elif checked and not past.complete:
            self._read_past(check=True)
        self.changed.publish(None)

    def _failed(self, error: ComputeAIError) -> None:
        # An unfolded sweep may have been removed.
        self.problem, self.tasks, self._due = str(error), {}, time.monotonic() + 30 * (not self.tasks)
        self.changed.publish(None)
