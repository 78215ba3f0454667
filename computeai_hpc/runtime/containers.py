"""The command that runs a rank's own in its image. Nothing of ours is needed inside."""

import os
from collections.abc import Mapping
from pathlib import Path

from computeai_hpc.spec.plan import Container

_ADD_OUR_PATH = Path(__file__).parent / "inject" / "python_path.sh"


def _can_mount(container: Container) -> bool:
    beside = Path(container.program).resolve().parent.parent
    return os.access("/dev/fuse", os.W_OK) or any(beside.glob("libexec/*/bin/starter-suid"))


def wrap(
    container: Container, argv: list[str], cwd: str, has_gpus: bool, own: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """And the variables to add."""
    mounts = [path for path in dict.fromkeys([*container.mounts, cwd]) if os.path.exists(path)]
    added = {"PYTHONNOUSERSITE": os.environ.get("PYTHONNOUSERSITE", "1")}  # the home is mounted, with its ~/.local
    if container.runtime == "pyxis":
        step = ["srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={os.environ['SLURMD_NODENAME']}"]
        step += [
            f"--container-image={container.path}",
            f"--container-workdir={cwd}",
            f"--container-env={','.join(own)}",
        ]
        return [*step, "--container-mounts=" + ",".join(f"{path}:{path}" for path in mounts), *argv], added
    # An image's own ENV would win over a plain variable. Its PYTHONPATH must, and _ADD_OUR_PATH then adds to that.
    prefix = "SINGULARITYENV_" if container.program.endswith("singularity") else "APPTAINERENV_"
    added |= {prefix + name: value for name, value in own.items() if name not in ("PATH", "PYTHONPATH", "PWD")}
    flags = ["--no-eval", f"--pwd={cwd}", *["--rocm" if os.path.exists("/dev/kfd") else "--nv"] * has_gpus]
    flags += ["--unsquash"] * (os.path.isfile(container.path) and not _can_mount(container))
    quoted = (path.replace('"', '""') for path in mounts)
    flags += [f'--mount=type=bind,"source={path}","destination={path}"' for path in quoted]
    if own.get("COMPUTEAI_PROBE"):
        source = str(_ADD_OUR_PATH).replace('"', '""')
        flags.append(f'--mount=type=bind,"source={source}",destination=/.singularity.d/env/99-zz-computeai.sh,ro')
        added[f"{prefix}COMPUTEAI_INJECTED"] = str(_ADD_OUR_PATH.parent)
    return [container.program, "--silent", "exec", *flags, container.path, *argv], added
