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

_OUR_MODULES = ("computeai", "sitecustomize")


def is_not_code(name: str) -> bool:
    """Return whether a file or folder of this name is left out of shared code."""
    if name.startswith(".") or name.endswith((".pyc", ".egg-info")):
        return True
    return name == "__pycache__" or folders.is_litter(name)


def _check_importable(path: Path, name: str) -> None:
    if not name.isidentifier():
        valid_name = slug(name).replace("-", "_").lstrip("0123456789_") or "shared"
        raise InputError(f'Python could not import "{name}"', fix=f"--name {valid_name}")
    if name in sys.stdlib_module_names or name in _OUR_MODULES:
        raise InputError(f'"{name}" would hide the module of that name from every job', fix=f"--name my_{name}")
    if not (path / "__init__.py").exists() and any((path / mark).exists() for mark in ("pyproject.toml", "setup.py")):
        fix = f"computeai code add {_guess_package(path)}"
        raise InputError(f"{path} is a project, not the package that is imported", fix=fix)


def _guess_package(project: Path) -> Path:
    """Return the package that a project most likely exists for."""
    packages = [path.parent for path in (*project.glob("*/__init__.py"), *project.glob("src/*/__init__.py"))]
    return min(packages, key=lambda package: "test" in package.name, default=project / "PACKAGE")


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
        """Add a module, a package, or any other file that scripts open, as a new version."""
        path = fetch.check_exists(source)
        is_module = path.suffix == ".py" and not path.is_dir()
        suffix = ".py" if is_module else ""
        if name is None:
            name = path.name
        name = name.removesuffix(suffix)
        if is_module or path.is_dir():
            _check_importable(path, name)
        main = name + suffix
        store = self._stores.for_project(project)
        store.check_name(name)
        store.check_free(main)
        latest = store.latest(name)
        if latest and latest.main != main:
            fix = f"computeai code rm {name}, or another --name"
            raise InputError(f"{name} is {latest.main} so far, not {main}", fix=fix)
        found = fetch.walk(self._site, path, main, is_not_code)
        self._check_size(path, sum(file.status.st_size for file in found))
        with self._start_draft(store, name, source, watcher) as draft:
            folders.copy(draft, found, source)
            version = draft.commit(source=printable(source), main=main, description=printable(description))
            return self._report(version)

    def _check_size(self, path: Path, size: int) -> None:
        limit = self._site.profile.snapshot_max_size
        if size > parse_size(limit, "snapshot_max_size"):
            detail = f"It is {format_size(size)}, and snapshot_max_size is {limit}."
            raise InputError(f"{path} is too large for code", detail, "computeai data add, for the data in it")
