"""Find out which GPUs a run had, where Slurm's accounting does not record their type."""

import os
from collections import Counter
from contextlib import suppress
from functools import cache, cached_property

from computeai_hpc.cluster import quota
from computeai_hpc.cluster.schedulers.slurm import discovery, tres
from computeai_hpc.cluster.schedulers.slurm.accounting import AccountingRun
from computeai_hpc.cluster.site.site import Site
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.storage.workspace.history import JobRecords


class GpuTypes:
    def __init__(self, site: Site) -> None:
        self.doubtful = 0  # So many runs were taken at the dearest type that they may have had.
        self._site = site
        self._prices = site.profile.prices
        self._has_typed_prices = any(name.startswith("gpu:") for name in self._prices)
        self._records = cache(self._read_records)
        self._hosts = cache(lambda nodes: discovery.host_names(nodes, site.environ))

    def resources_of(self, run: AccountingRun) -> tres.Amounts:
        """Return what Slurm recorded, completed from the job's own request or from its nodes."""
        recorded = run.resources
        typed = sum(amount for name, amount in recorded.items() if name.startswith("gpu:"))
        untyped = recorded.get("gpu", 0) - typed
        if "gpu" in recorded and not (untyped > 0 and self._has_typed_prices):
            return recorded
        asked = self._asked(run)
        if len(asked) > 1:
            return recorded | asked
        untyped = untyped or asked.get("gpu", 0)
        if not untyped or not self._has_typed_prices:
            return asked | recorded
        hosts = self._hosts(run.nodes)
        types = [self._by_node.get(host) or self._all_types for host in hosts]
        self.doubtful += any(len(set(map(self._price, names))) > 1 for names in types)
        dearest = Counter(f"gpu:{max(names, key=self._price)}" for names in types)
        return {name: untyped * count / len(hosts) for name, count in dearest.items()} | asked | recorded

    def _price(self, gpu_type: str) -> float:
        return self._prices.get(f"gpu:{gpu_type}", self._prices.get("gpu", 0))

    @cached_property
    def _by_node(self) -> dict[str, list[str]]:
        return discovery.gpu_types_by_node(self._site.environ)

    @cached_property
    def _all_types(self) -> list[str]:
        return [name for names in self._by_node.values() for name in names] or [""]

    def _read_records(self, job_id: str) -> JobRecords | None:
        with suppress(ComputeAIError, OSError):
            return JobRecords(self._site.workspace.job(job_id))
        return None

    def _asked(self, run: AccountingRun) -> tres.Amounts:
        """Return the GPUs that one of the user's own jobs was quoted for."""
        top, job_id = os.path.split(run.folder)
        records = self._records(job_id) if top == str(self._site.workspace.jobs) else None
        if records is None or "+" in run.job:
            return {}
        earlier = [one for one in records.submissions.values() if one.time <= run.start + 1]
        submission = earlier[-1] if earlier else records.submissions[min(records.submissions)]
        needs = quota.needs([submission.plan.allocation])
        return {name: amount for name, amount in needs.items() if name.startswith("gpu") and amount}
