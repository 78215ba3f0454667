"""Later releases of Slurm, from later suites of Debian. `python -m tests.cluster.releases` sets them up.

Their programs are pointed at their own suite's C library, which a lab shows at /mnt. So they run beside this
machine's Python and everything else.
"""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support import CHECKOUT

SUITES = {"24.11": "trixie", "26.05": "forky"}
FOLDER = CHECKOUT / ".venv-slurm"
_PACKAGES = ("slurm-client", "slurmctld", "slurmd", "slurmdbd")

# What a host of the lab does first, with the installation's folder as $4.
OVERLAY = """\
if [ -d "$4/system" ]; then
    mount --bind "$4/system" /mnt && plugins=$(echo /usr/lib/*/slurm-wlm) && mount --bind "/mnt$plugins" "$plugins"
fi &&
for programs in bin sbin; do
    mount -t overlay -o "lowerdir=$4/$programs:/usr/$programs" slurm "/usr/$programs" || exit
done &&
"""


def chosen():
    """$TEST_SLURM is a release above, or the prefix of any other installation. None for this machine's own."""
    if not (name := os.environ.get("TEST_SLURM")):
        return None
    return FOLDER / name if name in SUITES else Path(name)


def _output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _set_up(release):
    prefix = FOLDER / release
    shutil.rmtree(prefix, ignore_errors=True)
    (system := prefix / "system").mkdir(parents=True)
    options = ["--variant=minbase", f"--include={','.join(_PACKAGES)}"]
    _output("debootstrap", *options, SUITES[release], system, "", "sid")
    (loader,) = system.glob("usr/lib/*/ld-linux*")
    libraries = Path("/mnt", loader.parent.relative_to(system))
    for line in _output("chroot", system, "dpkg", "--listfiles", *_PACKAGES).splitlines():
        program = system / line.lstrip("/")
        if line.startswith(("/usr/bin/", "/usr/sbin/")) and program.read_bytes().startswith(b"\x7fELF"):
            (copy := prefix / line.removeprefix("/usr/")).parent.mkdir(exist_ok=True)
            shutil.copy(program, copy)
            # An RPATH, unlike a RUNPATH, also holds for what the plugins load.
            _output("patchelf", "--force-rpath", "--set-rpath", f"{libraries}:{libraries}/slurm-wlm", copy)
            _output("patchelf", "--set-interpreter", libraries / loader.name, copy)


if __name__ == "__main__":
    for release in SUITES:
        _set_up(release)
