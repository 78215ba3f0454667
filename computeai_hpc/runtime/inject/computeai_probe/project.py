"""Keep the user's own project as it is, and notice what the script misses of it.

Large files and folders of data are links in the frozen copy. A link is replaced before the script writes through it.
"""

from __future__ import annotations

import functools
import os
import time
from contextlib import suppress

from . import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PROJECT = os.environ.get("COMPUTEAI_PROJECT", "")
_FROZEN = os.environ.get("COMPUTEAI_FROZEN", "")
_LARGEST_COPY = 2**30  # A larger file is opened for updating mostly to be read, as numpy.memmap does.
_MOST_ENTRIES = 10_000
_MOST_LINKS = 40
_MOST_REPORTS = 20
_OWN = ".own-"  # The name of a task's own version of a linked folder begins so.
_LONGEST_TURN = 5

_too_large: set[str] = set()
_reported: dict[str, set[str]] = {"changed": set(), "missed": set()}


def _below(path: str, folder: str) -> str | None:
    """Return a path relative to a folder, or None if it is not inside that folder."""
    return path[len(folder) + 1 :] if path.startswith(f"{folder}/") else None


@functools.lru_cache(maxsize=None)
def _listed(kind: str) -> frozenset[str]:
    return frozenset(events.orders()[kind] if _FROZEN else ())


def _is_among(inner: str | None, kind: str) -> bool:
    """Return whether a path within the project is one of those in the orders, or is inside one."""
    while inner and inner not in _listed(kind):
        inner = os.path.dirname(inner)
    return bool(inner)


def _report(event: str, inner: str) -> None:
    if inner not in _reported[event] and len(_reported[event]) < _MOST_REPORTS:
        _reported[event].add(inner)
        events.write(event, path=inner.encode(errors="replace").decode())


def _guarded_link(path: str, follows_last: bool) -> str | None:
    """Return the link by which a path leaves the frozen copy for the project, if it does."""
    for _ in range(_MOST_LINKS):
        parts = path.split("/")
        depth = len(parts) if follows_last else len(parts) - 1
        heads = ("/".join(parts[:count]) for count in range(2, depth + 1))
        link = next((head for head in heads if os.path.islink(head)), None)
        if link is None:
            return None
        target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        rest = path[len(link) :]
        link = os.path.normpath(link)
        is_in_copy = _below(link, os.path.realpath(_FROZEN)) is not None
        if is_in_copy and _is_among(_below(target, _PROJECT), "guarded"):
            return link
        path = target + rest
    return None


def _name_draft(link: str) -> str:
    return f"{os.path.dirname(link)}/.tmp-{os.urandom(6).hex()}"


def _replace_once(link: str, draft: str) -> None:
    """Take turns with the task's other processes, since a second copy would replace one that is being written."""
    turn = f"{os.path.dirname(link)}/.tmp-turn-{os.path.basename(link)[:200]}"
    deadline = time.monotonic() + _LONGEST_TURN
    while time.monotonic() < deadline:
        with suppress(FileExistsError):
            os.mkdir(turn)
            break
        time.sleep(0.01)
    try:
        if os.path.islink(link):
            os.rename(draft, link)
    finally:
        os.rmdir(turn)


def _replace_file_link(link: str, keeps_content: bool) -> bool:
    """Put a file of the task's own in a link's place. Return False if the file is too large to copy."""
    import shutil

    original = os.path.realpath(link)
    if keeps_content and os.path.getsize(original) > _LARGEST_COPY:
        return False
    draft = _name_draft(link)
    try:
        if keeps_content:
            shutil.copy2(original, draft)
        else:
            open(draft, "wb").close()
        _replace_once(link, draft)
    finally:
        if os.path.lexists(draft):
            os.unlink(draft)
    return True


def _replace_folder_link(link: str) -> bool:
    """Make real folders with a link for each file. All levels are made, since os.walk follows no link to a folder.

    The link is then pointed there. A folder cannot take its place in one step, and a reader would meet the gap.
    """
    import shutil

    original = os.readlink(link)
    own = f"{os.path.dirname(link)}/{_OWN}{os.path.basename(link)}"
    if original == own:  # Another process has been quicker.
        return True
    tree = []
    count = 0
    for folder, subfolders, names in os.walk(original):
        names += [name for name in subfolders if os.path.islink(f"{folder}/{name}")]
        count += len(names) + 1
        if count > _MOST_ENTRIES:
            return False
        tree.append((folder, names))
    draft = _name_draft(link)
    try:
        for folder, names in tree:
            mirror = draft + folder[len(original) :]
            os.mkdir(mirror)
            for name in names:
                os.symlink(f"{folder}/{name}", f"{mirror}/{name}")
        os.rename(draft, own)
    except OSError:
        if not os.path.isdir(own):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    os.symlink(own, draft)
    os.rename(draft, link)
    return True


def before_change(name: object, follows_last: bool = True, keeps_content: bool = True, is_sure: bool = True) -> None:
    """Give the task its own copy of what it is about to change, or else report a change that is sure to come."""
    if not (_listed("guarded") or _listed("left_out")) or not isinstance(name, (str, bytes, os.PathLike)):
        return
    _make_left_out_folder(os.path.dirname(os.path.abspath(os.fsdecode(name))))
    # This keeps any "..", which leads out of the copy if it comes after a link.
    path = os.path.join(os.getcwd(), os.fsdecode(name)).rstrip("/")
    if not _listed("guarded") or "/__pycache__" in path:
        return
    _replace_links(path, follows_last, keeps_content)
    if is_sure:
        _report_if_guarded(path, follows_last)


def _replace_links(path: str, follows_last: bool, keeps_content: bool) -> None:
    """Replace each link by which a path leads into the project, up to the first that is too large to copy."""
    while True:
        link = _guarded_link(path, follows_last)
        if link is None or link in _too_large:
            return
        is_replaced = _replace_folder_link(link) if os.path.isdir(link) else _replace_file_link(link, keeps_content)
        if not is_replaced:
            _too_large.add(link)


def _report_if_guarded(path: str, follows_last: bool) -> None:
    folder, leaf = os.path.split(path)
    real = os.path.realpath(path) if follows_last else f"{os.path.realpath(folder)}/{leaf}"
    inner = _below(real, _PROJECT)
    if inner and _is_among(inner, "guarded"):
        _report("changed", inner)


def before_removing_tree(name: Any) -> None:
    """Put the task's own folder in the place of its link, which shutil.rmtree would refuse."""
    before_change(name)
    link = os.fsdecode(name).rstrip("/")
    if os.path.islink(link) and os.path.basename(os.readlink(link)).startswith(_OWN):
        own = os.readlink(link)
        os.unlink(link)
        os.rename(own, link)


@functools.lru_cache(maxsize=None)
def _left_out_names() -> tuple[str, ...]:
    return tuple({os.path.basename(path) for path in _listed("left_out")})


def _left_out(path: str) -> str | None:
    """Return a path's name within the project, if it is in a part that was left out."""
    if not any(map(path.__contains__, _left_out_names())):
        return None
    inner = _below(os.path.abspath(path), _FROZEN) or _below(os.path.abspath(path), os.path.realpath(_FROZEN))
    return inner if _is_among(inner, "left_out") else None


def _make_left_out_folder(folder: str) -> None:
    """Make a folder of outputs that the project has, since a script may write there without making it."""
    inner = _left_out(folder)
    if inner and not os.path.lexists(folder) and os.path.isdir(f"{_PROJECT}/{inner}"):
        os.makedirs(folder, exist_ok=True)


def note_sought(name: object) -> None:
    """Report a path that the project has, and that was left out of the frozen copy."""
    if not _listed("left_out") or not isinstance(name, (str, os.PathLike)):
        return
    inner = _left_out(os.fsdecode(name))
    if inner and os.path.lexists(f"{_PROJECT}/{inner}"):
        _report("missed", inner)


def note_pattern(pattern: object) -> None:
    """Report each path that a glob pattern asks for, and that was left out of the frozen copy."""
    if not _listed("left_out") or not isinstance(pattern, (str, os.PathLike)):
        return
    from fnmatch import fnmatchcase

    parts = (_below(os.path.abspath(os.fsdecode(pattern)), os.path.realpath(_FROZEN)) or "").split("/")
    for path in _listed("left_out"):
        own = path.split("/")
        # A pattern such as */*.py may match anything, and asks for no folder in particular.
        is_named = len(parts) >= len(own) and parts[len(own) - 1].strip("*")
        if is_named and all(map(fnmatchcase, own, parts)):
            _report("missed", path)
