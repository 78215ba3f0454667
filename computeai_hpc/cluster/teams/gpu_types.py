"""Find out which GPUs a run had, where Slurm's accounting does not record their type."""

import os
from collections import Counter
from functools import cache, cached_property

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm import discovery, tres
from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.common import log
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.plan import Resources
from computeai_hpc.storage.workspace.history import JobRecords


class GpuTypes:
    """Completes the resources of one run after another, and remembers the jobs and nodes that it has looked up."""

    def __init__(self, site: Site) -> None:
        self.doubtful = 0  # So many runs were taken at the dearest type that they may have had.
        self._site = site
        self._prices = site.profile.prices
        self._has_typed_prices = any(name.startswith("gpu:") for name in self._prices)
        self._records = cache(self._read_records)
        self._node_names = cache(lambda nodes: discovery.host_names(nodes, site.environ))

    def complete_resources(self, run: AccountingRun) -> tres.Amounts:
        """Return what Slurm has recorded of a run, completed from the job's own request or from its nodes."""
        recorded = run.resources
        typed = sum(amount for name, amount in recorded.items() if name.startswith("gpu:"))
        untyped = recorded.get("gpu", 0) - typed
        needs_types = untyped > 0 and self._has_typed_prices
        if "gpu" in recorded and not needs_types:
            return recorded
        requested = self._read_requested_gpus(run)
        if len(requested) > 1:  # The request names a type beside its count.
            return recorded | requested
        untyped = untyped or requested.get("gpu", 0)
        if not untyped or not self._has_typed_prices:
            return requested | recorded
        return self._guess_from_nodes(run, untyped) | requested | recorded

    def _guess_from_nodes(self, run: AccountingRun, gpus: float) -> tres.Amounts:
        """Spread a run's GPUs evenly over its nodes, and take each at the dearest type that its node has."""
        nodes = self._node_names(run.nodes)
        types_of_nodes = [self._types_by_node.get(node) or self._all_types for node in nodes]
        if any(len(set(map(self._price, types))) > 1 for types in types_of_nodes):
            self.doubtful += 1
        dearest = Counter(max(types, key=self._price) for types in types_of_nodes)
        return {f"gpu:{gpu_type}": gpus * count / len(nodes) for gpu_type, count in dearest.items()}

    def _price(self, gpu_type: str) -> float:
        return self._prices.get(f"gpu:{gpu_type}", self._prices.get("gpu", 0))

    @cached_property
    def _types_by_node(self) -> dict[str, list[str]]:
        return discovery.gpu_types_by_node(self._site.environ)

    @cached_property
    def _all_types(self) -> list[str]:
        return [gpu_type for types in self._types_by_node.values() for gpu_type in types] or [""]

    def _read_records(self, job_id: str) -> JobRecords | None:
        try:
            return JobRecords(self._site.workspace.job(job_id))
        except (ComputeAIError, OSError) as error:
            log.debug("the job %s is removed or damaged, so its request is unknown: %s", job_id, error)
            return None

    def _read_requested_gpus(self, run: AccountingRun) -> tres.Amounts:
        """Return the GPUs that one of the user's own jobs was quoted for, and nothing for any other job."""
        parent, job_id = os.path.split(run.folder)
        if parent != str(self._site.workspace.jobs):
            return {}
        records = self._records(job_id)
        is_heterogeneous = "+" in run.job
        if records is None or is_heterogeneous:
            return {}
        before_run = [submission for submission in records.submissions.values() if submission.time <= run.start + 1]
        submission = before_run[-1] if before_run else records.submissions[min(records.submissions)]
        asked = submission.plan.allocation
        needs = quota.count_needs([asked]) | self._count_by_type(run, asked)
        return {name: amount for name, amount in needs.items() if name.startswith("gpu") and amount}

    def _count_by_type(self, run: AccountingRun, asked: Resources) -> tres.Amounts:
        """Return the GPUs of a run that could take several types, if each of its nodes has one type with a price."""
        if len(asked.gpu_types) == 1 and f"gpu:{asked.gpu_types[0]}" in self._prices:
            return {f"gpu:{asked.gpu_types[0]}": asked.gpus}
        if not asked.nodes_by_type:
            return {}
        nodes = set(self._node_names(run.nodes))
        counts = {
            f"gpu:{name}": len(nodes.intersection(self._node_names(of_type)))
            for name, of_type in asked.nodes_by_type.items()
            if of_type and f"gpu:{name}" in self._prices
        }
        if not nodes or sum(counts.values()) != len(nodes):
            return {}
        return {name: asked.gpus * count / len(nodes) for name, count in counts.items()}
