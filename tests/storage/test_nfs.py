"""Jobs whose folders each host sees through NFS's caches, and whose quota runs out."""

import time

import pytest

from tests.cluster.lab import Lab, obstacle
from tests.support import causes, resumed_at, until

GATE = "echo waiting; until ls | grep -qx go; do sleep 0.2; done; echo done"


@pytest.fixture(scope="module")
def nfs_lab():
    if reason := obstacle():
        pytest.skip(reason)
    with Lab(accounting=False, nfs=True) as lab:
        yield lab


@pytest.fixture
def lab(nfs_lab):
    yield nfs_lab
    nfs_lab.quota.unlink(missing_ok=True)
    nfs_lab.reset()


def test_the_caches_are_there(alice):
    alice.shell("test", "-e", "late", status=1)
    alice.shell("sh", "-c", "srun touch late; test -e late", status=1)
    alice.shell("sh", "-c", "ls >/dev/null; test -e late")


def test_a_job_on_two_nodes_is_preempted_goes_on_and_is_removed(alice, lab):
    alice.run("--nodes", 2, "--sbatch=--nodelist=n[1-2]", "--partition", "spot", "train.py", "--at", 2)
    follower = alice.start("computeai", "logs", "-f", "job")
    alice.until_logged("waiting")
    lab.preempt("n[1-2]")
    job = alice.wait()
    assert (causes(job), resumed_at(job)) == (["preempted", "completed"], [None, 1])
    assert follower.communicate()[0] == alice.log()
    assert [row["epoch"] for row in alice.json("metrics", "job")] == [0, 1, 2, 3]
    until(lambda: alice.status()["model"] == "job@1", 20)
    alice("rm", "--yes", "job")
    assert alice.json("jobs") == []


def test_short_jobs_are_seen_whole_at_once(alice):
    began = time.monotonic()
    assert alice("run", "--follow", "sh", "-c", "echo one; sleep 1; echo two").stdout == "one\ntwo\n"
    crashed = alice.run("--wait", "sh", "-c", "echo KeyError; exit 3", status=1)
    assert (causes(crashed), crashed["attempts"][0]["failure"]["code"]) == (["crashed"], 3)
    assert time.monotonic() - began < 50  # The caches last for a minute.


def test_a_job_that_had_to_be_resubmitted_is_alive(alice, lab):
    (slurm_id,) = alice.run("--partition", "cancel", "--sbatch=--nodelist=n1", "train.py", "--at", 2)["slurm_ids"]
    alice.until_logged("waiting")
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "Requeue=0")
    waiter = alice.start("computeai", "wait", "job")
    lab.admin("sbatch", "-p", "urgent", "-w", "n1", "--exclusive", "-D", "/", "-o", "/dev/null", "--wrap", "sleep 600")
    until(lambda: lab.job(slurm_id)["JobState"] == "PREEMPTED")
    assert "is still PENDING" in alice("rm", "--yes", "job", status=2).stderr
    lab.admin("scancel", "--user=root")
    assert "COMPLETED" in waiter.communicate()[0]


def test_a_job_whose_log_is_open_can_be_removed(alice):
    alice.run("--wait", "echo", "hello")
    log = alice.folder("job") / "tasks/0/attempts/1/rank-0.log"
    assert "still open" in alice.shell("sh", "-c", f"exec 9<{log}; computeai rm --yes job").stderr
    assert alice.json("jobs") == []
    alice.run("--wait", "true")


def test_a_completion_that_cannot_be_recorded_is_reported_and_not_run_again(alice, lab):
    alice.run("--retries", 2, "sh", "-c", GATE)
    alice.until_logged("waiting")
    work = alice.folder("work")
    lab.quota.write_text("blocks")
    (work / "go").touch()
    job = alice.wait()
    assert len(job["attempts"]) == 1 and "could not record that" in job["warnings"][0]


@pytest.mark.parametrize("kind", ["blocks", "inodes"])
def test_a_job_that_starts_on_a_full_quota_says_so_and_can_be_resumed(alice, lab, kind):
    (slurm_id,) = alice.run("--sbatch=--begin=now+1hour", "train.py")["slurm_ids"]
    lab.quota.write_text(kind)
    lab.admin("scontrol", "update", f"JobId={slurm_id}", "StartTime=now")
    assert "quota is full" in " ".join(alice.wait(state="FAILED")["warnings"])
    assert "quota" in alice("run", "true", status=1).stderr
    lab.quota.unlink()
    alice("resume", "job", "--sbatch=--begin=now", "--wait")


def test_output_that_is_lost_to_a_full_quota_is_reported(alice, lab):
    alice.run("sh", "-c", f"{GATE}; touch printed; until ls | grep -qx end; do sleep 0.2; done")
    alice.until_logged("waiting")
    work = alice.folder("work")
    lab.quota.write_text("blocks")
    (work / "go").touch()
    until((work / "printed").exists)
    alice("status", "job")
    lab.quota.unlink()
    (work / "end").touch()
    assert "Part of its output" in alice.wait()["warnings"][0]


def test_a_job_can_be_cancelled_on_a_full_quota(alice, lab):
    alice.run("sleep", "600")
    until(lambda: alice.status()["state"] == "RUNNING")
    lab.quota.write_text("blocks")
    alice("cancel", "job")
    alice.wait(state="CANCELLED")


def test_the_index_sees_at_once_what_another_host_has_changed(alice, lab):
    def list_ended_jobs(check):
        script = f"import os, computeai_hpc.client as c; print(c.Client(os.environ).board.past({check}).lines)"
        return alice.shell(f"{lab.tool}/bin/python", "-c", script).stdout

    alice.environ["XDG_RUNTIME_DIR"] = str(alice.scratch)
    alice.run("--wait", "false", status=1)
    until(lambda: list_ended_jobs(check=True) and "FAILED" in list_ended_jobs(check=False))
    assert "renamed" not in list_ended_jobs(check=True)
    rename = """sed 's/"name":"job"/"name":"renamed"/' spec.json > .new; mv .new spec.json"""
    alice.shell("srun", "--chdir", alice.folder("job"), "sh", "-c", rename)
    assert "renamed" in list_ended_jobs(check=True)
