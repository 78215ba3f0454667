"""What a job got, where its request left that open."""

import msgspec

from computeai_hpc.common.units import plural


class Granted(msgspec.Struct, frozen=True, kw_only=True):
    """What Slurm gave an attempt of a job that had several types of GPU or several partitions to start on."""

    partition: str
    gpu_types: list[str] = []  # Its nodes have these. The list is empty if they are not known.
    cpus_per_task: int | None = None

    def describe(self) -> str:
        """Return a line for people."""
        place = f"partition {self.partition}"
        if self.gpu_types:
            place = f"{' or '.join(self.gpu_types)} GPUs in {place}"
        if not self.cpus_per_task:
            return place
        return f"{place}, {plural(self.cpus_per_task, 'CPU')} per rank"
