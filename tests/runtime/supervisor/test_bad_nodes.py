"""Nodes that die without a word, and nodes that are up but broken."""

import pytest

from tests.cluster.lab import NODES
from tests.support import causes, resumed_at, until

# As under NCCL, a rank gives up on a silent peer long before Slurm does.
WITH_A_TIMEOUT = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=5))
start = int(os.environ.get("COMPUTEAI_RESUME_EPOCH", -1)) + 1
for epoch in range(start, 4):
    if epoch == 2 and os.environ["COMPUTEAI_ATTEMPT"] == "1":
        dist.barrier()
        print("waiting")
        while True:
            dist.all_reduce(torch.ones(1), group=group)
            time.sleep(0.2)
    if dist.get_rank() == 0:
        torch.save({"epoch": epoch}, f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.pt")
dist.destroy_process_group()
"""
# No GPU here can break, so the script says what PyTorch says of one that has.
ON_A_BAD_GPU = """
import os, sys
if os.environ["SLURMD_NODENAME"] in sys.argv[1].split(","):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
print("trained on", os.environ["SLURMD_NODENAME"])
"""


def nodes_of(job):
    return [attempt["nodes"] for attempt in job["attempts"]]


def avoided(user):
    return {one["node"]: one["fault"] for one in user.json("nodes")}


@pytest.mark.heavy
@pytest.mark.parametrize(("node", "loses_its_link"), [("n2", True), ("n1", True), ("n2", False)])
def test_a_node_that_dies_without_a_word(own_cluster, node, loses_its_link):
    """With its link up, it is as one that has rebooted: its peers' connections are reset."""
    alice = own_cluster(accounting=False, extra="SlurmdTimeout=30")
    alice.write("loop.py", WITH_A_TIMEOUT)
    alice.run("--nodes", 2, "--gpus", 2, "--python", alice.lab.python, "loop.py")
    for rank in (0, 1):
        alice.until_logged("waiting", rank=rank)
    assert nodes_of(alice.status()) == ["n[1-2]"]
    alice.lab.cut_off(node, loses_its_link)
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["node-failure", "completed"], [None, 1])
    assert node not in alice.lab.admin("scontrol", "show", "hostnames", nodes_of(job)[1])
    if node == "n2":  # The supervisor has lived to see it.
        assert "lost a node (n2)" in alice("why", "job").stdout


@pytest.mark.heavy
def test_a_job_that_is_requeued_while_one_of_its_nodes_is_dead(own_cluster):
    alice = own_cluster(accounting=False, extra="SlurmdTimeout=20")
    (slurm_id,) = alice.run("--nodes", 2, "--gpus", 2, "train.py", "--at", 2)["slurm_ids"]
    for rank in (0, 1):
        alice.until_logged("waiting", rank=rank)
    alice.lab.cut_off("n2")
    alice.shell("scontrol", "requeue", slurm_id)
    assert resumed_at(alice.wait())[-1] == 1


def test_a_job_and_the_users_later_ones_avoid_a_bad_node(alice, bob, lab):
    for user in (alice, bob):
        user.write("gpu.py", ON_A_BAD_GPU)
    alice.run("--gpus", "a100:1", "--sbatch=--exclude=n4", "gpu.py", "n1")
    job = alice.wait()
    assert (causes(job), nodes_of(job)) == (["bad-node", "completed"], ["n1", "n2"])
    assert lab.job(job["slurm_ids"][0])["ExcNodeList"] in ("n[1,4]", "n4,n1")
    assert "bad node (n1): a GPU has failed" in alice("why", "job").stdout
    assert avoided(alice) == {"n1": "gpu"} and avoided(bob) == {}
    report = alice("nodes", "report").stdout
    assert "Node n1" in report and f"Slurm job {job['slurm_ids'][0]}" in report and "uncorrectable ECC" in report

    assert "It avoids n1" in alice("run", "--name", "later", "--gpus", 1, "--wait", "gpu.py", "n1").stderr
    assert causes(alice.status("later")) == ["completed"]
    alice.write("own.sh", "#!/bin/sh\n#SBATCH -J own --gres=gpu:1\npython3 gpu.py n1\n")
    alice("sbatch", "--wait", "own.sh")
    both = alice("run", "--name", "both", "--nodes", 2, "--gpus-per-node", "a100:1", "--wait", "true")
    assert "cannot do without n1" in both.stderr
    assert "cannot do without n1" in alice("run", "--sbatch=--nodelist=n1", "--wait", "true").stderr

    assert '"n9" is not avoided' in alice("nodes", "clear", "n9", status=2).stderr
    alice("nodes", "clear", "n1")
    assert "--exclude" not in alice("run", "--dry-run", "true").stdout


def test_a_job_that_needs_one_bad_node_still_avoids_the_others(alice):
    alice.write("gpu.py", ON_A_BAD_GPU)
    for node in ("n1", "n3"):
        alice.run(
            f"--sbatch=--nodelist={node}", "--gpus", 1, "--no-requeue", "--wait", "gpu.py", node, name=node, status=1
        )
    roles = [
        f'[[roles]]\nname = "{gpu}"\nranks = {ranks}\ngpus = 4\ngpu-type = "{gpu}"\ncommand = "true"\n'
        for gpu, ranks in (("a100", 1), ("v100", 2))
    ]
    alice.write("roles.toml", "".join(roles))
    for request in (("--nodes", 2, "--gpus-per-node", "v100:1", "true"), ("roles.toml",)):
        said = alice("run", "--dry-run", *request).stderr
        assert "It avoids n1," in said and "cannot do without n3," in said


def test_a_node_is_avoided_for_a_day(alice):
    alice.write("gpu.py", ON_A_BAD_GPU)
    alice.run("--gpus", "a100:1", "--no-requeue", "--wait", "gpu.py", "n1,n2", status=1)
    (one,) = alice.json("nodes")
    (path,) = alice.scratch.rglob("bad-nodes/*.json")
    path.write_text(path.read_text().replace(str(one["time"]), str(one["time"] - 86401)))
    assert alice.json("nodes") == [] and "--exclude" not in alice("run", "--dry-run", "true").stdout


@pytest.mark.heavy
def test_a_failure_that_follows_a_job_to_three_nodes_is_its_own(alice):
    alice.write("gpu.py", ON_A_BAD_GPU)
    (array,) = alice.run("--gpus", 1, "--array", "0-1%1", "--sbatch=--hold", "gpu.py", "n1,n2,n3,n4")["slurm_ids"]
    alice.shell("scontrol", "release", f"{array}_0")
    job = alice.wait("job/0", state="FAILED")
    assert (causes(job), job["limit"], len(set(nodes_of(job)))) == (["bad-node"] * 3, "same-fault", 3)
    assert avoided(alice) == {} and alice.lab.job(f"{array}_1")["ExcNodeList"] == "(null)"


@pytest.mark.heavy
def test_a_job_that_needs_its_bad_node_does_not_wait_for_ever(alice):
    alice.write("gpu.py", ON_A_BAD_GPU)
    alice.run("--nodes", 2, "--gpus-per-node", "a100:1", "gpu.py", "n2")
    assert alice.wait(state="FAILED")["limit"] == "same-fault"
    assert avoided(alice) == {"n2": "gpu"}


def test_a_sweeps_waiting_tasks_do_not_each_find_the_bad_node(alice):
    alice.write("gpu.py", ON_A_BAD_GPU)
    alice.run("--gpus-per-node", "a100:4", "--array", "0-5%1", "gpu.py", "n1")
    assert alice.wait()["attempts_in_all"] == 7


def test_an_own_sbatch_script_goes_on_from_its_checkpoint_elsewhere(alice):
    alice.write("gpu.py", ON_A_BAD_GPU)
    alice.write("own.sh", "#!/bin/sh\n#SBATCH -J job --gres=gpu:a100:1\npython3 train.py && python3 gpu.py n1\n")
    alice("sbatch", "own.sh")
    job = alice.wait()
    assert (causes(job), nodes_of(job)) == (["bad-node", "completed"], ["n1", "n2"])


def test_an_own_sbatch_script_that_wants_another_makers_gpus_blames_no_node(alice):
    alice.write("own.sh", "#!/bin/sh\n#SBATCH -J job --gres=gpu:1\necho Found no NVIDIA driver >&2; exit 1\n")
    alice("sbatch", "own.sh")
    assert causes(alice.wait(state="FAILED")) == ["crashed"] and avoided(alice) == {}


@pytest.mark.parametrize(
    ("error", "under", "cause"),
    [
        pytest.param("ESTALE", "data.txt", "bad-node", marks=pytest.mark.heavy),
        ("EIO", "data.txt", "bad-node"),
        ("EIO", "events.jsonl", "completed"),
    ],
)
def test_a_broken_mount(own_cluster, error, under, cause):
    """In the last case it is the supervisor that cannot write, and so the attempt leaves no record."""
    alice = own_cluster(accounting=False, nfs=True)
    alice.write("data.txt", "rows")
    alice.lab.break_mount("n1", error, under)
    alice.run("--in-place", "python", "-c", "print(open('data.txt').read())")
    job = alice.wait()
    assert causes(job)[0] == cause and nodes_of(job)[-1] == "n2"
    assert alice.lab.job(job["slurm_ids"][0])["Restarts"] == "1"


@pytest.mark.heavy
def test_records_that_no_node_can_write_end_the_job_after_three(own_cluster):
    alice = own_cluster(accounting=False, nfs=True)
    for node in NODES:
        alice.lab.break_mount(node, "EIO", "events.jsonl")
    (slurm_id,) = alice.run("true")["slurm_ids"]
    until(lambda: alice.lab.job(slurm_id)["JobState"] == "FAILED")
    assert alice.lab.job(slurm_id)["Restarts"] == "2" and avoided(alice) == {}


@pytest.mark.parametrize("delay", [999, pytest.param(12, marks=pytest.mark.heavy)])
def test_a_launcher_that_starts_too_late_or_never(own_cluster, delay):
    prolog = f'#!/bin/sh\n[ "$SLURMD_NODENAME" != n2 ] || exec sleep {delay}\n'
    changes = {"TaskPlugin=": "TaskProlog={root}/prolog\nTaskPlugin="}
    alice = own_cluster(accounting=False, files={"prolog": prolog}, changes=changes)
    alice.run("--nodes", 2, "--gpus", 2, "--stall-timeout", "10s", "train.py")
    job = alice.wait()
    assert (causes(job), nodes_of(job)[0]) == (["bad-node", "completed"], "n[1-2]")
    assert avoided(alice) == {"n2": "start"}


@pytest.mark.heavy
def test_a_node_on_which_srun_cannot_launch(own_cluster):
    alice = own_cluster(accounting=False, extra="SlurmdTimeout=30")
    alice.lab.kill(alice.lab.processes("node2"))
    alice.run("--nodes", 2, "--gpus", 2, "train.py")
    until(lambda: avoided(alice) == {"n2": "start"})
    assert causes(alice.wait()) == ["bad-node", "completed"]
