"""Work out from the nodes' samples how long a job's GPUs have been idle. This module is pure.

A GPU that could not be read is never idle.
"""

from typing import NamedTuple

from computeai_hpc.storage.workspace.samples import GpuSample, UsageSample

# A node sends a sample every minute. After a much longer gap it was cut off or suspended, and nothing is known of it.
_LONGEST_GAP = 180


class GpuSeconds(NamedTuple):
    """Seconds that are summed over GPUs. The idle ones are part of the measured ones."""

    measured: float = 0
    idle: float = 0


class _FollowedGpu(NamedTuple):
    last: GpuSample
    idle_seconds: float  # It has been idle for so long without a break.


class _SampledNode(NamedTuple):
    seconds: float  # This is the time of the last sample, by the node's clock.
    heard_at: float  # This is by the supervisor's clock.
    gpus: dict[str, _FollowedGpu]


def _is_idle(gpu: GpuSample, before: _FollowedGpu | None) -> bool:
    """Return whether a GPU did nothing during a sample. A change in its memory shows work that the looks missed."""
    has_same_memory = before is None or before.last.memory == gpu.memory
    return gpu.percent == 0 and has_same_memory and not gpu.is_other_busy


class Idleness:
    """Follows each GPU of one attempt."""

    def __init__(self, gpus: int, nodes: int) -> None:
        """Take how many GPUs the job asked for, and on how many nodes it has some at the least."""
        self.total = GpuSeconds()
        self.has_worked = False
        self.asked = gpus
        self._fewest_nodes = nodes
        self._nodes: dict[str, _SampledNode] = {}

    def take(self, node: str, sample: UsageSample, now: float, is_staging: bool = False) -> None:
        """Add a node's next sample. While the node copies its datasets, its GPUs are not held against the job."""
        # It is not known when a node's first sample began, so that one counts for no time.
        before = self._nodes.get(node, _SampledNode(sample.seconds, now, {}))
        span = sample.seconds - before.seconds
        gpus = {}
        for gpu in sample.gpus:
            earlier = before.gpus.get(gpu.id)
            idle_seconds = 0.0
            if gpu.percent is not None and span <= _LONGEST_GAP:
                idle_span = span if _is_idle(gpu, earlier) else 0
                self.total = GpuSeconds(self.total.measured + span, self.total.idle + idle_span)
                if idle_span and not is_staging:
                    idle_seconds = idle_span + (earlier.idle_seconds if earlier else 0)
            self.has_worked |= bool(gpu.percent)
            gpus[gpu.id] = _FollowedGpu(gpu, idle_seconds)
        self._nodes[node] = _SampledNode(sample.seconds, now, gpus)

    def list_idle_seconds(self, now: float) -> list[float]:
        """Return for how long each known GPU has been idle, the shortest first.

        A job may be shown more GPUs than it asked for. It is then judged by the busiest ones.
        """
        seconds = (gpu.idle_seconds for node in self._list_live_nodes(now) for gpu in node.gpus.values())
        return sorted(seconds)[: self.asked]

    def count_seconds_all_idle(self, now: float) -> float:
        """Return for how long every GPU on every node is known to have been idle."""
        seconds = self.list_idle_seconds(now)
        if len(seconds) < self.asked or len(self._list_live_nodes(now)) < self._fewest_nodes:
            return 0
        return min(seconds, default=0)

    def _list_live_nodes(self, now: float) -> list[_SampledNode]:
        return [node for node in self._nodes.values() if node.gpus and now - node.heard_at <= _LONGEST_GAP]
