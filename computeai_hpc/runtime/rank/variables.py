"""The variables that a job gets: those of the contract, and those that steer frameworks."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from computeai_hpc.runtime.channel import Launch
from computeai_hpc.spec.launchers import LAUNCHERS, RankContext
from computeai_hpc.storage.workspace.layout import AttemptFolder, Workspace
from computeai_hpc.storage.workspace.records import ResumePoint

if TYPE_CHECKING:  # a launcher has no use for it
    from computeai_hpc.storage.workspace.history import TaskRecords

LOOPBACK = "127.0.0.1"
INJECTED = Path(__file__).parent.parent / "inject"
# By these, frameworks take a process for one GPU's part of a distributed run.
OF_A_DISTRIBUTED_RUN = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "TORCHELASTIC_RUN_ID",
)  # fmt: skip


def _joined(*parts: object) -> str:
    return ":".join(str(part) for part in parts if part)


def for_workspace(
    workspace: Workspace, environ: Mapping[str, str], own: tuple[Path, Path] | None = None
) -> dict[str, str]:
    datasets, code = own or (workspace.datasets, workspace.code)
    return {
        "USER_WORKSPACE": str(workspace.root),
        "DATASET_DIR": str(datasets),
        "CODE_DIR": str(code),
        "PYTHONPATH": _joined(INJECTED, environ.get("PYTHONPATH"), code),
    }


def for_task(history: "TaskRecords", attempt: AttemptFolder, environ: Mapping[str, str]) -> dict[str, str]:
    return for_workspace(history.folder.workspace, environ, history.inputs) | {
        "JOB_OUTPUT_DIR": str(history.task.output),
        "CHECKPOINT_DIR": str(history.task.checkpoints),
        "COMPUTEAI_ATTEMPT": str(attempt.number),
        "COMPUTEAI_ATTEMPT_DIR": str(attempt.path),
        # It is always set, since a job that was submitted from inside another inherits that one's.
        "COMPUTEAI_PROBE": str(attempt.orders) if history.plan.checkpoints.probe else "",
    }


def for_all_ranks(history: "TaskRecords", attempt: AttemptFolder, environ: Mapping[str, str]) -> dict[str, str]:
    plan, own = history.plan, {name: history.fill(value) for name, value in history.plan.program.variables.items()}
    given = {**{name: value for name, value in environ.items() if name != "PYTHONPATH" or not plan.containers}, **own}
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "WANDB_RUN_ID": f"{history.folder.id}-{history.index}",
        "WANDB_RESUME": "allow",
        # torchrun would kill its workers 30 seconds into their save. Slurm and the supervisor do that in time.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(max(plan.recovery.save_seconds, 3600)),
        **({"WANDB_MODE": "offline"} if plan.offline else {}),
    }
    # As torchrun does, but with each rank's own CPUs: by default every rank would use all of the node's.
    if plan.has_rank_variables and plan.program.launcher != "none" and plan.allocation.ranks > 1:
        defaults["OMP_NUM_THREADS"] = str(plan.allocation.cpus_per_task or 1)
    variables = {name: value for name, value in defaults.items() if name not in given} | own
    if plan.program.python_folder:
        variables["PATH"] = _joined(plan.program.python_folder, given.get("PATH", os.defpath))
    variables["COMPUTEAI_HAS_GPUS"] = "1" if plan.allocation.has_gpu else "0"
    if plan.inputs.models:
        variables["MODEL_PATH"] = plan.inputs.models[0].path
    if plan.code.snapshot:
        variables |= {"COMPUTEAI_PROJECT": plan.code.project, "COMPUTEAI_FROZEN": str(history.task.cwd)}
    if history.records.sweep:  # Slurm's own numbers start again in each part, and a pack shares one
        variables["COMPUTEAI_TASK"] = variables["SLURM_ARRAY_TASK_ID"] = str(history.index)
        variables["SLURM_ARRAY_TASK_COUNT"] = str(len(history.records.tasks))
    variables["COMPUTEAI_JOB_ID"] = history.lasting_id
    # With either of these, Lightning neither requeues nor checks srun's flags. The probe needs neither.
    if plan.has_rank_variables:
        variables["TORCHELASTIC_RUN_ID"] = history.folder.id
    elif not plan.checkpoints.probe and not plan.kind.is_service:
        variables["SLURM_JOB_NAME"] = "interactive"
    return variables | for_task(history, attempt, given)


def make_strict(lines: list[str]) -> list[str]:
    """Make each shell line end the shell if it fails."""
    return [
        f"eval {shlex.quote(line)} || {{ echo {shlex.quote(f'computeai: this set-up line failed: {line}')}; exit 1; }}"
        for line in lines
    ]


def make_python_path_line(code: Path) -> str:
    """Put our folders back on PYTHONPATH, which a set-up line may have replaced."""
    return f'export PYTHONPATH={shlex.quote(str(INJECTED))}"${{PYTHONPATH:+:$PYTHONPATH}}":{shlex.quote(str(code))}'


def setup_script(lines: list[str], code: Path) -> str:
    return "\n".join(
        [
            # A script that is sourced would see the command as its own arguments.
            'computeai_command=("$@"); set --',
            *make_strict(lines),
            make_python_path_line(code),
            'exec "${computeai_command[@]}"\n',
        ]
    )


def as_set_up(launch: Launch) -> Launch:
    """Take over the folder and the variables as --setup-once has left them."""
    changed = {name: os.environ.get(name, value) for name, value in launch.variables.items()}
    return msgspec.structs.replace(launch, cwd=os.getcwd(), variables=changed)


def for_place(rank: int, local_rank: int, node: int, ranks_per_node: list[int]) -> dict[str, str]:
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
    if point is None:
        return {}
    names = () if point.epoch is None else ("COMPUTEAI_RESUME_EPOCH", "resume_epoch")
    return {"COMPUTEAI_RESUME_CHECKPOINT": point.shards.get(rank, point.path)} | dict.fromkeys(names, str(point.epoch))


def own_gpus(count: int, local_rank: int, environ: Mapping[str, str]) -> dict[str, str]:
    """Of those that its step has on this node. Slurm 22.05's own binding leaves some ranks with none."""
    first = local_rank * count
    names = [name for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK") if name in environ]
    own = {name: ",".join(environ[name].split(",")[first : first + count]) for name in names}
    # AMD's runtime applies ROCR's list, and then these two to what is left.
    is_amd = os.path.exists("/dev/kfd") and "ROCR_VISIBLE_DEVICES" in own
    return own | dict.fromkeys(
        ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL") * is_amd, ",".join(map(str, range(count)))
    )


def for_rank(launch: Launch, rank: int) -> dict[str, str]:
    # A role's rank sees only its own GPUs, as if it had a node to itself.
    nodes = list(range(len(launch.places))) if launch.roles else [node for node, _ in launch.places]
    node, counts = nodes[rank], [count for _, count in sorted(Counter(nodes).items())]
    place = for_place(rank, nodes[:rank].count(node), node, counts)
    if not launch.has_rank_variables:
        place = {name: value for name, value in place.items() if name not in OF_A_DISTRIBUTED_RUN}
    place |= {"COMPUTEAI_RANK": str(rank), "COMPUTEAI_RANKS": str(len(launch.places))}
    defaults = _for_role(launch, rank) if launch.roles else _for_jax(launch, rank)
    role = launch.find_role(rank)
    if (role.launcher if role else launch.launcher) == "none":
        defaults |= _for_torchrun(launch, node, len(counts), role.gpus if role else launch.gpus_per_rank)
    return defaults | launch.variables | place | for_resuming(launch.point, rank) | {"PWD": launch.cwd}


def _for_jax(launch: Launch, rank: int) -> dict[str, str]:
    """Give a process all of its GPUs, where JAX would take it to have one."""
    if launch.gpus_per_rank < 2 or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    node = launch.places[rank][0]
    first = launch.gpus_per_rank * sum(other == node for other, _ in launch.places[:rank])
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

    role = launch.find_role(rank)
    found = peers.variables(launch.peers, rank)
    if "SLURM_LOCALID" in os.environ:
        found |= own_gpus(role.gpus if role else 0, int(os.environ["SLURM_LOCALID"]), os.environ)
    if launch.pai_variables:
        found |= peers.make_openpai_variables(launch.peers, rank, launch.cwd)
        found["PAI_OUTPUT_DIR"] = launch.variables["JOB_OUTPUT_DIR"]
    return found


def can_fill(resume_args: list[str], point: ResumePoint) -> bool:
    return point.epoch is not None or not any(re.search(r"\{(next_)?epoch\}", word) for word in resume_args)


def command(launch: Launch, rank: int, variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """And all of its variables."""
    role = launch.find_role(rank)
    argv = [os.fsdecode(word) for word in (role.command if role else launch.argv)]
    token_file = AttemptFolder(Path(variables["COMPUTEAI_ATTEMPT_DIR"])).ray_token
    told, argv = LAUNCHERS[role.launcher if role else launch.launcher].prepare(
        RankContext(rank, launch.peers, variables, argv, launch.gpus_per_rank, token_file)
    )
    variables = variables | told
    if "PET_NNODES" in variables:
        argv = _with_accelerate_flags(argv, variables)
    if point := launch.point:
        values = {"checkpoint": point.shards.get(rank, point.path), "epoch": point.epoch}
        values["next_epoch"] = (point.epoch or 0) + 1
        placeholder = re.compile(r"\{(checkpoint|epoch|next_epoch)\}")
        argv += [placeholder.sub(lambda match: str(values[match[1]]), word) for word in launch.resume_args]
    if container := launch.find_container(rank):
        from computeai_hpc.runtime.rank import containers

        if launch.pai_variables:  # only what exists can be mounted
            with suppress(OSError):
                os.makedirs(variables["PAI_OUTPUT_DIR"], exist_ok=True)
        # The copy's place is known only once it is made.
        fixed = {name: value for name, value in variables.items() if name != "DATASET_DIR" or not launch.local_copy}
        argv, added = containers.wrap(container, argv, launch.cwd, bool(role.gpus) if role else launch.has_gpus, fixed)
        variables = variables | added
    argv = ["bash", launch.setup_file, *argv] if launch.setup_file else argv
    if launch.local_copy:
        argv = [sys.executable, "-I", "-S", sys.argv[0], "copy", msgspec.json.encode(launch.local_copy).decode(), *argv]
    return argv, variables


def _with_accelerate_flags(argv: list[str], variables: Mapping[str, str]) -> list[str]:
    """accelerate reads none of this from variables. The user's own flags come later, and so win."""
    pairs = enumerate(pairwise(argv))
    at = next((at + 2 for at, (word, then) in pairs if (Path(word).name, then) == ("accelerate", "launch")), None)
    if at is None:
        return argv
    flags = {"main_process_port": variables["MASTER_PORT"]}
    if (nodes := int(variables["PET_NNODES"])) > 1:
        flags |= {
            "main_process_ip": variables["MASTER_ADDR"],
            "num_machines": str(nodes),
            "machine_rank": variables["NODE_RANK"],
            "num_processes": str(nodes * int(variables["PET_NPROC_PER_NODE"])),
        }
    return [*argv[:at], *(f"--{name}={value}" for name, value in flags.items()), *argv[at:]]
