"""The place where we are: its settings, its cluster, and the user's workspace on it."""

import copy
import hashlib
import os
import pwd
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.cluster.schedulers.base import Scheduler
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, discover
from computeai_hpc.cluster.schedulers.slurm.queries import Queries
from computeai_hpc.cluster.site.settings import Settings, expand, home
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.storage.workspace.layout import Workspace

FACTS_LIFETIME = 86400
_LOGIN_CLUSTER = "COMPUTEAI_LOGIN_CLUSTER"  # In a job on another cluster, this one names the workspace.
NO_SCRATCH = "No scratch folder was found, so jobs write to your home. Set `scratch` in your settings."
_SCRATCH_GUESSES = (
    "$SCRATCH", "$PSCRATCH", "$SCRATCHDIR", "$SCRATCH_DIR", "/scratch/$USER", "/scratch/users/$USER",
    "/lustre/scratch/$USER", "/gpfs/scratch/$USER", "~/scratch",
)  # fmt: skip


class _Facts(msgspec.Struct, frozen=True):
    version: str
    time: float
    cluster: ClusterFacts


class _Pointer(msgspec.Struct, frozen=True):
    """Where the workspace was made, so that a shell without $SCRATCH finds the same one."""

    format: int
    root: str
    source: str


class Site:
    """Nothing is written until `settle`, so that a dry run changes nothing."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        named = (environ.get("SBATCH_CLUSTERS") or environ.get("SLURM_CLUSTERS", "")).strip().lower()
        self._login_cluster = environ.get(_LOGIN_CLUSTER)
        if self._login_cluster:
            named = named or environ.get("SLURM_CLUSTER_NAME", "")
        # A job may go to any of several clusters, while other commands look at one.
        self.cluster_name = named if named and named != "all" and "," not in named else None
        self.environ = commands.on_cluster(environ, self.cluster_name)
        self._sites = {self.cluster_name: self}
        self.settings = Settings(environ)
        self.profile = self.settings.profile
        self.user = pwd.getpwuid(os.getuid()).pw_name
        self._variables = {"USER": self.user, **environ, "HOME": str(home(environ))}
        self._moved = expand("$COMPUTEAI_WORKSPACE", environ)
        self._facts: _Facts | None = None
        self.facts_are_fresh = False
        self.query_interval = self.profile.query_interval
        self.is_watching = False  # a screen that refreshes by itself, which may never ask out of turn

    def on(self, cluster_name: str | None) -> "Site":
        """Return the site whose Slurm commands go to this cluster, or with None to the login node's own.

        All of them share one workspace.
        """
        if cluster_name not in self._sites:
            other = self._sites[cluster_name] = copy.copy(self)
            other.cluster_name = cluster_name
            other.environ = commands.on_cluster(self.environ, cluster_name or self._login_cluster)
            other._facts = None
            other.facts_are_fresh = False
        found = self._sites[cluster_name]
        found.is_watching = self.is_watching
        found.query_interval = self.query_interval
        return found

    def variables_for_job(self) -> dict[str, str]:
        """Return what a job on this cluster needs, so that commands inside it find the same workspace."""
        if self.cluster_name is None:
            return {}
        return {_LOGIN_CLUSTER: self.on(None).cluster().name}

    @cached_property
    def scheduler(self) -> Scheduler:
        if self.profile.scheduler != "auto":
            return make_scheduler(self.profile.scheduler)
        has_sbatch = shutil.which("sbatch", path=self.environ.get("PATH"))
        return make_scheduler("slurm" if has_sbatch else "local")

    @property
    def _facts_file(self) -> Path:
        # Clusters share homes, and a cluster's name is among the facts; so they are filed by login host.
        where = f"{os.uname().nodename} {self.environ.get('SLURM_CONF')} {self.cluster_name}"
        key = hashlib.sha256(os.fsencode(where)).hexdigest()
        cache = Path(self.environ.get("XDG_CACHE_HOME") or home(self.environ) / ".cache") / "computeai"
        return (self._moved / "cache" if self._moved else cache) / f"cluster-{key[:12]}.json"

    def cluster(self, max_age: float = float("inf")) -> ClusterFacts:
        if not self.scheduler.has_compute_nodes:
            return ClusterFacts(name="local")
        facts = self._facts = self._facts or files.read_if_whole(self._facts_file, _Facts)
        outdated = facts is None or facts.version != __version__ or abs(time.time() - facts.time) >= max_age
        if facts is None or (outdated and not self.facts_are_fresh):
            try:
                facts = self._facts = _Facts(__version__, time.time(), self._discover())
                self.facts_are_fresh = True
            except UnreachableError:
                if facts is None or max_age == 0:
                    raise
        return facts.cluster

    def _discover(self) -> ClusterFacts:
        cluster = discover(self.environ, self._node_kinds)
        if cluster.enforces_limits:
            from computeai_hpc.cluster.schedulers.slurm import limits

            with suppress(ComputeAIError):  # Jobs can be submitted while accounting is down.
                return limits.with_qos(cluster, self.user, self.environ)
        return cluster

    @property
    def _may_use_pyslurm(self) -> bool:
        # It reaches only the machine's own cluster, which inside a job may not be the login node's.
        return self.profile.pyslurm and self.cluster_name is None and not self._login_cluster

    def _node_kinds(self, version: str) -> list[NodeKind]:
        return Queries(lambda: version, self._may_use_pyslurm).node_kinds(self.environ)

    @property
    def queries(self) -> Queries:
        return Queries(lambda: self.cluster().version, self._may_use_pyslurm)

    def cached(self, name: str) -> Path:
        """Return the file in which all of the user's commands share one of this cluster's answers."""
        return self.workspace.cache / (f"{name}@{self.cluster_name}.json" if self.cluster_name else f"{name}.json")

    @cached_property
    def _durable(self) -> Path:
        return self._moved or self._configured("durable", self.profile.durable)

    def _configured(self, key: str, text: str) -> Path:
        path = expand(text, self._variables)
        if path is None or not path.is_absolute():
            raise InputError(
                f'the {key} folder "{text}" is not a full path, or uses a variable that is not set',
                f"It comes from {self.settings.sources.get(key, 'the built-in settings')}.",
                "set that variable, or export COMPUTEAI_WORKSPACE=/a/folder/of/yours",
            )
        return path / "computeai" / self.on(None).cluster().name

    @cached_property
    def _scratch(self) -> tuple[Path, str]:
        if self._moved:
            return self._moved, "$COMPUTEAI_WORKSPACE"
        if self.profile.scratch:
            return self._configured("scratch", self.profile.scratch), self.settings.sources["scratch"]
        if pointer := files.read(self._durable / "workspace.json", _Pointer):
            return Path(pointer.root), pointer.source
        for guess in _SCRATCH_GUESSES if self.scheduler.has_compute_nodes else ():
            path = expand(guess, self._variables)
            if path and path.is_absolute() and path.is_dir() and os.access(path, os.W_OK):
                shared = path.stat().st_uid != os.getuid()
                name = f"computeai-{self._variables['USER']}" if shared else "computeai"
                return path / name / self.on(None).cluster().name, f"found at {guess}"
        return self._durable, "no scratch was found"

    @property
    def workspace_source(self) -> str:
        return self._scratch[1]

    @property
    def lacks_scratch(self) -> bool:
        """Say whether jobs on a cluster write to the home, because no scratch folder was named or found."""
        is_told = self._moved or self.profile.scratch
        return self.scheduler.has_compute_nodes and not is_told and self.workspace.root == self.workspace.durable

    @cached_property
    def workspace(self) -> Workspace:
        root, durable = (Path(os.path.realpath(path)) for path in (self._scratch[0], self._durable))
        if not str(root).isprintable() or set(f"{root}{durable}") & set("\\:"):
            raise InputError(
                f"the workspace {str(root)!r} has a path that Slurm or PYTHONPATH cannot hold",
                "It has a backslash, a colon or a control character.",
                "export COMPUTEAI_WORKSPACE=/a/plainer/path",
            )
        workspace = Workspace(root, durable)
        workspace.check_format()
        return workspace

    def create_workspace(self) -> Workspace:
        """Make the workspace, and remember what was discovered."""
        self.workspace.prepare()
        pointer = self._durable / "workspace.json"
        if not self._moved and not self.profile.scratch and not pointer.exists():
            files.replace(pointer, _Pointer(1, str(self.workspace.root), self.workspace_source))
        self.remember_facts()
        return self.workspace

    def remember_facts(self) -> None:
        for site in self._sites.values():
            if site.facts_are_fresh:
                with suppress(OSError):  # a full or read-only home costs only speed
                    site._facts_file.parent.mkdir(mode=0o700, exist_ok=True, parents=not self._moved)
                    files.replace(site._facts_file, site._facts)
