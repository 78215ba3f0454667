"""Check what `infer` is asked, and submit its job."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common import encoding as encodings
from computeai_hpc.common import files
from computeai_hpc.common.bundled import PACKAGE
from computeai_hpc.common.progress import ProgressMeter, Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.submission import naming, registration, submit
from computeai_hpc.jobs.submission.dispatch import Submitted
from computeai_hpc.recipes import conversations, tool_job
from computeai_hpc.recipes.inference import columns, environment
from computeai_hpc.recipes.inference.options import InferenceOptions
from computeai_hpc.registry import readiness, resolve_model
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.serving.deployments import folders, revisions, status
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.spec.job_kinds import INFERS
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.deployments.records import Batching, Revision
from computeai_hpc.storage.inference.records import Generation, InferenceFolder, InferencePlan, ModelSettings, RowSource
from computeai_hpc.storage.versions import manifest, purge
from computeai_hpc.storage.versions.records import ModelUsage, Version
from computeai_hpc.storage.versions.version_store import as_name
from computeai_hpc.storage.workspace import runtime_bundle

_FILES_TO_SAMPLE = 300
_USUAL_BATCH = 32
_USUAL_PROMPTS = 16
_USUAL_TOKENS = 256
_PROMPT = [Tensor("prompt", "bytes", [-1])]
_ANSWER = [Tensor("answer", "string", [-1]), Tensor("cut", "bool", [-1])]


class ChosenModel(NamedTuple):
    """A model as the job will load it."""

    versions: list[Version]  # An adapter's base comes second.
    settings: ModelSettings
    batch_size: int
    loader_files: dict[str, bytes]
    environment: JobSpec  # The model was trained in this, or is served in it.


class Served(NamedTuple):
    revision: Revision
    environment: JobSpec


def _find_served(site: Site, name: str) -> Served | None:
    """Return what the deployment of this name serves, if there is such a deployment."""
    folder = folders.named(site.workspace, name)
    if folder is None:
        return None
    serving = status.report_deployment(site, folder).model
    # A later revision may be one that has failed to load.
    revision = next(
        revision for revision in map(folder.revision, folder.revision_numbers()) if revision.model == serving
    )
    spec = folder.get_job(revision).spec or JobSpec()
    python = revision.python if os.path.isabs(revision.python) else None
    return Served(
        revision, JobSpec(python=python, conda=spec.conda, module=spec.module, setup=spec.setup, env=spec.env)
    )


def _follow_deployment(site: Site, source: str) -> tuple[str, Served | None]:
    """Return the model that a name stands for, with its deployment. A model's own name comes first, as for `serve`."""
    served = _find_served(site, source)
    if served is None:
        return source, None
    registration.catch_up(site)
    if StoreResolver(site, "models").own.latest(source):
        return source, served if served.revision.model.partition("@")[0] == source else None
    if served.revision.format in ("repository", "routes") or "@" not in served.revision.model:
        raise InputError(f"{source} serves no model of the registry", fix="computeai models list")
    return served.revision.model, served


def _choose_language_model(site: Site, version: Version, options: InferenceOptions) -> ChosenModel:
    base = resolve_model.under_adapter(site, version)
    generation = Generation(
        max_tokens=options.max_tokens or _USUAL_TOKENS,
        system=options.system,
        adapter=tool_job.locate_model(site, version) if base else None,
        trust_remote_code=options.trust_remote_code,
    )
    path = tool_job.locate_model(site, base or version)
    settings = ModelSettings(path=path, format="huggingface", inputs=_PROMPT, outputs=_ANSWER, generation=generation)
    return ChosenModel([version, base] if base else [version], settings, _USUAL_PROMPTS, {}, JobSpec())


def _choose_model(
    site: Site, typed: str, options: InferenceOptions, calling: CallingOptions, dry_run: bool, watcher: Watcher | None
) -> ChosenModel:
    source, served = _follow_deployment(site, typed)
    version = resolve_model.resolve(site, source, calling, dry_run, watcher)
    path = StoreResolver(site, "models").for_project(version.project).path(version)
    like = served.revision if served and not served.revision.command else None
    interface = readiness.interface(path, calling.over(version.usage), str(version))
    if interface.ready and not interface.inputs and not like:
        return _choose_language_model(site, version, options)
    if options.max_tokens or options.system or options.trust_remote_code:
        title = f"--max-tokens, --system and --trust-remote-code are for language models, and {version} is none"
        raise InputError(title, fix="leave them out")
    found = revisions.find(site, str(version), calling, ServeOptions(), Batching(), dry_run, watcher, like)
    usage: ModelUsage = found.revision.usage
    settings = ModelSettings(
        path=str(path), format=found.revision.format, inputs=usage.inputs, outputs=usage.outputs, loader=usage.loader
    )
    earlier = JobSpec()
    if found.lineage:
        earlier = JobSpec(python=found.lineage.python, setup=found.lineage.setup or None)
    if served and like:
        earlier = served.environment
    # Whoever has turned a deployment's batches off knows something about the model.
    size = 1 if like and like.batching.max_batch_size <= 1 else _USUAL_BATCH
    return ChosenModel([version], settings, size, usage.loader_files, earlier)


def _choose_rows(
    site: Site, data: Version, inner: str, options: InferenceOptions, settings: ModelSettings
) -> tuple[RowSource, list[str]]:
    """Return where the rows are, and what to tell the user about them."""
    store = StoreResolver(site, "datasets").for_project(data.project)
    state = purge.examine(store, data, None, _FILES_TO_SAMPLE)
    if state.damage and state.health.missing:
        raise InputError(f"{data} is not whole", state.damage, state.fix)
    label = f"{data}/{inner}".rstrip("/")
    listing = store.content(data) / manifest.NAME
    source = RowSource(root=str(store.root(data)), manifest=str(listing), inner=inner, encoding=options.encoding)
    wants_table = bool(options.columns) or options.id_column is not None
    source, about_files = columns.choose_files(source, label, settings, wants_table)
    if not source.tables:
        return source, [about_files]
    source, about_columns = columns.choose_columns(source, label, settings, options.columns, options.id_column)
    return source, [about_files, about_columns]


def _check_name(site: Site, name: str, data: Version) -> None:
    store = StoreResolver(site, "datasets").own
    store.check_name(name)
    store.check_free(name)
    if name == data.name and not data.project:
        detail = "The results would become its latest version, in place of the inputs."
        raise InputError(f"--name {name} is the dataset that is read", detail, f"--name {name}-results")


def _write_files(folder: InferenceFolder, plan: InferencePlan, model: ChosenModel) -> None:
    files.replace(folder.plan, plan)
    shutil.copyfile(PACKAGE / "recipes/scripts/shard.py", folder.job.recipe / "shard.py")
    for inner, code in model.loader_files.items():
        path = folder.loader / inner
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code)


def _make_job(plan: InferencePlan, model: ChosenModel, max_bad: float) -> JobSpec:
    return JobSpec(
        command=[*runtime_bundle.isolated_python(), "shard.py", "--max-bad", f"{max_bad:g}"],
        name=plan.job,
        model=list(map(str, model.versions)),
        data=[plan.data.partition("/")[0]],
        array=f"0-{plan.shards - 1}" if plan.shards > 1 else None,
        env=tool_job.VARIABLES | {INFERS: "1"},
        launcher="none",
        nodes=1,
        ntasks=1,
        in_place=True,
        probe=False,
        register=False,
    )


def start(
    site: Site,
    typed: str,
    options: InferenceOptions,
    given: JobSpec,
    calling: CallingOptions,
    job_id: str,
    dry_run: bool,
    watcher: Watcher | None,
) -> Submitted:
    """Submit the job that runs a model over a dataset. `given` has the user's options for the job."""
    options.check()
    encodings.check(options.encoding)
    if given.max_parallel and options.shards == 1:
        raise InputError("--max-parallel is for a job with several shards", fix="add --shards 8")
    where = Path(calling.folder).resolve()
    if site.workspace.job(job_id).path.exists():  # The same call has been made before.
        return submit.submit(site, given, where, job_id, False)
    registration.catch_up(site)
    data, inner = conversations.find(site, options.data)
    inner = os.path.normpath(inner).strip("/") if inner.strip("./") else ""
    if given.name is not None:
        _check_name(site, given.name, data)
    model = _choose_model(site, typed, options, calling, dry_run, watcher)
    name = given.name or as_name(f"{data.name}-{model.versions[0].name}")
    _check_name(site, name, data)
    source, notes = _choose_rows(site, data, inner, options, model.settings)
    notes += resolve_model.explain(site, typed, str(model.versions[0]))

    meter = None if dry_run else ProgressMeter(watcher)
    if model.settings.generation:
        spec = environment.for_language_model(site, given, model.settings, where, meter)
    else:
        label = str(model.versions[0])
        spec = environment.for_runner(site, given, model.environment, label, model.settings, where, meter)
    if dry_run and spec.python and os.path.isabs(spec.python) and not os.path.exists(spec.python):
        spec = replace(spec, python=None)  # It has yet to be set up.
    plan = InferencePlan(
        dataset=name,
        job=naming.find_free_name(name, site.workspace),
        model=str(model.versions[0]),
        data=f"{data}/{inner}".rstrip("/"),
        durable=str(site.workspace.durable),
        fresh_for=purge.fresh_for(site.profile.purge_days),
        shards=options.shards,
        batch_size=options.batch_size or model.batch_size,
        python=os.path.basename(spec.python or "python3"),
        source=source,
        settings=model.settings,
    )
    folder = InferenceFolder(site.workspace.job(job_id))
    with tool_job.make_folder(site, job_id, "infer.py") as recipe:
        _write_files(folder, plan, model)
        job = overlay(spec, _make_job(plan, model, options.max_bad))
        submitted = submit.submit(site, job, recipe, job_id, dry_run)
    return tool_job.add_notes(submitted, [*notes, f"The results will be the next version of the dataset {name}."])
