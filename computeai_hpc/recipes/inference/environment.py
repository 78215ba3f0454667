"""Choose the resources of an `infer` job, and the Python in which its model runs."""

import os
from pathlib import Path

from msgspec.structs import replace

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import flavors, plan, program
from computeai_hpc.recipes import tool_job
from computeai_hpc.registry import model_python
from computeai_hpc.registry.tools import tools
from computeai_hpc.spec.job import JobSpec, overlay
from computeai_hpc.storage.inference.records import ModelSettings

_ONNX = "onnxruntime"


def for_language_model(
    site: Site, given: JobSpec, settings: ModelSettings, where: Path, meter: ProgressMeter | None
) -> JobSpec:
    """Return the job in the environment of the engine `transformers`, or for an adapter in that of `eval`."""
    has_adapter = settings.generation and settings.generation.adapter
    spec = tool_job.add_environment(site, "lm-eval" if has_adapter else "transformers", given, where, meter)
    if spec.image:
        raise InputError("infer runs a model on the host, and the profile has an image for it", fix="--python")
    if spec.python:
        return replace(spec, python=program.find_python(spec, where, site.environ))
    return spec


def _provide_onnxruntime(site: Site, gpus: int, meter: ProgressMeter | None) -> str | None:
    if gpus:
        raise InputError("no Python of yours has onnxruntime-gpu", fix="--python with one that has; or --gpus 0")
    place = tools.prepare(site, _ONNX, meter, gpus=0) if meter else tools.find(site, _ONNX, gpus=0)
    return place.programs and f"{place.programs}/python"


def for_runner(
    site: Site,
    given: JobSpec,
    earlier: JobSpec,
    label: str,
    settings: ModelSettings,
    where: Path,
    meter: ProgressMeter | None,
) -> JobSpec:
    """Return the job with a Python that can load the model. `earlier` is where the model was trained or is served."""
    is_named = tool_job.names_environment(given)
    if not is_named:
        given = overlay(replace(earlier, python=None), given)
    spec = tool_job.add_resources(site, tool_job.add_project_defaults(site, given, where), where, tool_job.ON_CPUS)
    site_settings = plan.read_settings(site, where, site.environ)
    combined = replace(flavors.combine_options(site_settings, spec), launcher="none")
    site = plan.choose_site(site, site_settings, combined)
    asked = plan.resources(site, site_settings, combined).allocation
    if asked.gpus > 1:
        detail = "The model runs on one GPU, and each shard has the resources that you ask for."
        raise InputError(
            f"{asked.gpus - 1} of the {asked.gpus} GPUs would be idle", detail, f"--gpus 1 --shards {asked.gpus}"
        )
    pythons = [program.find_python(combined, where, site.environ)]
    if (
        earlier.python
        and not is_named
        and (os.path.exists(earlier.python) or model_python.is_ours(site, earlier.python))
    ):
        pythons.insert(0, earlier.python)
    if combined.conda or combined.module or combined.setup:  # Only the job can tell what is installed.
        return replace(spec, python=pythons[0] if os.path.isabs(pythons[0]) else spec.python)
    needs = model_python.list_needs(Path(settings.path), settings.format, settings.loader)
    gpus = int(asked.has_gpu)
    if needs == [_ONNX] and not is_named and not model_python.find_able(site, pythons, needs):
        return replace(spec, python=_provide_onnxruntime(site, gpus, meter))
    python = model_python.provide(site, label, needs, pythons, is_named=is_named, meter=meter, gpus=gpus, asked=asked)
    return replace(spec, python=python, clusters=site.cluster_name)
