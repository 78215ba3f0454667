"""--keep-last and --keep-best."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from computeai_hpc.runtime.checkpoints.catalog import Catalog, Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.spec.plan import CheckpointRules


def surplus(catalog: Catalog, rules: CheckpointRules, score: Callable[[Checkpoint], float | None]) -> list[Checkpoint]:
    """Only numbered, intact checkpoints; and with --keep-best, only those known to be worse than another."""
    by_name = defaultdict(list)
    for series in catalog.series:
        if series.tier is Tier.SURE and series.kind != "none":
            for checkpoint in series:
                by_name[series.lineage, checkpoint.main.shape.series].append(checkpoint)
    doomed = []
    for checkpoints in by_name.values():
        intact = [checkpoint for checkpoint in checkpoints if checkpoint.problem is None]
        latest = max(intact, key=lambda checkpoint: checkpoint.modified, default=None)
        older = [checkpoint for checkpoint in intact[rules.keep_last or 1 :] if checkpoint is not latest]
        if rules.keep_best:
            scores = {checkpoint: value for checkpoint in intact if (value := score(checkpoint)) is not None}
            best = (min if rules.best_is_lowest else max)(scores, key=scores.__getitem__, default=None)
            older = [checkpoint for checkpoint in older if checkpoint in scores and checkpoint is not best]
        doomed += older
    return doomed


def delete(checkpoint: Checkpoint) -> None:
    for path in map(Path, checkpoint.paths):
        with suppress(FileNotFoundError):
            if path.is_dir():
                # Renamed first, so that half a folder is never taken for a torn checkpoint.
                shutil.rmtree(path.rename(path.with_name(f".tmp-{os.urandom(6).hex()}")))
            else:
                path.unlink()
