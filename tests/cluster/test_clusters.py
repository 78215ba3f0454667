"""Two clusters on one accounting database, behind one login node."""

import pytest

from tests.cluster.fixtures import log_in
from tests.cluster.lab import Lab, obstacle
from tests.recipes.test_recipes import ANSWER, QUESTION, lines, write_model
from tests.support import causes, resumed_at, until


@pytest.fixture(scope="module")
def two_clusters():
    if reason := obstacle():
        pytest.skip(reason)
    with Lab() as lab:
        lab.add_cluster("wice")
        yield lab


@pytest.fixture
def alice(two_clusters):
    yield log_in(two_clusters)
    two_clusters.admin("scancel", "-M", "wice", "--user=alice")
    two_clusters.reset()


def test_jobs_on_both_are_followed_from_one_workspace(own_cluster):
    """Both clusters begin with the same id."""
    alice = own_cluster()
    alice.lab.add_cluster("wice")
    here = alice.run("--sbatch=--hold", "train.py", name="here")
    there = alice.run("--clusters", "wice", "--nodes", 2, "--gpus-per-node", "h100:1", "train.py", "--at", 2)
    assert here["slurm_ids"] == there["slurm_ids"] and "#SBATCH --clusters=wice" in there["script"]
    alice.until_logged("waiting", rank=1)
    assert {job["name"]: (job["state"], job["slurm_cluster"]) for job in alice.json("jobs")} == {
        "here": ("PENDING", None),
        "job": ("RUNNING", "wice"),
    }
    assert "several clusters" in alice("cancel", *here["slurm_ids"], status=2).stderr
    alice("requeue", "job")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["requeued", "completed"], [None, 1])
    assert job["attempts"][1]["nodes"] == "m[3-4]"
    assert alice.status("here")["reason"] == "JobHeldUser"


def test_the_variable_chooses_and_a_job_stays_on_its_cluster(alice):
    alice.run("train.py", "--at", 2, env={"SLURM_CLUSTERS": "wice"})
    alice.until_logged("waiting")
    assert alice("shell", "job", "--", "printenv", "SLURM_CLUSTER_NAME").stdout.strip() == "wice"
    assert "on another cluster" in alice("run", "--after", "job", "true", status=2).stderr
    alice("cancel", "job", env={"SLURM_CLUSTERS": "lab"})
    until(lambda: "job" not in alice.lab.admin("squeue", "-M", "wice", "-h"))
    assert "cannot move" in alice("resume", "job", "--clusters", "lab", status=2).stderr
    alice("resume", "job")
    assert [attempt["nodes"][0] for attempt in alice.wait()["attempts"]] == ["m", "m"]
    assert "h100" in alice("doctor", env={"SLURM_CLUSTERS": "wice"}).stdout


def test_of_several_one_that_can_run_it_is_chosen(alice):
    for gpus, cluster in (("h100:1", "wice"), ("a100:1", "lab")):
        assert alice.run("--clusters", "lab,wice", "--gpus", gpus, "--dry-run", "true")["plan"]["cluster"] == cluster
    anywhere = alice.run("--gpus", "h100:1", "--dry-run", "true", env={"SLURM_CLUSTERS": "all"})
    assert anywhere["plan"]["cluster"] == "wice"
    assert "Try: --clusters wice" in alice("run", "--clusters", "wise", "true", status=2).stderr


def test_an_own_sbatch_script_is_tracked_there(alice):
    alice.write("own.sh", "#!/bin/sh\n#SBATCH -M wice -J job\npython3 -u train.py --at 2\n")
    alice("sbatch", "own.sh")
    until(lambda: "waiting" in alice.log())
    assert alice.status()["state"] == "RUNNING"
    alice("requeue", "job")
    assert resumed_at(alice.wait()) == [None, 1]


def test_a_job_that_a_job_submits_there_is_in_the_same_workspace(alice):
    alice.run("--clusters", "wice", "--wait", "computeai", "run", "--name", "inner", "true")
    assert alice.wait("inner")["slurm_cluster"] == "wice"
    alice.write("own.sh", "#!/bin/sh\n#SBATCH -M wice\ncomputeai run --name from-script true\n")
    alice("sbatch", "--wait", "own.sh")
    assert alice.wait("from-script")["slurm_cluster"] == "wice"


def test_a_cluster_that_does_not_answer_is_passed_over(alice):
    alice.lab.admin("sacctmgr", "-i", "add", "cluster", "retired")
    try:
        assert alice.run("--clusters", "all", "--gpus", "h100:1", "--dry-run", "true")["plan"]["cluster"] == "wice"
    finally:
        alice.lab.admin("sacctmgr", "-i", "delete", "cluster", "retired")


def test_a_fine_tune_is_planned_for_its_own_cluster(alice):
    write_model(alice)
    alice.write("talk.jsonl", lines({"messages": [QUESTION, ANSWER]}))
    alice("models", "add", "weights")
    alice("data", "add", "talk.jsonl")
    said = alice("finetune", "weights", "--data", "talk", "--clusters", "lab,wice", "--gpus", "h100:1", "--dry-run")
    assert "#SBATCH --clusters=wice" in said.stdout
