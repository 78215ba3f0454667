"""Record the saves and loads that a library makes."""

from __future__ import annotations

import os
import sys
import time

from . import events, previous, searches
from .given import GIVEN
from .rounds import ROUNDS
from .stopwatch import STOPWATCH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .hooking import HookedCall, Steps

EVERYTHING = {"weights", "optimizer"}
_FREE_EVENTS = 1000
_CHECKPOINT_WORDS = ("epoch", "step", "iter", "ckpt", "checkpoint", "last", "best", "model")

loaded: set[str] = set()  # Those of the job's earlier checkpoints that this process has loaded.
position_in_fit: Callable[[], dict[str, object]] = dict  # A call of `fit` replaces this while it runs.
# This writes down which model a saved object holds, and returns the record's name. It is set if exports are wanted.
record_layout: Callable[[object], str | None] = lambda _: None  # noqa: E731
is_loader_worker = False
_holdings: dict[str, set[str]] = {}  # What each save under way has turned out to hold.
loads_under_way: list[str] = []
# These two are kept apart for the names that suggest a checkpoint, and for all others.
_unsure_events = {True: 0, False: 0}
_last_unsure_event = {True: 0.0, False: 0.0}


def path_of(target: object) -> str | None:
    """Return the real path of a name or an open file, or None for memory, a URL or a device."""
    if not isinstance(target, (str, bytes, os.PathLike)):
        target = getattr(target, "name", None)
    if not isinstance(target, (str, bytes, os.PathLike)):
        return None
    name = os.fsdecode(target)
    if "://" in name or name.startswith(("<", "/proc/")) or name == os.devnull:
        return None
    return os.path.realpath(name)


def enclosing(path: str, folders: list[str]) -> str | None:
    """Return the one among `folders` that is this path or holds it."""
    return next((folder for folder in folders if path == folder or path.startswith(f"{folder}/")), None)


def is_worth_an_event(path: str) -> bool:
    """Thin out files that may be data, of which a script can write millions, to one a second."""
    if is_loader_worker:
        return False
    name = os.path.basename(path).lower()
    is_likely = any(word in name for word in _CHECKPOINT_WORDS)
    _unsure_events[is_likely] += 1
    if _unsure_events[is_likely] > _FREE_EVENTS and time.monotonic() < _last_unsure_event[is_likely] + 1:
        return False
    _last_unsure_event[is_likely] = time.monotonic()
    return True


def report_begun(
    path: str, library: str | None, holds: set[str], replaces: tuple[int, int] | None, layout: str | None = None
) -> None:
    """Report that a save has begun. `library` is None for a file that the script has opened itself."""
    if library is None:
        STOPWATCH.open_file(path)
    ROUNDS.report(
        "save",
        path=path,
        library=library,
        holds=sorted(holds),
        replaces=replaces,
        is_new=not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)),
        sought=searches.sought(path),
        layout=layout,
        **position_in_fit(),
    )


class SaveInProgress:
    """A library's save of one file or folder. Files that are written below a folder's path are parts of it."""

    def __init__(self, path: str, library: str, holds: set[str], layout: str | None = None) -> None:
        self.path = path
        self._holds = set(holds)
        replaces = previous.stamp(path)
        self._is_reported = bool(holds or replaces or os.path.isdir(path)) or is_worth_an_event(path)
        self._lap = STOPWATCH.begin_save() if self._is_reported else None
        ROUNDS.join(path)
        if self._is_reported:
            report_begun(path, library, holds, replaces, layout)
        ROUNDS.saves_under_way.append(path)
        _holdings[path] = self._holds

    def end(self, failed: bool) -> None:
        """Report the end of the save, or put back what a failed save has replaced."""
        ROUNDS.saves_under_way.remove(self.path)
        _holdings.pop(self.path, None)
        STOPWATCH.end_save(self._lap, self.path, failed)
        stamp = previous.stamp(self.path)
        # The file is still empty if the library has declined to overwrite it.
        if failed or (stamp and stamp[0] == 0):
            ROUNDS.put_back(self.path)
            ROUNDS.abandon(self.path)
        elif self._is_reported:
            events.write("saved", path=self.path, holds=sorted(self._holds), stamp=stamp)


def _leave_original(target: object) -> None:
    """Replace a link into the user's project, before the save's real path is looked up."""
    sys.audit("computeai.write", target, False)


def saving(call: HookedCall, target: object, library: str, holds: set[str]) -> Steps:
    """Observe a save whose files are opened by Python, or by other functions that we observe."""
    _leave_original(target)
    path = path_of(target)
    if path is None:
        return
    whole = enclosing(path, ROUNDS.saves_under_way)
    if whole:
        _holdings.get(whole, set()).update(holds)
        return
    save = SaveInProgress(path, library, holds, call.layout)
    yield
    save.end(call.failed)


def saving_file(call: HookedCall, target: object, library: str, holds: set[str], by_rename: bool = False) -> Steps:
    """Observe a save by compiled code, whose opening of the file Python does not see."""
    _leave_original(target)
    path = path_of(target)
    if path is None or not isinstance(target, (str, bytes, os.PathLike)):
        yield from _saving_to_open_file(call, path, library, holds)
        return
    is_part = enclosing(path, ROUNDS.saves_under_way) is not None
    steps = saving(call, path, library, holds)
    next(steps, None)
    ROUNDS.protect(path, vacate=not by_rename, writers=events.world_size() if is_part else 1)
    call.instead = lambda: _run_with_room(call, os.path.dirname(path))
    yield
    next(steps, None)


def _saving_to_open_file(call: HookedCall, path: str | None, library: str, holds: set[str]) -> Steps:
    """Observe a save into a file that the script has opened, and that was protected then."""
    if path is None or not os.path.isfile(path) or enclosing(path, ROUNDS.saves_under_way):
        return
    ROUNDS.leave(path)
    yield from saving(call, path, library, holds)


def _run_with_room(call: HookedCall, folder: str) -> Any:
    """Save once more without the previous versions, if it is they that took the last of a quota."""
    try:
        return call.run()
    except Exception:
        if not ROUNDS.holds_room() or not previous.is_disk_full(folder):
            raise
    ROUNDS.give_up_room()
    return call.run()


def earlier_checkpoint(path: str) -> str | None:
    """Return the checkpoint of an earlier attempt that this path is, or is a part of."""
    earlier = events.orders()["earlier"]
    while len(path) > 1:
        if path in earlier:
            return path
        path = os.path.dirname(path)
    return None


def report_load(path: str, library: str | None, began: float) -> None:
    earlier = earlier_checkpoint(path)
    if earlier:
        loaded.add(earlier)
    events.write("load", path=path, library=library, began=began, steps=ROUNDS.steps, after_save=ROUNDS.has_saved)


def loading(
    call: HookedCall, target: object, library: str, is_model: Callable[[Any], object] = lambda _: True
) -> Steps:
    """Observe a load. Tensors that are no model are left out, since a dataset may load one for each sample."""
    path = None if is_loader_worker else path_of(target)
    if path is None or enclosing(path, loads_under_way):
        return
    GIVEN.note_read(path)
    began = time.time()
    loads_under_way.append(path)
    yield
    loads_under_way.remove(path)
    if not call.failed and (earlier_checkpoint(path) or is_model(call.result)):
        report_load(path, library, began)
