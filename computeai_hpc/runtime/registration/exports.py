"""Join the probe's export of a task's model to the checkpoint that is being catalogued."""

import zipfile
from pathlib import Path

import msgspec

from computeai_hpc.common import files
from computeai_hpc.errors import InputError, printable
from computeai_hpc.runtime.probe_events.ledger import ProbeLog
from computeai_hpc.spec.tensors import Tensor
from computeai_hpc.storage.file_formats import pytorch, signatures, weights
from computeai_hpc.storage.file_formats.preview import reading
from computeai_hpc.storage.versions import model_files
from computeai_hpc.storage.versions.exported import Library, ModelExport
from computeai_hpc.storage.workspace.layout import TaskFolder

_NOT_ENDED = "the script has not come to a normal end since it saved this model"


class SaveLayout(msgspec.Struct, frozen=True, kw_only=True):
    """What the probe saw in a save, in exports/layout-*.json."""

    library: Library
    model: str = ""
    inputs: list[Tensor] = []
    program: str = ""  # This names the files that have the model's export, or why it has none.
    names: dict[str, str] = {}  # For each of the model's tensors, this has its name in the save.
    problem: str = ""


class TracedProgram(msgspec.Struct, frozen=True, kw_only=True):
    """An export that has given the model's own answers, in exports/program-*.json."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    weights: list[Tensor]
    graph: msgspec.Raw


class ExportProblem(msgspec.Struct, frozen=True):
    """Why a model was not exported, in exports/problem-*.json."""

    problem: str


class _UnfitError(Exception):
    """The export cannot be used with this checkpoint. The text ends the sentence "It was not exported, since"."""


def for_checkpoint(task: TaskFolder, path: Path) -> ModelExport | None:
    """Return the export for a file of this task, or None if the file needs none or the probe made none."""
    layouts = [name.removesuffix(".json") for name in files.names_in(task.exports) if name.startswith("layout-")]
    if not layouts or not _needs_export(path):
        return None
    layout = _find_layout(task, path, sorted(layouts))
    if layout is None:
        return None
    export = ModelExport(library=layout.library, model=printable(layout.model), inputs=layout.inputs)
    try:
        program = _read_program(task, layout)
        names = _place_weights(program, layout, path)
    except _UnfitError as error:
        return msgspec.structs.replace(export, problem=printable(str(error)))
    return msgspec.structs.replace(
        export, inputs=program.inputs, outputs=program.outputs, names=names, graph=program.graph
    )


def _needs_export(path: Path) -> bool:
    """Return whether a file holds weights that cannot be served as they are."""
    kind = model_files.detect_format(path)
    if kind != "keras":
        return kind in ("weights", "safetensors")
    try:
        with reading(str(path)):
            signature = signatures.keras(path)
    except InputError:
        return True
    return signature.needs_loader or not signature.inputs or not signature.outputs


def _read_shapes(path: Path) -> dict[str, list[int]]:
    """Return the shape of each tensor in a PyTorch or safetensors file."""
    try:
        with reading(str(path)):
            tensors = weights.safetensors(path) if path.suffix == ".safetensors" else pytorch.tensors(path)
            return {tensor.name: tensor.shape for tensor in tensors}
    except InputError:
        return {}


def _find_layout(task: TaskFolder, path: Path, names: list[str]) -> SaveLayout | None:
    """Return the layout of the save that made this file. If that was not seen, only one layout may fit the file."""
    write = ProbeLog(task).writes.find(str(path.resolve()))
    if write and write.save.layout:
        return files.read_if_whole(task.exports / f"{write.save.layout}.json", SaveLayout)
    layouts = filter(None, (files.read_if_whole(task.exports / f"{name}.json", SaveLayout) for name in names))
    held = _read_shapes(path).keys()
    fitting = [layout for layout in layouts if layout.names and held >= set(layout.names.values())]
    return fitting[0] if len(fitting) == 1 else None


def _read_program(task: TaskFolder, layout: SaveLayout) -> TracedProgram:
    if layout.problem:
        raise _UnfitError(layout.problem)
    program = files.read_if_whole(task.exports / f"program-{layout.program}.json", TracedProgram)
    if program is None:
        failure = files.read_if_whole(task.exports / f"problem-{layout.program}.json", ExportProblem)
        raise _UnfitError(failure.problem if failure else _NOT_ENDED)
    return program


def _place_weights(program: TracedProgram, layout: SaveLayout, path: Path) -> dict[str, str]:
    """Return each weight's name in the checkpoint, which must have every one of them."""
    if layout.library == "keras":
        return {}  # Keras saves all of a model's weights, under names that its graph has.
    names = {weight.name: layout.names.get(weight.name, "") for weight in program.weights}
    if path.suffix != ".safetensors" and not zipfile.is_zipfile(path):
        raise _UnfitError("the file is in the format of PyTorch before 1.6")
    shapes = _read_shapes(path)
    for weight in program.weights:
        if shapes.get(names[weight.name]) != weight.shape:
            raise _UnfitError(f'the file lacks the model\'s tensor "{weight.name}"')
    return names
