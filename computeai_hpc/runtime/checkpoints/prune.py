"""--keep-last and --keep-best."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint, CheckpointPart, paths_of
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.scores import Scores
from computeai_hpc.runtime.checkpoints.series import Series
from computeai_hpc.spec import goals
from computeai_hpc.spec.goals import Goal
from computeai_hpc.spec.plan import CheckpointRules

METRICS_LAG = 2  # A launcher may hold back a printed loss for this many seconds.


def surplus(catalog: Catalog, rules: CheckpointRules, scores: Scores, is_running: bool) -> Iterator[CheckpointPart]:
    """Yield the files and folders to delete. They are whole, numbered checkpoints, counted for each model."""
    linked = {os.path.realpath(link) for link in catalog.scan.links}
    for series in _prunable(catalog):
        by_model = defaultdict(list)
        for save in (save for save in series if save.flaw is None):
            for name in {part.model.name for part in save.parts}:
                by_model[name].append(save)
        for name, own in by_model.items():
            for save in _surplus_of_model(own, rules, scores, is_running):
                if _is_linked(save, linked):
                    continue
                yield from (part for part in save.parts if part.model.name == name and _is_checkpoint(part, save))


def _prunable(catalog: Catalog) -> list[Series]:
    """Return the series that were seen to be models, or that are named so in the place that we would resume from."""
    sure = [one for one in catalog.series if one.shape.order and catalog.rank(one).tier is Tier.SURE]
    best_place = catalog.rank(catalog.series[0]).is_elsewhere if catalog.series else None
    return [one for one in sure if catalog.rank(one).is_elsewhere == best_place or (one.head and one.head.holds)]


def _is_linked(save: Checkpoint, linked: set[str]) -> bool:
    """Say whether a link such as best.pt leads to this save, or into it."""
    return any(f"{target}/".startswith(f"{part.path}/") for part in save.parts for target in linked)


def _is_checkpoint(part: CheckpointPart, save: Checkpoint) -> bool:
    """Tell the parts of a save from results that are written along with it."""
    is_a_part_by_name = part.is_named_as_a_model or part.shape.role != "model"
    return part.model.name == save.main.model.name or bool(part.holds) or is_a_part_by_name


def _surplus_of_model(
    saves: list[Checkpoint], rules: CheckpointRules, scores: Scores, is_running: bool
) -> list[Checkpoint]:
    """Choose among one model's whole saves, which come with the highest number first."""
    kept = {*saves[: rules.keep_last or 1], max(saves, key=lambda save: save.modified), saves[0].series.tracked}
    kept.add(_last_finite(saves, scores, is_running))
    if is_running and scores.is_loss_finite(saves[0], exactly=True) is None:
        kept.update(save for save in saves if time.time() - save.modified < METRICS_LAG)
    if rules.goal:
        kept.update(_best(saves, rules.goal, scores))
    return [save for save in saves if save not in kept]


def _best(saves: list[Checkpoint], goal: Goal, scores: Scores) -> Iterator[Checkpoint]:
    """Yield the best save by each metric that the name may mean, and those that cannot be judged."""
    metrics = {save: scores.of(save) for save in saves}
    for name in goals.meanings(goal.metric, scores.names) or [goal.metric]:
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
    for path in map(Path, paths_of(part)):
        with suppress(FileNotFoundError):
            if path.is_dir():
                # It is renamed first, so that half a folder is never taken for a torn checkpoint.
                shutil.rmtree(path.rename(path.with_name(f".tmp-{os.urandom(6).hex()}")))
            else:
                path.unlink()
