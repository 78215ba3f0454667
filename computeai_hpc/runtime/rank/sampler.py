"""Sample what a job uses on one node."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.common.units import MEGABYTE
from computeai_hpc.runtime.rank import memory, processes
from computeai_hpc.runtime.rank.gpus import GpuReader
from computeai_hpc.storage.workspace.samples import GpuSample, UsageSample

_LONGEST_SPAN = 60.0
_LONGEST_GAP = 10.0  # The driver tells only of the last second or less, so a long span needs several looks.
_MEMORY_TAKES = 0.02  # Reading the pages of large processes is slow, and may have this share of one CPU.
_LEAVES_THE_TREE = ("srun", "ssh", "docker", "podman")


class Sampler:
    """Looks at the processes below a node's launchers and at their GPUs, and writes a sample after some looks."""

    def __init__(
        self, path: Path, launchers: list[int], gpus: GpuReader, limits: Mapping[str, str], began: float
    ) -> None:
        """Take as `limits` the variables in which Slurm says what the job has on this node."""
        self._path = path
        self._began = began
        self._launchers = launchers
        self._gpus = gpus
        self._limits = limits
        self._tmpfs_at_start = memory.measure_tmpfs()
        self._next_memory_look = began
        self._memory_looks: list[memory.MemoryUse] = []
        self._last_memory = memory.MemoryUse()
        self._gpu_looks: list[GpuSample] = []
        self._is_partial = False
        self._cpu_seconds = 0.0
        self._cpu_seconds_before = 0.0
        self._sampled_at = began

    def run(self, on_sample: Callable[[UsageSample], None] | None = None) -> None:
        """Append samples, ever less often as the job goes on. `on_sample` gets each, even if it cannot be written."""
        while True:
            span = min(max(1.0, (self._sampled_at - self._began) / 4), _LONGEST_SPAN)
            due = self._sampled_at + span
            while (left := due - time.monotonic()) > 0:
                time.sleep(min(left, _LONGEST_GAP))
                if left > _LONGEST_GAP:
                    self._look()
            sample = self._make_sample(self._look())
            with log.on_error("A sample of the node's usage could not be written.", OSError):
                files.append(self._path, sample)
            if on_sample:
                on_sample(sample)

    def _look(self) -> float:
        """Look at the processes and the GPUs once, and return when the processes were seen."""
        tree = processes.descendants(self._launchers)
        now = time.monotonic()
        self._cpu_seconds = sum(process.cpu_seconds for process in tree)
        self._is_partial |= any(processes.read_name(process.pid) in _LEAVES_THE_TREE for process in tree)
        if now >= self._next_memory_look:
            spent_before = time.thread_time()
            self._last_memory = memory.measure(tree, self._tmpfs_at_start)
            self._next_memory_look = now + (time.thread_time() - spent_before) / _MEMORY_TAKES
        self._memory_looks.append(self._last_memory)
        self._gpu_looks += self._gpus.read()
        return now

    def _make_sample(self, now: float) -> UsageSample:
        """Sum up the looks since the last sample, and forget them."""
        looks = self._memory_looks
        gpus = merge_looks(self._gpu_looks)
        percents = [gpu.percent for gpu in gpus if gpu.percent is not None]
        gpu_sizes = [gpu.memory for gpu in gpus if gpu.memory is not None]
        cpu_limit, memory_limit = read_limits(self._limits)
        sample = UsageSample(
            host=os.uname().nodename,
            seconds=round(now - self._began, 1),
            time=round(time.time(), 1),
            cpus=round(max(0.0, self._cpu_seconds - self._cpu_seconds_before) / (now - self._sampled_at), 2),
            memory=max(look.total for look in looks),
            is_proportional=all(look.is_proportional for look in looks),
            shm_files=max(look.shm_files for look in looks),
            memory_bound=max(look.bound for look in looks),
            largest_process=max(look.largest_process for look in looks),
            is_partial=self._is_partial,
            gpus=gpus,
            gpu_percent=_average(percents),
            gpu_memory=sum(gpu_sizes) if gpu_sizes else None,
            cpu_limit=cpu_limit,
            memory_limit=memory_limit,
        )
        self._sampled_at = now
        self._cpu_seconds_before = self._cpu_seconds
        self._memory_looks = []
        self._gpu_looks = []
        self._is_partial = False
        return sample


def merge_looks(looks: list[GpuSample]) -> list[GpuSample]:
    """Return each GPU once, with its mean use and its peak memory."""
    by_id: dict[str, list[GpuSample]] = defaultdict(list)
    for look in looks:
        by_id[look.id].append(look)
    merged = []
    for own in by_id.values():
        percents = [look.percent for look in own if look.percent is not None]
        percent = _average(percents)
        peak = max((look.memory for look in own if look.memory is not None), default=None)
        is_other_busy = any(look.is_other_busy for look in own)
        merged.append(msgspec.structs.replace(own[-1], percent=percent, memory=peak, is_other_busy=is_other_busy))
    return merged


def read_limits(environ: Mapping[str, str]) -> tuple[int | None, int | None]:
    """Return the CPUs and the bytes that Slurm has given the job on this node."""

    def read(name: str) -> int:
        text = environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    cpus = read("CPUS_ON_NODE")
    megabytes = read("MEM_PER_NODE") or read("MEM_PER_GPU") * read("GPUS_ON_NODE") or read("MEM_PER_CPU") * cpus
    return cpus or None, megabytes * MEGABYTE or None


def _average(percents: list[float]) -> float | None:
    return round(sum(percents) / len(percents), 1) if percents else None
