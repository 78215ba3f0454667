"""Sum up a task's samples: what each GPU did, and the CPUs and the memory of each node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files
from computeai_hpc.common.units import MEGABYTE
from computeai_hpc.storage.workspace.attempts import AttemptRecords
from computeai_hpc.storage.workspace.history import TaskRecords
from computeai_hpc.storage.workspace.records import RankExit
from computeai_hpc.storage.workspace.samples import GpuSample, UsageSample, read_samples

_FEWEST_SAMPLES = 5
_LONGEST_UNSAMPLED = 150  # Two samples of a long job may be missing at an attempt's end.
_LAUNCHER_MEMORY = 40 * MEGABYTE
# A driver keeps up to the first size for itself. The smallest context adds more than the second.
_DRIVER_MEMORY = 1024 * MEGABYTE
_LEAST_CONTEXT = 64 * MEGABYTE


class GpuUse(msgspec.Struct, frozen=True, kw_only=True):
    """What one GPU did while the job had it. None stands for unknown."""

    host: str
    index: int | None  # It is None for all of a node's GPUs together, which is how old jobs were sampled.
    id: str
    name: str
    percent: float | None  # This is the mean over time.
    peak_memory: int | None
    capacity: int | None
    is_unused: bool  # No sample saw it work, or saw the job take any of its memory.


class NodeUse(msgspec.Struct, frozen=True, kw_only=True):
    """What the job's processes used of one node."""

    host: str
    cpus: float  # This is the mean over time.
    cpu_limit: int | None
    peak_memory: int
    memory_limit: int | None
    shm_files: int  # The user had so many more bytes in files of /dev/shm that the job did not map.


class NodeRun(NamedTuple):
    """One node's part in one attempt."""

    attempt: AttemptRecords
    samples: list[UsageSample]
    rank_peaks: list[int]  # Each rank that has ended there has the peak of its largest process.

    @property
    def host(self) -> str:
        return self.samples[0].host

    @property
    def is_partial(self) -> bool:
        """Return whether the work was mostly outside the sampled processes."""
        outside = sum(seconds for seconds, sample in self.spans() if sample.is_partial)
        return outside > self.samples[-1].seconds / 2

    def spans(self) -> Iterator[tuple[float, UsageSample]]:
        """Yield each sample with the seconds that it stands for."""
        before = 0.0
        for sample in self.samples:
            yield max(sample.seconds - before, 0.0), sample
            before = sample.seconds


def read_runs(task: TaskRecords) -> list[NodeRun]:
    """Read the samples of every node in every attempt."""
    runs = []
    for attempt in task.attempts:
        nodes = read_samples(attempt.folder)
        # Only an attempt that has completed can have had a peak after its last sample that the job needs.
        peaks = _read_rank_peaks(attempt) if nodes and attempt is task.last else {}
        runs += [NodeRun(attempt, samples, peaks.get(samples[0].host, [])) for samples in nodes]
    return runs


def _read_rank_peaks(attempt: AttemptRecords) -> dict[str, list[int]]:
    peaks = defaultdict(list)
    if attempt.ended:
        for rank in range(attempt.started.ranks):
            rank_exit = files.read_if_whole(attempt.folder.exit(rank), RankExit)
            if rank_exit and rank_exit.peak_memory:
                peaks[rank_exit.host].append(rank_exit.peak_memory)
    return peaks


def _average(weighted: Iterable[tuple[float, float | None]]) -> float | None:
    """Return the mean of the known values, each of which comes after its seconds."""
    known = [(seconds, value) for seconds, value in weighted if value is not None]
    total = sum(seconds for seconds, _ in known)
    return round(sum(seconds * value for seconds, value in known) / total, 2) if total else None


def average_gpu_use(runs: list[NodeRun]) -> float | None:
    """Return the mean use of all GPUs over all of the time, in percent."""
    spans = (span for run in runs for span in run.spans())
    return _average((seconds, gpu.percent) for seconds, sample in spans for gpu in _list_gpus(sample))


def _list_gpus(sample: UsageSample) -> list[GpuSample]:
    if sample.gpus or (sample.gpu_percent is None and sample.gpu_memory is None):
        return sample.gpus
    return [GpuSample(id="", index=0, percent=sample.gpu_percent, memory=sample.gpu_memory)]


def summarise_gpus(runs: list[NodeRun]) -> list[GpuUse]:
    """Return each GPU once, however many attempts or tasks it has served."""
    by_gpu: dict[tuple[str, str], list[tuple[float, GpuSample]]] = defaultdict(list)
    for run in runs:
        for seconds, sample in run.spans():
            for gpu in _list_gpus(sample):
                by_gpu[run.host, gpu.id].append((seconds, gpu))
    return [_summarise_gpu(host, spans) for (host, _), spans in by_gpu.items()]


def _summarise_gpu(host: str, spans: list[tuple[float, GpuSample]]) -> GpuUse:
    looks = [gpu for _, gpu in spans]
    last = looks[-1]
    sizes = [gpu.memory for gpu in looks if gpu.memory is not None]
    has_rested = len(sizes) == len(looks) and all(gpu.percent == 0 for gpu in looks)
    return GpuUse(
        host=host,
        index=last.index if last.id else None,
        id=last.id,
        name=last.name,
        percent=_average((seconds, gpu.percent) for seconds, gpu in spans),
        peak_memory=max(sizes, default=None),
        capacity=last.capacity,
        is_unused=has_rested and max(sizes) < min(_DRIVER_MEMORY, min(sizes) + _LEAST_CONTEXT),
    )


def summarise_nodes(runs: list[NodeRun]) -> list[NodeUse]:
    """Return each node once. A node whose processes were out of the sampler's sight is left out."""
    by_host: dict[str, list[NodeRun]] = defaultdict(list)
    for run in runs:
        if not run.is_partial:
            by_host[run.host].append(run)
    return [_summarise_node(host, own) for host, own in by_host.items()]


def _summarise_node(host: str, runs: list[NodeRun]) -> NodeUse:
    samples = [sample for run in runs for sample in run.samples]
    peaks = [sample.peak_memory for sample in samples]
    peaks += [peak for run in runs for peak in run.rank_peaks]
    return NodeUse(
        host=host,
        cpus=_average((seconds, sample.cpus) for run in runs for seconds, sample in run.spans()) or 0.0,
        cpu_limit=samples[-1].cpu_limit,
        peak_memory=max(peaks),
        memory_limit=samples[-1].memory_limit,
        shm_files=max(sample.shm_files for sample in samples),
    )


def is_well_sampled(task: TaskRecords, runs: list[NodeRun]) -> bool:
    """Return whether every rank of a task's last attempt was watched from its start to its end."""
    last = task.last
    own = [run for run in runs if run.attempt is last]
    if last is None or sum(len(run.rank_peaks) for run in own) < last.started.ranks:
        return False
    unsampled = min(last.seconds / 2, _LONGEST_UNSAMPLED + last.seconds / 20)
    return all(
        len(run.samples) >= _FEWEST_SAMPLES and last.seconds - run.samples[-1].seconds <= unsampled for run in own
    )


def bound_memory(runs: list[NodeRun]) -> int | None:
    """Return the most memory that any node may have needed, or None if a sample cannot tell."""
    samples = [sample for run in runs for sample in run.samples]
    if not samples or any(sample.memory_bound is None or sample.is_partial for sample in samples):
        return None
    return max(map(_bound_memory_of, runs))


def _bound_memory_of(run: NodeRun) -> int:
    sampled = max(sample.memory_bound or 0 for sample in run.samples)
    largest = max(sample.largest_process for sample in run.samples)
    # A last save may take much memory after the last sample, and on all ranks at once.
    later = sum(max(peak - largest, 0) for peak in run.rank_peaks)
    return max(sampled + later, sum(run.rank_peaks)) + _LAUNCHER_MEMORY * len(run.rank_peaks)


def explain_unknown(task: TaskRecords, runs: list[NodeRun]) -> list[str]:
    """Return sentences on what the samples of a task do not show."""
    if not task.attempts:
        return []
    if task.plan.kind.runs_user_script:
        return ["Of your own sbatch script, only the first node is sampled, and only if it has GPUs."]
    if not runs:
        return ["There is no sample of its GPUs, CPUs and memory. The first is taken a second after the ranks start."]
    reasons = _explain_unknown_gpus(task, runs)
    if task.plan.tasks_per_gpu > 1:
        reasons.append("It shared its GPU with other tasks, so the GPU's figures include their work.")
    if any(run.is_partial for run in runs):
        reasons.append("Its processes were started through srun, ssh or a daemon, so CPUs and memory are not known.")
    elif not all(run.samples[-1].is_proportional for run in runs):
        reasons.append("Pages that its processes share may count more than once in its memory.")
    return reasons


def _explain_unknown_gpus(task: TaskRecords, runs: list[NodeRun]) -> list[str]:
    asked = task.plan.allocation
    latest = [run for run in runs if run.attempt is runs[-1].attempt]
    gpus = summarise_gpus(latest)
    if not gpus:
        return ["Its GPUs could not be read, either with nvidia-smi or from AMD's driver."] if asked.has_gpu else []
    reasons = []
    if len(gpus) < asked.gpus and gpus[0].index is not None:
        reasons.append(f"Only {len(gpus)} of its {asked.gpus} GPUs could be sampled.")
    if any(gpu.percent is None or gpu.peak_memory is None for gpu in gpus):
        reasons.append("The driver withholds some figures, as it does for a MIG slice.")
    if not asked.gpus or runs[-1].attempt.started.slurm_id is None:
        reasons.append("Its GPUs were not reserved for it, so their figures include any other program that used them.")
    return reasons
