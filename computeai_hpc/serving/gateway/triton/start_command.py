"""The command that starts Triton, for each place that it can come from."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from computeai_hpc.runtime.rank import containers
from computeai_hpc.serving.gateway import private_files
from computeai_hpc.storage.deployments.records import TritonInstall

# The Python backend's regions in /dev/shm hold callers' tensors, and are readable by all whatever the umask.
_OWN_SHM = [
    *("unshare", "--user", "--map-root-user", "--mount"),
    *("sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"),
]
_PRIVATE_FILES = [sys.executable, "-I", "-S", private_files.__file__]
_IN_NGC_IMAGES = ("onnxruntime", "pytorch", "python")
NO_PRIVATE_SHM = "This machine allows neither a user namespace nor a seccomp filter, so others could read the tensors."


class TritonCommand(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    backends: tuple[str, ...]


@cache
def shm_guard() -> list[str] | None:
    """Return the words before a command that keep its files in /dev/shm private, or None if none work here."""
    for words in (_OWN_SHM, _PRIVATE_FILES):
        try:
            if subprocess.run([*words, "true"], capture_output=True, check=False).returncode == 0:
                return words
        except FileNotFoundError:  # This machine has no `unshare`.
            continue
    return None


def wheel_server(environment: Path) -> Path:
    """Return the folder of the server in an environment with Triton's wheel. Without it, the path does not exist."""
    return next(environment.glob("lib/python3*/site-packages/pytriton/tritonserver"), environment / "missing")


def make_command(engine: TritonInstall, gpus: int, private: Path, mounts: list[str]) -> TritonCommand:
    """Return how to start Triton. A container gets the `private` folder, and those in `mounts`."""
    environ = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    if engine.container:
        (private / "shm").mkdir(exist_ok=True)
        container = replace(engine.container, mounts=[*engine.container.mounts, *mounts])
        moved = {f"{private}/shm": "/dev/shm"}
        argv, added = containers.wrap(container, ["tritonserver"], str(private), bool(gpus), {}, moved=moved)
        # The native backends are built for NVIDIA's GPUs.
        backends = ("python",) if gpus and containers.has_amd_gpus() else _IN_NGC_IMAGES
        return TritonCommand(argv, environ | added, backends)
    if (guard := shm_guard()) is None:
        raise OSError(NO_PRIVATE_SHM)
    path = Path(engine.path)
    home = path.resolve().parent.parent
    if engine.kind == "wheel":  # Its Python is the first on PATH, and its lib folder has that Python's library.
        environ["PATH"] = f"{path}/bin:{environ.get('PATH', os.defpath)}"
        if (path / "pyvenv.cfg").exists():  # Else its programs name their own libraries.
            environ["LD_LIBRARY_PATH"] = ":".join(filter(None, (f"{path}/lib", environ.get("LD_LIBRARY_PATH"))))
        home = wheel_server(path)
        path = home / "bin/tritonserver"
    if not (home / "backends").is_dir():
        return TritonCommand([*guard, str(path)], environ, ("python",))
    argv = [*guard, str(path), f"--backend-directory={home}/backends"]
    return TritonCommand(argv, environ, tuple(sorted(os.listdir(home / "backends"))))
