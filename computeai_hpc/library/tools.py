"""Find a tool's environment or image; or set it up, once, on the login node."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.errors import ComputeAIError, InputError, printable
from computeai_hpc.sites.profile import Tool
from computeai_hpc.sites.settings import expand
from computeai_hpc.sites.site import Site
from computeai_hpc.store.progress import Meter
from computeai_hpc.workspace import files

_NOT_THE_TOOLS = ("PYTHONPATH", "PYTHONHOME", "PIP_USER")


class Place(NamedTuple):
    programs: str | None = None  # its bin folder
    image: str | None = None
    is_due: bool = False  # it has yet to be set up


@cache
def _bundled() -> dict[str, Tool]:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")), dict[str, Tool])


def known(site: Site) -> dict[str, Tool]:
    return _bundled() | site.profile.engines


def run(argv: Sequence[str | Path], environ: Mapping[str, str], cwd: str | None = None) -> tuple[int, str]:
    """Its status; and its output, or if it fails the end of what it said."""
    own = {name: value for name, value in environ.items() if name not in _NOT_THE_TOOLS}
    try:
        done = subprocess.run(
            argv, env=own, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise ComputeAIError(f"{argv[0]} is not on PATH", fix="load its module first") from None
    said = "\n".join((done.stderr or done.stdout).strip().splitlines()[-6:])
    return done.returncode, printable(said) if done.returncode else done.stdout


def _conda(site: Site) -> str | None:
    found = (shutil.which(name, path=site.environ.get("PATH")) for name in ("micromamba", "mamba", "conda"))
    return next(filter(None, found), site.environ.get("CONDA_EXE"))


def _setting(name: str) -> str:
    return f'tools = {{ "{name}" = "ENVIRONMENT OR IMAGE" }} in ~/.config/computeai/config.toml'


def find(site: Site, name: str) -> Place:
    """Nothing is set up yet."""
    tool = known(site)[name]
    if (named := site.profile.tools.get(name)) is not None:
        if "://" in named:
            return Place(image=named)
        if (path := expand(named, site.environ)) is None or not path.is_absolute() or not path.exists():
            detail = f"That is the setting in {site.settings.sources['tools']}."
            raise InputError(f'there is no {name} at "{named}"', detail, "a full path, or a docker:// reference")
        is_image = path.is_file() or (path / "etc/passwd").exists()
        return Place(image=str(path)) if is_image else Place(str(path / "bin" if (path / "bin").is_dir() else path))
    program = tool.command and not tool.command[0].startswith("python") and tool.command[0]
    if not tool.requirements and program and (found := shutil.which(program, path=site.environ.get("PATH"))):
        return Place(os.path.dirname(found))
    if name in site.profile.engines and not (tool.requirements or tool.conda):
        return Place()
    if not tool.requirements and not (tool.conda and _conda(site)):
        detail = f"With conda or micromamba on PATH, {tool.conda} would come from conda-forge." if tool.conda else ""
        raise InputError(f"{name} is not installed here", detail, _setting(name))
    key = hashlib.sha256(repr((tool.requirements, tool.conda)).encode()).hexdigest()[:8]
    link = site.workspace.durable / "tools" / f"{name}-{key}"
    return Place(str(link / "bin"), is_due=not link.exists())


def prepare(site: Site, name: str, meter: Meter) -> Place:
    if not (place := find(site, name)).is_due:
        return place
    site.settle()
    tool, link = known(site)[name], Path(place.programs or "").parent
    meter.announce(f"setting up {name}, once; that takes minutes, and gigabytes in {link.parent}")
    # An environment cannot be moved, so it is made under a name of its own, and linked to once it is whole.
    folder = link.with_name(f"{link.name}.{os.urandom(4).hex()}")
    folder.parent.mkdir(exist_ok=True)
    steps: list[list[str | Path]] = [
        [os.path.realpath(sys.executable), "-m", "venv", folder],
        [folder / "bin/python", "-m", "pip", "install", "--no-cache-dir", *tool.requirements],
    ]
    if not tool.requirements:
        steps = [
            [_conda(site) or "", "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", tool.conda]
        ]
    try:
        for status, said in (run(step, site.environ) for step in steps):
            if status:
                raise ComputeAIError(f"{name} could not be set up", said, f"again; or {_setting(name)}")
        with suppress(FileExistsError):  # another command was quicker
            link.symlink_to(folder.name)
    finally:
        if not link.is_symlink() or link.readlink().name != folder.name:
            files.delete_tree(folder)
    return place._replace(is_due=False)
