"""Find what has changed in the user's project behind the links of a frozen copy."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from computeai_hpc.errors import printable
from computeai_hpc.spec.plan import Code

# Each look is a call to the file server. A task makes at most so many, and the tasks of a large sweep share theirs.
_MOST_LOOKS = 10_000
_MOST_OF_A_SWEEP = 1_000_000


def changed_since(code: Code, began: float, tasks: int) -> list[str]:
    """Return the linked paths that are newer than a time. Of a large folder, only the upper part is looked at."""
    project = Path(code.project)
    found = []
    for inner in code.environments:
        with suppress(OSError):
            for packages in (project / inner).glob("lib/python*/site-packages"):
                found += [inner] if _has_new_package(packages, began) else []
    looks = min(_MOST_LOOKS, _MOST_OF_A_SWEEP // tasks)
    each = looks // max(1, sum(path.endswith("/") for path in code.linked)) + 1
    for inner in code.guarded[:looks]:
        found += [os.path.relpath(path, project) for path in _newer(f"{project}/{inner}", began, each)]
    return list(map(printable, found))


def _has_new_package(packages: Path, began: float) -> bool:
    # The folder is also newer when Python has only made a __pycache__ there.
    is_newer = packages.stat().st_mtime >= began
    return is_newer and any(path.stat().st_mtime >= began for path in packages.glob("*.dist-info"))


def _newer(top: str, began: float, most: int) -> Iterator[str]:
    pending = deque([top])
    for _ in range(most):
        if not pending:
            return
        path = pending.popleft()
        with suppress(OSError):
            is_newer = os.lstat(path).st_mtime >= began
            if os.path.isdir(path) and not os.path.islink(path):
                with os.scandir(path) as listing:
                    pending.extend(entry.path for entry, _ in zip(listing, range(most - len(pending)), strict=False))
            if is_newer and "__pycache__" not in path:
                yield path
