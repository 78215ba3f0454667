"""Name the running program and a call in it, in a way that stays the same from one attempt to the next."""

from __future__ import annotations

import functools
import os
import sys
import time

from . import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# These change at each start, or from rank to rank.
_DATE = r"20\d\d[-_.]?\d\d[-_.]?\d\d([-_T/ ]?\d\d[-_:.]?\d\d([-_:.]?\d\d)?)?|\b1\d{9}\b"
_OF_A_LAUNCHER = ("--local_rank", "--local-rank", "hydra.")
ANY = "*"  # A fork's orders have this for a program, a flag or a call.
_STARTED = time.time_ns()


def digest(value: object) -> str:
    """Return a short hash of a value, without the dates in it."""
    import hashlib
    import re

    text = re.sub(_DATE, "", repr(value))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


@functools.lru_cache(maxsize=None)
def name() -> str:
    """Name this program among those that a job's shell script may run.

    One that has already trained with the same words, as in a loop over `SEED=$s python train.py`, gets "+" and a count.
    """
    ends = [mark[len(_mark()) :] for mark in os.listdir(events.FOLDER) if mark.startswith(_mark())]
    repeats = sum(int(end) < _STARTED for end in ends)
    return f"{_words()}+{repeats}" if repeats else _words()


def mark_ended() -> None:
    """Leave a file which shows that a program with these arguments has trained and ended."""
    with open(f"{events.FOLDER}/{_mark()}{time.time_ns()}", "wb"):
        pass


def is_first_to_train() -> bool:
    """Return whether no other program of this attempt has trained and ended."""
    return not any(mark.startswith("ended-") for mark in os.listdir(events.FOLDER))


def _mark() -> str:
    return f"ended-{_words()}-{events.rank()}-"


@functools.lru_cache(maxsize=None)
def _words() -> str:
    """Digest the program's arguments. Those of the job's own command are left out, since `resume` may add to them."""
    script, *arguments = getattr(sys, "argv", None) or [""]
    own = [word for word in arguments if not word.startswith(_OF_A_LAUNCHER)]
    command = list(events.orders()["command"])
    # What the job's command has ends the program's arguments, also where a wrapper passes it on with "$@".
    while own and command and own[-1] == command[-1]:
        own.pop()
        command.pop()
    return digest([os.path.basename(script), own])


_calls: dict[str, int] = {}


def name_call() -> str:
    """Name the call that the script is making, by where it stands and by the values of the loops around it.

    A count alone would give fold 3 the checkpoint of fold 1, in a script that skips the folds that are done.
    """
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _is_the_users(frame.f_code.co_filename):
            places.append(_place(frame))
        frame = frame.f_back
    place = digest([name(), places])
    _calls[place] = _calls.get(place, 0) + 1
    return f"{place}-{_calls[place]}"


def _is_the_users(file: str) -> bool:
    others = (os.path.dirname(__file__), os.path.dirname(os.__file__), "<frozen")
    return not file.startswith(others) and "-packages/" not in file


def _place(frame: FrameType) -> list[object]:
    """Describe a line by its text rather than its number, which `resume --fresh-code` may shift."""
    import linecache

    lines = [line.strip() for line in linecache.getlines(frame.f_code.co_filename)]
    if not 0 < frame.f_lineno <= len(lines):
        return [frame.f_code.co_name, frame.f_lineno]
    text = lines[frame.f_lineno - 1]
    same_lines_above = lines[: frame.f_lineno].count(text)
    values = [frame.f_locals.get(variable) for variable in _loop_variables(frame.f_code.co_filename, frame.f_lineno)]
    return [frame.f_code.co_name, text, same_lines_above, [_plain(value) for value in values]]


def _plain(value: object) -> object:
    """Return as much of a loop's value as is sure to be the same in the next attempt."""
    if isinstance(value, (str, int, float, os.PathLike)) or getattr(value, "shape", None) == ():
        return str(value)
    if isinstance(value, dict):
        return [_plain(item) for item in list(value.items())[:20]]
    if isinstance(value, tuple):
        return [_plain(item) for item in value[:20]]
    return getattr(value, "__name__", type(value).__name__)


@functools.lru_cache(maxsize=None)
def _loop_variables(file: str, line: int) -> list[str]:
    """Return the variables in the heads of the loops around a line."""
    import ast
    import linecache

    names = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, (ast.For, ast.While)) and node.lineno <= line <= (node.end_lineno or 0):
            head = node.target if isinstance(node, ast.For) else node.test
            names += [leaf.id for leaf in ast.walk(head) if isinstance(leaf, ast.Name)]
    return names
