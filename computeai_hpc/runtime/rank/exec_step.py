"""`srun computeai exec COMMAND`: the ranks and the resume point for one step, in any allocation."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.cluster.schedulers.slurm.discovery import node_address
from computeai_hpc.common import files
from computeai_hpc.errors import ComputeAIError
from computeai_hpc.runtime.checkpoints.aside import AsideFolder
from computeai_hpc.runtime.checkpoints.rescue import Rescue
from computeai_hpc.runtime.checkpoints.search import Search, SearchFolder
from computeai_hpc.runtime.rank import rendezvous, variables
from computeai_hpc.storage.workspace.layout import Workspace
from computeai_hpc.storage.workspace.records import ResumePoint

_TIMEOUT = 600  # The other ranks wait so many seconds for rank 0.
_RESUME_VARIABLES = ("COMPUTEAI_RESUME_", "resume_epoch")


class Agreement(msgspec.Struct, frozen=True):
    """What rank 0 has found, so that Slurm is asked once and every rank resumes from the same save."""

    variables: dict[str, str]
    point: ResumePoint | None


class _PlaceInStep(NamedTuple):
    rank: int
    local_rank: int
    node: int
    ranks_per_node: list[int]


def tasks_per_node(text: str) -> list[int]:
    """Expand Slurm's short form, so that 2(x3),1 becomes [2, 2, 2, 1]."""
    counts = []
    for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        node_count = int(times or 1)
        counts += [int(count)] * node_count
    return counts


def make_environment(
    workspace: Workspace, master_addr: str, folder: str | None, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return all variables for this rank's command. `folder` is the user's own choice of a checkpoint folder."""
    place = _read_place(environ)
    job = f"slurm-{environ.get('SLURM_JOB_ID', 'none')}"
    is_supervised = "COMPUTEAI_ATTEMPT" in environ
    added = {} if is_supervised else _make_job_variables(workspace, job, environ)
    agreement_file = _locate_agreement(workspace, job, environ)
    if place.rank == 0:
        agreement = _make_agreement(master_addr, folder, {**environ, **added}, place.ranks_per_node)
        if sum(place.ranks_per_node) > 1:
            _publish(agreement, agreement_file)
    else:
        agreement = _wait_for_agreement(agreement_file)
    added |= agreement.variables
    added |= variables.for_place(*place)
    added |= variables.for_resuming(agreement.point, place.rank)
    added["TORCHELASTIC_RUN_ID"] = job
    if is_supervised and folder is None and agreement.point is None:
        # The supervisor's resume variables stay, since it has looked in more places.
        return dict(environ) | added
    return {name: value for name, value in environ.items() if not name.startswith(_RESUME_VARIABLES)} | added


def _read_place(environ: Mapping[str, str]) -> _PlaceInStep:
    if "SLURM_STEP_TASKS_PER_NODE" not in environ:
        return _PlaceInStep(rank=0, local_rank=0, node=0, ranks_per_node=[1])
    return _PlaceInStep(
        rank=int(environ["SLURM_PROCID"]),
        local_rank=int(environ["SLURM_LOCALID"]),
        node=int(environ["SLURM_NODEID"]),
        ranks_per_node=tasks_per_node(environ["SLURM_STEP_TASKS_PER_NODE"]),
    )


def _make_job_variables(workspace: Workspace, job: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return what a supervisor would have set. The folders are named by the Slurm id, which a requeue keeps."""
    return variables.for_workspace(workspace, environ) | {
        "CHECKPOINT_DIR": environ.get("CHECKPOINT_DIR") or str(workspace.checkpoints / job),
        "JOB_OUTPUT_DIR": environ.get("JOB_OUTPUT_DIR") or str(workspace.root / "outputs" / job),
        "COMPUTEAI_ATTEMPT": str(int(environ.get("SLURM_RESTART_COUNT", 0)) + 1),
    }


def _locate_agreement(workspace: Workspace, job: str, environ: Mapping[str, str]) -> Path:
    step = [environ.get(name, "0") for name in ("SLURM_RESTART_COUNT", "SLURM_STEP_ID", "SLURM_SRUN_COMM_PORT")]
    return workspace.cache / "steps" / ".".join([job, *step])


def _make_agreement(
    master_addr: str, folder: str | None, environ: Mapping[str, str], ranks_per_node: list[int]
) -> Agreement:
    point = _choose_checkpoint(folder, environ, ranks=sum(ranks_per_node))
    reserved = rendezvous.reserve_port()
    port = reserved.getsockname()[1]
    os.set_inheritable(reserved.detach(), True)  # The command goes on holding the port.
    address = variables.LOOPBACK
    if len(ranks_per_node) > 1:
        host = os.uname().nodename
        address = node_address(master_addr, environ.get("SLURMD_NODENAME", host), host, environ)
    return Agreement({"MASTER_ADDR": address, "MASTER_PORT": str(port)}, point)


def _choose_checkpoint(folder: str | None, environ: Mapping[str, str], ranks: int) -> ResumePoint | None:
    checkpoints = Path(environ["CHECKPOINT_DIR"])
    output = Path(environ["JOB_OUTPUT_DIR"])
    checkpoints.mkdir(parents=True, exist_ok=True)
    output.mkdir(parents=True, exist_ok=True)
    if folder:
        places = [SearchFolder(Path(folder).resolve(), True)]
    else:
        places = [SearchFolder(checkpoints, True), SearchFolder(output, False)]
    # Without a supervisor, the output folder lies among those of other jobs.
    aside_name = "set-aside" if "COMPUTEAI_ATTEMPT_DIR" in environ else f"{output.name}-set-aside"
    aside = AsideFolder(output.with_name(aside_name), [place.folder for place in places], ".computeai-set-aside")
    _, choice = Rescue(Search(places=places, own=("/",), ranks=ranks), aside).choose()
    return choice.point


def _publish(agreement: Agreement, path: Path) -> None:
    """Write the agreement for the other ranks, and delete those of steps that started long ago."""
    folder = path.parent
    folder.mkdir(exist_ok=True)
    for name in files.names_in(folder):
        with suppress(FileNotFoundError):  # Another step's rank 0 was quicker.
            if time.time() - (folder / name).stat().st_mtime > 2 * _TIMEOUT:
                (folder / name).unlink()
    files.replace(path, agreement)


def _wait_for_agreement(path: Path) -> Agreement:
    began = time.monotonic()
    while True:
        # The folder is listed first, since NFS remembers for a minute that a name was missing.
        if path.name in files.names_in(path.parent):
            agreement = files.read_if_whole(path, Agreement)
            if agreement is not None:
                return agreement
        waited = time.monotonic() - began
        if waited > _TIMEOUT:
            raise ComputeAIError("rank 0 has not started", f"Rank 0 should have written {path}.", "see rank 0's output")
        time.sleep(min(0.02 + waited / 10, 2))
