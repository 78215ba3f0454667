"""How a model is called, and what it still lacks to be served."""

import json
from pathlib import Path

import msgspec

from computeai_hpc.errors import InputError
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.file_formats import pytorch, signatures, weights
from computeai_hpc.storage.file_formats.preview import reading
from computeai_hpc.storage.file_formats.signatures import Signature
from computeai_hpc.storage.versions import model_files
from computeai_hpc.storage.versions.records import ModelUsage


class Interface(msgspec.Struct, frozen=True, kw_only=True):
    format: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    loader: str | None
    loader_is_kept: bool
    ready: bool
    lacks: list[str]


def signature(path: Path, kind: str, label: str) -> Signature:
    """Raises InputError for a file that is not what its name says."""
    with reading(label):
        if kind in signatures.READERS:
            return signatures.READERS[kind](path)
        if kind in ("safetensors", "gguf"):
            next(getattr(weights, kind)(path))
        elif kind == "huggingface":
            for part in path.glob("*.safetensors"):
                next(weights.safetensors(part))
            for part in path.glob("*model*.bin"):
                pytorch.tensors(part)
            for index in path.glob("*.index.json"):
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                missing = sorted(shard for shard in shards if not (path / shard).exists())
                if missing and any(path.glob(f"*{Path(missing[0]).suffix}")):  # else it is of another framework
                    raise ValueError(f"it lacks {missing[0]}")
        elif kind in ("weights", "torchscript"):
            next(weights.hdf5(path)) if path.suffix == ".h5" else pytorch.tensors(path)
    return Signature(needs_loader=kind != "torchscript")


def _check_names(given: list[Tensor], stored: list[Tensor], option: str, label: str) -> None:
    names = [tensor.name for tensor in stored]
    if stored and (odd := next((tensor.name for tensor in given if tensor.name not in names), None)):
        raise InputError(
            f'{label} has no {option[2:].replace("-", " ")} "{odd}"',
            f"It has: {', '.join(names)}.",
            f"{option} {stored[0]}",
        )


def interface(path: Path, usage: ModelUsage, label: str, strict: bool = False) -> Interface:
    """`strict` raises what would else be listed as lacking."""
    kind, lacks, stored = (model_files.format_of(path) if path.exists() else None) or "other", [], Signature()
    try:
        stored = signature(path, kind, label)
    except InputError as error:
        if strict:
            raise
        lacks.append(f"a whole file: {error.detail}")
    if not lacks and usage == ModelUsage() and path.exists() and model_files.is_language_model(path):
        return Interface(format=kind, inputs=[], outputs=[], loader=None, loader_is_kept=False, ready=True, lacks=[])
    inputs, outputs = usage.inputs or stored.inputs, usage.outputs or stored.outputs
    if kind in ("onnx", "savedmodel") and not usage.loader:  # these are called by name
        if strict:
            _check_names(usage.inputs, stored.inputs, "--input-tensor", label)
            _check_names(usage.outputs, stored.outputs, "--output-tensor", label)
        inputs = list(({t.name: t for t in stored.inputs} | {t.name: t for t in usage.inputs}).values())
    if stored.needs_loader and not usage.loader:
        lacks.append("the code that builds it from its weights: --loader module:function")
    if not inputs:
        lacks.append("its inputs: --input-tensor x:float32:-1,3,224,224")
    if not outputs:
        lacks.append("its outputs: --output-tensor y:float32:-1,1000")
    for tensor in (*inputs, *outputs):
        if tensor.dtype not in TRITON_TYPES:
            lacks.append(f'a plain tensor for "{tensor.name}", which is of a type that Triton does not have')
    return Interface(
        format=kind,
        inputs=inputs,
        outputs=outputs,
        loader=usage.loader,
        loader_is_kept=bool(usage.loader_files),
        ready=not lacks,
        lacks=lacks,
    )
