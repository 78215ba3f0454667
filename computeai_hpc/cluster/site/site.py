"""The place where we are: its settings, its cluster, and the user's workspace on it."""

import copy
import hashlib
import os
import pwd
import shutil
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from computeai_hpc import __version__
from computeai_hpc.cluster.schedulers.base import Scheduler
from computeai_hpc.cluster.schedulers.factory import make_scheduler
from computeai_hpc.cluster.schedulers.slurm import commands
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts, NodeKind, discover
from computeai_hpc.cluster.site.settings import Settings, expand, home
from computeai_hpc.common import files, log
from computeai_hpc.errors import ComputeAIError, InputError, UnreachableError
from computeai_hpc.storage.workspace.layout import Workspace

if TYPE_CHECKING:
    from computeai_hpc.cluster.schedulers.slurm.queries import Queries

FACTS_LIFETIME = 86400  # In seconds.
# In a job on another cluster, this variable names the login node's cluster, whose workspace the job uses.
_LOGIN_CLUSTER = "COMPUTEAI_LOGIN_CLUSTER"
NO_SCRATCH = "No scratch folder was found, so jobs write to your home. Set `scratch` in your settings."
_SCRATCH_GUESSES = (
    "$SCRATCH", "$PSCRATCH", "$SCRATCHDIR", "$SCRATCH_DIR", "/scratch/$USER", "/scratch/users/$USER",
    "/lustre/scratch/$USER", "/gpfs/scratch/$USER", "~/scratch",
)  # fmt: skip


class _CachedFacts(msgspec.Struct, frozen=True):
    """The facts of a cluster, with the version of computeai that discovered them, and when."""

    version: str
    time: float
    cluster: ClusterFacts


class _WorkspacePointer(msgspec.Struct, frozen=True):
    """Where the workspace was made, so that a shell without $SCRATCH finds the same one."""

    format: int
    root: str
    source: str


class _ScratchChoice(NamedTuple):
    root: Path
    source: str  # The setting or guess that it comes from, in words.


class Site:
    """The settings, one cluster and the workspace.

    Nothing is written until `create_workspace` is called, so that a dry run changes nothing.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._login_cluster = environ.get(_LOGIN_CLUSTER)
        self.cluster_name = _read_cluster_name(environ)
        self.environ = commands.on_cluster(environ, self.cluster_name)
        self._sites = {self.cluster_name: self}
        self.settings = Settings(environ)
        self.profile = self.settings.profile
        self.user = pwd.getpwuid(os.getuid()).pw_name
        self._variables = {"USER": self.user, **environ, "HOME": str(home(environ))}
        self._workspace_override = expand("$COMPUTEAI_WORKSPACE", environ)
        self._facts: _CachedFacts | None = None
        self.facts_are_fresh = False  # This process has asked Slurm for the facts, and need not ask again.
        self.query_interval = self.profile.query_interval
        self.is_watching = False  # A screen that refreshes by itself may never query out of turn.

    def on(self, cluster_name: str | None) -> "Site":
        """Return the site whose Slurm commands go to this cluster, or with None to the login node's own.

        All of them share one workspace.
        """
        if cluster_name not in self._sites:
            other = copy.copy(self)
            other.cluster_name = cluster_name
            other.environ = commands.on_cluster(self.environ, cluster_name or self._login_cluster)
            other._facts = None
            other.facts_are_fresh = False
            self._sites[cluster_name] = other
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
        """Return the scheduler that new jobs go to."""
        if self.profile.scheduler != "auto":
            return make_scheduler(self.profile.scheduler)
        has_sbatch = shutil.which("sbatch", path=self.environ.get("PATH"))
        return make_scheduler("slurm" if has_sbatch else "local")

    def cluster(self, max_age: float = float("inf")) -> ClusterFacts:
        """Return the cluster's facts, from a cache that is at most `max_age` seconds old.

        A process discovers them at most once. While Slurm is out of reach older facts are used, unless `max_age` is 0.
        """
        if not self.scheduler.has_compute_nodes:
            return ClusterFacts(name="local")
        if self._facts is None:
            self._facts = files.read_if_whole(self._facts_file, _CachedFacts)
        if self._facts is None:
            return self._discover()
        is_current = self._facts.version == __version__ and abs(time.time() - self._facts.time) < max_age
        if is_current or self.facts_are_fresh:
            return self._facts.cluster
        try:
            return self._discover()
        except UnreachableError as error:
            if max_age == 0:
                raise
            log.warning("older facts about the cluster are used: %s", error.title)
            return self._facts.cluster

    def _discover(self) -> ClusterFacts:
        started = time.time()
        cluster = discover(self.environ, self._query_node_kinds)
        if cluster.enforces_limits:
            from computeai_hpc.cluster.schedulers.slurm import limits

            # Jobs can be submitted while accounting is down.
            with log.on_error("cannot read the limits of each QOS", ComputeAIError):
                cluster = limits.with_qos(cluster, self.user, self.environ)
        self._facts = _CachedFacts(__version__, started, cluster)
        self.facts_are_fresh = True
        return cluster

    @property
    def _facts_file(self) -> Path:
        # Clusters share homes, and a cluster's name is among the facts, so the facts are filed by login host.
        where = f"{os.uname().nodename} {self.environ.get('SLURM_CONF')} {self.cluster_name}"
        name = f"cluster-{hashlib.sha256(os.fsencode(where)).hexdigest()[:12]}.json"
        if self._workspace_override:
            return self._workspace_override / "cache" / name
        return Path(self.environ.get("XDG_CACHE_HOME") or home(self.environ) / ".cache") / "computeai" / name

    def remember_facts(self) -> None:
        """Cache the facts that this process has discovered, of every cluster."""
        for site in self._sites.values():
            if site.facts_are_fresh:
                # A full or read-only home costs only speed.
                with log.on_error("cannot cache the facts about the cluster", OSError):
                    site._facts_file.parent.mkdir(mode=0o700, exist_ok=True, parents=not self._workspace_override)
                    files.replace(site._facts_file, site._facts)

    @property
    def queries(self) -> "Queries":
        """Return what answers questions about the user's jobs and the nodes."""
        return self._make_queries(lambda: self.cluster().version)

    def _query_node_kinds(self, slurm_version: str) -> list[NodeKind]:
        return self._make_queries(lambda: slurm_version).node_kinds(self.environ)

    def _make_queries(self, slurm_version: Callable[[], str]) -> "Queries":
        # It is imported here because most submits make no query.
        from computeai_hpc.cluster.schedulers.slurm.queries import Queries

        # pyslurm reaches only the machine's own cluster, which inside a job may not be the login node's.
        is_own_cluster = self.cluster_name is None and not self._login_cluster
        return Queries(slurm_version, self.profile.pyslurm, is_own_cluster)

    def cached(self, name: str) -> Path:
        """Return the file in which all of the user's commands share one of this cluster's answers."""
        if self.cluster_name:
            return self.workspace.cache / f"{name}@{self.cluster_name}.json"
        return self.workspace.cache / f"{name}.json"

    @cached_property
    def workspace(self) -> Workspace:
        """Return the user's workspace, which may not exist yet."""
        root = Path(os.path.realpath(self._scratch.root))
        durable = Path(os.path.realpath(self._durable))
        if not str(root).isprintable() or set(f"{root}{durable}") & set("\\:"):
            raise InputError(
                f"the workspace {str(root)!r} has a path that Slurm or PYTHONPATH cannot hold",
                "The path has a backslash, a colon or a control character.",
                "export COMPUTEAI_WORKSPACE=/a/plainer/path",
            )
        workspace = Workspace(root, durable)
        workspace.check_format()
        return workspace

    @property
    def workspace_source(self) -> str:
        """Return the setting or guess that has placed the workspace, in words."""
        return self._scratch.source

    @property
    def lacks_scratch(self) -> bool:
        """Return whether jobs on a cluster write to the home, because no scratch folder was named or found."""
        if self._is_scratch_named or not self.scheduler.has_compute_nodes:
            return False
        return self.workspace.root == self.workspace.durable

    def create_workspace(self) -> Workspace:
        """Make the workspace, and remember what was discovered."""
        self.workspace.prepare()
        if not self._is_scratch_named and not self._pointer_file.exists():
            files.replace(self._pointer_file, _WorkspacePointer(1, str(self.workspace.root), self.workspace_source))
        self.remember_facts()
        return self.workspace

    @property
    def _is_scratch_named(self) -> bool:
        return bool(self._workspace_override or self.profile.scratch)

    @property
    def _pointer_file(self) -> Path:
        return self._durable / "workspace.json"

    @cached_property
    def _durable(self) -> Path:
        return self._workspace_override or self._resolve_setting("durable", self.profile.durable)

    @cached_property
    def _scratch(self) -> _ScratchChoice:
        if self._workspace_override:
            return _ScratchChoice(self._workspace_override, "$COMPUTEAI_WORKSPACE")
        if self.profile.scratch:
            root = self._resolve_setting("scratch", self.profile.scratch)
            return _ScratchChoice(root, self.settings.sources["scratch"])
        pointer = files.read(self._pointer_file, _WorkspacePointer)
        if pointer:
            return _ScratchChoice(Path(pointer.root), pointer.source)
        return self._guess_scratch() or _ScratchChoice(self._durable, "no scratch was found")

    def _guess_scratch(self) -> _ScratchChoice | None:
        if not self.scheduler.has_compute_nodes:
            return None
        for guess in _SCRATCH_GUESSES:
            path = expand(guess, self._variables)
            if path and path.is_absolute() and path.is_dir() and os.access(path, os.W_OK):
                is_shared = path.stat().st_uid != os.getuid()
                name = f"computeai-{self._variables['USER']}" if is_shared else "computeai"
                return _ScratchChoice(path / name / self.on(None).cluster().name, f"found at {guess}")
        return None

    def _resolve_setting(self, key: str, text: str) -> Path:
        """Return our folder for this cluster, inside the folder that a setting names."""
        path = expand(text, self._variables)
        if path is None or not path.is_absolute():
            raise InputError(
                f'the {key} folder "{text}" is not a full path, or uses a variable that is not set',
                f"The setting comes from {self.settings.sources.get(key, 'the built-in settings')}.",
                "set that variable, or export COMPUTEAI_WORKSPACE=/a/folder/of/yours",
            )
        return path / "computeai" / self.on(None).cluster().name


def _read_cluster_name(environ: Mapping[str, str]) -> str | None:
    """Return the one cluster that the variables name, or None for the login node's own."""
    name = (environ.get("SBATCH_CLUSTERS") or environ.get("SLURM_CLUSTERS", "")).strip().lower()
    if not name and environ.get(_LOGIN_CLUSTER):
        name = environ.get("SLURM_CLUSTER_NAME", "")
    # A job may go to any of several clusters, while other commands look at one.
    if not name or name == "all" or "," in name:
        return None
    return name
