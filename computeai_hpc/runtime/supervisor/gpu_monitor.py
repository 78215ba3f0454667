"""All that an attempt does with the samples of its GPUs: the flag, the ending, and the summary for its project."""

import os
import threading
import time
from collections.abc import Callable

from computeai_hpc.common import log
from computeai_hpc.runtime.supervisor.attempt import Attempt
from computeai_hpc.runtime.supervisor.gpu_watch import GpuWatch
from computeai_hpc.runtime.supervisor.idleness import Idleness
from computeai_hpc.runtime.supervisor.project_summary import start_summary
from computeai_hpc.storage.workspace.samples import UsageSample


class GpuMonitor:
    """Takes the nodes' samples. Call `finish` when the attempt begins to end, and `close` once it has."""

    def __init__(self, attempt: Attempt, gpus: int, nodes: int, warn: Callable[[str], None]) -> None:
        rules = attempt.plan.idle
        self._attempt = attempt
        self._idleness = Idleness(gpus, nodes)
        self._watch = GpuWatch(rules, self._idleness, attempt.record, warn)
        self._summary = start_summary(rules.project_folder, attempt.allocation.slurm_id, self._idleness)

    def take(self, node: str, sample: UsageSample, is_staging: bool = False) -> None:
        self._idleness.take(node, sample, self._attempt.seconds, is_staging)

    def check(self) -> bool:
        """Raise or clear the flag, and return whether the attempt must end."""
        return self._watch.check(self._attempt.seconds)

    def finish(self) -> None:
        if self._summary:
            self._summary.finish()

    def close(self) -> None:
        if self._summary:
            self._summary.close()


def watch_own_node(attempt: Attempt) -> GpuMonitor | None:
    """Sample the GPUs of the supervisor's own node, for a user's sbatch script, which has no launchers to do that."""
    count = os.environ.get("SLURM_GPUS_ON_NODE", "")
    if not count.isdecimal() or not int(count):
        return None
    from computeai_hpc.runtime.rank.gpus import GpuReader
    from computeai_hpc.runtime.rank.sampler import Sampler

    monitor = GpuMonitor(attempt, int(count), nodes=1, warn=log.debug)

    def take(sample: UsageSample) -> None:
        monitor.take(sample.host, sample)
        monitor.check()

    sampler = Sampler(attempt.folder.usage(0), [os.getpid()], GpuReader([os.environ], {}), os.environ, time.monotonic())
    threading.Thread(target=sampler.run, args=(take,), daemon=True).start()
    return monitor
