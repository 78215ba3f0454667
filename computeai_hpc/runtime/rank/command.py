"""Make the command that a launcher starts: the user's own, inside all that must run around it."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

import msgspec

from computeai_hpc.common import log
from computeai_hpc.runtime.channel import Launch
from computeai_hpc.runtime.own_command import make_own_command
from computeai_hpc.runtime.rank import processes
from computeai_hpc.spec.launchers import LAUNCHERS, RankContext
from computeai_hpc.spec.plan import Container
from computeai_hpc.storage.workspace.layout import AttemptFolder


def make_command(launch: Launch, rank: int, variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return a rank's command, and its variables with those that its --launcher and its container add."""
    role = launch.find_role(rank)
    argv = [os.fsdecode(word) for word in (role.command if role else launch.argv)]
    token_file = AttemptFolder(Path(variables["COMPUTEAI_ATTEMPT_DIR"])).ray_token
    context = RankContext(rank, launch.peers, variables, argv, launch.gpus_per_rank, token_file)
    added, argv = LAUNCHERS[launch.find_launcher(rank)].prepare(context)
    variables = variables | added
    if "PET_NNODES" in variables:
        argv = _add_accelerate_flags(argv, variables)
    argv = argv + _fill_resume_args(launch, rank)
    container = launch.find_container(rank)
    if container:
        argv, added = _wrap_in_container(container, launch, rank, argv, variables)
        variables = variables | added
    if launch.setup_file:
        argv = ["bash", launch.setup_file, *argv]
    if launch.local_copy:
        argv = make_own_command("copy", msgspec.json.encode(launch.local_copy).decode(), *argv)
    return argv, variables


def is_copying(pid: int) -> bool:
    """Return whether a rank's process is still making its local copy, and so has yet to become the user's command."""
    copy = make_own_command("copy")
    return processes.read_arguments(pid)[: len(copy)] == copy


def _add_accelerate_flags(argv: list[str], variables: Mapping[str, str]) -> list[str]:
    """Give `accelerate launch` the flags that it reads from no variable. The user's own come later, and so win."""
    for index, (word, next_word) in enumerate(pairwise(argv)):
        if Path(word).name == "accelerate" and next_word == "launch":
            return [*argv[: index + 2], *_make_accelerate_flags(variables), *argv[index + 2 :]]
    return argv


def _make_accelerate_flags(variables: Mapping[str, str]) -> list[str]:
    flags = [f"--main_process_port={variables['MASTER_PORT']}"]
    nodes = int(variables["PET_NNODES"])
    if nodes > 1:
        flags += [
            f"--main_process_ip={variables['MASTER_ADDR']}",
            f"--num_machines={nodes}",
            f"--machine_rank={variables['NODE_RANK']}",
            f"--num_processes={nodes * int(variables['PET_NPROC_PER_NODE'])}",
        ]
    return flags


def _fill_resume_args(launch: Launch, rank: int) -> list[str]:
    point = launch.point
    if point is None:
        return []
    values = {
        "checkpoint": point.shards.get(rank, point.path),
        "epoch": str(point.epoch),
        "next_epoch": str((point.epoch or 0) + 1),
    }
    placeholder = re.compile(r"\{(checkpoint|epoch|next_epoch)\}")
    return [placeholder.sub(lambda match: values[match[1]], word) for word in launch.resume_args]


def _wrap_in_container(
    container: Container, launch: Launch, rank: int, argv: list[str], variables: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    from computeai_hpc.runtime.rank import containers

    if launch.pai_variables:
        # Only what exists can be mounted.
        with log.on_error("PAI_OUTPUT_DIR could not be created.", OSError):
            os.makedirs(variables["PAI_OUTPUT_DIR"], exist_ok=True)
    fixed = dict(variables)
    if launch.local_copy:
        # The copy's place is known only once it is made.
        fixed.pop("DATASET_DIR", None)
    role = launch.find_role(rank)
    has_gpus = bool(role.gpus) if role else launch.has_gpus
    return containers.wrap(container, argv, launch.cwd, has_gpus, fixed)
