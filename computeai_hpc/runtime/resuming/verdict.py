"""Judge whether an attempt went on from the work of those before it. No checkpoint is opened for that."""

from typing import NamedTuple

from computeai_hpc.runtime.checkpoints import names
from computeai_hpc.runtime.checkpoints.catalog import Catalog
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.probe_events.ledger import AttemptEvents
from computeai_hpc.runtime.resuming import printed
from computeai_hpc.runtime.resuming.start import StartingPoint
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_SAVES = 1000


class ResumeVerdict(NamedTuple):
    went_on: bool
    loaded: str | None = None
    is_new_stage: bool = False
    is_final: bool = False  # Otherwise later signs may change it.


def judge_resume(
    history: TaskRecords, start: StartingPoint, doings: AttemptEvents, catalog: Catalog
) -> ResumeVerdict | None:
    """Weigh the signs, from the strongest down. Return None while there are none."""
    if doings.resumed:
        return ResumeVerdict(True, doings.resumed, is_final=True)
    loaded = _loaded(start, doings)
    began = history.attempts[-1].started.file_time
    new = [save for head in catalog.heads for save in head.series.since(began, _MOST_SAVES)]
    new = [save for save in new if save.tier < Tier.UNLIKELY or save.lineage in start.reached]
    by_numbers = _by_numbers(start, new, loaded)
    by_prints = printed.went_on(history.attempts, has_loaded=loaded is not None)
    # A low number may be a place in a ring of files, and no epoch.
    if by_numbers is not None and not (loaded and by_prints):
        return by_numbers
    if by_prints:
        return ResumeVerdict(True, loaded, is_final=True)
    if not start.earlier:
        return ResumeVerdict(False) if by_prints is False and not doings.fits else None
    if start.reached and _is_new_stage(start, new):
        return ResumeVerdict(True, loaded, is_new_stage=loaded is None)
    if by_prints is False:
        return ResumeVerdict(False, loaded)
    if loaded:
        return ResumeVerdict(True, loaded)
    # The probe would have seen a load, since it sees this script step or save.
    return ResumeVerdict(False) if doings.has_stepped or any(save.writes for save in new) else None


def _loaded(start: StartingPoint, doings: AttemptEvents) -> str | None:
    """Return the earlier checkpoint that the script loaded before it began to train."""
    found = [
        earlier
        for path in doings.loads
        for earlier in start.earlier
        if path == earlier or path.startswith((f"{earlier}/", f"{earlier}."))
    ]
    offered = start.resuming.point
    if offered and offered.path in found:
        return offered.path
    return found[-1] if found else None


def _by_numbers(start: StartingPoint, new: list[Checkpoint], loaded: str | None) -> ResumeVerdict | None:
    """Compare the numbers that the attempt has saved with those that the same model had reached."""
    for index, (lineage, reached) in enumerate(start.reached.items()):
        orders = {save.order for save in new if save.lineage == lineage}
        if orders - {reached}:
            went_on = min(orders) >= reached
            may_yet_print = not went_on and loaded is not None and len(orders) == 1
            # A script may train an earlier stage again, and then resume the one that was interrupted.
            return ResumeVerdict(went_on, loaded, is_final=index == 0 and not may_yet_print)
    return None


def _is_new_stage(start: StartingPoint, new: list[Checkpoint]) -> bool:
    """Say whether all that the attempt has saved is of a model that no earlier attempt saved."""
    # The first file called best, or a final export, is no new stage.
    regular = [save for save in new if save.tier is Tier.SURE or names.stages(save.path)]
    return bool(regular) and start.reached.keys().isdisjoint(save.lineage for save in new)
