"""Find what has changed in the user's project behind the links of a frozen copy."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from computeai_hpc.common import log
from computeai_hpc.errors import printable
from computeai_hpc.spec.plan import Code

# Each look is a call to the file server. A task makes at most so many, and the tasks of a large sweep share theirs.
_MOST_LOOKS = 10_000
_MOST_LOOKS_OF_A_SWEEP = 1_000_000


def changed_since(code: Code, began: float, tasks: int) -> list[str]:
    """Return the linked paths that are newer than a time. Of a large folder, only the upper part is looked at."""
    project = Path(code.project)
    changed = []
    for environment in code.environments:
        with log.on_error(f"The environment {environment} could not be checked for changes.", OSError):
            for packages in (project / environment).glob("lib/python*/site-packages"):
                if _has_new_package(packages, began):
                    changed.append(environment)
    looks = min(_MOST_LOOKS, _MOST_LOOKS_OF_A_SWEEP // tasks)
    linked_folders = sum(path.endswith("/") for path in code.linked)
    looks_per_link = looks // max(1, linked_folders) + 1
    for link in code.guarded[:looks]:
        for path in _find_newer(f"{project}/{link}", began, looks_per_link):
            changed.append(os.path.relpath(path, project))
    return list(map(printable, changed))


def _has_new_package(packages: Path, began: float) -> bool:
    if packages.stat().st_mtime < began:
        return False
    # The folder is also newer when Python has only made a __pycache__ there.
    return any(path.stat().st_mtime >= began for path in packages.glob("*.dist-info"))


def _find_newer(top: str, began: float, most_looks: int) -> Iterator[str]:
    """Yield the paths at and under `top` that are newer than a time, looking at the upper levels first."""
    pending = deque([top])
    for _ in range(most_looks):
        if not pending:
            return
        path = pending.popleft()
        # The user may have deleted a path, and a linked folder may hold files of other users.
        expected = suppress(FileNotFoundError, PermissionError)
        with log.on_error(f"{path} could not be checked for changes.", OSError), expected:
            is_newer = os.lstat(path).st_mtime >= began
            if os.path.isdir(path) and not os.path.islink(path):
                room = max(0, most_looks - len(pending))
                with os.scandir(path) as listing:
                    pending.extend(entry.path for entry in islice(listing, room))
            if is_newer and "__pycache__" not in path:
                yield path
