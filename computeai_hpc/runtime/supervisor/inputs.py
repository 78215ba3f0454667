"""DATASET_DIR and CODE_DIR of a job that has pinned versions: folders of links."""

from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.plan import Pin
from computeai_hpc.storage.workspace.history import TaskRecords


def link(folder: Path, pinned: dict[str, str], others: Path) -> None:
    """What is not pinned stays visible. Any number of tasks may do this at once."""
    folder.mkdir(parents=True, exist_ok=True)
    targets = {name: str(others / name) for name in files.names_in(others) if name != "__pycache__"} | pinned
    for name in targets.keys() - set(files.names_in(folder)):
        with suppress(FileExistsError):
            (folder / name).symlink_to(targets[name])


def prepare(history: TaskRecords) -> None:
    inputs, workspace = history.plan.inputs, history.folder.workspace
    datasets, code = history.inputs
    for folder, pins, others in ((datasets, inputs.datasets, workspace.datasets), (code, inputs.code, workspace.code)):
        if pins:
            link(folder, {pin.entry: _path(pin) for pin in pins}, others)


def _path(pin: Pin) -> str:
    if not Path(pin.path).exists():
        raise ComputeAIError(f"{pin}, which this job was submitted with, has been removed or purged")
    return pin.path
