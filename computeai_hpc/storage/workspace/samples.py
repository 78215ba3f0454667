"""The samples of what a job uses. docs/files.md describes them; new fields need defaults."""

import msgspec

from computeai_hpc.common import files
from computeai_hpc.storage.workspace.layout import AttemptFolder
from computeai_hpc.storage.workspace.records import Record


class GpuSample(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one of the job's own GPUs did since the sample before. A number that the driver withholds is None."""

    id: str  # This is NVIDIA's UUID, or the PCI address of an AMD card. It is unique on its node.
    index: int  # The job's GPUs on one node are numbered from 0.
    name: str = ""
    percent: float | None = None  # This is the mean.
    memory: int | None = None  # This is the peak, in bytes.
    capacity: int | None = None
    is_other_busy: bool = False  # On a workstation, another GPU has worked, which the script may have chosen instead.


class UsageSample(Record, tag="usage", frozen=True, kw_only=True):
    """usage-NODE.jsonl: what the job used of one node since the sample before."""

    host: str
    seconds: float  # These count from the start of the node's ranks.
    cpus: float
    memory: int
    gpu_percent: float | None = None  # This is the mean of the node's GPUs.
    gpu_memory: int | None = None  # This is their sum.
    gpus: list[GpuSample] = msgspec.field(default_factory=list)
    time: float | None = None  # This is by the node's clock.
    is_proportional: bool = False  # `memory` counts a page once, however many processes share it.
    shm_files: int = 0  # The user has so many more bytes in files of /dev/shm that no process of the job maps.
    memory_bound: int | None = None  # This adds what the processes have held between samples, and all new tmpfs.
    largest_process: int = 0  # The most bytes that any one process has had resident.
    is_partial: bool = False  # Some of the work runs outside the sampled processes, through srun or ssh.
    cpu_limit: int | None = None  # Slurm has given the job this many of the node's CPUs.
    memory_limit: int | None = None

    @property
    def peak_memory(self) -> int:
        """Return the most memory that the node is known to have held. A process's own peak may lie between looks."""
        return max(self.memory, self.largest_process)


def read_samples(attempt: AttemptFolder) -> list[list[UsageSample]]:
    """Return the samples of each node that has any, in the order of the nodes."""
    decoder = msgspec.json.Decoder(UsageSample)
    paths = sorted(attempt.path.glob("usage-*.jsonl"), key=lambda path: (len(path.name), path.name))
    return [samples for path in paths if (samples := files.read_lines(path, decoder))]
