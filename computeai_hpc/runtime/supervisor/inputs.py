"""DATASET_DIR and CODE_DIR of a job that has pinned versions: folders of links."""

from contextlib import suppress
from pathlib import Path

from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.spec.plan import Pin
from computeai_hpc.storage.workspace.history import TaskRecords


def prepare(history: TaskRecords) -> None:
    """Make the job's own DATASET_DIR and CODE_DIR, where it has pinned versions."""
    inputs = history.plan.inputs
    workspace = history.folder.workspace
    dataset_folder, code_folder = history.inputs
    if inputs.datasets:
        make_links(dataset_folder, _locate_pins(inputs.datasets), workspace.datasets)
    if inputs.code:
        make_links(code_folder, _locate_pins(inputs.code), workspace.code)


def make_links(folder: Path, pinned: dict[str, str], shared: Path) -> None:
    """Fill a folder with links to the pinned paths and to all else in `shared`. Many tasks may do this at once."""
    folder.mkdir(parents=True, exist_ok=True)
    unpinned = {name: str(shared / name) for name in files.names_in(shared) if name != "__pycache__"}
    targets = unpinned | pinned
    for name in targets.keys() - set(files.names_in(folder)):
        with suppress(FileExistsError):
            (folder / name).symlink_to(targets[name])


def _locate_pins(pins: list[Pin]) -> dict[str, str]:
    for pin in pins:
        if not Path(pin.path).exists():
            raise ComputeAIError(f"{pin}, which this job was submitted with, has been removed or purged")
    return {pin.entry: pin.path for pin in pins}
