"""Which file of a task is its model, and which task of a sweep is the best."""

import os
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.runtime.checkpoints.catalog import Catalog, Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scan import of_task
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import table
from computeai_hpc.spec.goals import lower_is_better
from computeai_hpc.spec.plan import CheckpointRules
from computeai_hpc.workspace.history import History

Metrics = dict[str, float | None]
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev)(?![a-z])")


class Goal(NamedTuple):
    metric: str
    lowest: bool

    def rank(self, metrics: Metrics) -> float:
        value = metrics.get(self.metric)
        return float("inf") if value is None else value if self.lowest else -value

    def __str__(self) -> str:
        return f"the {'lowest' if self.lowest else 'highest'} {self.metric}"


def goal_of(rules: CheckpointRules, names: Collection[str], held_out_only: bool) -> Goal | None:
    """--keep-best's metric; else one of the validation set, a score before a loss."""
    if rules.keep_best and rules.keep_best in names:
        return Goal(rules.keep_best, rules.best_is_lowest)
    goals = [Goal(name, lowest) for name in sorted(names) if (lowest := lower_is_better(name)) is not None]
    held_out = [goal for goal in goals if _HELD_OUT.search(goal.metric)]
    return min(held_out or ([] if held_out_only else goals), key=lambda goal: goal.lowest, default=None)


class Pick(NamedTuple):
    paths: list[Path]  # the first is the model
    base: Path
    why: str
    metrics: Metrics
    checkpoint: Checkpoint | None = None


class Result:
    """What one task has left."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._scan = of_task(history)

    @cached_property
    def final_metrics(self) -> Metrics:
        rows = table.of_task(self.history, self._scan.logs, None)
        return {name: value for row in rows for name, value in row.values.items()}

    def pick(self) -> Pick | None:
        catalog = Catalog(self._scan)
        return self._exported(catalog) or self._checkpoint(catalog)

    def _exported(self, catalog: Catalog) -> Pick | None:
        output = self.history.task.output
        if not output.is_dir() or not os.listdir(output):
            return None
        from computeai_hpc.store import model_files

        # Many scripts are given one folder, and put their checkpoints there too.
        saves = (save for save in catalog.all() if save.tier is not Tier.PLAIN or save.problem)
        plain = ("weights", "safetensors", "keras", "huggingface", None)
        passed_over = frozenset(
            path for save in saves for path in save.paths if save.problem or model_files.format_of(Path(path)) in plain
        )
        found = model_files.find(output, passed_over)
        return Pick(found, output, "exported to $JOB_OUTPUT_DIR", self.final_metrics) if found else None

    def _checkpoint(self, catalog: Catalog) -> Pick | None:
        if (last := catalog.choose().chosen) is None:
            return None
        every = [save for save in catalog.all() if save.tier is not Tier.COMPANION]
        scores, rules = Scores(self.history, self._scan.logs, every), self.history.plan.checkpoints
        goal = goal_of(rules, self.final_metrics, held_out_only=True)

        def choices() -> Iterator[tuple[Checkpoint, str]]:
            named = sorted((save for save in every if save.tier is Tier.BEST), key=lambda save: -save.modified)
            if not rules.keep_best:
                yield from ((save, "the checkpoint called best") for save in named)
            if goal:
                scored = [save for save in every if scores.of(save).get(goal.metric) is not None]
                ranked = sorted(scored, key=lambda save: goal.rank(scores.of(save)))
                yield from ((save, f"the checkpoint with {goal}") for save in ranked)
            yield from ((save, "the checkpoint called best") for save in named)

        save, why = next((pair for pair in choices() if pair[0].problem is None), (last, "the last checkpoint"))
        paths = list(map(Path, save.paths))
        metrics = scores.of(save)
        if not metrics and save.tier is Tier.BEST and goal:
            rows = table.of_task(self.history, self._scan.logs, None)
            metrics = min((row.values for row in rows), key=goal.rank)
        return Pick(paths, paths[0].parent, why, metrics or self.final_metrics, save)


def best(histories: list[History]) -> tuple[History, Pick] | None:
    results = list(map(Result, histories))
    picks = [(result.history, pick) for result in results if (pick := result.pick())]
    if len(picks) < 2:
        return picks[0] if picks else None
    names = {name for _, pick in picks for name in pick.metrics}
    goal = goal_of(histories[0].plan.checkpoints, names, held_out_only=False)
    history, pick = min(picks, key=lambda pair: goal.rank(pair[1].metrics)) if goal else picks[0]
    among = f"the task with {goal}" if goal else "the first task, since no metric tells which is best"
    return history, pick._replace(why=f"{pick.why}, of {among}")
