"""Choose a build for the site's GPUs, from a login node that may have none.

Builds go by PyTorch's names, such as cpu, cu126, cu130 and rocm6.4.
"""

import os
import re
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.cluster.site.profile import GpuType
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.spec.plan import Resources

_AMD = re.compile(r"(?<![a-z])mi\d{2,3}|instinct|radeon|gfx\d|^amd$")
_BEFORE_TURING = re.compile(r"[vp]100|volta|pascal|titan.?[vx]|gtx.?10|(?<![a-z0-9])(p40|k[248]0|m[46]0|1080)")
_BLACKWELL = re.compile(r"blackwell|rtx.?(pro|50[5-9]0)|(?<![a-z0-9])g?b[123]00")
# These are the first drivers that run each major release of CUDA.
_DRIVER_FOR_12 = 525
_DRIVER_FOR_13 = 580


class Gpu(NamedTuple):
    name: str  # It is "" where the site names none.
    builds: list[str]  # These may run on it. The surest comes first.
    reason: str  # This sentence says why other builds cannot.


class _LoginNode(NamedTuple):
    driver: int | None
    gpus: list[str]


def gpu_named(name: str, driver: int | None) -> Gpu:
    """Work out from a GPU's name, and from NVIDIA's driver if that is known, which builds may run on the GPU."""
    name = name.lower()
    if _AMD.search(name):
        return Gpu(name, ["rocm7.2" if "mi35" in name else "rocm6.4"], f"The GPUs are AMD's ({name}).")
    return _describe_nvidia_gpu(name, driver)


def _describe_nvidia_gpu(name: str, driver: int | None) -> Gpu:
    old_driver = f"NVIDIA's driver here is {driver}, and CUDA 13 needs {_DRIVER_FOR_13}."
    if driver and driver < _DRIVER_FOR_12:
        return Gpu(name, ["cu118"], old_driver)
    if _BEFORE_TURING.search(name):
        return Gpu(name, ["cu126"], f"CUDA 13 has no code for {name} GPUs.")
    is_blackwell = bool(_BLACKWELL.search(name))
    if driver and driver < _DRIVER_FOR_13:
        return Gpu(name, ["cu128" if is_blackwell else "cu126"], old_driver)
    if is_blackwell:
        return Gpu(name, ["cu130"], f"CUDA 12.6 has no code for {name} GPUs.")
    # A new driver runs both builds. A driver that is unknown may run only the older build.
    return Gpu(name, ["cu130", "cu126"] if driver else ["cu126", "cu130"], "The GPUs are NVIDIA's.")


def _examine_login_node(site: Site, gpus: int | None) -> _LoginNode:
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, env=site.environ, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        log.debug("nvidia-smi gives no answer here: %s", error)
        output = ""
    found = re.findall(r"^(\d+)\.[\d.]+, (.+)$", output, re.MULTILINE)
    if found:
        return _LoginNode(int(found[0][0]), [name for _, name in found])
    # Many laptops have this device of AMD's for their graphics alone, so it counts only if the job asks for GPUs.
    has_amd = gpus and os.path.exists("/dev/kfd")
    return _LoginNode(None, ["amd"] if has_amd else [])


def _is_of_type(asked: Resources, rule: GpuType) -> bool:
    """Return whether the job has all that the profile adds for this type."""
    # A job may name another partition of the same type, so that counts only where nothing else tells the type.
    partition = None if rule.account_suffix or rule.constraint else rule.partition
    if not (asked.account or "").endswith(rule.account_suffix) or partition not in (None, asked.partition):
        return False
    return not rule.constraint or rule.constraint in re.split(r"[^\w.-]+", asked.constraint or "")


def _list_types_in_profile(site: Site, asked: Resources | None) -> list[str]:
    rules = site.profile.gpu_types
    if rules and asked and asked.gpu_types:
        return asked.gpu_types
    return [name for name, rule in rules.items() if asked and _is_of_type(asked, rule)] or list(rules)


def _narrow(kinds: list[NodeKind], is_wanted: Callable[[NodeKind], bool]) -> list[NodeKind]:
    """Return the wanted kinds of node, or all of them if none is wanted."""
    return list(filter(is_wanted, kinds)) or kinds


def _list_gpu_nodes(site: Site, asked: Resources | None) -> list[NodeKind]:
    """Return the kinds of node with GPUs that the job may get."""
    cluster = site.cluster()
    kinds = [kind for kind in cluster.nodes if kind.gpus]
    if asked is None:
        return kinds
    if not cluster.submit_filter:  # A filter may move the job to another partition.
        in_partition = cluster.nodes_in(cluster.partitions_for(asked.partition))
        kinds = _narrow(kinds, lambda kind: kind in in_partition)
    features = set(re.split("[&,]", asked.constraint or ""))
    return _narrow(kinds, lambda kind: features <= set(kind.features))


def _find_gpu_in_features(kind: NodeKind) -> str:
    """Return the feature that names a node's GPU, or "". Some sites name the GPU nowhere else."""
    for feature in map(str.lower, kind.features):
        # The feature "amd" is of the processor.
        if feature != "amd" and any(pattern.search(feature) for pattern in (_AMD, _BEFORE_TURING, _BLACKWELL)):
            return feature
    return ""


def _list_types_in_slurm(site: Site, asked: Resources | None) -> list[str]:
    if asked and asked.gpu_type:
        return [asked.gpu_type]
    if asked and asked.gpu_types:
        return asked.gpu_types
    names = []
    for kind in _list_gpu_nodes(site, asked):
        names += [name or _find_gpu_in_features(kind) for name, _ in kind.gpus]
    return list(dict.fromkeys(names))


class Hardware:
    """The GPUs of the site, and those of them that a job may get."""

    def __init__(self, site: Site, gpus: int | None = None, asked: Resources | None = None) -> None:
        """Find the GPUs. `gpus` is the job's count, or None if that is not known. `asked` narrows down their type."""
        self._site = site
        self._login = _examine_login_node(site, gpus)
        self.wants_gpus = gpus != 0
        self.of_site = self._list_gpus(None)
        self.of_job = self._list_gpus(asked)
        if not self.of_job and (gpus or site.profile.torch_build):
            self.of_job = [self._describe_gpu("")]

    def _list_gpus(self, asked: Resources | None) -> list[Gpu]:
        names = _list_types_in_profile(self._site, asked) or _list_types_in_slurm(self._site, asked)
        if not any(names):
            names = self._login.gpus or names
        return list(map(self._describe_gpu, names))

    def _describe_gpu(self, name: str) -> Gpu:
        profile = self._site.profile
        build = profile.gpu_types.get(name, GpuType()).torch_build or profile.torch_build
        if build is None:
            return gpu_named(name, self._login.driver)
        which = f"{name} GPUs" if name else "GPUs"
        return Gpu(name, [build], f"The site's settings say that its {which} need {build} (torch_build).")

    def builds(self) -> list[str]:
        """Return the builds to try, in order. Those that suit the whole site come first, so that tools share one."""
        if not self.of_job:
            return ["cpu"]
        usual = next((gpu for gpu in self.of_job if gpu.name == self._site.profile.default_gpu_type), self.of_job[0])
        # Where no build suits all that the job may get, the check in the job tells of a mismatch.
        suitable = [build for build in usual.builds if _suits_all(build, self.of_job)] or usual.builds
        ranked = sorted(suitable, key=lambda build: not _suits_all(build, self.of_site))
        # A job with no GPUs must not fail because the build for them is out of reach.
        return ranked if self.wants_gpus else list(dict.fromkeys([*ranked, "cpu"]))

    def can_use(self, build: str) -> bool:
        """Return whether an installed build will do. Every build of PyTorch runs on the CPU."""
        if not self.wants_gpus or not self.of_job:
            return True
        return any(_is_alike(build, suitable) for suitable in self.builds())

    def objection_to_cuda(self, release: int) -> str | None:
        """Say why that major release of CUDA certainly cannot run on any GPU that the job may get."""
        if not self.of_job:
            return "No GPU was found here."
        if any(build.startswith(f"cu{release}") for gpu in self.of_job for build in gpu.builds):
            return None
        return self.of_job[0].reason


def _suits_all(build: str, gpus: list[Gpu]) -> bool:
    return all(build in gpu.builds for gpu in gpus)


def _is_alike(one: str, other: str) -> bool:
    """Return whether two builds support the same GPUs and drivers, as all builds for CUDA 13 do."""
    return one == other or one[:4] == other[:4] == "cu13"
