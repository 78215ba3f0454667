"""Find the checkpoint of each call of a library's training loop, for the probe to resume it from."""

import os
from collections import defaultdict
from contextlib import suppress

from computeai_hpc.runtime.checkpoints import folders, integrity
from computeai_hpc.runtime.checkpoints.search import Search
from computeai_hpc.runtime.probe_events.events import Fit, FitOrder
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.runtime.probe_events.writes import Write
from computeai_hpc.storage.workspace.history import TaskRecords

_MOST_OWN = 100


def fit_of(ledger: ProbeLog, write: Write) -> Fit | None:
    """Return the call that was running when this was saved."""
    return ledger.attempts[write.process.attempt].fits.get(write.save.call or "")


def _by_call(ledger: ProbeLog) -> dict[str, list[Write]]:
    """Return each call's saves, newest first. Of two at one step, the probe's knows more."""
    found = defaultdict(list)
    for write in filter(None, map(ledger.writes.of, list(ledger.writes.by_path))):
        if write.save.call and write.holds:
            found[write.save.call].append(write)
    for writes in found.values():
        writes.sort(key=lambda one: (one.process.attempt, one.save.step, one.round is None, one.save.time))
        writes.reverse()
    return found


def _is_whole(search: Search, write: Write, checksums: bool) -> bool:
    with suppress(OSError):
        paths = [write.path]
        if os.path.isdir(write.path):
            inside = folders.contents(write.path)
            if search.writes.is_unfinished(write.path) and not folders.is_marked_whole(write.path, inside):
                return False
            paths = [f"{write.path}/{name}" for name in folders.checkable(inside)]
        is_ours = bool(paths) and search.is_our_checkpoint(write.path, max(map(os.path.getmtime, paths)))
        return is_ours and not any(integrity.check(path, checksums).problem for path in paths)
    return False


def _newest(search: Search, ledger: ProbeLog, writes: list[Write], checksums: bool) -> tuple[Write, Fit] | None:
    for write in writes:
        fit = fit_of(ledger, write)
        if fit is None or ledger.runs.is_repeated(fit.program):
            continue
        is_full = write.save.library == fit.library and "optimizer" in write.holds
        if is_full and _is_whole(search, write, checksums):
            return write, fit
    return None


def newest_of(search: Search, ledger: ProbeLog, call: str) -> str | None:
    found = _newest(search, ledger, _by_call(ledger).get(call, []), checksums=False)
    return found[0].path if found else None


def orders(history: TaskRecords, search: Search, ledger: ProbeLog, checksums: bool) -> dict[str, FitOrder]:
    requests = {attempt.number: attempt.started.request for attempt in history.attempts}
    found = {}
    for call, writes in _by_call(ledger).items():
        if newest := _newest(search, ledger, writes, checksums):
            write, fit = newest
            first = next(doings.fits[call] for _, doings in sorted(ledger.attempts.items()) if call in doings.fits)
            found[call] = FitOrder(
                checkpoint=write.path,
                step=write.save.step,
                origin=first.origin,
                own=[one.path for one in writes if one.round][:_MOST_OWN],
                shapes=fit.shapes,
                settings=fit.settings if requests.get(write.process.attempt) == history.number else None,
            )
    return found


def autosaves(ledger: ProbeLog) -> list[Write]:
    """Return the saves that the probe has made and still keeps."""
    own = (write for write in ledger.writes.by_path.values() if write.round is None and write.holds)
    return [write for write in own if os.path.exists(write.path)]
