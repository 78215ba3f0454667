"""Wrap a command so that it runs in a container's image. Nothing of computeai is needed inside the image."""

import os
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.spec.plan import Container

_PYTHON_PATH_SCRIPT = Path(__file__).parent.parent / "inject" / "python_path.sh"
# A step of one task describes itself in these. Scripts and frameworks must find the rank's own step there.
_STEP_VARIABLES = (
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
    """Return whether Apptainer can mount an image file here, rather than having to unpack it."""
    prefix = Path(container.program).resolve().parent.parent
    is_setuid = not in_namespace and any(prefix.glob("libexec/*/bin/starter-suid"))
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

    `own` has the variables that must win over the image's. `moved` has folders that the container sees at another
    place. `in_namespace` says that the command will start in a user namespace, where setuid has no effect.
    """
    mounts = {path: path for path in (*container.mounts, cwd) if os.path.exists(path)}
    mounts.update(moved or {})
    # The home is mounted, and the packages in its ~/.local would hide those of the image.
    added = {"PYTHONNOUSERSITE": os.environ.get("PYTHONNOUSERSITE", "1")}
    if container.runtime == "pyxis":
        prefix, for_runtime = _make_pyxis_prefix(container, mounts, cwd, has_gpus, own)
    else:
        prefix, for_runtime = _make_apptainer_prefix(container, mounts, cwd, has_gpus, own)
        if os.path.isfile(container.path) and not _can_mount(container, in_namespace):
            prefix.append("--unsquash")
        prefix.append(container.path)
    return [*prefix, *argv], added | for_runtime


def _make_pyxis_prefix(
    container: Container, mounts: dict[str, str], cwd: str, has_gpus: bool, own: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    environ = {**os.environ, **own}
    added = {}
    if has_gpus and has_amd_gpus():
        mounts = mounts | {"/dev/kfd": "/dev/kfd", "/dev/dri": "/dev/dri"}
    elif has_gpus:
        added = {name: environ.get(name, value) for name, value in _NVIDIA.items()}
    step = [*_make_nested_srun(environ), *container.srun_flags]
    step += [f"--container-image={container.path}", f"--container-workdir={cwd}"]
    if own or added:
        step.append(f"--container-env={','.join([*own, *added])}")
    step.append("--container-mounts=" + ",".join(f"{source}:{target}" for source, target in mounts.items()))
    outer_step = [f"{name}={environ[name]}" for name in _STEP_VARIABLES if name in environ]
    return [*step, "env", *outer_step, *_FIRST_PROCESS], added


def _make_nested_srun(environ: Mapping[str, str]) -> list[str]:
    """Return the start of a step of one task on this node, which shares the resources of the launcher's step."""
    # --mem=0 shares the job's memory. Slurm 22.05 would look for more, of which the launcher's step leaves none.
    step = ["srun", "--overlap", "--mem=0", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1"]
    step.append(f"--nodelist={environ['SLURMD_NODENAME']}")
    cpus = environ.get("SLURM_CPUS_PER_TASK")
    if cpus:  # srun does not inherit this.
        step.append(f"--cpus-per-task={cpus}")
    return step


def _make_bind_flag(source: str, target: str) -> str:
    fields = (f"source={source}", f"destination={target}")
    # The flag is read as CSV, so that a quoted path may hold commas.
    quoted = ['"' + field.replace('"', '""') + '"' for field in fields]
    return "--mount=type=bind," + ",".join(quoted)


def _make_apptainer_prefix(
    container: Container, mounts: dict[str, str], cwd: str, has_gpus: bool, own: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    # The image's own ENV would win over a plain variable, so ours get a prefix. But the image's PYTHONPATH must
    # win, and _PYTHON_PATH_SCRIPT then adds to it.
    prefix = "SINGULARITYENV_" if container.program.endswith("singularity") else "APPTAINERENV_"
    added = {prefix + name: value for name, value in own.items() if name not in ("PATH", "PYTHONPATH", "PWD")}
    flags = ["--no-eval", f"--pwd={cwd}"]
    if has_gpus:
        flags.append("--rocm" if has_amd_gpus() else "--nv")
    flags += [_make_bind_flag(source, target) for source, target in mounts.items()]
    # In a plain root folder, the bind would make a /.singularity.d/env, and Apptainer would then set no variables.
    is_plain_folder = os.path.isdir(container.path) and not os.path.isdir(f"{container.path}/.singularity.d/env")
    if own.get("COMPUTEAI_PROBE") and not is_plain_folder:
        flags.append(_make_bind_flag(str(_PYTHON_PATH_SCRIPT), "/.singularity.d/env/99-zz-computeai.sh") + ",ro")
        added[f"{prefix}COMPUTEAI_INJECTED"] = str(_PYTHON_PATH_SCRIPT.parent)
    return [container.program, "--silent", "exec", *flags], added
