"""Choose and delete the checkpoints that --keep-last and --keep-best do not keep."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, CheckpointPart, list_paths
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.checkpoints.series import Series
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.plan import CheckpointRules

METRICS_LAG = 2  # A launcher may hold back a printed loss for this many seconds.


def surplus(catalog: Catalog, rules: CheckpointRules, scores: Scores, is_running: bool) -> Iterator[CheckpointPart]:
    """Yield the files and folders to delete. They are whole, numbered checkpoints, counted for each model."""
    link_targets = {os.path.realpath(link) for link in catalog.scan.links}
    for series in _prunable(catalog):
        for model_name, saves in _group_whole_saves(series).items():
            for save in _surplus_of_model(saves, rules, scores, is_running):
                if not _is_linked(save, link_targets):
                    yield from _parts_of_model(save, model_name)


def _group_whole_saves(series: Series) -> dict[str, list[Checkpoint]]:
    """Return the whole saves of a series, under the name of each model that has a part in them."""
    by_model = defaultdict(list)
    for save in series:
        if save.flaw is None:
            for name in {part.model.name for part in save.parts}:
                by_model[name].append(save)
    return by_model


def _parts_of_model(save: Checkpoint, model_name: str) -> list[CheckpointPart]:
    return [part for part in save.parts if part.model.name == model_name and _is_checkpoint(part, save)]


def _prunable(catalog: Catalog) -> Iterator[Series]:
    """Yield the series that were seen to be models, or that are named so in the place that we would resume from."""
    for series in catalog.series:
        rank = catalog.rank(series)
        if not series.shape.order or rank.tier is not Tier.SURE:
            continue
        is_in_first_place = rank.is_elsewhere == catalog.rank(catalog.series[0]).is_elsewhere
        if is_in_first_place or (series.head and series.head.holds):
            yield series


def _is_linked(save: Checkpoint, link_targets: set[str]) -> bool:
    """Return whether a link such as best.pt leads to this save, or into it."""
    return any(f"{target}/".startswith(f"{part.path}/") for part in save.parts for target in link_targets)


def _is_checkpoint(part: CheckpointPart, save: Checkpoint) -> bool:
    """Tell the parts of a save from results that are written along with it."""
    is_a_part_by_name = part.is_named_as_a_model or part.shape.role != "model"
    return part.model.name == save.main.model.name or bool(part.holds) or is_a_part_by_name


def _surplus_of_model(
    saves: list[Checkpoint], rules: CheckpointRules, scores: Scores, is_running: bool
) -> list[Checkpoint]:
    """Choose among one model's whole saves, which come with the highest number first."""
    kept: set[Checkpoint | None] = set(saves[: rules.keep_last or 1])
    kept.add(max(saves, key=lambda save: save.modified))
    kept.add(saves[0].series.tracked)
    kept.add(_last_finite(saves, scores, is_running))
    # The loss of a very new save may still be on its way.
    if is_running and scores.is_loss_finite(saves[0], exactly=True) is None:
        kept.update(save for save in saves if time.time() - save.modified < METRICS_LAG)
    if rules.goal:
        kept.update(_best(saves, rules.goal, scores))
    # --goal chooses the job's model, which no pruning may take.
    if scores.job_goal:
        meant = scores.job_goal._replace(metric=scores.job_goal.find_in(scores.names) or "")
        kept.add(min(saves, key=lambda save: meant.rank(scores.metrics_for(save))))
    return [save for save in saves if save not in kept]


def _best(saves: list[Checkpoint], goal: Goal, scores: Scores) -> Iterator[Checkpoint]:
    """Yield the best save by each metric that the name may mean, and those that cannot be judged."""
    metrics = {save: scores.metrics_for(save) for save in saves}
    for name in goals.match_metric(goal.metric, scores.names) or [goal.metric]:
        meant = goal._replace(metric=name)
        yield min(saves, key=lambda save: meant.rank(metrics[save]))
        yield from (save for save in saves if name not in metrics[save])


def _last_finite(saves: list[Checkpoint], scores: Scores, is_running: bool) -> Checkpoint | None:
    """Return the save to go back to if training has diverged, or may yet turn out to have."""
    if scores.is_loss_finite(saves[0]) is False:
        return next((save for save in saves if scores.is_loss_finite(save)), None)
    if is_running:
        return next((save for save in saves if scores.is_loss_finite(save, exactly=True)), None)
    return None


def delete(part: CheckpointPart) -> None:
    """Delete a file or folder of a checkpoint."""
    for path in map(Path, list_paths(part)):
        with suppress(FileNotFoundError):
            if path.is_dir():
                # It is renamed first, so that half a folder is never taken for a torn checkpoint.
                shutil.rmtree(path.rename(files.name_draft(path)))
            else:
                path.unlink()
