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
    loaded: str | None = None  # The script was seen to load this checkpoint.
    is_new_stage: bool = False  # The script loaded nothing, and began a later fold or stage.
    is_final: bool = False  # Otherwise later signs may change the verdict.


def judge_resume(
    history: TaskRecords, beginning: StartingPoint, events: AttemptEvents, catalog: Catalog
) -> ResumeVerdict | None:
    """Weigh the signs, from the strongest down. Return None while there are none."""
    if events.resumed:
        return ResumeVerdict(went_on=True, loaded=events.resumed, is_final=True)
    new_saves = _list_new_saves(history, beginning, catalog)
    if beginning.is_fork_start:
        return _judge_fork(beginning, events, new_saves)
    loaded = _find_loaded(beginning, events.loads)
    by_numbers = _judge_by_numbers(beginning, new_saves, loaded)
    by_prints = printed.went_on(history.attempts, has_loaded=loaded is not None)
    # A low number may be a place in a ring of files, and no epoch, so a load and the prints together outweigh it.
    if by_numbers is not None and not (loaded and by_prints):
        return by_numbers
    if by_prints:
        return ResumeVerdict(went_on=True, loaded=loaded, is_final=True)
    has_printed_from_start = by_prints is False
    if beginning.earlier:
        return _judge_by_weak_signs(beginning, events, new_saves, loaded, has_printed_from_start)
    if has_printed_from_start and not events.fits:
        return ResumeVerdict(went_on=False)
    return None


def _judge_fork(beginning: StartingPoint, events: AttemptEvents, new_saves: list[Checkpoint]) -> ResumeVerdict | None:
    """Go by loads alone, since a fork may count its epochs afresh, or count on from weights that it never loaded."""
    loaded = _find_loaded(beginning, events.unsaved_loads)
    if loaded:
        return ResumeVerdict(went_on=True, loaded=loaded, is_final=True)
    if events.has_stepped or any(save.writes for save in new_saves):
        return ResumeVerdict(went_on=False)
    return None


def _judge_by_weak_signs(
    beginning: StartingPoint,
    events: AttemptEvents,
    new_saves: list[Checkpoint],
    loaded: str | None,
    has_printed_from_start: bool,
) -> ResumeVerdict | None:
    """Judge an attempt that had a checkpoint to load, and whose saves and prints do not show that it went on."""
    if beginning.reached and _is_new_stage(beginning, new_saves):
        return ResumeVerdict(went_on=True, loaded=loaded, is_new_stage=loaded is None)
    if has_printed_from_start:
        return ResumeVerdict(went_on=False, loaded=loaded)
    if loaded:
        return ResumeVerdict(went_on=True, loaded=loaded)
    # The probe would have seen a load, since it sees this script step or save.
    if events.has_stepped or any(save.writes for save in new_saves):
        return ResumeVerdict(went_on=False)
    return None


def _list_new_saves(history: TaskRecords, beginning: StartingPoint, catalog: Catalog) -> list[Checkpoint]:
    """Return what the attempt has saved, without files that look like results."""
    began = history.attempts[-1].started.file_time
    saves = [save for head in catalog.heads for save in head.series.since(began, _MOST_SAVES)]
    return [save for save in saves if save.tier < Tier.UNLIKELY or save.lineage in beginning.reached]


def _find_loaded(beginning: StartingPoint, loads: list[str]) -> str | None:
    """Return the earlier checkpoint that the script loaded before it began to train."""
    found = []
    for path in loads:
        found += [checkpoint for checkpoint in beginning.earlier if _is_part_of(path, checkpoint)]
    offered = beginning.resuming.point
    if offered and offered.path in found:
        return offered.path
    return found[-1] if found else None


def _is_part_of(path: str, checkpoint: str) -> bool:
    return path == checkpoint or path.startswith((f"{checkpoint}/", f"{checkpoint}."))


def _judge_by_numbers(
    beginning: StartingPoint, new_saves: list[Checkpoint], loaded: str | None
) -> ResumeVerdict | None:
    """Compare the numbers that the attempt has saved with those that the same model had reached."""
    for index, (lineage, reached) in enumerate(beginning.reached.items()):
        numbers = {save.order for save in new_saves if save.lineage == lineage}
        if not numbers - {reached}:
            continue
        went_on = min(numbers) >= reached
        may_yet_print = not went_on and loaded is not None and len(numbers) == 1
        # A script may train an earlier stage again, and then resume the stage that was interrupted.
        is_interrupted_stage = index == 0
        return ResumeVerdict(went_on, loaded, is_final=is_interrupted_stage and not may_yet_print)
    return None


def _is_new_stage(beginning: StartingPoint, new_saves: list[Checkpoint]) -> bool:
    """Return whether all that the attempt has saved is of a model that no earlier attempt saved."""
    # The first file called best, or a final export, is no new stage.
    has_regular_save = any(save.tier is Tier.SURE or names.stages(save.path) for save in new_saves)
    return has_regular_save and beginning.reached.keys().isdisjoint(save.lineage for save in new_saves)
