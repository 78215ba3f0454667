"""Choose a Python that can load a model, or set one up for a model of timm, Transformers or sentence-transformers."""

import os
import subprocess
from pathlib import Path

from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common.progress import ProgressMeter
from computeai_hpc.errors import InputError
from computeai_hpc.registry.tools import environments, tools
from computeai_hpc.spec.plan import Resources
from computeai_hpc.storage.versions import hub_models

TOOL = "hub-models"
_FRAMEWORKS = {
    "onnx": "onnxruntime",
    "torchscript": "torch",
    "pt2": "torch",
    "pytorch_export": "torch",
    "keras_export": "keras",
    "keras": "keras",
    "savedmodel": "tensorflow",
}
# Each is a module's name. Where an old release will not do, the package's name and least release follow.
_LIBRARIES = {
    "timm": "timm:timm:1.0.16",
    "transformers": "transformers:transformers:4.47",
    "sentence-transformers": "sentence_transformers:sentence-transformers:3.3",
}
_DECODERS = {"image": ["PIL:pillow:10"], "audio": ["soundfile", "soxr"]}
_CHECK = """
import importlib.metadata, importlib.util, re, sys
def numbers(release):
    return [int(part) for part in re.findall(r"\\d+", release)]
for need in sys.argv[1:]:
    module, *least = need.split(":")
    if not importlib.util.find_spec(module):
        sys.exit(1)
    if least and numbers(importlib.metadata.version(least[0])) < numbers(least[1]):
        sys.exit(1)
"""


def list_needs(path: Path, model_format: str, loader: str | None) -> list[str]:
    """Return what a Python must have to load a model that is ready to deploy."""
    if loader:
        return ["numpy"]
    if model_format in _FRAMEWORKS:
        return [_FRAMEWORKS[model_format]]
    model = hub_models.recognise(path) if model_format == "huggingface" else None
    if model is None:
        return []
    needs = ["torch", _LIBRARIES[model.library], *_DECODERS.get(model.inputs[0].name, ())]
    if model.wraps_timm:
        needs.append(_LIBRARIES["timm"])
    return needs


def _describe(need: str) -> str:
    module, *least = need.split(":")
    return ">=".join(least) or module


def find_able(site: Site, pythons: list[str], needs: list[str]) -> str | None:
    """Return the first of these Pythons that has all that is needed. Nothing is imported, so that is quick."""
    for python in pythons:
        if os.path.isabs(python) and os.path.exists(python):
            check = subprocess.run([python, "-c", _CHECK, *needs], env=site.environ, capture_output=True, cwd="/")
            if check.returncode == 0:
                return python
    return None


def _get_python(place: tools.ToolInstall) -> str:
    if place.programs is None:
        raise InputError(f"the profile's {TOOL} is an image, and such a model runs on the host", fix="--python")
    return f"{place.programs}/python"


def choose(site: Site, label: str, needs: list[str], pythons: list[str], is_named: bool) -> str:
    """Return the first of `pythons` that can load a model, or else one of our own, which `prepare` then sets up.

    If the user has named the Python, no other takes its place.
    """
    if able := find_able(site, pythons, needs):
        return able
    if not is_named and any(library in needs for library in _LIBRARIES.values()):
        return _get_python(tools.provided(site, TOOL) or tools.unfitted(site, TOOL))
    title = f"{label} needs {', '.join(map(_describe, needs))}"
    fix = "activate its environment, or give --python, --conda or --module"
    raise InputError(title, f"It is not in {' or '.join(pythons)}.", fix)


def is_ours(site: Site, python: str) -> bool:
    """Return whether a Python is the one that we set up for the hubs' models."""
    programs = Path(python).parent
    return environments.is_ours(site.workspace, str(programs)) and programs.parent.name.startswith(f"{TOOL}-")


def prepare(site: Site, python: str, meter: ProgressMeter | None, gpus: int, asked: Resources | None) -> str:
    """Return a chosen Python, ready for so many GPUs. Ours is set up if it is missing, or if a purge has damaged it.

    Without a meter, nothing is set up.
    """
    if not is_ours(site, python):
        return python
    if meter is None:
        return _get_python(tools.find(site, TOOL, gpus, asked))
    return _get_python(tools.prepare(site, TOOL, meter, gpus, asked))


def provide(
    site: Site,
    label: str,
    needs: list[str],
    pythons: list[str],
    *,
    is_named: bool,
    meter: ProgressMeter | None,
    gpus: int,
    asked: Resources | None = None,
) -> str:
    """Do as `choose` and then as `prepare`, for a job whose GPUs are known."""
    return prepare(site, choose(site, label, needs, pythons, is_named), meter, gpus, asked)
