"""From what a user names to what a server loads: the model, and the Python that can load it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.cluster.store_resolver import StoreResolver
from computeai_hpc.common.progress import Watcher
from computeai_hpc.errors import InputError
from computeai_hpc.registry import readiness, resolve_model
from computeai_hpc.registry.models import Calling
from computeai_hpc.registry.tools import tools
from computeai_hpc.serving.deployments import commands
from computeai_hpc.serving.deployments.options import Serving
from computeai_hpc.serving.gateway.triton import repository
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.storage.deployments.records import Batching, Command, Revision, TritonInstall
from computeai_hpc.storage.versions import model_files, purge
from computeai_hpc.storage.versions.records import Lineage, ModelUsage, Price, Version
from computeai_hpc.storage.versions.version_store import as_name

_NEEDS = {"onnx": "onnxruntime", "torchscript": "torch", "pt2": "torch", "keras": "keras", "savedmodel": "tensorflow"}
_HAS = "import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))"


class ResolvedRevision(NamedTuple):
    name: str  # for a deployment that is given none
    revision: Revision
    lineage: Lineage | None = None
    notes: tuple[str, ...] = ()


def _usage_of(version: Version, like: Revision | None) -> ModelUsage:
    """Return how to call it. Of what a deployment was told and what the registry was told, the later wins."""
    if like is None or like.model != str(version):
        return version.usage
    before = like.registered or version.usage
    usage = like.usage
    for fields in (("inputs",), ("outputs",), ("loader", "loader_files")):
        now = {field: getattr(version.usage, field) for field in fields}
        if now != {field: getattr(before, field) for field in fields}:
            usage = replace(usage, **now)
    return usage


def _loader_folder(calling: Calling, usage: ModelUsage, like: Revision | None) -> str | None:
    if calling.loader:
        return calling.folder if calling.loader_files is None else None  # Else it has come from a laptop.
    return like.loader_folder if like and like.usage.loader_files == usage.loader_files else None


def _kept_from(like: Revision | None, options: Serving) -> tuple[tuple[str, bytes] | None, Price]:
    """Return the example and the price that carry over to another version of the model."""
    if like is None:
        return options.example, Price()
    return options.example or like.example, like.price


def find(
    site: Site,
    source: str,
    calling: Calling,
    options: Serving,
    before: Batching,
    dry_run: bool = False,
    watcher: Watcher | None = None,
    like: Revision | None = None,
    has_gpu: bool = False,
    engine: Command | None = None,
) -> ResolvedRevision:
    """`source` is a model, a job, or a full path. `like` is what serves now, if that is a version of the same model.

    `engine` is the one that serves now, for a language model.
    """
    batching = options.batching(before)
    example, price = _kept_from(like, options)
    is_for_triton = batching != before or calling.over(ModelUsage()) != ModelUsage()
    if os.path.isabs(source) and _is_repository(Path(source)):
        if is_for_triton:
            raise InputError(
                "a Triton repository is taken as it is", fix="set batching and tensors in its config.pbtxt"
            )
        revision = Revision(model=source, path=source, format="repository", batching=batching, example=example)
        return ResolvedRevision(as_name(Path(source).name), revision)
    version = resolve_model.model(site, source, calling, dry_run, watcher)
    shelf = StoreResolver(site, "models").of(version.project)
    if (state := purge.examine(shelf, version, None, 100)).damage:
        raise InputError(f"{version} is not whole", state.damage, state.fix)
    path = shelf.path(version)
    usage = calling.over(_usage_of(version, like))
    interface = readiness.interface(path, usage, str(version), strict=True)
    price = options.price.over(price if version.price == Price() else version.price)
    plain = Revision(model=str(version), path=str(path), format=interface.format, version=version.number, price=price)
    named = (options.engine or "").lower()
    is_language_model = interface.ready and not interface.inputs
    if named != "triton" and (named or engine or is_language_model):
        if is_for_triton or options.example:
            raise InputError("batching, tensors and --example are for Triton", fix="the engine's own flags, after --")
        return _for_engine(site, version, plain, options, has_gpu, engine)
    if options.arguments or options.host_network or is_language_model:
        raise InputError(
            "Triton takes no further arguments, and needs tensors and a loader for a language model", fix="--engine"
        )
    if not interface.ready and like:
        usage = calling.over(like.usage)
    revision = replace(
        plain,
        usage=_with_tensors(path, usage, version),
        batching=batching,
        example=example,
        registered=version.usage,
        loader_folder=_loader_folder(calling, usage, like),
    )
    return _for_triton(version, revision)


def _is_repository(path: Path) -> bool:
    if (path / "config.pbtxt").exists():
        raise InputError(f"{path} is one model of a Triton repository", fix=f"the folder above it, {path.parent}")
    return model_files.is_repository(path)


def _for_engine(
    site: Site, version: Version, plain: Revision, options: Serving, has_gpu: bool, like: Command | None
) -> ResolvedRevision:
    command, base = commands.for_model(site, version, plain.format, options, has_gpu, like)
    found = ResolvedRevision(version.name, replace(plain, command=command, base=base))
    if not tools.known(site)[command.engine].untried:
        return found
    return found._replace(notes=(f"We have never run {command.engine} on an accelerator.",))


def _with_tensors(path: Path, usage: ModelUsage, version: Version) -> ModelUsage:
    """Return it with every tensor that Triton needs to know, or refuse."""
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


def _for_triton(version: Version, revision: Revision) -> ResolvedRevision:
    # A member's record chooses no program for us to run.
    found = ResolvedRevision(version.name, revision, None if version.project else version.lineage)
    if repository.may_batch(revision) or not revision.batching.max_batch_size:
        return found
    note = f"Not every tensor of {version} has -1 as its first size, so requests are not batched."
    return found._replace(notes=(note,))


def names_an_environment(spec: JobSpec) -> bool:
    return bool(spec.python or spec.conda or spec.module or spec.setup)


def _has(site: Site, python: str, module: str) -> bool:
    return subprocess.run([python, "-c", _HAS, module], env=site.environ, capture_output=True, cwd="/").returncode == 0


def with_python(
    site: Site, revision: Revision, pythons: list[str], engine: TritonInstall | None, is_set_up: bool
) -> Revision:
    """Give it the first of `pythons` with the model's framework. After set-up lines, only the job can tell."""
    if engine is None:
        return revision
    needed = "numpy" if revision.usage.loader else _NEEDS.get(revision.format)
    pythons = [python for python in dict.fromkeys(pythons) if not os.path.isabs(python) or os.path.exists(python)]
    if needed is None or (is_set_up and needed != "onnxruntime"):
        return replace(revision, python=pythons[0])
    if able := next((python for python in filter(os.path.isabs, pythons) if _has(site, python, needed)), None):
        return replace(revision, python=able)
    if engine.kind != "wheel" and repository.native_backend(revision, ("onnxruntime", "pytorch")):
        return replace(revision, python=pythons[0])
    if needed != "onnxruntime":
        fix = "activate its environment, or give --python, --conda or --module"
        raise InputError(f"{revision.model} needs {needed}", f"It is not in {' or '.join(pythons)}.", fix)
    spare = f"{engine.path}/bin/python"
    if is_set_up:
        return replace(revision, python=pythons[0], spare_python=spare)
    return replace(revision, python=spare)
