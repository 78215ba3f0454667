"""What a fine-tune and an evaluation share: a folder of files for a tool, which becomes an ordinary job."""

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
from computeai_hpc.jobs.submission.submit import Submitted
from computeai_hpc.registry.tools import caches, running, tools
from computeai_hpc.runtime.rank import containers
from computeai_hpc.runtime.rank.variables import setup_script
from computeai_hpc.spec.job import JobSpec, overlay, split_gres
from computeai_hpc.spec.plan import GIVES_UP
from computeai_hpc.storage.versions import model_files
from computeai_hpc.storage.versions.records import Version

_OF_THE_PROJECT = ("project", "account", "clusters", "partition", "qos", "constraint")
# Its GPUs and cores are for everybody.
_ON_THE_LOGIN_NODE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
ON_CPUS = JobSpec(cpus_per_task=4)
VARIABLES = {GIVES_UP: "1"}


class Checked(msgspec.Struct, frozen=True, kw_only=True):
    """What a script found on the login node."""

    refusal: tuple[str, str, str] | None = None
    notes: list[str] = []
    cutoff_len: int | None = None
    rows: int | None = None


def path_of(site: Site, version: Version) -> str:
    path = StoreResolver(site, "models").of(version.project).path(version)
    if not path.exists() or model_files.format_of(path) != "huggingface":
        raise InputError(
            f"{version} is not a whole Hugging Face model", fix="a folder with config.json, or hf://ORG/NAME"
        )
    return str(path)


@contextmanager
def folder_for(site: Site, job_id: str, script: str | None) -> Iterator[Path]:
    """It stays only if the job comes to be."""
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


def charged_as(site: Site, given: JobSpec, folder: Path) -> JobSpec:
    """With the project and partition that a script in the user's folder would get."""
    known, usual = (
        plan.settings_for(site, folder, site.environ).defaults,
        plan.settings_for(site, Path("/"), site.environ).defaults,
    )
    own = {name: getattr(known, name) for name in _OF_THE_PROJECT if getattr(known, name) != getattr(usual, name)}
    return overlay(JobSpec(**own), given)


def names_environment(given: JobSpec) -> bool:
    return bool(given.python or given.conda or given.module or given.setup or given.image)


def in_tool(
    site: Site, tool: str, given: JobSpec, folder: Path, meter: ProgressMeter | None, usual: JobSpec | None = None
) -> JobSpec:
    """In the tool's environment, unless the user names one. Without a meter, nothing is set up.

    Where the user asks for no resources, it gets the usual ones, or else one GPU.
    """
    spec = _with_resources(site, charged_as(site, given, folder), folder, usual)
    if meter:
        caches.begin(site)
    spec = replace(spec, env=caches.variables(site) | (spec.env or {}))
    if names_environment(given):
        is_relative = given.python and (folder / given.python).exists() and not given.image
        return replace(spec, python=str(folder / str(given.python))) if is_relative else spec
    settings = plan.settings_for(site, folder, site.environ)
    known = replace(flavors.combined(settings, spec), launcher="torch")
    # The tool's build is for the GPUs of one cluster, so the job must go to that one.
    site = plan.on_its_cluster(site, settings, known)
    spec = replace(spec, clusters=site.cluster_name)
    asked = plan.resources(site, settings, known).allocation
    gpus: int | None = asked.gpus or int(asked.has_gpu)
    if not site.scheduler.has_compute_nodes and not gpus:  # A local process sees the machine's GPUs unasked.
        gpus = None
    place = tools.prepare(site, tool, meter, gpus, asked) if meter else tools.find(site, tool, gpus, asked)
    python = f"{place.programs}/python" if place.programs and not place.is_due else None
    return replace(spec, python=python, image=place.image)


def _with_resources(site: Site, spec: JobSpec, folder: Path, usual: JobSpec | None) -> JobSpec:
    settings = plan.settings_for(site, folder, site.environ)
    known = flavors.combined(settings, spec)
    gpus = known.gpus or known.gpus_per_node or split_gres(known.gres or "")[0]
    if (
        not site.scheduler.has_compute_nodes
        or known.flavor
        or known.cpus_per_task
        or known.mem
        or gpus not in (None, "", "0")
    ):
        return spec
    if usual:
        return overlay(usual, spec)
    kinds = [kind for there in plan.possible_sites(site, settings, known) for kind in there.cluster().nodes]
    if gpus != "0" and any(kind.gpus for kind in kinds):
        return overlay(JobSpec(gpus_per_node="1"), spec)
    return overlay(ON_CPUS, spec)


def _run_here(
    site: Site, spec: JobSpec, folder: Path, words: list[str], variables: dict[str, str]
) -> tuple[int, str] | None:
    """A script of `folder` in the tool's environment, on the login node; None if only a job can enter that."""
    if spec.setup or (spec.image and site.profile.container_runtime == "pyxis"):
        return None
    python = program.resolve(replace(spec, command=["python"]), folder, folder, site.environ, frozen=True)[0]
    argv, variables = python.argv, python.variables | variables
    if spec.image:
        seen = [str(site.workspace.root), str(site.workspace.durable)]
        container = Images(site).for_job(spec.image, folder, spec.registry_auth, seen, False)[0]
        argv, added = containers.wrap(container, argv, str(folder), False, variables)
        variables |= added
    if python.setup:
        argv = ["bash", "-c", setup_script(python.setup, folder), "bash", *argv]
    environ = {**site.environ, **variables}
    # A module may exist only on the nodes, and so may Apptainer.
    if (python.setup or spec.image) and running.run(["env", *argv, "-c", ""], environ, str(folder))[0]:
        return None
    return running.run([*argv, *words], environ, str(folder))


def check_here(
    site: Site, spec: JobSpec, folder: Path, words: list[str], variables: dict[str, str], dry_run: bool
) -> Checked | None:
    """Run a script's check on the login node, and raise what it refuses. Return None if it cannot be run here."""
    # A dry run sets up no environment and pulls no image.
    if dry_run and (spec.image or not spec.python):
        return None
    done = _run_here(site, spec, folder, words, _ON_THE_LOGIN_NODE | variables)
    if done is None:
        return None
    status, said = done
    if status:
        raise InputError("the check before the queue failed, and so would the job", said)
    checked = msgspec.json.decode((folder / "checked.json").read_bytes(), type=Checked)
    if checked.refusal:
        raise InputError(*map(printable, checked.refusal))
    return checked


def with_notes(submitted: Submitted, notes: list[str]) -> Submitted:
    return replace(submitted, said="\n".join([submitted.said, *notes]).strip())
