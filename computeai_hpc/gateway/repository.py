"""Write a Triton model repository for one version from the registry."""

import json
import os
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

import msgspec

from computeai_hpc.gateway.records import Revision
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor

_NATIVE = {"onnx": ("onnxruntime", "model.onnx"), "torchscript": ("pytorch", "model.pt")}


def is_batched(revision: Revision) -> bool:
    tensors = (*revision.usage.inputs, *revision.usage.outputs)
    return revision.batching.max_batch_size > 0 and all(tensor.shape[:1] == [-1] for tensor in tensors)


def backend_of(revision: Revision, available: Collection[str]) -> str:
    native = _NATIVE.get(revision.format, ("",))[0]
    return native if native in available and not revision.usage.loader else "python"


def _tensor(tensor: Tensor, batched: bool, native: bool) -> str:
    dims, datatype = tensor.shape[batched:], TRITON_TYPES[tensor.dtype].replace("BYTES", "STRING")
    # Triton has no scalars. Our own backend drops the 1 itself.
    reshape = " reshape { shape: [] }" * (not dims and native and batched)
    name = json.dumps(tensor.name, ensure_ascii=False)
    return f"{{ name: {name} data_type: TYPE_{datatype} dims: {dims or [1]}{reshape} }}"


def config(revision: Revision, backend: str, gpus: int) -> str:
    batching, batched, native = revision.batching, is_batched(revision), backend != "python"
    # Our own backend's workers take their GPUs themselves.
    count, kind = (batching.instances, "GPU") if native and gpus else (batching.instances * max(gpus, 1), "CPU")
    lines = [
        f'backend: "{backend}"',
        f"max_batch_size: {batching.max_batch_size * batched}",
        *(f"input {_tensor(tensor, batched, native)}" for tensor in revision.usage.inputs),
        *(f"output {_tensor(tensor, batched, native)}" for tensor in revision.usage.outputs),
        f"instance_group {{ count: {count} kind: KIND_{kind} }}",
        *[f"dynamic_batching {{ max_queue_delay_microseconds: {batching.queue_delay_microseconds} }}"] * batched,
    ]
    return "\n".join(lines) + "\n"


def _python(revision: Revision) -> str:
    probe = [revision.python, "-c", "import onnxruntime"]
    lacks_it = revision.spare_python and subprocess.run(probe, capture_output=True, check=False).returncode
    return str(revision.spare_python) if lacks_it else revision.python


def write(root: Path, name: str, revision: Revision, backend: str, gpus: int, restored: dict[str, str | None]) -> None:
    """`restored` are the job's own values of the variables that Triton gets others for."""
    folder, model = root / name / str(revision.version), Path(revision.path)
    folder.mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(config(revision, backend, gpus), encoding="utf-8")
    if backend != "python":
        for other in model.parent.iterdir():  # ONNX may keep weights beside it
            if other.name != _NATIVE[revision.format][1]:
                (folder / other.name).symlink_to(other)
        (folder / _NATIVE[revision.format][1]).symlink_to(model)
        return
    for source in Path(__file__).with_name("backend").glob("*.py"):
        shutil.copyfile(source, folder / source.name)
    for inner, code in revision.usage.loader_files.items():
        (path := folder / "loader" / inner).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(code)
    cpus = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) or os.cpu_count() or 1
    settings = {
        "python": _python(revision),
        "environ": restored,
        "path": revision.path,
        "format": revision.format,
        "loader": revision.usage.loader,
        "inputs": revision.usage.inputs,
        "outputs": revision.usage.outputs,
        "batched": is_batched(revision),
        "gpus": gpus,
        "threads": max(1, cpus // (revision.batching.instances * max(gpus, 1))),
    }
    (folder / "settings.json").write_bytes(msgspec.json.encode(settings))
