"""`srun computeai exec COMMAND`: the ranks and the resume point for one step, in any allocation."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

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

_PATIENCE = 600


class Agreement(msgspec.Struct, frozen=True):
    """What rank 0 has found, so that Slurm is asked once and every rank resumes from the same save."""

    variables: dict[str, str]
    point: ResumePoint | None


def tasks_per_node(text: str) -> list[int]:
    """Slurm's 2(x3),1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def environment(
    workspace: Workspace, master_addr: str, folder: str | None, environ: Mapping[str, str]
) -> dict[str, str]:
    in_step = "SLURM_STEP_TASKS_PER_NODE" in environ
    counts = tasks_per_node(environ["SLURM_STEP_TASKS_PER_NODE"]) if in_step else [1]
    rank, local_rank, node = (int(environ[f"SLURM_{n}"]) if in_step else 0 for n in ("PROCID", "LOCALID", "NODEID"))
    job = f"slurm-{environ.get('SLURM_JOB_ID', 'none')}"
    found = {} if "COMPUTEAI_ATTEMPT" in environ else _untracked(workspace, job, environ)
    step = ".".join([job, *(environ.get(f"SLURM_{n}", "0") for n in ("RESTART_COUNT", "STEP_ID", "SRUN_COMM_PORT"))])
    meeting = workspace.cache / "steps" / step
    if rank == 0:
        agreement = _lead(master_addr, folder, {**environ, **found}, counts)
        if sum(counts) > 1:
            meeting.parent.mkdir(exist_ok=True)
            _forget_old(meeting.parent)
            files.replace(meeting, agreement)
    else:
        agreement = _await(meeting)
    found |= agreement.variables | variables.for_place(rank, local_rank, node, counts)
    kept = {
        name: value for name, value in environ.items() if not name.startswith(("COMPUTEAI_RESUME_", "resume_epoch"))
    }
    if folder is None and "COMPUTEAI_ATTEMPT" in environ and agreement.point is None:
        kept = dict(environ)  # the supervisor has looked in more places than we do
    return kept | found | variables.for_resuming(agreement.point, rank) | {"TORCHELASTIC_RUN_ID": job}


def _untracked(workspace: Workspace, job: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Named by the Slurm id, which a requeue keeps."""
    folders = {"CHECKPOINT_DIR": workspace.checkpoints / job, "JOB_OUTPUT_DIR": workspace.root / "outputs" / job}
    own = {name: environ.get(name) or str(path) for name, path in folders.items()}
    attempt = int(environ.get("SLURM_RESTART_COUNT", 0)) + 1
    return variables.for_workspace(workspace, environ) | own | {"COMPUTEAI_ATTEMPT": str(attempt)}


def _lead(master_addr: str, folder: str | None, environ: Mapping[str, str], counts: list[int]) -> Agreement:
    checkpoints, output = Path(environ["CHECKPOINT_DIR"]), Path(environ["JOB_OUTPUT_DIR"])
    for path in (checkpoints, output):
        path.mkdir(parents=True, exist_ok=True)
    places = (
        [SearchFolder(Path(folder).resolve(), True)]
        if folder
        else [SearchFolder(checkpoints, True), SearchFolder(output, False)]
    )
    search = Search(places=places, own=("/",), ranks=sum(counts))
    aside = (
        output.with_name(f"{output.name}-set-aside")
        if "COMPUTEAI_ATTEMPT_DIR" not in environ
        else output.with_name("set-aside")
    )
    _, choice = Rescue(search, AsideFolder(aside, [place.folder for place in places], ".computeai-set-aside")).choose()
    claim = rendezvous.reserve_port()
    port = claim.getsockname()[1]
    os.set_inheritable(claim.detach(), True)  # so that the command holds it
    host, address = os.uname().nodename, variables.LOOPBACK
    if len(counts) > 1:
        address = node_address(master_addr, environ.get("SLURMD_NODENAME", host), host, environ)
    return Agreement({"MASTER_ADDR": address, "MASTER_PORT": str(port)}, choice.point)


def _forget_old(folder: Path) -> None:
    for name in files.names_in(folder):
        try:
            if time.time() - (folder / name).stat().st_mtime > 2 * _PATIENCE:
                (folder / name).unlink()
        except FileNotFoundError:  # another step's rank 0 was quicker
            continue


def _await(meeting: Path) -> Agreement:
    began = time.monotonic()
    # Listed rather than opened, since NFS remembers for a minute that a name was missing.
    while (
        meeting.name not in files.names_in(meeting.parent) or (found := files.read_if_whole(meeting, Agreement)) is None
    ):
        if (waited := time.monotonic() - began) > _PATIENCE:
            raise ComputeAIError("rank 0 has not started", f"It should have written {meeting}.", "see rank 0's output")
        time.sleep(min(0.02 + waited / 10, 2))
    return found
