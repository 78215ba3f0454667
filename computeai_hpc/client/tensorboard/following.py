"""Keep the curves of some jobs up to date, for as long as a browser asks for them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from computeai_hpc.client import Client
from computeai_hpc.errors import ComputeAIError, InputError

if TYPE_CHECKING:
    from computeai_hpc.client.types import MetricsGrouping, MetricsSource, TaskSeries

MOST_RUNS = 1000
MOST_POINTS = 1000
_MOST_POINTS_OF_A_METRIC = 100_000  # All runs share these.
_SHORTEST_PAUSE = 5
_PAUSE_PER_READING = 4  # Reading takes at most a fifth of the time, since login nodes are shared.


class FollowedJobs:
    """The runs of some jobs: one for each job, or for each task of a sweep."""

    def __init__(
        self,
        client: Client,
        jobs: list[str],
        by: MetricsGrouping | None,
        source: MetricsSource | None,
        warn: Callable[[str], object],
    ) -> None:
        """Read the jobs for the first time. Raises InputError if one is unknown, or if they have too many tasks."""
        self._client = client
        self._by = by
        self._source = source
        self._warn = warn
        self._warned: set[str] = set()
        # An id goes on meaning the same job, even if its name is given to another.
        self._ids = list(dict.fromkeys(map(client.jobs.find_id, jobs)))
        count = sum(map(client.results.count_tasks, self._ids))
        if count > MOST_RUNS:
            detail = f"TensorBoard is given at most {MOST_RUNS:,} runs."
            raise InputError(f"these jobs have {count:,} tasks", detail, "some of the tasks, as JOB/0 JOB/1")
        self._most_points = min(MOST_POINTS, _MOST_POINTS_OF_A_METRIC // count)
        self._runs: dict[str, TaskSeries] = {}
        self._lock = threading.Lock()
        self._next_reading = 0.0
        self.read()

    def read(self) -> dict[str, TaskSeries]:
        """Return the runs by name. They are read again unless that was done a moment ago."""
        with self._lock:
            began = time.monotonic()
            if began >= self._next_reading:
                for job_id in self._ids:
                    self._read_job(job_id)
                now = time.monotonic()
                self._next_reading = now + max(_SHORTEST_PAUSE, _PAUSE_PER_READING * (now - began))
            return self._runs

    def _read_job(self, job_id: str) -> None:
        known = {name: run.ended_attempts for name, run in self._runs.items() if run.ended_attempts is not None}
        try:
            changed = self._client.results.series(job_id, self._by, self._source, self._most_points, known)
        except (ComputeAIError, OSError) as error:
            reason = error.title if isinstance(error, ComputeAIError) else str(error)
            self._warn_once(f"Some curves are not up to date: {reason}.")
            return
        # Another thread may be going through the old dictionary.
        self._runs = self._runs | {run.name: run for run in changed}
        for run in changed:
            for note in run.notes:
                self._warn_once(f"{run.name}: {note}")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._warn(text)
