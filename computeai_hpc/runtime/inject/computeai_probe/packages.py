"""Record the packages that this Python finds, so that a change between two attempts can be reported."""

from __future__ import annotations

import os
import sys

from . import events

# These run in a Python of their own, on the way to the script.
_TOOLS = ("conda", "mamba", "poetry", "pip", "pip3")


def record() -> None:
    """Write down the installed packages, once for each Python of an attempt."""
    program = os.path.basename((getattr(sys, "argv", None) or [""])[0])
    if events.rank() or program in _TOOLS:
        return
    folder = os.path.join(os.path.dirname(events.FOLDER), "packages")
    path = os.path.join(folder, sys.prefix.replace("/", "_")[-200:])
    if os.path.exists(path):
        return
    try:
        names = _list_installed()
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{os.getpid()}")
        with open(draft, "wb") as file:
            file.write(os.fsencode("\n".join(names)))
        os.replace(draft, path)
    except OSError:
        pass  # Training goes on when the disk is full.


def _list_installed() -> list[str]:
    places = [place for place in sys.path if place.endswith("-packages") and os.path.isdir(place)]
    return [name for place in places for name in os.listdir(place) if name.endswith((".dist-info", ".egg-info"))]
