"""Find out how a model is called, and what it still lacks to be served."""

import json
from pathlib import Path

import msgspec

from computeai_hpc.common.extras import MissingExtraError
from computeai_hpc.errors import InputError
from computeai_hpc.registry import loader_draft
from computeai_hpc.spec.tensors import TRITON_TYPES, Tensor
from computeai_hpc.storage.file_formats import pytorch, signatures, weights
from computeai_hpc.storage.file_formats.preview import reading
from computeai_hpc.storage.file_formats.signatures import Signature
from computeai_hpc.storage.versions import exported, hub_models, model_files
from computeai_hpc.storage.versions.records import ModelUsage

_DAMAGED = "a whole file"


class Interface(msgspec.Struct, frozen=True, kw_only=True):
    """A model's inputs and outputs. The model is ready to be served if it lacks nothing."""

    format: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    loader: str | None
    loader_is_kept: bool
    ready: bool
    lacks: list[str]
    carried_from: str = ""  # The loader or the tensors were given to this other version.
    task: str = ""  # This is what the model does, if its own library loads it.
    exported: str = ""  # The probe has exported this class.
    loader_draft: str = ""  # This is a loader to fill in, for a model whose export has failed.


def _check_huggingface_folder(folder: Path) -> None:
    for part in folder.glob("*.safetensors"):
        next(weights.safetensors(part))
    for part in folder.glob("*model*.bin"):
        pytorch.tensors(part)
    for index in folder.glob("*.index.json"):
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        missing = sorted(shard for shard in shards if not (folder / shard).exists())
        # An index with no shard at all is for another framework, whose weights were left out.
        if missing and any(folder.glob(f"*{Path(missing[0]).suffix}")):
            raise ValueError(f"it lacks {missing[0]}")


def _check_weights(path: Path, kind: str) -> None:
    """Read the headers of a model's weights, which raises an error if they are damaged."""
    if kind == "safetensors":
        next(weights.safetensors(path))
    elif kind == "gguf":
        next(weights.gguf(path))
    elif kind == "huggingface":
        _check_huggingface_folder(path)
    elif kind in ("weights", "torchscript"):
        if path.suffix == ".h5":
            next(weights.hdf5(path))
        else:
            pytorch.tensors(path)


def read_signature(path: Path, kind: str, label: str) -> Signature:
    """Return the tensors that a model's file declares. Raise InputError for a file that is not what its name says."""
    with reading(label):
        if kind in signatures.READERS:
            return signatures.READERS[kind](path)
        _check_weights(path, kind)
    return Signature(needs_loader=kind != "torchscript")


def _describe_unreadable(error: InputError) -> str:
    if isinstance(error, MissingExtraError):
        return f"a library that can read the file: {error.fix}"
    return f"{_DAMAGED}: {error.detail}"


def _check_names(given: list[Tensor], stored: list[Tensor], option: str, label: str) -> None:
    names = [tensor.name for tensor in stored]
    unknown = [tensor.name for tensor in given if tensor.name not in names]
    if stored and unknown:
        noun = option.removeprefix("--").replace("-", " ")
        raise InputError(
            f'{label} has no {noun} "{unknown[0]}"', f"It has: {', '.join(names)}.", f"{option} {stored[0]}"
        )


def _choose_tensors(
    kind: str, stored: Signature, usage: ModelUsage, label: str, strict: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs and the outputs. Those that the user has given take the place of the file's own."""
    outputs = usage.outputs or stored.outputs
    if kind not in ("onnx", "savedmodel") or usage.loader:
        return usage.inputs or stored.inputs, outputs
    # These formats are called by their tensors' names, so the user's inputs replace only those of the same name.
    if strict:
        _check_names(usage.inputs, stored.inputs, "--input-tensor", label)
        _check_names(usage.outputs, stored.outputs, "--output-tensor", label)
    inputs = {tensor.name: tensor for tensor in (*stored.inputs, *usage.inputs)}
    return list(inputs.values()), outputs


def _list_lacks(stored: Signature, usage: ModelUsage, inputs: list[Tensor], outputs: list[Tensor]) -> list[str]:
    lacks = []
    if stored.needs_loader and not usage.loader:
        lacks.append("the code that builds it from its weights: --loader module:function")
    if not inputs:
        lacks.append("its inputs: --input-tensor x:float32:-1,3,224,224")
    if not outputs:
        lacks.append("its outputs: --output-tensor y:float32:-1,1000")
    for tensor in (*inputs, *outputs):
        if tensor.dtype not in TRITON_TYPES:
            lacks.append(f'a plain tensor for "{tensor.name}", which is of a type that Triton does not have')
    return lacks


def _recognise(path: Path, usage: ModelUsage) -> Interface | None:
    """Return how a model is called by its own library, or None if it is of no library that we know."""
    model = hub_models.recognise(path)
    if model is None:
        return None
    if not model.fits(usage):
        own = " ".join(map(str, (*model.inputs, *model.outputs)))
        raise hub_models.NotServedError(f"the tensors that you gave are not among its own, which are {own}")
    return Interface(
        format="huggingface",
        inputs=model.inputs,
        outputs=usage.outputs or model.outputs,
        loader=None,
        loader_is_kept=False,
        ready=True,
        lacks=[],
        task=str(model),
    )


def _call_export(export: exported.ModelExport, usage: ModelUsage) -> Interface:
    """Return how a checkpoint is called through the probe's export."""
    inputs = usage.inputs or export.inputs
    outputs = usage.outputs or export.outputs
    lacks = _list_lacks(Signature(), usage, inputs, outputs)
    return Interface(
        format=export.format,
        inputs=inputs,
        outputs=outputs,
        loader=None,
        loader_is_kept=False,
        ready=not lacks,
        lacks=lacks,
        exported=export.describe(),
    )


def interface(path: Path, usage: ModelUsage, label: str, strict: bool = False) -> Interface:
    """Return how a model is called. With `strict`, a damaged file or an unknown tensor raises InputError."""
    found = _read_interface(path, usage, label, strict)
    export = None if usage.loader or found.ready else exported.read(path)
    if export is None or found.lacks[0].startswith(_DAMAGED):
        return found
    if not export.problem:
        return _call_export(export, usage)
    lacks = [f"an export, since {export.problem}", *found.lacks]
    return msgspec.structs.replace(found, lacks=lacks, loader_draft=loader_draft.write(export, label))


def _read_interface(path: Path, usage: ModelUsage, label: str, strict: bool) -> Interface:
    """Return how a model is called by what its own files and the user say."""
    kind = "other"
    if path.exists():
        kind = model_files.detect_format(path) or kind
    lacks = []
    obstacle = None
    stored = Signature()
    try:
        stored = read_signature(path, kind, label)
    except InputError as error:
        if strict:
            raise
        lacks.append(_describe_unreadable(error))
    if not lacks and kind == "huggingface" and not usage.loader:
        try:
            if recognised := _recognise(path, usage):
                return recognised
        except hub_models.NotServedError as error:
            obstacle = f"a built-in way to run it: {error}"
    if not lacks and usage == ModelUsage() and path.exists() and model_files.is_language_model(path):
        return Interface(format=kind, inputs=[], outputs=[], loader=None, loader_is_kept=False, ready=True, lacks=[])
    inputs, outputs = _choose_tensors(kind, stored, usage, label, strict)
    if obstacle:
        lacks.append(obstacle)
    lacks += _list_lacks(stored, usage, inputs, outputs)
    return Interface(
        format=kind,
        inputs=inputs,
        outputs=outputs,
        loader=usage.loader,
        loader_is_kept=bool(usage.loader_files),
        ready=not lacks,
        lacks=lacks,
    )
