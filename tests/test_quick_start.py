"""The quick start, line by line as it is printed, in the default install."""

import re
import shutil

from tests.guides import blocks
from tests.serving.support import with_triton
from tests.support import CHECKOUT, causes
from tests.test_install import install


def test_it_runs_as_written(alice, lab):
    install(alice, next((lab.root / "dist").glob("*.whl")))
    shutil.copytree(CHECKOUT / "examples", alice.project / "examples")
    with_triton(alice)
    alice.write("../bin/python", f'#!/bin/sh\nexec {lab.python} "$@"\n').chmod(0o755)  # has torch
    alice.environ["PATH"] = f"{alice.home}/bin:{alice.environ['PATH']}"
    lines = [line for block in blocks(CHECKOUT / "docs/start.md", "sh") for line in block.splitlines()]
    said = {}
    for line in lines:
        said[line.split()[1]] = (result := alice.shell("timeout", 200, "bash", "-c", line)).stdout
        if " keys create" in line:
            curl = result.stderr.partition("Try: ")[2]
            assert '"outputs"' in alice.shell("bash", "-c", curl, env={"KEY": result.stdout.strip()}).stdout
        if " run --name rings" in line:
            alice.until_logged("epoch 1", name="rings")
    assert causes(alice.status("rings")) == ["requeued", "completed"]
    assert re.search(r"\bloss\b", said["metrics"])
    near, far = (list(map(float, re.findall(r"-?\d+\.\d+", row))) for row in said["predict"].splitlines()[-2:])
    assert near[1] > near[0] and far[0] > far[1]
    assert alice.json("deployments", "show", "classifier")["state"] != "READY"
    assert "is ready at" in alice.log(name="classifier")
    assert "1 key would be lost" in alice("serve", "rings", "--name", "classifier", status=2).stderr
