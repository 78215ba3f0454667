"""Make an ordinary job from a folder of files for a tool. Every recipe does that."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import files
from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError, printable
from computeai_hpc.jobs.images import Images
from computeai_hpc.jobs.planning import flavors, plan, program
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.registry.tools import caches, running, tools
from computeai_hpc.runtime.rank import containers
from computeai_hpc.runtime.rank.variables import make_setup_script
from computeai_hpc.spec.job import JobSpec, overlay, split_gres
from computeai_hpc.spec.plan import GIVES_UP
from computeai_hpc.storage.versions import model_files
from computeai_hpc.storage.versions.records import Version

_PROJECT_OPTIONS = ("project", "account", "clusters", "partition", "qos", "constraint")
# The login node's GPUs and cores are for everybody.
_ON_THE_LOGIN_NODE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
ON_CPUS = JobSpec(cpus_per_task=4)
VARIABLES = {GIVES_UP: "1"}


class CheckResult(msgspec.Struct, frozen=True, kw_only=True):
    """What a script found on the login node."""

    refusal: tuple[str, str, str] | None = None
    notes: list[str] = []
    cutoff_len: int | None = None
    rows: int | None = None


def locate_model(site: Site, version: Version) -> str:
    """Return the folder of a Hugging Face model, or raise InputError for any other model."""
    path = StoreResolver(site, "models").for_project(version.project).path(version)
    if not path.exists() or model_files.detect_format(path) != "huggingface":
        raise InputError(
            f"{version} is not a whole Hugging Face model", fix="a folder with config.json, or hf://ORG/NAME"
        )
    return str(path)


@contextmanager
def make_folder(site: Site, job_id: str, script: str | None) -> Iterator[Path]:
    """Yield a job's folder, with a recipe's script and its modules. The folder stays only if the job is submitted."""
    job = site.create_workspace().job(job_id)
    job.recipe.mkdir(parents=True, exist_ok=True)
    try:
        if script:
            scripts = PACKAGE / "recipes/scripts"
            for source in (scripts / script, *scripts.glob("computeai_*"), PACKAGE / "runtime/inject/computeai.py"):
                shutil.copyfile(source, job.recipe / source.name)
        yield job.recipe
    finally:
        if not job.path.exists():
            files.delete_tree(job.recipe)


def add_project_defaults(site: Site, given: JobSpec, folder: Path) -> JobSpec:
    """Return the job with the project and partition that a script in the user's folder would get."""
    in_folder = plan.read_settings(site, folder, site.environ).defaults
    elsewhere = plan.read_settings(site, Path("/"), site.environ).defaults
    from_folder = {}
    for name in _PROJECT_OPTIONS:
        if getattr(in_folder, name) != getattr(elsewhere, name):
            from_folder[name] = getattr(in_folder, name)
    return overlay(JobSpec(**from_folder), given)


def names_environment(given: JobSpec) -> bool:
    """Return whether the user has chosen an environment, in place of the tool's own."""
    return bool(given.python or given.conda or given.module or given.setup or given.image)


def add_environment(
    site: Site, tool: str, given: JobSpec, folder: Path, meter: ProgressMeter | None, usual: JobSpec | None = None
) -> JobSpec:
    """Return the job in the tool's environment, unless the user names another. Without a meter, nothing is set up.

    If the user asks for no resources, the job gets the usual ones, or else one GPU.
    """
    spec = add_resources(site, add_project_defaults(site, given, folder), folder, usual)
    if meter:
        caches.begin(site)
    spec = replace(spec, env=caches.variables(site) | (spec.env or {}))
    if names_environment(given):
        # The job runs in a folder of its own, so a relative path would lead nowhere.
        if given.python and (folder / given.python).exists() and not given.image:
            return replace(spec, python=str(folder / given.python))
        return spec
    return _use_tool(site, tool, spec, folder, meter)


def _use_tool(site: Site, tool: str, spec: JobSpec, folder: Path, meter: ProgressMeter | None) -> JobSpec:
    """Return the job with the Python or the image of the tool's build for the job's GPUs."""
    settings = plan.read_settings(site, folder, site.environ)
    combined = replace(flavors.combine_options(settings, spec), launcher="torch")
    # The tool's build is for the GPUs of one cluster, so the job must go to that one.
    site = plan.choose_site(site, settings, combined)
    spec = replace(spec, clusters=site.cluster_name)
    asked = plan.resources(site, settings, combined).allocation
    gpus: int | None = asked.gpus or int(asked.has_gpu)
    if not site.scheduler.has_compute_nodes and not gpus:  # A local process sees the machine's GPUs unasked.
        gpus = None
    place = tools.prepare(site, tool, meter, gpus, asked) if meter else tools.find(site, tool, gpus, asked)
    python = f"{place.programs}/python" if place.programs and not place.is_due else None
    return replace(spec, python=python, image=place.image)


def _has_gpus(site: Site) -> bool:
    return any(kind.gpus for kind in site.cluster().nodes)


def _asks_for_size(spec: JobSpec, gpus: str | None) -> bool:
    return bool(spec.flavor or spec.cpus_per_task or spec.mem) or gpus not in (None, "", "0")


def add_resources(site: Site, spec: JobSpec, folder: Path, usual: JobSpec | None) -> JobSpec:
    """Return the job with default resources, unless the user or the settings give it a size."""
    settings = plan.read_settings(site, folder, site.environ)
    combined = flavors.combine_options(settings, spec)
    gpus = combined.gpus or combined.gpus_per_node or split_gres(combined.gres or "")[0]
    if not site.scheduler.has_compute_nodes or _asks_for_size(combined, gpus):
        return spec
    if usual:
        return overlay(usual, spec)
    sites = plan.possible_sites(site, settings, combined)
    if gpus != "0" and any(map(_has_gpus, sites)):
        return overlay(JobSpec(gpus_per_node="1"), spec)
    return overlay(ON_CPUS, spec)


def _run_here(
    site: Site, spec: JobSpec, folder: Path, words: list[str], variables: dict[str, str]
) -> tuple[int, str] | None:
    """Run a script of the folder on the login node, in the job's environment. Return None if only a job can do so."""
    if spec.setup or (spec.image and site.profile.container_runtime == "pyxis"):
        return None
    python = program.resolve(replace(spec, command=["python"]), folder, folder, site.environ, frozen=True)[0]
    argv = python.argv
    variables = python.variables | variables
    if spec.image:
        mounts = [str(site.workspace.root), str(site.workspace.durable)]
        container = Images(site).for_job(spec.image, folder, spec.registry_auth, mounts, False)[0]
        argv, added = containers.wrap(container, argv, str(folder), False, variables)
        variables |= added
    if python.setup:
        argv = ["bash", "-c", make_setup_script(python.setup, folder), "bash", *argv]
    environ = {**site.environ, **variables}
    # A module may exist only on the nodes, and so may Apptainer.
    if python.setup or spec.image:
        status, _ = running.run(["env", *argv, "-c", ""], environ, str(folder))
        if status:
            return None
    return running.run([*argv, *words], environ, str(folder))


def check_here(
    site: Site, spec: JobSpec, folder: Path, words: list[str], variables: dict[str, str], dry_run: bool
) -> CheckResult | None:
    """Run a script's check on the login node, and raise what it refuses. Return None if it cannot be run here."""
    # A dry run sets up no environment and pulls no image.
    if dry_run and (spec.image or not spec.python):
        return None
    done = _run_here(site, spec, folder, words, _ON_THE_LOGIN_NODE | variables)
    if done is None:
        return None
    status, output = done
    if status:
        raise InputError("the check before the queue failed, and so would the job", output)
    checked = msgspec.json.decode((folder / "checked.json").read_bytes(), type=CheckResult)
    if checked.refusal:
        raise InputError(*map(printable, checked.refusal))
    return checked


def add_notes(submitted: Submitted, notes: list[str]) -> Submitted:
    """Return the result of a submit with more lines for the user."""
    new = [note for note in notes if note not in submitted.plan.notes]
    return replace(submitted, said="\n".join([submitted.said, *new]).strip())
