"""Write a Triton model repository for one version from the registry."""

import json
import math
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.deployments.records import Revision

BACKEND = Path(__file__).with_name("backend")
_NATIVE = {"onnx": ("onnxruntime", "model.onnx"), "torchscript": ("pytorch", "model.pt")}
_THREAD_SETTINGS = {"onnxruntime": "intra_op_thread_count", "pytorch": "INTRA_OP_THREAD_COUNT"}
_VALUES_IN_A_LARGE_ROW = 2**14


class ModelSetup(NamedTuple):
    """The choices for one attempt to load a model."""

    backend: str
    is_batched: bool
    gpus: int


def may_batch(revision: Revision) -> bool:
    """Return whether its shapes allow batches. Only a trial shows whether the first size really counts examples."""
    tensors = (*revision.usage.inputs, *revision.usage.outputs)
    has_rows = bool(tensors) and all(tensor.shape[:1] == [-1] for tensor in tensors)
    return has_rows and revision.batching.max_batch_size > 0


def native_backend(revision: Revision, available: Collection[str]) -> str | None:
    """Return Triton's own backend for a revision's format, if it is available and no loader is needed."""
    native = _NATIVE.get(revision.format, ("",))[0]
    return native if native in available and not revision.usage.loader else None


def count_copies(revision: Revision, gpus: int) -> int:
    """Return how many copies of the model are loaded, over all devices."""
    return revision.batching.instances * max(gpus, 1)


def _is_slow_to_deliver(tensor: Tensor) -> bool:
    """Return whether an input is a file, which must be decoded, or has large rows."""
    return tensor.dtype == "bytes" or math.prod(map(abs, tensor.shape)) >= _VALUES_IN_A_LARGE_ROW


def _count_instances(revision: Revision, setup: ModelSetup) -> int:
    """Return how many batches Triton has under way at once.

    A second one reaches our worker while the first runs. That makes batches smaller, so it pays only for inputs that
    are slow to deliver. Among several workers, it could wait for one of them while another is idle.
    """
    copies = count_copies(revision, setup.gpus)
    if copies == 1 and setup.backend == "python" and any(map(_is_slow_to_deliver, revision.usage.inputs)):
        return 2
    return copies


def count_threads(revision: Revision, gpus: int) -> int:
    """Return each copy's share of the job's CPUs."""
    cpus = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or os.cpu_count() or 1
    return max(1, cpus // count_copies(revision, gpus))


def _format_tensor(tensor: Tensor, revision: Revision, setup: ModelSetup) -> str:
    own = tensor.shape[1:] if setup.is_batched else tensor.shape
    dims = own
    # Triton has no scalars, so each becomes a list of one. Callers send the same shape however the trial ends.
    if not tensor.shape or (len(tensor.shape) == 1 and may_batch(revision)):
        dims = [*own, 1]
    name = json.dumps(tensor.name, ensure_ascii=False)
    fields = f"name: {name} data_type: TYPE_{TRITON_TYPES[tensor.dtype].replace('BYTES', 'STRING')} dims: {dims}"
    if tensor.shape and dims != own and setup.backend != "python":  # Our own workers drop the 1 themselves.
        fields += f" reshape {{ shape: {own} }}"
    return f"{{ {fields} }}"


def _format_config(revision: Revision, setup: ModelSetup) -> str:
    batching = revision.batching
    lines = [
        f'backend: "{setup.backend}"',
        f"max_batch_size: {batching.max_batch_size if setup.is_batched else 0}",
        *(f"input {_format_tensor(tensor, revision, setup)}" for tensor in revision.usage.inputs),
        *(f"output {_format_tensor(tensor, revision, setup)}" for tensor in revision.usage.outputs),
    ]
    if setup.gpus and setup.backend != "python":
        lines.append(f"instance_group {{ count: {batching.instances} kind: KIND_GPU }}")
    else:  # Our own workers take their GPUs themselves.
        lines.append(f"instance_group {{ count: {_count_instances(revision, setup)} kind: KIND_CPU }}")
    if setting := _THREAD_SETTINGS.get(setup.backend):
        value = f'string_value: "{count_threads(revision, setup.gpus)}"'
        lines.append(f'parameters {{ key: "{setting}" value {{ {value} }} }}')
    if setup.is_batched:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {batching.queue_delay_microseconds} }}")
    return "\n".join(lines) + "\n"


def write(root: Path, name: str, revision: Revision, setup: ModelSetup, workers: Path) -> None:
    """Write the repository anew. `workers` is the folder with the sockets of our own workers."""
    shutil.rmtree(root, ignore_errors=True)
    folder = root / name / str(revision.version)
    folder.mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(_format_config(revision, setup), encoding="utf-8")
    if setup.backend != "python":
        model = Path(revision.path)
        expected_name = _NATIVE[revision.format][1]
        for other in model.parent.iterdir():  # ONNX may keep weights beside it.
            if other.name != expected_name:
                (folder / other.name).symlink_to(other)
        (folder / expected_name).symlink_to(model)
        return
    for source in ("model.py", "computeai_frames.py"):
        shutil.copyfile(BACKEND / source, folder / source)
    settings = {
        "workers": str(workers),
        "copies": count_copies(revision, setup.gpus),
        "inputs": [tensor.name for tensor in revision.usage.inputs],
        "outputs": [tensor.name for tensor in revision.usage.outputs],
        "is_batched": setup.is_batched,
    }
    (folder / "settings.json").write_bytes(msgspec.json.encode(settings))
