"""{job.output} and its kind, which give a job's paths to a script that reads no variables."""

from pathlib import Path

from computeai_hpc.spec.plan import Inputs

OUTPUT = "job.output"
CHECKPOINTS = "job.checkpoints"
MODEL = "job.model"
DATA = "job.data"


def list_paths(output: Path, checkpoints: Path, dataset_folder: Path, inputs: Inputs) -> dict[str, str]:
    """Return the path that each placeholder stands for, given a task's folders and the job's DATASET_DIR."""
    paths = {OUTPUT: str(output), CHECKPOINTS: str(checkpoints)}
    if inputs.models:
        paths[MODEL] = inputs.models[0].path
    for pin in inputs.datasets:
        paths[f"{DATA}.{pin.name}"] = str(dataset_folder / pin.entry)
    if len(inputs.datasets) == 1:
        paths[DATA] = str(dataset_folder / inputs.datasets[0].entry)
    return paths
