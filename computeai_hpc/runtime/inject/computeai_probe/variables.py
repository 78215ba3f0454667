"""See whether the script asks for the resume variables, which tells early that it resumes by itself."""

from __future__ import annotations

import os

from . import events

_NAMES = ("COMPUTEAI_RESUME_CHECKPOINT", "COMPUTEAI_RESUME_EPOCH", "resume_epoch")


def watch() -> None:
    """Report the first time that the script asks for each resume variable that is unset."""
    # Only variables that are unset are watched, because a copy of the environment reads all that are set.
    unasked = {name for name in _NAMES if name not in os.environ}
    environ = type(os.environ)
    look_up = environ.__getitem__

    def get_item(self: os._Environ[str], name: str) -> str:
        if isinstance(name, str) and name in unasked:
            unasked.discard(name)
            if name not in self and events.rank() == 0:
                events.write("variable", name=name)
        return look_up(self, name)

    environ.__getitem__ = get_item  # type: ignore[method-assign]
