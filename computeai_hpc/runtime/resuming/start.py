"""Before an attempt: mend what the last one left, choose the checkpoint, and give the probe its orders."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.runtime.checkpoints import copies, rollback, search
from computeai_hpc.runtime.checkpoints.aside import AsideFolder
from computeai_hpc.runtime.checkpoints.catalog import Catalog, CheckpointChoice
from computeai_hpc.runtime.checkpoints.checkpoint import Checkpoint
from computeai_hpc.runtime.checkpoints.names import Tier
from computeai_hpc.runtime.checkpoints.rescue import Rescue
from computeai_hpc.runtime.probe_events.events import FillOrder, FitOrder, Orders
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.rank import variables
from computeai_hpc.runtime.resuming import fits, outlook
from computeai_hpc.runtime.supervisor import working_folder
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.layout import PICKLED_STATE
from computeai_hpc.storage.workspace.records import Cause, Continued, Outlook, Resuming, StartedOver, Way

_MOST_EARLIER = 500
_MOST_OF_A_SERIES = 50
_ABRUPT_ENDINGS = (Cause.NODE_FAILURE, Cause.BAD_NODE, Cause.LOST)


class StartingPoint(NamedTuple):
    """What an attempt starts from."""

    resuming: Resuming
    earlier: dict[str, float]  # These are the checkpoints of earlier attempts, each with its time.
    reached: dict[str, tuple[int, ...]]  # Each model's lineage has the number of its last whole checkpoint.
    is_fork_start: bool = False  # `earlier` then has the files of the checkpoint that --from named.


def prepare(history: TaskRecords, probe_log: ProbeLog) -> StartingPoint:
    """Get ready for the last of the task's attempts, which has just been recorded as started."""
    *earlier_attempts, attempt = history.attempts
    is_fork = history.records.first_plan.ancestry.fork is not None
    if is_fork and not earlier_attempts:
        return _start_from_fork(history, Resuming())
    if not earlier_attempts or history.plan.kind.is_service:
        afresh = StartingPoint(Resuming(), earlier={}, reached={})
        _write_orders(history, afresh, fill=None, fit_orders={})
        return afresh
    last = earlier_attempts[-1]
    # A node that dies may have written a file's end and not its middle.
    checksums = last.ended is None or last.ended.cause in _ABRUPT_ENDINGS
    rescue = mend(history, probe_log, last, checksums)
    catalog, choice = rescue.choose(outlook.needs_epoch(history, probe_log))
    forecast = outlook.forecast_resume(history, catalog.scan.search, probe_log, choice.chosen)
    fit_orders = fits.make_orders(history, catalog.scan.search, probe_log, checksums)
    resume_args = history.plan.checkpoints.resume_args
    resuming = Resuming(
        point=choice.point,
        outlook=forecast,
        set_aside=rescue.set_aside,
        put_back=rescue.put_back,
        incomplete=rescue.incomplete,
        args_unfilled=choice.point is not None and not variables.can_fill(resume_args, choice.point),
        newer_than_pickle=_find_newer_than_pickle(history, catalog),
    )
    has_own_checkpoint = bool(fit_orders) or (choice.chosen is not None and forecast.way is not Way.FIT)
    if is_fork and not has_own_checkpoint:
        return _start_from_fork(history, resuming)
    beginning = StartingPoint(resuming, _list_earlier(catalog, fit_orders), _list_reached(catalog))
    if choice.chosen and _may_start_over(history):
        _keep_earlier_checkpoints(history, catalog, attempt.number)
    _write_orders(history, beginning, _make_fill_order(forecast, choice), fit_orders)
    return beginning


def _start_from_fork(history: TaskRecords, resuming: Resuming) -> StartingPoint:
    """Offer the checkpoint that --from named, to a task that has none of its own yet."""
    from computeai_hpc.runtime.resuming import fork_start

    placed = fork_start.place_copy(history)
    args_unfilled = not variables.can_fill(history.plan.checkpoints.resume_args, placed.point)
    resuming = msgspec.structs.replace(resuming, point=placed.point, outlook=None, args_unfilled=args_unfilled)
    beginning = StartingPoint(resuming, placed.earlier, reached={}, is_fork_start=True)
    _write_orders(history, beginning, placed.fill, placed.fits)
    return beginning


def mend(
    history: TaskRecords, probe_log: ProbeLog, last: AttemptRecords, checksums: bool = False, is_complete: bool = False
) -> Rescue:
    """Undo the saves that the end of the attempt `last` cut short, and let go of the other previous versions."""
    set_aside = _make_aside_folder(history, history.task.set_aside, f"attempt-{last.number + 1}")
    rescue = Rescue(search.plan_search(history, probe_log), set_aside, checksums)
    kept = _make_aside_folder(history, history.task.kept, kept_name(last.number))
    if not is_complete:
        rescue.roll_back()
    has_started_over = isinstance(last.verdict, StartedOver)
    for _, versions in rollback.held_versions(probe_log.writes):
        for version in versions:
            with log.on_error(f"{version.copy} could not be tidied away.", OSError), suppress(FileNotFoundError):
                # A script that started over has overwritten the work of earlier attempts, so that work is kept.
                if has_started_over and os.path.getmtime(version.copy) < last.started.file_time:
                    kept.take(version.copy, version.path)
                else:
                    os.unlink(version.copy)
    return rescue


def kept_name(attempt: int) -> str:
    """Return the name of the folder that keeps the checkpoints from before this attempt."""
    return f"before-attempt-{attempt}"


def _list_roots(history: TaskRecords) -> list[Path]:
    return [history.task.checkpoints, history.task.output, working_folder.locate_code_root(history)]


def _make_aside_folder(history: TaskRecords, parent: Path, name: str) -> AsideFolder:
    return AsideFolder(parent / name, _list_roots(history), f"{history.task.beside}/{parent.name}/{name}")


def _keep_earlier_checkpoints(history: TaskRecords, catalog: Catalog, attempt: int) -> None:
    kept = _make_aside_folder(history, history.task.kept, kept_name(attempt))
    try:
        copies.keep_earlier(catalog, kept, history.plan.checkpoints.copy_limit)
    except OSError as error:
        # A full quota must not keep the job from going on.
        files.delete_tree(kept.folder)
        log.warning("The earlier checkpoints could not be kept safe from a script that starts over.", error=error)


def _find_newer_than_pickle(history: TaskRecords, catalog: Catalog) -> str | None:
    """Find a checkpoint from a later attempt than the one that pickled the Executor's function."""
    try:
        pickled_at = (history.task.checkpoints / PICKLED_STATE).stat().st_mtime
    except FileNotFoundError:
        return None
    attempt_at = catalog.scan.search.attempt_at
    return next((head.path for head in catalog.heads if attempt_at(head.modified) > attempt_at(pickled_at)), None)


def _may_start_over(history: TaskRecords) -> bool:
    """Return whether the script has yet to show that it resumes."""
    if outlook.has_option_crashed(history):
        return True
    verdicts = [attempt.verdict for attempt in history.list_attempts(history.number) if attempt.verdict]
    return not verdicts or not isinstance(verdicts[-1], Continued)


def _list_earlier(catalog: Catalog, fit_orders: dict[str, FitOrder]) -> dict[str, float]:
    """Return the checkpoints that the script might load, each with its time."""
    found = {order.checkpoint: os.path.getmtime(order.checkpoint) for order in fit_orders.values()}
    for head in catalog.heads:
        if not _is_worth_loading(catalog, head):
            continue
        for checkpoint in head.series.slice(0, _MOST_OF_A_SERIES):
            if len(found) < _MOST_EARLIER:
                found[checkpoint.path] = checkpoint.modified
                found[checkpoint.main.path] = checkpoint.modified
    return found


def _list_reached(catalog: Catalog) -> dict[str, tuple[int, ...]]:
    """Return, for each model's lineage, the number of its last whole checkpoint."""
    found: dict[str, tuple[int, ...]] = {}
    for head in catalog.heads[:_MOST_OF_A_SERIES]:
        with suppress(FileNotFoundError):
            whole = next((save for save in head.series if save.flaw is None), None)
            if whole and _is_worth_loading(catalog, head):
                found[whole.lineage] = max(whole.order, found.get(whole.lineage, ()))
    return found


def _is_worth_loading(catalog: Catalog, head: Checkpoint) -> bool:
    """Return False for results, such as cached features, unless they are all that there is."""
    return catalog.rank(head.series).tier < Tier.UNLIKELY or head is catalog.heads[0]


def _make_fill_order(forecast: Outlook, choice: CheckpointChoice) -> FillOrder | None:
    """Return the order to fill in the script's own resume option, if that is the way back."""
    if forecast.way is not Way.OPTION or choice.chosen is None or choice.point is None:
        return None
    program = outlook.find_program(choice.chosen) or ""
    return FillOrder(program=program, flag=forecast.flags[0], path=choice.point.path, shards=choice.point.shards)


def _write_orders(
    history: TaskRecords, beginning: StartingPoint, fill: FillOrder | None, fit_orders: dict[str, FitOrder]
) -> None:
    rules = history.plan.checkpoints
    if not rules.probe:
        return
    attempt = history.attempts[-1]
    orders = Orders(
        task=str(history.task.path),
        beside=history.task.beside,
        attempt=attempt.number,
        first_started=history.attempts[0].started.file_time,
        started=attempt.started.file_time,
        keep_earlier=bool(beginning.earlier) and not beginning.is_fork_start and _may_start_over(history),
        roots=[str(root) for root in _list_roots(history)],
        # JSON cannot hold an argument that is not text.
        command=[word.encode(errors="replace").decode() for word in history.argv],
        earlier=beginning.earlier,
        fill=fill,
        manages_fits=not rules.resume_args,
        save_every=rules.save_every,
        fits=fit_orders,
        guarded=history.plan.code.guarded,
        left_out=[path.rstrip("/") for path in history.plan.code.left_out],
        is_fork_start=beginning.is_fork_start,
        exports=str(history.task.exports) if history.plan.registry else None,
    )
    attempt.folder.probe.mkdir(exist_ok=True)
    files.replace(attempt.folder.orders, orders)
