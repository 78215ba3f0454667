"""The variables that a job gets: those of the contract, and those that steer frameworks."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.runtime.channel import Launch
from computeai_hpc.spec.plan import Plan
from computeai_hpc.workspace.layout import AttemptFolder, TaskFolder
from computeai_hpc.workspace.records import ResumePoint

INJECTED = Path(__file__).parent / "inject"


def _joined(*parts: object) -> str:
    return ":".join(str(part) for part in parts if part)


def for_job(task: TaskFolder, plan: Plan, attempt: AttemptFolder, environ: Mapping[str, str]) -> dict[str, str]:
    workspace, given = task.job.workspace, {**environ, **plan.program.variables}
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "WANDB_RUN_ID": f"{task.job.id}-{task.index}",
        "WANDB_RESUME": "allow",
        **({"WANDB_MODE": "offline"} if plan.offline else {}),
    }
    # As torchrun does, but with each rank's own CPUs: by default every rank would use all of the node's.
    if plan.program.launcher == "torch" and plan.allocation.ranks > 1:
        defaults["OMP_NUM_THREADS"] = str(plan.allocation.cpus_per_task or 1)
    variables = {name: value for name, value in defaults.items() if name not in given} | plan.program.variables
    if plan.program.python_folder:
        variables["PATH"] = _joined(plan.program.python_folder, given.get("PATH", os.defpath))
    if plan.code.snapshot:
        variables |= {"COMPUTEAI_PROJECT": plan.code.project, "COMPUTEAI_FROZEN": str(task.cwd)}
    return variables | {
        "USER_WORKSPACE": str(workspace.root),
        "DATASET_DIR": str(workspace.datasets),
        "CODE_DIR": str(workspace.code),
        "JOB_OUTPUT_DIR": str(task.output),
        "CHECKPOINT_DIR": str(task.checkpoints),
        "COMPUTEAI_ATTEMPT": str(attempt.number),
        "COMPUTEAI_ATTEMPT_DIR": str(attempt.path),
        "PYTHONPATH": _joined(INJECTED, given.get("PYTHONPATH"), workspace.code),
        # Lightning looks for this before it looks for Slurm, so it neither requeues nor checks srun's flags.
        "TORCHELASTIC_RUN_ID": task.job.id,
    }


def setup_script(lines: list[str], task: TaskFolder) -> str:
    steps = [
        f"eval {shlex.quote(line)} || {{ echo {shlex.quote(f'computeai: this set-up line failed: {line}')}; exit 1; }}"
        for line in lines
    ]
    first, last = (shlex.quote(str(path)) for path in (INJECTED, task.job.workspace.code))
    return "\n".join(
        [
            # A script that is sourced would see the command as its own arguments.
            'computeai_command=("$@"); set --',
            *steps,
            f'export PYTHONPATH={first}"${{PYTHONPATH:+:$PYTHONPATH}}":{last}',
            'exec "${computeai_command[@]}"\n',
        ]
    )


def for_rank(launch: Launch, rank: int) -> dict[str, str]:
    node = launch.places[rank][0]
    nodes = len({place[0] for place in launch.places})
    neighbours = [other for other, place in enumerate(launch.places) if place[0] == node]
    variables: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": neighbours.index(rank),
        "WORLD_SIZE": len(launch.places),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "NODE_RANK": node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": nodes,
        "PWD": launch.cwd,
    }
    if launch.inner_ranks is not None:  # torchrun reads its defaults from these
        inner = {
            "PET_NNODES": nodes,
            "PET_NODE_RANK": node,
            "PET_NPROC_PER_NODE": launch.inner_ranks,
            "PET_MASTER_ADDR": launch.variables["MASTER_ADDR"],
            "PET_MASTER_PORT": launch.variables["MASTER_PORT"],
        }
        variables = inner | launch.variables | variables
    if point := launch.point:
        variables["COMPUTEAI_RESUME_CHECKPOINT"] = point.shards.get(rank, point.path)
        if point.epoch is not None:
            variables["COMPUTEAI_RESUME_EPOCH"] = variables["resume_epoch"] = point.epoch
    return launch.variables | {name: str(value) for name, value in variables.items()}


def can_fill(resume_args: list[str], point: ResumePoint) -> bool:
    return point.epoch is not None or not any(re.search(r"\{(next_)?epoch\}", word) for word in resume_args)


def command(launch: Launch, rank: int, variables: Mapping[str, str]) -> list[str]:
    argv = [os.fsdecode(word) for word in launch.argv]
    if launch.inner_ranks is not None:
        argv = _with_accelerate_flags(argv, variables)
    if point := launch.point:
        values = {"checkpoint": point.shards.get(rank, point.path), "epoch": point.epoch}
        values["next_epoch"] = (point.epoch or 0) + 1
        placeholder = re.compile(r"\{(checkpoint|epoch|next_epoch)\}")
        argv += [placeholder.sub(lambda match: str(values[match[1]]), word) for word in launch.resume_args]
    return ["bash", launch.setup_file, *argv] if launch.setup_file else argv


def _with_accelerate_flags(argv: list[str], variables: Mapping[str, str]) -> list[str]:
    """accelerate reads none of this from variables. The user's own flags come later, and so win."""
    if [Path(argv[0]).name, *argv[1:2]] != ["accelerate", "launch"]:
        return argv
    flags = {"main_process_port": variables["MASTER_PORT"]}
    if (nodes := int(variables["PET_NNODES"])) > 1:
        flags |= {
            "main_process_ip": variables["MASTER_ADDR"],
            "num_machines": str(nodes),
            "machine_rank": variables["NODE_RANK"],
            "num_processes": str(nodes * int(variables["PET_NPROC_PER_NODE"])),
        }
    return [*argv[:2], *(f"--{name}={value}" for name, value in flags.items()), *argv[2:]]
