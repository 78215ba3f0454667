"""Which file of a task is its model, and which task of a sweep is the best."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.runtime import working_folder
from computeai_hpc.runtime.checkpoints import names as file_names
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scan import of_task
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import table
from computeai_hpc.spec.goals import lower_is_better
from computeai_hpc.spec.plan import CheckpointRules
from computeai_hpc.workspace.history import History

Metrics = dict[str, float | None]
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev)(?![a-z])")
_PLAIN = ("weights", "safetensors", "keras", "huggingface", None)  # formats that checkpoints have too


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
    others = [] if held_out_only else [goal for goal in goals if "test" in goal.metric] or goals
    return min(held_out or others, key=lambda goal: goal.lowest, default=None)


class Pick(NamedTuple):
    paths: list[Path]  # the first is the model
    base: Path
    why: str
    metrics: Metrics
    checkpoint: Checkpoint | None = None
    measured: str = "at the end of the run"
    is_exported: bool = False


def _is_result(path: Path) -> bool:
    """A file in a format that holds other things too."""
    if path.is_dir() or not path.name.endswith((".pt", ".pth", ".safetensors", ".h5", ".hdf5")):
        return False
    from computeai_hpc.formats import weights

    return not weights.is_keras(path) if path.suffix in (".h5", ".hdf5") else file_names.is_result(path.name)


def _paths_in(folder: Path) -> Iterator[Path]:
    """Yield what a folder holds. Path.iterdir would keep all the names in memory, and there may be very many."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        yield from map(Path, listing)


def _newest(paths: Iterator[Path]) -> Path | None:
    return max((path for path in paths if path.name.isprintable()), key=os.path.getmtime, default=None)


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
        return self._exported(catalog) or self._checkpoint(catalog) or self._left_behind()

    def _exported(self, catalog: Catalog) -> Pick | None:
        output = self.history.task.output
        if not output.is_dir() or next(_paths_in(output), None) is None:
            return None
        from computeai_hpc.store import model_files

        # Many scripts are given one folder, and put their checkpoints there too.
        saves = (save for save in catalog.all() if save.tier is not Tier.PLAIN or save.problem)
        passed_over = {
            path for save in saves for path in save.paths if save.problem or model_files.format_of(Path(path)) in _PLAIN
        }
        found = model_files.find(output, lambda path: str(path) in passed_over or _is_result(path))
        has_best = any(
            save.tier is Tier.BEST and save.path.startswith(f"{output}/") and not save.problem for save in catalog.all()
        )
        if not found or (has_best and model_files.format_of(found[0]) in _PLAIN and found[0] != output):
            return None
        return Pick(found, output, "exported to $JOB_OUTPUT_DIR", self.final_metrics, is_exported=True)

    def _left_behind(self) -> Pick | None:
        """Under a name that says nothing, as mnist_cnn.pt; or in a format that only a loader knows."""
        from computeai_hpc.store import model_files

        task, work = self.history.task, working_folder.of(self.history)
        pickled = (path for path in _paths_in(task.output) if path.suffix in (".joblib", ".pkl", ".pickle", ".skops"))
        newest = _newest(path for path in pickled if file_names.says_model(path.stem.lower()))
        if not newest and (self.history.plan.code.snapshot or not task.shares_folder.exists()):
            own = (path for path in _paths_in(work) if not path.is_symlink())
            written = (path for path in own if self._scan.search.is_ours(str(path), path.stat().st_mtime))
            newest = _newest(path for path in written if model_files.format_of(path) and not _is_result(path))
        return Pick([newest], newest.parent, "the last model that it wrote", self.final_metrics) if newest else None

    def _checkpoint(self, catalog: Catalog) -> Pick | None:
        last = catalog.choose().chosen
        if last is None or (last.tier is Tier.UNLIKELY and file_names.is_result(os.path.basename(last.path))):
            return None
        plain = (save for save in catalog.all() if save.tier is Tier.PLAIN)
        finals = (save for save in plain if file_names.says_model(save.main.shape.template))
        last = max((last, *(save for save in finals if not save.problem)), key=lambda save: save.modified)
        every = [save for save in catalog.all() if save.tier <= max(last.tier, Tier.BEST)]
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
        metrics, measured = scores.of(save), ""
        if not metrics and save.tier is Tier.BEST and goal:
            rows = table.of_task(self.history, self._scan.logs, None)
            metrics, measured = min((row.values for row in rows), key=goal.rank), f"where the run had {goal}"
        pick = Pick(paths, paths[0].parent, why, self.final_metrics, save)
        return pick._replace(metrics=metrics, measured=measured) if metrics else pick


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
