"""The command that starts Triton, for each place that it can come from."""

import os
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from computeai_hpc.gateway.records import Engine

# The Python backend's regions in /dev/shm hold callers' tensors, and are readable by all whatever the umask.
_OWN_SHM = [
    "unshare",
    "--user",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs shm /dev/shm && exec "$@"',
    "sh",
]
_IN_NGC_IMAGES = ("onnxruntime", "pytorch", "python")


class Start(NamedTuple):
    argv: list[str]
    environ: dict[str, str | None]  # changes; None unsets
    backends: tuple[str, ...]
    has_own_shm: bool


@cache
def _can_unshare() -> bool:
    try:
        return subprocess.run([*_OWN_SHM, "true"], capture_output=True, check=False).returncode == 0
    except FileNotFoundError:
        return False


def wheel_server(environment: Path) -> Path:
    return next(environment.glob("lib/python3*/site-packages/pytriton/tritonserver"), environment / "missing")


def start(engine: Engine, gpus: int, private: Path, seen: list[str]) -> Start:
    """A container gets the `private` folder, and those in `seen`."""
    path, unset = Path(engine.path), dict[str, str | None](PYTHONPATH=None, PYTHONHOME=None)
    if engine.kind in ("apptainer", "pyxis"):
        (private / "shm").mkdir()
        mounts = ",".join([*(f"{folder}:{folder}" for folder in (private, *seen)), f"{private}/shm:/dev/shm"])
        if engine.kind == "pyxis":
            step = [
                "srun",
                "--overlap",
                "--ntasks=1",
                f"--container-image={engine.path}",
                f"--container-mounts={mounts}",
            ]
        else:
            step = ["apptainer", "exec", *["--nv"] * bool(gpus), "--bind", mounts, engine.path]
        return Start([*step, "tritonserver"], unset, _IN_NGC_IMAGES, True)
    home = wheel_server(path) if engine.kind == "wheel" else path.resolve().parent.parent
    argv = [str(home / "bin/tritonserver" if engine.kind == "wheel" else path)]
    backends = tuple(sorted(os.listdir(home / "backends"))) if (home / "backends").is_dir() else ("python",)
    argv += [f"--backend-directory={home}/backends"] * (home / "backends").is_dir()
    if engine.kind == "wheel":  # its Python is the first on PATH, and its lib folder has that Python's library
        unset["PATH"] = f"{path}/bin:{os.environ.get('PATH', os.defpath)}"
        unset["LD_LIBRARY_PATH"] = ":".join(filter(None, (f"{path}/lib", os.environ.get("LD_LIBRARY_PATH"))))
    return Start(_OWN_SHM * _can_unshare() + argv, unset, backends, _can_unshare())
