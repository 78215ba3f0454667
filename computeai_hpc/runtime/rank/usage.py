"""What a launcher wants to know of its node's GPUs and memory. Every rank imports this, so the readers load late."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from computeai_hpc.runtime.channel import Launch
from computeai_hpc.storage.workspace.samples import UsageSample

_NO_DEVICE = r"No (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device is detected"
# A build for NVIDIA's GPUs also says these on a node that has another maker's.
_NO_CUDA = (
    r"CUDA driver initialization failed|Found no NVIDIA driver|only supported with GPUs, no GPUs found"
    r"|requires at least one CUDA device|No visible GPU devices|CUDA_ERROR_NO_DEVICE"
)
NO_GPUS = f"{_NO_DEVICE}|{_NO_CUDA}"


def misses_gpus_by_mistake(output: str) -> bool:
    """Return whether this output complains of missing GPUs, although the node's are in order."""
    if not re.search(NO_GPUS, output):
        return False
    import shutil

    from computeai_hpc.runtime.rank.gpus import MIG, GpuReader

    if shutil.which("nvidia-smi"):
        return any(gpu.memory is not None or gpu.id.startswith(MIG) for gpu in GpuReader([os.environ], {}).read())
    return not re.search(_NO_DEVICE, output)


def sample_for_ever(path: Path, launch: Launch, node: int, on_sample: Callable[[UsageSample], None]) -> None:
    """Append samples of what the job uses on this node. The ranks have its first moments to themselves."""
    began = time.monotonic()
    time.sleep(0.9)
    from computeai_hpc.runtime.rank.gpus import make_reader
    from computeai_hpc.runtime.rank.sampler import Sampler

    launchers = [pid for place, pid in launch.places if place == node]
    # Each role may have a step of its own, and this launcher knows only its step's limits.
    limits = {} if launch.roles else os.environ
    Sampler(path, launchers, make_reader(launch, node), limits, began).run(on_sample)
