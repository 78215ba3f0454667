"""Plan a job for each of its types of GPU in each of its partitions alone, and keep those where it can run. Pure."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.cluster.schedulers.slurm.discovery import ClusterFacts
from computeai_hpc.cluster.site.profile import Profile
from computeai_hpc.common.units import parse_duration, plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning import gpu_types
from computeai_hpc.jobs.planning.gpu_types import NamedType
from computeai_hpc.jobs.planning.partitions import ImpossibleError, Placement
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.plan import Resources


class Place(NamedTuple):
    """A type of GPU in a partition. Either is None if the user has named none."""

    gpu_type: NamedType | None
    partition: str | None

    def narrow(self, spec: JobSpec) -> JobSpec:
        """Return the request for this place alone."""
        spec = replace(spec, partition=self.partition)
        return gpu_types.ask_for(spec, self.gpu_type) if self.gpu_type else spec


class Candidates(NamedTuple):
    """What the job would ask for in each place where it can run, and why it cannot run in the others."""

    fitting: dict[Place, Resources]
    refused: dict[Place, InputError]

    def list_notes(self) -> list[str]:
        """Return a note for each type and each partition that the user has named, and that is of no use."""
        types = {place.gpu_type for place in self.fitting}
        partitions = {place.partition for place in self.fitting}
        reasons: dict[str, InputError] = {}
        for place, error in sorted(self.refused.items(), key=lambda pair: _is_only_absent(pair[1])):
            if place.gpu_type and place.gpu_type not in types:
                reasons.setdefault(place.gpu_type.name, error)
            elif place.partition not in partitions:
                reasons.setdefault(f'partition "{place.partition}"', error)
        return [f"Leaving out {what}: {_explain(error, what)}" for what, error in reasons.items()]

    def choose_refusal(self) -> InputError:
        """Return the most telling reason why the job can run nowhere."""
        return min(self.refused.values(), key=_is_only_absent)


def _is_only_absent(error: InputError) -> bool:
    """Return whether a refusal says no more than that a partition lacks a type, which another partition may have."""
    return error.title.startswith("no node") and error.title.endswith("GPUs") and error.fix.startswith("--partition")


def _explain(error: InputError, what: str) -> str:
    if what.startswith("partition"):
        title = error.title.replace(f"the limit of {what}", "its limit").replace(what, "it")
        return f"{title}."
    if _is_only_absent(error):
        return f"the job's partitions have no such nodes. These have some: {_list_suggested(error)}."
    return f"{error.title}."


def _list_suggested(error: InputError) -> str:
    return ", ".join(error.fix.removeprefix("--partition ").split(" or --partition "))


def list_places(types: list[NamedType], partitions: list[str], profile: Profile, cluster: ClusterFacts) -> list[Place]:
    """Return each type in each partition. With no partitions named, a type has the one that it would get alone."""
    if not types:
        return [Place(None, partition) for partition in partitions]
    if partitions:
        return [Place(gpu_type, partition) for gpu_type in types for partition in partitions]
    return [Place(gpu_type, _find_own_partition(gpu_type, profile, cluster)) for gpu_type in types]


def _find_own_partition(gpu_type: NamedType, profile: Profile, cluster: ClusterFacts) -> str | None:
    """Return the open partition that is named after a type, if nothing else says where to look for the type."""
    if profile.partitions or profile.routes_jobs or gpu_type.partitions:
        return None
    having = [one for one in cluster.partitions if any(map(gpu_type.is_on, cluster.nodes_in([one])))]
    if any(partition.default for partition in having):
        return None
    names = [partition.name for partition in having if partition.open and gpu_type.name in partition.name.lower()]
    # The longer names are those of its variants, such as gpu-a100-dev.
    shortest = min(names, key=len, default="")
    return shortest if names and all(name.startswith(shortest) for name in names) else None


def find(spec: JobSpec, places: list[Place], fit: Callable[[JobSpec], Resources]) -> Candidates:
    """Fit the job to each place, on the number of nodes that suits the most places. `fit` raises InputError."""
    first_try = _try_each(spec, places, fit)
    counts = {asked.nodes for asked in first_try.fitting.values()}
    if len(counts) <= 1:
        return first_try
    tries = [_try_each(replace(spec, nodes=count), places, fit) for count in sorted(filter(None, counts))]
    return max(tries, key=lambda tried: len(tried.fitting))


def _try_each(spec: JobSpec, places: list[Place], fit: Callable[[JobSpec], Resources]) -> Candidates:
    found = Candidates({}, {})
    for place in places:
        try:
            asked = fit(place.narrow(spec))
            _check_place(spec, place, asked)
        except InputError as error:
            found.refused[place] = error
        else:
            found.fitting[place] = asked
    return found


def _check_place(spec: JobSpec, place: Place, asked: Resources) -> None:
    gpu_type = place.gpu_type
    if gpu_type and not gpu_type.may_be_in(asked.partition):
        title = f'no node in partition "{asked.partition}" has {gpu_type.name} GPUs'
        raise ImpossibleError(title, fix=f"--partition {gpu_type.partitions[0]}")
    if not spec.time or not spec.time_min or not asked.seconds:
        return
    shortest = min(parse_duration(spec.time_min, "--time-min"), parse_duration(spec.time, "--time"))
    if asked.seconds < shortest:
        title = f'--time-min {spec.time_min} is over the limit of partition "{asked.partition}"'
        raise ImpossibleError(title, fix="a shorter --time-min")


def check_qos(placement: Placement, asked: Resources) -> None:
    """Refuse more GPUs of a type than the QOS allows. Slurm would not hold a request without a type to that limit."""
    resource = f"gpu:{(asked.gpu_type or '').lower()}"
    for qos in placement.list_qos_limits(placement.partitions):
        most = min(qos.per_job.get(resource, math.inf), qos.per_user.get(resource, math.inf))
        if asked.gpus > most:
            title = f"the job's QOS allows {plural(int(most), f'{asked.gpu_type} GPU')}"
            raise ImpossibleError(title, fix="fewer GPUs, or another --qos")
