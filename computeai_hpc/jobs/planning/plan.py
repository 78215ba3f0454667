"""What planning takes and gives, and those of its steps that are also needed alone. planner.py makes a whole plan."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.site import projects
from computeai_hpc.cluster.site.settings import Settings, home
from computeai_hpc.cluster.site.site import FACTS_LIFETIME, Site
from computeai_hpc.jobs.planning import batch_file, code, program
from computeai_hpc.jobs.planning.partitions import ImpossibleError
from computeai_hpc.jobs.planning.resources import ChosenResources, resolve
from computeai_hpc.spec.arrays import Sweep
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Ancestry, Code, Container, Pin, Plan, ServiceKind
from computeai_hpc.spec.tasks import TaskSet
from computeai_hpc.storage.workspace import runtime_bundle
from computeai_hpc.storage.workspace.layout import JobFolder

if TYPE_CHECKING:
    from computeai_hpc.storage.workspace.history import TaskRecords


class Service(NamedTuple):
    """A program of ours that runs in place of a user's script. services.py makes its JobSpec."""

    words: list[str]  # These are its module, and the arguments of that module's `main`.
    folder: Path  # The job runs here, and nothing is frozen.
    kind: ServiceKind = "deployment"


class Earlier(NamedTuple):
    """What `resume` takes over from a job's earlier request."""

    code: Code | None  # None freezes the project anew.
    sweep: Sweep | None
    tasks: TaskSet  # These tasks go on.
    wait_for: list[str]  # These are conditions for sbatch's --dependency.
    shared_code: list[Pin] | None  # None takes the latest versions.
    containers: list[Container]  # The job keeps these images.
    notes: list[str]


class FileCopy(NamedTuple):
    """A file of another job that a new job gets a copy of."""

    source: Path
    target: Path  # This is relative to the new job's folder.
    stamp: tuple[int, int] | None = None  # The source must still have this size, and this time in nanoseconds.


class Repeated(NamedTuple):
    """What `rerun` takes over from the job that it repeats."""

    ancestry: Ancestry
    tasks: "list[TaskRecords]"
    notes: list[str]
    keeps_start: bool  # A fork starts from the same checkpoint again.
    unset: list[str]  # These fields of JobSpec stay unset.
    # Only --same-code has the rest. They are as in Earlier.
    code: Code | None = None
    shared_code: list[Pin] | None = None
    containers: Sequence[Container] = ()
    copies: Sequence[FileCopy] = ()


class JobRequest(NamedTuple):
    """One submit or resume that is to be planned."""

    spec: JobSpec  # These are the user's own options, without the defaults.
    folder: Path  # The user submitted from here.
    job: JobFolder
    environ: Mapping[str, str]
    number: int = 1  # Each resume of a job has the next number.
    earlier: Earlier | None = None
    service: Service | None = None
    dry_run: bool = False
    rerun: Repeated | None = None

    @property
    def kept(self) -> Earlier | Repeated | None:
        """Return what says which code and images the job keeps, if it is resumed or rerun."""
        return self.earlier or self.rerun


class Planned(NamedTuple):
    """A plan, and all else that is stored with it."""

    plan: Plan
    frozen: code.Frozen
    runtime_bundle: Path  # This is the job's copy of the package.
    supervisor: list[str]  # This command runs the job.
    script: str | None  # This is the sbatch file.
    rows: bytes = b""  # These are the rows of a sweep file, as JSON lines.
    packages: dict[str, list[str]] | None = None  # These are installed in the job's Python, where that is known.
    dependency: str = ""  # This is the sbatch file's --dependency.
    labels: Sequence[str] = ()  # If the rows only describe the tasks, these are their columns.
    copies: Sequence[FileCopy] = ()
    start_record: bytes = b""  # A fork has this.


class Sooner(msgspec.Struct, frozen=True):
    """Other options for a job, and when Slurm expects that it would start with them."""

    options: str
    start: int
    trade: str = ""  # This says what the change costs.
    in_place: bool = False  # A waiting job can take these options from `update`.


class Forecast(msgspec.Struct, frozen=True):
    """When Slurm expects a job to start. sooner.py makes this."""

    expected_start: int | None = None
    sooner: list[Sooner] = []
    untimed: Sooner | None = None  # This may start sooner too, but Slurm cannot say when. Its start is the job's own.
    note: str = ""  # This says why there is no estimate, or what the estimate rests on.


def read_settings(site: Site, folder: Path, environ: Mapping[str, str]) -> Settings:
    """Return the settings for a job that is submitted from this folder, with those of its project."""
    project_folder = code.find_project(folder, home(environ).resolve())
    return Settings(environ, (project_folder, folder), project=projects.chosen(site))


def resources(site: Site, settings: Settings, spec: JobSpec) -> ChosenResources:
    """Choose the resources of a job without roles. A refusal is never based on cached facts about the cluster."""
    try:
        return _resolve(site, settings, spec, site.cluster(FACTS_LIFETIME))
    except ImpossibleError:
        if site.facts_are_fresh:
            raise
    return _resolve(site, settings, spec, site.cluster(max_age=0))


def _resolve(site: Site, settings: Settings, spec: JobSpec, cluster: ClusterFacts) -> ChosenResources:
    launcher = program.choose_launcher(spec)
    if not spec.gpu_types and "," not in (spec.partition or ""):
        return resolve(spec, launcher, settings.profile, settings.policy, cluster)
    from computeai_hpc.jobs.planning.first_free import FirstFree
    from computeai_hpc.jobs.planning.survey import make_survey

    return FirstFree(launcher, settings.profile, settings.policy, cluster, make_survey(site, spec)).resolve(spec)


def possible_sites(site: Site, settings: Settings, spec: JobSpec) -> list[Site]:
    """Return a site for each cluster to which the job may go."""
    asked = spec.clusters or site.settings.defaults.clusters or site.cluster_name
    if not asked or not site.scheduler.has_compute_nodes:
        return [site.on(None)]
    from computeai_hpc.jobs.planning import clusters

    return clusters.find_sites(site, asked)


def choose_site(site: Site, settings: Settings, spec: JobSpec) -> Site:
    """Return the site of the cluster to which the job goes."""
    sites = possible_sites(site, settings, spec)
    if len(sites) == 1:
        return sites[0]
    from computeai_hpc.jobs.planning import clusters

    def make_flags(candidate: Site) -> list[str]:
        asked = resources(candidate, settings, spec).allocation
        return batch_file.resource_options(asked, settings.profile)

    return clusters.choose_soonest(sites, make_flags)


def make_supervisor_command(site: Site, job: JobFolder, request: int) -> tuple[Path, list[str]]:
    """Return the job's copy of the package, and the command that starts the supervisor from that copy."""
    bundle = runtime_bundle.locate(site.workspace)
    return bundle, [*runtime_bundle.command(bundle), "supervise", str(job.path), str(request)]
