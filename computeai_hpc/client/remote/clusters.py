"""The clusters that this machine knows, and which one is meant."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.cluster.site.settings import user_file
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, nearest

FORMAT = 1
HERE = "here"  # this machine itself
VARIABLE = "COMPUTEAI_CLUSTER"


class RemotePython(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    version: str
    machine: str
    glibc: str
    library_path: str = ""  # as its module has set it


class KnownCluster(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    host: str  # [USER@]HOST, or an alias
    port: int | None = None
    ssh: Literal["paramiko", "system"] = "paramiko"
    python: RemotePython | None = None
    variables: dict[str, str] = {}


class _Saved(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    default: str | None = None
    clusters: dict[str, KnownCluster] = {}


def check_name(name: str) -> None:
    if name == HERE or not re.fullmatch(r"\w[\w .+-]{0,39}", name):
        detail = f'A name has up to 40 letters, digits, spaces and . _ + -. "{HERE}" stands for this machine.'
        raise InputError(
            f"{name!r} cannot be a cluster's name", detail, "computeai clusters add lumi me@login.example.org"
        )


def parse_host(typed: str) -> tuple[str, int | None]:
    """As after `ssh`; or with :PORT."""
    text = re.sub(r"^ssh(://|\s+)", "", typed.strip()).rstrip("/")
    found = re.fullmatch(r"((?:\w[\w.@+-]*@)?)(?:(\w[\w.-]*)|\[([\w:.%]+)\])(?::([1-9]\d{0,4}))?", text)
    if not found or int(found[4] or 0) > 65535:
        raise InputError(
            f'"{typed}" is not a host',
            "It is [USER@]HOST[:PORT], or an alias from ~/.ssh/config.",
            "me@login.example.org",
        )
    return found[1] + (found[2] or found[3]), int(found[4]) if found[4] else None


class KnownClusters:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.folder = user_file(environ).parent
        self._path: Path = self.folder / "clusters.json"

    def _read(self) -> _Saved:
        if not self._path.exists():
            return _Saved()
        files.refuse_if_newer(self._path, FORMAT)
        if (saved := files.read_if_whole(self._path, _Saved)) is None:
            raise ComputeAIError(f"{self._path} is damaged", fix="delete it, and add your clusters again")
        return saved

    def _write(self, saved: _Saved) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.replace(self._path, saved)

    def all(self) -> list[KnownCluster]:
        return list(self._read().clusters.values())

    @property
    def default(self) -> str:
        return self._read().default or HERE

    def find(self, name: str) -> KnownCluster:
        known = self._read().clusters
        if name not in known:
            raise InputError(
                f'there is no cluster "{name}"', fix=nearest(name, known) or "computeai clusters add NAME HOST"
            )
        return known[name]

    def chosen(self) -> KnownCluster | None:
        """A job's own commands are about the cluster that it runs on."""
        name = self._environ.get(VARIABLE) or (HERE if "COMPUTEAI_ATTEMPT" in self._environ else self.default)
        return None if name == HERE else self.find(name)

    def save(self, cluster: KnownCluster) -> None:
        saved = self._read()
        saved.clusters[cluster.name] = cluster
        self._write(saved)

    def use(self, name: str) -> None:
        self._write(msgspec.structs.replace(self._read(), default=None if name == HERE else self.find(name).name))

    def remove(self, name: str) -> KnownCluster:
        cluster, saved = self.find(name), self._read()
        del saved.clusters[name]
        self._write(msgspec.structs.replace(saved, default=None if saved.default == name else saved.default))
        return cluster
