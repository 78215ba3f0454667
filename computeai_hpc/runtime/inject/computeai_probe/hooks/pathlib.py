"""pathlib: see the files that a script looks for."""

from __future__ import annotations

from .. import files

LIBRARY = files.LIBRARY


def hook_path(module: object) -> None:
    path = vars(module)["Path"]
    path.exists = files.noting_misses(path.exists)
    path.is_file = files.noting_misses(path.is_file)
    path.is_dir = files.noting_misses(path.is_dir, is_for_files=False)
