"""Choose which of a task's files is its model."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.common import log
from computeai_hpc.errors import InputError, printable
from computeai_hpc.runtime.checkpoints import names as file_names
from computeai_hpc.runtime.checkpoints import scan
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, list_paths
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

# A file in one of these formats may be a checkpoint as well as an exported model.
_CHECKPOINT_FORMATS = ("weights", "safetensors", "keras", "huggingface", None)
_HDF5_SUFFIXES = (".h5", ".hdf5")
_PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle", ".skops")


class Pick(NamedTuple):
    """The files that are taken as a task's model."""

    paths: list[Path]  # The first is the model itself.
    base: Path  # In the registry, the paths are relative to this folder.
    why: str
    row: MetricsRow | None  # These are the metrics of that very save.
    checkpoint: Checkpoint | None = None
    is_exported: bool = False
    is_named: bool = False  # The user has named this checkpoint, as JOB@EPOCH.

    @property
    def metrics(self) -> goals.Metrics:
        return self.row.values if self.row else {}


def _holds_results(path: Path) -> bool:
    """Return whether a file holds results, in a format that holds models too."""
    if path.is_dir() or not path.name.endswith((".pt", ".pth", ".safetensors", *_HDF5_SUFFIXES)):
        return False
    if path.suffix in _HDF5_SUFFIXES:
        from computeai_hpc.storage.file_formats import weights

        return not weights.is_keras(path)
    return file_names.is_result(path.name)


def _iterate_folder(folder: Path) -> Iterator[Path]:
    """Yield what a folder holds. Path.iterdir would keep all the names in memory, and there may be very many."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        yield from map(Path, listing)


def _find_newest(paths: Iterator[Path]) -> Path | None:
    return max((path for path in paths if path.name.isprintable()), key=os.path.getmtime, default=None)


def _sort_newest_first(saves: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(saves, key=lambda save: -save.modified)


def _has_nan(path: Path) -> bool:
    from computeai_hpc.storage.file_formats import nan

    return nan.in_model(path)


def _detect_format(path: Path) -> str | None:
    from computeai_hpc.storage.versions import model_files

    return model_files.detect_format(path)


class TaskResult:
    """What one task has left: its model, and the metrics by which it is ranked."""

    def __init__(self, history: TaskRecords) -> None:
        self.history = history
        self.has_diverged = False  # The search for `pick` has passed over a model for being NaN.
        self._probe_log = ProbeLog(history.task)
        self._scan = scan.scan_task(history, self._probe_log)
        self._scan.found = {model: found for model, found in self._scan.found.items() if model.name != PICKLED_STATE}
        self._catalog = Catalog(self._scan)
        self._saves = [save for save in self._catalog.all() if not self._is_optimizer(save.main.path)]
        self.logs = self._scan.logs  # These of the task's files may hold metrics.
        self.scores = Scores(history, self.logs, self._saves)

    @cached_property
    def pick(self) -> Pick | None:
        """Return the task's model: one that it exported, or else its best checkpoint, or else any that it wrote."""
        return self._pick_export() or self._pick_checkpoint() or self._pick_other_model()

    def pick_named(self, path: str) -> Pick | None:
        """Return the checkpoint at this path as a model, or None if it holds no weights."""
        save = next((save for save in self._saves if save.path == path), None)
        if save is None:
            return None
        paths = self._list_weight_files(save)
        why = f"its checkpoint {printable(os.path.basename(path))}"
        return Pick(paths, paths[0].parent, why, self.scores.find_row(save), save, is_named=True)

    def find_best(self) -> Checkpoint | None:
        """Return the best checkpoint, or None if neither a metric nor a name says which that is."""
        saves = _sort_newest_first([save for save in self._saves if save.tier <= Tier.BEST])
        ranked = (save for _, fitting in self._rank_by_merit(saves) for save in fitting)
        return next(filter(self._check_soundness, ranked), None)

    @cached_property
    def ranking_row(self) -> MetricsRow:
        """Return what the task is ranked by: the metrics of its model, or else its last."""
        last = MetricsTable(rows=self.scores.rows).last
        row = self._find_row_of_model()
        if row is None:
            return last
        if (row.epoch, row.step) == (last.epoch, last.step):
            return MetricsRow(row.epoch, row.step, last.values | row.values)
        final = {name: value for name, value in last.values.items() if name.startswith(goals.FINAL)}
        return MetricsRow(row.epoch, row.step, row.values | final)

    def _find_row_of_model(self) -> MetricsRow | None:
        """Return the metrics of the task's model, if they include the metric that the task is judged by."""
        goal = self.scores.goal
        try:
            pick = self.pick
        except FileNotFoundError:
            return None  # A task that still runs has pruned a file during the search.
        if pick is None or goal is None:
            return None
        if pick.row is not None and goal.metric in pick.row.values:
            return pick.row
        guess = self._guess_row(pick, goal)
        if guess is not None and goal.metric in guess.values:
            return guess
        return None

    def _guess_row(self, pick: Pick, goal: Goal) -> MetricsRow | None:
        """Return the likeliest metrics of a model for which none were recorded."""
        save = pick.checkpoint
        if save and save.tier is Tier.BEST:
            return self.scores.best_row(goal, save)
        if save and (save.order or re.search("last|latest", os.path.basename(save.path).lower())):
            return None
        write = self._scan.search.writes.find(str(pick.paths[0]))
        is_followed_by_step = bool(write and write.round and write.round.is_followed_by_step)
        with suppress(FileNotFoundError):
            return self.scores.likeliest_row(goal, pick.paths[0].stat().st_mtime, is_followed_by_step)
        return None

    def _is_optimizer(self, path: str) -> bool:
        write = self._scan.search.writes.find(path)
        if write and write.holds:
            return "weights" not in write.holds
        return file_names.is_training_state(os.path.basename(path))

    def _is_no_model(self, path: Path) -> bool:
        return self._is_fork_start(path) or _holds_results(path) or self._is_optimizer(str(path))

    def _is_fork_start(self, path: Path) -> bool:
        """Return whether this is a fork's copy of the other job's checkpoint, which is made older than the job."""
        if self.history.records.first_plan.ancestry.fork is None:
            return False
        inside = filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]
        return all(file.lstat().st_mtime < self._scan.search.born for file in inside)

    def _check_soundness(self, save: Checkpoint) -> bool:
        """Return whether a checkpoint is whole and free of NaN, and note it if it is NaN."""
        if save.problem:
            return False
        is_finite = self.scores.is_loss_finite(save)
        if is_finite is None and save.tier is not Tier.BEST:
            is_finite = not self.scores.was_diverged_at(save.modified)
        if is_finite is False or _has_nan(Path(save.path)):
            self.has_diverged = True
            return False
        return True

    def _pick_if_sound(self, paths: list[Path], base: Path, why: str, is_exported: bool = False) -> Pick | None:
        """Take these files as the model unless it is NaN. A checkpoint of the same weights gives the metrics."""
        twin = self.scores.find_twin(str(paths[0]))
        modified = paths[0].stat().st_mtime
        if twin:
            is_sound = self._check_soundness(twin)
        else:
            is_sound = not self.scores.was_diverged_at(modified) and not _has_nan(paths[0])
        if not is_sound:
            self.has_diverged = True
            return None
        row = self.scores.find_row(twin) if twin else self.scores.find_export_row(modified)
        return Pick(paths, base, why, row, twin, is_exported)

    def _pick_export(self) -> Pick | None:
        """Find a model that the script has exported to $JOB_OUTPUT_DIR."""
        output = self.history.task.output
        if not output.is_dir() or next(_iterate_folder(output), None) is None:
            return None
        from computeai_hpc.storage.versions import model_files

        checkpoint_paths = self._list_checkpoint_paths()
        found = model_files.find(output, lambda path: str(path) in checkpoint_paths or self._is_no_model(path))
        if not found:
            return None
        # Plain weights beside a checkpoint called best are only the last weights.
        if self._has_best_in(output) and _detect_format(found[0]) in _CHECKPOINT_FORMATS and found[0] != output:
            return None
        return self._pick_if_sound(found, output, "exported to $JOB_OUTPUT_DIR", is_exported=True)

    def _list_checkpoint_paths(self) -> set[str]:
        """Return the paths that are no export. Many scripts are given one folder, and put checkpoints there too."""
        paths: set[str] = set()
        for save in self._catalog.all():
            if save.problem:
                paths.update(save.paths)
            elif save.tier is not Tier.PLAIN:
                paths.update(path for path in save.paths if _detect_format(Path(path)) in _CHECKPOINT_FORMATS)
        return paths

    def _has_best_in(self, folder: Path) -> bool:
        called_best = (save for save in self._saves if save.tier is Tier.BEST)
        return any(save.path.startswith(f"{folder}/") and not save.problem for save in called_best)

    def _pick_other_model(self) -> Pick | None:
        """Find a model under a name that says nothing, as mnist_cnn.pt, or in a format that only a loader knows."""
        newest = _find_newest(self._list_pickled_models()) or _find_newest(self._list_models_in_working_folder())
        if newest is None:
            return None
        return self._pick_if_sound([newest], newest.parent, "the last model that it wrote")

    def _list_pickled_models(self) -> Iterator[Path]:
        for path in _iterate_folder(self.history.task.output):
            is_named_as_model = path.suffix in _PICKLE_SUFFIXES and file_names.says_model(path.stem.lower())
            if is_named_as_model and not self._is_no_model(path):
                yield path

    def _list_models_in_working_folder(self) -> Iterator[Path]:
        if not self.history.plan.code.snapshot and self.history.task.shares_folder.exists():
            return  # A file there may be another job's.
        for path in _iterate_folder(working_folder.locate_working_folder(self.history)):
            if path.is_symlink() or not self._scan.search.is_ours(str(path), path.stat().st_mtime):
                continue
            if _detect_format(path) and not self._is_no_model(path):
                yield path

    def _pick_checkpoint(self) -> Pick | None:
        last = self._catalog.choose().chosen
        if last is None:
            return None
        if last.tier is Tier.UNLIKELY and file_names.is_result(os.path.basename(last.path)):
            return None
        for why, saves in self._rank_checkpoints(last):
            save = next(filter(self._check_soundness, saves), None)
            if save:
                paths = self._list_weight_files(save)
                return Pick(paths, paths[0].parent, why, self.scores.find_row(save), save)
        return None

    def _list_weight_files(self, save: Checkpoint) -> list[Path]:
        parts = [part for part in save.parts if not self._is_optimizer(part.path)]
        return [Path(path) for part in parts for path in list_paths(part)]

    def _rank_checkpoints(self, last: Checkpoint) -> Iterator[tuple[str, list[Checkpoint]]]:
        """Yield each reason to take a checkpoint as the model, the strongest first, with the checkpoints that it fits.

        `last` is the checkpoint that the task would resume from.
        """
        lowest_tier = max(last.tier, Tier.BEST)
        saves = _sort_newest_first([save for save in self._saves if save.tier <= lowest_tier])
        yield from self._rank_by_merit(saves)
        yield "the last checkpoint that it saved", self._list_final(saves, last)
        yield "the last checkpoint before it became NaN", [save for save in saves if save.series is last.series]

    def _rank_by_merit(self, saves: list[Checkpoint]) -> Iterator[tuple[str, list[Checkpoint]]]:
        goal = self.scores.goal
        if goal and self.history.plan.told_goal:
            yield f"the checkpoint with {goal}", self._sort_by_goal(saves, goal)
        chosen = self._read_choice_of_framework()
        yield "the checkpoint that its framework chose", [save for save in saves if save.path == chosen]
        yield "the checkpoint called best", self._list_called_best(saves)
        if goal and goals.is_held_out(goal.metric):
            yield f"the checkpoint with {goal}", self._sort_by_goal(saves, goal)

    @staticmethod
    def _list_final(saves: list[Checkpoint], last: Checkpoint) -> list[Checkpoint]:
        """Return the last checkpoint, and the files with a name such as model.pt, the newest first."""
        plain = [save for save in saves if save.tier is Tier.PLAIN]
        final = [save for save in plain if file_names.says_model(save.main.shape.template)]
        final += [save for save in saves if save is last]
        return _sort_newest_first(final)

    def _sort_by_goal(self, saves: list[Checkpoint], goal: Goal) -> list[Checkpoint]:
        """Return the checkpoints that have the goal's metric, the best first."""
        metrics = {save: self.scores.metrics_for(save) for save in saves}
        scored = [save for save in saves if metrics[save].get(goal.metric) is not None]
        return sorted(scored, key=lambda save: goal.rank(metrics[save]))

    def _list_called_best(self, saves: list[Checkpoint]) -> list[Checkpoint]:
        """Order the files called best. A script that is started again may forget its best, and make another."""
        called_best = [save for save in saves if save.tier is Tier.BEST]
        goal = self.scores.goal
        if goal is None or len(called_best) < 2:
            return called_best
        metrics = {
            save: self.scores.metrics_for(save) or self.scores.best_row(goal, save).values for save in called_best
        }
        return sorted(called_best, key=lambda save: goal.rank(metrics[save]))

    def _read_choice_of_framework(self) -> str | None:
        """Return the path that the script's framework has named as its best checkpoint, if it has."""
        if self._probe_log.best:
            return self._probe_log.best
        states = [path for path in self._scan.logs if path.endswith(".json")]
        if not states:
            return None
        with log.on_error("The Trainer's state could not be read.", InputError, OSError):
            state = log_files.trainer_state(max(states, key=os.path.getmtime))
            best = state.get("best_model_checkpoint")
            if isinstance(best, str):
                return os.path.realpath(working_folder.locate_working_folder(self.history) / best)
        return None
