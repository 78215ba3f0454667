"""Debian 11, whose glibc 2.31 is older than Triton needs. `python -m tests.heavy.old_linux` sets it up."""

import shutil
import subprocess

from tests.support import CHECKOUT

ROOT = CHECKOUT / ".venv-bullseye/root"

if __name__ == "__main__":
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir(parents=True)
    subprocess.run(["debootstrap", "--variant=minbase", "bullseye", ROOT], check=True, stdout=subprocess.DEVNULL)
    with (ROOT / "etc/passwd").open("a") as users:
        users.write("alice:*:61001:61001::/home:/bin/sh\n")
    # Triton cannot embed this Python, since numpy 1 was never built for it.
    python = [
        "micromamba",
        "create",
        "-yq",
        "-c",
        "conda-forge",
        "--copy",
        "-p",
        ROOT / "opt/python",
        "python=3.13",
        "pip",
    ]
    subprocess.run(python, check=True)
