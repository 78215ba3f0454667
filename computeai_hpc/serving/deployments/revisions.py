"""From what a user names to what a server loads: the model, and the Python that can load it."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.status import job_models
from computeai_hpc.registry import model_python, readiness, resolve_model
from computeai_hpc.registry.models import CallingOptions
from computeai_hpc.registry.tools import tools
from computeai_hpc.serving.deployments import commands
from computeai_hpc.serving.deployments.options import ServeOptions
from computeai_hpc.serving.gateway.triton import repository
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.records import Batching, Command, Revision, TritonInstall
from computeai_hpc.storage.versions import model_files, purge
from computeai_hpc.storage.versions.records import Lineage, ModelUsage, Price, Version
from computeai_hpc.storage.versions.version_store import as_name


class ResolvedRevision(NamedTuple):
    """A revision, with what is known about it only while it is being made."""

    name: str  # A deployment that is given no name gets this one.
    revision: Revision
    lineage: Lineage | None = None
    notes: tuple[str, ...] = ()


def _choose_usage(version: Version, like: Revision | None) -> ModelUsage:
    """Return how to call the model. Of what the deployment and the registry were told, the later wins."""
    # A loader that is only carried over is no newer than the one that the deployment was given.
    if like is None or (like.model != str(version) and not version.usage_from):
        return version.usage
    before = like.registered or version.usage
    usage = like.usage
    for fields in (("inputs",), ("outputs",), ("loader", "loader_files")):
        now = {field: getattr(version.usage, field) for field in fields}
        if now != {field: getattr(before, field) for field in fields}:
            usage = replace(usage, **now)
    return usage


def _choose_loader_folder(calling: CallingOptions, usage: ModelUsage, like: Revision | None) -> str | None:
    """Return the folder from which the loader can be read again, if there is one."""
    if calling.loader:
        is_from_laptop = calling.loader_files is not None
        return None if is_from_laptop else calling.folder
    if like and like.usage.loader_files == usage.loader_files:
        return like.loader_folder
    return None


def _carry_over(like: Revision | None, options: ServeOptions) -> tuple[tuple[str, bytes] | None, Price]:
    """Return the example and the price that carry over to another version of the model."""
    if like is None:
        return options.example, Price()
    return options.example or like.example, like.price


def find(
    site: Site,
    source: str,
    calling: CallingOptions,
    options: ServeOptions,
    before: Batching,
    dry_run: bool = False,
    watcher: Watcher | None = None,
    like: Revision | None = None,
    has_gpu: bool = False,
    engine: Command | None = None,
) -> ResolvedRevision:
    """Return the revision that serves `source`, which is a model, a job, or a full path.

    `like` is what serves now, if that is a version of the same model. `engine` is the engine that serves now.
    """
    batching = options.batching(before)
    example, price = _carry_over(like, options)
    has_triton_options = batching != before or calling.over(ModelUsage()) != ModelUsage()
    if _is_repository(source):
        if has_triton_options:
            fix = "set batching and tensors in its config.pbtxt"
            raise InputError("a Triton repository is taken as it is", fix=fix)
        revision = Revision(model=source, path=source, format="repository", batching=batching, example=example)
        return ResolvedRevision(as_name(Path(source).name), revision)
    version = resolve_model.resolve(site, source, calling, dry_run, watcher)
    notes = job_models.explain(site, source, version)
    path = _find_whole_model(site, version)
    usage = calling.over(_choose_usage(version, like))
    interface = readiness.interface(path, usage, str(version), strict=True)
    if interface.exported and like and like.usage.loader:  # The deployment's callers rely on that loader.
        usage = calling.over(like.usage)
        interface = readiness.interface(path, usage, str(version), strict=True)
    if version.price != Price():
        price = version.price
    price = options.price.over(price)
    plain = Revision(model=str(version), path=str(path), format=interface.format, version=version.number, price=price)
    is_language_model = interface.ready and not interface.inputs
    if _needs_engine(options, engine, is_language_model, has_triton_options):
        return _add_notes(_resolve_for_engine(site, version, plain, options, has_gpu, engine), notes)
    if not interface.ready and like:
        usage = calling.over(like.usage)
    revision = replace(
        plain,
        usage=_complete_usage(path, usage, version),
        batching=batching,
        example=example,
        registered=version.usage,
        loader_folder=_choose_loader_folder(calling, usage, like),
    )
    if version.usage_from and usage == version.usage:
        notes.append(f"{version} is called with the loader or the tensors of {version.usage_from}.")
    return _add_notes(_resolve_for_triton(version, revision), notes)


def _add_notes(found: ResolvedRevision, notes: list[str]) -> ResolvedRevision:
    return found._replace(notes=(*notes, *found.notes))


def _find_whole_model(site: Site, version: Version) -> Path:
    """Return the path of a model's files, or refuse if a purge has taken any of the first hundred."""
    store = StoreResolver(site, "models").for_project(version.project)
    state = purge.examine(store, version, None, 100)
    if state.damage:
        raise InputError(f"{version} is not whole", state.damage, state.fix)
    return store.path(version)


def _needs_engine(
    options: ServeOptions, engine: Command | None, is_language_model: bool, has_triton_options: bool
) -> bool:
    """Return whether an engine serves the model, and not Triton. Refuse options that are meant for the other."""
    named = (options.engine or "").lower()
    needs_engine = named != "triton" if named else bool(engine) or is_language_model
    if needs_engine:
        if has_triton_options or options.example:
            raise InputError("batching, tensors and --example are for Triton", fix="the engine's own flags, after --")
    elif options.arguments or options.host_network or is_language_model:
        title = "Triton takes no further arguments, and needs tensors and a loader for a language model"
        raise InputError(title, fix="--engine")
    return needs_engine


def _is_repository(source: str) -> bool:
    path = Path(source)
    if not path.is_absolute():
        return False
    if (path / "config.pbtxt").exists():
        raise InputError(f"{path} is one model of a Triton repository", fix=f"the folder above it, {path.parent}")
    return model_files.is_repository(path)


def _resolve_for_engine(
    site: Site, version: Version, plain: Revision, options: ServeOptions, has_gpu: bool, like: Command | None
) -> ResolvedRevision:
    command, base = commands.make_engine_command(site, version, plain.format, options, has_gpu, like)
    found = ResolvedRevision(version.name, replace(plain, command=command, base=base))
    if not tools.known(site)[command.engine].untried:
        return found
    return found._replace(notes=(f"We have never run {command.engine} on an accelerator.",))


def _complete_usage(path: Path, usage: ModelUsage, version: Version) -> ModelUsage:
    """Return the usage with every tensor that Triton needs to know, or refuse."""
    interface = readiness.interface(path, usage, str(version), strict=True)
    if not interface.ready:
        detail = "\n".join(f"It lacks {lack}" for lack in interface.lacks)
        raise InputError(
            f"{version} is not ready to deploy", detail, f"those options here, or to: computeai models set {version}"
        )
    for tensor in (*interface.inputs, *interface.outputs):
        if tensor.dtype == "bfloat16":
            title = f'"{tensor.name}" of {version} is bfloat16, which numpy cannot carry'
            raise InputError(title, fix="export it with float32 inputs and outputs")
    return replace(usage, inputs=interface.inputs, outputs=interface.outputs)


def _resolve_for_triton(version: Version, revision: Revision) -> ResolvedRevision:
    # A project's model may have been added by another member, whose record must not choose a Python for us to run.
    found = ResolvedRevision(version.name, revision, None if version.project else version.lineage)
    if repository.may_batch(revision) or not revision.batching.max_batch_size:
        return found
    note = f"Not every tensor of {version} has -1 as its first size, so requests are not batched."
    return found._replace(notes=(note,))


def names_an_environment(spec: JobSpec) -> bool:
    """Return whether the user has chosen the job's Python or its set-up."""
    return bool(spec.python or spec.conda or spec.module or spec.setup)


def _drop_missing(pythons: list[str]) -> list[str]:
    return [python for python in dict.fromkeys(pythons) if not os.path.isabs(python) or os.path.exists(python)]


def choose_python(
    site: Site, revision: Revision, pythons: list[str], triton: TritonInstall | None, has_setup: bool, is_named: bool
) -> Revision:
    """Return the revision with the first of `pythons` that has the model's framework.

    If the job has set-up lines, only the job can tell what is installed, so the first is taken.
    `is_named` says that the user has named the Python, so that none is set up in its place.
    """
    if triton is None:
        return revision
    needs = model_python.list_needs(Path(revision.path), revision.format, revision.usage.loader)
    is_onnx = needs == ["onnxruntime"]
    pythons = _drop_missing(pythons)
    if not needs or (has_setup and not is_onnx):
        return replace(revision, python=pythons[0])
    if triton.kind != "wheel" and repository.native_backend(revision, ("onnxruntime", "pytorch")):
        return replace(revision, python=model_python.find_able(site, pythons, needs) or pythons[0])
    if not is_onnx:
        return replace(revision, python=model_python.choose(site, revision.model, needs, pythons, is_named))
    if able := model_python.find_able(site, pythons, needs):
        return replace(revision, python=able)
    return _fall_back_on_tritons_python(revision, triton, pythons, has_setup)


def _fall_back_on_tritons_python(
    revision: Revision, triton: TritonInstall, pythons: list[str], has_setup: bool
) -> Revision:
    """Return the revision with the Python that was set up for Triton's wheel, which has onnxruntime for CPUs."""
    spare = f"{triton.path}/bin/python"
    if has_setup:
        return replace(revision, python=pythons[0], spare_python=spare)
    return replace(revision, python=spare)
