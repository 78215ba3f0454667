"""Run by the user's Python at start-up, inside a job. Standard library only; Python 3.8 and newer."""

import faulthandler
import os
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location

_OLDEST_PYTHON = (3, 8)
_PROJECT = os.environ.get("COMPUTEAI_PROJECT", "")
_FROZEN = os.environ.get("COMPUTEAI_FROZEN", "")


def _find_frozen(path: str) -> str:
    """Return the place of a project's path in the frozen copy. Data and environments there are links back."""
    real = os.path.realpath(path)
    inside = os.path.isabs(path) and (real + "/").startswith(_PROJECT.rstrip("/") + "/")
    if not inside or (real + "/").startswith(os.environ.get("USER_WORKSPACE", _FROZEN) + "/"):
        return path
    copy = os.path.normpath(os.path.join(_FROZEN, os.path.relpath(real, _PROJECT)))
    return copy if os.path.exists(copy) and os.path.realpath(copy) != real else path


class _FrozenFinder:
    """Redirects imports to the frozen copy. `pip install -e` may add a finder that leads to the live files."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> object:
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:  # type: ignore[arg-type]
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None  # type: ignore[arg-type]
            if spec:
                origin = spec.origin if spec.has_location else None
                copy = origin and _find_frozen(origin)
                return spec if copy == origin else spec_from_file_location(name, copy)
        return None


def _run_hidden_sitecustomize() -> None:
    """Run the environment's own sitecustomize, which this one hides."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec(
        "sitecustomize",
        [entry for entry in sys.path if not entry.endswith("/runtime/inject") and entry != here],
    )
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


def _start_the_probe() -> None:
    try:
        import computeai_probe

        computeai_probe.install()
    except Exception as error:
        print(f"computeai: the probe did not start: {error!r}", file=sys.stderr)


if _PROJECT and _FROZEN:
    sys.path[:] = [_find_frozen(entry) for entry in sys.path]
    sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, _FrozenFinder)  # type: ignore[arg-type]
# For --stall-timeout. A process that has no handler for SIGURG ignores it, so it can be sent to all.
faulthandler.register(signal.SIGURG, file=2, all_threads=True)
_run_hidden_sitecustomize()
if os.environ.get("COMPUTEAI_PROBE") and sys.version_info[:2] >= _OLDEST_PYTHON:
    _start_the_probe()
