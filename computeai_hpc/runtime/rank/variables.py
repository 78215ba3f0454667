"""The variables that a job gets: those that the docs promise, and those that steer frameworks."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from computeai_hpc.runtime.channel import Launch
from computeai_hpc.storage.workspace.layout import AttemptFolder, Workspace
from computeai_hpc.storage.workspace.records import ResumePoint

if TYPE_CHECKING:  # A launcher has no use for this module.
    from computeai_hpc.storage.workspace.history import TaskRecords

LOOPBACK = "127.0.0.1"
INJECTED = Path(__file__).parent.parent / "inject"
# By these, frameworks take a process for one GPU's part of a distributed run.
DISTRIBUTED_RUN_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "TORCHELASTIC_RUN_ID",
)  # fmt: skip


def _join_paths(*parts: object) -> str:
    return ":".join(str(part) for part in parts if part)


def for_workspace(
    workspace: Workspace, environ: Mapping[str, str], own: tuple[Path, Path] | None = None
) -> dict[str, str]:
    """Return the variables of the workspace. `own` has a job's own DATASET_DIR and CODE_DIR."""
    datasets, code = own or (workspace.datasets, workspace.code)
    return {
        "USER_WORKSPACE": str(workspace.root),
        "DATASET_DIR": str(datasets),
        "CODE_DIR": str(code),
        "PYTHONPATH": _join_paths(INJECTED, environ.get("PYTHONPATH"), code),
    }


def for_task(history: "TaskRecords", attempt: AttemptFolder, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of a task and its attempt, which a user's own sbatch script gets too."""
    return for_workspace(history.folder.workspace, environ, history.inputs) | {
        "JOB_OUTPUT_DIR": str(history.task.output),
        "CHECKPOINT_DIR": str(history.task.checkpoints),
        "COMPUTEAI_ATTEMPT": str(attempt.number),
        "COMPUTEAI_ATTEMPT_DIR": str(attempt.path),
        # It is always set, since a job that was submitted from inside another inherits that one's.
        "COMPUTEAI_PROBE": str(attempt.orders) if history.plan.checkpoints.probe else "",
    }


def for_all_ranks(history: "TaskRecords", attempt: AttemptFolder, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that the supervisor adds for every rank of an attempt."""
    plan = history.plan
    from_job = {name: history.fill(value) for name, value in plan.program.variables.items()}
    given = dict(environ)
    if plan.containers:
        # The node's packages do not fit the image's Python.
        given.pop("PYTHONPATH", None)
    given |= from_job
    variables = {name: value for name, value in _make_defaults(history, environ).items() if name not in given}
    variables |= from_job
    if plan.program.python_folder:
        variables["PATH"] = _join_paths(plan.program.python_folder, given.get("PATH", os.defpath))
    return variables | _describe_job(history) | for_task(history, attempt, given)


def _make_defaults(history: "TaskRecords", environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that are set unless the user has set them."""
    plan = history.plan
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "WANDB_RUN_ID": f"{history.folder.id}-{history.index}",
        "WANDB_RESUME": "allow",
        # torchrun would kill its workers 30 seconds into their save. Slurm and the supervisor do that in time.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(max(plan.recovery.save_seconds, 3600)),
    }
    if plan.offline:
        defaults["WANDB_MODE"] = "offline"
    # By default every rank would use all of the node's CPUs. torchrun sets this too, but always to 1.
    if plan.has_rank_variables and plan.program.launcher != "none" and plan.allocation.ranks > 1:
        defaults["OMP_NUM_THREADS"] = str(plan.allocation.count_cpus_per_rank(environ) or 1)
    if plan.tasks_per_gpu > 1:
        cpus = plan.allocation.count_cpus_per_rank(environ)
        defaults |= _for_shared_gpu(cpus or _count_usable_cpus(), plan.tasks_per_gpu)
    return defaults


def _count_usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _for_shared_gpu(cpus: int, tasks: int) -> dict[str, str]:
    """Return the variables that keep one of several tasks from taking all of the CPUs, or all of the GPU's memory."""
    threads = str(max(1, cpus // tasks))
    return {
        "OMP_NUM_THREADS": threads,
        "TF_NUM_INTRAOP_THREADS": threads,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }


def _describe_job(history: "TaskRecords") -> dict[str, str]:
    """Return the variables that tell a rank about its job, whatever the user has set."""
    plan = history.plan
    variables = {"COMPUTEAI_HAS_GPUS": "1" if plan.allocation.has_gpu else "0"}
    if plan.inputs.models:
        variables["MODEL_PATH"] = plan.inputs.models[0].path
    if plan.code.snapshot:
        variables["COMPUTEAI_PROJECT"] = plan.code.project
        variables["COMPUTEAI_FROZEN"] = str(history.task.cwd)
    variables |= _number_task(history)
    variables["COMPUTEAI_JOB_ID"] = history.lasting_id
    # With either of these, Lightning neither requeues nor checks srun's flags. The probe needs neither.
    if plan.has_rank_variables:
        variables["TORCHELASTIC_RUN_ID"] = history.folder.id
    elif not plan.checkpoints.probe and not plan.kind.is_service:
        variables["SLURM_JOB_NAME"] = "interactive"
    return variables


def _number_task(history: "TaskRecords") -> dict[str, str]:
    """Return the variables with the task's number. A rerun of one task keeps them, unless --env sets them."""
    repeated = history.records.first_plan.ancestry.task_of
    if not (repeated or history.records.sweep):
        return {}
    # Slurm's own numbers start again in each part of a sweep, and the tasks of a pack share one number.
    index, count = repeated or (history.index, len(history.records.tasks))
    numbers = {"COMPUTEAI_TASK": index, "SLURM_ARRAY_TASK_ID": index, "SLURM_ARRAY_TASK_COUNT": count}
    return {name: str(number) for name, number in numbers.items() if name not in history.plan.program.variables}


def make_strict(lines: list[str]) -> list[str]:
    """Make each shell line end the shell if it fails."""
    strict = []
    for line in lines:
        message = f"computeai: this set-up line failed: {line}"
        strict.append(f"eval {shlex.quote(line)} || {{ echo {shlex.quote(message)}; exit 1; }}")
    return strict


def make_python_path_line(code: Path) -> str:
    """Return a shell line that puts the job's folders back on PYTHONPATH, which a set-up line may have replaced."""
    first = shlex.quote(str(INJECTED))
    last = shlex.quote(str(code))
    return f'export PYTHONPATH={first}"${{PYTHONPATH:+:$PYTHONPATH}}":{last}'


def make_setup_script(lines: list[str], code: Path) -> str:
    """Return a script that runs these set-up lines, and then becomes the command in its arguments."""
    return "\n".join(
        [
            # A script that is sourced would see the command as its own arguments.
            'computeai_command=("$@"); set --',
            *make_strict(lines),
            make_python_path_line(code),
            'exec "${computeai_command[@]}"\n',
        ]
    )


def adopt_setup(launch: Launch) -> Launch:
    """Return the order with the folder and the variables that --setup-once has left."""
    changed = {name: os.environ.get(name, value) for name, value in launch.variables.items()}
    return msgspec.structs.replace(launch, cwd=os.getcwd(), variables=changed)


def for_place(rank: int, local_rank: int, node: int, ranks_per_node: list[int]) -> dict[str, str]:
    """Return RANK and its kind, as torchrun sets them."""
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": sum(ranks_per_node),
        "LOCAL_WORLD_SIZE": ranks_per_node[node],
        "NODE_RANK": node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": len(ranks_per_node),
    }
    return {name: str(number) for name, number in numbers.items()}


def for_resuming(point: ResumePoint | None, rank: int) -> dict[str, str]:
    """Return the variables that name a rank's checkpoint and its epoch."""
    if point is None:
        return {}
    found = {"COMPUTEAI_RESUME_CHECKPOINT": point.shards.get(rank, point.path)}
    if point.epoch is not None:
        found["COMPUTEAI_RESUME_EPOCH"] = str(point.epoch)
        found["resume_epoch"] = str(point.epoch)
    return found


def for_own_gpus(count: int, local_rank: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that show a rank only its share of the GPUs that its step has on this node.

    Slurm 22.05's own binding leaves some ranks with none.
    """
    first = local_rank * count
    found = {}
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"):
        if name in environ:
            devices = environ[name].split(",")
            found[name] = ",".join(devices[first : first + count])
    if os.path.exists("/dev/kfd") and "ROCR_VISIBLE_DEVICES" in found:
        # AMD's runtime applies ROCR's list, and then these two to what is left.
        renumbered = ",".join(map(str, range(count)))
        found["CUDA_VISIBLE_DEVICES"] = renumbered
        found["GPU_DEVICE_ORDINAL"] = renumbered
    return found


def for_rank(launch: Launch, rank: int) -> dict[str, str]:
    """Return all the variables that a launcher adds for its rank."""
    node_of_rank = _list_nodes_of_ranks(launch)
    node = node_of_rank[rank]
    ranks_per_node = [count for _, count in sorted(Counter(node_of_rank).items())]
    local_rank = node_of_rank[:rank].count(node)
    place = for_place(rank, local_rank, node, ranks_per_node)
    if not launch.has_rank_variables:
        place = {name: value for name, value in place.items() if name not in DISTRIBUTED_RUN_VARIABLES}
    place |= {"COMPUTEAI_RANK": str(rank), "COMPUTEAI_RANKS": str(len(launch.places))}
    defaults = _for_role(launch, rank) if launch.roles else _for_jax(launch, local_rank)
    if launch.find_launcher(rank) == "none":
        defaults |= _for_torchrun(launch, node, len(ranks_per_node), launch.count_gpus(rank))
    return defaults | launch.variables | place | for_resuming(launch.point, rank) | {"PWD": launch.cwd}


def _list_nodes_of_ranks(launch: Launch) -> list[int]:
    if launch.roles:
        # A role's rank sees only its own GPUs, as if it had a node to itself.
        return list(range(len(launch.places)))
    return [node for node, _ in launch.places]


def _for_jax(launch: Launch, local_rank: int) -> dict[str, str]:
    """Give a process all of its GPUs, where JAX would take it to have one."""
    if launch.gpus_per_rank < 2 or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    first = launch.gpus_per_rank * local_rank
    return {"JAX_LOCAL_DEVICE_IDS": ",".join(map(str, range(first, first + launch.gpus_per_rank)))}


def _for_torchrun(launch: Launch, node: int, nodes: int, gpus: int) -> dict[str, str]:
    """Return the defaults of torchrun's options."""
    address = launch.variables["MASTER_ADDR"]
    port = launch.variables["MASTER_PORT"]
    found = {
        "PET_NNODES": str(nodes),
        "PET_NODE_RANK": str(node),
        "PET_NPROC_PER_NODE": str(gpus or 1),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": port,
        "PET_RDZV_ID": launch.variables["COMPUTEAI_JOB_ID"],
    }
    # An endpoint wins over --master_port, by which a script may run several torchruns on its one node.
    if nodes > 1 or any(b"c10d" in word for word in launch.argv):
        found["PET_RDZV_ENDPOINT"] = f"{address}:{port}"
    if nodes > 1:
        # torchrun would go by the host's name, which need not lead to this address.
        found["PET_RDZV_CONF"] = f"is_host={int(node == 0)}"
    if nodes > 1 and node == 0:
        found["PET_LOCAL_ADDR"] = address
    return found


def _for_role(launch: Launch, rank: int) -> dict[str, str]:
    from computeai_hpc.runtime.rank import peers

    found = peers.make_variables(launch.peers, rank)
    if "SLURM_LOCALID" in os.environ:
        found |= for_own_gpus(launch.count_gpus(rank), int(os.environ["SLURM_LOCALID"]), os.environ)
    if launch.pai_variables:
        found |= peers.make_openpai_variables(launch.peers, rank, launch.cwd)
        found["PAI_OUTPUT_DIR"] = launch.variables["JOB_OUTPUT_DIR"]
    return found


def can_fill(resume_args: list[str], point: ResumePoint) -> bool:
    """Return whether the point has all that the placeholders in --resume-args ask for."""
    return point.epoch is not None or not asks_for_epoch(resume_args)


def asks_for_epoch(resume_args: list[str]) -> bool:
    return any(re.search(r"\{(next_)?epoch\}", word) for word in resume_args)
