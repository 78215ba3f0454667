"""Run the script with planted delays, and compare the report with what the script recorded."""

import json
from itertools import pairwise
from statistics import median

from computeai_hpc.jobs.report.task_times import report_time
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import JobFolder
from tests.support import SCRIPTS


def report_of(user, name="job", now=None):
    return report_time(TaskRecords(JobFolder(user.folder("job", name))), now)


def run_planted(user, options, words, name="job"):
    """Return the report of a run, and its truth."""
    user.write("planted.py", (SCRIPTS / "planted.py").read_text())
    user.run("--no-register", "--env", "OMP_NUM_THREADS=1", *options, "planted.py", *words, name=name)
    user.wait(name)
    return report_of(user, name), Truth(user.folder("output", name))


class Truth:
    """What the script recorded. Shares are of the time from each attempt's first step to its last."""

    def __init__(self, folder):
        self._spans = {}
        for path in sorted(folder.glob("truth-*.jsonl")):
            _, attempt, rank = path.stem.split("-")
            self._spans[int(attempt), int(rank)] = [json.loads(line) for line in path.read_text().splitlines()]
        self._attempts = sorted({attempt for attempt, _ in self._spans})
        self._last_rank = max(rank for _, rank in self._spans)
        self.seconds = sum(self._training(attempt)[-1]["ended"] - self._began(attempt) for attempt in self._attempts)

    def _of_kind(self, kind, attempt=1, rank=0):
        return [span for span in self._spans[attempt, rank] if span["kind"] == kind]

    def _began(self, attempt):
        # The first step also warms up, for as long as the machine's load has it. So the training begins a step earlier
        # than the second step does.
        began = [span["began"] for span in self._of_kind("step", attempt)]
        return began[1] - median(later - earlier for earlier, later in pairwise(began))

    def _training(self, attempt):
        return [span for span in self._spans[attempt, 0] if span["began"] >= self._began(attempt)]

    def _lost_from(self, attempt):
        """Return when the work began that the next attempt did again."""
        if attempt == self._attempts[-1]:
            return self._training(attempt)[-1]["ended"]
        return self._of_kind("checkpoint", attempt)[-1]["ended"]

    def share(self, kind):
        if kind == "repeated":
            lost = (self._training(attempt)[-1]["ended"] - self._lost_from(attempt) for attempt in self._attempts)
            return sum(lost) / self.seconds
        kept = [
            span["ended"] - span["began"]
            for attempt in self._attempts
            for span in self._training(attempt)
            if span["kind"] == kind and span["ended"] <= self._lost_from(attempt)
        ]
        return sum(kept) / self.seconds

    @property
    def slow_share(self):
        """Return the share of a median step for which the last rank was held up."""
        lags = [span["ended"] - span["began"] for span in self._of_kind("slow", rank=self._last_rank)]
        steps = [later["began"] - earlier["began"] for earlier, later in pairwise(self._of_kind("step"))]
        return median(lags) / median(steps) if lags else 0.0
