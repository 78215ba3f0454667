"""Install a tool's Python packages, with a PyTorch that suits the GPUs.

uv does the work, since it hard-links each file from one cache. Tools therefore share the packages that they have
in common.
"""

import csv
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.cluster.site.profile import Tool
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import files
from computeai_hpc.common.units import parse_size
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.registry.sources import room
from computeai_hpc.registry.tools import environments, pip_settings
from computeai_hpc.registry.tools.running import SetUpError, make_venv, step
from computeai_hpc.storage.versions import purge

UV = "uv>=0.14,<0.15"
# vLLM needs this release, so the others can share it. It is also the last one with a build for CUDA 12.
_TORCH = "torch<=2.14.0"
_ON_PYPI = "cu130"  # PyPI's wheels of that release are of this build.
_TORCH_SIZES = {"cpu": "1G", "cu": "6G", "xpu": "8G", "rocm": "16G"}
_TORCH_FILES = 20_000


class _TorchSource(NamedTuple):
    """One way to get a build of PyTorch."""

    accepted: tuple[str, ...]  # These are the builds that will do, if the index turns out to have one of them.
    variables: dict[str, str]


class PipInstaller:
    """Makes one tool's Python environment in a new folder."""

    def __init__(self, site: Site, name: str, tool: Tool, folder: Path) -> None:
        self._site = site
        self._name = name
        self._tool = tool
        self._folder = folder
        self._python = folder / "bin/python"
        self._cache = environments.home(site.workspace) / "packages"
        self._constraints = folder / "constraints.txt"
        self._pinned = folder / "requirements.txt"

    def install(self, builds: list[str]) -> str:
        """Make the environment with the first of `builds` that can be had, and return that build."""
        room.check(self._folder.parent, self._name, 0, 0)
        make_venv(os.path.realpath(sys.executable), self._folder, self._site.environ)
        # A tool that is built for one CUDA pins its own PyTorch.
        self._constraints.write_text("" if self._tool.cuda else _TORCH)
        # The profile's own options for pip may mean nothing to uv.
        if any(word.startswith("-") for word in self._tool.requirements):
            return self._install_by_pip()
        try:
            self._run_pip("--only-binary=:all:", UV)
        except SetUpError as error:
            # A site's own collection of wheels may lack uv.
            if "cpu" in builds or _ON_PYPI in builds:
                return self._install_by_pip("--constraint", self._constraints)
            raise SetUpError(f"It takes uv to choose PyTorch's {builds[0]} build.\n{error}") from None
        return self._install_by_uv(builds)

    def _run_pip(self, *words: str | Path) -> None:
        step([self._python, "-m", "pip", "install", "--no-cache-dir", *words], self._site.environ)

    def _install_by_pip(self, *options: str | Path) -> str:
        """Install with pip, which shares nothing between tools, and return whichever build its indexes had."""
        room.check(self._folder.parent, self._name, parse_size(self._tool.size, "size"), self._tool.files)
        self._run_pip(*options, *self._tool.requirements)
        return environments.build_found_in(self._folder, self._tool)

    def _install_by_uv(self, builds: list[str]) -> str:
        self._settings = pip_settings.for_uv(self._python, self._site.environ)
        self._drop_what_is_purged()
        source, build = self._resolve(builds)
        self._check_room(build)
        words = ["install", "--link-mode=hardlink", f"--requirements={self._pinned}"]
        try:
            self._run_uv(source, *words)
        except SetUpError as error:
            # A purge may also have taken the link by which a damaged package is found in the cache's lists.
            if str(self._cache) not in str(error):
                raise
            files.delete_tree(self._cache)
            self._run_uv(source, *words)
        (self._folder / "bin/uv").unlink()
        return build

    def _run_uv(self, source: _TorchSource, *words: str | Path) -> str:
        common = ["--quiet", "--color=never", f"--python={self._python}", f"--cache-dir={self._cache}"]
        if self._settings.no_index and "UV_DEFAULT_INDEX" not in source.variables:
            common.append("--no-index")
        variables = self._settings.variables | source.variables
        # In this folder, uv finds no settings of the user's project.
        return step([self._folder / "bin/uv", "pip", *words, *common], variables, self._folder)

    def _list_sources(self, builds: list[str]) -> Iterator[_TorchSource]:
        """Yield the ways to get one of the builds, the best first."""
        if self._tool.cuda:
            yield _TorchSource(tuple(builds), {})
            return
        for build in builds:
            if index := self._site.profile.torch_index:
                yield _TorchSource((build,), self._prefer_index(index.replace("{build}", build)))
                continue
            yield _TorchSource((build,), {})
            if not self._settings.no_index:
                # For macOS, PyTorch's own index leaves the build out of the version, as PyPI does.
                accepted = (build, _ON_PYPI) if build == "cpu" else (build,)
                yield _TorchSource(accepted, {"UV_TORCH_BACKEND": build})
        if "cpu" in builds:
            # PyPI's build is larger than it need be, and it runs.
            yield _TorchSource((_ON_PYPI,), {})

    def _prefer_index(self, index: str) -> dict[str, str]:
        """Return uv's variables for taking all that an index has from there, so that torchvision matches torch."""
        if self._settings.no_index:
            return {"UV_DEFAULT_INDEX": index, "UV_INDEX": ""}
        others = self._settings.variables.get("UV_INDEX", "")
        return {"UV_INDEX": f"{index} {others}".strip(), "UV_INDEX_STRATEGY": "unsafe-first-match"}

    def _resolve(self, builds: list[str]) -> tuple[_TorchSource, str]:
        """Pin every package before any is downloaded, so that a wrong build is never installed."""
        wanted = self._folder / "requirements.in"
        wanted.write_text("\n".join(self._tool.requirements))
        # The option would hide the variable, which has the site's own constraints.
        constraints = f"{self._constraints.as_uri()} {self._settings.variables.get('UV_CONSTRAINT', '')}".strip()
        self._settings.variables["UV_CONSTRAINT"] = constraints
        problem = ""
        has_torch = False
        for source in self._list_sources(builds):
            try:
                pinned = self._run_uv(source, "compile", "--no-header", "--no-annotate", wanted)
            except SetUpError as error:
                problem = str(error)
                continue
            build = _read_pinned_build(pinned)
            if build == environments.ANY_BUILD or build in source.accepted:
                self._pinned.write_text(pinned)
                return source, build
            has_torch = True
        if not has_torch:
            raise SetUpError(problem)
        raise ComputeAIError(
            f"{self._name} needs PyTorch's {builds[0]} build, which was not found",
            f"The indexes that pip uses here have another build, which does not suit the GPUs.\n{problem}".strip(),
            'torch_index = "AN INDEX WITH THAT BUILD", or another torch_build, in ~/.config/computeai/config.toml',
        )

    def _check_room(self, build: str) -> None:
        size = parse_size(self._tool.size, "size")
        count = self._tool.files
        is_shared = any(self._folder.parent.glob(f"*-{build}")) and any(self._cache.glob("archive-*/*/torch"))
        if build != environments.ANY_BUILD and not is_shared:
            size += next(parse_size(text, "size") for kind, text in _TORCH_SIZES.items() if build.startswith(kind))
            count += _TORCH_FILES
        room.check(self._folder.parent, self._name, size, count)

    def _drop_what_is_purged(self) -> None:
        """Delete from uv's cache each package that has lost files, or is about to. uv would trust those."""
        fresh_for = purge.fresh_for(self._site.profile.purge_days)
        cache_tag = self._cache / "CACHEDIR.TAG"
        if fresh_for and cache_tag.exists() and time.time() - cache_tag.stat().st_mtime > fresh_for:
            files.delete_tree(self._cache)
        # The whole packages stay, so that this tool still shares them with the others.
        for package in self._cache.glob("archive-*/*"):
            if not _is_whole(package):
                files.delete_tree(package)
        for link in list(self._cache.glob("wheels-*/**/*")):
            if link.is_symlink() and not link.exists():
                files.delete_tree(link.parent)


def _read_pinned_build(pinned: str) -> str:
    found = re.search(r"^torch==[^+\s]+(?:\+(cpu|xpu|cu\d+|rocm[\d.]+))?", pinned, re.MULTILINE)
    if found is None:
        return environments.ANY_BUILD
    return found[1] or _ON_PYPI


def _is_whole(package: Path) -> bool:
    """Return whether an unpacked wheel has all the files that it lists."""
    record = next(package.glob("*.dist-info/RECORD"), None)
    if record is None:
        return False
    rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
    return all(os.path.lexists(package / row[0]) for row in rows if row)
