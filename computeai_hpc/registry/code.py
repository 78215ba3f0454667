"""Modules and packages that every job can import."""

import sys
from pathlib import Path

from computeai_hpc.common.progress import Watcher
from computeai_hpc.common.rpc import remote
from computeai_hpc.common.units import format_size, parse_size
from computeai_hpc.errors import InputError, printable
from computeai_hpc.registry.collection import Collection, VersionInfo
from computeai_hpc.registry.sources import fetch
from computeai_hpc.spec.job import slug
from computeai_hpc.storage.versions import folders
from computeai_hpc.storage.versions.records import Version

_OURS = ("computeai", "sitecustomize")


def is_not_code(name: str) -> bool:
    return (
        name.startswith(".") or name.endswith((".pyc", ".egg-info")) or name == "__pycache__" or folders.is_litter(name)
    )


def _check_importable(path: Path, name: str) -> None:
    if not name.isidentifier():
        raise InputError(
            f'Python could not import "{name}"',
            fix=f"--name {slug(name).replace('-', '_').lstrip('0123456789_') or 'shared'}",
        )
    if name in sys.stdlib_module_names or name in _OURS:
        raise InputError(f'"{name}" would hide the module of that name from every job', fix=f"--name my_{name}")
    if not (path / "__init__.py").exists() and any((path / mark).exists() for mark in ("pyproject.toml", "setup.py")):
        inside = sorted(
            [*path.glob("*/__init__.py"), *path.glob("src/*/__init__.py")], key=lambda p: "test" in p.parent.name
        )
        fix = f"computeai code add {inside[0].parent if inside else path / 'PACKAGE'}"
        raise InputError(f"{path} is a project, not the package that is imported", fix=fix)


class SharedCode(Collection):
    KIND = "code"

    def _find(self, reference: str) -> Version:
        name, at, which = reference.partition("@")
        return super()._find(name.removesuffix(".py").rstrip("/") + at + which)

    @remote(once=True, uploads={"source": "new_code"})
    def add(
        self,
        source: str,
        name: str | None = None,
        description: str = "",
        project: str | None = None,
        watcher: Watcher | None = None,
    ) -> VersionInfo:
        path = fetch.existing(source)
        is_module = path.suffix == ".py" and not path.is_dir()
        name = (path.name if name is None else name).removesuffix(".py" * is_module)
        if is_module or path.is_dir():  # anything else is a file for scripts to open
            _check_importable(path, name)
        main = name + ".py" * is_module
        (shelf := self._shelves.of(project)).check_name(name)
        shelf.check_free(main)
        if (latest := shelf.latest(name)) and latest.main != main:
            raise InputError(
                f"{name} is {latest.main} so far, not {main}", fix=f"computeai code rm {name}, or another --name"
            )
        found, limit = fetch.walk(self._site, path, main, is_not_code), self._site.profile.snapshot_max_size
        if (size := sum(item.status.st_size for item in found)) > parse_size(limit, "snapshot_max_size"):
            detail = f"It is {format_size(size)}, and snapshot_max_size is {limit}."
            raise InputError(f"{path} is too large for code", detail, "computeai data add, for the data in it")
        with self._draft(shelf, name, source, watcher) as draft:
            folders.copy(draft, found, source)
            return self._item(draft.commit(source=printable(source), main=main, description=printable(description)))
