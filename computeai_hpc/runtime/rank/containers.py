"""The command that runs a rank's own in its image. Nothing of ours is needed inside."""

import os
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.spec.plan import Container

_ADD_OUR_PATH = Path(__file__).parent.parent / "inject" / "python_path.sh"
# A step of one task describes itself in these. Scripts and frameworks must find the rank's own step there.
_OF_THE_STEP = (
    "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES",
    "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NODELIST", "SLURM_JOB_NUM_NODES", "SLURM_STEP_ID",
    "SLURM_STEPID", "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE",
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
)  # fmt: skip
# Slurm signals a step's first process, and kills the rest when that ends. So the launcher is left to do the signalling.
_FIRST_PROCESS = ("sh", "-c", 'trap : TERM; "$@"; exit', "computeai")
# Without these, enroot gives no GPU to an image that does not ask for one itself.
_NVIDIA = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,video"}


def has_amd_gpus() -> bool:
    return os.path.exists("/dev/kfd")


def _can_mount(container: Container, in_namespace: bool) -> bool:
    beside = Path(container.program).resolve().parent.parent
    is_setuid = not in_namespace and any(beside.glob("libexec/*/bin/starter-suid"))
    return is_setuid or os.access("/dev/fuse", os.W_OK)


def wrap(
    container: Container,
    argv: list[str],
    cwd: str,
    has_gpus: bool,
    own: Mapping[str, str],
    *,
    moved: Mapping[str, str] | None = None,
    in_namespace: bool = False,
) -> tuple[list[str], dict[str, str]]:
    """Return the command, and the variables to add.

    `moved` has folders that the container sees at another place. `in_namespace` says that the command will start
    in a user namespace, where setuid has no effect.
    """
    mounts = {path: path for path in (*container.mounts, cwd) if os.path.exists(path)} | dict(moved or {})
    added = {"PYTHONNOUSERSITE": os.environ.get("PYTHONNOUSERSITE", "1")}  # The home is mounted, with its ~/.local.
    if container.runtime == "pyxis":
        start, more = _under_pyxis(container, mounts, cwd, has_gpus, own)
    else:
        start, more = _under_apptainer(container, mounts, cwd, has_gpus, own)
        if os.path.isfile(container.path) and not _can_mount(container, in_namespace):
            start.append("--unsquash")
        start.append(container.path)
    return [*start, *argv], added | more


def _under_pyxis(
    container: Container, mounts: dict[str, str], cwd: str, has_gpus: bool, own: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    environ = {**os.environ, **own}
    added = {}
    if has_gpus and has_amd_gpus():
        mounts = mounts | {"/dev/kfd": "/dev/kfd", "/dev/dri": "/dev/dri"}
    elif has_gpus:
        added = {name: environ.get(name, value) for name, value in _NVIDIA.items()}
    # With 0 it shares the job's memory. Slurm 22.05 would look for more, of which the launcher's step leaves none.
    step = ["srun", "--overlap", "--mem=0", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1"]
    step.append(f"--nodelist={environ['SLURMD_NODENAME']}")
    if cpus := environ.get("SLURM_CPUS_PER_TASK"):  # srun does not inherit it.
        step.append(f"--cpus-per-task={cpus}")
    step += [*container.srun_flags, f"--container-image={container.path}", f"--container-workdir={cwd}"]
    if own or added:
        step.append(f"--container-env={','.join([*own, *added])}")
    step.append("--container-mounts=" + ",".join(f"{source}:{target}" for source, target in mounts.items()))
    place = [f"{name}={environ[name]}" for name in _OF_THE_STEP if name in environ]
    return [*step, "env", *place, *_FIRST_PROCESS], added


def _bind(source: str, target: str) -> str:
    fields = (f"source={source}", f"destination={target}")
    return "--mount=type=bind," + ",".join('"' + field.replace('"', '""') + '"' for field in fields)


def _under_apptainer(
    container: Container, mounts: dict[str, str], cwd: str, has_gpus: bool, own: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    # An image's own ENV would win over a plain variable. Its PYTHONPATH must, and _ADD_OUR_PATH then adds to that.
    prefix = "SINGULARITYENV_" if container.program.endswith("singularity") else "APPTAINERENV_"
    added = {prefix + name: value for name, value in own.items() if name not in ("PATH", "PYTHONPATH", "PWD")}
    flags = ["--no-eval", f"--pwd={cwd}"]
    if has_gpus:
        flags.append("--rocm" if has_amd_gpus() else "--nv")
    flags += [_bind(source, target) for source, target in mounts.items()]
    if own.get("COMPUTEAI_PROBE"):
        flags.append(_bind(str(_ADD_OUR_PATH), "/.singularity.d/env/99-zz-computeai.sh") + ",ro")
        added[f"{prefix}COMPUTEAI_INJECTED"] = str(_ADD_OUR_PATH.parent)
    return [container.program, "--silent", "exec", *flags], added
