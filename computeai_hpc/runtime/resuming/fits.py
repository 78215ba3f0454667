"""Find the checkpoint of each fit, for the probe to resume it from. A fit is one call of a library's training loop."""

import os
from collections import defaultdict
from contextlib import suppress

from computeai_hpc.common import log
from computeai_hpc.runtime.checkpoints import folders, integrity
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.events import Fit, FitOrder
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.probe_events.writes import Write
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_OWN_SAVES = 100


def find_fit(probe_log: ProbeLog, write: Write) -> Fit | None:
    """Return the fit that was running when this file was saved."""
    return probe_log.attempts[write.process.attempt].fits.get(write.save.call or "")


def find_checkpoint(search: Search, probe_log: ProbeLog, call: str) -> str | None:
    """Return the path of the checkpoint that this call would be resumed from."""
    writes = _group_by_call(probe_log).get(call, [])
    found = _find_resumable(search, probe_log, writes, checksums=False)
    if found is None:
        return None
    write, _ = found
    return write.path


def make_orders(history: TaskRecords, search: Search, probe_log: ProbeLog, checksums: bool) -> dict[str, FitOrder]:
    """Return the probe's order for each call that has a checkpoint to resume from."""
    since_last_submit = {attempt.number for attempt in history.list_attempts(history.number)}
    orders = {}
    for call, writes in _group_by_call(probe_log).items():
        found = _find_resumable(search, probe_log, writes, checksums)
        if found is None:
            continue
        write, fit = found
        saves_of_script = [save.path for save in writes if save.round]
        orders[call] = FitOrder(
            checkpoint=write.path,
            step=write.save.step,
            origin=_find_first_fit(probe_log, call).origin,
            own=saves_of_script[:_MOST_OWN_SAVES],
            shapes=fit.shapes,
            # The user may have changed the settings on purpose, with `resume`.
            settings=fit.settings if write.process.attempt in since_last_submit else None,
        )
    return orders


def autosaves(probe_log: ProbeLog) -> list[Write]:
    """Return the saves that the probe has made and still keeps."""
    made = [write for write in probe_log.writes.by_path.values() if write.round is None and write.holds]
    return [write for write in made if os.path.exists(write.path)]


def _find_first_fit(probe_log: ProbeLog, call: str) -> Fit:
    return next(events.fits[call] for _, events in sorted(probe_log.attempts.items()) if call in events.fits)


def _group_by_call(probe_log: ProbeLog) -> dict[str, list[Write]]:
    """Return each call's saves, newest first. Of two saves at one step the probe's comes first, since it holds more."""
    found = defaultdict(list)
    for path in list(probe_log.writes.by_path):
        write = probe_log.writes.find(path)
        if write and write.save.call and write.holds:
            found[write.save.call].append(write)
    for writes in found.values():
        writes.sort(key=lambda write: (write.process.attempt, write.save.step, write.round is None, write.save.time))
        writes.reverse()
    return found


def _find_resumable(
    search: Search, probe_log: ProbeLog, writes: list[Write], checksums: bool
) -> tuple[Write, Fit] | None:
    """Return the first of these saves that its fit's own library can go on from, with that fit."""
    for write in writes:
        fit = find_fit(probe_log, write)
        if fit is None or probe_log.runs.is_repeated(fit.program):
            continue
        has_full_state = write.save.library == fit.library and "optimizer" in write.holds
        if not has_full_state:
            continue
        # The script may have deleted an older save.
        with log.on_error(f"{write.path} could not be checked.", OSError), suppress(FileNotFoundError):
            if _is_whole(search, write.path, checksums):
                return write, fit
    return None


def _is_whole(search: Search, checkpoint: str, checksums: bool) -> bool:
    paths = [checkpoint]
    if os.path.isdir(checkpoint):
        contents = folders.contents(checkpoint)
        if search.writes.is_unfinished(checkpoint) and not folders.is_marked_whole(checkpoint, contents):
            return False
        paths = [f"{checkpoint}/{name}" for name in folders.checkable(contents)]
    if not paths or not search.is_our_checkpoint(checkpoint, max(map(os.path.getmtime, paths))):
        return False
    return not any(integrity.check(path, checksums).problem for path in paths)
