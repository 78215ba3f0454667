"""From what a user names to what a server loads: the model, and the Python that can load it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.gateway import repository
from computeai_hpc.gateway.records import Batching, Engine, Revision
from computeai_hpc.jobs import addresses, catalogue
from computeai_hpc.jobs.shelves import Shelves
from computeai_hpc.library import readiness
from computeai_hpc.library.models import Calling, Models
from computeai_hpc.serving.options import Serving
from computeai_hpc.sites.site import Site
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.text import is_url
from computeai_hpc.store import purge
from computeai_hpc.store.progress import Watcher
from computeai_hpc.store.records import Lineage, Usage, Version
from computeai_hpc.store.shelf import as_name

_NEEDS = {"onnx": "onnxruntime", "torchscript": "torch", "pt2": "torch", "keras": "keras", "savedmodel": "tensorflow"}
_HAS = "import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))"


class Found(NamedTuple):
    name: str  # for a deployment that is given none
    revision: Revision
    lineage: Lineage | None = None
    notes: tuple[str, ...] = ()


def _is_repository(path: Path) -> bool:
    return path.is_dir() and any(next(path.glob(pattern), None) for pattern in ("*/config.pbtxt", "*/[0-9]*/model.*"))


def _version(site: Site, source: str, calling: Calling, dry_run: bool, watcher: Watcher | None) -> Version:
    shelves, models = Shelves(site, "models"), Models(site)
    catalogue.catch_up(site)
    if os.path.isabs(source) or is_url(source):
        if dry_run:
            raise InputError("a dry run adds nothing to the registry", fix=f"computeai models add {source}")
        return shelves.find(models.add(source, calling=calling, watcher=watcher).reference)
    job = source.partition("/")[0]
    if shelves.own.latest(source.partition("@")[0]) or not (
        site.workspace.named(job) or job.partition("_")[0].isdecimal()
    ):
        return shelves.find(source)
    address = addresses.find(site, source)
    name = as_name(next(address.histories()).job.name)
    for version in shelves.own.versions(name):
        if version.lineage and version.lineage.attempt.startswith(f"{address.id}/"):
            return version
    if dry_run:
        raise InputError("a dry run adds nothing to the registry", fix=f"computeai models add {source}")
    return shelves.find(models.add_of_job(source, watcher=watcher).reference)


def find(
    site: Site,
    source: str,
    calling: Calling,
    options: Serving,
    before: Batching,
    dry_run: bool = False,
    watcher: Watcher | None = None,
    like: Revision | None = None,
) -> Found:
    """`source` is a model, a job, or a full path. `like` is what serves now, if that is a version of the same model."""
    batching, example = options.batching(before), options.example or (like.example if like else None)
    if os.path.isabs(source) and (Path(source) / "config.pbtxt").exists():
        raise InputError(
            f"{source} is one model of a Triton repository", fix=f"the folder above it, {Path(source).parent}"
        )
    if os.path.isabs(source) and _is_repository(Path(source)):
        if batching != before or calling.over(Usage()) != Usage():
            raise InputError(
                "a Triton repository is taken as it is", fix="set batching and tensors in its config.pbtxt"
            )
        return Found(
            as_name(Path(source).name),
            Revision(model=source, path=source, format="repository", batching=batching, example=example),
        )
    version = _version(site, source, calling, dry_run, watcher)
    shelf = Shelves(site, "models").of(version.project)
    if (state := purge.examine(shelf, version, None, 100)).damage:
        raise InputError(f"{version} is not whole", state.damage, state.fix)
    path, usage = (
        shelf.path(version),
        calling.over(like.usage if like and like.model == str(version) else version.usage),
    )
    interface = readiness.interface(path, usage, str(version), strict=True)
    if not interface.ready and like:
        usage = calling.over(like.usage)
        interface = readiness.interface(path, usage, str(version), strict=True)
    if not interface.ready:
        detail = "\n".join(f"It lacks {lack}" for lack in interface.lacks)
        raise InputError(
            f"{version} is not ready to deploy", detail, f"those options here, or to: computeai models set {version}"
        )
    for tensor in (tensor for tensor in (*interface.inputs, *interface.outputs) if tensor.dtype == "bfloat16"):
        raise InputError(
            f'"{tensor.name}" of {version} is bfloat16, which numpy cannot carry',
            fix="export it with float32 inputs and outputs",
        )
    usage = msgspec.structs.replace(usage, inputs=interface.inputs, outputs=interface.outputs)
    revision = Revision(
        model=str(version),
        path=str(path),
        format=interface.format,
        version=version.number,
        usage=usage,
        batching=batching,
        example=example,
        price=version.price,
    )
    fixed = f"Not every tensor of {version} has -1 as its first size, so requests are not batched."
    return Found(
        version.name,
        revision,
        None if version.project else version.lineage,  # a member's record chooses no program for us to run
        (fixed,) * bool(batching.max_batch_size and not repository.is_batched(revision)),
    )


def names_an_environment(spec: JobSpec) -> bool:
    return bool(spec.python or spec.conda or spec.module or spec.setup)


def with_python(site: Site, revision: Revision, pythons: list[str], engine: Engine, is_set_up: bool) -> Revision:
    """The first of `pythons` with the model's framework. After set-up lines, only the job can tell."""
    needed = "numpy" if revision.usage.loader else _NEEDS.get(revision.format)
    is_native = revision.format in ("onnx", "torchscript") and engine.kind != "wheel" and not revision.usage.loader
    pythons = [python for python in dict.fromkeys(pythons) if not os.path.isabs(python) or os.path.exists(python)]
    if needed and not is_native and (not is_set_up or needed == "onnxruntime"):
        known = filter(os.path.isabs, pythons)
        able = next(
            (
                p
                for p in known
                if not subprocess.run(
                    [p, "-c", _HAS, needed], env=site.environ, capture_output=True, cwd="/"
                ).returncode
            ),
            None,
        )
        if able is None and needed != "onnxruntime":
            detail = f"It is not in {' or '.join(pythons)}."
            raise InputError(
                f"{revision.model} needs {needed}",
                detail,
                "activate its environment, or give --python, --conda or --module",
            )
        spare = f"{engine.path}/bin/python"
        if not is_set_up or able:
            return msgspec.structs.replace(revision, python=able or spare)
        return msgspec.structs.replace(revision, python=pythons[0], spare_python=spare)
    return msgspec.structs.replace(revision, python=pythons[0])
