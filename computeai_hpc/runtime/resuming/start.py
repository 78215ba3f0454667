"""Before an attempt: mend what the last one left, choose the checkpoint, and give the probe its orders."""

import os
from contextlib import suppress
from typing import NamedTuple

from computeai_hpc.common import files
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
from computeai_hpc.storage.workspace.history import AttemptRecords, TaskRecords
from computeai_hpc.storage.workspace.layout import PICKLED_STATE
from computeai_hpc.storage.workspace.records import Cause, Continued, Outlook, Resuming, StartedOver, Way

_MOST_EARLIER = 500
_MOST_OF_A_SERIES = 50


class StartingPoint(NamedTuple):
    """What an attempt starts from."""

    resuming: Resuming
    earlier: dict[str, float]  # The checkpoints of earlier attempts, each with its time.
    reached: dict[str, tuple[int, ...]]  # For each model's lineage, the number of its last whole checkpoint.


def _shelf(history: TaskRecords, folder: str, name: str) -> AsideFolder:
    task = history.task
    roots = [task.checkpoints, task.output, working_folder.root(history)]
    return AsideFolder(task.path / folder / name, roots, f"{task.beside}/{folder}/{name}")


def kept_name(attempt: int) -> str:
    return f"before-attempt-{attempt}"


def mend(
    history: TaskRecords, ledger: ProbeLog, last: AttemptRecords, checksums: bool = False, is_complete: bool = False
) -> Rescue:
    """Undo the saves that the end of attempt `last` cut short, and let go of the other previous versions."""
    aside = _shelf(history, history.task.set_aside.name, f"attempt-{last.number + 1}")
    rescue = Rescue(search.plan_search(history, ledger), aside, checksums)
    kept = _shelf(history, history.task.kept.name, kept_name(last.number))
    if not is_complete:
        rescue.roll_back()
    for version in (version for _, held in rollback.held_versions(ledger.writes) for version in held):
        with suppress(OSError):
            if isinstance(last.verdict, StartedOver) and os.path.getmtime(version.copy) < last.started.file_time:
                kept.take(version.copy, version.path)
            else:
                os.unlink(version.copy)
    return rescue


def prepare(history: TaskRecords, ledger: ProbeLog) -> StartingPoint:
    """Get ready for the last of `history`'s attempts, which has just been recorded as started."""
    *earlier_attempts, attempt = history.attempts
    if not earlier_attempts or history.plan.kind.is_service:
        _give_orders(history, StartingPoint(Resuming(), {}, {}), None, {})
        return StartingPoint(Resuming(), {}, {})
    last = earlier_attempts[-1]
    # A node that dies may have written a file's end and not its middle.
    checksums = last.ended is None or last.ended.cause in (Cause.NODE_FAILURE, Cause.BAD_NODE, Cause.LOST)
    rescue = mend(history, ledger, last, checksums)
    catalog, choice = rescue.choose(outlook.needs_epoch(history, ledger))
    where = catalog.scan.search
    how = outlook.forecast_resume(history, where, ledger, choice.chosen)
    fit_orders = fits.orders(history, where, ledger, checksums)
    resuming = Resuming(
        point=choice.point,
        outlook=how,
        set_aside=rescue.set_aside,
        put_back=rescue.put_back,
        incomplete=rescue.incomplete,
        args_unfilled=bool(choice.point and not variables.can_fill(history.plan.checkpoints.resume_args, choice.point)),
        newer_than_pickle=_newer_than_pickle(history, catalog),
    )
    start = StartingPoint(resuming, _earlier(catalog, fit_orders), _reached(catalog))
    if choice.chosen and _may_start_over(history):
        kept = _shelf(history, history.task.kept.name, kept_name(attempt.number))
        try:
            copies.keep_earlier(catalog, kept, history.plan.checkpoints.copy_limit)
        except OSError:  # A full quota must not keep the job from going on.
            files.delete_tree(kept.folder)
    _give_orders(history, start, _fill(how, choice), fit_orders)
    return start


def _newer_than_pickle(history: TaskRecords, catalog: Catalog) -> str | None:
    """Find a checkpoint from a later attempt than the one that pickled the Executor's function."""
    try:
        pickled = (history.task.checkpoints / PICKLED_STATE).stat().st_mtime
    except FileNotFoundError:
        return None
    attempt_at = catalog.scan.search.attempt_at
    return next((head.path for head in catalog.heads if attempt_at(head.modified) > attempt_at(pickled)), None)


def _may_start_over(history: TaskRecords) -> bool:
    attempts = history.attempts_of(history.number)
    verdicts = [one.verdict for one in attempts if one.verdict]
    has_crashed = any(one.ended and one.ended.option_crashed for one in attempts)
    return has_crashed or not verdicts or not isinstance(verdicts[-1], Continued)


def _earlier(catalog: Catalog, fit_orders: dict[str, FitOrder]) -> dict[str, float]:
    found = {order.checkpoint: os.path.getmtime(order.checkpoint) for order in fit_orders.values()}
    for head in catalog.heads:
        if not _is_worth_loading(catalog, head):
            continue
        for checkpoint in head.series.slice(0, _MOST_OF_A_SERIES):
            if len(found) < _MOST_EARLIER:
                found.update(dict.fromkeys([checkpoint.path, checkpoint.main.path], checkpoint.modified))
    return found


def _reached(catalog: Catalog) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for head in catalog.heads[:_MOST_OF_A_SERIES]:
        with suppress(FileNotFoundError):
            whole = next((save for save in head.series if save.flaw is None), None)
            if whole and _is_worth_loading(catalog, head):
                found[whole.lineage] = max(whole.order, found.get(whole.lineage, ()))
    return found


def _is_worth_loading(catalog: Catalog, head: Checkpoint) -> bool:
    """Leave out results, such as cached features, unless they are all that there is."""
    return catalog.rank(head.series).tier < Tier.UNLIKELY or head is catalog.heads[0]


def _fill(how: Outlook, choice: CheckpointChoice) -> FillOrder | None:
    if how.way is not Way.OPTION or choice.chosen is None or choice.point is None:
        return None
    program = outlook.program_of(choice.chosen) or ""
    return FillOrder(program=program, flag=how.flags[0], path=choice.point.path, shards=choice.point.shards)


def _give_orders(
    history: TaskRecords, start: StartingPoint, fill: FillOrder | None, fit_orders: dict[str, FitOrder]
) -> None:
    rules, task, attempt = history.plan.checkpoints, history.task, history.attempts[-1]
    if not rules.probe:
        return
    orders = Orders(
        task=str(task.path),
        beside=task.beside,
        attempt=attempt.number,
        first_started=history.attempts[0].started.file_time,
        started=attempt.started.file_time,
        keep_earlier=bool(start.earlier) and _may_start_over(history),
        roots=list(map(str, (task.checkpoints, task.output, working_folder.root(history)))),
        command=[word.encode(errors="replace").decode() for word in history.argv],
        earlier=start.earlier,
        fill=fill,
        manages_fits=not rules.resume_args,
        save_every=rules.save_every,
        fits=fit_orders,
        guarded=history.plan.code.guarded,
        left_out=[path.rstrip("/") for path in history.plan.code.left_out],
    )
    attempt.folder.probe.mkdir(exist_ok=True)
    files.replace(attempt.folder.orders, orders)
