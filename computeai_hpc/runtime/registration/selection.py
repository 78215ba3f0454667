"""Which file of a task is its model."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.errors import InputError
from computeai_hpc.runtime.checkpoints import names as file_names
from computeai_hpc.runtime.checkpoints import scan
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, paths_of
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.metrics import log_files
from computeai_hpc.runtime.metrics.rows import MetricsRow
from computeai_hpc.runtime.metrics.table import MetricsTable
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import PICKLED_STATE

_PLAIN = ("weights", "safetensors", "keras", "huggingface", None)  # Checkpoints have these formats too.


class Pick(NamedTuple):
    paths: list[Path]  # The first is the model.
    base: Path
    why: str
    row: MetricsRow | None  # The metrics of that very save.
    checkpoint: Checkpoint | None = None
    is_exported: bool = False

    @property
    def metrics(self) -> goals.Metrics:
        return self.row.values if self.row else {}


def _is_result(path: Path) -> bool:
    """Say whether a file holds results, in a format that holds models too."""
    if path.is_dir() or not path.name.endswith((".pt", ".pth", ".safetensors", ".h5", ".hdf5")):
        return False
    from computeai_hpc.storage.file_formats import weights

    return not weights.is_keras(path) if path.suffix in (".h5", ".hdf5") else file_names.is_result(path.name)


def _paths_in(folder: Path) -> Iterator[Path]:
    """Yield what a folder holds. Path.iterdir would keep all the names in memory, and there may be very many."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        yield from map(Path, listing)


def _newest(paths: Iterator[Path]) -> Path | None:
    return max((path for path in paths if path.name.isprintable()), key=os.path.getmtime, default=None)


def _has_nan(path: Path) -> bool:
    from computeai_hpc.storage.file_formats import nan

    return nan.in_model(path)


class Result:
    """What one task has left."""

    def __init__(self, history: TaskRecords) -> None:
        self.history = history
        self.has_diverged = False  # A model was passed over for being NaN.
        self._ledger = ProbeLog(history.task)
        self._scan = scan.scan_task(history, self._ledger)
        self._scan.found = {model: found for model, found in self._scan.found.items() if model.name != PICKLED_STATE}
        self._catalog = Catalog(self._scan)
        self._saves = [save for save in self._catalog.all() if not self._is_optimizer(save.main.path)]
        self.scores = Scores(history, self._scan.logs, self._saves)

    @cached_property
    def pick(self) -> Pick | None:
        return self._exported() or self._checkpoint() or self._left_behind()

    @cached_property
    def standing(self) -> MetricsRow:
        """Return what the task is ranked by: the metrics of its model, or else its last."""
        last = MetricsTable(rows=self.scores.rows).last
        pick, goal = None, self.scores.goal
        with suppress(FileNotFoundError):  # A task that still runs may prune as we look.
            pick = self.pick
        if pick is None or goal is None:
            return last
        row = pick.row
        if row is None or goal.metric not in row.values:
            row = self._likeliest_row(pick, goal)
        if row is None or goal.metric not in row.values:
            return last
        if (row.epoch, row.step) == (last.epoch, last.step):
            return MetricsRow(row.epoch, row.step, last.values | row.values)
        final = {name: value for name, value in last.values.items() if name.startswith(goals.FINAL)}
        return MetricsRow(row.epoch, row.step, row.values | final)

    def _likeliest_row(self, pick: Pick, goal: Goal) -> MetricsRow | None:
        save = pick.checkpoint
        if save and save.tier is Tier.BEST:
            return self.scores.best_row(goal, save)
        if save and (save.order or re.search("last|latest", os.path.basename(save.path).lower())):
            return None
        write = self._scan.search.writes.of(str(pick.paths[0]))
        is_followed_by_step = bool(write and write.round and write.round.is_followed_by_step)
        with suppress(FileNotFoundError):
            return self.scores.likeliest_row(goal, pick.paths[0].stat().st_mtime, is_followed_by_step)
        return None

    def _is_optimizer(self, path: str) -> bool:
        write = self._scan.search.writes.of(path)
        if write and write.holds:
            return "weights" not in write.holds
        return file_names.is_training_state(os.path.basename(path))

    def _is_no_model(self, path: Path) -> bool:
        return _is_result(path) or self._is_optimizer(str(path))

    def _is_sound(self, save: Checkpoint) -> bool:
        if save.problem:
            return False
        is_finite = self.scores.is_loss_finite(save)
        if is_finite is None and save.tier is not Tier.BEST:
            is_finite = not self.scores.was_diverged_at(save.modified)
        is_nan = is_finite is False or _has_nan(Path(save.path))
        self.has_diverged |= is_nan
        return not is_nan

    def _of_export(self, paths: list[Path], base: Path, why: str, is_exported: bool = False) -> Pick | None:
        twin = self.scores.twin_of(str(paths[0]))
        modified = paths[0].stat().st_mtime
        is_nan = not self._is_sound(twin) if twin else self.scores.was_diverged_at(modified) or _has_nan(paths[0])
        if is_nan:
            self.has_diverged = True
            return None
        row = self.scores.row_of(twin) if twin else self.scores.row_of_export(modified)
        return Pick(paths, base, why, row, twin, is_exported)

    def _exported(self) -> Pick | None:
        output = self.history.task.output
        if not output.is_dir() or next(_paths_in(output), None) is None:
            return None
        from computeai_hpc.storage.versions import model_files

        # Many scripts are given one folder, and put their checkpoints there too.
        saves = (save for save in self._catalog.all() if save.tier is not Tier.PLAIN or save.problem)
        passed_over = {
            path for save in saves for path in save.paths if save.problem or model_files.format_of(Path(path)) in _PLAIN
        }
        found = model_files.find(output, lambda path: str(path) in passed_over or self._is_no_model(path))
        has_best = any(
            save.tier is Tier.BEST and save.path.startswith(f"{output}/") and not save.problem for save in self._saves
        )
        if not found or (has_best and model_files.format_of(found[0]) in _PLAIN and found[0] != output):
            return None
        return self._of_export(found, output, "exported to $JOB_OUTPUT_DIR", is_exported=True)

    def _left_behind(self) -> Pick | None:
        """Find a model under a name that says nothing, as mnist_cnn.pt, or in a format that only a loader knows."""
        from computeai_hpc.storage.versions import model_files

        task, work = self.history.task, working_folder.locate_working_folder(self.history)
        pickled = (path for path in _paths_in(task.output) if path.suffix in (".joblib", ".pkl", ".pickle", ".skops"))
        newest = _newest(
            path for path in pickled if file_names.says_model(path.stem.lower()) and not self._is_no_model(path)
        )
        if not newest and (self.history.plan.code.snapshot or not task.shares_folder.exists()):
            own = (path for path in _paths_in(work) if not path.is_symlink())
            written = (path for path in own if self._scan.search.is_ours(str(path), path.stat().st_mtime))
            newest = _newest(path for path in written if model_files.format_of(path) and not self._is_no_model(path))
        return self._of_export([newest], newest.parent, "the last model that it wrote") if newest else None

    def _checkpoint(self) -> Pick | None:
        last = self._catalog.choose().chosen
        if last is None or (last.tier is Tier.UNLIKELY and file_names.is_result(os.path.basename(last.path))):
            return None
        save, why = next((pair for pair in self._choices(last) if self._is_sound(pair[0])), (None, ""))
        if save is None:
            return None
        parts = [part for part in save.parts if not self._is_optimizer(part.path)]
        paths = [Path(path) for part in parts for path in paths_of(part)]
        return Pick(paths, paths[0].parent, why, self.scores.row_of(save), save)

    def _choices(self, last: Checkpoint) -> Iterator[tuple[Checkpoint, str]]:
        """Yield the checkpoints that may be the model, in the order of their claims, each with its reason."""
        every = [save for save in self._saves if save.tier <= max(last.tier, Tier.BEST)]
        every.sort(key=lambda save: -save.modified)
        goal, is_told = self.scores.goal, bool(self.history.plan.checkpoints.keep_best)
        if goal and is_told:
            yield from self._by_goal(every, goal)
        chosen = self._chosen_by_framework()
        yield from ((save, "the checkpoint that its framework chose") for save in every if save.path == chosen)
        yield from ((save, "the checkpoint called best") for save in self._called_best(every))
        if goal and goals.is_held_out(goal.metric):
            yield from self._by_goal(every, goal)
        finals = [save for save in every if save.tier is Tier.PLAIN and file_names.says_model(save.main.shape.template)]
        ends = sorted([*finals, *(save for save in every if save is last)], key=lambda save: -save.modified)
        yield from ((save, "the last checkpoint that it saved") for save in ends)
        yield from ((save, "the last checkpoint before it became NaN") for save in every if save.series is last.series)

    def _by_goal(self, saves: list[Checkpoint], goal: Goal) -> Iterator[tuple[Checkpoint, str]]:
        metrics = {save: self.scores.of(save) for save in saves}
        scored = [save for save in saves if metrics[save].get(goal.metric) is not None]
        for save in sorted(scored, key=lambda save: goal.rank(metrics[save])):
            yield save, f"the checkpoint with {goal}"

    def _called_best(self, saves: list[Checkpoint]) -> list[Checkpoint]:
        """Order the files called best. A script that is started again may forget its best, and make another."""
        named = [save for save in saves if save.tier is Tier.BEST]
        goal = self.scores.goal
        if goal is None or len(named) < 2:
            return named
        return sorted(
            named, key=lambda save: goal.rank(self.scores.of(save) or self.scores.best_row(goal, save).values)
        )

    def _chosen_by_framework(self) -> str | None:
        if self._ledger.best:
            return self._ledger.best
        states = [path for path in self._scan.logs if path.endswith(".json")]
        with suppress(InputError, OSError):
            state = log_files.trainer_state(max(states, key=os.path.getmtime)) if states else {}
            if isinstance(best := state.get("best_model_checkpoint"), str):
                return os.path.realpath(working_folder.locate_working_folder(self.history) / best)
        return None
