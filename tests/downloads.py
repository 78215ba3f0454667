"""Download what the tests install without a network: Triton, uv, and the libraries that a laptop sends to a cluster."""

import os
import shutil
import subprocess
import sys

from computeai_hpc.client.remote import install
from computeai_hpc.registry.tools import pip_install
from computeai_hpc.serving.deployments import triton_wheel
from tests.support import CHECKOUT

if __name__ == "__main__":
    wheels = CHECKOUT / ".venv/wheels"
    folder = CHECKOUT / ".venv/triton"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={wheels}"]
    subprocess.run([*download, "--no-deps", triton_wheel.WHEEL], check=True)
    subprocess.run([*download, *triton_wheel.LIBRARIES], check=True)
    # These include the libraries of each extra that is installed here, and the development install has them all.
    subprocess.run([*download, *install.requirements()], check=True)
    subprocess.run([*download, pip_install.UV], check=True)
    shutil.rmtree(folder, ignore_errors=True)
    triton_wheel.set_up(folder, {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)})
