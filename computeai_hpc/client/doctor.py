"""Report what was found about this site, and where each setting comes from."""

import os
from pathlib import Path

import msgspec

from computeai_hpc import __version__
from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.site.settings import Settings, bundled_profiles
from computeai_hpc.cluster.site.site import NO_SCRATCH, Site
from computeai_hpc.jobs.planning import plan
from computeai_hpc.spec.job import JobSpec, given_fields, overlay
from computeai_hpc.spec.toml import TomlFile

# Rank 0 listens at MASTER_PORT, and every other rank must reach it.
_TEST_SCRIPT = """\
import os, socket, time
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
open(os.path.join(os.environ["JOB_OUTPUT_DIR"], str(rank)), "w").close()
if rank == 0:
    server = socket.create_server(("", address[1]))
    server.settimeout(60)
    peers = [server.accept()[0].recv(99).decode() for _ in range(size - 1)]
    print("ranks met at %s:%d on" % address, ", ".join([socket.gethostname()] + peers))
for attempt in range(300 if rank else 0):
    try:
        socket.create_connection(address, 10).sendall(socket.gethostname().encode())
        break
    except ConnectionRefusedError:
        time.sleep(0.2)
"""


class Setting(msgspec.Struct, frozen=True):
    value: object
    source: str


class Examination(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    scheduler: str
    queries: Setting | None  # This says what answers queries about jobs, and why.
    workspace: Setting
    durable: str
    cluster: ClusterFacts | None
    settings: dict[str, Setting]
    defaults: dict[str, Setting]
    files: list[str]
    policy: list[str]
    warnings: list[str]


def _list_profile_warnings(settings: Settings, cluster: ClusterFacts) -> list[str]:
    profile = settings.profile
    warnings = [f"Ignored: {line}." for line in settings.ignored]
    if profile.untried:
        warnings.append(f"The {profile.site} profile was written from the site's public docs, and is untried there.")
    if profile.site == "generic":
        for name, path in bundled_profiles().items():
            if cluster.name in TomlFile(path).table.get("cluster_names", []):
                warnings.append(f"There is a profile for this cluster. Try: export COMPUTEAI_SITE={name}")
    return warnings


def _list_site_warnings(site: Site, cluster: ClusterFacts) -> list[str]:
    warnings = []
    if site.lacks_scratch:
        warnings.append(NO_SCRATCH)
    if site.scheduler.has_queue and not (cluster.nodes and cluster.partitions):
        warnings.append("This site keeps its nodes or partitions private, so only Slurm checks what you ask for.")
    root = site.workspace.root
    existing = next(path for path in (root, *root.parents) if path.exists())
    if not os.access(existing, os.W_OK):
        warnings.append(f"You cannot write to {existing}. Try: export COMPUTEAI_WORKSPACE=/a/folder/of/yours")
    return warnings


def examine(site: Site, folder: Path) -> Examination:
    """Ask the cluster afresh, and return the settings that a job from this folder would get."""
    cluster = site.cluster(max_age=0)
    site.remember_facts()
    settings = plan.read_settings(site, folder, site.environ)
    workspace = site.workspace
    warnings = _list_profile_warnings(settings, cluster) + _list_site_warnings(site, cluster)

    def add_sources(values: dict[str, object]) -> dict[str, Setting]:
        return {key: Setting(value, settings.sources.get(key, "built-in")) for key, value in values.items()}

    defaults = given_fields(settings.defaults)
    if "env" in defaults:  # The values may be secrets.
        defaults["env"] = sorted(defaults["env"])
    return Examination(
        version=__version__,
        scheduler=site.scheduler.name,
        queries=Setting(*site.queries.examine(site.environ)) if site.scheduler.has_queue else None,
        workspace=Setting(str(workspace.root), site.workspace_source),
        durable=str(workspace.durable),
        cluster=cluster if site.scheduler.has_queue else None,
        settings=add_sources(msgspec.to_builtins(settings.profile)),
        defaults=add_sources(defaults),
        files=list(map(str, settings.files)),
        policy=settings.policy.describe(),
        warnings=warnings,
    )


def make_test_job(changes: JobSpec) -> JobSpec:
    """Return a tiny job whose ranks write to the workspace and meet at MASTER_PORT."""
    has_size = changes.nodes or changes.gpus or changes.gpus_per_node or changes.gres
    usual = JobSpec(command=["python", "-c", _TEST_SCRIPT], time="2m", requeue=False, ntasks=None if has_size else 2)
    return overlay(usual, changes)
