"""Lay a job's ranks and GPUs out over its nodes. Pure."""

import math
from typing import NamedTuple

from computeai_hpc.common.units import plural
from computeai_hpc.errors import InputError
from computeai_hpc.jobs.planning.partitions import ImpossibleError, Placement
from computeai_hpc.spec.job import JobSpec
from computeai_hpc.spec.launchers import LAUNCHERS


class Layout(NamedTuple):
    """How many ranks, nodes and GPUs a job has. A count is None where Slurm decides, or where the nodes differ."""

    ranks: int
    nodes: int | None
    ranks_per_node: int | None
    gpus: int
    gpus_per_node: int | None

    @property
    def fewest_nodes(self) -> int:
        return self.nodes or 1


def lay_out(placement: Placement, launcher: str) -> Layout:
    """Work out the counts that the user left open from those that the user gave."""
    spec = placement.spec
    nodes, gpus_per_node = _spread_gpus(placement)
    wanted_per_node = _choose_ranks_per_node(spec, launcher, nodes, gpus_per_node)
    nodes = nodes or _count_nodes_for_ranks(spec.ntasks, wanted_per_node)
    if not nodes:
        # The user gave only --ntasks, so Slurm spreads the ranks.
        return Layout(ranks=spec.ntasks or 1, nodes=None, ranks_per_node=None, gpus=0, gpus_per_node=None)
    if placement.gpus and not gpus_per_node:
        _check_uneven(placement, nodes, wanted_per_node)
        ranks = placement.gpus
    else:
        ranks_on_each = wanted_per_node or 1
        ranks = spec.ntasks or nodes * ranks_on_each
    gpus_on_each = gpus_per_node or 0
    return Layout(
        ranks=ranks,
        nodes=nodes,
        ranks_per_node=_divide_ranks(ranks, nodes, spec.ntasks_per_node),
        gpus=placement.gpus or nodes * gpus_on_each,
        gpus_per_node=gpus_per_node,
    )


def _spread_gpus(placement: Placement) -> tuple[int | None, int | None]:
    """Return the number of nodes, and the GPUs on each where that is the same for all."""
    nodes = placement.spec.nodes
    total = placement.gpus
    per_node = placement.gpus_per_node
    if not total:
        return nodes, per_node
    if per_node:
        if total % per_node or (nodes and nodes * per_node != total):
            raise InputError("--gpus, --gpus-per-node and --nodes do not agree", fix="leave out --gpus")
        return total // per_node, per_node
    nodes = nodes or _count_nodes_for_gpus(placement, total)
    _check_spread(placement, total, nodes)
    if total % nodes:
        return nodes, None
    return nodes, total // nodes


def _count_nodes_for_gpus(placement: Placement, gpus: int) -> int:
    """Return the fewest nodes that hold these GPUs, where the cluster has that many nodes of the size."""
    is_private = not placement.is_known and placement.cluster.version
    if is_private and gpus > 1:
        detail = "This site keeps its nodes private, so it is not known how many GPUs a node has."
        raise InputError(f"--gpus {gpus} needs a number of nodes here", detail, "--nodes N")
    kinds = placement.list_kinds()
    sizes = {kind.count_gpus(placement.gpu_type) for kind in kinds} - {0}
    for size in sorted(sizes, reverse=True):
        nodes = math.ceil(gpus / size)
        existing = sum(kind.count for kind in kinds if kind.count_gpus(placement.gpu_type) >= size)
        if nodes <= existing:
            return nodes
    return math.ceil(gpus / max(sizes, default=gpus))


def _check_spread(placement: Placement, gpus: int, nodes: int) -> None:
    most_on_a_node = placement.count_most_gpus() or gpus
    if not nodes <= gpus <= nodes * most_on_a_node:
        title = f"{plural(gpus, 'GPU')} cannot be spread over {plural(nodes, 'node')}"
        detail = f"A node has at most {most_on_a_node}, and each needs at least one."
        raise ImpossibleError(title, detail, f"--nodes {math.ceil(gpus / most_on_a_node)}")


def _choose_ranks_per_node(spec: JobSpec, launcher: str, nodes: int | None, gpus_per_node: int | None) -> int | None:
    traits = LAUNCHERS[launcher]
    if traits.starts_its_own:
        _refuse_more_ranks_than_nodes(spec, nodes or 1)
        return 1
    if spec.ntasks_per_node:
        return spec.ntasks_per_node
    if traits.one_on_each_node and not spec.ntasks:
        return 1
    return gpus_per_node


def _refuse_more_ranks_than_nodes(spec: JobSpec, nodes: int) -> None:
    if (spec.ntasks_per_node or 1) > 1 or (spec.ntasks or 1) > nodes:
        detail = "With --launcher ray or none, which torchrun and accelerate get, there is one rank on each node."
        raise InputError("this command cannot be given a number of ranks", detail, "--launcher torch")


def _count_nodes_for_ranks(ranks: int | None, per_node: int | None) -> int | None:
    if not ranks:
        return 1
    if not per_node:
        return None
    return math.ceil(ranks / per_node)


def _check_uneven(placement: Placement, nodes: int, ranks_per_node: int | None) -> None:
    """Refuse GPUs that do not divide among the nodes, unless each rank brings its own and Slurm places the ranks."""
    asks_by_the_node = placement.profile.gpu_request in ("srun", "none")
    if ranks_per_node or asks_by_the_node or placement.spec.ntasks not in (None, placement.gpus):
        raise InputError(f"{placement.gpus} GPUs do not divide among {nodes} nodes", fix="--nodes N --gpus-per-node M")


def _divide_ranks(ranks: int, nodes: int, most_per_node: int | None) -> int | None:
    """Return the ranks on each node, or None if the nodes cannot all have the same number."""
    has_too_many = most_per_node and ranks > nodes * most_per_node
    if ranks < nodes or has_too_many:
        raise InputError(f"--ntasks {ranks} does not fit {plural(nodes, 'node')}", fix="leave out --ntasks")
    if ranks % nodes:
        return None
    return ranks // nodes
