"""The private files of providers and routes. A router sees a change within a second."""

import re
from pathlib import Path

from computeai_hpc.errors import InputError, nearest
from computeai_hpc.gateway.language import routing
from computeai_hpc.gateway.records import Record
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import slug

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")


def path_of(site: Site, kind: type[Record], name: str) -> Path:
    if not _NAME.fullmatch(name):
        detail = "A name has up to 48 letters, digits and . _ -, and starts with a letter or digit."
        raise InputError(f"{name!r} cannot be a {kind.__name__.lower()}'s name", detail, slug(name))
    (folder := routing.folder_of(site.settle(), kind)).mkdir(mode=0o700, exist_ok=True)
    return folder / f"{name}.json"


def named(site: Site, kind: type[routing.R], name: str) -> routing.R:
    if name not in (every := routing.read_all(site.workspace, kind)):
        noun = kind.__name__.lower()
        raise InputError(f'there is no {noun} "{name}"', fix=nearest(name, every) or f"computeai {noun}s")
    return every[name]
