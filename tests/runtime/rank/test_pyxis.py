"""What we ask of Pyxis and enroot. The test cluster has neither, so only Slurm's own part of that is run."""

import json

import pytest

from computeai_hpc.jobs.images import for_enroot
from tests.serving.support import add_linear

NESTED = """
import json, subprocess
from computeai_hpc.runtime.rank import containers
from computeai_hpc.spec.plan import Container

image = Container(runtime="pyxis", program="", reference="", path="/a.sqsh", mounts=[], srun_flags=["--job-name=own"])
names = "PROCID LOCALID NODEID NTASKS STEP_NODELIST CPUS_PER_TASK"
show = " ".join(f"$SLURM_{name}" for name in names.split()) + " $CUDA_VISIBLE_DEVICES"
argv, added = containers.wrap(image, ["sh", "-c", f"echo {show}"], "/", True, {})
of_slurm = [word for word in argv if not word.startswith("--container-")]
inside, outside = (subprocess.check_output(words, text=True) for words in (of_slurm, argv[-3:]))
print(json.dumps([inside, outside, added, argv]))
"""


def test_each_rank_keeps_its_place_in_the_nested_step(alice, lab):
    alice.write("nested.py", NESTED)
    alice.run("--nodes", 2, "--gpus-per-node", 2, "-c", 2, "--python", f"{lab.tool}/bin/python", "nested.py")
    alice.wait()
    for rank in range(4):
        inside, outside, added, argv = json.loads(alice.log("--rank", rank).splitlines()[-1])
        assert inside == outside and inside.startswith(f"{rank} {rank % 2} {rank // 2} 4 ")
        assert added["NVIDIA_VISIBLE_DEVICES"] == "all" and "compute" in added["NVIDIA_DRIVER_CAPABILITIES"]
        assert {"--job-name=own", "--cpus-per-task=2"} < set(argv)


def test_what_pyxis_cannot_do_is_found_before_the_queue(alice):
    alice.configure('container_runtime = "pyxis"\ntriton = "docker://registry.example.org/tritonserver:1"')
    assert "world of one" in alice("run", "--launcher", "mpi", "--image", "a/b", "--dry-run", "true", status=2).stderr
    told = alice("serve", "--name", "a", "--health", "/", "--image", "a/b", "--dry-run", "--", "server", "{port}")
    assert "#SBATCH --exclusive" in told.stdout and "Pyxis" in told.stderr
    add_linear(alice)
    assert "enroot is not on PATH to pull" in alice("serve", "net", status=2).stderr
    assert alice.json("jobs") == []


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("python:3.12", "python:3.12"),
        ("docker.io/library/python:3.12", "library/python:3.12"),
        ("registry.example.org:5000/lab/net:1", "registry.example.org:5000#lab/net:1"),
        ("registry.example.org:5000/net@sha256:ab", "registry.example.org:5000#net:sha256:ab"),
        ("lab/net:1@sha256:ab", "lab/net:sha256:ab"),
    ],
)
def test_references_for_enroot(typed, expected):
    assert for_enroot(f"docker://{typed}") == f"docker://{expected}"
