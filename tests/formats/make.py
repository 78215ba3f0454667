"""Writes a small workspace of today's format, on the test cluster: `python -m tests.formats.make`.

Run it once for each new format, and never again for an old one.
"""

import tarfile
from pathlib import Path

from computeai_hpc.storage.workspace.layout import FORMAT
from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab
from tests.scripts.provider import SECRET
from tests.serving.support import add_linear
from tests.support import SCRIPTS, until


def fill(user):
    user.write("birds/a.csv", "name,size\nwren,10\n")
    user.write("helpers.py", "ANSWER = 42\n")
    user("data", "add", "birds")
    user("code", "add", "helpers.py")
    add_linear(user)
    user.run("--gpus", "a100:1", "--data", "birds", "train.py", "--at", 2, name="preempted")
    user.until_logged("waiting", name="preempted")
    user.lab.preempt("n[1-2]")
    user.wait("preempted")
    user.run("--wait", "train.py", "--at", 1, "--do", "crash", name="crashed", status=1)
    user.write("rates.csv", "lr\n1\n2\n")
    user.run("--wait", "--sweep-file", "rates.csv", "--no-register", "train.py", name="sweep")
    user.run("--sbatch=--hold", "train.py", name="cancelled")
    user("cancel", "cancelled")
    user.write("provider.py", (SCRIPTS / "provider.py").read_text())
    user("providers", "add", "near", "--url", "http://127.0.0.1:8123/v1", "--price-out", 1000, typed=SECRET)
    user("routes", "add", "talk", "--to", "near")
    with (
        user.start(user.lab.python, "provider.py", 8123, "--keyed") as provider,
        user.start("computeai", "routes", "serve", "--foreground") as router,
    ):
        provider.stdout.readline()
        next(line for line in router.stdout if "is ready at" in line)
        user("keys", "create", "router", "--name", "app")
        user("chat", "talk", "Hi")
        until(lambda: user.json("usage", "--tokens"))
        provider.terminate()
        router.terminate()
    until(lambda: len(user.json("models", "list")) == 2 and not user.json("jobs", "--active"))


if __name__ == "__main__":
    with Lab() as lab:
        user = log_in(lab)
        user.environ["COMPUTEAI_WORKSPACE"] = str(workspace := user.scratch / "workspace")
        fill(user)
        with tarfile.open(Path(__file__).with_name(f"format-{FORMAT}.tar.xz"), "x:xz") as archive:
            for item in sorted(workspace.iterdir()):
                if item.name not in ("toolkits", "cache"):
                    archive.add(item, item.name)
