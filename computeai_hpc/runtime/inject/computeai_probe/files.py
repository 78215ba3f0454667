"""Watch the file operations that Python audits.

They show the names that a save gets by rename or link, the parts of a folder that is being saved, and the saves and
loads that a script makes by other means than a library that we know, such as pickle.
"""

from __future__ import annotations

import functools
import genericpath
import os
import sys
import time
from _thread import get_ident

from . import events, previous, project, saves, searches
from .given import GIVEN
from .hooking import HookedLibrary
from .rounds import ROUNDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

LIBRARY = HookedLibrary("file operations")
_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar", ".keras", ".h5"),
    *(".pkl", ".pickle", ".npz", ".msgpack", ".pdparams", ".joblib"),
)
_busy_threads: set[int] = set()
_copied_from: dict[str, str] = {}  # The copies of earlier checkpoints that the script has made before it trains.
_opens_of_a_copy: set[str] = set()


def _is_our_own(path: str) -> bool:
    """Return whether this is a safety copy, which the probe itself is moving."""
    orders = events.orders()
    own = (f"{orders['task']}/previous/", f"{orders['task']}/kept/", f"{orders['task']}/autosaves/")
    return path.startswith(own) or f"/{orders['beside']}/" in path


def _real_name(name: Any) -> str:
    """Resolve the folder but not the name, since a rename acts on a link and not on its target."""
    folder, leaf = os.path.split(os.fsdecode(name).rstrip("/"))
    return os.path.join(os.path.realpath(folder), leaf)


def _opened(name: Any, mode: str | None, flags: int) -> None:
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        project.before_change(name, keeps_content=mode is None or not flags & os.O_TRUNC)
    elif mode is not None:
        project.note_sought(name)
    # A name that is given to os.open has no mode, and may be relative to a folder that we are not told.
    if mode is not None and not isinstance(name, int):
        _opened_by_name(os.fsdecode(name), flags)


def _opened_by_name(name: str, flags: int) -> None:
    if name.endswith((".py", ".pyc", ".jsonl")):
        return
    if name in _opens_of_a_copy:
        _opens_of_a_copy.remove(name)
    elif flags & os.O_TRUNC:
        _opened_to_write(name)
    elif not flags & (os.O_WRONLY | os.O_RDWR):
        # One load by a library may open a file many times.
        if not saves.loads_under_way:
            GIVEN.note_read(name)
        if _is_starting():
            _opened_to_read(name)


def _is_starting() -> bool:
    """Return whether the script has yet to train or save, so that what it reads may be for resuming."""
    return not (ROUNDS.steps or ROUNDS.has_saved or saves.is_loader_worker)


def _opened_to_read(name: str) -> None:
    if "-packages/" in name or name.startswith(("/proc/", "/sys/")):
        return
    searches.note_file(name)
    if events.orders()["earlier"]:
        path = os.path.realpath(name)
        path = _copied_from.get(path, path)
        earlier = saves.earlier_checkpoint(path)
        if earlier and earlier not in saves.loaded:
            saves.report_load(path, None, time.time())


def _opened_to_write(name: str) -> None:
    if not ROUNDS.saves_under_way and not name.endswith(_SUFFIXES):
        return
    path = saves.path_of(name)
    if path is None or _is_our_own(path):
        return
    if saves.enclosing(path, ROUNDS.saves_under_way):
        ROUNDS.protect(path, vacate=True, writers=events.world_size())
    elif name.endswith(_SUFFIXES) and not saves.is_loader_worker:
        replaces = previous.stamp(path)
        ROUNDS.join(path)
        if replaces or saves.is_worth_an_event(path):
            saves.report_begun(path, None, set(), replaces)
        ROUNDS.protect(path, vacate=True)


def _named(how: str, source: Any, name: Any, source_folder: int = -1, folder: int = -1) -> None:
    """Handle a rename, a link or a copy. One that is relative to an open folder cannot be followed."""
    if source_folder != -1 or folder != -1:
        return
    if how != "copy":
        project.before_change(name, follows_last=False)
    if how == "rename":
        project.before_change(source, follows_last=False)
    if not saves.is_loader_worker:
        _follow_name(how, source, name)


def _follow_name(how: str, source: Any, name: Any) -> None:
    is_checkpoint = os.fsdecode(name).endswith(_SUFFIXES)
    if not is_checkpoint and not ROUNDS.has_saved:
        return
    source = _real_name(source)
    path = _real_name(name)
    if _is_our_own(source) or _is_our_own(path):
        return
    if saves.enclosing(path, ROUNDS.saves_under_way):
        _protect_from_rename(how, path)
    elif is_checkpoint or os.path.isdir(source) or source.endswith(_SUFFIXES):
        _report_name(how, source, path)


def _protect_from_rename(how: str, path: str) -> None:
    if how == "rename" and not os.path.islink(path):
        ROUNDS.protect(path, vacate=False)


def _report_name(how: str, source: str, path: str) -> None:
    replaces = previous.stamp(path)
    if how == "rename":
        ROUNDS.leave(source)
    # A copy joins the round when it is opened.
    if how != "copy":
        ROUNDS.join(path)
    if replaces or saves.is_worth_an_event(path):
        ROUNDS.report("named", how=how, source=source, path=path, replaces=replaces)
    _protect_from_rename(how, path)


def _copied(source: Any, name: Any) -> None:
    """Handle a copy. A new copy of an earlier checkpoint is no save, and no load until the script reads it."""
    source = os.fsdecode(source)
    name = os.fsdecode(name)
    original = os.path.realpath(source)
    if _is_starting() and saves.earlier_checkpoint(original) and not os.path.exists(name):
        _copied_from[os.path.realpath(name)] = original
        _opens_of_a_copy.update((source, name))
    else:
        _named("copy", source, name)


def _symlinked(target: Any, name: Any, folder: int = -1) -> None:
    source = os.path.join(os.path.dirname(os.fsdecode(name)), os.fsdecode(target))
    _named("symlink", source, name, folder=folder)


def _removed(name: Any, folder: int = -1) -> None:
    """Keep a part that a library removes from the folder that it is saving over."""
    _entry_changed(name, folder)
    if ROUNDS.saves_under_way and folder == -1:
        path = _real_name(name)
        if saves.enclosing(path, ROUNDS.saves_under_way) and not _is_our_own(path):
            _protect_from_rename("rename", path)


def _entry_changed(name: Any, folder: int = -1) -> None:
    if folder == -1:
        project.before_change(name, follows_last=False)


def _folder_made(name: Any, mode: int, folder: int = -1) -> None:
    if folder == -1 and not os.path.lexists(name):
        project.before_change(name, follows_last=False)


def _file_changed(name: Any, *_: object) -> None:
    project.before_change(name)


def _listed(folder: Any) -> None:
    searches.note_listing(folder)
    project.note_sought(folder)


def _globbed(pattern: Any, *_: object) -> None:
    searches.note_pattern(pattern)
    project.note_pattern(pattern)


# Each audit event has a handler that takes the event's arguments. A folder of -1 means that no dir_fd was given.
_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.rename": functools.partial(_named, "rename"),
    "os.link": functools.partial(_named, "link"),
    "shutil.copyfile": _copied,
    "os.symlink": _symlinked,
    "os.remove": _removed,
    "os.rmdir": _entry_changed,
    "os.mkdir": _folder_made,
    "os.truncate": _file_changed,
    "os.chmod": _file_changed,
    "os.utime": _file_changed,
    "shutil.rmtree": lambda name, *_: project.before_removing_tree(name),
    "sqlite3.connect": lambda name: project.before_change(name, is_sure=False),
    "os.listdir": _listed,
    "os.scandir": _listed,
    "glob.glob": _globbed,
    "pathlib.Path.glob": lambda folder, pattern: _globbed(f"{folder}/{pattern}"),
    # The probe raises these two itself: for a write by compiled code, and for a path that was not found.
    "computeai.write": lambda name, keeps_content: project.before_change(name, keeps_content=keeps_content),
    "computeai.miss": project.note_sought,
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _HANDLERS:
        return
    thread = get_ident()
    if thread in _busy_threads or sys.is_finalizing() or not LIBRARY.is_hooked():
        return
    _busy_threads.add(thread)
    try:
        _HANDLERS[event](*arguments)
    except (OSError, ValueError):
        pass  # The script's own operation is about to fail too, with a better message.
    except Exception as error:
        LIBRARY.step_aside(repr(error))
    finally:
        _busy_threads.discard(thread)


def noting_misses(exists: Callable[..., bool], is_for_files: bool = True) -> Callable[..., bool]:
    """Wrap a function such as os.path.exists, which Python does not audit."""

    @functools.wraps(exists)
    def wrapper(*args: Any, **kwargs: Any) -> bool:
        found = exists(*args, **kwargs)
        if not found and args:
            _audit("computeai.miss", args[:1])
            if is_for_files:
                searches.note_file(args[0])
        return found

    return wrapper


def watch() -> None:
    """Start to follow the process's file operations."""
    for name in ("exists", "isfile", "isdir"):
        wrapper = noting_misses(getattr(os.path, name), is_for_files=name != "isdir")
        # Pickle finds a function by the module that defines it.
        setattr(genericpath, name, wrapper)
        setattr(os.path, name, wrapper)
    sys.addaudithook(_audit)
