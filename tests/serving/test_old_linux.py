"""The default Triton, for a user with no root and no conda, on a system whose C library is too old for it."""

import json
import os
import subprocess
import sys

import pytest

from tests.heavy.old_linux import ROOT
from tests.models import WEIGHTS, linear_onnx
from tests.serving.support import X
from tests.support import CHECKOUT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
ENTER = """
set -e
for path in /proc /dev /etc/ssl /etc/hosts /etc/resolv.conf; do
    [ ! -d $path ] || mkdir -p "$1$path"
    [ -e "$1$path" ] || touch "$1$path"
    mount --rbind $path "$1$path"
done
mount --bind "$2" "$1/home"
exec chroot --userspec=61001:61001 "$1" sh /home/user.sh
"""
USER = """
set -e
cd
/opt/python/bin/python -m venv tool
tool/bin/pip install --quiet computeai_hpc-*.whl
trap 'computeai deployments stop net >&2' EXIT
getconf GNU_LIBC_VERSION
computeai serve net.onnx --wait >&2
computeai predict net -i x.json --json | tr -d '\\n'
echo
grep -hs 'libc[.-]' $(grep -ls libtritonserver /proc/[0-9]*/maps) | awk '{print $NF}' | sort -u
"""


def test_triton_starts_on_an_old_glibc(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, check=True, cwd=CHECKOUT, capture_output=True)
    (tmp_path / "net.onnx").write_bytes(linear_onnx().SerializeToString())
    (tmp_path / "x.json").write_text(json.dumps(X.tolist()))
    (tmp_path / "user.sh").write_text(USER)
    (tmp_path / "scratch").mkdir()
    (tmp_path / ".config/computeai").mkdir(parents=True)
    (tmp_path / ".config/computeai/config.toml").write_text('scratch = "~/scratch"')
    subprocess.run(["chown", "-R", "61001", tmp_path], check=True)
    environ = {name: value for name, value in os.environ.items() if "CERT" in name or name.lower().endswith("_proxy")}
    environ |= {"HOME": "/home", "USER": "alice", "COMPUTEAI_SITE": "local"}
    environ["PATH"] = "/home/tool/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    enter = ["unshare", "--mount", "sh", "-c", ENTER, "sh", ROOT, tmp_path]
    glibc, answer, used = subprocess.check_output(enter, env=environ, text=True).splitlines()
    assert glibc == "glibc 2.31" and json.loads(answer) == {"y": (X @ WEIGHTS).tolist()}
    assert used.startswith("/home/scratch/") and "sysroot" in used
