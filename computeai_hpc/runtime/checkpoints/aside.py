"""Move a file out of the script's sight. That is always a rename, so it takes no time and no room."""

import errno
import os
from pathlib import Path
from typing import NamedTuple


class AsideFolder(NamedTuple):
    """A folder to move files to. Each keeps its path below the root that holds it."""

    folder: Path
    roots: list[Path]
    beside: str  # For a file on another file system: where the folder is, relative to the file's own.

    def place_for(self, path: str) -> Path:
        """Return where in this folder a file belongs."""
        parent = Path(path).parent
        root = next((root for root in self.roots if parent.is_relative_to(root)), parent)
        return self.folder / Path(path).relative_to(root)

    def take(self, path: str, name: str | None = None) -> str:
        """Move `path` here, as if it were at `name`, and return where it is now. Raises OSError."""
        name = name or path
        try:
            return _rename(path, self.place_for(name))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        return _rename(path, Path(name).parent / self.beside / Path(name).name)


def _rename(path: str, target: Path) -> str:
    target.parent.mkdir(parents=True, exist_ok=True)
    while os.path.lexists(target):
        target = target.with_name(f"{target.name}~")
    os.rename(path, target)
    return str(target)
