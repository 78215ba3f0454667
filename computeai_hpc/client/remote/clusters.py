"""Remember the clusters that this machine knows, and choose the one that a command acts on."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from computeai_hpc.cluster.site.settings import user_file
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, nearest

FORMAT = 1
HERE = "here"  # This name stands for this machine itself.
VARIABLE = "COMPUTEAI_CLUSTER"
_HOST = re.compile(
    r"""
    (?P<user>(?:\w[\w.@+-]*@)?)
    (?: (?P<name>\w[\w.-]*) | \[(?P<ipv6>[\w:.%]+)\] )
    (?: :(?P<port>[1-9]\d{0,4}) )?
    """,
    re.VERBOSE,
)


class RemotePython(msgspec.Struct, frozen=True, kw_only=True):
    """The Python that runs computeai on a cluster."""

    path: str
    version: str
    machine: str
    glibc: str
    library_path: str = ""  # This is $LD_LIBRARY_PATH as the Python's module has set it.


class KnownCluster(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    host: str  # This is [USER@]HOST, or an alias from ~/.ssh/config.
    port: int | None = None
    ssh: Literal["paramiko", "system"] = "paramiko"
    python: RemotePython | None = None
    variables: dict[str, str] = {}


class _SavedClusters(msgspec.Struct, kw_only=True):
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
    """Return [USER@]HOST and the port, from what a user would type after `ssh`, perhaps with :PORT."""
    text = re.sub(r"^ssh(://|\s+)", "", typed.strip()).rstrip("/")
    found = _HOST.fullmatch(text)
    if not found or int(found["port"] or 0) > 65535:
        raise InputError(
            f'"{typed}" is not a host',
            "A host is [USER@]HOST[:PORT], or an alias from ~/.ssh/config.",
            "me@login.example.org",
        )
    port = int(found["port"]) if found["port"] else None
    return found["user"] + (found["name"] or found["ipv6"]), port


class KnownClusters:
    """The file clusters.json, beside the user's settings."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.folder = user_file(environ).parent
        self._path: Path = self.folder / "clusters.json"

    def _read(self) -> _SavedClusters:
        if not self._path.exists():
            return _SavedClusters()
        files.refuse_if_newer(self._path, FORMAT)
        saved = files.read_if_whole(self._path, _SavedClusters)
        if saved is None:
            raise ComputeAIError(f"{self._path} is damaged", fix="delete it, and add your clusters again")
        return saved

    def _write(self, saved: _SavedClusters) -> None:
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
        """Return the cluster that commands act on, or None for this machine."""
        name = self._environ.get(VARIABLE)
        if not name:
            # A job's own commands are about the cluster that it runs on.
            name = HERE if "COMPUTEAI_ATTEMPT" in self._environ else self.default
        return None if name == HERE else self.find(name)

    def save(self, cluster: KnownCluster) -> None:
        saved = self._read()
        saved.clusters[cluster.name] = cluster
        self._write(saved)

    def use(self, name: str) -> None:
        """Make a cluster the default."""
        saved = self._read()
        saved.default = None if name == HERE else self.find(name).name
        self._write(saved)

    def remove(self, name: str) -> KnownCluster:
        cluster = self.find(name)
        saved = self._read()
        del saved.clusters[name]
        if saved.default == name:
            saved.default = None
        self._write(saved)
        return cluster
