"""Find the script's own resume option, and fill it in when the supervisor says so."""

from __future__ import annotations

import os
import re

from . import events, program, saves
from .given import GIVEN

_THING = r"(checkpoint|ckpt|chkpt)"
_PLAINLY = re.compile(
    rf"(auto_?)?resume(_training)?|resume(_from)?(_{_THING})?(_(path|file|dir))?|{_THING}_(to_)?resume(_path)?"
    rf"|(continue|restart|restore)_from(_{_THING})?|(continue|restore)_{_THING}"
)
_UNSET = ("", "none", "None", "null", "False", "-1")
_reported: set[str] = set()
_first_flags: dict[str, str] = {}  # This has the option that was chosen for a fork's order.


def means_resume(flag: str) -> bool:
    """Return whether an option's name plainly means resuming."""
    return flag.startswith("--") and _PLAINLY.fullmatch(flag[2:].replace("-", "_").lower()) is not None


def _is_starting_point(value: str) -> bool:
    """Return whether a value names a checkpoint that the job did not save, which the job's own should replace."""
    if "://" in value:
        return True
    if os.path.isfile(value):
        return saves.earlier_checkpoint(os.path.realpath(value)) is None
    return os.path.exists(value) and os.path.getmtime(value) < events.orders()["first_started"]


def offer(flag: str, takes: str | None, value: object) -> str | bool | None:
    """Report a resume option, and return the value to give it, if any.

    `takes` is "path", "nothing" for a switch, or None for an option that we could not fill. `value` is its value now.
    """
    is_set = bool(value) and str(value) not in _UNSET
    is_used = is_set and not (takes == "path" and _is_starting_point(str(value)))
    if flag not in _reported and events.rank() == 0:
        _reported.add(flag)
        events.write("option", program=program.name(), flag=flag, takes=takes, is_used=is_used)
    if is_used or takes is None:
        return None
    path = _find_ordered_path(flag)
    if path is None:
        return None
    GIVEN.path = path
    return True if takes == "nothing" else path


def _find_ordered_path(flag: str) -> str | None:
    """Return the checkpoint that the supervisor has ordered for this option of this program, if any."""
    order = events.orders()["fill"]
    if not order or not _is_for(order["program"], order["flag"], flag):
        return None
    path: str = order["shards"].get(str(events.rank()), order["path"])
    # An earlier stage of this attempt may have saved another model over it.
    if os.path.isfile(path) and os.path.getmtime(path) > events.orders()["started"]:
        return None
    return path


def _is_for(ordered_program: str, ordered_flag: str, flag: str) -> bool:
    """Return whether an order is for this option. A fork's is for the first option of the first program that trains."""
    if ordered_program != program.ANY:
        return (ordered_program, ordered_flag) == (program.name(), flag)
    if ordered_flag not in (flag, program.ANY) or not program.is_first_to_train():
        return False
    return _first_flags.setdefault(ordered_flag, flag) == flag


def report_filled(flag: str, value: str | bool) -> None:
    """Say once, in the log and to the supervisor, what was added to the script's arguments."""
    words = [flag] if value is True else [flag, str(value)]
    if events.rank() == 0 and "filled" not in _reported:
        _reported.add("filled")
        events.log(f"adding {' '.join(words)} to the script's arguments")
        events.write("filled", words=words)
