"""Explain that no node has the GPUs which a job asks for, and suggest a request that the cluster can meet. Pure."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind
from computeai_hpc.common.units import Gpus, plural


@dataclass(frozen=True)
class GpuShortage:
    """A request for GPUs, and the nodes that cannot meet it."""

    gpu_type: str | None
    total: int | None
    per_node: int | None
    flag: str  # The user asked with this option.
    nodes: int | None
    constraint: str | None
    where: str  # This names the job's partitions.
    kinds: list[NodeKind]  # These are all the nodes of those partitions.
    other_partitions: list[str]  # These could meet the request.

    @cached_property
    def _stock(self) -> Counter[tuple[str, int]]:
        """Return the number of nodes for each type of GPU and its count on a node."""
        stock: Counter[tuple[str, int]] = Counter()
        for kind in self.kinds:
            stock.update(dict.fromkeys(kind.gpus, kind.count))
        return stock

    @cached_property
    def _counts_of_type(self) -> list[int]:
        """Return how many GPUs of the wanted type the nodes have, for the nodes that have any."""
        return [count for name, count in self._stock if self.gpu_type is None or name.lower() == self.gpu_type.lower()]

    def describe_request(self) -> str:
        """Return the error's title, which names the part of the request that no node meets."""
        wanted = f"{self.gpu_type} GPUs" if self.gpu_type else "GPUs"
        if self._counts_of_type and max(self._counts_of_type) < (self.per_node or 0):
            wanted = f"{self.per_node} {wanted}"
        elif self._counts_of_type:
            wanted += f" and the features {self.constraint}"
        return f"no node in {self.where} has {wanted}"

    def describe_stock(self) -> str:
        """Return the error's detail, which lists the GPUs that there are."""
        offers = []
        for (name, count), nodes in self._stock.items():
            offers.append(f"{name or 'GPUs'} ({plural(nodes, 'node')}, {count} each)")
        return f"It has {' and '.join(offers) or 'no GPUs'}."

    def suggest(self) -> str:
        """Return the options of a request that the cluster can meet."""
        if self.other_partitions:
            return " or ".join(f"--partition {name}" for name in self.other_partitions[:4])
        most = max(self._counts_of_type, default=0)
        if most >= (self.per_node or 1):
            return "another --constraint"
        if most:
            return self._suggest_more_nodes(most)
        if not self._stock:
            return f"leave out {self.flag}"
        if any(self.gpu_type in kind.features for kind in self.kinds):
            return f"--constraint {self.gpu_type} {self.flag} {self._count}"
        return self._suggest_other_type()

    @property
    def _count(self) -> int:
        return self.per_node or self.total or 1

    def _suggest_more_nodes(self, per_node: int) -> str:
        asked_nodes = self.nodes or 1
        wanted = math.ceil(self._count * asked_nodes / per_node)
        existing = sum(kind.count for kind in self.kinds if kind.count_gpus(self.gpu_type) >= per_node)
        return f"--nodes {min(wanted, existing)} --gpus-per-node {Gpus(per_node, self.gpu_type)}"

    def _suggest_other_type(self) -> str:
        typed = (self.gpu_type or "").lower()

        def count_shared_letters(name: str) -> int:
            return sum(letter in typed for letter in name.lower())

        nearest_type = max((name for name, _ in self._stock), key=count_shared_letters)
        count = self._count
        if self.per_node:
            most = max(on_node for name, on_node in self._stock if name == nearest_type)
            count = min(count, most)
        return f"{self.flag} {Gpus(count, nearest_type or None)}"
